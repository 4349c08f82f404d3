"""Running either model itself, with some of its regions computed as the other model does."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from dnnfl_fast.diagnosis.reference.alignment import Alignment, Cut
from dnnfl_fast.diagnosis.reference.recording import CallCounter, Recording, Values
from dnnfl_fast.diagnosis.reference.values import Layout
from dnnfl_fast.errors import ModelError
from dnnfl_fast.graph import Node, operations
from dnnfl_fast.graph.interception import ForwardInterceptor
from dnnfl_fast.graph.nodes import INPUT
from dnnfl_fast.models import get_device_and_dtype
from dnnfl_fast.runtime import OperationRef
from dnnfl_fast.trees import Tensors, move_tensors


@dataclass(frozen=True)
class _Link:
    """A cut, as the model that runs (the host) and the model that lends regions see it."""

    host_id: int
    donor_id: int
    layout: Layout


class Substitution(ForwardInterceptor):
    """Replaces the regions that end at `cut_ids`. It follows the host's own control flow.

    Args:
        alignment: Of the two models.
        cut_ids: Keys of `alignment.cuts`.
        inject: Run the reference with the subject's regions, and not the subject with its.
    """

    def __init__(self, alignment: Alignment, cut_ids: Collection[int], inject: bool) -> None:
        host, donor = alignment.subject, alignment.reference
        self._host, self._donor = (donor, host) if inject else (host, donor)
        super().__init__(self._host.model, _ignore_site)
        self._inject, self._counter = inject, CallCounter()
        self._values: Values = {}

        def create_link(cut: Cut) -> _Link:
            ids = (cut.reference_id, cut.id) if inject else (cut.id, cut.reference_id)
            return _Link(*ids, cut.layout)

        links = {link.donor_id: link for link in map(create_link, alignment.cuts.values())}
        replaced = [create_link(alignment.cuts[id]) for id in cut_ids]
        self._nodes = {link: _extract_region(self._donor, links, link) for link in replaced}
        self._last_readers: dict[int, int] = {}
        """For each value of the donor that a region reads, the last such region's host id."""
        for link in sorted(replaced, key=lambda link: link.host_id):
            inputs = {id for node in self._nodes[link] for id in node.inputs}
            source_ids = inputs - {node.id for node in self._nodes[link]} - {INPUT}
            self._last_readers |= dict.fromkeys(source_ids, link.host_id)
        self._links: dict[OperationRef, list[_Link]] = {}
        for link in {*replaced, *(links[id] for id in self._last_readers)}:
            self._links.setdefault(self._host.calls[link.host_id][0], []).append(link)

    def compute_outputs(self, inputs: Tensors) -> Tensors:
        """The host's outputs for a batch of the recorded size, on the device of `inputs`."""
        self._counter = CallCounter()
        self._values = {INPUT: move_tensors(inputs, *get_device_and_dtype(self._donor.model))}
        output = self.run(move_tensors(inputs, *get_device_and_dtype(self._host.model)))
        return move_tensors(self._host.trace.select_outputs(output, len(inputs)), inputs.device)

    def call(self, call: operations.Call) -> Any:
        links = self._links.get(self._counter.count_call(self.scope, call), ())
        result = super().call(call)
        for link in links:
            index = self._host.calls[link.host_id][1]
            # `setitem` returns None.
            value = result[index] if index is not None else call[1][0] if result is None else result
            if link not in self._nodes:
                # A copy, since the host may write to it.
                convert = link.layout.to_subject if self._inject else link.layout.to_reference
                spec = self._donor.specs[link.donor_id]
                self._values[link.donor_id] = spec.convert(convert(value.clone()))
                continue
            new_value = self._compute_region(link)
            if index is not None:
                result = type(result)([*result[:index], new_value, *result[index + 1 :]])
            elif call[1] and value is call[1][0] and value.shape == new_value.shape:
                value.copy_(new_value)
            else:
                result = new_value
        return result

    def _compute_region(self, link: _Link) -> Tensor:
        value = self._donor.compute_values(self._nodes[link], self._values)[link.donor_id]
        if value is None:
            raise ModelError("a region cannot run on the other model's activations")
        for id in [id for id in self._values if self._last_readers.get(id) == link.host_id]:
            del self._values[id]
        # Adjacent regions pass their values on without conversion, so without overflow or loss.
        if link.donor_id in self._last_readers:
            self._values[link.donor_id] = value
        convert = link.layout.to_reference if self._inject else link.layout.to_subject
        return self._host.specs[link.host_id].convert(convert(value)).contiguous().clone()


def _extract_region(donor: Recording, links: dict[int, _Link], end: _Link) -> list[Node]:
    """The donor's nodes for `end`, from the nearest cuts that the host computes before it."""
    return donor.extract_nodes(
        [end.donor_id], lambda id: id in links and links[id].host_id < end.host_id
    )


def _ignore_site(name: str, output: Tensor, module: nn.Module | None) -> None:
    pass

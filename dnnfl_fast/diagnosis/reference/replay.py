"""One region that has an error, run on the reference's activations, to test explanations on."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dnnfl_fast.diagnosis.differences import Difference, DifferenceKind
from dnnfl_fast.diagnosis.reference.alignment import Alignment, Cut, Region
from dnnfl_fast.diagnosis.reference.arguments import bind_arguments
from dnnfl_fast.diagnosis.reference.recording import Values
from dnnfl_fast.diagnosis.reference.weights import is_equal_after_cast
from dnnfl_fast.graph import Node
from dnnfl_fast.graph.nodes import Value, list_leaves, map_leaves


class RegionReplay:
    """The subject's side of `region`, one of `alignment.regions`."""

    def __init__(self, alignment: Alignment, region: Region) -> None:
        self.alignment, self.region = alignment, region
        self.subject, self.reference = alignment.subject, alignment.reference
        self.sources = alignment.get_source_values(region.sources)
        self.values = self.subject.compute_values(region.nodes, self.sources)
        """The results of the region's nodes, and `sources`."""
        self.max_error = max(region.tolerance, min(region.cut.error, 1) / 10)
        """What an explanation may leave of the error."""

    def get_expected(self, cut: Cut) -> Tensor:
        """The reference's value at `cut`, in the subject's layout but not its dtype."""
        return cut.layout.to_subject(self.alignment.reference_values[cut.reference_id])

    def is_explained_by(self, nodes: list[Node], sources: Values) -> bool:
        """Whether `nodes`, a changed copy of the region's, remove its error."""
        value = self.subject.compute_values(nodes, sources)[self.region.cut.id]
        return self.alignment.compute_cut_error(self.region.cut, value) <= self.max_error

    def create_difference(
        self, node: Node, kind: DifferenceKind, description: str, **fields: Any
    ) -> Difference:
        """Blame the subject's `node` for the region's error."""
        name, cut = self.subject.get_name(node), self.region.cut
        difference = Difference(name, kind, description, cut.error, frozenset([cut.id]))
        return replace(difference, **fields)

    def get_twin(self, layer: Node) -> Node | None:
        """The reference's layer that is paired with the subject's `layer`."""
        return self.reference.graph.by_id.get(self.alignment.pairing.layers.get(layer.id, -1))

    def has_same_weight(self, layer: Node, twin: Node) -> bool:
        """Whether the two layers' weight matrices are known to be equal."""
        matrices = (pair for _, *pair in self.pair_tensors(layer, twin) if pair[0].ndim > 1)
        return any(is_equal_after_cast(*pair) for pair in itertools.islice(matrices, 1))

    def pair_tensors(self, node: Node, other: Node) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Yield each tensor among the arguments of `node`, with the one that `other` has there."""
        expected_arguments = bind_arguments(other)
        for name, argument in bind_arguments(node).items():
            leaves = list_leaves(argument), list_leaves(expected_arguments.get(name))
            for leaf, expected in zip(*leaves, strict=False):
                if isinstance(expected, Value) and expected.id not in self.reference.variable_ids:
                    expected = self.alignment.reference_values[expected.id]
                if isinstance(leaf, Tensor) and isinstance(expected, Tensor):
                    yield name, leaf, self._remove_channels(expected, leaf.shape)

    def _remove_channels(self, expected: Tensor, shape: torch.Size) -> Tensor:
        """The reference's weights without the output and input channels that the model lacks."""
        cuts_by_axis = ([self.region.cut], self.region.sources)[: expected.ndim]
        for axis, cuts in enumerate(cuts_by_axis if len(shape) == expected.ndim else ()):
            for kept in (cut.layout.channels for cut in cuts if cut.layout.channels is not None):
                if len(kept) == shape[axis] < expected.shape[axis] > kept.max():
                    expected = expected.index_select(axis, kept.to(expected.device))
        return expected


def map_arguments(node: Node, convert: Callable[[Any], Any]) -> Node:
    """`node` with each tensor or dtype `x` replaced by `convert(x)`, unless that is None."""

    def map_leaf(leaf: Any) -> Any:
        new = convert(leaf) if isinstance(leaf, Tensor | torch.dtype) else None
        return leaf if new is None else new

    args, kwargs = map_leaves((node.args, node.kwargs), map_leaf)
    return replace(node, args=args, kwargs=kwargs)

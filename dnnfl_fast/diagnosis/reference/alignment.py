"""Cutting two graphs at the values that correspond, and measuring the error between the cuts."""

import bisect
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from dnnfl_fast.diagnosis.reference.pairing import is_identity, is_layer, pair_graphs
from dnnfl_fast.diagnosis.reference.recording import AlignmentError, Recording, Values
from dnnfl_fast.diagnosis.reference.values import (
    LOCAL_ROUNDING_DIVISOR,
    Layout,
    compute_error,
    compute_norm,
    find_kept_channels,
    find_layout,
)
from dnnfl_fast.graph import Node

# The search for errors that cancel runs about this many forward passes, and at least this many
# layers from each error.
_CANCELLATION_PASS_COUNT, _MIN_CANCELLATION_DEPTH = 4, 4
# A query, a key and a value projection, or a layer with its adapter.
_MAX_REGION_LAYER_COUNT = 3
_MAX_NARROWED_ERRORS = 0.1, 0.7


@dataclass(frozen=True, eq=False)
class Cut:
    """A value that both models should compute."""

    id: int
    """Of the subject's node."""
    reference_id: int
    layout: Layout
    error: float
    """The relative error of the subject's value, given the reference's at every earlier cut."""


@dataclass(frozen=True, eq=False)
class Region:
    """The operations with which each model computes `cut` from earlier cuts."""

    cut: Cut
    nodes: list[Node]
    reference_nodes: list[Node]
    sources: list[Cut]
    reference_sources: list[Cut]
    tolerance: float
    """The error that rounding explains."""

    @property
    def has_error(self) -> bool:
        return self.cut.error > self.tolerance

    @property
    def has_same_structure(self) -> bool:
        """Whether both apply the same operators to the same cuts."""
        ops, reference_ops = (
            [node.op for node in nodes if not is_identity(node)]
            for nodes in (self.nodes, self.reference_nodes)
        )
        return ops == reference_ops and self.sources == self.reference_sources


class Alignment:
    """The regions into which the cuts divide two models.

    Args:
        subject: The recording of the model under test.
        reference: That of the reference, on the same inputs.
        reference_values: The result of each of the reference's nodes.
        tolerance: The relative error that the models' declared precisions explain.
    """

    def __init__(
        self, subject: Recording, reference: Recording, reference_values: Values, tolerance: float
    ) -> None:
        self._tolerance = tolerance
        self.subject, self.reference, self.reference_values = subject, reference, reference_values
        self.pairing = pair_graphs(subject, reference)
        self.cuts: dict[int, Cut] = {}
        """By the subject's node id."""
        self.reference_cuts: dict[int, Cut] = {}
        self.regions: dict[int, Region] = {}
        self._norms: dict[int, float] = {}
        self._ids_by_size = defaultdict[tuple[int, int], list[int]](list)
        for node in reference.graph.nodes:
            if node.id in reference.variable_ids and (spec := reference.specs.get(node.id)):
                key = self.pairing.levels[1][node.id], math.prod(spec.shape)
                self._ids_by_size[key] += [node.id] * (node.id in reference.calls)
        self._find_cuts(())
        if doubtful_ids := self._list_doubtful_cuts():
            self._find_cuts(doubtful_ids)
        self.accumulated_errors = dict(self._propagate(0, math.inf))
        """At each cut, the error of the unchanged subject."""
        self.cancelled_ids = self._find_cancelled_cuts()
        """The cuts whose errors undo one another, as those of two rescaled layers do."""

    def require_common_structure(self) -> None:
        """Raise an AlignmentError if a region that has an error spans most of either model."""
        for region in self.regions.values():
            if not region.has_error or region.cut.id in self.cancelled_ids:
                continue
            for role, recording, nodes in (
                ("model", self.subject, region.nodes),
                ("reference", self.reference, region.reference_nodes),
            ):
                names = _list_layer_names(recording, nodes)
                total = len(_list_layer_names(recording, recording.graph.nodes))
                if len(names) > max(_MAX_REGION_LAYER_COUNT, total / 2):
                    raise AlignmentError(
                        f"{len(names)} of the {role}'s {total} layers, from {names[0]} to "
                        f"{names[-1]}, compute no value that the other model computes"
                    )

    def get_source_values(self, cuts: Collection[Cut]) -> Values:
        """The reference's values at `cuts`, as the subject stores them."""
        return {
            cut.id: self.subject.specs[cut.id].convert(
                cut.layout.to_subject(self.reference_values[cut.reference_id])
            )
            for cut in cuts
        }

    def compute_cut_error(self, cut: Cut, value: object) -> float:
        """The error of the subject's `value` at `cut`."""
        return compute_error(value, cut.layout.to_subject(self.reference_values[cut.reference_id]))

    def _find_cuts(self, excluded_ids: Collection[int]) -> None:
        """Run the subject once, replacing its value at each cut by the reference's."""
        subject, pairing = self.subject, self.pairing
        self.cuts, self.reference_cuts = {}, {}
        values: Values = {}
        proposed = {id: other for id, other in pairing.values.items() if id not in excluded_ids}
        reserved_ids = set(proposed.values())
        for node in subject.run_nodes(list(subject.graph.nodes), values, ()):
            if not all(
                node.id in ids for ids in (subject.variable_ids, subject.specs, subject.calls)
            ):
                continue
            value, cut = values[node.id], None
            if node.id in proposed:
                cut = self._create_cut(node, value, proposed[node.id], is_read_by_twin=True)
            else:
                twin_id = pairing.layers.get(node.id)
                if twin_id and node.id not in excluded_ids and twin_id not in reserved_ids:
                    cut = self._create_cut(node, value, twin_id, is_read_by_twin=False)
                cut = self._find_closer_cut(node, value, cut, reserved_ids)
            if cut:
                self.cuts[cut.id] = self.reference_cuts[cut.reference_id] = cut
                values |= self.get_source_values([cut])
        self.regions = {id: self._extract_region(cut) for id, cut in self.cuts.items()}

    def _create_cut(
        self, node: Node, value: object, reference_id: int, is_read_by_twin: bool
    ) -> Cut | None:
        """The cut between two values, unless their types or sizes rule it out."""
        spec, other = self.subject.specs[node.id], self.reference.specs.get(reference_id)
        is_free = reference_id in self.reference.calls and reference_id not in self.reference_cuts
        if not other or not is_free or spec.is_real != other.is_real:
            return None
        expected, layout = self.reference_values[reference_id], Layout()
        if isinstance(value, Tensor) and value.numel() == expected.numel():
            # A twin expects the same axis order, so there a transposition is an error.
            if value.shape != expected.shape or not is_read_by_twin:
                layout = find_layout(value, expected)
            is_twin = self.pairing.twins.get(node.id) == reference_id
            if is_twin and node.spec.kind == "reshape" and layout.view_shape == value.shape:
                # So are other sizes, such as another number of heads, in the same order.
                is_plain = layout.order == tuple(range(expected.ndim))
                layout = Layout() if is_plain else layout
        elif isinstance(value, Tensor):
            layout = self._find_narrowing(node, value, expected) or layout
            is_twin = self.pairing.twins.get(node.id) == reference_id
            is_comparable = is_twin and (is_read_by_twin or self.pairing.has_same_layers)
            is_comparable = is_comparable and not self._is_narrower(node, reference_id)
            is_output = node.id in self.subject.output_ids.values()
            if layout.is_identity and not (is_comparable or is_output):
                return None
        return Cut(node.id, reference_id, layout, compute_error(value, layout.to_subject(expected)))

    def _is_narrower(self, node: Node, reference_id: int) -> bool:
        """Whether `node` lacks channels, as a pruned layer and the operations after it do."""
        shape, other = self.subject.specs[node.id].shape, self.reference.specs[reference_id].shape
        sizes = zip(shape, other, strict=False)
        axes = [axis for axis, (size, other_size) in enumerate(sizes) if size != other_size]
        is_channel_axis = len(shape) == len(other) and axes == [node.axis]
        return (
            is_channel_axis
            and shape[node.axis] < other[node.axis]
            and not node.spec.is_rearrangement
        )

    def _find_narrowing(self, node: Node, value: Tensor, expected: Tensor) -> Layout | None:
        """The layout of a `value` that lacks some of the channels of `expected`."""
        sizes = enumerate(zip(value.shape, expected.shape, strict=False))
        axes = [axis for axis, (size, expected_size) in sizes if size != expected_size]
        if not self.pairing.has_same_layers or value.ndim != expected.ndim or len(axes) != 1:
            return None
        [axis], count = axes, value.shape[axes[0]]
        sources = self.subject.extract_nodes([node.id], self.cuts.__contains__)
        inherited = [
            channels
            for id in {id for each in sources for id in each.inputs} & self.cuts.keys()
            if (channels := self.cuts[id].layout.channels) is not None
        ]
        has_layer = any(each.id in self.pairing.layers for each in sources)
        is_pruned = inherited if not has_layer else axis == node.axis
        if not is_pruned or not 0 < count < expected.shape[axis]:
            return None
        layout = Layout(reference_shape=tuple(expected.shape), axis=axis)
        if (
            not has_layer
            and len(inherited[0]) == count
            and inherited[0].max() < expected.shape[axis]
        ):
            return replace(layout, channels=inherited[0])
        layout = replace(layout, channels=find_kept_channels(value, expected, axis))
        # A layer that also lacks input channels computes only part of each sum.
        max_error = _MAX_NARROWED_ERRORS[bool(inherited)]
        return layout if compute_error(value, layout.to_subject(expected)) < max_error else None

    def _find_closer_cut(
        self, node: Node, value: object, cut: Cut | None, reserved_ids: Collection[int]
    ) -> Cut | None:
        """A cut with a free value of the reference that equals `value`, or is twice as close."""
        tolerance = self.subject.specs[node.id].tolerance / LOCAL_ROUNDING_DIVISOR
        is_moved = node.spec.is_rearrangement or is_identity(node)
        if not isinstance(value, Tensor) or is_moved or (cut and cut.error <= tolerance):
            return cut
        norm = compute_norm(value)
        for id in self._ids_by_size[self.pairing.levels[0][node.id], value.numel()]:
            if id in reserved_ids or id in self.reference_cuts:
                continue
            if id not in self._norms:
                self._norms[id] = compute_norm(self.reference_values[id])
            bound = max(tolerance, self.reference.specs[id].tolerance / LOCAL_ROUNDING_DIVISOR)
            bound = min(cut.error / 2, 0.25) if cut else bound
            if abs(norm - self._norms[id]) < bound * self._norms[id]:
                other = self._create_cut(node, value, id, is_read_by_twin=False)
                cut = other if other and other.error < bound else cut
        return cut

    def _extract_region(self, cut: Cut) -> Region:
        nodes = self.subject.extract_nodes([cut.id], self.cuts.__contains__)
        others = self.reference.extract_nodes([cut.reference_id], self.reference_cuts.__contains__)
        sources, tolerances = [], []
        for recording, cuts, each in (
            (self.subject, self.cuts, nodes),
            (self.reference, self.reference_cuts, others),
        ):
            ids = {id for node in each for id in node.inputs} | {each[-1].id}
            tolerances.append(
                max(recording.specs[id].tolerance for id in ids if id in recording.specs)
            )
            found = (cuts[id] for id in ids - {each[-1].id} if id in cuts)
            sources.append(sorted(found, key=lambda source: source.id))
        # A cast to a lower precision that only the subject's code makes is a difference.
        tolerance = max(min(tolerances[0], self._tolerance), tolerances[1]) / LOCAL_ROUNDING_DIVISOR
        return Region(cut, nodes, others, sources[0], sources[1], tolerance)

    def _list_doubtful_cuts(self) -> set[int]:
        """The cuts at which the values disagree, and after which the graphs differ and disagree.

        Such a cut lies inside what one model computes in a single step, as a merged layer does.
        """
        doubtful_ids = set()
        for region in self.regions.values():
            has_layer = any(node.id in self.pairing.layers for node in region.nodes)
            if not region.has_error or region.has_same_structure or has_layer:
                continue
            counts = [
                sum(bool(node.spec.affine_in) and not node.spec.is_rearrangement for node in nodes)
                for nodes in (region.nodes, region.reference_nodes)
            ]
            for source in region.sources:
                # Equal operators are separate faults, unless one may have absorbed affine steps.
                is_separate = self.regions[source.id].has_same_structure and len(set(counts)) == 1
                is_large = source.error >= min(region.cut.error, 1) / 4
                if self.regions[source.id].has_error and is_large and not is_separate:
                    doubtful_ids.add(source.id)
        return doubtful_ids

    def _propagate(self, start: int, stop: float) -> Iterator[tuple[int, float]]:
        """Yield the error at each cut with `start <= id <= stop`, given correct earlier cuts."""
        ends = [id for id in self.cuts if start <= id <= stop]
        nodes = self.subject.extract_nodes(ends, lambda id: id < start and id in self.cuts)
        source_ids = {id for node in nodes for id in node.inputs if id < start}
        values = self.get_source_values([self.cuts[id] for id in source_ids & self.cuts.keys()])
        for node in self.subject.run_nodes(nodes, values, ()):
            if node.id in self.cuts:
                yield node.id, self.compute_cut_error(self.cuts[node.id], values[node.id])

    def _find_cancelled_cuts(self) -> set[int]:
        failing_ids = [id for id, region in self.regions.items() if region.has_error]
        layer_ids, cancelled = sorted(self.pairing.layers), set[int]()
        depth = _CANCELLATION_PASS_COUNT * len(layer_ids) // max(1, len(failing_ids))
        last_reader: dict[int, float] = {
            s.id: id for id, region in self.regions.items() for s in region.sources
        }
        last_reader |= dict.fromkeys(self.subject.output_ids.values(), math.inf)
        for start in failing_ids[:-1]:
            if start in cancelled:
                continue
            index = bisect.bisect(layer_ids, start) + max(depth, _MIN_CANCELLATION_DEPTH)
            stop = layer_ids[index] if index < len(layer_ids) else max(self.cuts)
            is_first = start == failing_ids[0]
            errors = self.accumulated_errors if is_first else dict(self._propagate(start, stop))
            stop = max(errors)
            # For each cut, the failing cuts whose errors reach it.
            causes: dict[int, set[int]] = {}
            for id, error in errors.items():
                region = self.regions[id]
                inherited = set[int]().union(*(causes.get(s.id, ()) for s in region.sources))
                inflow = max((errors.get(s.id, 0) for s in region.sources), default=0)
                if region.has_error:
                    is_undone = inherited and error < min(region.cut.error, 1) / 10
                    causes[id] = set() if is_undone else inherited | {id}
                else:
                    is_undone = error <= min(region.tolerance, inflow / 1000)
                    causes[id] = set() if is_undone else inherited
            live = set[int]().union(*(causes[id] for id in causes if last_reader.get(id, 0) > stop))
            cancelled |= errors.keys() & set(failing_ids) - live
        return cancelled


def _list_layer_names(recording: Recording, nodes: Collection[Node]) -> list[str]:
    return list(dict.fromkeys(node.scope for node in nodes if is_layer(recording, node)))

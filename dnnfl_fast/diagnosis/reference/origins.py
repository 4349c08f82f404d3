"""Finding the operation at which two differently built regions begin to differ, by activations."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from dnnfl_fast.diagnosis.reference.alignment import Alignment, Region
from dnnfl_fast.diagnosis.reference.arguments import describe_argument_changes, format_call
from dnnfl_fast.diagnosis.reference.pairing import is_copy
from dnnfl_fast.diagnosis.reference.recording import Values
from dnnfl_fast.diagnosis.reference.values import compute_error, compute_norm, find_layout
from dnnfl_fast.diagnosis.reference.weights import is_equal_after_cast
from dnnfl_fast.graph import Node
from dnnfl_fast.graph.nodes import INPUT

_MAX_LISTED_OPS, _MAX_SIBLING_COUNT = 6, 64


@dataclass(frozen=True)
class Origin:
    """The operation that is at fault."""

    node: Node
    description: str
    is_omitted: bool = False
    """Whether `node` is the reference's, and the subject has no such operation."""
    span: Sequence[Node] = ()
    """All of the operations that have no counterpart, if there may be several."""
    unmatched: Sequence[Node] = ()
    """The subject's operations whose results the reference does not compute."""


class OriginFinder:
    """Compares the values inside one region.

    Args:
        alignment: Of the two models.
        region: One of its regions that has an error.
        values: The results of `region.nodes` and their sources.
        threshold: The relative error up to which two values are equal.
    """

    def __init__(
        self, alignment: Alignment, region: Region, values: Values, threshold: float
    ) -> None:
        self._alignment, self._region, self._threshold = alignment, region, threshold
        self._subject, self._reference = alignment.subject, alignment.reference
        ids = {id for node in region.reference_nodes for id in (node.id, *node.inputs)}
        ids |= {cut.reference_id for cut in region.sources}
        self._values = values
        self._reference_values = {id: alignment.reference_values[id] for id in ids}

    def find_origin(self) -> Origin:
        """Exclude the last operations that are right on the reference's operands, and the first
        whose results the reference computes too. What remains is at fault."""
        region = self._region
        nodes, others = ({n.id: n for n in each} for each in (region.nodes, region.reference_nodes))
        reader, id, other_id = region.nodes[-1], region.cut.id, region.cut.reference_id
        while id in nodes and other_id in others and self._is_right(nodes[id], others[other_id]):
            reader = nodes[id]
            pairs = list(zip(reader.inputs, others[other_id].inputs, strict=True))
            id, other_id = max(pairs, key=lambda pair: self._compute_pair_error(*pair))
        unmatched = self._list_unmatched(region.nodes, id, self._values, self._reference_values)
        missing = self._list_unmatched(
            region.reference_nodes, other_id, self._reference_values, self._values
        )
        for node, other in itertools.product(unmatched[:_MAX_SIBLING_COUNT], missing):
            # Handwritten code can spread one factor over several arithmetic steps.
            is_telling = not node.spec.is_elementwise or len(unmatched) == len(missing)
            origin = (
                is_telling
                and self._are_siblings(node, other)
                and self.compare_arguments(node, other)
            )
            if origin:
                return replace(origin, unmatched=unmatched)
        if unmatched or missing:
            return replace(self._compare_operations(unmatched, missing), unmatched=unmatched)
        if not self.is_match(self._values[id], self._reference_values[other_id]):
            names = self._describe_value(id, False), self._describe_value(other_id, True)
            return Origin(reader, f"it reads {names[0]} where the reference reads {names[1]}")
        node = self._subject.graph.by_id.get(id, reader)
        node = node if node.spec.is_rearrangement else reader
        return Origin(node, "its axes are in another order than the reference's")

    def compare_arguments(self, node: Node, other: Node) -> Origin | None:
        """Blame the literal arguments in which `node` differs from `other`, if they matter."""

        def has_effect(changed: Node) -> bool:
            result = self._subject.compute_values([changed], self._values)[node.id]
            return compute_error(result, self._values[node.id]) > self._region.tolerance / 8

        clauses = describe_argument_changes(node, other, has_effect)
        return Origin(node, " and ".join(clauses)) if clauses else None

    def _compare_operations(self, unmatched: list[Node], missing: list[Node]) -> Origin:
        levels = self._alignment.pairing.levels
        nodes, others = _drop_copies(unmatched, missing), _drop_copies(missing, unmatched)
        ops, reference_ops = ([node.op for node in each] for each in (nodes, others))
        if omitted := _subtract_subsequence(others, ops):
            description = f"the model omits the reference's {_format_ops(omitted)}"
            return Origin(_select_root(omitted, levels[1]), description, True, omitted)
        if extra := _subtract_subsequence(nodes, reference_ops):
            description = f"it applies an extra {_format_ops(extra)}, which the reference lacks"
            return Origin(_select_root(extra, levels[0]), description, span=extra)
        root = _select_root(nodes or unmatched or self._region.nodes[-1:], levels[0])
        pairs = list(zip(nodes, others, strict=True)) if ops == reference_ops else []
        pairs += [(root, other) for other in others if other.op == root.op][:1]
        for node, other in pairs:
            if origin := self.compare_arguments(node, other):
                return origin
        if ops == reference_ops:
            return Origin(root, f"its {root.op} gives another result than the reference's")
        own, expected = _format_ops(nodes), _format_ops(others)
        return Origin(root, f"it applies {own} where the reference applies {expected}", span=nodes)

    def _is_right(self, node: Node, other: Node) -> bool:
        """Whether `node` gives the result of `other` from the operands of `other`."""
        if node.op != other.op or not 0 < len(node.inputs) == len(other.inputs):
            return False
        operands = {}
        for id, other_id in zip(node.inputs, other.inputs, strict=True):
            value, spec = self._reference_values[other_id], self._subject.specs.get(id)
            operands[id] = spec.convert(value) if spec and isinstance(value, Tensor) else value
        result = self._subject.compute_values([node], operands)[node.id]
        expected = self._reference_values[other.id]
        pairs = [(result, expected)]
        if isinstance(result, tuple | list) and isinstance(expected, tuple | list):
            pairs = list(zip(result, expected, strict=False))
        return all(compute_error(*pair) <= self._threshold for pair in pairs)

    def _are_siblings(self, node: Node, other: Node) -> bool:
        """Whether both apply one operator to equal first operands that depend on the inputs."""
        operands = self._subject.list_operands(node), self._reference.list_operands(other)
        if node.op != other.op or is_copy(node) or not all(operands):
            return False
        # A folded or merged layer differs in its bias too, which is no fault.
        weights = [w for n in (node, other) if isinstance(w := n.kwargs.get("weight"), Tensor)]
        if len(weights) == 2 and not is_equal_after_cast(*weights):
            return False
        return self._compute_pair_error(operands[0][0], operands[1][0]) <= self._threshold

    def _compute_pair_error(self, id: int, other_id: int) -> float:
        return compute_error(self._values[id], self._reference_values[other_id])

    def is_match(self, value: object, other: object) -> bool:
        """Whether the two are equal in some order of their axes."""
        if not (isinstance(value, Tensor) and isinstance(other, Tensor)):
            return False
        if value.numel() != other.numel():
            return False
        if compute_error(value, other.reshape(value.shape)) <= self._threshold:
            return True
        norms = compute_norm(value), compute_norm(other)
        if not math.isclose(*norms, rel_tol=self._threshold):
            return False
        return compute_error(value, find_layout(value, other).to_subject(other)) <= self._threshold

    def _list_unmatched(
        self, nodes: Sequence[Node], end: int, values: Values, others: Values
    ) -> list[Node]:
        """The `nodes` that reach `end` only through values that are not among `others`."""
        unmatched, pending = [], {end}
        for node in reversed(nodes):
            if node.id in pending and not any(
                self.is_match(values[node.id], other) for other in others.values()
            ):
                unmatched.append(node)
                pending.update(node.inputs)
        return unmatched[::-1]

    def _describe_value(self, id: int, is_reference: bool) -> str:
        recording = self._reference if is_reference else self._subject
        if id == INPUT:
            return "the input"
        return f"the result of {recording.get_name(recording.graph.by_id[id])}"


def _drop_copies(nodes: list[Node], others: list[Node]) -> list[Node]:
    """`nodes` without casts and views, unless neither model has anything else."""

    def list_computations(each: list[Node]) -> list[Node]:
        return [n for n in each if n.op == "dropout" or not (is_copy(n) or n.op == "input")]

    ops, other_ops = ([node.op for node in list_computations(each)] for each in (nodes, others))
    return list_computations(nodes) if ops or other_ops else nodes


def _subtract_subsequence(nodes: list[Node], ops: Sequence[str]) -> list[Node]:
    """The `nodes` that remain without `ops`; none unless `ops` occur among them in order."""
    remaining, rest = list(ops), []
    for node in reversed(nodes):
        if remaining and remaining[-1] == node.op:
            remaining.pop()
        else:
            rest.append(node)
    return [] if remaining else rest[::-1]


def _select_root(nodes: Sequence[Node], levels: dict[int, int]) -> Node:
    """The first of the deepest `nodes`. A shallower one may only build a mask in another format."""
    computations = [node for node in nodes if not node.spec.is_rearrangement] or nodes
    source_levels = [max((levels[id] for id in node.inputs), default=0) for node in computations]
    is_deep = [level > 0 for level in source_levels]
    return computations[is_deep.index(True) if any(is_deep) else 0]


def _format_ops(nodes: Collection[Node]) -> str:
    ops = list(dict.fromkeys(map(format_call, nodes)))
    return ", ".join(ops[:_MAX_LISTED_OPS]) + " and more" * (len(ops) > _MAX_LISTED_OPS)

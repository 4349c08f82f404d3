"""How relevance passes from each kind of operation to its operands."""

import dataclasses
import operator
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dnnfl_fast.adequacy.paths.alpha_beta import STABILIZER, AlphaBeta
from dnnfl_fast.errors import InputError
from dnnfl_fast.graph import Graph, Node
from dnnfl_fast.graph.nodes import Value, map_leaves

_Weighting = Callable[[Tensor], Tensor]
"""Maps an operand to its weight when the relevance of a sum is divided."""


class RelevanceRule(NamedTuple):
    targets: tuple[int, ...]
    """The values that receive relevance."""
    reads: tuple[int, ...]
    """The values that `apply` needs."""
    apply: Callable[[Mapping[int, Any], Any, int], list[Any]]
    """(values, the node's relevance, batch size) -> each target's. The relevance of a tuple of
    tensors is a dict by position."""


def plan_rules(
    graph: Graph, observed: Collection[int]
) -> tuple[dict[int, RelevanceRule], set[int]]:
    """Return the rules by node in backward order, and the values that receive relevance."""
    required = set(observed)
    for node in graph.nodes:
        if not required.isdisjoint(node.inputs):
            required.add(node.id)
    rules, reached, nonnegative = {}, {graph.output}, _find_nonnegative_values(graph)
    normalized: set[int] = set()
    for node in reversed(graph.nodes):
        if node.id in reached:
            rules[node.id] = rule = _create_rule(
                graph, node, required, nonnegative, node.id in normalized
            )
            reached.update(rule.targets)
            is_normalization = node.spec.kind == "normalization"
            if is_normalization or (node.id in normalized and not node.spec.is_layer):
                normalized.update(rule.targets)
    return rules, reached


def _create_rule(
    graph: Graph,
    node: Node,
    required: Collection[int],
    nonnegative: Collection[int],
    normalized: bool,
) -> RelevanceRule:
    """Operands that are not `required` take their share of relevance, but it is not computed.

    A `normalized` result is relevant even where it is 0, so signed shares of it have no bound.
    """
    signals, rule_name = _get_signal_operands(graph, node), node.spec.relevance
    targets = tuple(value_id for value_id in dict.fromkeys(signals) if value_id in required)
    if not targets:
        return RelevanceRule((), (), lambda *_: [])
    if rule_name == "alpha-beta" and len(node.inputs) == 1 and "weight" in node.kwargs:
        if isinstance(node.kwargs["weight"], Tensor):
            rule = AlphaBeta(node, signals[0] in nonnegative)
            return RelevanceRule(
                targets, targets, lambda values, r, _: [rule(values[signals[0]], r)]
            )
    elif node.function is operator.getitem and isinstance(node.args[1], int):
        return RelevanceRule(
            targets, (), lambda _, relevance, row_count: [{node.args[1]: relevance}]
        )
    is_scaling = node.spec.kind == "arithmetic" and len(signals) == 1
    if rule_name == "identity" or (is_scaling and _get_shape(graph, signals[0]) == node.shape):
        return RelevanceRule(targets, (), lambda _, relevance, row_count: [relevance])
    weighting: _Weighting = torch.abs if normalized and rule_name == "addition" else _keep_sign
    shapes = [_get_shape(graph, value_id) for value_id in set(signals)]
    if node.op == "add" and not node.kwargs and node.shape and shapes == [node.shape] * 2:
        return RelevanceRule(
            targets, node.inputs, partial(_propagate_residual, node, targets, weighting)
        )
    if rule_name in ("route", "addition", "sum", "product"):
        # Each factor of a product accounts for all of it, so they share.
        share = {"route": None, "product": 1 / len(signals)}.get(rule_name, 1.0)
        apply = partial(
            _propagate_by_gradient, _make_differentiable(node), targets, share, weighting
        )
        return RelevanceRule(targets, node.inputs, apply)
    raise InputError(
        f"relevance cannot pass through {node.op} in {node.scope or 'forward'}: "
        "choose layers that come after it"
    )


def _find_nonnegative_values(graph: Graph) -> set[int]:
    """Return the values that are known never to be negative."""
    nonnegative: set[int] = set()
    for node in graph.nodes:
        constants = any(isinstance(leaf, Tensor) for leaf in node.list_leaves())
        inherited = (
            node.spec.preserves_sign and not constants and nonnegative.issuperset(node.inputs)
        )
        clipped = node.op == "hardtanh" and node.kwargs.get("min_val", -1) >= 0
        if node.spec.is_nonnegative or inherited or clipped:
            nonnegative.add(node.id)
    return nonnegative


def _get_signal_operands(graph: Graph, node: Node) -> tuple[int, ...]:
    """Return the operands that carry the signal, and do not only gate or scale it."""
    if node.spec.kind == "attention":
        value = node.args[2] if len(node.args) > 2 else node.kwargs["value"]
        return (value.id,) if isinstance(value, Value) else ()
    if node.spec.signal_is_first_operand:
        return node.inputs[:1]
    if node.op == "where":
        condition = node.args[node.function is Tensor.where]
        return tuple(value_id for value_id in node.inputs if Value(value_id) != condition)
    if node.spec.relevance == "product":
        return (
            tuple(value_id for value_id in node.inputs if not _is_gate(graph, value_id))
            or node.inputs
        )
    return node.inputs


def _is_gate(graph: Graph, value_id: int) -> bool:
    node = graph.by_id.get(value_id)
    while node and (node.spec.relevance == "route" or node.spec.kind == "identity") and node.inputs:
        node = graph.by_id.get(node.inputs[0])
    return node is not None and node.spec.is_gate


def _get_shape(graph: Graph, value_id: int) -> tuple[int, ...] | None:
    return graph.by_id[value_id].shape if value_id in graph.by_id else graph.input_shape


def _keep_sign(value: Tensor) -> Tensor:
    return value


def _propagate_residual(
    node: Node,
    targets: tuple[int, ...],
    weighting: _Weighting,
    values: Mapping[int, Any],
    relevance: Tensor,
    row_count: int,
) -> list[Tensor]:
    terms = {value_id: weighting(values[value_id]) for value_id in node.inputs}
    ratio = _divide_stabilized(relevance, torch.add(*terms.values()))
    return [terms[value_id] * ratio for value_id in targets]


def _propagate_by_gradient(
    node: Node,
    targets: tuple[int, ...],
    share: float | None,
    weighting: _Weighting,
    values: Mapping[int, Any],
    relevance: Any,
    row_count: int,
) -> list[Tensor]:
    """Route relevance to the selected elements, or divide it by their contributions."""
    values = {value_id: weighting(values[value_id]) for value_id in node.inputs}
    leaves = {value_id: values[value_id].detach().requires_grad_() for value_id in targets}
    with torch.enable_grad():
        result = node({**values, **leaves}, row_count)
    if isinstance(relevance, dict):
        outputs, seeds = [result[index] for index in relevance], list(relevance.values())
    else:
        outputs = [result]
        seeds = [
            relevance
            if share is None
            else _divide_stabilized(relevance, result.detach()).mul_(share)
        ]
    gradients = torch.autograd.grad(outputs, list(leaves.values()), seeds, materialize_grads=True)
    pairs = zip(targets, gradients, strict=True)
    return [
        gradient if share is None else gradient * values[value_id] for value_id, gradient in pairs
    ]


def _divide_stabilized(relevance: Tensor, total: Tensor) -> Tensor:
    stabilized = torch.copysign(total.new_full((), STABILIZER), total).add_(total)
    return torch.div(relevance, stabilized, out=stabilized)


def cast_to_float32(tree: Any) -> Any:
    """Cast floating-point tensors, since quotients of small sums are inaccurate in 16 bits."""
    return map_leaves(
        tree, lambda t: t.float() if isinstance(t, Tensor) and t.is_floating_point() else t
    )


def _make_differentiable(node: Node) -> Node:
    """Return `node` in float32, with the attention weights detached."""

    def apply_attention(query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Any:
        return node.function(query.detach(), key.detach(), *args, **kwargs)

    function = apply_attention if node.spec.kind == "attention" else node.function
    args, kwargs = cast_to_float32((node.args, node.kwargs))
    return dataclasses.replace(node, function=function, args=args, kwargs=kwargs)

"""Bypassing or repeating one of a model's operations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from dnnfl_fast.errors import InputError
from dnnfl_fast.graph import Graph, Trace
from dnnfl_fast.graph.nodes import INPUT
from dnnfl_fast.graph.units import UnitGroup
from dnnfl_fast.runtime.interventions import (
    InterceptedForward,
    NodeReplacement,
    OperationRef,
    find_operation_nodes,
)


@dataclass(frozen=True)
class Rewiring(NodeReplacement):
    """Runs a shape-preserving operation `times` times in a row; 0 bypasses it."""

    times: int

    def compute(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Tensor:
        inputs: Tensor = args[0]
        # An in-place operation must return its input, which later code may go on using.
        is_in_place = kwargs.get("inplace") or getattr(function, "__name__", "").endswith("_")
        value = inputs if self.times or is_in_place else inputs.clone()
        for _ in range(self.times):
            value = function(value, *args[1:], **kwargs)
            if value.shape != inputs.shape:
                raise InputError(f"layer {self.target.scope!r} does not keep its input's shape")
        return value


def find_rewirable_operation(graph: Graph, layer: UnitGroup) -> OperationRef | None:
    """The operation of `layer`, if it is a hidden layer that preserves the shape of its input."""
    nodes = [graph.by_id[id] for id in layer.nodes]
    if not nodes or graph.output in layer.outputs:
        return None
    scope, op = nodes[0].scope, nodes[0].op
    if nodes != [node for node in graph.nodes if (node.scope, node.op) == (scope, op)]:
        return None
    for node in nodes:
        source = node.inputs[0] if node.inputs else node.id
        input_shape = graph.input_shape if source == INPUT else graph.by_id[source].shape
        if source == node.id or node.shape is None or node.shape != input_shape:
            return None
    return OperationRef(scope, op, None, layer.outputs != layer.nodes)


def find_activations(trace: Trace) -> dict[str, OperationRef]:
    """The calls of hidden activation functions, by the name of their innermost site."""
    graph = trace.graph if trace.fallback_reason else trace.graph.prune()
    by_node: dict[int, tuple[str, OperationRef]] = {}
    for name, site in trace.sites.items():
        node = graph.by_id.get(site.node)
        if node and node.spec.is_activation and node.id != graph.output and node.id not in by_node:
            ids = [call.id for call in find_operation_nodes(trace, node.scope, node.op)]
            by_node[node.id] = name, OperationRef(node.scope, node.op, ids.index(node.id) + 1)
    return dict(by_node.values())


def is_rewiring_untrained(model: nn.Module) -> bool:
    """Whether `model` is rewired, but its rewired `forward` never ran with gradients."""
    return isinstance(model.forward, InterceptedForward) and not model.forward.ran_with_gradients

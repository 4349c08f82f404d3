"""Rewriting a traced graph for gradients along straight paths."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from dnnfl_fast.attribution import layers
from dnnfl_fast.attribution.points import PathPoints
from dnnfl_fast.attribution.ties import TiePlan
from dnnfl_fast.graph import convolutions
from dnnfl_fast.graph.fusion import averages_pixels, fuse_graph
from dnnfl_fast.graph.nodes import INPUT, Graph, Node, Value, map_leaves

_BATCH = -1
"""The id of the node that makes `PathPoints` into a tensor."""


def split_affine_prefix(graph: Graph) -> tuple[Graph, Graph]:
    """The affine prefix, which maps a straight path to a straight path, and the rest."""
    graph = graph.prune()
    last_use = {id: node.id for node in graph.nodes for id in node.inputs}
    prefix_length, needed_until = 0, last_use.get(INPUT, 0)
    for count, node in enumerate(itertools.takewhile(_is_affine, graph.nodes[:-1]), 1):
        if needed_until <= node.id and node.shape is not None:
            prefix_length = count
        needed_until = max(needed_until, last_use[node.id])
    if not prefix_length:
        return Graph((), INPUT, graph.input_shape), graph
    last = graph.nodes[prefix_length - 1]
    suffix = Graph(
        _redirect_inputs(graph.nodes[prefix_length:], last.id, INPUT),
        graph.output,
        last.shape or (),
    )
    return Graph(graph.nodes[:prefix_length], last.id, graph.input_shape), suffix


def build_differentiable_graph(graph: Graph) -> tuple[Graph, TiePlan]:
    """The fused graph, with custom backward passes where `layers` has them, else autograd's.

    It takes `PathPoints`, and materializes one sub-batch at a time, which stays in cache.
    """
    graph = _reorder_nodes(graph)
    # An activation's derivative needs its input, so it stays a step of its own.
    keep = [id for node in graph.nodes if node.spec.is_activation for id in node.inputs]
    fused = fuse_graph(graph, keep)
    ties = TiePlan(graph, fused)

    def replace_layer(node: Node) -> Node:
        function = node.function
        if isinstance(function, convolutions.Convolution):
            if isinstance(function.padding, str):
                return node
            layer = function
            if node.id in ties.direct:
                layer = convolutions.create_direct_convolution(vars(function))
            rectified = [consumer.op for consumer in fused.consumers[node.id]] == ["relu"]
            function = layers.create_convolution(
                layer, _get_shape(fused, node.inputs[0]), rectified
            )
            return replace(node, function=function)
        if function is convolutions.dense:
            return replace(node, function=layers.run_dense)
        if node.op == "relu":
            function = layers.create_rectifier(
                _owns_input(fused, node), _owns_gradient(fused, node)
            )
            return replace(node, function=function, args=(Value(node.inputs[0]),), kwargs={})
        if node.op == "max_pool2d" and len(node.shape or ()) == 3:
            return replace(node, function=layers.run_max_pool)
        if averages_pixels(graph, node):
            args = (Value(node.inputs[0]),)
            return replace(node, function=layers.compute_channel_means, args=args, kwargs={})
        # The Executor's pooling kernel has no gradient.
        return graph.by_id[node.id] if node.spec.kind == "pooling" else node

    batch = Node(_BATCH, "points", PathPoints.materialize, (Value(INPUT),), shape=graph.input_shape)
    nodes = batch, *_redirect_inputs(map(replace_layer, fused.nodes), INPUT, _BATCH)
    return Graph(nodes, nodes[-1].id, graph.input_shape), ties


def _redirect_inputs(nodes: Iterable[Node], old: int, new: int) -> tuple[Node, ...]:
    def redirect(tree: Any) -> Any:
        return map_leaves(tree, lambda x: Value(new) if type(x) is Value and x.id == old else x)

    return tuple(
        replace(node, args=redirect(node.args), kwargs=redirect(node.kwargs)) for node in nodes
    )


def _is_affine(node: Node) -> bool:
    if node.spec.affine_in == "all":
        return True
    first_only = len(node.inputs) == 1 and bool(node.args) and isinstance(node.args[0], Value)
    is_nonlinear = node.kwargs.get("rounding_mode") or node.kwargs.get("training")
    return node.spec.affine_in == "first" and first_only and not is_nonlinear


def _reorder_nodes(graph: Graph) -> Graph:
    """Swap adjacent nodes that commute, where the second shrinks the input of the first."""
    nodes = dict(graph.by_id)
    for first in graph.nodes:
        second, *others = graph.consumers[first.id] or [first]
        if not others and _should_swap(graph, first, second):
            args = Value(*first.inputs), *second.args[1:]
            nodes[first.id] = replace(second, id=first.id, args=args)
            args = Value(first.id), *first.args[1:]
            nodes[second.id] = replace(first, id=second.id, args=args, shape=second.shape)
    return graph.with_nodes(nodes.values())


def _should_swap(graph: Graph, first: Node, second: Node) -> bool:
    if (first.op, second.op) != ("avg_pool2d", "conv2d") or len(second.inputs) > 1:
        return (first.op, second.op) == ("relu", "max_pool2d")
    input_shape, output_shape = _get_shape(graph, first.inputs[0]), second.shape or ()
    weight, bias = second.kwargs["weight"], second.kwargs["bias"]
    has_same_size = input_shape == first.shape and input_shape[1:] == output_shape[1:]
    return (
        has_same_size
        and output_shape[0] < input_shape[0]
        and weight.shape[2:] == (1, 1)
        and bias is None
    )


def _get_shape(graph: Graph, id: int) -> tuple[int, ...]:
    return graph.input_shape if id == INPUT else graph.by_id[id].shape or ()


def _owns_input(graph: Graph, node: Node) -> bool:
    source = node.inputs[0]
    if source == INPUT:
        return len(graph.consumers[source]) == 1
    # Autograd saves the result of some operations, but not of these.
    producer = graph.by_id[source]
    is_free = producer.spec.allocates_gradient or producer.op == "add"
    return is_free and len(graph.consumers[source]) == 1


def _owns_gradient(graph: Graph, node: Node) -> bool:
    """A sum passes one gradient tensor to both terms, unless a newly allocated one is added."""
    return any(
        use.spec.allocates_gradient and use.inputs[0] == node.id for use in graph.consumers[node.id]
    )

"""Rewriting a graph to run faster: normalization folded, channels last, operations fused."""

import dataclasses
import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dnnfl_fast.graph import convolutions, operations
from dnnfl_fast.graph.nodes import INPUT, Graph, Node, Value
from dnnfl_fast.kernels import pooling

MIN_PACKED_TOKEN_COUNT = 32


def fuse_graph(graph: Graph, keep: Collection[int] = ()) -> Graph:
    """An equivalent graph, up to rounding, that still computes the values in `keep`.

    Args:
        graph: A traced graph.
        keep: The ids of values that must be computed and never overwritten.

    Returns:
        The fused graph. A fused node has the id of the last node that it replaces.
    """
    graph = graph.prune(keep)
    keep = {*keep, graph.output, INPUT}
    nodes = dict(graph.by_id)
    claimed: set[int] = set()
    get_sole_consumer = partial(find_sole_consumer, graph, keep, claimed)
    # Backwards, so that a residual sum fuses with the later of two convolutions.
    for node in reversed(graph.nodes):
        if _has_constant_weights(node) and node.shape is not None:
            chain, fused = _fuse_chain(graph, node, get_sole_consumer)
            claimed.update(member.id for member in chain)
            for member in chain[:-1]:
                del nodes[member.id]
            nodes[fused.id] = fused
    for node in list(nodes.values()):
        if node.function in (F.max_pool2d, F.avg_pool2d) and (pool := _create_fast_pooling(node)):
            nodes[node.id] = dataclasses.replace(node, function=pool)
        supports_inplace = node.spec.supports_inplace and node.function is getattr(F, node.op)
        if supports_inplace and len(node.args) == 1 and node.inputs[0] not in keep:
            source = nodes[node.inputs[0]]
            if source.spec.allocates_result and len(graph.consumers[source.id]) == 1:
                nodes[node.id] = dataclasses.replace(node, kwargs=node.kwargs | {"inplace": True})
    return graph.with_nodes(nodes.values())


def pack_dense_weights(graph: Graph) -> Graph:
    """A fused graph in which dense layers with many tokens per input have prepacked weights."""

    def pack_node(node: Node) -> Node:
        parameters = get_dense_parameters(node)
        if not parameters or math.prod((node.shape or ())[:-1]) < MIN_PACKED_TOKEN_COUNT:
            return node
        function = convolutions.create_packed_dense(*parameters)
        return dataclasses.replace(node, function=function, kwargs={})

    return graph.with_nodes(map(pack_node, graph.nodes))


def find_sole_consumer(
    graph: Graph, keep: Collection[int], claimed: Collection[int], node: Node
) -> Node | None:
    """The only node that reads `node`, unless `node` is in `keep` or that one is in `claimed`."""
    consumers = graph.consumers[node.id]
    is_fusible = node.id not in keep and len(consumers) == 1 and consumers[0].id not in claimed
    return consumers[0] if is_fusible else None


def get_activation(node: Node) -> Callable[..., Any]:
    """The node's function or, for some arguments, the equivalent one that takes none."""
    if node.function is F.gelu and node.kwargs.get("approximate") == "tanh":
        return convolutions.gelu_tanh
    if node.function is F.hardtanh and len(node.inputs) == 1:
        limits = dict(zip(("min_val", "max_val"), node.args[1:], strict=False)) | node.kwargs
        if (limits.get("min_val"), limits.get("max_val")) == (0, 6):
            return F.relu6
    return node.function


def averages_pixels(graph: Graph, node: Node) -> bool:
    """Whether `node` reduces each channel of an image to its mean, as a single pixel."""
    if node.op not in ("mean", "adaptive_avg_pool2d") or node.kwargs.get("dtype"):
        return False
    input_shape = graph.get_shape(node.inputs[0]) or ()
    return len(input_shape) == 3 and node.shape == (input_shape[0], 1, 1)


def get_dense_parameters(node: Node) -> tuple[Tensor, Tensor | None] | None:
    """The weight and bias for `F.linear`, if `node` is a dense layer of a fused graph."""
    if node.function is convolutions.dense:
        return node.kwargs["weight"], node.kwargs["bias"]
    if node.function is operations.addmm and node.args == tuple(map(Value, node.inputs)):
        return node.kwargs["weight"].T, node.kwargs["bias"]
    return None


def fold_batch_norm(
    weight: Tensor, bias: Tensor | None, norm: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """The weights of a layer merged with the `batch_norm` whose keyword arguments are `norm`."""
    scale = torch.rsqrt(norm["running_var"].float() + norm["eps"])
    if norm["weight"] is not None:
        scale = scale * norm["weight"]
    shift = ((0 if bias is None else bias.float()) - norm["running_mean"].float()) * scale
    if norm["bias"] is not None:
        shift = shift + norm["bias"]
    folded = weight * scale.reshape(-1, *[1] * (weight.ndim - 1))
    return folded.to(weight.dtype), shift.to(weight.dtype)


def _create_fast_pooling(node: Node) -> Callable[..., Any] | None:
    """A faster function for a pooling node with a square window and otherwise default options."""
    arguments = dict(zip(("kernel_size", "stride", "padding"), node.args[1:], strict=False))
    defaults = {
        "dilation": 1,
        "ceil_mode": False,
        "return_indices": False,
        "count_include_pad": True,
    }
    is_average = node.function is F.avg_pool2d
    remaining_names = (
        ("ceil_mode", "count_include_pad", "divisor_override") if is_average else tuple(defaults)
    )
    arguments |= dict(zip(remaining_names, node.args[4:], strict=False)) | node.kwargs
    size = arguments.pop("kernel_size", None)
    sides = size, arguments.pop("stride", None) or size, arguments.pop("padding", 0)
    vertical, horizontal = zip(*map(convolutions.expand_to_pair, sides), strict=True)
    if vertical != horizontal or any(
        value != defaults.get(key) for key, value in arguments.items()
    ):
        return None
    size, stride, padding = vertical

    def pool(inputs: Tensor, *args: Any, **kwargs: Any) -> Any:
        if pooling.is_supported(inputs):
            return pooling.pool_images(inputs, size, stride, padding, is_average)
        return node.function(inputs, *args, **kwargs)

    return pool if node.args else None


def _has_constant_weights(node: Node) -> bool:
    is_layer = node.spec.is_layer and node.function is node.spec.function
    return is_layer and len(node.inputs) == 1 and isinstance(node.args[0], Value)


def _fuse_chain(
    graph: Graph, first: Node, get_sole_consumer: Callable[[Node], Node | None]
) -> tuple[list[Node], Node]:
    """Fuse the longest prefix of: layer `first`, normalization, residual sum, activation."""
    chain, kwargs = [first], dict(first.kwargs)
    consumer = get_sole_consumer(first)
    if consumer and _is_foldable(consumer) and first.axis == 1:
        kwargs["weight"], kwargs["bias"] = fold_batch_norm(
            kwargs["weight"], kwargs["bias"], consumer.kwargs
        )
        chain.append(consumer)
        consumer = get_sole_consumer(consumer)
    function, args = first.function, first.args
    if first.op == "conv2d" and len(first.shape or ()) == 3:
        convolution = convolutions.create_convolution(kwargs, first.shape or ())
        if consumer and (other := find_residual_operand(graph, consumer, chain[-1])):
            args = (*args, other)
            chain.append(consumer)
            consumer = get_sole_consumer(consumer)
        if consumer and convolution.can_fuse(get_activation(consumer), residual=len(args) > 1):
            convolution.activation = get_activation(consumer)
            chain.append(consumer)
        function, kwargs = convolution, {}
    elif function is F.linear:
        function = convolutions.dense
    return chain, dataclasses.replace(
        first, id=chain[-1].id, function=function, args=args, kwargs=kwargs
    )


def _is_foldable(node: Node) -> bool:
    return node.function is F.batch_norm and len(node.inputs) == 1 and not node.kwargs["training"]


def find_residual_operand(graph: Graph, node: Node, branch: Node) -> Value | None:
    """The other term, if `node` adds a value of the same shape to `branch`."""
    if node.op != "add" or node.kwargs or len(node.inputs) != 2 or len(node.args) != 2:
        return None
    other = node.inputs[node.inputs[0] == branch.id]
    return Value(other) if graph.get_shape(other) == branch.shape else None

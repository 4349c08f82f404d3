"""Rewrites of a fused graph for inference with the native CPU kernels."""

import copy
import dataclasses
import math
import operator
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from dnnfl_fast.graph import fusion
from dnnfl_fast.graph.convolutions import NATIVE_ACTIVATIONS, Native
from dnnfl_fast.graph.nodes import INPUT, Graph, Node, Value
from dnnfl_fast.kernels import attention, convolution

# For a layer with few tokens: a smaller weight gains nothing, and a larger one is slow to copy.
_PACKED_WEIGHT_SIZES = range(1 << 18, 1 << 22)


def optimize_for_cpu(graph: Graph, keep: Collection[int]) -> Graph:
    """`graph`, faster on a CPU, with the same output and values in `keep`, up to rounding."""
    keep = {*keep, graph.output, INPUT}
    graph = _fuse_channel_scales(_fuse_dense_layers(graph, keep), keep)
    graph = _fuse_means(_fuse_expansions(graph, keep), keep)
    return fusion.pack_dense_weights(graph.with_nodes(map(_replace_attention, graph.nodes)))


def _fuse_dense_layers(graph: Graph, keep: Collection[int]) -> Graph:
    """Fuse each large dense layer with a residual sum and an activation after it."""
    nodes, claimed = dict(graph.by_id), set[int]()
    get_sole_consumer = partial(fusion.find_sole_consumer, graph, keep, claimed)

    for node in reversed(graph.nodes):
        parameters = fusion.get_dense_parameters(node)
        if not parameters or node.shape is None:
            continue
        weight, bias = parameters
        has_many_tokens = math.prod(node.shape[:-1]) >= fusion.MIN_PACKED_TOKEN_COUNT
        if not has_many_tokens and weight.numel() not in _PACKED_WEIGHT_SIZES:
            continue
        has_plain_bias = bias is None or bias.shape == weight.shape[:1]
        if weight.ndim != 2 or not has_plain_bias or not convolution.is_faster(weight):
            continue
        chain, args, activation = [node], node.args, "identity"
        consumer = get_sole_consumer(node)
        if consumer and (residual := fusion.find_residual_operand(graph, consumer, node)):
            chain, args = [node, consumer], (*args, residual)
            consumer = get_sole_consumer(consumer)
        if consumer and (name := NATIVE_ACTIVATIONS.get(fusion.get_activation(consumer))):
            chain, activation = [*chain, consumer], name
        claimed.update(member.id for member in chain)
        for member in chain[:-1]:
            del nodes[member.id]
        function, id = _create_dense(weight, bias, activation), chain[-1].id
        nodes[id] = dataclasses.replace(node, id=id, function=function, args=args, kwargs={})
    return graph.with_nodes(nodes.values())


def _create_dense(weight: Tensor, bias: Tensor | None, activation: str) -> Callable[..., Tensor]:
    packed = convolution.PackedConvolution(weight[:, :, None, None], bias)

    def run_dense(inputs: Tensor, residual: Tensor | None = None) -> Tensor:
        residual = None if residual is None else residual.float().reshape(-1, len(weight), 1, 1)
        outputs = packed(inputs.reshape(-1, inputs.shape[-1], 1, 1), residual, activation)
        return outputs.view(*inputs.shape[:-1], len(weight))

    return run_dense


def _fuse_channel_scales(graph: Graph, keep: Collection[int]) -> Graph:
    """Apply a factor per input and channel, as in squeeze-excitation, inside the next layer."""
    nodes = dict(graph.by_id)
    for node in graph.nodes:
        layer = node.function
        if not isinstance(layer, Native) or not layer.packed.is_pointwise:
            continue
        product = graph.by_id.get(node.inputs[0])
        if not product or product.op != "mul" or product.kwargs or len(product.inputs) != 2:
            continue
        if product.id in keep or len(graph.consumers[product.id]) > 1 or not product.shape:
            continue
        for image, scale in (product.inputs, product.inputs[::-1]):
            shapes = graph.get_shape(image), graph.get_shape(scale)
            if shapes == (product.shape, (product.shape[0], 1, 1)):
                args = Value(image), Value(scale), *node.args[1:]
                nodes[node.id] = dataclasses.replace(node, function=layer.run_scaled, args=args)
                del nodes[product.id]
                break
    return graph.with_nodes(nodes.values())


def _fuse_expansions(graph: Graph, keep: Collection[int]) -> Graph:
    """Compute a pointwise layer inside the depthwise layer that alone reads it."""
    nodes = dict(graph.by_id)
    for node in graph.nodes:
        expansion, consumer = node.function, fusion.find_sole_consumer(graph, keep, (), node)
        if not isinstance(expansion, Native) or len(node.args) > 1 or not consumer:
            continue
        layer = consumer.function
        if not isinstance(layer, Native) or consumer.inputs[0] != node.id:
            continue
        if expansion.packed.is_pointwise and layer.packed.is_depthwise:
            fused, args = copy.copy(layer), node.args + consumer.args[1:]
            fused.expansion = expansion.packed, NATIVE_ACTIVATIONS[expansion.activation]
            nodes[consumer.id] = dataclasses.replace(consumer, function=fused, args=args)
            del nodes[node.id]
    return graph.with_nodes(nodes.values())


def _fuse_means(graph: Graph, keep: Collection[int]) -> Graph:
    """Average a layer's pixels, as squeeze-excitation does, while it writes them."""
    nodes = dict(graph.by_id)
    for mean in graph.nodes:
        # An intervention may replace a value in `keep`, and its mean must then follow.
        if not fusion.averages_pixels(graph, mean) or mean.inputs[0] in keep:
            continue
        node = nodes[mean.inputs[0]]
        # The pair takes the id of a node that was fused into this one, such as its activation.
        layer, pair = node.function, Value(node.id - 1)
        is_free = pair.id != INPUT and pair.id not in nodes
        if is_free and isinstance(layer, Native) and layer.packed.computes_means:
            nodes[pair.id] = Node(pair.id, "pair", layer.run_with_means, node.args)
            for index, member in enumerate((node, mean)):
                function = operator.itemgetter(index)
                nodes[member.id] = dataclasses.replace(
                    member, function=function, args=(pair,), kwargs={}
                )
    return graph.with_nodes(nodes[id] for id in sorted(nodes))


def _replace_attention(node: Node) -> Node:
    """`node`, on the native kernel if it is an attention without a mask."""
    if node.function is not F.scaled_dot_product_attention or len(node.args) < 3:
        return node
    options = dict(zip(("attn_mask", "dropout_p", "is_causal"), node.args[3:], strict=False))
    options |= node.kwargs
    scale, has_mask = options.pop("scale", None), options.pop("attn_mask", None) is not None
    if has_mask or any(options.values()) or not isinstance(scale, float | None):
        return node

    def attend(*args: Any, **kwargs: Any) -> Any:
        if attention.is_supported(*args[:3]) and convolution.is_tuned():
            return attention.attend(args[0], args[1], args[2], scale)
        return node.function(*args, **kwargs)

    return dataclasses.replace(node, function=attend)

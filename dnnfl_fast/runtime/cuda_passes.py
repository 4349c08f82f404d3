"""Rewrites of a fused graph that avoid cuDNN's slow cases. Only the kept values are preserved."""

import copy
import dataclasses
from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn import functional as F

from dnnfl_fast.graph.convolutions import Cudnn, expand_to_pair
from dnnfl_fast.graph.fusion import find_sole_consumer
from dnnfl_fast.graph.nodes import INPUT, Graph, Node, Schedule

# Tensor cores read 16 bytes of 16-bit channels at a time.
_CHANNEL_ALIGNMENT = 8


def optimize_for_cuda(graph: Graph, keep: Collection[int]) -> Graph:
    """`graph`, faster on a GPU, with the same output and values in `keep`, up to rounding."""
    nodes, keep = dict(graph.by_id), {*keep, graph.output}
    for node in graph.nodes:
        if isinstance(node.function, Cudnn):
            source = nodes.get(node.inputs[-1])
            if source and find_sole_consumer(graph, keep, (), source):
                rewrite = _move_bias if len(node.inputs) == 2 else _swap_with_pooling
                nodes |= {each.id: each for each in rewrite(source, nodes[node.id])}
    return graph.with_nodes(map(_rewrite_stem, nodes.values()))


def _move_bias(shortcut: Node, node: Node) -> list[Node]:
    """Add the bias of `shortcut` in `node`, which sums it; on its own, it costs a kernel."""
    source, target = copy.copy(shortcut.function), copy.copy(node.function)
    if not (isinstance(source, Cudnn) and isinstance(target, Cudnn)):
        return []
    if source.activation or source.bias is None:
        return []
    target.bias = source.bias if target.bias is None else source.bias + target.bias
    source.bias = None
    return [
        dataclasses.replace(shortcut, function=source),
        dataclasses.replace(node, function=target),
    ]


def _swap_with_pooling(pooling: Node, node: Node) -> list[Node]:
    """Run a 1×1 convolution before the average pooling that feeds it, so that less is pooled."""
    convolution = copy.copy(node.function)
    if not (isinstance(convolution, Cudnn) and pooling.op == "avg_pool2d" and pooling.shape):
        return []
    is_pointwise = convolution.filter_extent == convolution.padding == [0, 0]
    is_narrowing = len(convolution.weight) * 2 <= pooling.shape[0]
    stride = pooling.args[2] if len(pooling.args) > 2 else pooling.kwargs.get("stride")
    keeps_size = stride and {*expand_to_pair(stride)} == {1}
    if not (is_pointwise and convolution.stride == [1, 1] and is_narrowing and keeps_size):
        return []
    bias, activation = convolution.bias, convolution.activation
    convolution.bias = convolution.activation = None

    def finish_convolution(products: Tensor) -> Tensor:
        result: Tensor = pooling.function(products, *pooling.args[1:], **pooling.kwargs)
        if bias is not None:
            result += bias[:, None, None]
        return activation(result, inplace=True) if activation else result

    return [
        dataclasses.replace(
            node, id=pooling.id, function=convolution, args=pooling.args[:1], shape=None
        ),
        dataclasses.replace(node, function=finish_convolution),
    ]


def _rewrite_stem(node: Node) -> Node:
    """Replace a 16-bit convolution of a few channels, for which cuDNN has no fast kernel."""
    convolution = node.function
    if not isinstance(convolution, Cudnn) or len(node.inputs) != 1:
        return node
    weight = convolution.weight
    if weight.itemsize != 2 or weight.shape[1] >= _CHANNEL_ALIGNMENT:
        return node
    is_patch_embedding = (
        convolution.stride == list(weight.shape[2:])
        and (convolution.padding, convolution.dilation) == ([0, 0], [1, 1])
        and not convolution.activation
    )
    if is_patch_embedding:
        return dataclasses.replace(node, function=_PatchEmbedding(weight, convolution.bias))
    if convolution.stride == [1, 1]:
        return dataclasses.replace(node, function=PaddedConvolution(convolution))
    return node


class _PatchEmbedding:
    """A convolution whose windows tile the image, as one matrix product."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._height, self._width = weight.shape[2:]
        self._weight, self._bias = weight.permute(0, 2, 3, 1).flatten(1), bias

    def __call__(self, images: Tensor) -> Tensor:
        patches = images.unfold(2, self._height, self._height).unfold(3, self._width, self._width)
        rows = patches.permute(0, 2, 3, 4, 5, 1).flatten(3)
        return F.linear(rows, self._weight, self._bias).permute(0, 3, 1, 2)


class PaddedConvolution:
    """The same convolution, with zeros appended to the input channels."""

    def __init__(self, convolution: Cudnn) -> None:
        self.convolution = copy.copy(convolution)
        self.convolution.weight = pad_channels(convolution.weight)
        self.hides_nan = convolution.hides_nan

    def __call__(self, images: Tensor) -> Tensor:
        return self.convolution(pad_channels(images))


def pad_channels(tensor: Tensor) -> Tensor:
    padding = 0, _CHANNEL_ALIGNMENT - tensor.shape[1]
    return F.pad(tensor.permute(0, 2, 3, 1), padding).permute(0, 3, 1, 2)


def propagates_nan(graph: Graph, inputs: Tensor) -> bool:
    """Whether every fused ReLU keeps NaN, with the algorithms that cuDNN picks for `inputs`."""
    values = {INPUT: torch.full_like(inputs, torch.nan)}
    flags = [
        values[node.id][0].isnan().all()
        for node in Schedule(graph.nodes, ()).run(values, len(inputs))
        if getattr(node.function, "hides_nan", False)
    ]
    return bool(torch.stack(flags).all())

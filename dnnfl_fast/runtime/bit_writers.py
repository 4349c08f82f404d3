"""Layers that write their site's bits on a GPU, so that no kernel reads the activations again."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor

from dnnfl_fast.graph.convolutions import Cudnn
from dnnfl_fast.graph.nodes import Graph, Node
from dnnfl_fast.kernels import BitTarget, bit_convolution
from dnnfl_fast.kernels.bit_convolution import BitConvolution
from dnnfl_fast.runtime.cuda_passes import PaddedConvolution, pad_channels

ReserveBits = Callable[[str], BitTarget | None]
"""Given a site's name, returns the target that the caller must then fill, or None."""

# Up to this many terms per output, a layer's time is that of its memory traffic, to which a second
# read adds over a third. Deeper sums need cuDNN's arithmetic rate.
_MAX_DEPTH = 128


class BitWriters:
    """The nodes of a fused graph that can write their own bits."""

    def __init__(self, graph: Graph, sites: Mapping[int, str]) -> None:
        """`sites` has the name of each observed node."""
        self._graph, self._sites = graph, sites
        self._kernels = {
            node.id: kernel
            for node in graph.nodes
            if node.id in sites and (kernel := _create_kernel(node))
        }

    def bind_targets(self, reserve_bits: ReserveBits, row_count: int) -> Graph | None:
        """The graph for one run on a whole batch; None if no node would write bits."""
        graph, replaced = self._graph, {}
        for id, kernel in self._kernels.items():
            node = graph.by_id[id]
            shape = graph.get_shape(node.inputs[0]) or ()
            if len(shape) != 3 or not kernel.accepts((row_count, *shape)):
                continue
            if target := reserve_bits(self._sites[id]):
                is_padded = isinstance(node.function, PaddedConvolution)
                function = partial(_run_padded, kernel) if is_padded else kernel
                replaced[id] = dataclasses.replace(node, function=partial(function, target))
        return graph.with_nodes((graph.by_id | replaced).values()) if replaced else None


def _create_kernel(node: Node) -> BitConvolution | None:
    layer = node.function
    layer = layer.convolution if isinstance(layer, PaddedConvolution) else layer
    if not isinstance(layer, Cudnn) or layer.weight[0].numel() > _MAX_DEPTH:
        return None
    if not bit_convolution.is_supported(layer.weight):
        return None
    geometry = layer.stride, layer.padding, layer.dilation
    return BitConvolution(layer.weight, layer.bias, *geometry, relu=layer.activation is not None)


def _run_padded(kernel: BitConvolution, target: BitTarget, images: Tensor) -> Tensor:
    return kernel(target, pad_channels(images))

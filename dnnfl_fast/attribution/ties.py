"""Preserving the ties that flat regions of an image cause in a max pool.

Pixels with equal receptive fields are equal in a direct convolution, and a pool routes
their gradient to the first. Winograd's convolution rounds them apart, so another would win: on a
photograph with a white background, that changes the attributions by tens of percent. So each pixel
gets a hash of its receptive field; those with equal hashes are made equal again before the pool.
Where that cannot be done, the convolutions stay direct.
"""

import itertools
import random
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dnnfl_fast.attribution.points import PathPoints
from dnnfl_fast.graph import convolutions
from dnnfl_fast.graph.nodes import INPUT, Graph, Node

TieGroups = list[tuple[int, Tensor]]
"""For each run of channels, its length and each pixel's representative: paths × pixels.

A pixel equals its representative in those channels all along the path. Most represent themselves.
"""
_ChannelRun = tuple[int, Tensor]
"""A number of channels with one receptive field, and their hashes: paths × height × width."""


class TiePlan:
    """Which ties of a fused graph to restore, and which convolutions to keep direct."""

    def __init__(self, graph: Graph, fused: Graph) -> None:
        self._graph = graph
        winograd_ids: dict[int, frozenset[int]] = {INPUT: frozenset()}
        for node in fused.nodes:
            own = [node.id] if isinstance(node.function, convolutions.Winograd) else []
            winograd_ids[node.id] = frozenset(own).union(*(winograd_ids[id] for id in node.inputs))
        selections = [n for n in fused.nodes if winograd_ids[n.id] and _selects_by_value(n)]
        pools = [node for node in selections if node.op == "max_pool2d"]
        zeros = torch.zeros(1, *graph.input_shape, device="cpu")
        known = _hash_values(graph, [pool.inputs[0] for pool in pools], zeros, zeros)
        unrestorable = [
            node for node in selections if node not in pools or node.inputs[0] not in known
        ]
        self.direct: frozenset[int] = frozenset().union(
            *(winograd_ids[node.id] for node in unrestorable)
        )
        """The convolutions that must not be Winograd's, since their ties could not be restored."""
        self._pooled = [id for id in known if winograd_ids[id] - self.direct]

    def find_groups(self, starts: Tensor, ends: Tensor) -> dict[int, TieGroups]:
        """The ties on the paths from `starts` to `ends`, by the id of each pool's input."""
        hashes = _hash_values(self._graph, self._pooled, starts, ends)
        return {
            id: [(n, _find_representatives(pixels)) for n, pixels in runs]
            for id, runs in hashes.items()
        }


def restore_ties(activations: Tensor, points: PathPoints, groups: TieGroups) -> None:
    """Make tied pixels equal, in place and outside autograd: they differ by rounding only."""
    runs = activations.data.split([channels for channels, _ in groups], 1)
    width = activations.shape[3]
    for run, (_, representatives) in zip(runs, groups, strict=True):
        for block, paths, _ in points.iterate_blocks(run):
            targets = representatives[paths]
            path, pixel = (targets != torch.arange(targets.shape[1], device="cpu")).nonzero(
                as_tuple=True
            )
            grid, source = block.permute(0, 3, 4, 1, 2), targets[path, pixel]
            grid[path, pixel // width, pixel % width] = grid[path, source // width, source % width]


def _selects_by_value(node: Node) -> bool:
    return node.spec.selects_by_value or "max_pool" in node.op


def _find_representatives(hashes: Tensor) -> Tensor:
    keys = hashes.flatten(1)
    ordered, order = keys.sort(1)
    return order.gather(1, torch.searchsorted(ordered, keys))


def _hash_values(
    graph: Graph, ids: Collection[int], starts: Tensor, ends: Tensor
) -> dict[int, list[_ChannelRun]]:
    """The hashes of those of the values `ids` whose receptive fields are known."""
    if not ids or ends.ndim != 4:
        return {}
    generator = random.Random(0)
    multipliers = (generator.getrandbits(63) | 1 for _ in itertools.count())
    planes = [plane for end in (starts, ends) for plane in end.view(torch.int32).unbind(1)]
    hashes, last = {INPUT: [(ends.shape[1], _combine_hashes(planes, multipliers))]}, max(ids)
    for node in graph.nodes:
        known = all(hashes.get(id) for id in node.inputs) and len(node.shape or ()) == 3
        if known and node.inputs and node.id <= last:
            hashes[node.id] = _hash_node(
                node, [run for id in node.inputs for run in hashes[id]], multipliers
            )
    return {id: hashes[id] for id in ids if hashes.get(id)}


def _hash_node(
    node: Node, sources: list[_ChannelRun], multipliers: Iterator[int]
) -> list[_ChannelRun]:
    """The hashes of the result of `node`, given those of its inputs; empty if unknown."""
    channels, height, width = node.shape or ()
    if node.spec.is_activation or node.op in ("batch_norm", "add", "mul", "cat"):
        # A constant may differ from pixel to pixel, unless it is a layer's weight.
        constant = any(isinstance(leaf, Tensor) for leaf in node.list_leaves())
        aligned = all(pixels.shape[1:] == (height, width) for _, pixels in sources)
        if not aligned or (constant and node.op not in ("batch_norm", "prelu")):
            return []
        if node.op == "cat" or len(node.inputs) == 1:
            return sources
        return [(channels, _combine_hashes([pixels for _, pixels in sources], multipliers))]
    if node.op not in ("conv2d", "max_pool2d", "avg_pool2d") or len(node.inputs) > 1:
        return []
    size, stride, padding, dilation = _get_window(node)
    if isinstance(padding, str):
        return []
    if node.op == "conv2d":
        sources = [(channels, _combine_hashes([pixels for _, pixels in sources], multipliers))]

    def hash_windows(pixels: Tensor) -> Tensor:
        # The bottom and right have room for a pool that rounds its size up.
        padded = F.pad(pixels, [n for i in (1, 0) for n in (padding[i], padding[i] + stride[i])])
        taps = (
            padded[:, y * dilation[0] :: stride[0], x * dilation[1] :: stride[1]]
            for y, x in itertools.product(*map(range, size))
        )
        return _combine_hashes([tap[:, :height, :width] for tap in taps], multipliers)

    return [(count, hash_windows(pixels)) for count, pixels in sources]


def _get_window(node: Node) -> list[Any]:
    """A convolution's or a pool's size, stride, padding and dilation, each as (height, width)."""
    names = ("kernel_size", "stride", "padding", "dilation")[: 3 if node.op == "avg_pool2d" else 4]
    arguments = dict(zip(names, node.args[1:], strict=False)) | node.kwargs
    size = arguments["weight"].shape[2:] if node.op == "conv2d" else arguments["kernel_size"]
    parts = (
        size,
        arguments.get("stride") or size,
        arguments.get("padding", 0),
        arguments.get("dilation", 1),
    )
    return [convolutions.expand_to_pair(part) for part in parts]


def _combine_hashes(parts: list[Tensor], multipliers: Iterator[int]) -> Tensor:
    """A random linear combination modulo 2⁶⁴, plus a constant so that 0 differs from padding."""
    total = parts[0].long() * next(multipliers) + next(multipliers)
    for part in parts[1:]:
        total.add_(part, alpha=next(multipliers))
    return total

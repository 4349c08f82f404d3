"""Following only the channels that edits change, for as long as no operation mixes channels."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dnnfl_fast.graph import Node
from dnnfl_fast.graph.convolutions import Convolution
from dnnfl_fast.graph.fusion import fold_batch_norm
from dnnfl_fast.graph.nodes import Value
from dnnfl_fast.graph.units import NORM_ROLES
from dnnfl_fast.runtime.transfers import upload_indices

Activations = Mapping[int, Tensor]
"""The unmodified model's activations, by node."""
ResolvedEdit = tuple[tuple[int, ...], Mapping[Tensor, Tensor]]
"""An edit's units, and the new rows of each tensor that it changes."""

_NORM_TENSORS = tuple(NORM_ROLES.values())


@dataclass(frozen=True)
class ChannelPatch:
    """One value's changed channels under several edits, each of which changes equally many."""

    values: Tensor
    """Laid out like the full value, with each edit's channels after those of the one before."""
    channels: Tensor
    """Edits × channels."""
    axis: int

    def select_channels(self, base: Tensor) -> Tensor:
        """The same channels of an unmodified value."""
        return base.movedim(self.axis, -1)[..., self.channels.flatten()].movedim(-1, self.axis)

    def arrange_by_pair(self, values: Tensor) -> Tensor:
        """`values`, in this layout, with a row for each edit and input, and channels second."""
        split: Tensor = values.movedim(self.axis, 1).unflatten(1, tuple(self.channels.shape))
        return split.transpose(0, 1).flatten(0, 1).contiguous()


class EditedRows:
    """Several edits of one layer, as one narrow layer that computes only their channels."""

    def __init__(self, traced_nodes: Sequence[Node], edits: Sequence[ResolvedEdit]) -> None:
        layer = traced_nodes[0]
        weight = layer.kwargs["weight"]
        self._channels = upload_indices([units for units, _ in edits], weight.device)

        def gather_rows(tensor: Tensor | None) -> Tensor | None:
            if tensor is None:
                return None
            if tensor in edits[0][1]:
                return torch.cat([new[tensor] for _, new in edits])
            return tensor[self._channels.flatten()]

        def narrow_arguments(node: Node, names: Sequence[str]) -> dict[str, Any]:
            return node.kwargs | {name: gather_rows(node.kwargs[name]) for name in names}

        self._layer, self._kwargs = layer, narrow_arguments(layer, ("weight", "bias"))
        for norm in traced_nodes[1:]:
            self._kwargs["weight"], self._kwargs["bias"] = fold_batch_norm(
                self._kwargs["weight"], self._kwargs["bias"], narrow_arguments(norm, _NORM_TENSORS)
            )
        self._sources = None
        if (groups := layer.kwargs.get("groups", 1)) > 1:
            # Each unit becomes a group of its own, with its old group's inputs.
            first = self._channels.reshape(-1, 1) // (len(weight) // groups) * weight.shape[1]
            self._sources = (first + torch.arange(weight.shape[1], device=first.device)).flatten()
            self._kwargs["groups"] = self._channels.numel()

    def __call__(self, inputs: Tensor) -> ChannelPatch:
        if self._sources is not None:
            inputs = inputs[:, self._sources]
        return ChannelPatch(
            self._layer.function(inputs, **self._kwargs), self._channels, self._layer.axis
        )


PatchRule = Callable[[Node, ChannelPatch, Mapping[int, ChannelPatch], Activations], ChannelPatch]
"""(node, the patch of one of its inputs, all patches so far, unmodified values) -> its patch."""


def find_patch_rule(
    node: Node, shapes: Mapping[int, tuple[int, ...]], axis: int
) -> PatchRule | None:
    """How to run `node` on patches with channels along `axis`, if it keeps channels apart."""
    if node.id not in shapes or not all(id in shapes for id in node.inputs):
        return None
    shape, input_shape = shapes[node.id], shapes[node.inputs[0]]
    if node.function is F.batch_norm:
        uses_running_statistics = len(node.inputs) == 1 and not node.kwargs["training"]
        return _run_batch_norm if uses_running_statistics and axis == 1 else None
    if any(isinstance(leaf, Tensor) for leaf in node.list_leaves()):
        return None
    if node.spec.is_elementwise and node.spec.kind in ("activation", "arithmetic"):
        return _run_unchanged if all(shapes[id] == shape for id in node.inputs) else None
    if node.spec.kind == "pooling":
        return _run_unchanged if axis == 1 and len(shape) == int(node.op[-2]) + 1 else None
    is_flattening = node.spec.kind == "reshape" and shape == (math.prod(input_shape),)
    return _run_flatten if is_flattening and axis == 1 and len(node.inputs) == 1 else None


def _run_unchanged(
    node: Node, patch: ChannelPatch, patches: Mapping[int, ChannelPatch], base: Activations
) -> ChannelPatch:
    inputs = {
        id: patches[id].values if id in patches else patch.select_channels(base[id])
        for id in node.inputs
    }
    return dataclasses.replace(patch, values=node(inputs, len(patch.values)))


def _run_batch_norm(
    node: Node, patch: ChannelPatch, patches: Mapping[int, ChannelPatch], base: Activations
) -> ChannelPatch:
    names = [name for name in _NORM_TENSORS if node.kwargs[name] is not None]
    rows = {name: node.kwargs[name][patch.channels.flatten()] for name in names}
    return dataclasses.replace(patch, values=F.batch_norm(patch.values, **node.kwargs | rows))


def _run_flatten(
    node: Node, patch: ChannelPatch, patches: Mapping[int, ChannelPatch], base: Activations
) -> ChannelPatch:
    positions = torch.arange(math.prod(patch.values.shape[2:]), device=patch.channels.device)
    features = patch.channels[:, :, None] * len(positions) + positions
    return ChannelPatch(patch.values.flatten(1), features.flatten(1), 1)


def is_patchable_layer(node: Node) -> bool:
    """Whether `node` is a convolution or dense layer with constant weights."""
    is_weighted = node.spec.is_layer and "weight" in node.kwargs
    if not is_weighted or len(node.inputs) != 1 or not isinstance(node.args[0], Value):
        return False
    return node.shape is not None and (
        node.op == "linear" or len(node.shape) == node.kwargs["weight"].ndim - 1
    )


def is_updatable(node: Node, axis: int) -> bool:
    """Whether `add_contribution` supports `node`, names the channel `axis` of its input."""
    if not is_patchable_layer(node) or node.axis != axis:
        return False
    is_ungrouped = node.op == "conv2d" and node.kwargs["groups"] == 1
    return node.op == "linear" or (is_ungrouped and not isinstance(node.kwargs["padding"], str))


def _extract_windows(images: Tensor, layer: Convolution) -> Tensor:
    """`F.unfold`, several times faster on a CPU."""
    rows, columns = layer.padding
    view = F.pad(images, (columns, columns, rows, rows))
    sides = zip(layer.weight.shape[2:], layer.stride, layer.dilation, strict=True)
    for axis, (size, stride, dilation) in enumerate(sides, 2):
        view = view.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return view.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2).mT


def add_contribution(
    traced_nodes: Sequence[Node],
    outputs: Tensor,
    difference: Tensor,
    runs: Sequence[tuple[Tensor, int]],
) -> None:
    """Add to `outputs`, channels last, the contribution of a `difference` in a few input channels.

    `runs` gives the channels of consecutive rows of `difference`, and the number of those rows.
    """
    layer = traced_nodes[0].kwargs
    if traced_nodes[0].op == "conv2d":
        difference = _extract_windows(difference, Convolution(layer))
    sizes = [size for _, size in runs]
    parts = zip(runs, outputs.split(sizes), difference.movedim(1, -1).split(sizes), strict=True)
    for (channels, _), target, columns in parts:
        weight = layer["weight"][:, channels].flatten(1)
        for norm in traced_nodes[1:]:
            weight, _ = fold_batch_norm(weight, None, norm.kwargs)
        target.view(-1, len(weight)).addmm_(columns.reshape(-1, weight.shape[1]), weight.T)

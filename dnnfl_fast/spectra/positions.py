"""Masks and outcomes with a value per position: per token of a sequence, or pixel of an image."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from dnnfl_fast.errors import InputError
from dnnfl_fast.spectra.arguments import align_mask
from dnnfl_fast.spectra.thresholds import Thresholds

# Bounds the float64 temporary of a weighted count: to the cache on a CPU, to 512 MiB on a GPU.
_CHUNK_ELEMENTS = {"cpu": 1 << 18, "cuda": 1 << 26}


@dataclass(frozen=True, eq=False)
class BatchCounts:
    """What a batch with an outcome per position adds to a spectrum. The dicts are by layer."""

    runs: Tensor
    """The runs in each group, then the excluded runs."""
    active: dict[str, Tensor]
    """By group and neuron."""
    totals: dict[str, Tensor]
    """By group and position, with size 1 at the channel axis."""
    nonfinite: dict[str, Tensor]
    """The runs of the inputs that have a NaN or an infinity at an unmasked position."""


def find_padding(
    mask: Tensor, tensors: Mapping[str, Tensor], axes: Mapping[str, int]
) -> dict[str, Tensor]:
    """Return `Observation.padding`: the positions that cover no True element of `mask`."""
    aligned = _align_to_layers("mask", mask, tensors, axes)
    # A layer with a single position is left out with its input, so it needs no masked copy.
    by_id = {id(each): each == 0 for each in aligned.values() if math.prod(each.shape[1:]) > 1}
    return {name: by_id[id(each)] for name, each in aligned.items() if id(each) in by_id}


def count_batch(
    thresholds: Thresholds,
    tensors: Mapping[str, Tensor],
    axes: Mapping[str, int],
    outcomes: Tensor,
    mask: Tensor | None,
    group_count: int,
    pools: bool,
) -> BatchCounts:
    """Count each unmasked outcome as a run, which observes the position that covers it.

    Args:
        thresholds: They decide which elements are active.
        tensors: Each layer's activations.
        axes: Each layer's positive channel axis.
        outcomes: Bools or group indices of shape (rows, *grid); `group_count` is excluded.
        mask: None, or bools whose shape is a prefix of that of `outcomes`.
        group_count: The number of groups.
        pools: Whether a neuron is a channel rather than an element.
    """
    groups = torch.arange(group_count + 1, device=outcomes.device)
    members = outcomes == groups.view(-1, *[1] * outcomes.ndim)
    if mask is not None:
        members &= align_mask(mask, outcomes)
    weights = {
        name: aligned.unflatten(0, members.shape[:2])
        for name, aligned in _align_to_layers(
            "failed", members.flatten(0, 1), tensors, axes
        ).items()
    }
    flags = {
        name: _find_nonfinite_rows(tensor, axes[name], weights[name].any(0))
        for name, tensor in tensors.items()
    }
    is_finite = ~torch.stack(list(flags.values())).any(0)
    row_runs = members.flatten(2).sum(2)
    runs = (row_runs * is_finite).sum(1)
    runs[-1] = row_runs.sum() - runs[:-1].sum()
    active, totals = {}, {}
    for name, tensor in tensors.items():
        shape = [1 if index == axes[name] else size for index, size in enumerate(tensor.shape)]
        counted = weights[name][:-1] * is_finite.view(-1, *[1] * (tensor.ndim - 1))
        counted = counted.expand(group_count, *shape)
        active[name] = _count_weighted(thresholds, name, tensor, axes[name], counted, pools)
        totals[name] = counted.sum(1)
    nonfinite = {name: (row_runs * flag).sum() for name, flag in flags.items()}
    return BatchCounts(runs, active, totals, nonfinite)


def _align_to_layers(
    argument: str, values: Tensor, tensors: Mapping[str, Tensor], axes: Mapping[str, int]
) -> dict[str, Tensor]:
    """Sum `values`, of shape (count, *grid), over the part that each layer's positions cover.

    Each result's dimensions after the first broadcast to the layer's, and have size 1 at the
    channel axis. Layers of equal shape and axis share a tensor. `argument` names `values`.
    """
    keys = {name: (tuple(tensor.shape[1:]), axes[name]) for name, tensor in tensors.items()}
    aligned = {key: _align_to_shape(values, *key) for key in set(keys.values())}
    # If no layer has positions, the grid describes something else, such as channels.
    has_positions = any(math.prod(shape) > shape[axis - 1] for shape, axis in aligned)
    results = {}
    for name, (shape, axis) in keys.items():
        result = aligned[shape, axis]
        if result is None or (not has_positions and math.prod(values.shape[1:]) > 1):
            raise InputError(
                f"{argument} has shape {tuple(values.shape[1:])} per input, but layer {name!r} has "
                f"shape {shape} with its channels at channel_axis={axis}. Expected the layer's "
                "shape without the channels or, for images, a multiple of it"
            )
        results[name] = result
    return results


def _align_to_shape(values: Tensor, shape: tuple[int, ...], axis: int) -> Tensor | None:
    if values.ndim == len(shape) + 1 and values.shape[axis] == 1:
        values = values.squeeze(axis)
    count, *grid = values.shape
    positions = [size for index, size in enumerate(shape, 1) if index != axis]
    if grid == positions[: len(grid)]:
        values = values.reshape(count, *grid, *[1] * (len(positions) - len(grid)))
    elif math.prod(positions) == 1:
        values = values.flatten(1).sum(1).view(count, *positions)
    elif len(grid) == len(positions) > 1 and not any(map(int.__mod__, grid, positions)):
        # Sequences are never resampled: a length that differs is a mistake, such as a shift.
        blocks = [n for a, b in zip(grid, positions, strict=True) for n in (b, a // b)]
        values = values.reshape(count, *blocks).sum(list(range(2, len(blocks) + 1, 2)))
    else:
        return None
    return values.unsqueeze(axis)


def _find_nonfinite_rows(tensor: Tensor, axis: int, is_counted: Tensor) -> Tensor:
    """Return, for each row, whether a position with `is_counted` holds a NaN or an infinity."""
    is_finite = tensor.amin(axis, keepdim=True).isfinite() & tensor.amax(axis, True).isfinite()
    return (is_counted & ~is_finite).flatten(1).any(1)


def _count_weighted(
    thresholds: Thresholds, name: str, tensor: Tensor, axis: int, weights: Tensor, pools: bool
) -> Tensor:
    """Sum the weights of the active elements over the rows.

    Args:
        thresholds: They decide which elements are active.
        name: The layer.
        tensor: Its activations.
        axis: Its positive channel axis.
        weights: Integers of shape (groups, *tensor.shape), but of size 1 at the channel axis.
        pools: Whether to sum over the positions too.

    Returns:
        int64, of shape (groups, channels) if `pools`, else (groups, *tensor.shape[1:]).
    """
    tensor, weights = tensor.movedim(axis, -1), weights.squeeze(axis + 1)
    group_count, channel_count = len(weights), tensor.shape[-1]
    position_shape = () if pools else tensor.shape[1:-1]
    position_count = math.prod(position_shape)
    # float64 keeps the sums exact, and neither autocast nor TF32 lowers it.
    total = tensor.new_zeros((position_count, group_count, channel_count), dtype=torch.float64)
    step = max(1, _CHUNK_ELEMENTS[tensor.device.type] // math.prod(tensor.shape[1:]))
    for start in range(0, len(tensor), step):
        active = thresholds.compare(name, tensor[start : start + step], -1, torch.float64)
        factors = weights[:, start : start + step].double().reshape(group_count, -1, position_count)
        active = active.reshape(-1, position_count, channel_count)
        total.baddbmm_(factors.permute(2, 0, 1), active.transpose(0, 1))
    counts = total.long().transpose(0, 1).reshape(group_count, *position_shape, channel_count)
    return counts if pools else counts.movedim(-1, axis)

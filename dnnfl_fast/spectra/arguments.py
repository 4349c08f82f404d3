"""Validating and converting the arguments of `Spectrum.update`."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from dnnfl_fast.errors import InputError
from dnnfl_fast.runtime.transfers import upload_tensor

ChannelAxis = int | Mapping[str, int]
"""The dimension that holds channels, counting the batch as 0: for all layers, or by layer."""

MAX_GROUP_COUNT = 1 << 16
_ACTIVATION_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def convert_array(name: str, value: Any) -> Tensor:
    """Return a tensor, a NumPy or DLPack array, or a list as a tensor, sharing memory if possible.

    Args:
        name: The argument, for the error message.
        value: Its value.
    """
    if isinstance(value, Tensor):
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise InputError(f"{name}: got a NumPy masked array; pass its data, and a `mask` argument")
    try:
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            return from_dlpack(value)
        array = np.asarray(value)
        # torch rejects negative strides and a non-native byte order, and warns if read-only.
        is_shareable = array.flags.writeable and array.flags.aligned and array.dtype.isnative
        if not is_shareable or min(array.strides, default=0) < 0:
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        return torch.from_numpy(array)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise InputError(
            f"{name}: expected a tensor, a NumPy array or a DLPack array of numbers, got "
            f"{type(value).__name__} ({error!s:.80})"
        ) from error


def convert_names(names: Any) -> Any:
    """Return `names` with NumPy's and torch's arrays and scalars as Python's lists and scalars."""
    if isinstance(names, list | tuple):
        return list(map(convert_names, names))
    return names.tolist() if isinstance(names, np.ndarray | np.generic | Tensor) else names


def convert_groups(groups: int | Sequence[int | str] | None) -> list[int | str] | None:
    """Return the names of `groups`; a number of groups names them by their indices."""
    if groups is None:
        return None
    names: Any = range(groups) if isinstance(groups, Integral) else convert_names(groups)
    if not (
        isinstance(names, list | tuple | range)
        and 2 <= len(names) <= MAX_GROUP_COUNT
        and all(isinstance(name, int | str) for name in names)
        and len(set(names)) == len(names)
    ):
        raise InputError(
            f"groups must be a number from 2 to {MAX_GROUP_COUNT:,}, or a list of that many "
            f"distinct strings or integers, got {groups!r:.60}"
        )
    return list(names)


def convert_activations(activations: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return each layer's activations as a floating-point tensor of at least two dimensions."""
    if not isinstance(activations, Mapping) or not activations:
        raise InputError("activations must be a dict from layer names to tensors")
    tensors = {}
    for name, tensor in activations.items():
        if not isinstance(name, str):
            raise InputError(f"layer names must be strings, got {name!r}")
        if not isinstance(tensor, Tensor):
            if not hasattr(tensor, "__dlpack__"):
                raise InputError(
                    f"{name!r}: expected a tensor, a NumPy array or a DLPack array, got "
                    f"{type(tensor).__name__}"
                )
            tensor = convert_array(repr(name), tensor)
        if tensor.dtype not in _ACTIVATION_DTYPES:
            raise InputError(
                f"{name!r}: dtype must be float32, float16, bfloat16 or float64, got {tensor.dtype}"
            )
        if tensor.layout != torch.strided or tensor.is_nested:
            raise InputError(f"{name!r}: expected a dense tensor, got a sparse or nested one")
        if not (tensor.is_cpu or tensor.is_cuda):
            raise InputError(f"{name!r}: device must be cpu or cuda, got {tensor.device}")
        if tensor.ndim < 2 or 0 in tensor.shape[1:]:
            raise InputError(
                f"{name!r}: shape must be (inputs, features, ...), got {tuple(tensor.shape)}"
            )
        tensors[name] = tensor
    return tensors


def get_channel_axis(channel_axis: ChannelAxis, name: str, ndim: int) -> int:
    """Return the positive channel axis of layer `name`, which has `ndim` dimensions."""
    axis = channel_axis if isinstance(channel_axis, int) else _look_up_axis(channel_axis, name)
    if not -ndim < axis < ndim or axis == 0:
        raise InputError(f"{name!r}: no channel_axis {axis} in a tensor of {ndim} dimensions")
    return axis % ndim


def _look_up_axis(channel_axis: Any, name: str) -> int:
    axis: Any = channel_axis.get(name) if isinstance(channel_axis, Mapping) else channel_axis
    if not hasattr(axis, "__index__"):
        raise InputError(
            f"channel_axis must be an integer, or a dict with one for layer {name!r}, got "
            f"{channel_axis!r:.60}"
        )
    return int(axis)


def convert_outcomes(
    failed: Any, mask: Any, row_count: int, group_count: int | None, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """Validate a batch's outcomes and mask.

    Args:
        failed: Bools or, with `group_count`, group indices; shape (rows, ...).
        mask: None, or bools or integers of shape (rows, ...).
        row_count: The number of inputs.
        group_count: The number of groups; None for passing and failing runs.
        device: The activations' device.

    Returns:
        The outcomes and the bool mask, on `device`. A group index that is out of range raises
        InputError on a CPU. On a GPU, where a check would synchronize, it becomes `group_count`.
    """
    outcomes = _convert_per_input("failed", failed, row_count)
    if group_count is None and outcomes.dtype != torch.bool and outcomes.numel():
        raise InputError(
            f"failed: expected dtype bool, got {outcomes.dtype}; for group indices, create the "
            "spectrum with `groups`"
        )
    if mask is not None:
        mask = _convert_per_input("mask", mask, row_count)
        # An additive attention mask is 0 at the positions to keep, the opposite of this one.
        if mask.is_floating_point() and mask.numel():
            raise InputError(
                f"mask: expected bools or integers, nonzero at the positions to count, got "
                f"{mask.dtype}"
            )
        if outcomes.ndim > 1 and mask.shape != outcomes.shape[: mask.ndim]:
            raise InputError(
                f"mask has shape {tuple(mask.shape)}, but failed has {tuple(outcomes.shape)}"
            )
        mask = mask.bool()
    if group_count is not None:
        outcomes = _require_group_indices(outcomes, mask, group_count)
    return upload_tensor(outcomes, device), None if mask is None else upload_tensor(mask, device)


def _convert_per_input(name: str, value: Any, row_count: int) -> Tensor:
    tensor = convert_array(name, value)
    if tensor.shape[:1] != (row_count,) or tensor.is_meta or 0 in tensor.shape[1:]:
        raise InputError(
            f"{name}: expected shape ({row_count},) or ({row_count}, positions...), got "
            f"{tuple(tensor.shape)} on {tensor.device}"
        )
    return tensor


def _require_group_indices(outcomes: Tensor, mask: Tensor | None, group_count: int) -> Tensor:
    if outcomes.is_floating_point() and outcomes.numel():
        raise InputError(f"expected integer group indices, got dtype {outcomes.dtype}")
    outcomes = outcomes.long()
    is_invalid = (outcomes < 0) | (outcomes >= group_count)
    if outcomes.is_cpu and (mask is None or mask.is_cpu):
        is_counted = True if mask is None else align_mask(mask, outcomes)
        if len(invalid := outcomes[is_invalid & is_counted]):
            raise InputError(
                f"group indices must be from 0 to {group_count - 1}, got {int(invalid[0])}; "
                "use `mask` to leave inputs or positions out"
            )
    return outcomes.masked_fill(is_invalid, group_count)


def align_mask(mask: Tensor, outcomes: Tensor) -> Tensor:
    """Return whether each outcome has an unmasked position, broadcastable to `outcomes`."""
    if mask.ndim > outcomes.ndim:
        return mask.flatten(1).any(1)
    return mask.view(*mask.shape, *[1] * (outcomes.ndim - mask.ndim))

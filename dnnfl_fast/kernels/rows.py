"""Validating a user's tensor before a kernel reads its memory."""

from typing import NamedTuple

import torch
from torch import Tensor

from dnnfl_fast.errors import InputError
from dnnfl_fast.kernels.arguments import FORMATS

Order = tuple[int, ...]
"""A tensor's dimensions after the batch, from slowest to fastest in memory."""


class Rows(NamedTuple):
    """A batch-first tensor in which each input's elements are dense, in `order`."""

    tensor: Tensor
    order: Order
    channels: int
    positions: int


def view_as_rows(name: str, tensor: object, order: Order | None = None) -> Rows:
    """Validate a site's activations, and copy them only if they are not dense in `order`.

    Without `order`, contiguous and channels-last tensors are both read in place.
    """
    tensor = _require_readable(name, tensor)
    shape = tensor.shape
    if len(shape) < 2 or 0 in shape[1:]:
        raise InputError(f"{name!r}: shape must be (inputs, features, ...), got {tuple(shape)}")
    tensor = tensor.resolve_neg()
    planar = tuple(range(1, len(shape)))
    for candidate in (order,) if order else (planar, (*planar[1:], 1)):
        if size := _get_dense_size(shape, tensor.stride(), candidate):
            if shape[0] and not tensor.data_ptr():
                raise InputError(f"{name!r}: this {type(tensor).__name__} has no memory to read")
            return Rows(tensor, candidate, shape[1], size // shape[1])
    order = order or planar
    dense = torch.empty_permuted(shape, (0, *order), dtype=tensor.dtype, device=tensor.device)
    return view_as_rows(name, dense.copy_(tensor.detach()), order)


def require_flat(name: str, tensor: Tensor) -> None:
    """Refuse a tensor that a kernel cannot rewrite as one run of elements."""
    _require_readable(name, tensor)
    strides = tensor.stride()
    order = tuple(sorted(range(len(strides)), key=strides.__getitem__, reverse=True))
    if tensor.numel() and not (
        _get_dense_size(tensor.shape, strides, order) and tensor.data_ptr() and not tensor.is_neg()
    ):
        raise InputError(f"{name!r}: expected elements without gaps or overlap, got {strides=}")


def _require_readable(name: str, tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise InputError(f"{name!r}: expected a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in FORMATS:
        raise InputError(
            f"{name!r}: dtype must be float32, float16 or bfloat16, got {tensor.dtype}"
        )
    if not (tensor.is_cpu or tensor.is_cuda):
        raise InputError(f"{name!r}: device must be cpu or cuda, got {tensor.device}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise InputError(f"{name!r}: expected a dense tensor, got a sparse or nested one")
    return tensor


def _get_dense_size(shape: torch.Size, strides: tuple[int, ...], order: Order) -> int:
    """Elements in a row if they lie without gaps in this order, else 0."""
    size = 1
    for dimension in reversed(order):
        if strides[dimension] != size and shape[dimension] != 1:
            return 0
        size *= shape[dimension]
    return size

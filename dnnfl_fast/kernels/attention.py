"""Scaled dot-product attention on a CPU, for float32 heads without a mask."""

import struct

import torch
from torch import Tensor

from dnnfl_fast.kernels import backends
from dnnfl_fast.kernels.arguments import AttentionJob, Heads

# With more elements in one head, its keys and values no longer fit the second-level cache.
_MAX_HEAD_ELEMENTS = 1 << 16


def is_supported(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether `attend` takes these tensors of shape (rows, heads, tokens, depth)."""
    return (
        all(
            type(tensor) is Tensor
            and tensor.is_cpu
            and tensor.dtype == torch.float32
            and tensor.ndim == 4
            and tensor.stride(3) == 1
            and not tensor.requires_grad
            for tensor in (query, key, value)
        )
        and key.shape == value.shape == (*query.shape[:2], key.shape[2], query.shape[3])
        and 0 < key.shape[2:].numel() <= _MAX_HEAD_ELEMENTS
    )


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None = None) -> Tensor:
    """`F.scaled_dot_product_attention`, for tensors that `is_supported` accepts."""
    row_count, head_count, query_count, depth = query.shape
    output = query.new_empty(row_count, query_count, head_count, depth)
    (scale_bits,) = struct.unpack("q", struct.pack("d", depth**-0.5 if scale is None else scale))
    heads = [Heads(tensor.data_ptr(), *tensor.stride()[:3]) for tensor in (query, key, value)]
    sizes = row_count, head_count, query_count, key.shape[2], depth
    job = AttentionJob(heads[0], heads[1], heads[2], output.data_ptr(), scale_bits, *sizes)
    backends.get_backend(query.device).run("attend", job, query.device)
    return output.transpose(1, 2)

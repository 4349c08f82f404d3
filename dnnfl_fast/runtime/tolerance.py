"""Whether two computations differ by more than rounding."""

import torch
from torch import Tensor

from dnnfl_fast.trees import Tensors, get_tensors

# The worst row of a batch rounds further than a typical one.
_ROW_TOLERANCE_FACTOR = 4
# In elements. Whole float64 copies of a language model's scores would take gigabytes.
_CPU_CHUNK_SIZE, _GPU_CHUNK_SIZE = 1 << 18, 1 << 24


def get_rounding_tolerance(dtype: torch.dtype, device: torch.device) -> float:
    """The relative error that reordering a deep network's arithmetic can account for."""
    if dtype == torch.bfloat16:
        return 0.1
    return 0.02 if dtype == torch.float16 or rounds_to_tf32(device) else 2e-4


def rounds_to_tf32(device: torch.device) -> bool:
    """Whether torch's settings let `device` multiply float32 with the significand of float16."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    backends = (cudnn.conv, cudnn.rnn, matmul)  # type: ignore[attr-defined, unused-ignore]
    return device.type == "cuda" and any(each.fp32_precision == "tf32" for each in backends)


def is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Whether the norm of the difference is within `tolerance` times the norm of `expected`."""
    if actual.shape != expected.shape:
        return False
    error, norm = _compute_row_norms(actual[None, None], expected[None, None])
    return bool(error <= tolerance * norm < torch.inf)


def are_rows_close(actual: Tensors, expected: Tensors, tolerance: float) -> bool:
    """`is_close` for each tensor, where one wrong row is not averaged away by the others."""
    pairs = zip(get_tensors(actual), get_tensors(expected), strict=True)
    return all(_are_rows_close(*pair, tolerance) for pair in pairs)


def _are_rows_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    if actual.shape != expected.shape or not actual.numel():
        return actual.shape == expected.shape
    errors, norms = _compute_row_norms(actual[:, None], expected[:, None])
    bounds = _ROW_TOLERANCE_FACTOR * tolerance * norms.maximum(norms.mean())
    return bool((errors <= bounds).all())


def _compute_row_norms(actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's norms of the difference and of `expected`, without scores that both mask."""
    dimensions = tuple(range(1, actual.ndim))
    longest = max(dimensions, key=actual.size)
    chunk_count = 1 + actual.numel() // (_CPU_CHUNK_SIZE if actual.is_cpu else _GPU_CHUNK_SIZE)
    chunks = (tensor.detach().chunk(chunk_count, longest) for tensor in (actual, expected))
    norms = []
    for first, second in zip(*chunks, strict=True):
        masked = first.isneginf() & second.isneginf()
        first, second = first.where(~masked, 0), second.where(~masked, 0).double()
        terms = first - second, second
        norms.append(torch.stack([torch.linalg.vector_norm(t, dim=dimensions) for t in terms]))
    errors, totals = torch.stack(norms).norm(dim=0)
    return errors, totals

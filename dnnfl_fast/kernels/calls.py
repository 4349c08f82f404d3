"""The kernels as functions of tensors. On a GPU each is queued on torch's current stream."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dnnfl_fast.errors import make_unknown_name_error
from dnnfl_fast.kernels import backends
from dnnfl_fast.kernels.arguments import (
    FORMATS,
    FORMULAS,
    LANES,
    MAX_SOURCES,
    SHARE,
    TILE,
    Count,
    Scan,
    ScanSource,
    Score,
)
from dnnfl_fast.kernels.rows import Rows


class Read(NamedTuple):
    """One site's part in a scan."""

    rows: Rows
    site: int
    """Its column in the flags."""
    offset: int
    """Its first column in the output."""
    other: Rows | None = None
    """For `sum_moments`, the second factor: same shape, strides and dtype."""


class Scored(NamedTuple):
    """One formula's result over some spans."""

    peaks: Tensor
    """Each span's highest score."""
    ties: Tensor
    """How many of the span's neurons have it."""
    scores: Tensor


def count_tiles(size: int) -> int:
    """Tiles that hold this many neurons."""
    return -(-size // TILE)


def pack_bits(reads: Sequence[Read], threshold: float, bits: Tensor, flags: Tensor) -> None:
    """Write a bit per element above the threshold into `bits` (uint8, LANES bytes a tile).

    Like the other scans, this sets `flags[row, site]` where a row holds a non-finite element.
    """
    _run_scan("pack", reads, threshold, bits, flags)


def count_hits(reads: Sequence[Read], threshold: float, totals: Tensor, flags: Tensor) -> None:
    """Add each channel's number of active positions to `totals` (float64, rows × channels)."""
    _run_scan("hits", reads, threshold, totals, flags)


def sum_channels(reads: Sequence[Read], totals: Tensor, flags: Tensor) -> None:
    """Add each channel's Σx to `totals` (float64, rows × channels)."""
    _run_scan("sums", reads, 0.0, totals, flags)


def sum_moments(reads: Sequence[Read], totals: Tensor, flags: Tensor) -> None:
    """Add each channel's Σx and Σxy to `totals` (float64, rows × 2 × channels); y defaults to x."""
    _run_scan("moments", reads, 0.0, totals, flags)


def count_bits(bits: Tensor, outcomes: Tensor, staged: Tensor) -> None:
    """Add packed rows to `staged[outcome]` (int16, 2 × neurons); the caller keeps it from wrapping.

    Rows whose outcome (uint8) is neither PASSED nor FAILED are left out.
    """
    job = Count(
        bits.data_ptr(), len(bits), bits.shape[1] // LANES, outcomes.data_ptr(), staged.data_ptr()
    )
    backends.get_backend(bits.device).run("count", job, bits.device)


def require_formula(name: str) -> None:
    if name not in FORMULAS:
        raise make_unknown_name_error("method", name, FORMULAS)


def score_spans(
    counts: Tensor, spans: Tensor, formulas: Sequence[str], size: int = 0
) -> dict[str, Scored]:
    """Score `counts` (int64: ep, then ef) under several formulas in one pass.

    A span is a row (start, length ≤ TILE, passed, failed, destination). Given a `size`, scores are
    also written at their spans' destinations in a vector of that length.
    """
    chosen = [formula for formula in FORMULAS if formula in formulas]
    peaks = counts.new_empty((len(chosen), len(spans)), dtype=torch.float64)
    ties = counts.new_empty(peaks.shape)
    scores = peaks.new_empty((len(chosen), size))
    job = Score(
        counts[0].data_ptr(),
        counts[1].data_ptr(),
        spans.data_ptr(),
        len(spans),
        sum(1 << FORMULAS.index(formula) for formula in chosen),
        scores.data_ptr() if size else 0,
        size,
        peaks.data_ptr(),
        ties.data_ptr(),
    )
    backends.get_backend(counts.device).run("score", job, counts.device)
    return {name: Scored(peaks[row], ties[row], scores[row]) for row, name in enumerate(chosen)}


def _run_scan(
    kernel: str, reads: Sequence[Read], threshold: float, out: Tensor, flags: Tensor
) -> None:
    """Run a scan in as few launches as the reads' dtypes and number allow."""
    device = out.device
    backend = backends.get_backend(device)
    task_size = TILE if kernel == "pack" else SHARE
    by_dtype: dict[torch.dtype, list[Read]] = {}
    for read in reads:
        by_dtype.setdefault(read.rows.tensor.dtype, []).append(read)
    for dtype, group in by_dtype.items():
        for start in range(0, len(group), MAX_SOURCES):
            sources, tasks = [], 0
            for rows, site, offset, other in group[start : start + MAX_SOURCES]:
                tensor, order, channels, positions = rows
                interleaved = positions == 1 or (order[-1] == 1 and channels > 1)
                addresses = tensor.data_ptr(), (other or rows).tensor.data_ptr()
                shape = tensor.stride(0), channels, positions, interleaved
                sources.append(ScanSource(*addresses, *shape, offset, site, tasks))
                tasks += -(-channels * positions // task_size)
            job = Scan(
                out.shape[0],
                FORMATS[dtype],
                encode_threshold(threshold, dtype),
                tasks,
                out.data_ptr(),
                out.stride(0),
                out.stride(1),
                flags.data_ptr(),
                flags.stride(0),
                sources,
            )
            backend.run(kernel, job, device)


@functools.lru_cache(maxsize=64)
def encode_threshold(threshold: float, dtype: torch.dtype) -> int:
    """The threshold rounded to the dtype, as `tensor > threshold` rounds it; never -0."""
    rounded = torch.tensor([threshold], dtype=torch.float64, device="cpu").to(dtype)
    if rounded == 0:
        return 0
    return int.from_bytes(rounded.view(torch.uint8).numpy().tobytes(), "little")

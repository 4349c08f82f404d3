"""Orders in which to inspect inputs, and APFD, which measures how early an order finds errors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dnnfl_fast import kernels
from dnnfl_fast.errors import InputError
from dnnfl_fast.trees import Tensors

# Half-precision softmax leaves sums this far from 1.
_SUM_TOLERANCE = 0.01
_BLOCK_ELEMENTS = 1 << 17
"""The number of probabilities that are processed at once, to stay in cache."""


def deepgini(probabilities: Any) -> Tensor:
    """Compute the DeepGini score 1 - Σ p² of each row (Feng et al., 2020).

    It is computed from the non-maximal probabilities, so confident inputs do not all round to 0.

    Args:
        probabilities: A tensor or array of shape (inputs, classes) whose rows sum to 1.

    Returns:
        One float64 per input: 0 for a one-hot row, and 1 - 1/classes for a uniform row.
    """
    rows = torch.as_tensor(probabilities).detach()
    blocks = rows.split(_BLOCK_ELEMENTS // max(1, rows.shape[1]) + 1) if rows.ndim == 2 else [rows]
    return torch.cat([_compute_gini(block.double()) for block in blocks])


def _compute_gini(rows: Tensor) -> Tensor:
    if not are_probabilities(rows):
        raise InputError("deepgini needs a row of probabilities per input: apply softmax to logits")
    others = (rows / rows.sum(1, keepdim=True)).scatter_(1, rows.argmax(1, keepdim=True), 0)
    other_mass = others.sum(1)
    return other_mass * (2 - other_mass) - others.square_().sum(1)


def are_probabilities(outputs: Tensors) -> bool:
    """Return whether `outputs` is a matrix of non-negative rows that sum to 1."""
    if not isinstance(outputs, Tensor) or outputs.ndim != 2:
        return False
    is_normalized = (outputs.double().sum(1) - 1).abs() <= _SUM_TOLERANCE
    return bool((outputs >= 0).all() & is_normalized.all())


def argsort_descending(scores: Tensor) -> Tensor:
    """Return the indices from the highest score to the lowest. Ties go to the lower index."""
    return scores.argsort(descending=True, stable=True)


def ctm(hits: Any) -> Tensor:
    """Order inputs by the coverage-total method: by descending number of items.

    Args:
        hits: A bool tensor or array of shape (inputs, items).

    Returns:
        The row indices, highest priority first.
    """
    return argsort_descending(count_items(_convert_to_marks(hits)))


def cam(hits: Any) -> Tensor:
    """Order inputs by the coverage-additional method.

    The next input is always the one that adds the most items. Once none adds any, CTM orders the
    remaining inputs.

    Args:
        hits: A bool tensor or array of shape (inputs, items).

    Returns:
        The row indices, highest priority first.
    """
    return compute_greedy_order(_convert_to_marks(hits))[0]


def compute_greedy_order(marks: kernels.Marks) -> tuple[Tensor, Tensor]:
    """Return CAM's order, and the number of items that each input adds in that order."""
    totals = count_items(marks)
    selected, gains = kernels.select_greedily(marks, totals)
    remaining = argsort_descending(totals.index_fill(0, selected, -1))
    order = torch.cat([selected, remaining[: len(totals) - len(selected)]])
    return order, torch.zeros_like(totals).index_copy_(0, selected, gains)


def apfd(order: Any, failed: Any) -> float | None:
    """Compute the average percentage of faults detected: 1 - Σ ranks / (k n) + 1 / (2 n).

    The ranks, from 1, are those of the k failing inputs among n. A random order expects 0.5.

    Args:
        order: A permutation of the input indices, highest priority first.
        failed: One bool per input, in data order.

    Returns:
        The APFD, or None if no input fails.
    """
    order, failed = torch.as_tensor(order).cpu(), torch.as_tensor(failed).cpu()
    if failed.ndim != 1 or (failed != failed.bool()).any():
        raise InputError("failed must be one bool per input")
    count = len(failed)
    if order.shape != (count,) or (order.sort().values != torch.arange(count)).any():
        raise InputError(f"order must hold each index from 0 to {count - 1} once")
    ranks = failed[order.long()].nonzero() + 1
    return 1 - int(ranks.sum()) / (len(ranks) * count) + 1 / (2 * count) if len(ranks) else None


def count_items(marks: kernels.Marks) -> Tensor:
    """Return the number of items in each row."""
    covered = marks.data.new_zeros(kernels.count_words(marks.span), dtype=torch.int64)
    return kernels.cover_items(marks, covered)[0]


def _convert_to_marks(hits: Any) -> kernels.Marks:
    matrix = np.asarray(hits.cpu() if isinstance(hits, Tensor) else hits)
    if matrix.dtype != bool or matrix.ndim < 2 or 0 in matrix.shape[1:]:
        raise InputError(
            f"hits must be bool, of shape (inputs, items), got {matrix.dtype} and {matrix.shape}"
        )
    row_count, item_count = len(matrix), int(np.prod(matrix.shape[1:]))
    packed = np.packbits(matrix.reshape(row_count, item_count), axis=1, bitorder="little")
    words = torch.zeros(row_count, kernels.count_words(item_count), dtype=torch.int64, device="cpu")
    words.numpy().view(np.uint8)[:, : packed.shape[1]] = packed
    return kernels.Marks(words, words.shape[1] * kernels.WORD_BITS)

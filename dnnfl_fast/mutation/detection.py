"""Detect adversarial inputs by how often mutants change their prediction."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dnnfl_fast.errors import InputError, require_count
from dnnfl_fast.mutation.mutant import Mutant
from dnnfl_fast.mutation.prediction import open_predictor, require_mutants
from dnnfl_fast.tasks import Task

DEFAULT_MAX_MUTANTS = 500
_INDIFFERENCE = 0.1
_ERROR_BOUND = 0.05
_MUTANTS_PER_ROUND = 50


@dataclass(frozen=True)
class Decision:
    verdict: str
    """adversarial, normal or undecided."""
    mutants: int
    """The number of mutants evaluated before the test stopped."""


def sequential_test(
    changed: Tensor, threshold: float, most: int = DEFAULT_MAX_MUTANTS
) -> list[Decision]:
    """Run Wald's test of whether each input's change rate is 0.9 or 1.1 times `threshold`.

    After n mutants with c changes, S = c ln(p1 / p0) + (n - c) ln((1 - p1) / (1 - p0)). The test
    stops when |S| reaches ln(0.95 / 0.05).

    Args:
        changed: Bool, (mutants, inputs), True where the prediction changed.
        threshold: The change rate that separates normal from adversarial inputs.
        most: The maximum number of mutants, after which an input is undecided.

    Returns:
        A decision per input.
    """
    _validate_test_arguments(threshold, most)
    if changed.ndim != 2 or changed.dtype != torch.bool or not len(changed):
        raise InputError(
            "changed must be bool, of shape (mutants, inputs), got "
            f"{changed.dtype} and {tuple(changed.shape)}"
        )
    low, high = (1 - _INDIFFERENCE) * threshold, (1 + _INDIFFERENCE) * threshold
    changed = changed[:most].cpu()
    changes, non_changes = (flags.cumsum(0, dtype=torch.float64) for flags in (changed, ~changed))
    log_ratios = changes * math.log(high / low) + non_changes * math.log((1 - high) / (1 - low))
    decided, stop_indices = (log_ratios.abs() >= math.log((1 - _ERROR_BOUND) / _ERROR_BOUND)).max(0)
    above = log_ratios.gather(0, stop_indices[None])[0] > 0
    return [
        Decision("adversarial" if is_above else "normal", index + 1)
        if is_decided
        else Decision("undecided", len(changed))
        for is_decided, index, is_above in zip(
            decided.tolist(), stop_indices.tolist(), above.tolist(), strict=True
        )
    ]


def detect(
    model: nn.Module,
    mutants: Sequence[Mutant],
    inputs: Any,
    threshold: float,
    most: int = DEFAULT_MAX_MUTANTS,
    *,
    task: str | Task | None = None,
) -> list[Decision]:
    """Run `sequential_test` on each input, evaluating more mutants only while it is undecided.

    Args:
        model: The original model. It is not modified.
        mutants: Evaluated in this order.
        inputs: A batch-first tensor, or a tuple or dictionary of them.
        threshold: `scores.threshold` from `assess` on clean inputs.
        most: The maximum number of mutants.
        task: Defines when a prediction has changed. Pass the `task` of the same `assess` result.

    Returns:
        A decision per input.
    """
    _validate_test_arguments(threshold, most)
    require_mutants(mutants, min_count=1)
    mutants = mutants[:most]
    with open_predictor(model, inputs, task) as (predictor, inputs):
        changed = torch.zeros(len(mutants), len(inputs), dtype=torch.bool)
        pending = list(range(len(inputs)))
        decisions: dict[int, Decision] = {}
        for start in range(0, len(mutants), _MUTANTS_PER_ROUND):
            stop = start + _MUTANTS_PER_ROUND
            batches = predictor.split_batches(inputs[pending], predictor.evaluator.batch_size)
            parts = [predictor.compare(mutants[start:stop], batch).changed for batch in batches]
            changed[start:stop, pending] = torch.cat(parts, 1).cpu()
            latest = sequential_test(changed[:stop, pending], threshold, most)
            decisions.update(zip(pending, latest, strict=True))
            pending = [row for row in pending if decisions[row].verdict == "undecided"]
            if not pending:
                break
    return list(decisions.values())


def _validate_test_arguments(threshold: float, most: int) -> None:
    require_count("most", most)
    limit = 1 / (1 + _INDIFFERENCE)
    if not isinstance(threshold, numbers.Real | Tensor) or not 0 < threshold < limit:
        raise InputError(f"threshold must be above 0 and below {limit:.3f}, got {threshold!r}")

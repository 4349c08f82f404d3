"""The scores of a test set (DeepMutation, Ma et al., 2018) and of each input."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dnnfl_fast.errors import InputError, require_count, require_share
from dnnfl_fast.harness import State
from dnnfl_fast.oracles.majority import NO_LABEL

MAX_ERROR_RATE = 0.2
# The normal quantile of a two-sided 99% interval.
_STANDARD_ERRORS = 2.58


class MutantOutcomes(NamedTuple):
    """The results of one batch. Without tests that can kill a mutant, only `changed` is set."""

    changed: Tensor
    """Bool, (mutants, inputs): the mutant's prediction differs from the original's."""
    killed: Tensor | None = None
    """Bool, (mutants, inputs): the mutant fails a test that the original passes."""
    passed: Tensor | None = None
    """Bool, (inputs,): the original passes."""
    classes: Tensor | None = None
    """The expected class of each input, if the task has one."""


class Scores:
    """Accumulates the outcomes of mutants, in memory that does not grow with the inputs.

    Error rates are taken over the inputs that the original passes. An undefined ratio is None.

    Args:
        mutants: The number of mutants.
        classes: The number of classes; None for a task without a class per input.
        max_error_rate: Mutants with a higher error rate are excluded from the mutation score.
    """

    def __init__(
        self, mutants: int, classes: int | None, max_error_rate: float = MAX_ERROR_RATE
    ) -> None:
        require_count("mutants", mutants)
        if classes is not None:
            require_count("classes", classes)
        require_share("max_error_rate", max_error_rate)
        self.classes: int | None = classes
        self.max_error_rate: float = max_error_rate
        self.inputs: int = 0
        self.correct: int = 0
        """The number of inputs that the original passes."""
        self.changes: Tensor = torch.zeros(mutants, dtype=torch.long)
        """For each mutant, the number of inputs whose prediction differs from the original's."""
        self.errors: Tensor = torch.zeros(mutants, dtype=torch.long)
        """For each mutant, the number of `correct` inputs that it fails."""
        self.killed: Tensor = torch.zeros(mutants, classes or 1, dtype=torch.bool)
        """(mutants, classes): whether an input of that class kills it. One column if no classes."""
        self._change_histogram: Tensor = torch.zeros(mutants + 1, dtype=torch.long)
        """Element n counts the inputs whose prediction n mutants change."""

    def update(self, labels: Tensor, original: Tensor, expected: Tensor | None = None) -> None:
        """Add a batch of a classifier's labels.

        Args:
            labels: The mutants' labels, (mutants, inputs).
            original: The original model's labels, (inputs,).
            expected: The true labels, (inputs,), if they are known.
        """
        if self.classes is None:
            raise InputError("update takes class labels, but these scores have classes=None")
        if expected is not None and (
            expected.shape != original.shape or ((expected < 0) | (expected >= self.classes)).any()
        ):
            raise InputError(f"expected must hold a class from 0 to {self.classes - 1} per input")
        self.add_outcomes(compare_labels(labels, original, expected))

    def add_outcomes(self, outcomes: MutantOutcomes) -> None:
        """Add the `outcomes` of one batch, for any task."""
        changed, mutant_count = outcomes.changed.cpu(), len(self.changes)
        if len(changed) != mutant_count:
            raise InputError(f"expected the labels of {mutant_count} mutants, got {len(changed)}")
        if outcomes.killed is not None and outcomes.passed is not None:
            mutant_indices, rows = outcomes.killed.cpu().nonzero(as_tuple=True)
            classes = outcomes.classes
            columns = 0 if classes is None or not self.classes else classes.long().cpu()[rows]
            self.killed[mutant_indices, columns] = True
            self.errors += mutant_indices.bincount(minlength=mutant_count)
            self.correct += int(outcomes.passed.sum())
        self.inputs += changed.shape[1]
        self.changes += changed.sum(1)
        self._change_histogram += changed.sum(0).bincount(minlength=mutant_count + 1)

    def export_state(self) -> State:
        """Return the counts, for a checkpoint or another process."""
        return {"inputs": self.inputs, "correct": self.correct}, {
            "changes": self.changes,
            "errors": self.errors,
            "killed": self.killed,
            "change_histogram": self._change_histogram,
        }

    def merge_state(self, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        """Add the exported counts of the same mutants over other inputs."""
        self.inputs += header["inputs"]
        self.correct += header["correct"]
        self.changes += tensors["changes"]
        self.errors += tensors["errors"]
        self.killed |= tensors["killed"].bool()
        self._change_histogram += tensors["change_histogram"]

    @property
    def error_rates(self) -> Tensor | None:
        return self.errors.double() / self.correct if self.correct else None

    @property
    def kept(self) -> Tensor:
        """For each mutant, whether its error rate is at most `max_error_rate`."""
        return self.errors.double() / max(1, self.correct) <= self.max_error_rate

    @property
    def mutation_score(self) -> float | None:
        """The fraction of kept mutants that are killed; with classes, of (mutant, class) pairs."""
        return self._average_over_kept(self.killed.double().mean(1))

    @property
    def average_error_rate(self) -> float | None:
        """The mean error rate of the kept mutants."""
        return self._average_over_kept(self.error_rates)

    @property
    def label_change_rate(self) -> float | None:
        """The fraction of (mutant, input) pairs in which the prediction changes."""
        return float(self.changes.double().mean()) / self.inputs if self.inputs else None

    @property
    def threshold(self) -> float | None:
        """`change_threshold` of the inputs' label change rates."""
        rates = torch.linspace(0, 1, len(self._change_histogram), dtype=torch.float64)
        return _compute_upper_bound(rates, self._change_histogram) if self.inputs > 1 else None

    def _average_over_kept(self, values: Tensor | None) -> float | None:
        if values is None or not self.correct or not self.kept.any():
            return None
        return float(values[self.kept].mean())


def predict_labels(scores: Tensor) -> Tensor:
    """Return the top class along the last axis, or NO_LABEL where a score is NaN."""
    highest, labels = scores.max(-1)
    return labels.masked_fill_(highest.isnan(), NO_LABEL)


def require_valid_labels(original: Tensor) -> Tensor:
    """Return the unmutated model's labels; raise InputError if one is NO_LABEL."""
    if (original == NO_LABEL).any():
        raise make_invalid_output_error()
    return original


def make_invalid_output_error() -> InputError:
    """Return the error for an original model whose outputs cannot be compared with a mutant's."""
    return InputError("the unmutated model's output is NaN or infinite: run localize to find why")


def compare_labels(labels: Tensor, original: Tensor, expected: Tensor | None) -> MutantOutcomes:
    """Return the outcomes for the mutants' `labels`, the original's, and any true ones."""
    changed = find_label_changes(labels, original)
    if expected is None:
        return MutantOutcomes(changed)
    passed = original.to(changed.device) == expected.to(changed.device)
    return MutantOutcomes(changed, changed & passed, passed, expected)


def find_label_changes(labels: Tensor, original: Tensor) -> Tensor:
    """Return a bool per (mutant, input): whether the label differs from the original's."""
    if labels.ndim != 2 or not len(labels) or original.shape != labels.shape[1:]:
        raise InputError(
            "expected labels of shape (mutants, inputs) and the original's of shape (inputs,), "
            f"got {tuple(labels.shape)} and {tuple(original.shape)}"
        )
    return labels != original.to(labels.device)


def label_change_rate(labels: Tensor, original: Tensor) -> Tensor:
    """Compute each input's label change rate.

    Args:
        labels: The mutants' labels, (mutants, inputs), as `predict` returns them.
        original: The original model's labels, (inputs,).

    Returns:
        For each input, the fraction of mutants whose label differs from the original's.
    """
    return find_label_changes(labels, original).double().mean(0)


def change_threshold(clean_rates: Tensor, scale: float = 1.0) -> float:
    """Compute the threshold for `detect`.

    Args:
        clean_rates: The label change rates of two or more clean inputs.
        scale: A positive factor.

    Returns:
        `scale` times the mean of `clean_rates` plus 2.58 standard errors.
    """
    if clean_rates.ndim != 1 or len(clean_rates) < 2:
        raise InputError(f"clean_rates requires two or more rates, got {tuple(clean_rates.shape)}")
    if not 0 < scale < math.inf:
        raise InputError(f"scale must be a positive number, got {scale!r}")
    return scale * _compute_upper_bound(clean_rates.double(), torch.ones_like(clean_rates))


def _compute_upper_bound(rates: Tensor, counts: Tensor) -> float:
    total = float(counts.sum())
    mean = float((rates * counts).sum()) / total
    variance = float(((rates - mean).square() * counts).sum()) / (total - 1)
    return mean + _STANDARD_ERRORS * math.sqrt(variance / total)

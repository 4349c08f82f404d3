"""Storing a bounded number of findings, and the counts of all errors."""

from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dnnfl_fast.fingerprint import fingerprint
from dnnfl_fast.generate.findings import Findings, Searched
from dnnfl_fast.generate.originals import Originals, OriginalSelector
from dnnfl_fast.generate.pixels import convert_to_inputs, round_to_8_bits
from dnnfl_fast.generate.state import Misprediction, SearchState, compute_error_margins
from dnnfl_fast.generate.subject import Subject, is_traceable

_MAX_STORED_BYTES, _MAX_STORED_COUNT = 1 << 28, 10_000


class _StoredFinding(NamedTuple):
    priority: tuple[int, str]
    """The finding's rank for its original, then a seeded hash. The lowest values are kept."""
    position: int
    label: int
    predictions: list[int]
    lossless: bool
    pixels: Tensor
    original: Tensor


class FindingStore:
    def __init__(self, subject: Subject, seed: int, keep: int | None, recheck: bool | None) -> None:
        self._subject, self._seed = subject, int(seed)
        self._empty_inputs = subject.examples[:0].float().cpu()
        max_count = _MAX_STORED_BYTES // (4 * self._empty_inputs.shape[1:].numel())
        self._max_count = keep or max(1, min(_MAX_STORED_COUNT, max_count))
        self._are_modules = all(map(is_traceable, subject.implementations.values()))
        self._recheck = self._are_modules if recheck is None else recheck
        self._findings: list[_StoredFinding] = []
        self._rounding_outcomes: Counter[bool | None] = Counter()
        self._nonfinite = 0
        self.searched: list[Searched] = []

    def add_group(self, originals: Originals, state: SearchState) -> None:
        """Add the counts and findings of a group of `originals` whose searches have ended."""
        columns = originals.positions, state.queries, state.count_errors(), state.wrong_labels
        for position, *counts in zip(
            *(stack_field.tolist() for stack_field in columns), strict=True
        ):
            self.searched.append(
                Searched(position, self._subject.harness.source.get_input_name(position), *counts)
            )
        self._nonfinite += state.nonfinite
        if not (
            errors := self._confirm_errors(
                sorted(state.best.values(), key=lambda error: -error.margin)
            )
        ):
            return
        pixels, rows = (
            torch.stack([error.pixels for error in errors]),
            [error.row for error in errors],
        )
        on_grid = (round_to_8_bits(pixels) == pixels).flatten(1).all(1)
        rounding_outcomes = [exact or None for exact in on_grid.tolist()]
        if self._recheck and not on_grid.all():
            margins = compute_error_margins(
                self._subject(round_to_8_bits(pixels), exact=True), originals.labels[rows]
            )[1]
            rounding_outcomes = (on_grid | (margins > 0)).tolist()
        self._rounding_outcomes.update(rounding_outcomes)
        original_pixels = [image.to("cpu", copy=True) for image in originals.pixels]
        ranks = [0] * len(originals)
        for error, row, still_fails in zip(errors, rows, rounding_outcomes, strict=True):
            position, label = int(originals.positions[row]), int(originals.labels[row])
            priority = ranks[row], fingerprint(self._seed, position)
            contents = (
                error.predictions.tolist(),
                bool(still_fails),
                error.pixels.cpu(),
                original_pixels[row],
            )
            self._findings.append(_StoredFinding(priority, position, label, *contents))
            ranks[row] += 1
        self._findings = sorted(self._findings, key=lambda each: each.priority)[: self._max_count]

    def _confirm_errors(self, errors: list[Misprediction]) -> list[Misprediction]:
        """Return the `errors` that the unfused modules reproduce in another batch.

        In a model that rounds its activations, the rounding error of fusion can change a class.
        """
        if not (errors and self._are_modules):
            return errors
        classes = (
            self._subject(torch.stack([error.pixels for error in errors]), exact=True).argmax(2).T
        )
        return [
            error
            for error, predictions in zip(errors, classes, strict=True)
            if error.predictions.equal(predictions)
        ]

    def build_findings(
        self, method: str, settings: dict[str, Any], selector: OriginalSelector
    ) -> Findings:
        subject, harness, rounding_outcomes = (
            self._subject,
            self._subject.harness,
            self._rounding_outcomes,
        )
        findings = sorted(self._findings, key=lambda each: (each.position, each.priority))
        pixels = torch.cat([self._empty_inputs, *(each.pixels[None] for each in findings)])
        classes = {label for each in findings for label in (each.label, *each.predictions)}
        is_measured = rounding_outcomes and not rounding_outcomes[None]

        def stack_field(name: str) -> Tensor:
            return torch.tensor([getattr(each, name) for each in findings], dtype=torch.int64)

        return Findings(
            method=method,
            settings=settings,
            models=tuple(subject.implementations),
            versions=subject.versions,
            inputs=convert_to_inputs(pixels, harness.normalization),
            source=stack_field("position"),
            labels=stack_field("label"),
            predictions=stack_field("predictions").view(-1, len(subject.voters)),
            lossless=stack_field("lossless").bool(),
            inactive_rate=rounding_outcomes[False] / rounding_outcomes.total()
            if is_measured
            else None,
            originals={each.position: each.original for each in findings},
            searched=self.searched,
            left_out=dict(selector.left_out),
            queries=selector.queries + sum(each.queries - 1 for each in self.searched),
            nonfinite=self._nonfinite,
            class_names={label: harness.source.get_class_name(label) for label in sorted(classes)},
            normalization=harness.normalization,
            recipe=harness.source.recipe,
            skipped=harness.skipped,
            notes=harness.notes,
        )

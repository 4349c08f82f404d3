"""Scoring test data against trained source-level mutants."""

import contextlib
from dataclasses import dataclass
from typing import Any, Unpack

import torch
from torch import Tensor

from dnnfl_fast import models
from dnnfl_fast.data import Batch, Skipped
from dnnfl_fast.errors import InputError
from dnnfl_fast.harness import Options, map_batches, open_harness, refuse_options
from dnnfl_fast.mutation.scores import MAX_ERROR_RATE, Scores, predict_labels, require_valid_labels
from dnnfl_fast.mutation.source.training import SourceMutant, TrainedModels
from dnnfl_fast.reported import Reported
from dnnfl_fast.runtime import Executor
from dnnfl_fast.tasks import Classification


@dataclass(frozen=True, eq=False)
class SourceAssessment(Reported):
    reporter = "source_mutation"

    mutants: list[SourceMutant]
    scores: Scores
    controls: Scores | None
    """The same scores for unmutated models trained from other seeds: the noise baseline."""
    failures: list[tuple[SourceMutant, str]]
    skipped: list[Skipped]
    notes: dict[str, str]


def assess(
    trained: TrainedModels,
    data: Any,
    *,
    max_error_rate: float = MAX_ERROR_RATE,
    **options: Unpack[Options],
) -> SourceAssessment:
    """Score test data against trained source-level mutants.

    Args:
        trained: The result of `train`.
        data: Labelled data, in any form that `collect` accepts.
        max_error_rate: Mutants with a higher error rate are excluded from the scores.
        **options: The options of `collect` for reading the data and running the models.

    Returns:
        The scores of the mutants and of the controls.
    """
    if not isinstance(trained, TrainedModels):
        raise InputError(
            f"trained must be the result of source.train, got {type(trained).__name__}"
        )
    if not trained.mutants:
        raise InputError(f"no mutant could be trained: {trained.failures[0][1]}")
    refuse_options(options, "source-level mutation testing", "oracle", "reference", "layers")
    options["oracle"] = "labels"
    with open_harness(trained.original, data, options) as harness, contextlib.ExitStack() as stack:
        class_count, count = (
            harness.require_classes("source-level mutation testing"),
            len(trained.mutants),
        )
        scores = Scores(count, class_count, max_error_rate)
        controls = Scores(len(trained.controls), class_count, 1) if trained.controls else None
        executors = [harness.create_executor([])]
        dtype = executors[0].dtype if options.get("precision") else None
        for model in (*trained.models, *trained.controls):
            stack.enter_context(models.borrowed(model, harness.device, dtype))
            trace = models.trace(model, harness.trace.inputs)
            executors.append(Executor(model, trace, exact=harness.settings.exact))

        def classify_batch(batch: Batch) -> tuple[Tensor, Tensor]:
            expected = Classification().prepare_targets(
                batch.inputs, batch.labels, harness.trace.outputs
            )
            labels = [predict_labels(executor(batch.inputs)) for executor in executors]
            return torch.stack(labels), expected

        for labels, expected in map_batches(harness, classify_batch):
            original = require_valid_labels(labels[0])
            scores.update(labels[1 : 1 + count], original, expected)
            if controls:
                controls.update(labels[1 + count :], original, expected)
    notes = harness.notes | {"training seed": str(trained.seed)}
    return SourceAssessment(
        trained.mutants, scores, controls, trained.failures, harness.skipped, notes
    )

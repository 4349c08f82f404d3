"""Mutation testing of a whole data set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack

from torch import nn

from dnnfl_fast.data import Batch, Skipped
from dnnfl_fast.errors import InputError
from dnnfl_fast.fingerprint import fingerprint
from dnnfl_fast.harness import Harness, Options, map_batches, open_harness
from dnnfl_fast.mutation.mutant import Mutant
from dnnfl_fast.mutation.prediction import Predictor, require_mutants
from dnnfl_fast.mutation.sampling import draw_mutants
from dnnfl_fast.mutation.scores import MAX_ERROR_RATE, MutantOutcomes, Scores
from dnnfl_fast.oracles import Labels
from dnnfl_fast.reported import Reported
from dnnfl_fast.tasks import Task


@dataclass(frozen=True, eq=False)
class Assessment(Reported):
    """The result of `assess`."""

    reporter = "mutation"

    mutants: list[Mutant]
    scores: Scores
    task: Task
    """With any statistics that it took from the data, such as a regression's tolerance."""
    labelled: bool
    """Whether the tests have targets other than the original model's predictions."""
    skipped: list[Skipped]
    notes: dict[str, str]
    class_names: Mapping[int, str]


def assess(
    model: nn.Module,
    data: Any,
    mutants: Sequence[Mutant] | None = None,
    *,
    count: int | None = None,
    seed: int | None = None,
    operators: str | Sequence[str] | None = None,
    ratio: float | None = None,
    max_error_rate: float = MAX_ERROR_RATE,
    **options: Unpack[Options],
) -> Assessment:
    """Score test data by the mutants that it kills.

    An input kills a mutant if the mutant fails the task's test on it and the original passes.

    Args:
        model: The original model. It is not modified.
        data: Anything that `collect` accepts.
        mutants: By default they are drawn as by `sample`, with the next four arguments.
        count: The number of mutants to draw.
        seed: Seeds the draw.
        operators: The operators to draw from.
        ratio: The fraction of a layer's units that a mutant changes.
        max_error_rate: Mutants with a higher error rate are excluded from the mutation score.
        **options: The options of `collect`, except `oracle` and `reference`. `layers` selects
            where mutants are drawn.

    Returns:
        The mutants and their scores.
    """
    for name in ("oracle", "reference"):
        if options.get(name) is not None:
            raise InputError(f"mutation testing does not support {name!r}")
    arguments = {"count": count, "seed": seed, "operators": operators, "ratio": ratio}
    sampling_arguments: dict[str, Any] = {
        name: value
        for name, value in (arguments | {"layers": options.get("layers")}).items()
        if value is not None
    }
    if mutants is not None and sampling_arguments:
        raise InputError(f"{min(sampling_arguments)} draws mutants and cannot be used with mutants")
    # Unlike the default oracle, this one requires nothing of unlabelled data.
    oracle = Labels()
    with open_harness(model, data, options | {"oracle": oracle}, all_outputs=True) as harness:
        model, trace, task = harness.model, harness.trace, oracle.get_task()
        predictor = Predictor(model, trace, harness.settings.exact, task)
        _raise_default_batch_size(harness, predictor)
        selected = draw_mutants(model, trace, **sampling_arguments) if mutants is None else mutants
        require_mutants(selected, min_count=1)
        class_count = task.get_class_count(trace.outputs) if task.predicts_class else None
        scores = Scores(len(selected), class_count, max_error_rate)
        labelled = harness.source.labelled or not task.requires_labels

        def compare_batch(batch: Batch) -> MutantOutcomes:
            compute_targets = partial(oracle.compute_targets, batch) if labelled else None
            return predictor.compare(selected, batch.inputs, compute_targets)

        parameters = {"mutants": fingerprint([repr(mutant) for mutant in selected])}
        for outcomes in map_batches(harness, compare_batch, {"scores": scores}, parameters):
            scores.add_outcomes(outcomes)
    reason = predictor.evaluator.original.fallback_reason
    notes = harness.notes | {
        "runner": f"a forward pass per mutant: {reason}" if reason else "fused"
    }
    return Assessment(
        list(selected), scores, task, labelled, harness.skipped, notes, harness.source.class_names
    )


def _raise_default_batch_size(harness: Harness, predictor: Predictor) -> None:
    """Use the evaluator's batch size, since it plans all of the mutants again for each batch."""
    if harness.options.get("batch_size") is None:
        batch_size = max(harness.settings.batch_size, predictor.evaluator.batch_size)
        harness.settings = replace(harness.settings, batch_size=batch_size)

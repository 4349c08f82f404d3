"""The benchmark: inject known faults, and see where each method ranks them."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import Any, Unpack, cast

import torch
from torch import Tensor, nn

from dnnfl_fast import mutation
from dnnfl_fast.data import Batch
from dnnfl_fast.diagnosis import Localization, find_unit_sites
from dnnfl_fast.errors import InputError, make_unknown_name_error, require_count
from dnnfl_fast.evaluation.cases import Case
from dnnfl_fast.evaluation.causes import reestimate_cases, sample_real_causes
from dnnfl_fast.evaluation.controls import run_controls
from dnnfl_fast.evaluation.methods import METHODS
from dnnfl_fast.evaluation.metrics import fault_rank
from dnnfl_fast.evaluation.results import LABELS, ORACLES, PREDICTIONS, Benchmark, CaseResult
from dnnfl_fast.evaluation.trial import BenchmarkInputs, Trial, collect_trials
from dnnfl_fast.harness import Harness, Options, open_harness, refuse_options
from dnnfl_fast.mutation import Mutant
from dnnfl_fast.oracles import Labels
from dnnfl_fast.tasks import Classification
from dnnfl_fast.trees import Tensors, concatenate_rows, get_row_shape


def benchmark(
    model: nn.Module,
    data: Any,
    cases: Sequence[Case | Mutant] | None = None,
    *,
    methods: str | Sequence[str] | None = None,
    count: int | None = None,
    seed: int = 0,
    operators: str | Sequence[str] | None = None,
    causes: int = 0,
    reestimated: int = 0,
    healthy: bool = True,
    min_change: float = 0.001,
    limit: int = 1000,
    **options: Unpack[Options],
) -> Benchmark:
    """Inject faults, and rank each by every method under every oracle that the data supports.

    Args:
        model: A healthy classifier. It is not modified.
        data: Anything that `collect` accepts.
        cases: The faults. By default, mutants are drawn as by `mutation.sample`.
        methods: Keys of `METHODS`; all by default.
        count: The number of mutants to draw; 100 by default. With `causes`, it may be 0.
        seed: Seeds the mutants, the real causes and the `random` method.
        operators: The mutation operators to draw from.
        causes: The maximum number of cases to add for each real cause in `CAUSES`.
        reestimated: The maximum number of mutants to add again with batch normalization statistics
            re-estimated after the damage.
        healthy: Whether `auto` also diagnoses `model` on the data and on shifted copies of it.
        min_change: A mutant is kept if it changes the accuracy by more than this; without labels,
            if it changes more than this fraction of the predictions.
        limit: The maximum number of inputs. They are spread over `data` and held in memory.
        **options: The options of `collect` for reading the data and running the model. `oracle` is
            "predictions" (the original's) or "labels", and `progress` counts cases.

    Returns:
        Every fault's rank under every method and oracle.
    """
    methods = _parse_names("method", methods, METHODS)
    requested_oracle = options.pop("oracle", None)
    oracles = _parse_names("oracle", requested_oracle, ORACLES)
    require_count("causes", causes, least=0)
    require_count("reestimated", reestimated, least=0)
    _validate_arguments(cases, seed, min_change, limit, options)
    report_progress = options.pop("progress", None) or (lambda done, total: None)
    layers = options.pop("layers", None)
    if cases is not None and (count, operators, layers) != (None, None, None):
        raise InputError("count, operators and layers draw mutants and cannot be used with cases")

    # Unlike the default oracle, this one requires nothing of unlabelled data.
    with open_harness(model, data, options | {"oracle": Labels()}) as harness:
        harness.require_classes("the benchmark")
        borrowed, trace = harness.model, harness.trace
        units = {name: site.channels for name, site in find_unit_sites(borrowed, trace).items()}
        if not units:
            raise InputError(
                "the model has no convolution or dense layer whose units can be ranked"
            )
        predictor = mutation.Predictor(borrowed, trace, harness.settings.exact)
        if cases is None and count == 0 and causes:
            cases = []
        elif cases is None:
            count = 100 if count is None else count
            # The published methods rank only convolutions and dense layers.
            groups = mutation.units_of(borrowed, trace).values()
            drawn = mutation.draw_mutants(
                borrowed, trace, count, seed, operators, 0.0, layers, groups
            )
            cases = list(dict.fromkeys(drawn))
        _require_ranked_locations(cases, units)
        tests = _read_tests(harness, limit)
        has_preprocess = any(isinstance(case, Case) and case.preprocess for case in cases)
        if tests.input_names and (causes or reestimated or has_preprocess):
            raise InputError(
                "causes, reestimated and Case.preprocess require inputs that are a single tensor"
            )
        inputs: BenchmarkInputs = (
            {tests.input_name: tests.inputs} if tests.input_name else tests.inputs
        )
        labels = tests.labels
        assert labels is None or isinstance(labels, Tensor)
        if labels is None:
            if requested_oracle and LABELS in oracles:
                raise InputError("oracle 'labels' requires labels, and the data has none")
            oracles = [PREDICTIONS]
        predictions = predictor.predict_original(tests.inputs).to(tests.inputs.device)
        expected_labels = predictions if labels is None else labels
        correct_count = int((predictions == expected_labels).sum())
        kept = [
            case if isinstance(case, Case) else Case.from_mutant(case, list(units)[-1])
            for case in _select_effective_cases(
                cases, predictor, tests.inputs, expected_labels, correct_count, min_change
            )
        ]
        if harness.normalization:
            options["normalize"] = harness.normalization
        # The expected classes are passed on as labels, whatever the original data held.
        options["task"] = "classification"

    extra_cases: list[Case] = []
    if isinstance(inputs, Tensor):
        extra_cases += sample_real_causes(model, inputs, causes, seed) if causes else []
        if reestimated:
            mutants = (case for case in kept if case.operator in mutation.OPERATORS)
            extra_cases += itertools.islice(reestimate_cases(model, mutants, inputs), reestimated)
    cases, kept = [*cases, *extra_cases], kept + extra_cases
    if not kept:
        raise InputError("no real cause changes 3% of the predictions: increase causes or count")
    # The labels oracle always runs, because it gives the accuracy at no extra forward pass.
    expected = {PREDICTIONS: predictions} | ({} if labels is None else {LABELS: labels})
    outcomes, input_count = [], len(tests)
    report_progress(0, len(kept))
    for index, case in enumerate(kept):
        case_inputs = case.preprocess(cast(Tensor, inputs)) if case.preprocess else inputs
        trials = collect_trials(case.build(model), case_inputs, expected, options, seed + index)
        drop = (
            None
            if labels is None
            else (correct_count - trials[LABELS].spectrum.passed) / input_count
        )
        outcomes += [_rank_case(case, oracle, trials[oracle], drop, methods) for oracle in oracles]
        report_progress(index + 1, len(kept))
    control_results = (
        run_controls(model, inputs, expected_labels, options)
        if healthy and "auto" in methods
        else ()
    )
    return Benchmark(
        outcomes,
        methods,
        oracles,
        units,
        input_count,
        None if labels is None else correct_count / input_count,
        len(cases),
        list(tests.skipped),
        harness.notes,
        list(control_results),
    )


def _rank_case(
    case: Case, oracle: str, trial: Trial, drop: float | None, methods: Sequence[str]
) -> CaseResult:
    rankings, input_count = {name: METHODS[name](trial) for name in methods}, len(trial.expected)
    ranks = {name: case.compute_rank(ranking) for name, ranking in rankings.items()}
    failing = (input_count - trial.spectrum.passed) / input_count
    if isinstance(auto := rankings.get("auto"), Localization):
        return CaseResult(
            case, oracle, failing, drop, ranks, auto.verdict, case.grade_verdict(auto)
        )
    return CaseResult(case, oracle, failing, drop, ranks)


def _parse_names(kind: str, names: object, known: Collection[str]) -> list[str]:
    if names is None:
        return list(known)
    values = names if isinstance(names, list | tuple) else [names]
    chosen = list(dict.fromkeys(part.strip() for name in values for part in str(name).split(",")))
    for name in chosen or [""]:
        if name not in known:
            raise make_unknown_name_error(kind, name, known)
    return chosen


def _validate_arguments(
    cases: object, seed: int, min_change: object, limit: int, options: Options
) -> None:
    refuse_options(options, "the benchmark", "reference")
    require_count("seed", seed, least=0)
    require_count("limit", limit)
    if not isinstance(min_change, Real) or not 0 <= float(min_change) < 1:
        raise InputError(f"min_change must be at least 0 and below 1, got {min_change!r}")
    if cases is not None and not (
        isinstance(cases, Sequence) and cases and all(isinstance(c, Case | Mutant) for c in cases)
    ):
        raise InputError(f"cases must be a list of one or more Case or Mutant, got {cases!r:.80}")


def _require_ranked_locations(cases: Sequence[Case | Mutant], units: Mapping[str, int]) -> None:
    """Raise InputError, before any case runs, if a fault is outside the ranked units."""
    scores = {name: torch.zeros(channels) for name, channels in units.items()}
    for case in cases:
        try:
            fault_rank(scores, case.locations)
        except InputError as error:
            raise InputError(f"the {case.operator} fault is at no ranked unit: {error}") from error


def _read_tests(harness: Harness, limit: int) -> Batch:
    batches = [batch.decode_pixels() for batch in harness.source.sample(limit, harness.check)]
    skipped = tuple(itertools.chain(*(batch.skipped for batch in batches)))
    batches = [batch for batch in batches if len(batch)]
    if len(shapes := {str(get_row_shape(batch.inputs)) for batch in batches}) != 1:
        raise InputError(f"the benchmark requires inputs of one shape, got {sorted(shapes)[:3]}")
    inputs, outputs = concatenate_rows([batch.inputs for batch in batches]), harness.trace.outputs
    labels = [
        Classification().prepare_targets(batch.inputs, batch.labels, outputs).to(inputs.device)
        for batch in batches
        if batch.labels is not None
    ]
    combined = Batch(
        inputs,
        torch.cat(labels) if labels else None,
        skipped=skipped,
        input_name=batches[0].input_name,
    )
    return combined.slice_rows(0, limit)


def _select_effective_cases(
    cases: Sequence[Case | Mutant],
    predictor: mutation.Predictor,
    inputs: Tensors,
    expected_labels: Tensor,
    correct_count: int,
    min_change: float,
) -> list[Case | Mutant]:
    """Return `cases` without the mutants that change the accuracy by at most `min_change`."""
    mutants = [case for case in cases if isinstance(case, Mutant)]
    counts = (
        (predictor(mutants, inputs).to(expected_labels.device) == expected_labels).sum(1).tolist()
    )
    accuracy_changes = {
        m: abs(count - correct_count) / len(inputs)
        for m, count in zip(mutants, counts, strict=True)
    }
    kept = [case for case in cases if isinstance(case, Case) or accuracy_changes[case] > min_change]
    if mutants and not kept:
        raise InputError(
            f"none of {len(mutants):,} mutants moves the accuracy on {len(inputs):,} inputs by "
            f"over {100 * min_change:g} points: increase count or limit"
        )
    return kept

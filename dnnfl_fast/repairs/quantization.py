"""Finding the smallest change to a quantized model that meets an accuracy target."""

import itertools
import time
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from dnnfl_fast import models
from dnnfl_fast.diagnosis.cases import Cases, drop_nonfinite_inputs
from dnnfl_fast.diagnosis.findings import rank_suspects
from dnnfl_fast.diagnosis.quantizers import (
    REASON_ROW_COUNT,
    compute_shares,
    create_suspect,
    get_probe_count,
    run_plan,
)
from dnnfl_fast.diagnosis.sampling import retrace_for_cases, sample_cases
from dnnfl_fast.errors import InputError, require_share
from dnnfl_fast.harness import Harness, Options, open_harness, refuse_options
from dnnfl_fast.importers import ImportedModel
from dnnfl_fast.oracles import Labels, Reference
from dnnfl_fast.quantization import Backend, Plan, create_runner, open_backend
from dnnfl_fast.quantization.planning import list_plans
from dnnfl_fast.quantization.quantizers import AdjustmentKind
from dnnfl_fast.quantization.reasons import find_reasons
from dnnfl_fast.quantization.sensitivity import Sensitivity
from dnnfl_fast.repairs.quantization_result import ModelCost, QuantizationRepair, SearchPoint
from dnnfl_fast.repairs.quantization_search import (
    PlanTester,
    find_first_plan,
    find_verified_plan,
    select_plan,
)
from dnnfl_fast.trees import Tensors, get_tensors

_MIN_INPUT_COUNT = 20
_ADJUSTED_COUNT = 128
_LATENCY_RUN_COUNT = 6


def repair_quantization(
    model: nn.Module, data: Any, max_drop: float, options: Options
) -> QuantizationRepair:
    """Remove or adjust quantizers until the drop on held-out inputs is at most `max_drop`.

    Args:
        model: A quantized model. It is not modified.
        data: Any kind of data. Half of a sample guides the search, and half is held out.
        max_drop: The largest fraction of the inputs that may pass only with the reference.
        options: The run's options, with a `reference`.
    """
    require_share("max_drop", max_drop)
    if max_drop == 1:
        raise InputError("max_drop is a fraction, so 1 allows any result: for 1%, pass 0.01")
    refuse_options(options, "repair with max_drop", "layers", "precision")
    if options.get("reference") is None:
        raise InputError("max_drop requires the floating-point model as the reference, got none")
    with open_harness(models.unwrap_model(model), data, options, all_outputs=True) as harness:
        result, plan = _run_search(harness, float(max_drop))
    if isinstance(result.model, ImportedModel):
        return result
    # A copy of a borrowed model would keep its device and its hooks.
    return replace(result, model=result.backend.build(plan).eval())


def _run_search(harness: Harness, max_drop: float) -> tuple[QuantizationRepair, Plan]:
    cases = _sample_tests(harness)
    harness, (search, held_out) = retrace_for_cases(harness, cases), cases.split_halves()
    reference = harness.reference
    assert reference
    backend = open_backend(harness.model, harness.trace, reference.model, reference.trace)
    probe_count = min(get_probe_count(harness), len(search))
    effects = Sensitivity(backend, search.inputs[:probe_count], harness.task).estimate_effects()
    shares = compute_shares(effects)
    # Adjustments are compared on other inputs than those that they are fitted to.
    batches = Sensitivity(backend, search.inputs[: 2 * probe_count], harness.task).list_batches()
    adjustments = backend.list_adjustments(list(shares)[:_ADJUSTED_COUNT], batches)
    sensitivity = Sensitivity(backend, search.inputs[-probe_count:], harness.task)
    plans = list_plans(backend, effects, sensitivity.compare_adjustments(adjustments))
    report_progress, run_counter = harness.options.get("progress"), itertools.count(1)

    def run_candidate(plan: Plan, inputs: Tensors) -> Tensors:
        outputs = run_plan(harness, backend, plan, inputs)
        if report_progress:
            report_progress(next(run_counter), None)
        return outputs

    searcher, verifier = (PlanTester(harness, c, plans, run_candidate) for c in (search, held_out))
    index = select_plan(searcher, verifier, max_drop)
    plan, operations = plans[index], backend.list_operations()
    model, exclusion = backend.build(plan), plan
    if plan.adjustments:
        # Other tools take only nodes to exclude, so find those that do as well without adjustments.
        removals = list_plans(backend, effects, {})
        tester = PlanTester(harness, held_out, removals, run_candidate)
        exclusion = removals[
            find_verified_plan(tester, find_first_plan(removals, plan.effect), max_drop)
        ]
    changed = [q for q in shares if plan.is_removed(q) or q in plan.adjustments]
    reasons = find_reasons(backend, search.inputs[:REASON_ROW_COUNT], set(changed))
    harness.notes |= {"format": backend.name, **backend.notes}
    if verifier.metric != "pass rate":
        harness.notes.pop("tolerance", None)
    if (trial_count := len(verifier.failures.keys() - {0})) > 1:
        harness.notes["held-out inputs"] = f"tested {trial_count} plans, so they had a part too"

    def list_source_names(names: frozenset[str]) -> list[str]:
        return [backend.get_source_name(name) for name in operations if name in names]

    def compute_float_share(plan: Plan) -> float:
        return len(plan.float_operations) / len(operations)

    def list_adjusted(kind: AdjustmentKind) -> list[str]:
        adjusted = plan.get_grids(kind)
        return [quantizer.name for quantizer in changed if quantizer in adjusted]

    example = search.inputs[[0] * (backend.batch_size or 1)]
    result = QuantizationRepair(
        summary="",
        repaired=verifier.meets_target(index, max_drop),
        model=model,
        max_drop=max_drop,
        metric=verifier.metric,
        before=_compute_pass_rate(verifier.failures[0]),
        after=_compute_pass_rate(verifier.failures[index]),
        reference=_compute_pass_rate(verifier.reference_failures),
        removed=[quantizer.name for quantizer in changed if plan.is_removed(quantizer)],
        narrowed=list_adjusted("narrowed"),
        equalized=list_adjusted("equalized"),
        rerounded=list_adjusted("rerounded"),
        nodes_to_exclude=list_source_names(exclusion.float_operations),
        float_nodes=list_source_names(plan.float_operations),
        ranges=backend.list_ranges(plan),
        quantizer_count=len(backend.quantizers),
        operation_count=len(operations),
        suspects=rank_suspects(create_suspect(q, shares[q], reasons[q]) for q in changed),  # type: ignore[arg-type]
        curve=[
            SearchPoint(
                compute_float_share(plans[i]), len(plans[i].adjustments), _compute_pass_rate(f)
            )
            for i, f in sorted(searcher.failures.items())
        ],
        costs={
            "before": _measure_cost(harness, backend, plans[0], backend.build(plans[0]), example),
            "after": _measure_cost(harness, backend, plan, model, example),
        },
        inputs={"search": len(search), "held_out": len(held_out)},
        notes=harness.notes,
        skipped=harness.skipped,
        backend=backend,
    )
    return replace(result, summary=_format_summary(result)), plan


def _sample_tests(harness: Harness) -> Cases:
    if not all(isinstance(oracle, Labels | Reference) for oracle in harness.oracles):
        names = ", ".join(repr(oracle.name) for oracle in harness.oracles)
        raise InputError(f"max_drop requires oracle 'labels' or 'reference', got {names}")
    cases = drop_nonfinite_inputs(sample_cases(harness))
    if (count := len(cases) if cases.oracle else 0) < _MIN_INPUT_COUNT:
        raise InputError(
            f"repair needs at least {_MIN_INPUT_COUNT} finite inputs of one shape, with finite "
            f"targets, but the sample has {count}"
        )
    return cases


def _measure_cost(
    harness: Harness, backend: Backend, plan: Plan, model: nn.Module, inputs: Tensors
) -> ModelCost:
    run, durations = create_runner(backend, plan, harness.trace), []
    for _ in range(_LATENCY_RUN_COUNT):
        start = time.perf_counter()
        get_tensors(run(inputs))[0].cpu()
        durations.append(time.perf_counter() - start)
    return ModelCost(backend.count_bytes(model), min(durations))


def _compute_pass_rate(failures: Tensor) -> float:
    return int((~failures).sum()) / len(failures)


def _format_summary(result: QuantizationRepair) -> str:
    metric = f"the {result.metric} on {result.inputs['held_out']:,} held-out inputs"
    target = f"{max(0.0, result.reference - result.max_drop):.1%}"
    changes = [f"removing {len(result.removed):,}"] * bool(result.removed)
    adjusted_count = len(result.suspects) - len(result.removed)
    changes += [f"adjusting {adjusted_count:,}"] * bool(adjusted_count)
    if not changes:
        effect = f"Without any change, {metric} is {result.before:.1%}"
    else:
        effect = (
            f"{' and '.join(changes).capitalize()} of {result.quantizer_count:,} quantizers takes "
            f"{metric} from {result.before:.1%} to {result.after:.1%}, with "
            f"{len(result.float_nodes):,} of {result.operation_count:,} operations in float"
        )
    if changes and result.before >= result.reference - result.max_drop:
        effect += f" (on the inputs of the search, it was {result.curve[0].accuracy:.1%})"
    if not result.repaired:
        return (
            f"The target of {target} cannot be met, even with every quantizer removed, so the "
            "models differ in more than precision: `localize` with the same reference shows where. "
            f"This is the best found. {effect}."
        )
    is_unquantized = len(result.removed) == result.quantizer_count
    return f"{effect}. That meets the target of {target}" + (
        ", but nothing remains quantized." if is_unquantized else "."
    )

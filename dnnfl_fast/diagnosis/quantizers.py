"""Diagnosing a quantized model: rank its quantizers, and remove the worst on held-out inputs."""

import random
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor, fx

from dnnfl_fast import tasks
from dnnfl_fast.diagnosis.cases import (
    Cases,
    convert_to_class_tests,
    count_macs,
    drop_nonfinite_inputs,
    run_batched,
)
from dnnfl_fast.diagnosis.findings import DiagnosedSuspect, Finding, HeldOutTrial, rank_suspects
from dnnfl_fast.diagnosis.reference import compare_with_reference
from dnnfl_fast.errors import InputError
from dnnfl_fast.harness import Harness
from dnnfl_fast.importers import ImportedModel
from dnnfl_fast.oracles import Reference
from dnnfl_fast.quantization import Backend, Plan, Quantizer, create_runner, open_backend
from dnnfl_fast.quantization.reasons import Reason, find_reasons
from dnnfl_fast.quantization.sensitivity import Sensitivity
from dnnfl_fast.significance import count_fixed_and_broken, is_significant
from dnnfl_fast.trees import Tensors

REASON_ROW_COUNT = 8
_NOTE = "quantizers"
_PROBE_COUNT, _SMALL_MODEL_PROBE_COUNT, _SMALL_MODEL_MACS = 16, 64, 2e7
_FINALIST_COUNT, _HELD_OUT_COUNT = 5, 64
# The trials remove the first quantizers that hold each of these shares of the summed effects.
_TRIAL_SHARES, _MAX_TRIAL_SHARE, _MIN_TRIAL_LIMIT = (0.8, 0.95, 0.99), 0.1, 3
_MIN_GAIN = 0.5
_MAX_FLOAT_ERROR_SHARE = 0.25


@dataclass(frozen=True, kw_only=True)
class QuantizerSuspect(DiagnosedSuspect):
    """A quantizer. Its score is its share of the summed effects of all quantizers."""

    kind: str
    """`activation`, `weight`, or `layer` for a module that quantizes both itself."""
    node: str
    """The node that computes the activation, or that reads the weight."""
    module: str
    """The node's module; empty if the exporter did not record it."""
    reason: str
    """The name of a `Reason`."""


def diagnose_quantizers(harness: Harness, cases: Cases, top: int | None) -> Finding | None:
    """Rank the quantizers by the effect of injecting each one's error into the float model.

    Args:
        harness: The open harness. Its note "quantizers" receives their count, or a limitation.
        cases: The sampled inputs.
        top: The most suspects to return; None for all.

    Returns:
        None unless the model is a quantized copy of the reference.
    """
    reference = harness.reference
    if not reference or not isinstance(cases.oracle, Reference):
        return None
    precisions = map(tasks.get_lowest_precision, (harness.model, reference.model))
    are_quantized = [precision == torch.int8 for precision in precisions]
    if are_quantized == [False, True]:
        harness.notes[_NOTE] = "only the reference has any: to rank them, swap the two models"
    if are_quantized != [True, False]:
        return None
    if (finite := drop_nonfinite_inputs(cases)).find_failures().any():
        return _diagnose(harness, reference, finite, top)
    # Within the tolerance, some quantizers are the worst in any healthy model too.
    finding = compare_with_reference(harness, cases, reference)
    if finding and finding.verdict == "localized":
        ranked = _diagnose(harness, reference, finite, top)
        return ranked if ranked and ranked.verdict == "localized" else finding
    return finding


def _diagnose(
    harness: Harness, reference: Reference, cases: Cases, top: int | None
) -> Finding | None:
    search, held_out = cases.split_halves()
    probes = search[: get_probe_count(harness)]
    try:
        backend = open_backend(harness.model, harness.trace, reference.model, reference.trace)
        plan = backend.create_removal_plan(backend.quantizers)
        float_errors = _compute_errors(probes, run_plan(harness, backend, plan, probes.inputs))
        errors = _compute_errors(probes, probes.outputs)
        if float_errors.sum() > _MAX_FLOAT_ERROR_SHARE * errors.sum():
            harness.notes[_NOTE] = (
                "not ranked: without them, the model still differs from the reference"
            )
            return None
        shares = _rank_quantizers(Sensitivity(backend, probes.inputs, harness.task))
    except InputError as error:
        if isinstance(harness.model, ImportedModel | fx.GraphModule):
            harness.notes[_NOTE] = f"not ranked: {error}"
        return None

    harness.notes |= {_NOTE: f"{len(backend.quantizers):,}, scored on {len(probes)} inputs"}
    harness.notes |= backend.notes
    removed, trial, gain = _run_trials(harness, backend, shares, held_out[:_HELD_OUT_COUNT])
    listed = list(shares)[:top]
    reasons = find_reasons(backend, probes.inputs[:REASON_ROW_COUNT], set(listed))
    suspects = rank_suspects(
        replace(create_suspect(q, shares[q], reasons[q]), confirmed=q in removed, trial=trial)
        if q in removed or q is listed[0]
        else create_suspect(q, shares[q], reasons[q])
        for q in listed
    )
    summary = f"No test of {len(cases):,} sampled inputs fails, but the error is large. "
    if failure_count := int(cases.find_failures().sum()):
        summary = "The quantized model and the reference disagree on "
        summary += f"{failure_count:,} of {len(cases):,} sampled inputs. "
    best = f"{_describe_quantizer(listed[0])} ({reasons[listed[0]].description})"
    if not removed:
        summary += f"No few of its {len(shares):,} quantizers explain that; the worst is {best}."
        return Finding("unlocalized", summary, suspects)
    summary += (
        f"Of its {len(shares):,} quantizers, {len(removed)} cause{'s' * (len(removed) == 1)} "
        f"{gain:.0%} of the error{', above all' if len(removed) > 1 else ':'} {best}; {trial}."
    )
    return Finding("localized", summary, suspects)


def create_suspect(quantizer: Quantizer, share: float, reason: Reason) -> QuantizerSuspect:
    """An unconfirmed suspect, whose ranks are 0 until `rank_suspects` sets them."""
    evidence = (
        f"Injected alone into the float model, the error of this {quantizer.kind} quantizer has "
        f"{share:.1%} of the summed effects on the outputs; {reason.description}."
    )
    fields = {"kind": quantizer.kind, "node": quantizer.node, "module": quantizer.module}
    location = quantizer.name, (), share, 0, 0, 0
    return QuantizerSuspect(*location, evidence, False, **fields, reason=reason.name)  # type: ignore[arg-type]


def compute_shares(effects: dict[Quantizer, float]) -> dict[Quantizer, float]:
    """Each one's share of the sum of `effects`, largest first. Infinite ones divide the whole."""
    values = torch.tensor(list(effects.values()), dtype=torch.float64, device="cpu")
    values = values.isinf().double() if values.isinf().any() else values
    shares = dict(zip(effects, (values / values.sum()).nan_to_num(0).tolist(), strict=True))
    return dict(sorted(shares.items(), key=lambda item: -item[1]))


def get_probe_count(harness: Harness) -> int:
    """The number of inputs on which to score the quantizers."""
    assert harness.reference
    is_small = count_macs(harness.reference.trace) < _SMALL_MODEL_MACS
    return _SMALL_MODEL_PROBE_COUNT if is_small else _PROBE_COUNT


def run_plan(harness: Harness, backend: Backend, plan: Plan, inputs: Tensors) -> Tensors:
    """The outputs of the harness's model with `plan` applied, in its format's own runtime."""
    return run_batched(harness, create_runner(backend, plan, harness.trace), inputs)


def _rank_quantizers(sensitivity: Sensitivity) -> dict[Quantizer, float]:
    """Estimate every effect, and measure the largest, which the first order overstates."""
    effects = sensitivity.estimate_effects()
    finalists = list(compute_shares(effects))[:_FINALIST_COUNT]
    return compute_shares(effects | sensitivity.measure_effects(finalists))


def _compute_errors(cases: Cases, outputs: Tensors) -> Tensor:
    """d² / (1 + d²) for each input's distance d from the reference, which bounds its weight."""
    assert isinstance(cases.oracle, Reference) and cases.targets is not None
    distances = cases.oracle.compute_distance(cases.inputs, outputs, cases.targets).double()
    return 1 / (1 + distances.square().reciprocal())


def _run_trials(
    harness: Harness, backend: Backend, shares: dict[Quantizer, float], cases: Cases
) -> tuple[list[Quantizer], HeldOutTrial | None, float]:
    """Remove more and more of the first quantizers, until that removes half of the error.

    Returns:
        Those quantizers, or none if no trial succeeds; the last trial; and its share of the error.
    """
    if not len(cases):
        return [], None, 0
    ranked, totals = list(shares), list(accumulate(shares.values()))
    limit = max(min(_MIN_TRIAL_LIMIT, len(ranked) // 2), int(_MAX_TRIAL_SHARE * len(ranked)), 1)
    counts = sorted({min(limit, 1 + sum(t < share for t in totals)) for share in _TRIAL_SHARES})
    tests, errors = convert_to_class_tests(harness, cases), _compute_errors(cases, cases.outputs)
    if not tests.find_failures().any():
        tests = cases

    def remove_quantizers(quantizers: list[Quantizer]) -> tuple[Tensor, tuple[int, int]]:
        outputs = run_plan(harness, backend, backend.create_removal_plan(quantizers), cases.inputs)
        gains = (errors - _compute_errors(cases, outputs)) / errors.mean()
        return gains, count_fixed_and_broken(tests.find_failures(), tests.find_failures(outputs))

    for count in counts:
        gains, outcome = remove_quantizers(ranked[:count])
        if is_confirmed := gains.mean() >= _MIN_GAIN and is_significant(gains, len(counts)):
            break
    others = ranked[count:]
    control_gains, control = remove_quantizers(
        random.Random(0).sample(others, min(count, len(others)))
    )
    action = "removing it" if count == 1 else f"removing the first {count}"
    trial = HeldOutTrial.from_counts(action, len(cases), outcome, [control])
    is_confirmed = is_confirmed and is_significant(gains - control_gains)
    return ranked[:count] if is_confirmed else [], trial, float(gains.mean())


def _describe_quantizer(quantizer: Quantizer) -> str:
    return f"the one after {quantizer.name}" if quantizer.kind == "activation" else quantizer.name

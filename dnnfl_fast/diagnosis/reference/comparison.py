"""From the differences between a model and its reference to a verdict."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from dnnfl_fast import tasks
from dnnfl_fast.diagnosis.cases import Cases, drop_nonfinite_inputs, run_batched
from dnnfl_fast.diagnosis.differences import (
    Difference,
    ErrorPoint,
    ReferenceComparison,
    format_names,
)
from dnnfl_fast.diagnosis.findings import (
    DiagnosedSuspect,
    Finding,
    HeldOutTrial,
    create_suspect,
    rank_suspects,
)
from dnnfl_fast.diagnosis.reference.alignment import Alignment
from dnnfl_fast.diagnosis.reference.confirmation import (
    Cause,
    Confirmation,
    confirm_differences,
)
from dnnfl_fast.diagnosis.reference.diffing import ModelDiff, diff_models
from dnnfl_fast.diagnosis.reference.recording import AlignmentError
from dnnfl_fast.diagnosis.reference.trials import TrialRunner, compute_share
from dnnfl_fast.harness import Harness
from dnnfl_fast.oracles import Reference
from dnnfl_fast.runtime import BatchPlanner, TensorEdit
from dnnfl_fast.significance import count_fixed_and_broken
from dnnfl_fast.trees import Tensors

_NOTE = "layer by layer"
# Primes, so that the batch axis is rarely mistaken for another.
_PROBE_COUNTS = (2, 3, 5)
_HELD_OUT_COUNT = 20
_MAX_LISTED_NAMES, _MAX_LISTED_CAUSES = 6, 3
# Healthy 16-bit and int8 copies mostly stay below this fraction of their default tolerance.
_SUSPICIOUS_FRACTION = 0.25


def compare_with_reference(harness: Harness, cases: Cases, reference: Reference) -> Finding | None:
    """Find the weights and operations that make the model's outputs differ from the reference's.

    Args:
        harness: The open harness. Its note "layer by layer" receives any limitation.
        cases: The sampled inputs, with the model's outputs.
        reference: The reference oracle, which need not be among the harness's oracles.

    Returns:
        None if the models cannot be compared.
    """
    if not len(cases := _attach_reference_targets(harness, cases, reference)):
        harness.notes[_NOTE] = "not compared: no sampled input has finite reference outputs"
        return None
    assert cases.targets is not None
    targets = cases.targets
    distances = torch.cat(
        [
            reference.compute_distance(cases.inputs[rows], cases.outputs[rows], targets[rows])
            for rows in cases.list_chunks()
        ]
    )
    failed = cases.find_failures() if reference.task else distances > (reference.tolerance or 0)
    largest = f"the largest distance between their outputs is {float(distances.max()):.2g}"
    if failed.any():
        summary = "The model and the reference disagree on "
        summary += f"{int(failed.sum()):,} of {len(cases):,} sampled inputs"
        return _diagnose(harness, reference, cases, failed, distances, summary)
    if _is_suspicious(harness, reference, distances):
        summary = f"No test fails at the default tolerance, {reference.tolerance:g}, but {largest}"
        finding = _diagnose(harness, reference, cases, failed, distances, summary)
        if finding and finding.verdict == "localized":
            return finding
    summary = f"The model agrees with the reference on all {len(cases):,} sampled inputs"
    return Finding("no-failures", f"{summary}; {largest}.", [])


def _attach_reference_targets(harness: Harness, cases: Cases, reference: Reference) -> Cases:
    """Return the `cases` that `reference` can judge, with its outputs as their targets."""
    cases = drop_nonfinite_inputs(cases)
    if cases.oracle is reference or not len(cases):
        return cases
    targets = run_batched(harness, reference.run, cases.inputs)
    cases = replace(cases, targets=targets, oracle=reference)
    return cases[~reference.find_excluded(targets)]


def _is_suspicious(harness: Harness, reference: Reference, distances: Tensor) -> bool:
    """Whether a default tolerance for a low precision may hide a fault."""
    dtypes = {tasks.get_lowest_precision(model) for model in (harness.model, reference.model)}
    if harness.options.get("tolerance") is not None or dtypes <= {torch.float32, torch.float64}:
        return False
    return float(distances.max()) > _SUSPICIOUS_FRACTION * (reference.tolerance or math.inf)


def _diagnose(
    harness: Harness,
    reference: Reference,
    cases: Cases,
    failed: Tensor,
    distances: Tensor,
    summary: str,
) -> Finding | None:
    """Complete `summary`, a clause on how the outputs differ, with the cause."""
    probes, held_out = _split_cases(reference, cases, failed, distances)
    try:
        diff = diff_models(harness, reference, probes.inputs)
    except AlignmentError as error:
        harness.notes[_NOTE] = f"not compared: {error}"
        return None
    alignment, differences = diff.alignment, diff.differences
    if diff.limitation:
        harness.notes[_NOTE] = diff.limitation
    if not differences:
        reason = diff.limitation or "no operation differs by more than rounding"
        comparison = ReferenceComparison([], _list_points(alignment, []))
        return Finding("unlocalized", f"{summary}, but {reason}.", [], comparison=comparison)

    runner = TrialRunner(harness, reference, alignment, probes)
    confirmation = confirm_differences(runner, diff, reference.tolerance, not failed.any())
    causes, shares, trial = confirmation.causes, confirmation.shares, None
    if causes and len(held_out):
        trial, is_reproduced = _run_trial(runner, reference, diff, confirmation, held_out)
        causes = causes if is_reproduced else []
    listed = [_add_batch_dependence(runner, c, shares) for c in causes[:_MAX_LISTED_CAUSES]]
    causes = listed + causes[_MAX_LISTED_CAUSES:]
    confirmed = [each for cause in causes for each in cause]
    suspects = rank_suspects(
        suspect
        for each in dict.fromkeys([*confirmed, *shares])
        for suspect in _create_suspects(each, shares[each], each in confirmed, trial)
    )
    comparison = ReferenceComparison(causes, _list_points(alignment, confirmed))
    if causes:
        summary = _format_summary(causes, summary, confirmation.gain, trial)
        return Finding("localized", summary, suspects, comparison=comparison)
    summary += (
        f". They differ in {len(differences):,} {'places' if len(differences) > 1 else 'place'}, "
        f"first at {differences[0].name}, where {differences[0].description}. "
        "No restoration of a few differences removes most of the distance."
    )
    return Finding("unlocalized", summary, suspects, comparison=comparison)


def _split_cases(
    reference: Reference, cases: Cases, failed: Tensor, distances: Tensor
) -> tuple[Cases, Cases]:
    """The probes, whose activations are all kept, and whole batches of other inputs."""
    nodes, device = reference.trace.graph.nodes, reference.trace.inputs.device
    row_elements = sum(math.prod(n.shape or ()) for n in nodes if not n.spec.is_rearrangement)
    limit = BatchPlanner.for_retained_activations(device, row_elements).batch_size
    limit = min(limit, len(cases) // 2)
    count = max(n for n in _PROBE_COUNTS if n <= max(2, limit))
    # The worst input, then failing ones in their random order.
    priority = failed.float()
    priority[(distances.nan_to_num(1e30, 1e30) * (failed | ~failed.any())).argmax()] = 2
    rows = priority.argsort(descending=True, stable=True)
    rest = rows[count:].sort().values[:_HELD_OUT_COUNT]
    return cases[rows[:count]], cases[rest[: len(rest) // count * count]]


def _run_trial(
    runner: TrialRunner,
    reference: Reference,
    diff: ModelDiff,
    confirmation: Confirmation,
    cases: Cases,
) -> tuple[HeldOutTrial | None, bool]:
    """Restore the causes on held-out `cases`. The flag is false if that refutes them."""
    alignment, rounding = diff.alignment, diff.rounding_tolerance
    restored = [each for cause in confirmation.causes for each in cause]
    if (outputs := runner.restore(restored, cases.inputs)) is None:
        return None, True  # A region's recorded shapes may hold only for the probes.
    before, after = (runner.compute_distances(cases, each) for each in (cases.outputs, outputs))
    action = "restoring it" if len(restored) == 1 else "restoring them"
    tolerance = None if reference.task else reference.tolerance
    # Small differences in other layers may fail every test, or the default tolerance none.
    is_all_alike = tolerance is not None and not after.min() <= tolerance < before.max()
    if is_all_alike and 0 < (half := float(before.median()) / 2) < math.inf:
        action, tolerance = f"at a tolerance of {half:.2g}, {action}", half

    def find_failures(changed: Tensors, distances: Tensor | None = None) -> Tensor:
        if tolerance is None:
            return cases.find_failures(changed)
        return (
            runner.compute_distances(cases, changed) if distances is None else distances
        ) > tolerance

    failed, controls = find_failures(cases.outputs, before), []
    if alignment:
        taken = {id for each in restored for id in each.cut_ids} | alignment.cancelled_ids
        ids = sorted(alignment.cuts.keys() & alignment.pairing.layers.keys() - taken)
        ids = random.Random(0).sample(ids, min(len(ids), len(restored)))
        control = Difference("", "code", "", 0, frozenset(ids))
        if ids and (control_outputs := runner.restore([control], cases.inputs)) is not None:
            controls.append(count_fixed_and_broken(failed, find_failures(control_outputs)))
    counts = count_fixed_and_broken(failed, find_failures(outputs, after))
    # A rare fault leaves these inputs unchanged, and must only not make them worse.
    is_rare = not before.max() > max(rounding, float(runner.distances.median()) / 10)
    is_rare = is_rare and not after.max() > 2 * max(rounding, float(before.max()))
    is_reproduced = is_rare or 1 - compute_share(after, before) >= confirmation.min_gain
    return HeldOutTrial.from_counts(action, len(cases), counts, controls), is_reproduced


def _add_batch_dependence(
    runner: TrialRunner, cause: Cause, shares: dict[Difference, float | None]
) -> Cause:
    is_deterministic_code = cause[0].kind == "code" and "random" not in cause[0].description
    if not (is_deterministic_code and runner.depends_on_batch(cause)):
        return cause
    description = f"{cause[0].description}, so each output depends on the other inputs of its batch"
    described = [replace(each, description=description) for each in cause]
    shares |= {new: shares.pop(old) for old, new in zip(cause, described, strict=True)}
    return described


def _list_points(alignment: Alignment | None, confirmed: Sequence[Difference]) -> list[ErrorPoint]:
    if alignment is None:
        return []
    cut_ids, subject = {id for each in confirmed for id in each.cut_ids}, alignment.subject
    return [
        ErrorPoint(
            subject.get_name(subject.graph.by_id[id]),
            cut.error,
            alignment.accumulated_errors[id],
            id in cut_ids,
        )
        for id, cut in alignment.cuts.items()
        if id not in alignment.cancelled_ids
    ]


def _create_suspects(
    difference: Difference, share: float | None, confirmed: bool, trial: HeldOutTrial | None
) -> list[DiagnosedSuspect]:
    """One suspect for the whole of `difference`, or one for each channel that holds its error."""
    name, error, score = difference.name, difference.error, min(share or 0.0, 1.0)
    description = difference.description
    evidence = description[0].upper() + description[1:]
    if difference.expected_state:
        evidence += f" ({', '.join(difference.expected_state)})"
    if math.isfinite(error):
        subject = "On the reference's input its result" if difference.cut_ids else "A stored tensor"
        evidence += f". {subject} is off by {f'{error:.2%}' if error < 10 else 'over 1,000%'}"
    if share is not None:
        evidence += f". Injected into the reference, this gives {score:.0%} of the loss"
    suspects = [
        create_suspect(
            name,
            (channel,),
            score * channel_share,
            f"{evidence}; this channel holds {channel_share:.0%} of the change.",
            confirmed,
        )
        for channel, channel_share in difference.channel_shares.items()
    ] or [create_suspect(name, (), score, f"{evidence}.", confirmed)]
    edit = TensorEdit(difference.expected_state) if difference.expected_state else None
    return [replace(each, trial=trial if confirmed else None, edit=edit) for each in suspects]


def _format_summary(
    causes: Sequence[Cause], disagreement: str, gain: float, trial: HeldOutTrial | None
) -> str:
    sentences: list[str] = []
    for cause in causes[:_MAX_LISTED_CAUSES]:
        subject = format_names(cause) if len(cause) == 1 else f"each of {format_names(cause)}"
        prefix = "Also in" if sentences else "The fault is in"
        sentences.append(f"{prefix} {subject}: {cause[0].description}")
        if cause[0].kind == "overflow":
            kept = [f"{d.description.partition(' in ')[2]} in {d.name}" for d in cause]
            sentences[-1] += f". Keep in float32: {'; '.join(kept[:_MAX_LISTED_NAMES])}"
            sentences[-1] += "; ..." * (len(kept) > _MAX_LISTED_NAMES)
    if (omitted_count := len(causes) - _MAX_LISTED_CAUSES) > 0:
        sentences.append(f"The suspects list {omitted_count} more")
    sentences.append(disagreement + (f"; {trial}" if trial else ""))
    if gain < 0.99:
        sentences.append(f"Other differences leave {1 - gain:.0%} of the loss")
    return ". ".join(sentences) + "."

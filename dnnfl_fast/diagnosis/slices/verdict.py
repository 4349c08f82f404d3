"""A confirmed slice competes with the rest of the diagnosis for the verdict."""

import math
from dataclasses import replace

from dnnfl_fast.diagnosis.cases import (
    Cases,
    convert_to_class_tests,
    count_macs,
    drop_nonfinite_inputs,
)
from dnnfl_fast.diagnosis.competition import Candidate, Competition, select_winner
from dnnfl_fast.diagnosis.findings import Finding
from dnnfl_fast.diagnosis.sampling import retrace_for_cases
from dnnfl_fast.diagnosis.slices.result import Slice
from dnnfl_fast.diagnosis.slices.search import find_slices
from dnnfl_fast.harness import Harness

_UNEXPLAINED_VERDICTS = ("unlocalized", "anomalous", "no-failures")
_MAX_CHEAP_MACS = 1e8
"""Above this cost per input, no gates compete with a fault that is already confirmed."""


def diagnose_slices(
    harness: Harness, cases: Cases, finding: Finding
) -> tuple[Finding, list[Slice]]:
    """Find the slices, and return `finding` unless the first one explains the failures better.

    Args:
        harness: Its `input_log` holds a finished pass over the data.
        cases: The sample that `finding` came from.
        finding: The result of the other steps of the diagnosis.

    Returns:
        The finding, whose suspects are the first slice's if that wins, and the slices.
    """
    skips_trials = finding.verdict == "localized" and count_macs(harness.trace) > _MAX_CHEAP_MACS
    slices = find_slices(harness, math.inf if skips_trials else _get_min_share(finding))
    if not slices or slices[0].kind != "cluster":
        return finding, slices
    if skips_trials:
        harness.notes["slices"] = "no gates were tried; repair the confirmed fault and run again"
    if not slices[0].confirmed:
        if _may_hide_trigger(harness, finding, slices[0]):
            harness.notes["weaker explanation"] = finding.summary
            summary = "Other preprocessing helps, but no more than hiding a trigger would."
            finding = Finding("unlocalized", summary, [])
        # Under a relation, healthy models have clusters too.
        if finding.verdict == "unlocalized" and slices[0].oracle == "labels":
            finding = replace(finding, summary=f"{finding.summary} But {slices[0].summary}")
        return finding, slices
    if _is_rival_better(harness, cases, finding, slices[0]):
        return finding, slices
    if finding.verdict not in ("unlocalized", "no-failures"):
        harness.notes["weaker explanation"] = finding.summary
    suspects = list(slices[0].suspects)
    return Finding("localized", slices[0].summary, suspects, is_from_slice=True), slices


def _get_min_share(finding: Finding) -> float:
    """Return the share of the inputs that a slice needs to explain as much as `finding`."""
    if finding.verdict in _UNEXPLAINED_VERDICTS:
        return 0.0
    if finding.winner is None or (trial := finding.winner.trial) is None:
        # NaN in a layer, or a difference from the reference, needs no trial to be certain.
        return 0.0 if finding.verdict == "inputs" else math.inf
    standard_error = math.sqrt(trial.fixed + trial.broken)
    return (trial.fixed - trial.broken - 3 * standard_error) / trial.inputs


def _may_hide_trigger(harness: Harness, finding: Finding, cluster: Slice) -> bool:
    """Whether the preprocessing of `finding` fixes no more inputs than `cluster` has."""
    trial = finding.winner.trial if finding.winner else None
    if finding.verdict != "inputs" or trial is None or cluster.oracle != "labels":
        return False
    assert harness.input_log
    share = len(cluster.indices) / len(harness.input_log.get_records()[cluster.oracle].indices)
    return share >= max(_get_min_share(finding), (trial.fixed - trial.broken) / trial.inputs / 2)


def _is_rival_better(harness: Harness, cases: Cases, finding: Finding, rival: Slice) -> bool:
    """Whether `finding` wins against the gates of `rival` on the same inputs.

    Other preprocessing hides a trigger as well as any gates, such as a red corner read as BGR. It
    is the cause only if it fixes more inputs than the slice has, and then no gates were tried.
    """
    if finding.winner is None or finding.verdict != "localized":
        return False
    locations = tuple((suspect.layer, suspect.index) for suspect in rival.suspects)
    gates = Candidate(
        "slice", "gating them", locations, rival.edit, has_evidence=True, needs_general_gain=False
    )
    harness = retrace_for_cases(harness, cases)
    competition = Competition(
        harness, drop_nonfinite_inputs(convert_to_class_tests(harness, cases))
    )
    winner = select_winner(competition.run([finding.winner.candidate, gates]))
    return winner is None or winner.candidate is not gates

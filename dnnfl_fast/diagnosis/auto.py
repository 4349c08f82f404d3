"""The default method: screen, compare with a reference, nominate, and confirm."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, replace

from torch import nn

from dnnfl_fast.diagnosis.candidates import CandidateFactory
from dnnfl_fast.diagnosis.cases import (
    Cases,
    convert_to_class_tests,
    count_macs,
    drop_nonfinite_inputs,
)
from dnnfl_fast.diagnosis.competition import Candidate, Competition, TrialResult, select_winner
from dnnfl_fast.diagnosis.evidence import collect_evidence
from dnnfl_fast.diagnosis.findings import DiagnosedSuspect, Finding, rank_suspects
from dnnfl_fast.diagnosis.formulas import format_exclusions
from dnnfl_fast.diagnosis.label_order import list_order_candidates
from dnnfl_fast.diagnosis.localization import Localization
from dnnfl_fast.diagnosis.nomination import MIN_INPUT_COUNT, is_pruned, nominate_components
from dnnfl_fast.diagnosis.quantizers import diagnose_quantizers
from dnnfl_fast.diagnosis.ranking import Ranker, create_data_finding
from dnnfl_fast.diagnosis.recipes import list_recipe_candidates
from dnnfl_fast.diagnosis.reference import compare_with_reference
from dnnfl_fast.diagnosis.sampling import retrace_for_cases, sample_while_testing
from dnnfl_fast.diagnosis.screen import run_screen
from dnnfl_fast.diagnosis.slices.search import start_input_log
from dnnfl_fast.diagnosis.slices.verdict import diagnose_slices
from dnnfl_fast.diagnosis.strict_tests import STRICT_TEST_NOTE, apply_strict_tests
from dnnfl_fast.diagnosis.symptoms import CHANCE_LEVEL, find_symptom, is_at_chance_level
from dnnfl_fast.diagnosis.units import get_requested_layers, is_weighted_layer, list_examined_groups
from dnnfl_fast.graph import select_sites
from dnnfl_fast.graph.units import UnitGroup
from dnnfl_fast.harness import Harness, accumulate
from dnnfl_fast.harness.harness import TRAINING_MODE_NOTE
from dnnfl_fast.oracles import Reference
from dnnfl_fast.spectra import Spectrum

_MAX_LISTED_NAMES = 5
# The number of units, and of layers, that get trials. It is wide below these MACs per input.
_NARROW_BREADTH, _WIDE_BREADTH, _CHEAP_MACS = 1, 6, 1e7


def diagnose(harness: Harness, cases: Cases, top: int | None = 100) -> Finding:
    """Run the steps of a diagnosis until one explains the failures.

    Args:
        harness: The open harness. Its notes receive what was not examined.
        cases: The sample of its data.
        top: The most suspects to rank by their evidence; None for the first of each layer.

    Returns:
        The verdict, its summary and the suspects.
    """
    harness = retrace_for_cases(harness, cases)
    cases = apply_strict_tests(harness, cases)
    class_cases = convert_to_class_tests(harness, cases)
    finding = None
    if harness.reference:
        reference = cases.oracle if isinstance(cases.oracle, Reference) else harness.reference
        finding = diagnose_quantizers(harness, cases, top)
        finding = finding or compare_with_reference(harness, cases, reference)
    if finding and finding.verdict == "localized":
        return finding
    if screened := run_screen(harness, class_cases):
        return screened
    cases = drop_nonfinite_inputs(class_cases)
    groups = list_examined_groups(harness)
    requested = get_requested_layers(harness, groups)
    if finding or not requested:
        results = _run_trials(harness, cases, list)
        if winner := select_winner(results):
            return create_data_finding(winner, results)
    if finding:
        return finding
    _note_limits(harness, groups, cases)
    if not requested:
        summary = "No layer has plain weights to examine; a reference would show more."
        if groups:
            summary = "None of the requested layers has plain weights to examine."
        return Finding("unlocalized", summary, [])
    finding = _diagnose_components(harness, cases, groups, requested, top)
    # Unconfirmed outliers among weights say less about the failures than the spectrum does.
    has_layers = any(is_weighted_layer(groups[name]) for name in requested)
    is_informative = has_layers or finding.verdict != "unlocalized"
    return finding if is_informative else replace(finding, suspects=[])


def _diagnose_components(
    harness: Harness,
    cases: Cases,
    groups: Mapping[str, UnitGroup],
    requested: Collection[str],
    top: int | None,
) -> Finding:
    """Let the detectors nominate components, and their edits compete with the data's candidates."""
    nomination = nominate_components(collect_evidence(harness, groups, cases), len(cases))
    is_cheap = count_macs(harness.trace) < _CHEAP_MACS
    breadth = _WIDE_BREADTH if is_cheap else _NARROW_BREADTH * (1 + (nomination.excess_odds > 1))
    factory = CandidateFactory(harness.trace.graph, groups, requested, nomination, breadth)
    results = _run_trials(harness, cases, factory.list_candidates)
    symptom = find_symptom(cases, groups, nomination.evidence)
    finding = Ranker(nomination, results, symptom, requested, top).create_finding()
    summary = finding.summary
    if (
        finding.verdict in ("anomalous", "unlocalized")
        and not symptom
        and is_at_chance_level(cases)
    ):
        summary = f"{CHANCE_LEVEL} {summary}"
    if finding.verdict == "unlocalized" and len(cases) < MIN_INPUT_COUNT:
        summary += f" The detectors need {MIN_INPUT_COUNT} inputs; the sample has {len(cases)}."
    if is_pruned(nomination.evidence):
        harness.notes["pruned"] = "most layers are sparse, so no evidence counts as anomalous"
    return replace(finding, summary=summary)


def _run_trials(
    harness: Harness, cases: Cases, list_candidates: Callable[[], list[Candidate]]
) -> list[TrialResult]:
    """Let other recipes, another class order and `list_candidates()` compete, if any test fails."""
    if not (cases.oracle and len(cases) > 1 and cases.find_failures().any()):
        return []
    selection = cases.split_halves()[0]
    candidates = [
        *list_recipe_candidates(harness, selection),
        *list_order_candidates(harness, selection),
        *list_candidates(),
    ]
    return Competition(harness, cases).run(candidates)


def localize_automatically(harness: Harness, spectrum: Spectrum, top: int) -> Localization:
    """Test every input, and diagnose a bounded sample of them.

    Args:
        harness: The open harness.
        spectrum: An empty spectrum, which receives every test. Its unit is that of the suspects.
        top: The most suspects to return.

    Returns:
        The result, without examples of failures.
    """
    sites = select_sites(harness.model, harness.trace, harness.options.get("layers"))
    start_input_log(harness, sites)
    cases = sample_while_testing(harness, lambda: accumulate(harness, sites, spectrum))
    groups = list_examined_groups(harness)
    requested = get_requested_layers(harness, groups)
    unit_count, is_by_layer = sum(groups[n].channels for n in requested), spectrum.unit == "layer"
    finding = diagnose(harness, cases, None if is_by_layer else top)
    finding, slices = diagnose_slices(harness, cases, finding)
    verdict, summary, suspects = finding.verdict, finding.summary, finding.suspects
    has_failures = bool(spectrum.failed or spectrum.excluded)
    if not has_failures and (criterion := harness.notes.get(STRICT_TEST_NOTE)):
        summary = (
            f"All {spectrum.passed:,} runs pass the default threshold, but {criterion}. {summary}"
        )
    elif verdict in ("unlocalized", "no-failures") and not has_failures:
        verdict, suspects = "no-failures", []
        summary = f"None of {spectrum.passed:,} runs failed, and nothing stands out."
        summary += _format_max_distance(harness, cases)
    elif verdict == "no-failures":
        verdict = "unlocalized"
        if spectrum.failed and harness.reference in harness.oracles:
            summary += " The sample missed the failures, which are rare."
    if verdict == "unlocalized" and not suspects and spectrum.passed and has_failures:
        suspects, unit_count = _rank_by_activity(spectrum, top), spectrum.neurons
    elif is_by_layer:
        suspects, unit_count = _select_top_per_layer(suspects), len(requested)
    if verdict in ("unlocalized", "no-failures") and TRAINING_MODE_NOTE in harness.notes:
        summary += " The model is in training mode: call eval() before your own inference."
    harness.notes["diagnosed on"] = f"{len(cases):,} inputs"
    return Localization(
        verdict,
        summary + format_exclusions(spectrum),
        suspects[:top],
        "auto",
        spectrum.unit,
        unit_count,
        spectrum,
        harness.notes,
        comparison=finding.comparison,
        slices=slices,
        is_from_slice=finding.is_from_slice,
    )


def _format_max_distance(harness: Harness, cases: Cases) -> str:
    """Return a sentence with the largest distance from the reference, if there is a reference."""
    if not (reference := harness.reference) or not len(cases):
        return ""
    if (distance := harness.get_max_distance()) is not None:
        return f" The largest distance from the reference's outputs is {distance:.3g}."

    def compute_max_distance(start: int, stop: int) -> float:
        part = cases[start:stop]
        targets = part.targets if part.oracle is reference else None
        targets = reference.run(part.inputs) if targets is None else targets
        return float(reference.compute_distance(part.inputs, part.outputs, targets).max())

    distance = max(harness.run_with_oom_retry(len(cases), compute_max_distance))
    return f" The largest distance from the reference's outputs in the sample is {distance:.3g}."


def _rank_by_activity(spectrum: Spectrum, top: int) -> list[DiagnosedSuspect]:
    """Rank the observed units by Ochiai, for a model whose layers have no other evidence."""
    evidence = "Its activity correlates with the failures (Ochiai), but may not cause them."
    return [
        DiagnosedSuspect(**asdict(suspect), evidence=evidence, confirmed=False)
        for suspect in spectrum.top(top)
    ]


def _note_limits(harness: Harness, groups: Mapping[str, UnitGroup], cases: Cases) -> None:
    """Note the modules that the detectors do not cover, and the steps that do not apply."""
    if names := _list_ungrouped_modules(harness.model, groups):
        harness.notes["not examined"] = _format_names(names)
    if names := [name for name, group in groups.items() if not is_weighted_layer(group)]:
        harness.notes["only weights examined"] = _format_names(names)
    if cases.classes is None:
        harness.notes["skipped steps"] = (
            "label order (it needs each input's class)"
            if cases.oracle
            else "input recipe, label order, trials (they need labels or a reference)"
        )


def _list_ungrouped_modules(model: nn.Module, groups: Mapping[str, UnitGroup]) -> list[str]:
    """List the modules with a weight matrix that is in no group, such as quantized layers."""
    grouped = {tensor for group in groups.values() for tensor in group.tensors.values()}
    return [
        name or type(model).__name__
        for name, module in model.named_modules()
        if any(p.ndim > 1 and p not in grouped for p in module.parameters(recurse=False))
        or callable(getattr(module, "weight", None))  # A quantized layer unpacks its weight.
    ]


def _format_names(names: Sequence[str]) -> str:
    omitted = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (f" and {omitted} more" if omitted > 0 else "")


def _select_top_per_layer(suspects: list[DiagnosedSuspect]) -> list[DiagnosedSuspect]:
    best: dict[str, DiagnosedSuspect] = {}
    for suspect in suspects:
        if suspect.layer not in best:
            channel = f"Channel {suspect.index[0]}: " if suspect.index else ""
            best[suspect.layer] = replace(suspect, index=(), evidence=channel + suspect.evidence)
    return rank_suspects(best.values())

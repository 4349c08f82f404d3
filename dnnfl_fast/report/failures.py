"""A localization's failures: grouped by class, and with its top suspects' activations."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dnnfl_fast.diagnosis import Localization
from dnnfl_fast.diagnosis.findings import DiagnosedSuspect, format_location
from dnnfl_fast.diagnosis.localization import FailureExample
from dnnfl_fast.report.page import Bars, Block, Gallery, Picture, Section, Table
from dnnfl_fast.spectra.confusions import UNKNOWN, Confusion

_MAX_GROUPS = 100


def list_failure_groups(result: Localization) -> list[dict[str, Any]]:
    """List the largest groups of failing tests, with their classes' names."""
    confusions = result.spectrum.confusions
    return [
        {
            "oracle": oracle,
            "expected": confusions.get_class_name(expected),
            "predicted": confusions.get_class_name(predicted),
            "failures": count,
        }
        for (oracle, expected, predicted), count in confusions.most_common(_MAX_GROUPS)
    ]


def create_suspect_sections(result: Localization) -> list[Section]:
    """Create a section of failing inputs for each top suspect."""
    sections = []
    for suspect, examples in result.details.suspect_examples:
        if not examples:
            continue
        lead = (
            f"Of {result.details.examined_count:,} sampled failures, those where it is most active"
        )
        if any(example.is_fixed for example in examples):
            lead += ", first those that the trial fixed"
        if any(example.heatmaps and example.images for example in examples):
            subject = "its channel" if examples[0].point else "it"
            lead += ". The ring marks it" if examples[0].point else ""
            lead += f". Red to yellow shows where {subject} is most active"
        qualifier = (
            " (unconfirmed)"
            if isinstance(suspect, DiagnosedSuspect) and not suspect.confirmed
            else ""
        )
        title = f"Failing inputs for {format_location(suspect.layer, suspect.index)}{qualifier}"
        sections.append(Section(title, f"{lead}.", [_create_example_block(result, examples)]))
    return sections


def create_failure_section(result: Localization) -> list[Section]:
    """Create the section with the failure rates, example pictures and confusion table."""
    tests, counts = result.tests, result.spectrum.confusions.counts
    if not (failed := sum(tally.failed for tally in tests.values())):
        return []
    blocks: list[Block] = []
    if len(tests) > 1:
        runs = {name: max(1, tally.passed + tally.failed) for name, tally in tests.items()}
        rates = [100 * tally.failed / runs[name] for name, tally in tests.items()]
        blocks.append(Bars(list(tests), rates, "failing tests under each oracle, %"))
    groups: dict[Confusion, list[Picture]] = {}
    for example in result.details.examples:
        if example.images:
            groups.setdefault(example.confusion, []).extend(_create_pictures(example))
    if groups:
        captions = (
            _format_confusion(result, each)
            + (f", {counts[each]:,} times" if counts[each] > 1 else "")
            for each in groups
        )
        blocks.append(Gallery(list(zip(captions, groups.values(), strict=True))))
    rows = [[*g.values(), f"{g['failures'] / failed:.1%}"] for g in list_failure_groups(result)]
    lead = f"{failed:,} failing tests"
    if any(confusion[1:] != (UNKNOWN, UNKNOWN) for confusion in counts):
        blocks.append(Table(["oracle", "expected", "predicted", "failures", "share"], rows))
        lead += f", in {len(counts):,} group{'s' * (len(counts) > 1)} by oracle and classes"
        lead += f"; the largest {len(rows)} are listed" if len(rows) < len(counts) else ""
        lead += f". The groups cover {counts.total():,} of them" if counts.total() < failed else ""
    elif not groups and result.details.examples:
        names = [[_format_name(each), each.confusion.oracle] for each in result.details.examples]
        blocks.append(Table(["example", "oracle"], names))
    return [Section("Failures", f"{lead}.", blocks)] if blocks else []


def _create_example_block(result: Localization, examples: Sequence[FailureExample]) -> Block:
    captions = [_format_confusion(result, e.confusion) for e in examples]
    pairs = list(zip(captions, examples, strict=True))
    if all(example.images for example in examples):
        return Gallery([(caption, _create_pictures(example)) for caption, example in pairs])
    rows = [[_format_name(example), caption, example.mean_output] for caption, example in pairs]
    return Table(["input", "failure", "mean output"], rows)


def _format_name(example: FailureExample) -> str:
    name = f"input {example.name}" if example.name.isdecimal() else example.name
    return f"{name}, fixed" if example.is_fixed else name


def _create_pictures(example: FailureExample) -> list[Picture]:
    captions = _format_name(example), f"after {example.confusion.oracle}"
    pictures = list(map(Picture, example.images, captions))
    if len(example.heatmaps) != len(pictures):
        return pictures
    return [
        replace(p, overlay=heat, point=example.point)
        for p, heat in zip(pictures, example.heatmaps, strict=True)
    ]


def _format_confusion(result: Localization, confusion: Confusion) -> str:
    expected, predicted = map(result.spectrum.confusions.get_class_name, confusion[1:])
    if predicted is None:
        return f"fails {confusion.oracle}"
    if expected is None:
        return f"predicted as {predicted}"
    expected = f"class {expected}" if expected.isdecimal() else expected
    return (
        f"{expected} both times"
        if expected == predicted
        else f"{expected} predicted as {predicted}"
    )

"""A localization's slices, recall by class, groups and likely wrong labels."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from dnnfl_fast.diagnosis import Localization
from dnnfl_fast.diagnosis.slices import InputResults, Slice
from dnnfl_fast.diagnosis.slices.inputs import COLUMNS, GroupResult
from dnnfl_fast.diagnosis.slices.result import SlicePictures
from dnnfl_fast.report import records
from dnnfl_fast.report.page import Block, Gallery, Picture, Section, Table
from dnnfl_fast.report.text import format_index

INPUTS_FILE = "inputs.csv"
_MAX_LISTED_ROWS, _MAX_LISTED_CLASSES, _MAX_LISTED_INPUTS, _MAX_LISTED_SUSPECTS = 100, 1000, 10, 10


def create_slice_record(result: Localization) -> dict[str, Any]:
    """Return the keys that result.json has for the slices and the inputs."""
    record: dict[str, Any] = {"slices": [*map(_serialize_slice, result.slices)]}
    if not (inputs := result.inputs):
        return record | {"classes": [], "groups": [], "label_issues": []}
    return record | {
        "classes": [
            {"class": each.value, "tests": each.tests, "recall": 1 - each.failed / each.tests}
            for each in inputs.list_class_results()[:_MAX_LISTED_CLASSES]
        ],
        "groups": [each._asdict() for each in inputs.list_group_results()],
        "label_issues": [
            {"index": index, "path": inputs.get_path(index), "label": label}
            | {"predicted": predicted, "label_probability": probability}
            for index, label, predicted, probability in inputs.list_label_issues()[
                :_MAX_LISTED_ROWS
            ]
        ],
    }


def create_input_files(result: Localization) -> dict[str, str]:
    """Return inputs.csv by its name, unless the result was merged from saved spectra."""
    if result.inputs is None:
        return {}
    return {INPUTS_FILE: records.to_csv(COLUMNS, result.inputs.iterate_rows())}


def list_slice_facts(result: Localization) -> dict[str, str]:
    """Return a line for the terminal for each slice, except confusions and the verdict's."""
    return {
        f"slice {number}": each.summary
        for number, each in enumerate(result.slices, 1)
        if each.kind != "confusion" and each.summary not in result.summary
    }


def is_slice_in_summary(result: Localization) -> bool:
    """Whether the verdict blames the first slice, or points to it for lack of another cause."""
    return bool(result.slices) and result.slices[0].summary in result.summary


def format_slice_advice(result: Localization) -> str:
    """Return the next step if `is_slice_in_summary`."""
    oracle = result.slices[0].oracle
    option = "" if oracle == "labels" else f" --oracle {oracle}"
    advice = (
        "Look at what the slice's inputs share: the training data ties it to one class, or lacks "
        "such inputs."
    )
    if not result.is_from_slice:
        if (response := result.slices[0].response) and not response.is_trigger:
            return (
                "Look at what the slice's inputs share. If you expect such inputs, train on them."
            )
        return f"{advice} More inputs of this kind may let a trial confirm its channels."
    if "reference" in result.tests:
        return advice
    return (
        f"{advice} `dnnfl repair{option}` on the same model and data retrains the slice's "
        "channels, and reports its error and the accuracy on the other inputs."
    )


def create_slice_sections(result: Localization) -> list[Section]:
    """Create a table of the slices, and a section for each that has suspects."""
    if not result.slices or not (inputs := result.inputs):
        return []
    numbered = list(enumerate(result.slices, 1))
    table = Table(
        ["slice", "kind", "inputs", "confirmed", "description"],
        [[number, s.kind, len(s.indices), s.confirmed, s.summary] for number, s in numbered],
        [number - 1 for number, each in numbered if each.confirmed],
    )
    lead = (
        "Failures that belong together. A slice is confirmed if its scores show a learned trigger, "
        "and gating its channels fixes held-out members while most other inputs still pass. "
        f"{INPUTS_FILE} gives each input's slice."
    )
    return [
        Section("Slices", lead, [table]),
        *(
            _create_slice_section(inputs, number, each)
            for number, each in numbered
            if each.suspects
        ),
    ]


def create_input_sections(result: Localization) -> list[Section]:
    """Create the sections on groups, on recall by class and on likely wrong labels."""
    if not (inputs := result.inputs) or not result.failed:
        return []
    sections = []
    if groups := inputs.list_group_results():
        lead = "By the other columns of the label table, the highest failure rate first."
        rows = [[each.column, *_format_counts(each, each.failed)] for each in groups]
        columns = ["column", "value", "tests", "failed", "failure rate"]
        sections.append(Section("Groups", lead, [Table(columns, rows)]))
    if classes := inputs.list_class_results():
        rows = [_format_counts(each, each.tests - each.failed) for each in classes]
        table = Table(["class", "tests", "failed", "recall"], rows)
        sections.append(Section("Recall by class", "The lowest first.", [table]))
    return sections + _create_label_section(inputs)


def _serialize_slice(failure_slice: Slice) -> dict[str, Any]:
    names = "kind", "oracle", "summary", "confirmed", "separation"
    return {name: getattr(failure_slice, name) for name in names} | {
        "inputs": len(failure_slice.indices),
        "indices": list(failure_slice.indices),
        "confusions": [each._asdict() for each in failure_slice.confusions[:_MAX_LISTED_ROWS]],
        "suspects": [
            {"layer": each.layer, "index": list(each.index), "evidence": each.evidence}
            for each in failure_slice.suspects
        ],
        "response": failure_slice.response and asdict(failure_slice.response),
        "trial": failure_slice.trial and asdict(failure_slice.trial),
    }


def _create_slice_section(inputs: InputResults, number: int, failure_slice: Slice) -> Section:
    blocks: list[Block] = []
    lead = failure_slice.summary
    if pictures := failure_slice.pictures:
        blocks.append(_create_gallery(inputs, pictures))
    else:
        names = (_format_path(inputs, i) for i in failure_slice.indices[:_MAX_LISTED_INPUTS])
        lead += f" The first are {', '.join(names)}."
    suspects = failure_slice.suspects[:_MAX_LISTED_SUSPECTS]
    rows = [[each.layer, format_index(each.index), each.evidence] for each in suspects]
    blocks.append(Table(["layer", "channel", "evidence"], rows))
    blocks.append(
        Table(["expected", "predicted", "failures"], failure_slice.confusions[:_MAX_LISTED_INPUTS])
    )
    return Section(f"Slice {number}", lead, blocks)


def _create_gallery(inputs: InputResults, pictures: SlicePictures) -> Gallery:
    shared = [
        Picture(pictures.mean, "their mean"),
        Picture(pictures.difference, "less the others' mean"),
    ]
    if pictures.region.any():
        shared.append(Picture(pictures.mean, "where that is significant", pictures.region))
    names = [_format_path(inputs, position) for position in pictures.positions]
    groups: list[tuple[str, Sequence[Picture]]] = [
        ("What the inputs share", shared),
        ("Some of the inputs", [*map(Picture, pictures.examples, names)]),
    ]
    if pictures.heatmaps:
        caption = "Red to yellow shows the pixels that their wrong class depends on most"
        groups.append((caption, [*map(Picture, pictures.examples, names, pictures.heatmaps)]))
    return Gallery(groups)


def _create_label_section(inputs: InputResults) -> list[Section]:
    if not (issues := inputs.list_label_issues()):
        return []
    lead = (
        f"{len(issues):,} failures outside the clusters where the model is as confident as it is "
        "on average for that class. Check them from the top: a model's own confident errors are "
        "among them."
    )
    groups = [
        (f"labeled {label}, predicted {predicted}", [Picture(image, _format_path(inputs, index))])
        for index, label, predicted, _ in issues
        if (image := inputs.images.get(index)) is not None
    ]
    rows = [(_format_path(inputs, each.position), *each[1:]) for each in issues[:_MAX_LISTED_ROWS]]
    blocks: list[Block] = [Gallery(groups)] if groups else []
    blocks.append(Table(["input", "label", "predicted", "probability of the label"], rows))
    return [Section("Likely wrong labels", lead, blocks)]


def _format_counts(group: GroupResult, count: int) -> list[str | int]:
    return [group.value, group.tests, group.failed, f"{count / group.tests:.1%}"]


def _format_path(inputs: InputResults, position: int) -> str:
    path = inputs.get_path(position)
    return f"input {path}" if path.isdecimal() else path

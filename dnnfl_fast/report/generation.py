"""Generated failing inputs, for the terminal, JSON and a page."""

from typing import Any

import numpy as np

from dnnfl_fast.generate import Findings
from dnnfl_fast.generate.pixels import is_image
from dnnfl_fast.report import generation_files as files
from dnnfl_fast.report.frame import Contents
from dnnfl_fast.report.page import Gallery, Page, Picture, Screen, Section, Table

_GALLERY_SIZE = 12
_METHOD_NAMES = {"bet": "BET", "deepxplore": "DeepXplore"}


def contents(result: Findings) -> Contents:
    return Contents(
        _build_record(result),
        lambda: _build_screen(result),
        lambda: _build_page(result),
        lambda: {files.IMAGES: lambda path: files.write_data(result, path.parent)},
        files.require_no_findings,
    )


def _build_record(result: Findings) -> dict[str, Any]:
    return {
        "verdict": _get_verdict(result),
        "summary": _format_summary(result),
        "method": result.method,
        "settings": {name: np.asarray(value).item() for name, value in result.settings.items()},
        "models": result.models,
        "err_num": result.err_num,
        "label_num": result.label_num,
        "success_rate": result.success_rate,
        "inactive_rate": result.inactive_rate,
        "queries": result.queries,
        "nonfinite": result.nonfinite,
        "left_out": result.left_out,
        "searched": [item._asdict() for item in result.searched],
        "findings": files.build_rows(result),
    }


def _get_verdict(result: Findings) -> str:
    return "errors found" if len(result) else "no errors" if result.searched else "not searched"


def _format_summary(result: Findings) -> str:
    if not result.searched:
        return f"No input could be searched: {_format_exclusions(result) or 'none was readable'}."
    others = ", ".join(result.models[1:])
    error_kind = f"a disagreement with {others}" if others else "an error"
    success_count = sum(item.errors > 0 for item in result.searched)
    is_mostly_excluded = sum(result.left_out.values()) > len(result.searched)
    return (
        f"{_METHOD_NAMES[result.method]} found {error_kind} for {success_count:,} of "
        f"{len(result.searched):,} originals, moving no pixel by more than "
        f"{255 * result.settings['epsilon']:.3g}/255."
    ) + (
        f" Most were left out ({_format_exclusions(result)}): check the weights."
        if is_mostly_excluded
        else ""
    )


def _format_advice(result: Findings) -> str:
    if not result.searched:
        return "Check the labels and the preprocessing with `dnnfl localize`."
    if not len(result):
        return "That does not prove robustness. Try more `--queries`, or a larger `--epsilon`."
    data = f"DIR/{files.ARRAYS}" if files.has_arrays(result) else f"DIR --labels DIR/{files.LABELS}"
    advice = f"With `--out DIR`, `dnnfl localize MODEL {data}` reads the findings."
    if len(result.models) > 1:
        advice += " Those on which only another model is wrong will pass there."
    elif not result.with_originals:
        advice += " A ranking needs passing tests too, which `--with-originals` adds."
    return advice


def _format_exclusions(result: Findings) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in result.left_out.items())


def _format_metrics(result: Findings) -> dict[str, str]:
    figures = {
        "success rate": (result.success_rate, ".1%"),
        "errors per original": (result.err_num, ",.1f"),
        "wrong labels per original": (result.label_num, ".2f"),
        "inactive rate": (result.inactive_rate, ".1%"),
    }
    return {
        name: "undefined" if value is None else format(value, form)
        for name, (value, form) in figures.items()
    }


def _format_facts(result: Findings) -> dict[str, str]:
    finding_count = sum(item.wrong_labels for item in result.searched)
    facts = {
        "findings": f"{len(result):,} of {finding_count:,} kept",
        "failing as 8-bit images": f"{result.lossless.sum():,}" if files.has_images(result) else "",
        "queries": f"{result.queries:,}, at most {result.settings['queries']:,} for each original",
        "left out": _format_exclusions(result),
        "queries that gave NaN": f"{result.nonfinite:,}" if result.nonfinite else "",
    }
    return {name: fact for name, fact in facts.items() if fact}


def _build_screen(result: Findings) -> Screen:
    facts = _format_metrics(result) | _format_facts(result) | {"next": _format_advice(result)}
    return Screen(f"{_get_verdict(result)}: {_format_summary(result)}", facts=facts)


def _build_page(result: Findings) -> Page:
    sections = []
    if len(result) and is_image(result.inputs.shape[1:]):
        lead = (
            "An original, its error with the largest margin, and their difference at full contrast."
        )
        sections.append(Section("Findings", lead, [_build_gallery(result)]))
    if result.searched:
        worst = sorted(result.searched, key=lambda item: (-item.wrong_labels, -item.errors))
        rows = [(item.name, item.wrong_labels, item.errors, item.queries) for item in worst]
        table = Table(["original", "wrong labels", "errors", "queries"], rows)
        sections.append(
            Section("Originals", "Sorted by the number of wrong labels, then of errors.", [table])
        )
    settings = {k: str(v) for k, v in result.settings.items() if v is not None}
    return Page(
        "fuzz",
        _get_verdict(result),
        "bad" if len(result) else "neutral" if result.searched else "unsure",
        _format_summary(result),
        _format_advice(result),
        sections,
        settings | _format_facts(result),
        _format_metrics(result),
    )


def _build_gallery(result: Findings) -> Gallery:
    first: dict[int, tuple[int, dict[str, Any]]] = {}
    for index, row in enumerate(files.build_rows(result)):
        first.setdefault(row["source"], (index, row))
    groups, names, pixels = [], result.class_names, result.pixels
    for index, row in list(first.values())[:: -(-len(first) // _GALLERY_SIZE)]:
        original, finding = map(
            files.reshape_to_image, (result.originals[row["source"]], pixels[index])
        )
        change = (0.5 + (finding - original) / (2 * result.settings["epsilon"])).clamp(0, 1)
        predictions = " against ".join(names[item] for item in row["predictions"])
        pictures = (
            Picture(original, names[row["label"]]),
            Picture(finding, predictions),
            Picture(change, "change"),
        )
        groups.append((row["original"], pictures))
    return Gallery(groups)

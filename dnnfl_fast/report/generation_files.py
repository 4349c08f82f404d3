"""Writing findings as data that the other commands can read."""

import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from dnnfl_fast.data.recipe import encode_prepared_png
from dnnfl_fast.errors import InputError
from dnnfl_fast.files import write_atomically
from dnnfl_fast.generate import Findings
from dnnfl_fast.generate.pixels import convert_to_bytes, convert_to_inputs, is_image
from dnnfl_fast.report import records

IMAGES, LABELS, ARRAYS = "images", "labels.csv", "findings.npz"
_COLUMNS = ["file", "label", "expected", "predicted", "others", "original"]


def require_no_findings(output_directory: Path) -> None:
    """Refuse to overwrite earlier findings, or a label table that may be the user's own."""
    for name in (IMAGES, LABELS, ARRAYS):
        if os.path.lexists(path := output_directory / name):
            raise InputError(f"{path} exists, and is never replaced: choose another directory")


def reshape_to_image(pixels: Tensor) -> Tensor:
    """Reshape one image to (1 or 3, height, width)."""
    return pixels.view(-1, *pixels.shape[-2:])


def has_images(result: Findings) -> bool:
    return bool(result.lossless.any()) and is_image(result.inputs.shape[1:])


def has_arrays(result: Findings) -> bool:
    """Whether findings.npz is needed: there is no recipe, or a finding passes once rounded."""
    return bool(len(result)) and (result.recipe is None or not result.lossless.all())


def build_rows(result: Findings) -> list[dict[str, Any]]:
    """Return one JSON record per finding."""
    names, writes_images = (
        {item.position: item.name for item in result.searched},
        has_images(result),
    )
    columns = result.source, result.labels, result.predictions, result.lossless
    return [
        {
            "file": f"{IMAGES}/{index:05}-{label}-as-{predictions[0]}.png"
            if writes_images and lossless
            else None,
            "source": position,
            "original": names[position],
            "label": label,
            "predictions": predictions,
        }
        for index, (position, label, predictions, lossless) in enumerate(
            zip(*(column.tolist() for column in columns), strict=True)
        )
    ]


def write_data(result: Findings, staging_directory: Path) -> None:
    if has_arrays(result):
        write_atomically(staging_directory / ARRAYS, _serialize_arrays(result))
    if not has_images(result):
        return
    table = []
    (staging_directory / IMAGES).mkdir()
    for row, pixels in _iterate_tests(result):
        content = encode_prepared_png(convert_to_bytes(reshape_to_image(pixels)).permute(1, 2, 0))
        (staging_directory / row["file"]).write_bytes(content)
        table.append(_build_table_row(result, row))
    write_atomically(staging_directory / LABELS, records.to_csv(_COLUMNS, table).encode())


def _iterate_tests(result: Findings) -> Iterator[tuple[dict[str, Any], Tensor]]:
    written = [
        pair for pair in zip(build_rows(result), result.pixels, strict=True) if pair[0]["file"]
    ]
    yield from written
    if result.with_originals:
        for position, row in {row["source"]: row for row, _ in written}.items():
            predictions = [row["label"]] * len(result.models)
            passing = {"file": f"{IMAGES}/original-{position:05}.png", "predictions": predictions}
            yield row | passing, result.originals[position]


def _build_table_row(result: Findings, row: dict[str, Any]) -> dict[str, Any]:
    expected = result.class_names[row["label"]]
    predicted, *others = (result.class_names[item] for item in row["predictions"])
    # An index is readable without a class list, unless the class names are numbers themselves.
    label = expected if expected.isdecimal() else row["label"]
    cells = row["file"], label, expected, predicted, "; ".join(others), row["original"]
    return dict(zip(_COLUMNS, cells, strict=True))


def _serialize_arrays(result: Findings) -> bytes:
    inputs, labels = [result.inputs], result.labels.tolist()
    if result.with_originals:
        for position, label in dict(zip(result.source.tolist(), labels, strict=True)).items():
            inputs.append(convert_to_inputs(result.originals[position][None], result.normalization))
            labels.append(label)
    file = io.BytesIO()
    np.savez(
        file, inputs=np.concatenate(inputs), labels=labels, format_version=records.FORMAT_VERSION
    )
    return file.getvalue()

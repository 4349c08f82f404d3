"""The interface of a directory's labels, and its implementations for subdirectories and tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch

from dnnfl_fast.data.classes import ClassMap, list_candidate_class_lists
from dnnfl_fast.data.labels import LabelTable, reject_devkit_ids
from dnnfl_fast.data.recipe import Recipe
from dnnfl_fast.data.targets import (
    LabelSpace,
    convert_cells,
    create_example_labels,
    reject_encoding_dependent_order,
)
from dnnfl_fast.errors import InputError
from dnnfl_fast.trees import Tensors

_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


@dataclass(frozen=True)
class FileLabels:
    values: Mapping[str, Any]
    """For each labeled file, the argument of `Annotations.load_label`. Its repr is digested."""
    class_map: ClassMap
    notes: Mapping[str, str] = field(default_factory=dict)


class Annotations(Protocol):
    """The labels of a directory's images. Immutable, since copies of a source share them."""

    is_spatial: bool = False
    """Whether the labels have image coordinates."""

    def get_example_labels(self, space: LabelSpace) -> Tensors:
        """Return labels of the right kind. Only the class names of `space` are known."""

    def map_labels(self, space: LabelSpace) -> FileLabels:
        """Convert the labels for the task and the classes of `space`."""

    def list_class_orders(self, space: LabelSpace) -> list[list[str]]:
        """See `Source.get_candidate_class_lists`."""
        return []

    def load_label(self, value: Any, path: Path, recipe: Recipe, size: tuple[int, int]) -> Any:
        """Return the label of the image at `path`, which `recipe` brings to (width, height).

        Raises:
            ValueError, OSError: If the image must be skipped.
        """
        return torch.tensor(value) if isinstance(value, list | float) else value

    def list_label_files(self, value: Any) -> list[Path]:
        """List the files that `load_label` reads for `value`, for digests."""
        return []


def describe_unpaired(
    files: Sequence[str], labeled_files: Mapping[str, Any], orphans: Sequence[str], noun: str
) -> dict[str, str]:
    """Return notes on the `files` that have no `noun`, and on the `orphans` that have no file."""
    notes = {}
    if unlabeled := [file for file in files if file not in labeled_files]:
        notes[f"files without {noun}"] = f"{summarize_names(unlabeled)}, left out"
    if orphans:
        notes[f"{noun} without files"] = summarize_names(orphans)
    return notes


def summarize_names(names: Sequence[str]) -> str:
    return f"{len(names):,} ({', '.join(names[:5])}{', ...' if len(names) > 5 else ''})"


@dataclass(frozen=True)
class ClassDirectories(Annotations):
    """The first level of subdirectories names the classes."""

    root: Path
    files: Sequence[str]

    def get_example_labels(self, space: LabelSpace) -> Tensors:
        return torch.arange(2)

    def map_labels(self, space: LabelSpace) -> FileLabels:
        if file := next((file for file in self.files if "/" not in file), None):
            raise InputError(f"{self.root / file} is in no class directory, so it has no label")
        names = [file.partition("/")[0] for file in self.files]
        if {name.lower() for name in set(names)} <= _SPLITS:
            raise InputError(
                f"{self.root} holds splits, not classes: give {self.root / min(names)}"
            )
        if space.task_name in ("regression", "multilabel"):
            labels, class_map = convert_cells(names, (), space)
            return FileLabels(dict(zip(self.files, labels.tolist(), strict=True)), class_map)
        class_map = space.map_names(sorted(set(names)))
        indices = map(class_map.indices.get, names)
        return FileLabels(dict(zip(self.files, indices, strict=True)), class_map)

    def list_class_orders(self, space: LabelSpace) -> list[list[str]]:
        names = {file.partition("/")[0] for file in self.files}
        return list_candidate_class_lists(
            names, space.class_count, space.model_class_names, are_strings=True
        )


@dataclass(frozen=True)
class TableAnnotations(Annotations):
    """A table with a row for each file."""

    table: LabelTable
    files: Sequence[str]
    is_metadata: bool = False
    """Whether the table was found in the directory, and not named by the user."""

    def get_example_labels(self, space: LabelSpace) -> Tensors:
        return create_example_labels([*self.table.cells.values()], space)

    def map_labels(self, space: LabelSpace) -> FileLabels:
        table, cells = self.table, self.table.cells
        if space.task_name == "multilabel" and not table.columns:
            cells = dict.fromkeys(table.blank_files, "") | cells
        elif space.classes is None:
            reject_devkit_ids(table.labels, table.path)
        labels, class_map = convert_cells([*cells.values()], table.columns, space)
        reject_encoding_dependent_order(class_map, table.path)
        notes = {"label table": table.path.name} if self.is_metadata else {}
        notes |= describe_unpaired(self.files, cells, table.orphans, "rows")
        return FileLabels(dict(zip(cells, labels.tolist(), strict=True)), class_map, notes)

    def list_class_orders(self, space: LabelSpace) -> list[list[str]]:
        names = set(self.table.labels.values())
        return list_candidate_class_lists(
            names, space.class_count, space.model_class_names, are_strings=False
        )

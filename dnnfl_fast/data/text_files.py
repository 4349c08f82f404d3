"""Text files and tables with a text column, tokenized into batches."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from dnnfl_fast.data import labels as label_tables
from dnnfl_fast.data.annotations import summarize_names
from dnnfl_fast.data.batches import Batch, Source
from dnnfl_fast.data.classes import Classes, get_display_names, normalize_name
from dnnfl_fast.data.tables import Row, read_tables
from dnnfl_fast.data.targets import (
    LabelSpace,
    convert_cells,
    create_example_labels,
    reject_encoding_dependent_order,
)
from dnnfl_fast.data.text import read_text
from dnnfl_fast.errors import InputError, require_count
from dnnfl_fast.files import PathLike
from dnnfl_fast.fingerprint import fingerprint
from dnnfl_fast.trees import IGNORE_INDEX, Tensors, TensorTree

SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".xlsx", ".ods")
_TEXT_HEADERS = ("text", "sentence", "content", "review", "document")
_MIN_PADDED_LENGTH = 32
_DEFAULT_MAX_LENGTH = 512
_MAX_DECLARED_LENGTH = 10**9
"""transformers stores a larger `model_max_length` for a tokenizer that declares none."""
_MASKED_FRACTION = 0.15


@dataclass(frozen=True)
class TextFile:
    """A .txt file with an input per line, or a table with a header and a text column."""

    path: PathLike
    text_column: str | Sequence[str] | None = None
    """The text's header, or two for sentence pairs. By default `text`, `sentence` or the like."""
    label_column: str | Sequence[str] | None = None
    """As for `ImageFolder`. Without a column such as `label`, the data has no labels."""
    classes: Classes | None = None
    tokenizer: Any = None
    """A transformers tokenizer; by default the model's."""
    max_length: int | None = None
    """Longer inputs are truncated. By default the model's limit, or 512 if it declares none."""
    mask_tokens: bool | None = None
    """Whether 15% of the tokens are masked, and become the labels. By default, for a masked LM."""


class TextSource(Source):
    """Inputs are padded on the right to a power of two, and ordered by that length, longest first.

    So an input's padding does not depend on its batch, and the batch size that suits the first
    inputs suits all.
    """

    def __init__(self, spec: TextFile) -> None:
        if (tokenizer := spec.tokenizer) is None:
            raise InputError(f"{spec.path} holds text: pass dnnfl.TextFile(path, tokenizer=...)")
        self._spec = spec
        lines, texts, cells, self._columns, self._groups = _read_records(spec)
        max_length = spec.max_length
        if max_length is None:
            is_declared = tokenizer.model_max_length < _MAX_DECLARED_LENGTH
            max_length = tokenizer.model_max_length if is_declared else _DEFAULT_MAX_LENGTH
        require_count("max_length", max_length)
        self._tokens = tokenizer(
            *texts, truncation=True, max_length=max_length, return_attention_mask=True
        ).data
        lengths = [len(ids) for ids in self._tokens["input_ids"]]
        self._padded_lengths = [
            min(max_length, max(_MIN_PADDED_LENGTH, 1 << (length - 1).bit_length()))
            for length in lengths
        ]
        self._lines, self._cells = lines, cells
        self._records = sorted(
            (index for index, length in enumerate(lengths) if length),
            key=lambda index: -self._padded_lengths[index],
        )
        if not self._records:
            raise InputError(f"{spec.path} holds no text")
        self._labels: Tensor | None = None
        self.size: int | None = len(self._records)
        self.labelled = bool(cells or spec.mask_tokens)
        self.class_names = get_display_names(spec.classes)
        self.notes = {"tokenizer": f"{type(tokenizer).__name__}, at most {max_length} tokens"}
        if long_lines := [f"line {lines[i]}" for i, n in enumerate(lengths) if n == max_length]:
            self.notes["truncated or at the limit"] = summarize_names(long_lines)

    def map_labels(self, class_count: int, task_name: str = "classification") -> dict[str, str]:
        """Also drops the rows whose label is missing."""
        if self._spec.mask_tokens:
            return {"labels": f"{_MASKED_FRACTION:.0%} of the tokens, which are masked"}
        if task_name == "language-model":
            return {}
        is_multilabel = task_name == "multilabel" and not self._columns
        missing = set() if is_multilabel else label_tables.find_missing_values(self._cells)
        records = [index for index in self._records if self._cells[index] not in missing]
        if not records:
            raise InputError(f"the label column of {self._spec.path} is empty")
        space = LabelSpace(class_count, task_name, self._spec.classes, self.model_class_names)
        self._labels, class_map = convert_cells(
            [self._cells[index] for index in records], self._columns, space
        )
        reject_encoding_dependent_order(class_map, Path(self._spec.path))
        notes = {"labels": str(class_map)}
        if unlabeled := sorted(set(self._records) - set(records)):
            names = [f"line {self._lines[index]}" for index in unlabeled]
            notes["rows without labels"] = f"{summarize_names(names)}, left out"
        self._records, self.size, self.class_names = records, len(records), class_map.names
        return notes

    def set_class_names(self, class_count: int) -> None:
        self.class_names = get_display_names(self._spec.classes, self.model_class_names)

    def get_examples(self) -> Tensors:
        return next(self.read_rows(range(len(self._records))[:2], 2)).inputs

    def get_example_labels(self) -> Tensors | None:
        if self._spec.mask_tokens:
            return next(self.read_rows(range(1), 1)).labels
        missing = label_tables.find_missing_values(self._cells)
        cells = [cell for cell in self._cells if cell not in missing]
        space = LabelSpace(0, classes=self._spec.classes, model_class_names=self.model_class_names)
        return create_example_labels(cells, space) if cells else None

    def get_groups(self) -> Mapping[str, Sequence[str]]:
        return {name: [cells[i] for i in self._records] for name, cells in self._groups.items()}

    def get_input_name(self, position: int) -> str:
        return f"line {self._lines[self._records[position]]}"

    def compute_fingerprint(self) -> str:
        return self.compute_content_digest(range(len(self._records)))

    def compute_content_digest(self, rows: range) -> str:
        """Digest the tokens, the padded length and the label of each input in `rows`."""
        records = [self._records[row] for row in rows]
        tokens = [repr([values[i] for values in self._tokens.values()]) for i in records]
        lengths = [self._padded_lengths[index] for index in records]
        labels = None if self._labels is None else self._labels[list(rows)]
        return fingerprint(tokens, repr(lengths), labels, bool(self._spec.mask_tokens))

    def read_rows(self, rows: Sequence[int], batch_size: int) -> Iterator[Batch]:
        tokenizer = self._spec.tokenizer
        padding_id = next(
            i for i in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if i is not None
        )
        groups = itertools.groupby(rows, lambda row: self._padded_lengths[self._records[row]])
        for length, group in groups:
            for part in itertools.batched(group, batch_size):
                tensors = {}
                for key, values in self._tokens.items():
                    padding = [padding_id if key == "input_ids" else 0] * length
                    padded = [(values[self._records[row]] + padding)[:length] for row in part]
                    tensors[key] = torch.tensor(padded)
                labels = None if self._labels is None else self._labels[list(part)]
                if self._spec.mask_tokens:
                    labels = _mask_tokens(tensors, tokenizer)
                yield Batch(TensorTree(tensors), labels).with_positions(part)


def _mask_tokens(tensors: dict[str, Tensor], tokenizer: Any) -> Tensor:
    """Mask `input_ids` in place and return the labels. Each input's tokens seed its selection."""
    if tokenizer.mask_token_id is None:
        raise InputError(f"mask_tokens requires a mask token, and {type(tokenizer)} has none")
    input_ids = tensors["input_ids"]
    is_special = torch.isin(input_ids, torch.tensor(tokenizer.all_special_ids))
    is_candidate = tensors["attention_mask"].bool() & ~is_special
    labels = torch.full_like(input_ids, IGNORE_INDEX)
    for row, candidates in enumerate(is_candidate):
        generator = np.random.default_rng(
            xxhash.xxh3_64_intdigest(input_ids[row, candidates].numpy().tobytes())
        )
        indices = generator.permutation(candidates.nonzero()[:, 0].numpy())
        indices = indices[: max(1, round(_MASKED_FRACTION * len(indices)))]
        labels[row, indices] = input_ids[row, indices]
        input_ids[row, indices] = tokenizer.mask_token_id
    return labels


def _read_records(
    spec: TextFile,
) -> tuple[list[int], list[list[str]], list[str], list[str], dict[str, list[str]]]:
    """Return the line numbers, the text columns, the label cells, their headers and the groups."""
    path = Path(spec.path)
    if path.suffix.lower() == ".txt" and not (spec.text_column or spec.label_column):
        lines = enumerate(read_text(path).split("\n"), 1)
        rows = [Row(line, [text.strip()]) for line, text in lines if text.strip()]
        header, text_columns = ["text"], [0]
    else:
        header, rows, text_columns = _read_text_table(path, spec.text_column)
    rows = [row for row in rows if row.cells[text_columns[0]]]
    if not rows:
        raise InputError(f"{path} holds no text")
    label_columns = []
    if spec.label_column is not None or any(map(label_tables.is_label_header, header)):
        label_columns = label_tables.find_label_columns(
            header, rows, text_columns, spec.label_column, path
        )
    cells = [label_tables.join_cells(row, label_columns) for row in rows if label_columns]
    return (
        [row.line for row in rows],
        [[row.cells[column] for row in rows] for column in text_columns],
        cells if any(cells) else [],
        [header[column] for column in label_columns] if len(label_columns) > 1 else [],
        {
            header[column]: [row.cells[column] for row in rows]
            for column in label_tables.find_group_columns(
                header, rows, text_columns + label_columns
            )
        },
    )


def _read_text_table(
    path: Path, text_column: str | Sequence[str] | None
) -> tuple[list[str], list[Row], list[int]]:
    tables = [rows for rows in read_tables(path, has_text=True).values() if rows]
    if len(tables) != 1:
        raise InputError(f"{path} holds {len(tables)} tables, expected one")
    (_, header), *rows = tables[0]
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {line}: more cells than the header; quote text that contains the "
                "delimiter"
            )
        cells += [""] * (len(header) - len(cells))
    if text_column is None:
        columns = [i for i, name in enumerate(header) if normalize_name(name) in _TEXT_HEADERS]
    else:
        columns = label_tables.select_columns(header, text_column, (), "text", path)
    if not 0 < len(columns) <= (1 if text_column is None else 2):
        raise InputError(
            f"{path} has the columns {', '.join(header)[:200]}: name the one with the text, or "
            "two for sentence pairs, with --text-column"
        )
    return header, rows, columns

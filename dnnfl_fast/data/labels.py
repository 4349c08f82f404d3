"""Join a table of labels to a directory's files, by file name."""

import fnmatch
import functools
import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from dnnfl_fast.data.classes import normalize_name
from dnnfl_fast.data.tables import Row, read_tables
from dnnfl_fast.errors import InputError, make_unknown_name_error

type Columns = str | Sequence[str]
"""Headers, numbers from 1 or glob patterns; a string may separate several with commas."""

_METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_FILE_HEADER = re.compile(r"(image|img|file)?[ _]?(id|name|path)?")
_LABEL_WORD = r"(label|class|category|target)s?([ _]?(id|name|index))?"
_LABEL_HEADER = re.compile(rf"{_LABEL_WORD}|predictionstring")
# Such as true_label, label2 or label_corrected, but not predicted_label or label_source.
_ALTERNATIVE_LABEL_HEADER = re.compile(
    rf"(?!pred).*{_LABEL_WORD}[ _.-]?(v?\d+|new|old|true|final|fixed|clean|noisy|corrected)?"
    r"|(ground[ _]?)?truth|gt|y([ _]?true)?"
)
_INTEGER = re.compile(r"\+?(\d+)(?:[.,]0*)?")
_KAGGLE_BOXES = re.compile(r"(n\d{8})( +-?\d+){4}\b.*", re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_LIST = re.compile(r"\[\s*([-\d'\"].*)?\]")
_DICTIONARY = re.compile(r"\[?\{.*\}\]?")
_MISSING_VALUES = {"", "-", "na", "n/a", "#n/a", "<na>", "nan", "none", "null"}
_FIRST_IMAGENET_FILE = "ILSVRC2012_val_00000001"
_FIRST_DEVKIT_ID = "490"
_SAMPLE_ROW_COUNT = 2000
_MAX_GROUP_COUNT = 50


@dataclass(frozen=True)
class LabelTable:
    path: Path
    cells: dict[str, str]
    """The label cell of each file that has one, as `join_cells` returns it."""
    orphans: list[str]
    """The file names in rows that match no file."""
    columns: list[str]
    """The headers of the label columns, if there are several."""
    blank_files: list[str]
    """The files whose label cell is empty."""
    groups: dict[str, dict[str, str]]
    """For each of `find_group_columns`, by its header, the cell of each file."""

    @functools.cached_property
    def labels(self) -> dict[str, str]:
        """The class name of each file that has one."""
        return {file: parse_class_name(cell) for file, cell in self.cells.items()}


def join_labels(
    path: Path, files: Sequence[str], column: Columns | None = None, directory_name: str = ""
) -> LabelTable:
    """Read a label table whose rows name files, with or without their directories and suffixes.

    Args:
        path: The table.
        files: The images' paths, relative to their directory.
        column: The label column or columns; by default, one is inferred.
        directory_name: The name of the images' directory, to tell val/1.png from train/1.png.

    Returns:
        The label of each file that has a row, and the rows that have no file.
    """
    return _join_tables(read_tables(path), path, files, column, directory_name)


def join_metadata_labels(
    root: Path, files: Sequence[str], column: Columns | None = None
) -> LabelTable | None:
    """Read the labels in Hugging Face's metadata file.

    Args:
        root: The images' directory.
        files: The images' paths, relative to `root`.
        column: As for `join_labels`.

    Returns:
        None unless `root` has a metadata file with a `file_name` column and a label column. Such
        files also hold captions or boxes, which are not labels.
    """
    label_tables = []
    for path in filter(Path.is_file, (root / name for name in _METADATA_FILES)):
        tables = read_tables(path)
        header = [normalize_name(c) for rows in tables.values() if rows for c in rows[0].cells]
        if "file_name" in header and (column or any(map(_LABEL_HEADER.fullmatch, header))):
            label_tables.append(_join_tables(tables, path, files, column, root.resolve().name))
    if any(table.labels != label_tables[0].labels for table in label_tables[1:]):
        names = " and ".join(str(table.path) for table in label_tables)
        raise InputError(f"{names} hold different labels: choose one with --labels")
    return label_tables[0] if label_tables else None


def reject_devkit_ids(labels: dict[str, str], path: Path) -> None:
    """Raise InputError for ImageNet devkit ids, which start at 1 and follow another order."""
    if not all(label.isdecimal() and "ILSVRC2012_val" in file for file, label in labels.items()):
        return
    first = next((label for file, label in labels.items() if _FIRST_IMAGENET_FILE in file), None)
    if first == _FIRST_DEVKIT_ID or (first is None and "0" not in labels.values()):
        raise InputError(
            f"the numbers in {path} {'are' if first else 'may be'} ImageNet devkit ids, whose "
            "order is not the models': give synsets instead, or list the numbers in the model's "
            "order (--classes FILE)"
        )


class FileIndex:
    """Looks up the files that a cell could name, by the strictest spelling that matches any."""

    def __init__(self, files: Sequence[str]) -> None:
        self._files = set(files)
        paths = [*map(normalize_name, files)]
        names = [path.rpartition("/")[2] for path in paths]
        stems = [name.rpartition(".")[0] for name in names]
        # A spreadsheet drops the leading zeros of 0017.
        spellings = [names, stems, [*map(_normalize_integer, stems)]]
        if paths != names:
            spellings = [paths, [path.rpartition(".")[0] for path in paths], *spellings]
        self._indexes = [_group_files(keys, files) for keys, _ in itertools.groupby(spellings)]

    def find_files(self, cell: str) -> tuple[str, ...]:
        if cell in self._files:
            return (cell,)
        parts = normalize_name(cell).replace("\\", "/").split("/")
        for start in range(len(parts) + 1):
            name = "/".join(parts[start:]) or _normalize_integer(parts[-1])
            for index in self._indexes:
                if name in index:
                    return index[name]
        return ()


def _join_tables(
    tables: dict[str, list[Row]],
    path: Path,
    files: Sequence[str],
    column: Columns | None,
    directory_name: str,
) -> LabelTable:
    file_index = FileIndex(files)
    header, rows, file_column, label_columns = _find_columns(
        _select_table(tables, file_index, path), file_index, column, path
    )
    rows = [row for row in rows if row.cells != header]
    missing = find_missing_values([row.cells[i] for row in rows for i in label_columns])
    blank_rows = [row for row in rows if not any(row.cells[i] for i in label_columns)]
    rows = [row for row in rows if missing.isdisjoint(row.cells[i] for i in label_columns)]
    matches = [_find_unique_file(row, file_column, file_index, path) for row in rows]
    directory_matches = [
        file and _is_same_directory(row.cells[file_column], f"{directory_name}/{file}")
        for file, row in zip(matches, rows, strict=True)
    ]
    # If no row names the files' directory, they have been moved since the table was written.
    are_moved = not any(directory_matches)
    entries: dict[str, tuple[str, int]] = {}
    orphans = []
    rows_by_file: dict[str, Row] = {}
    for row, file, is_same in zip(rows, matches, directory_matches, strict=True):
        if file is None or (is_same is False and not are_moved):
            orphans.append(row.cells[file_column] or f"line {row.line}")
            continue
        cell = join_cells(row, label_columns)
        if "\n" in cell:
            raise InputError(
                f"{path}, line {row.line}: the label {cell[:40]!r} spans several lines; check for "
                "an unclosed quote"
            )
        if _DICTIONARY.fullmatch(cell):
            raise InputError(
                f"{path}, line {row.line}: expected one class name or index as the label, got "
                f"{cell[:40]!r}"
            )
        rows_by_file.setdefault(file, row)
        first_cell, first_line = entries.setdefault(file, (cell, row.line))
        if first_cell != cell and len({_get_label_key(first_cell), _get_label_key(cell)}) > 1:
            raise InputError(
                f"{path} gives {file} two labels: {first_cell!r} (line {first_line}), "
                f"{cell!r} (line {row.line})"
            )
    if not entries:
        raise InputError(f"{path} has no label for any file in the directory")
    blank_files = [
        file
        for _, cells in blank_rows
        for file in file_index.find_files(cells[file_column])[:1]
        if are_moved
        or _is_same_directory(cells[file_column], f"{directory_name}/{file}") is not False
    ]
    columns = [header[i] or str(i + 1) for i in label_columns] if len(label_columns) > 1 else []
    cells_by_file = {file: cell for file, (cell, _) in entries.items()}
    groups = {
        header[index]: {file: row.cells[index] for file, row in rows_by_file.items()}
        for index in find_group_columns(
            header, [*rows_by_file.values()], [file_column, *label_columns]
        )
    }
    return LabelTable(path, cells_by_file, orphans, columns, blank_files, groups)


def _select_table(tables: dict[str, list[Row]], file_index: FileIndex, path: Path) -> list[Row]:
    """Select the only table that names files and has more than one column."""
    if not any(tables.values()):
        raise InputError(f"{path} is empty")
    tables = {name: rows for name, rows in tables.items() if any(row.cells[1:] for row in rows)}
    if not tables:
        raise InputError(
            f"{path} needs a column of file names beside the labels; a bare list, such as the "
            "ImageNet devkit's, does not say which file each label is for"
        )
    names = [
        name
        for name, rows in tables.items()
        if any(file_index.find_files(cell) for row in rows for cell in row.cells)
    ]
    if not names:
        last_row = ", ".join(filter(None, next(iter(tables.values()))[-1].cells))[:80]
        raise InputError(
            f"no column of {path} names a file in the directory; its last row is {last_row!r}"
        )
    if len(names) > 1:
        raise InputError(
            f"{path} names files in the directory with both {names[0]} and {names[1]}: save the "
            "labels alone, as comma-separated values"
        )
    return tables[names[0]]


def _find_columns(
    rows: list[Row], file_index: FileIndex, column: Columns | None, path: Path
) -> tuple[list[str], list[Row], int, list[int]]:
    """Return the header, the data rows padded to one width, and the file and label columns."""
    widths = {line: len(cells) for line, cells in rows}
    width = max(widths.values())
    for _, cells in rows:
        cells += [""] * (width - len(cells))
    file_column = _find_file_column(rows, file_index, path)
    (header_line, header), rows = _split_header(rows, file_column, file_index)
    header_width = widths.get(header_line, width)
    long_row = next((row for row in rows if any(row.cells[header_width:])), None)
    if column is None and long_row:
        raise InputError(
            f"{path}, line {long_row.line}: more cells than the header; quote a name that contains "
            "the delimiter, or give the label column's number with --label-column"
        )
    return header, rows, file_column, find_label_columns(header, rows, [file_column], column, path)


def _find_file_column(rows: list[Row], file_index: FileIndex, path: Path) -> int:
    """Find the column that names the most files. Labels and row numbers can match numeric names."""
    for sample in (rows[:: len(rows) // _SAMPLE_ROW_COUNT + 1], rows):
        columns = list(zip(*(cells for _, cells in sample), strict=True))
        matches = [set(filter(file_index.find_files, column)) for column in columns]
        if any(matches):
            break
    by_name = [
        index
        for index, cells in enumerate(matches)
        if any(not _normalize_integer(cell).isdecimal() for cell in cells)
    ]
    by_header = [
        index
        for index, column in enumerate(columns)
        if matches[index] and column[0] and _FILE_HEADER.fullmatch(normalize_name(column[0]))
    ]
    candidates = by_name or by_header or range(len(columns))
    max_count = max(len(matches[index]) for index in candidates)
    best = [index for index in candidates if len(matches[index]) == max_count]
    if len(best) > 1 and not by_name and len({columns[index][1:] for index in best}) > 1:
        raise InputError(
            f"columns {best[0] + 1} and {best[1] + 1} of {path} could both name the files: "
            "give the right one the header 'file'"
        )
    return best[0]


def _split_header(
    rows: list[Row], file_column: int, file_index: FileIndex
) -> tuple[Row, list[Row]]:
    """Split off the header, which lies below any title and above the first row with a file."""
    first = next(i for i, row in enumerate(rows) if file_index.find_files(row.cells[file_column]))
    candidates = [index for index in range(first) if sum(map(bool, rows[index].cells)) > 1]
    headers = [index for index in candidates if any(map(is_label_header, rows[index].cells))]
    if not headers and candidates:
        # A row that shares a value with the data is the row of a missing file.
        values = {cell for _, cells in rows[first:] for cell in cells if cell}
        headers = candidates[:1] if values.isdisjoint(rows[candidates[0]].cells) else []
    if not headers:
        return Row(-1, [""] * len(rows[0].cells)), rows[min(candidates, default=first) :]
    return rows[headers[-1]], rows[headers[-1] + 1 :]


def select_columns(
    header: list[str], columns: Columns, excluded: Collection[int], kind: str, path: Path
) -> list[int]:
    """Return the indices of `columns`, the value of the option `--{kind}-column`.

    Glob patterns match no column in `excluded`, and none with an empty header.
    """
    names = [normalize_name(cell) for cell in header]
    if isinstance(columns, str):
        columns = [columns] if normalize_name(columns) in names else columns.split(",")
    indices = []
    for column in columns:
        if names.count(name := normalize_name(column)) > 1:
            raise InputError(
                f"{path} has several columns {column!r}: give --{kind}-column a number"
            )
        if name in names:
            indices.append(names.index(name))
        elif name.isdecimal() and 0 < int(name) <= len(header):
            indices.append(int(name) - 1)
        elif matches := [
            index
            for index, candidate in enumerate(names)
            if candidate and index not in excluded and fnmatch.fnmatchcase(candidate, name)
        ]:
            indices += matches
        else:
            raise make_unknown_name_error(
                f"{kind} column", column, [name or str(i + 1) for i, name in enumerate(header)]
            )
    return indices


def find_label_columns(
    header: list[str],
    rows: list[Row],
    input_columns: Collection[int],
    column: Columns | None,
    path: Path,
) -> list[int]:
    """Return the columns that `column` names, or else the only one that could hold the labels."""
    if column:
        return select_columns(header, column, input_columns, "label", path)
    names = [normalize_name(cell) for cell in header]
    values = {
        i: [row.cells[i] for row in rows] for i in range(len(header)) if i not in input_columns
    }
    non_empty = [index for index in values if any(values[index])]
    if label_like := [index for index in values if _LABEL_HEADER.fullmatch(names[index])]:
        class_names = set(values[label_like[0]])
        candidates = [
            index
            for index in non_empty
            if index in label_like or _could_hold_labels(names[index], values[index], class_names)
        ] or label_like[:1]
    else:
        # pandas writes its row numbers under an empty header.
        candidates = [index for index in non_empty if header[index]] or non_empty
    if not candidates:
        raise InputError(f"{path} has no labels beside its file names")
    if any(values[index] != values[candidates[0]] for index in candidates[1:]):
        listed = ", ".join(header[index] or str(index + 1) for index in candidates[:8])
        raise InputError(
            f"several columns of {path} could hold the labels ({listed}): "
            "choose with --label-column; for a vector of labels, list them or pass '*'"
        )
    return candidates[:1]


def find_group_columns(
    header: list[str], rows: list[Row], used_columns: Sequence[int]
) -> list[int]:
    """Find the other named columns that have few distinct values, such as a camera or a site."""
    max_count = min(_MAX_GROUP_COUNT, len(rows) // 2)
    return [
        index
        for index, name in enumerate(header)
        if name
        and index not in used_columns
        and 1 < len({r.cells[index] for r in rows}) <= max_count
    ]


def _could_hold_labels(name: str, values: list[str], class_names: set[str]) -> bool:
    """Whether a column beside the label column has a similar header, or the same class names."""
    if _ALTERNATIVE_LABEL_HEADER.fullmatch(name):
        return True
    words = {value for value in set(values) if any(map(str.isalpha, value))}
    return bool(words) and words <= class_names and "pred" not in name


def find_missing_values(cells: Iterable[str]) -> set[str]:
    """Return the empty cell, and "NA" or "None" among numbers. Among names, those are classes."""
    values = set(cells)
    missing = {value for value in values if value.casefold() in _MISSING_VALUES}
    are_numbers = values != missing and all(map(_NUMBER.fullmatch, values - missing))
    return missing if are_numbers else {""}


def join_cells(row: Row, columns: Sequence[int]) -> str:
    """Return the cell of a single column, or the cells of several as a list literal."""
    cells = [row.cells[column] for column in columns]
    return cells[0] if len(cells) == 1 else str(cells)


def is_list(cell: str) -> bool:
    return _LIST.fullmatch(cell) is not None


def is_label_header(cell: str) -> bool:
    return _LABEL_HEADER.fullmatch(normalize_name(cell)) is not None


def _find_unique_file(row: Row, file_column: int, file_index: FileIndex, path: Path) -> str | None:
    files = file_index.find_files(cell := row.cells[file_column])
    if len(files) > 1:
        raise InputError(
            f"{path}, line {row.line}: {cell!r} could be {files[0]} or {files[1]}; "
            "give the path within the directory, with its suffix"
        )
    return files[0] if files else None


def _is_same_directory(cell: str, file: str) -> bool | None:
    """Compare the parent directories' names; None if `cell` has no directory."""
    if "/" not in (cell := cell.replace("\\", "/").removeprefix("./")):
        return None
    return normalize_name(cell.split("/")[-2]) == normalize_name(file.split("/")[-2])


def _group_files(keys: Sequence[str], files: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Map each key to its first file, and to a second if it has several."""
    groups: dict[str, tuple[str, ...]] = {}
    for key, file in zip(keys, files, strict=True):
        groups[key] = (groups[key][0], file) if key in groups else (file,)
    return groups


def _normalize_integer(text: str) -> str:
    return str(int(match[1])) if (match := _INTEGER.fullmatch(text)) else text


@functools.lru_cache(maxsize=4096)
def parse_class_name(cell: str) -> str:
    """Drop the boxes after a synset in Kaggle's `PredictionString`, and normalize an integer."""
    return match[1] if (match := _KAGGLE_BOXES.fullmatch(cell)) else _normalize_integer(cell)


def _get_label_key(cell: str) -> str:
    return normalize_name(parse_class_name(cell))

"""Read delimited text, spreadsheets, JSON Lines and Parquet as rows of strings."""

import csv
import io
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from dnnfl_fast.data.text import detect_encoding, read_text
from dnnfl_fast.errors import InputError

_DELIMITERS = (",", ";", "\t", "|")
_DIALECT_SAMPLE_LINES = 100
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")


class Row(NamedTuple):
    line: int
    """The line number in a text file, or the row number in other formats, from 1."""
    cells: list[str]


def read_tables(path: Path, has_text: bool = False) -> dict[str, list[Row]]:
    """Read a file in the format that its suffix names, by default delimited text.

    Args:
        path: The file.
        has_text: Whether cells hold prose. The header line then determines the delimiter.

    Returns:
        The non-empty rows, header included, of each table that the file may hold, by a description
        for error messages. A workbook holds one table per sheet.
    """
    match path.suffix.lower():
        case suffix if suffix in _WORKBOOK_SUFFIXES:
            return _read_workbook(path)
        case ".jsonl" | ".ndjson" | ".json":
            return {"": _read_json_lines(path)}
        case ".parquet":
            return {"": _read_parquet(path)}
    return _read_delimited_text(path, has_text)


def is_unicode_table(path: Path) -> bool:
    """Whether the table's characters are certain, which those in a legacy code page are not."""
    if path.suffix.lower() in (*_WORKBOOK_SUFFIXES, ".parquet"):
        return True
    return str(detect_encoding(path.read_bytes())).lower().startswith("utf")


def _read_delimited_text(path: Path, has_text: bool) -> dict[str, list[Row]]:
    import clevercsv

    lines = io.StringIO(read_text(path)).readlines()
    if has_text:
        header = next((line for line in lines if line.strip()), "")
        # Under a header without a delimiter, a comma is part of the text.
        return {"": _parse_lines(lines, max(("\t", *_DELIMITERS), key=header.count), path)}
    sample = "".join([line for line in lines if line.strip()][:_DIALECT_SAMPLE_LINES])
    dialect = clevercsv.Detector().detect(sample, delimiters=_DELIMITERS)
    # Names may contain spaces, so a space is the delimiter only of a table that has no other.
    delimiters = [dialect.delimiter or " "] if dialect else _DELIMITERS
    return {
        f"delimiter {delimiter!r}": _parse_lines(lines, delimiter, path) for delimiter in delimiters
    }


def _parse_lines(lines: list[str], delimiter: str, path: Path) -> list[Row]:
    # With the extra line, an unclosed quote in the last row also spans several lines.
    reader = csv.reader([*lines, "\n"], delimiter=delimiter, skipinitialspace=True)
    records, start = [], 0
    try:
        for cells in reader:
            if reader.line_num > start + 1:
                # Only here: strict parsing would also reject spaces after a closing quote.
                list(csv.reader(lines[start : reader.line_num], reader.dialect, strict=True))
            records.append((start + 1, cells))
            start = reader.line_num
    except csv.Error as error:
        raise InputError(f"{path}, line {start + 1}: unclosed quote ({error})") from error
    return _build_rows(records)


def _read_workbook(path: Path) -> dict[str, list[Row]]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            sheets = (
                workbook.get_sheet_by_name(name, load_merged_cells=False)
                for name in workbook.sheet_names
            )
            return {
                f"sheet {sheet.name!r}": _build_rows(
                    enumerate(sheet.to_python(skip_empty_area=False), 1)
                )
                for sheet in sheets
            }
    except CalamineError as error:
        raise InputError(f"{path} is not a readable spreadsheet: {error}") from error


def _read_json_lines(path: Path) -> list[Row]:
    records = {}
    for line, text in enumerate(io.StringIO(read_text(path)), 1):
        if not text.strip():
            continue
        message = f"{path}, line {line}: expected JSON Lines, with one object per line"
        message += ", or a complete COCO file" if path.suffix.lower() == ".json" else ""
        try:
            records[line] = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(message) from error
        if not isinstance(records[line], dict):
            raise InputError(message)
    header = list({key: None for record in records.values() for key in record})
    values = ((line, [*map(record.get, header)]) for line, record in records.items())
    return _build_rows([(0, header), *values])


def _read_parquet(path: Path) -> list[Row]:
    import pyarrow
    from pyarrow import parquet

    try:
        with path.open("rb") as file:
            reader = parquet.ParquetFile(file)
            # Binary columns, such as embedded images, may not fit in memory.
            names = [
                column.path
                for column in reader.schema
                if (column.physical_type, column.logical_type.type) != ("BYTE_ARRAY", "NONE")
            ]
            table = reader.read(names).flatten()
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from error
    # pandas stores an unnamed index under this name, and under an empty one in a CSV file.
    header = ["" if name == "__index_level_0__" else name for name in table.column_names]
    values = zip(*(column.to_pylist() for column in table.columns), strict=True)
    return _build_rows([(0, header), *enumerate(values, 1)])


def _build_rows(records: Iterable[tuple[int, Sequence[object]]]) -> list[Row]:
    rows = (Row(line, [*map(_format_cell, values)]) for line, values in records)
    return [row for row in rows if any(row.cells)]


def _format_cell(value: object) -> str:
    """Format None and NaN as an empty cell, and a spreadsheet's 3.0 as "3"."""
    if isinstance(value, str):
        return value.strip()
    if value is None or value != value:
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)

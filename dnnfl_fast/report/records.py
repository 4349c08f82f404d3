"""Results as JSON and CSV."""

import csv
import io
import json
from collections.abc import Iterable, Mapping
from typing import Any

from dnnfl_fast.report.text import escape_spreadsheet_cell

FORMAT_VERSION = 1


def to_json(record: Mapping[str, Any]) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **record}, indent=2, allow_nan=False)


def to_csv(columns: list[str], rows: Iterable[Mapping[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*columns, "format_version"])
    for row in rows:
        values = map(row.get, columns)
        cells = [escape_spreadsheet_cell(v) if isinstance(v, str) else v for v in values]
        writer.writerow([*cells, FORMAT_VERSION])
    return text.getvalue()

"""The output directory: which of its files a result may replace."""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

from dnnfl_fast.errors import InputError

RECORD_FILE, PAGE_FILE = "result.json", "report.html"
_LOCALIZATION_FILES = ("suspects.csv", "spectrum.safetensors")
COMMAND_FILES = {
    "localize": (*_LOCALIZATION_FILES, "inputs.csv"),
    "merge": _LOCALIZATION_FILES,
    "demo": (*_LOCALIZATION_FILES, "inputs.csv"),
    "explain": ("pairs.csv",),
    "coverage": ("coverage.csv", "growth.csv", "coverage.safetensors", "profile.safetensors"),
    "prioritize": ("order.csv", "profile.safetensors"),
    "compare": ("standings.csv", "disputes.csv", "distances.csv"),
    "mutate": ("mutants.csv", "mutants.json"),
    "benchmark": ("ranks.csv",),
    "layers": ("layers.csv",),
    "throughput": ("throughput.csv",),
}
"""What each command may write besides RECORD_FILE and PAGE_FILE, for the check before its run."""

# What this package writes near the start of each type of file. safetensors orders its metadata
# arbitrarily, so the marker may follow a header of any length.
_MARKERS = {
    ".html": rb'<meta name="generator" content="dnnfl-fast ',
    ".json": rb'\A[\[\s]*\{\s*"format_version": \d',
    ".csv": rb"\A[^\n]*,format_version\n",
    ".safetensors": rb'"format":"dnnfl-fast"',
}
_PREFIX_BYTES = 1 << 16


def prepare_directory(
    directory: Path, file_names: Iterable[str], command: str | None, analysis: str | None = None
) -> None:
    """Create `directory`, and verify that a result can be written there without losing data.

    An existing file may be replaced only if it belongs to an earlier result of the same kind:
    this package wrote it, and the result.json beside it is from the same command or analysis.

    Args:
        directory: The output directory.
        file_names: The files to be written besides result.json and report.html.
        command: The command that writes, or None for a call from Python.
        analysis: For a call from Python, the name of the analysis on its page.

    Raises:
        InputError: If `directory` is a file, or a file in it must not be replaced.
        OSError: If `directory` is not writable.
    """
    if os.path.lexists(directory) and not directory.is_dir():
        raise InputError(f"the output directory {directory} exists, and is not a directory")
    directory.mkdir(parents=True, exist_ok=True)
    advice = f"choose another {'--out' if command else 'output directory'}, or delete it"
    record_path = directory / RECORD_FILE
    for path in (record_path, directory / PAGE_FILE, *(directory / name for name in file_names)):
        if os.path.lexists(path) and not (record_path.exists() and _has_marker(path)):
            raise InputError(f"{path} exists, and is not from an earlier dnnfl result: {advice}")
    if record_path.exists():
        previous = _read_command(record_path) if command else _read_analysis(directory)
        if previous != (command or analysis):
            origin = f"the result of `{previous}`" if previous else "from another kind of run"
            raise InputError(f"{record_path} is {origin}: {advice}")
    try:
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(directory)) from error


def _has_marker(path: Path) -> bool:
    if path.is_symlink() or not path.is_file() or path.suffix not in _MARKERS:
        return False
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little") if path.suffix == ".safetensors" else 0
        prefix = file.read(min(size, path.stat().st_size) or _PREFIX_BYTES)
    return re.search(_MARKERS[path.suffix], prefix) is not None


def _read_command(record_path: Path) -> object:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        return json.loads(record_path.read_bytes())["command"]
    return None


def _read_analysis(directory: Path) -> object:
    """Return the analysis in the page's title; without a page, the record's command."""
    if not (directory / PAGE_FILE).exists():
        return _read_command(directory / RECORD_FILE)
    title = re.search(rb" dnnfl ([\w -]+)</title>", (directory / PAGE_FILE).read_bytes())
    return title and title[1].decode()

"""Print and write a result, and compute the exit status."""

import sys
from argparse import Namespace
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from dnnfl_fast.report import records, terminal
from dnnfl_fast.report.directory import COMMAND_FILES, PAGE_FILE, prepare_directory
from dnnfl_fast.report.frame import Report
from dnnfl_fast.report.text import escape_control_characters
from dnnfl_fast.reported import Reported

DEFAULT_TOP = 100


def prepare_output(arguments: Namespace) -> None:
    """Create and check the output directory, so that a refusal comes before the run."""
    if arguments.out:
        file_names = COMMAND_FILES.get(arguments.command, ())
        prepare_directory(arguments.out, file_names, arguments.command)


def get_top_count(arguments: Namespace) -> int:
    return DEFAULT_TOP if arguments.top is None else int(arguments.top)


def present(
    result: Reported,
    arguments: Namespace,
    write_extra_files: Callable[[Path], None] | None = None,
    **details: Any,
) -> None:
    """Write the result's files if asked, then print it as JSON or as text.

    `write_extra_files` goes to `Report.write`, and `details` to the `contents` function of the
    result's kind.
    """
    report: Report = replace(result.report(**details), typed=arguments.typed)
    pictures = not arguments.no_pictures
    has_images = arguments.out and report.write(arguments.out, pictures, write_extra_files)
    if arguments.json:
        print(records.to_json(report.record))
        return
    report.show()
    if arguments.out:
        # The demo's images are not the user's, and it has no --no-pictures.
        is_private = has_images and arguments.command != "demo"
        notice = (
            ", which holds some of your images (--no-pictures omits them)" if is_private else ""
        )
        terminal.create_console().print(
            escape_control_characters(f"Wrote {arguments.out / PAGE_FILE}{notice}")
        )


def check_gates(
    result: Reported,
    arguments: Namespace,
    shares: Mapping[str, float | None] | None = None,
    **counts: int,
) -> int:
    """Return the exit status: 1 if a gate fails, else 0.

    Args:
        result: Its verdict and its skipped files are gates.
        arguments: Provides `--fail-on` and `--fail-under`.
        shares: Named fractions, which fail if they are None or below `--fail-under`.
        counts: Named counts, which fail if they are nonzero and `--fail-on` names them.
    """
    counts["skipped"] = len(getattr(result, "skipped", ()))
    conditions = {
        getattr(result, "verdict", ""),
        *(name for name, count in counts.items() if count),
    }
    failed = sorted(conditions.intersection(arguments.fail_on))
    minimum = arguments.fail_under
    failed += [f"{k} is under {minimum:g}" for k, v in (shares or {}).items() if (v or 0) < minimum]
    if failed:
        print(f"dnnfl: gate failed: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))

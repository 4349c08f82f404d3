"""The report of any analysis: a JSON record, data files, a terminal summary and a page."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dnnfl_fast.files import stage_files, write_atomically
from dnnfl_fast.report import html, records, terminal
from dnnfl_fast.report.directory import PAGE_FILE, RECORD_FILE, prepare_directory
from dnnfl_fast.report.page import Gallery, Page, Screen, Section, Table

Content = str | bytes | Callable[[Path], None]
"""A file's content, or a function that writes it to a path."""
_MAX_PRINTED_SKIPS = 5


@dataclass(frozen=True)
class Contents:
    """The parts of a report that an analysis provides."""

    record: Mapping[str, Any]
    screen: Callable[[], Screen]
    page: Callable[[], Page]
    files: Callable[[], Mapping[str, Content]] = field(default=dict)
    """Further files by name, such as CSV tables."""
    check_directory: Callable[[Path], None] | None = None
    """Raises InputError if the output directory holds files that this analysis never replaces."""


@dataclass(frozen=True)
class Report:
    """An analysis's contents, with the run's notes and skipped files."""

    contents: Contents
    notes: Mapping[str, str]
    skipped: Sequence[tuple[str, str]]
    typed: Sequence[str] = ()
    """The command and its arguments, if the result came from the command line."""

    @property
    def record(self) -> dict[str, Any]:
        """The object that `--json` prints and result.json stores."""
        skipped = [{"path": path, "reason": reason} for path, reason in self.skipped]
        command = {"command": self.typed[0] if self.typed else None}
        return {**command, **self.contents.record, "skipped": skipped, "notes": self.notes}

    def show(self) -> None:
        screen = self.contents.screen()
        skips = [
            ("skipped", f"{path}: {reason}") for path, reason in self.skipped[:_MAX_PRINTED_SKIPS]
        ]
        if len(self.skipped) > _MAX_PRINTED_SKIPS:
            skips.append(("skipped", f"{len(self.skipped):,} files in all; --json lists them"))
        terminal.print_blocks([screen.headline, *screen.parts])
        terminal.print_facts([*screen.facts.items(), *skips, *self.notes.items()])

    def page(self, pictures: bool = True) -> Page:
        page = self.contents.page()
        sections = list(page.sections) if pictures else _remove_galleries(page.sections)
        if self.skipped:
            lead = "These could not be read, and are in no count."
            table = Table(["file", "reason"], self.skipped)
            sections.append(Section("Skipped files", lead, [table]))
        command = shlex.join(["dnnfl", *self.typed]) if self.typed else ""
        return replace(page, sections=sections, run={**page.run, **self.notes}, command=command)

    def write(
        self,
        output_directory: Path,
        pictures: bool = True,
        write_extra_files: Callable[[Path], None] | None = None,
    ) -> bool:
        """Write all of the result's files, or raise and leave the directory's files unchanged.

        Args:
            output_directory: Created if missing. Only an earlier result's files are replaced.
            pictures: Whether the page may embed input images.
            write_extra_files: Adds files to the staging directory that it is given. The caller
                has verified that they replace no foreign file.

        Returns:
            Whether the page embeds input images.
        """
        page, files = self.page(pictures), self.contents.files()
        if self.contents.check_directory:
            self.contents.check_directory(output_directory)
        command = self.typed[0] if self.typed else None
        prepare_directory(output_directory, files, command, page.analysis)
        document = html.render_document(page)
        files = {**files, RECORD_FILE: records.to_json(self.record), PAGE_FILE: document}
        with stage_files(output_directory, RECORD_FILE) as staging:
            for name, content in files.items():
                _write_file(staging / name, content)
            if write_extra_files:
                write_extra_files(staging)
        return "<img " in document

    def embedded(self) -> str:
        """Return the page as HTML for a notebook cell."""
        return html.render_iframe(self.page())


def _remove_galleries(sections: Sequence[Section]) -> list[Section]:
    block_lists = (
        [b for b in section.blocks if not isinstance(b, Gallery)] for section in sections
    )
    return [
        replace(s, blocks=blocks) for s, blocks in zip(sections, block_lists, strict=True) if blocks
    ]


def _write_file(path: Path, content: Content) -> None:
    if callable(content):
        content(path)
    else:
        write_atomically(path, content.encode() if isinstance(content, str) else content)

"""What every result can do: write its files, and display itself in a notebook."""

import importlib
from pathlib import Path
from typing import Any, ClassVar


class Reported:
    reporter: ClassVar[str]
    """The module in `report` whose `contents(result)` describes this kind of result."""

    def report(self, **details: Any) -> Any:
        """A `report.frame.Report`. Loaded by name, since reports are built on top of results."""
        frame = importlib.import_module("dnnfl_fast.report.frame")
        own = importlib.import_module(f"dnnfl_fast.report.{self.reporter}")
        notes, skipped = getattr(self, "notes", {}), getattr(self, "skipped", ())
        return frame.Report(own.contents(self, **details), notes, skipped)

    def write(self, folder: str | Path, *, pictures: bool = True) -> None:
        """Write what the command's `--out` does: report.html, result.json and the tables.

        All files are replaced together, or none is.

        Args:
            folder: The output directory. It is created if missing.
            pictures: If False, the page embeds none of the inputs.

        Raises:
            InputError: If a file to be replaced is not from an earlier result of this analysis.
        """
        self.report().write(Path(folder), pictures)

    def _repr_html_(self) -> str:
        return str(self.report().embedded())

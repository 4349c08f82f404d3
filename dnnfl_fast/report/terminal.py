"""Terminal output: tables, key-value lists and progress bars."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table

from dnnfl_fast.report import cells, page
from dnnfl_fast.report.text import escape_control_characters


def create_console(stderr: bool = False) -> Console:
    """Create a console without markup, which does not wrap lines for a file or a pipe."""
    width = None if Console(stderr=stderr).is_terminal else 10_000
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def print_blocks(parts: Iterable[page.Table | str]) -> None:
    """Print tables, and strings in bold. Empty ones are omitted."""
    for part in parts:
        if isinstance(part, str):
            if part:
                create_console().print(escape_control_characters(part), style="bold")
        elif part.rows:
            create_console().print(_build_table(part))


def print_facts(facts: Iterable[tuple[str, str]]) -> None:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for name, value in facts:
        grid.add_row(escape_control_characters(name), escape_control_characters(value))
    create_console().print(grid)


def _build_table(content: page.Table) -> Table:
    rows, numeric = cells.format_rows(content.rows)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for column, is_numeric in zip(content.columns, numeric, strict=True):
        table.add_column(
            escape_control_characters(column),
            justify="right" if is_numeric else "left",
            overflow="fold",
        )
    for row in rows:
        table.add_row(*(escape_control_characters(cell.text) for cell in row))
    return table


@contextlib.contextmanager
def show_progress_bar(
    label: str, shown: bool = True
) -> Iterator[Callable[[int, int | None], None]]:
    """Show a bar on standard error, and yield a callback that takes (done, total)."""
    error_console = create_console(stderr=True)
    if not (shown and error_console.is_terminal):
        yield lambda done, total: None
        return
    columns = bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn()
    with bars.Progress(
        label,
        *columns,
        console=error_console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)

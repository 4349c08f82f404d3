"""The command line's parser. Nothing here may import torch."""

import argparse
from typing import Any, NoReturn

from dnnfl_fast import __version__
from dnnfl_fast.cli.grammar import (
    adequacy,
    code,
    comparison,
    explanation,
    generation,
    localization,
    mutation,
    setup,
)
from dnnfl_fast.report.text import escape_control_characters


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {escape_control_characters(message)} (see --help)\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="dnnfl", description="Find where a PyTorch model is broken.")
    parser.add_argument("--version", action="version", version=f"dnnfl-fast {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        # An abbreviation in a script would break as soon as a similar option is added.
        return commands.add_parser(name, help=summary, description=description, allow_abbrev=False)

    for area in (
        localization,
        explanation,
        adequacy,
        generation,
        comparison,
        mutation,
        code,
        setup,
    ):
        area.declare_commands(add_command)
    return parser


def get_given_options(arguments: argparse.Namespace, names: str) -> dict[str, Any]:
    """Return the space-separated `names` that are set, so that the API's defaults apply."""
    return {name: value for name in names.split() if (value := vars(arguments)[name]) is not None}

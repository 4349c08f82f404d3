"""The `dnnfl` command. Only the selected command's module is imported, and torch with it."""

import atexit
import gc
import importlib
import os
import sys
import traceback
from argparse import Namespace
from collections.abc import Sequence
from typing import NoReturn

from dnnfl_fast.cli.parser import build_parser
from dnnfl_fast.errors import DnnflError, is_out_of_memory
from dnnfl_fast.report.text import escape_control_characters

EXIT_INTERNAL_ERROR = 70
"""EX_SOFTWARE of sysexits.h."""


def program() -> NoReturn:
    """Run `main` as the process's entry point, and exit with its status."""
    # Full collections, while torch loads and at exit, take over a second and free almost nothing.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    # Registered first, so it runs after every other exit handler.
    atexit.register(_discard_native_stderr)
    status = main()
    gc.freeze()
    sys.exit(status)


def _discard_native_stderr() -> None:
    """Point file descriptor 2 at the null device, and keep `sys.stderr` on the original stream.

    `gc.freeze` leaves objects uncollected on purpose, and nanobind extensions, such as Triton's,
    list each as a leak from C++ once the interpreter has shut down.
    """
    if sys.stderr:
        sys.stderr.flush()
        sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 ran, 1 a gate failed, 2 bad input, 70 internal error, 130 interrupted."""
    typed = sys.argv[1:] if argv is None else list(argv)
    arguments = build_parser().parse_args(typed, Namespace(typed=typed))
    try:
        status: int = importlib.import_module(f"{__name__}.{arguments.command}").run(arguments)
    except BrokenPipeError:
        return 141
    except (DnnflError, OSError) as error:
        return _report_error(str(error))
    except Exception as error:
        if isinstance(error, MemoryError | RuntimeError) and is_out_of_memory(error):
            return _report_error(
                "out of memory: use fewer --layers, smaller images or a smaller --batch-size"
            )
        traceback.print_exc()
        print("dnnfl: internal error: report it with the traceback above", file=sys.stderr)
        return EXIT_INTERNAL_ERROR
    except KeyboardInterrupt:
        hint = (
            "; add --resume to continue" if hasattr(arguments, "resume") and arguments.out else ""
        )
        print(f"dnnfl: interrupted{hint}", file=sys.stderr)
        return 130
    return status


def _report_error(message: str) -> int:
    print(
        f"dnnfl: error: {escape_control_characters(' '.join(message.splitlines()))}",
        file=sys.stderr,
    )
    return 2

"""Running a command that supports --resume and torchrun."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

from dnnfl_fast.cli import output
from dnnfl_fast.cli.running import get_rank, open_process_group, open_run_options
from dnnfl_fast.errors import InputError
from dnnfl_fast.harness import Options, checkpoint
from dnnfl_fast.reported import Reported


def run_resumable[Result: Reported](
    arguments: Namespace, analyze: Callable[[Options], Result], **details: Any
) -> Result | None:
    """Run an analysis with checkpoints in `--out`, in torchrun's processes, and present it.

    Args:
        arguments: The parsed command line, including the options of `options.add_resuming`.
        analyze: Runs the analysis with the given options.
        **details: For `output.present`.

    Returns:
        The result in the first process, which prints and writes it; None in the others.
    """
    if not arguments.out and (arguments.resume or arguments.checkpoint_seconds is not None):
        option = "--resume" if arguments.resume else "--checkpoint-seconds"
        raise InputError(f"{option} needs --out, the directory that holds the checkpoint")
    checkpoint_path = arguments.out and arguments.out / checkpoint.FILE_NAME
    with open_process_group(arguments):
        with open_run_options(arguments) as options:
            options["checkpoint"], options["resume"] = checkpoint_path, arguments.resume
            if arguments.checkpoint_seconds is not None:
                options["checkpoint_seconds"] = arguments.checkpoint_seconds
            result = analyze(options)
        if get_rank() == 0:
            output.present(result, arguments, **details)
    # Leaving the process group waits for the first process, so the result is on disk by now.
    if checkpoint_path:
        checkpoint.delete_checkpoint(checkpoint_path, get_rank())
    return result if get_rank() == 0 else None

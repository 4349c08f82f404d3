"""A command's run options, progress bar and torchrun process group."""

import contextlib
import os
from argparse import Namespace
from collections.abc import Iterator
from datetime import timedelta

import torch
from torch import distributed

from dnnfl_fast.cli import output
from dnnfl_fast.cli.inputs import redirect_stdout_to_stderr
from dnnfl_fast.harness import Options
from dnnfl_fast.report.terminal import show_progress_bar


@contextlib.contextmanager
def open_run_options(arguments: Namespace, unit_name: str = "inputs") -> Iterator[Options]:
    """Yield the run options, while showing a progress bar and redirecting stdout to stderr."""
    output.prepare_output(arguments)
    with (
        show_progress_bar(unit_name, shown=get_rank() == 0) as progress,
        redirect_stdout_to_stderr(),
    ):
        options = Options(
            device=arguments.device,
            precision=arguments.precision,
            batch_size=arguments.batch_size,
            workers=arguments.workers,
            normalize=arguments.normalized and tuple(arguments.normalized),
            exact=arguments.exact,
            distributed=_is_under_torchrun(),
            progress=progress,
        )
        if getattr(arguments, "task", None) is not None:
            options["task"] = arguments.task
        if getattr(arguments, "tolerance", None) is not None:
            options["tolerance"] = arguments.tolerance
        yield options


def get_rank() -> int:
    return int(os.environ["RANK"]) if _is_under_torchrun() else 0


@contextlib.contextmanager
def open_process_group(arguments: Namespace) -> Iterator[None]:
    """Under torchrun, initialize the process group, and wait for all ranks on exit."""
    if not _is_under_torchrun():
        yield
        return
    gpu_count = torch.cuda.device_count() if arguments.device in ("auto", "cuda") else 0
    if gpu_count:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpu_count)
    # NCCL needs a GPU for each process. Ranks may be hours apart after one of them resumes.
    backend = "nccl" if gpu_count >= int(os.environ.get("LOCAL_WORLD_SIZE", "1")) else "gloo"
    distributed.init_process_group(backend, timeout=timedelta(days=1))
    yield
    distributed.barrier()
    distributed.destroy_process_group()


def _is_under_torchrun() -> bool:
    return "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ

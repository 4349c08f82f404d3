"""Child processes that are forked from a server, so that they need not import torch again."""

import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
from pathlib import Path

import torch

import dnnfl_fast

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch.distributed.run", "dnnfl_fast.cli.localize", __name__])
TORCHRUN_OPTIONS = ["--standalone", "--local-addr", "127.0.0.1"]
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


class ForkedProcess:
    """Calls `function(*arguments)` in a child process, with a subset of `Popen`'s interface.

    The child exits without finalizing the interpreter, so it runs no `atexit` handler.
    """

    def __init__(self, function, *arguments, environment=None):
        self._directory = tempfile.TemporaryDirectory()
        self._paths = [Path(self._directory.name, name) for name in ("stdout", "stderr")]
        environment = os.environ | ENVIRONMENT | (environment or {})
        self._process = _CONTEXT.Process(
            target=_run_child, args=(self._paths, environment, function, arguments)
        )
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def communicate(self):
        self._process.join()
        with self._directory:
            return tuple(path.read_text("utf-8") for path in self._paths)


def start_process(command, ranks=0, delay=0.0):
    """Start `dnnfl COMMAND`, under torchrun if `ranks` is given. `delay` is DNNFL_TEST_DELAY."""
    environment = {"DNNFL_TEST_DELAY": str(delay)}
    return ForkedProcess(_run_command, command, ranks, environment=environment)


def _run_child(paths, environment, function, arguments):
    torch.set_num_threads(1)
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for descriptor, path in enumerate(paths, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    function(*arguments)


def _run_command(command, ranks):
    script = str(Path(dnnfl_fast.__file__).with_name("__main__.py"))
    if ranks:
        from torch.distributed import run

        options = [f"--nproc-per-node={ranks}", "--start-method=fork", "--run-path"]
        run.main([*TORCHRUN_OPTIONS, *options, script, *command])
    else:
        sys.argv[1:] = command
        runpy.run_path(script, run_name="__main__")

"""Launching csrc/cuda/drivers.cu, compiled either into the extension or at run time by CuPy."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import numpy as np
import torch

from dnnfl_fast.errors import BackendError
from dnnfl_fast.kernels.arguments import (
    LANES,
    MAX_GRID_ROWS,
    TILE,
    WARP_CHANNELS,
    WARP_PIXELS,
    BitConvolutionJob,
    Count,
    Cover,
    Gate,
    Job,
    MarkJob,
    Pool,
    Scan,
    Score,
    encode_job,
)

NVRTC_OPTIONS = ("--std=c++17", "--fmad=false")
_THREADS = 256
_FORMAT_NAMES = ("float32", "float16", "bfloat16")
_FORM_NAMES = ("bits", "sections", "ids")
_ROWS_PER_PACKING_THREAD = 2


@dataclass
class Cuda:
    name: str
    launch: Callable[[str, bytes, int, int, int], None]
    """(kernel, arguments, grid columns, grid rows, stream), on the current device."""

    def run(self, kernel: str, job: Job, device: torch.device) -> None:
        columns, rows = compute_grid(kernel, job)
        if not columns * rows:  # CUDA refuses an empty grid.
            return
        with torch.cuda.device(device):
            stream = torch.cuda.current_stream(device).cuda_stream
            self.launch(get_entry_name(kernel, job), encode_job(job), columns, rows, stream)


@dataclass(frozen=True)
class _Stream:
    """A raw stream handle with the CUDA stream protocol, which `Stream.from_external` requires."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def get_entry_name(kernel: str, job: Job) -> str:
    """The name in drivers.cu of the kernel's variant for this job."""
    if isinstance(job, Scan | Pool | Gate | BitConvolutionJob):
        return f"{kernel}_{_FORMAT_NAMES[job.format]}"
    return f"{kernel}_{_FORM_NAMES[job.form]}" if isinstance(job, Cover) else kernel


def create_native_backend(core: ModuleType, device: torch.device) -> Cuda:
    if not hasattr(core, "launch"):
        raise BackendError("the extension was built without CUDA: reinstall with nvcc on PATH")
    with torch.cuda.device(device):
        if reason := core.get_launch_error():
            raise BackendError(f"the extension's CUDA kernels do not load ({reason})")
    return Cuda("native (CUDA)", core.launch)


def create_cupy_backend(device: torch.device) -> Cuda:
    try:
        import cupy
    except ImportError as error:
        major = (torch.version.cuda or "12").partition(".")[0]
        raise BackendError(f"CuPy does not load: pip install cupy-cuda{major}x") from error
    module = cupy.RawModule(code=read_source(), options=NVRTC_OPTIONS)
    function = functools.cache(module.get_function)
    try:
        with cupy.cuda.Device(device.index):
            module.compile()
    except Exception as error:  # CuPy's own, for a missing NVRTC or an old driver, share no base.
        reason = str(error).strip().partition("\n")[0]
        raise BackendError(f"CuPy cannot compile the kernels ({reason})") from error

    def launch(kernel: str, arguments: bytes, columns: int, rows: int, stream: int) -> None:
        # CuPy passes a NumPy array of one element by value.
        by_value = np.frombuffer(arguments, dtype=[("job", np.uint8, len(arguments))])
        with cupy.cuda.Device(device.index), cupy.cuda.Stream.from_external(_Stream(stream)):
            function(f"dnnfl_{kernel}")((columns, rows), (_THREADS,), (by_value,))

    return Cuda("cupy", launch)


def read_source() -> str:
    """drivers.cu with its headers written in, since CuPy's cache ignores included files."""
    package = Path(__file__).parents[1]
    installed = package / "csrc"
    seen: set[Path] = set()

    def expand(file: Path) -> str:
        if file in seen:
            return ""
        seen.add(file)
        text = file.read_text(encoding="utf-8").replace("#pragma once\n", "")
        return re.sub(r'#include "(.+)"', lambda m: expand((file.parent / m[1]).resolve()), text)

    return expand(
        (installed if installed.is_dir() else package.parent / "csrc") / "cuda/drivers.cu"
    )


def compute_grid(kernel: str, job: Job) -> tuple[int, int]:
    """The columns and rows of blocks."""
    thread_count, rows = _count_threads(kernel, job)
    return -(-thread_count // _THREADS), min(rows, MAX_GRID_ROWS)


def _count_threads(kernel: str, job: Job) -> tuple[int, int]:
    """Threads along a row, and rows of blocks, as the kernels divide their work."""
    if isinstance(job, Pool):
        return job.out_height * job.out_width * job.loads, job.rows
    if isinstance(job, BitConvolutionJob):
        tile_count = -(-job.layer.out_height * job.layer.out_width // WARP_PIXELS)
        return tile_count * job.layer.out_channels // WARP_CHANNELS * 32, job.layer.images
    if isinstance(job, Gate):
        return -(-job.size // TILE) * LANES, 1
    if isinstance(job, MarkJob):
        return job.layers * 32 if kernel == "top" else job.neurons, job.rows
    if isinstance(job, Cover):
        one_block = kernel == "greedy" or _FORM_NAMES[job.form] == "ids"
        return _THREADS if one_block else job.columns, 1
    if isinstance(job, Count):
        return job.tiles * LANES // 4, 1
    if isinstance(job, Score):
        return job.span_count * 32, 1
    assert isinstance(job, Scan), f"{kernel} has no CUDA driver"
    if kernel == "pack":
        lanes_per_thread = 4 if job.format == 0 else 8
        return job.tasks * LANES // lanes_per_thread, -(-job.rows // _ROWS_PER_PACKING_THREAD)
    return job.tasks * _THREADS, job.rows

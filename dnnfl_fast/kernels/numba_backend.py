"""Runs the Numba kernels where the extension is absent.

Numba's own threading layer resets torch's thread count and is not fork-safe, so the kernels are
serial, release the GIL, and run on threads that end with the call.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch

from dnnfl_fast.kernels import numba_coverage, numba_kernels
from dnnfl_fast.kernels.arguments import TILE, Count, Cover, Gate, Job, MarkJob, Scan, Score

# Below this many elements, starting threads costs more than it saves.
_PARALLEL_ELEMENTS = 1 << 23


class Numba:
    name = "numba"

    def run(self, kernel: str, job: Job, device: torch.device) -> None:
        function = getattr(
            numba_coverage if isinstance(job, MarkJob | Cover) else numba_kernels, kernel
        )
        work: list[tuple[Callable[[int, int], None], int]] = []
        if isinstance(job, Scan):
            word = np.uint32 if job.format == 0 else np.uint16
            header = job._replace(sources=0)  # type: ignore[arg-type]  # Numba takes no lists.
            elements = 0
            for source in job.sources:
                size = source.channels * source.positions
                tasks = job.rows * (-(-size // TILE) if kernel == "pack" else 1)
                work.append((partial(function, header, source, word), tasks))
                elements += job.rows * size
        elif isinstance(job, Gate):
            word = np.uint32 if job.format == 0 else np.uint16
            work.append((partial(function, job, word), -(-job.size // TILE)))
            elements = job.size
        elif isinstance(job, MarkJob):
            work.append((partial(function, job), job.rows))
            elements = job.rows * job.neurons
        elif isinstance(job, Cover):
            work.append((partial(function, job, (np.int64, np.int16, np.int32)[job.form]), 1))
            elements = 0
        else:
            assert isinstance(job, Count | Score), f"{kernel} has no Numba twin"
            tasks = job.tiles if isinstance(job, Count) else job.span_count
            work.append((partial(function, job), tasks))
            elements = 4 * tasks * TILE
        parts = torch.get_num_threads() if elements >= _PARALLEL_ELEMENTS else 1

        def run_part(part: int) -> None:
            for body, tasks in work:
                body(tasks * part // parts, tasks * (part + 1) // parts)

        with ThreadPoolExecutor(parts) as pool:
            others = pool.map(run_part, range(1, parts))
            run_part(0)
            list(others)

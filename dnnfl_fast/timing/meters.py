"""Measuring the time and the memory of calls, on a CPU or a GPU."""

import gc
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch

Workload = Callable[[], AbstractContextManager[Callable[[], object]]]
"""Sets up outside the timed region, and yields the function to time."""

_ROUND_COUNT = 3


def create_workload(function: Callable[[], object]) -> Workload:
    """Return a workload that needs no set-up."""
    return lambda: nullcontext(function)


def measure_seconds(function: Callable[[], object], call_count: int = 1) -> float:
    """Return the mean wall time of `function()`, including the GPU work that it queues."""
    _wait_for_device()
    start = time.perf_counter()
    for _ in range(call_count):
        function()
    _wait_for_device()
    return (time.perf_counter() - start) / call_count


def measure_interleaved(workloads: Mapping[str, Workload], seconds: float) -> dict[str, float]:
    """Return each workload's median time per call. They alternate, so noise affects all alike.

    Args:
        workloads: By name, already warmed up.
        seconds: About how long each one runs in all.
    """
    times: dict[str, list[float]] = {name: [] for name in workloads}
    for _, (name, workload) in itertools.product(range(_ROUND_COUNT), workloads.items()):
        with workload() as function:
            samples = times[name] or [measure_seconds(function)]
            call_count = int(seconds / _ROUND_COUNT / samples[-1])
            # A call that outlasts a round is its own sample; otherwise the first only calibrates.
            if call_count or times[name]:
                samples = [*times[name], measure_seconds(function, max(1, call_count))]
            times[name] = samples
    return {name: statistics.median(samples) for name, samples in times.items()}


def measure_stream(row_counts: Iterator[int], seconds: float, min_batch_count: int) -> float:
    """Return the rows per second of an endless iterator, after a warm-up that is as long.

    Args:
        row_counts: Does the work of one batch for each item, and yields its number of rows.
        seconds: The minimum duration.
        min_batch_count: The minimum number of batches.
    """

    def measure_rate(min_batch_count: int) -> float:
        start, row_count, batch_count = time.perf_counter(), 0, 0
        while batch_count < min_batch_count or time.perf_counter() - start < seconds:
            row_count += next(row_counts)
            batch_count += 1
        _wait_for_device()
        return row_count / (time.perf_counter() - start)

    measure_rate(1)
    return measure_rate(min_batch_count)


def measure_peak_bytes[T](function: Callable[[], T], device: torch.device) -> tuple[T, int]:
    """Return `function()`, and the peak size of the tensors that it allocated on `device`."""
    # Otherwise a collection during `function` frees earlier tensors, and lowers the peak.
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        initial_bytes = torch.cuda.memory_allocated(device)
        result = function()
        return result, torch.cuda.max_memory_allocated(device) - initial_bytes
    # Otherwise torch's profiler logs its start and its stop to standard error.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    # The resident set never shrinks to its earlier size, so it cannot separate two measurements.
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        result = function()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    sizes = (event.nbytes() for event in events if event.name() == "[memory]")
    return result, max(itertools.accumulate(sizes, initial=0))


def _wait_for_device() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()

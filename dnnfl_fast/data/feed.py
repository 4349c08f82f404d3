"""Worker processes, prefetching, and host-to-device copies that overlap the forward pass."""

import itertools
import os
import sys
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from dnnfl_fast.data.batches import Batch


def _count_cores() -> int:
    """Count the usable cores, divided among the local torchrun processes."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def count_spare_workers(device: torch.device | None) -> int:
    """Return the default number of decoding processes, which on a CPU compete with the model."""
    return min(_count_cores(), 16) if device and device.type == "cuda" else _count_cores() // 8


class _FunctionDataset[Item](Dataset[list[Item]]):
    def __init__(self, read: Callable[[Sequence[int]], list[Item]]) -> None:
        self._read = read

    def __getitem__(self, rows: Sequence[int]) -> list[Item]:
        return self._read(rows)


def read_in_workers[Item](
    read: Callable[[Sequence[int]], list[Item]], rows: Sequence[int], batch_size: int, workers: int
) -> Iterator[Item]:
    """Yield the items of `read(part)` for each `batch_size` of `rows`, in order."""
    parts = [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
    # Workers that are not forked would import the user's script again.
    workers = min(workers, len(parts)) if sys.platform == "linux" and len(parts) > 2 else 0
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        loader = iter(
            DataLoader(
                _FunctionDataset(read),
                batch_size=None,
                sampler=parts,
                num_workers=workers,
                multiprocessing_context="fork" if workers else None,
                collate_fn=list,
                generator=torch.Generator(),  # Does not advance the global generator.
            )
        )
    return itertools.chain.from_iterable(loader)


def read_ahead(batches: Iterator[Batch], device: torch.device) -> Generator[Batch, None, None]:
    """Prefetch one batch in a background thread, and pin it if `device` is a GPU."""
    if device.type == "cpu" and torch.get_num_threads() >= _count_cores():
        # With no core to spare, a reader would stall the model's threads at every barrier.
        yield from batches
        return
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def read_batch() -> Batch | None:
        if stream is None:
            return next(batches, None)
        with torch.cuda.device(device), torch.cuda.stream(stream):
            batch = next(batches, None)
            return None if batch is None else batch.map(_pin_tensor)

    with ThreadPoolExecutor(1, "dnnfl-read") as reader:
        future = reader.submit(read_batch)
        while (batch := future.result()) is not None:
            future = reader.submit(read_batch)
            yield batch


def _pin_tensor(tensor: Tensor) -> Tensor:
    if not tensor.is_cpu or (tensor.is_pinned() and tensor.is_contiguous()):
        return tensor
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)


class DeviceTransfer:
    """Copies batches to a device, and converts 8-bit pixels to the model's inputs there."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._in_flight: deque[torch.Event] = deque()

    def __call__(self, batch: Batch) -> Batch:
        if self._copy_stream is None:
            return batch.map(lambda tensor: tensor.to(self._device)).decode_pixels()
        compute_stream = torch.cuda.current_stream(self._device)
        # The host may queue one batch ahead of the GPU; more would only hold memory.
        self._in_flight.append(compute_stream.record_event())
        if len(self._in_flight) > 1:
            self._in_flight.popleft().synchronize()

        def move_tensor(tensor: Tensor) -> Tensor:
            if tensor.is_cuda:
                return tensor.to(self._device)
            with torch.cuda.stream(self._copy_stream):
                moved = tensor.to(self._device, non_blocking=True)
            moved.record_stream(compute_stream)
            return moved

        batch = batch.map(move_tensor)
        compute_stream.wait_stream(self._copy_stream)
        return batch.decode_pixels()

"""Sampling the failing tests of a run, for the report."""

import heapq
import math
import zlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dnnfl_fast import kernels
from dnnfl_fast.graph import Site
from dnnfl_fast.oracles import Oracle
from dnnfl_fast.runtime.executor import Observer
from dnnfl_fast.spectra import Observation
from dnnfl_fast.spectra.confusions import UNKNOWN, Confusion
from dnnfl_fast.trees import Tensors, get_tensors, map_tensors

_MAX_FAILURE_COUNT = 128
_MAX_BYTE_COUNT = 1 << 26
# Fibonacci hashing (2 ** 32 / golden ratio): positions with low hashes are spread evenly.
_HASH_MULTIPLIER = 2654435769


@dataclass(frozen=True, eq=False)
class Failure:
    confusion: Confusion
    position: int
    inputs: list[Tensors]
    """The input as the model takes it and, under a relation, its follow-up."""

    @property
    def byte_count(self) -> int:
        return sum(tensor.nbytes for each in self.inputs for tensor in get_tensors(each))


class OracleResults(NamedTuple):
    """A batch of tests under one oracle."""

    oracle: str
    positions: Tensor
    inputs: list[Tensors]
    tests: Tensor
    """As `Confusions.add` takes them."""


class FailureSampler:
    """Keeps a uniform sample of the failures: at most 128, and 64 MB of inputs."""

    def __init__(self, keep: bool) -> None:
        self.sites: Mapping[str, Site] = {}
        self.runner: Callable[[Tensors, Observer], Tensors] | None = None
        """The run's executor, which observes `sites`."""
        self._heap: list[tuple[int, int, Failure]] = []
        self._byte_count = 0
        self._hash_limit = math.inf if keep else 0
        self._pending: deque[tuple[OracleResults, torch.Event | None]] = deque()

    def add_batch(self, results: OracleResults) -> None:
        """Queue `results` without synchronizing, and sample the batches that reached the host."""
        if not self._hash_limit:
            return
        device = results.tests.device
        results = results._replace(tests=results.tests.to("cpu", non_blocking=True))
        event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
        self._pending.append((results, event))
        while self._pending and ((event := self._pending[0][1]) is None or event.query()):
            self._sample_batch(*self._pending.popleft())

    def list_failures(self) -> list[Failure]:
        """The sample, in an order whose every prefix is a uniform sample too."""
        while self._pending:
            self._sample_batch(*self._pending.popleft())
        return [entry[-1] for entry in sorted(self._heap, reverse=True)]

    def _sample_batch(self, results: OracleResults, event: torch.Event | None) -> None:
        if event:
            event.synchronize()
        failed, expected, predicted = results.tests.numpy()
        positions = results.positions.cpu().numpy()
        salt = zlib.crc32(ascii(results.oracle).encode())
        hashes = hash_indices(results.positions.cpu(), salt).numpy()
        rows = np.flatnonzero(failed & (hashes < self._hash_limit))
        for row in rows[hashes[rows].argsort()].tolist():
            if hashes[row] >= self._hash_limit:
                break
            confusion = Confusion(results.oracle, int(expected[row]), int(predicted[row]))
            inputs = [map_tensors(Tensor.clone, each[row]) for each in results.inputs]
            failure = Failure(confusion, int(positions[row]), inputs)
            heapq.heappush(self._heap, (-int(hashes[row]), id(failure), failure))
            self._byte_count += failure.byte_count
            while len(self._heap) > _MAX_FAILURE_COUNT or self._byte_count > _MAX_BYTE_COUNT:
                negated_hash, _, dropped = heapq.heappop(self._heap)
                self._hash_limit = -negated_hash
                self._byte_count -= dropped.byte_count


def hash_indices(indices: Tensor, salt: int = 0) -> Tensor:
    """Return 32-bit hashes, which are distinct for distinct indices below 2 ** 31."""
    return (indices * _HASH_MULTIPLIER + salt) & 0xFFFFFFFF


def compute_confusions(oracle: Oracle, runs: Sequence[Observation], outcomes: Tensor) -> Tensor:
    """The failure flags, expected classes and predicted classes, as `Confusions.add` takes them.

    Args:
        oracle: The oracle whose last call of `compute_outcomes` returned `outcomes`.
        runs: The observations of the inputs and, under a relation, of their follow-ups.
        outcomes: One per input.
    """
    failed = outcomes == kernels.FAILED
    for run in runs:
        failed &= run.flags.amax(1) == 0
    expected = oracle.get_expected_classes(oracle.latest_targets)
    predicted = oracle.task.predict_classes(runs[-1].outputs) if oracle.task else None
    classes = [
        torch.full_like(failed, UNKNOWN, dtype=torch.int64) if each is None else each
        for each in (expected, predicted)
    ]
    return torch.stack([failed, *classes])

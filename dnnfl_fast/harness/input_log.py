"""Each test's result, and the channel means of the failing tests and of some passing ones."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dnnfl_fast import kernels
from dnnfl_fast.graph import Site
from dnnfl_fast.harness.failures import hash_indices
from dnnfl_fast.harness.records import INDICES, RecordTable
from dnnfl_fast.harness.state import State
from dnnfl_fast.oracles import Labels, Oracle, Reference
from dnnfl_fast.oracles.base import mark_excluded
from dnnfl_fast.runtime.transfers import upload_tensor
from dnnfl_fast.spectra import Layout, Observation
from dnnfl_fast.spectra.confusions import UNKNOWN
from dnnfl_fast.spectra.observation import ByChannel
from dnnfl_fast.tasks.scores import ScoreTask
from dnnfl_fast.trees import Tensors

STATE_NAME = "input_log"
"""In a checkpoint."""
_MAX_SITE_COUNT, _MAX_CHANNEL_COUNT = 6, 4096
_PASSING_SAMPLE_SIZE, _MAX_FAILURE_COUNT = 2048, 1 << 16
_MAX_FAILURE_ELEMENTS = 1 << 26
"""Over all oracles: 128 MB."""
_MAX_PENDING_BYTES = 1 << 25
_CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class OracleRecords:
    """One oracle's tests, on the CPU, with a row per input in data order."""

    indices: Tensor
    """In the data."""
    outcomes: Tensor
    """`PASSED`, `FAILED` or `EXCLUDED`."""
    expected: Tensor
    """As in `Confusion`."""
    predicted: Tensor
    losses: Tensor
    """NaN if the oracle defines no loss."""
    confidences: Tensor
    """The probability of the predicted class; NaN if there is none."""

    @property
    def is_failed(self) -> Tensor:
        return self.outcomes == kernels.FAILED

    def find_rows(self, indices: Tensor) -> Tensor:
        """Return the row of each of `indices`, which must have been tested."""
        return torch.searchsorted(self.indices, indices.contiguous())


class SumObservation(ByChannel):
    """Each channel's Σx."""

    def scan(self, reads: list[kernels.Read], data: Tensor, flags: Tensor) -> None:
        kernels.sum_channels(reads, data, flags)

    def compute_means(self, mask: Tensor | None, token_axes: Mapping[str, int]) -> Tensor:
        """Return (rows, channels) in bfloat16. The arguments are those of `exclude_padding`."""
        divisors = _repeat_counts(tuple(self.positions), tuple(self.layout.sizes), self.data.device)
        means = self.data / divisors
        if mask is not None:
            fractions = (mask != 0).sum(1, keepdim=True).clamp(min=1) / mask.shape[1]
            for name, part in self.layout.split(means).items():
                part /= fractions if name in token_axes else 1
        return means.bfloat16()


class FeatureSample:
    """The rows whose input indices have the lowest hashes, whatever order they arrive in."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._hash_limit = capacity, 1 << 32
        self._parts: list[tuple[Tensor, Tensor]] = []
        self._row_count = 0

    def add_rows(
        self, indices: Tensor, features: Tensor, is_selected: Tensor | bool = True
    ) -> None:
        is_kept = (hash_indices(indices) <= self._hash_limit) & is_selected
        self._parts.append((indices[is_kept], features[is_kept].cpu()))
        self._row_count += len(self._parts[-1][0])
        if self._row_count > 1.25 * self._capacity:
            self.get_rows()

    def get_rows(self) -> tuple[Tensor, Tensor]:
        """Return the indices and the features, in an order whose every prefix is a sample too."""
        if not self._parts:
            return torch.zeros(0, dtype=torch.int64, device=_CPU), torch.zeros(0, 0, device=_CPU)
        indices, features = map(torch.cat, zip(*self._parts, strict=True))
        self._parts.clear()
        hashes, order = hash_indices(indices).sort()
        if len(order) > self._capacity:
            order, self._hash_limit = order[: self._capacity], int(hashes[self._capacity - 1])
        self._parts, self._row_count = [(indices[order], features[order])], len(order)
        return self._parts[0]


class InputLog:
    """A mergeable accumulator. Batches wait on their device, so it rarely synchronizes.

    Args:
        oracle_names: The run's oracles.
        sites: The observed sites. Channel means are kept for a few, at even depths.
    """

    def __init__(self, oracle_names: Sequence[str], sites: Sequence[Site] = ()) -> None:
        self.sites = _select_feature_sites(sites)
        self.layout = Layout({site.name: (site.channels,) for site in self.sites})
        width = max(1, self.layout.starts[-1] * len(oracle_names))
        capacity = min(_MAX_FAILURE_COUNT, max(1, _MAX_FAILURE_ELEMENTS // width))
        sizes = {kernels.PASSED: _PASSING_SAMPLE_SIZE, kernels.FAILED: capacity}
        self._samples = {
            name: {outcome: FeatureSample(size) for outcome, size in sizes.items()}
            for name in oracle_names
        }
        self._tables = {name: RecordTable(_CPU) for name in oracle_names}
        self._pending: dict[str, list[list[Tensor]]] = {}
        self._pending_bytes = 0
        self._records: dict[str, OracleRecords] | None = None

    def observe(self, rows: int, device: torch.device) -> SumObservation | None:
        """Create the observation of `sites` for one run, if there are any."""
        axes = {site.name: site.axis for site in self.sites}
        return SumObservation(self.layout, rows, device, axes) if axes else None

    def add_batch(self, oracle: str, indices: Tensor, columns: Sequence[Tensor]) -> None:
        """Add tests, as `describe_tests` returns them."""
        self._pending.setdefault(oracle, []).append([indices, *columns])
        self._pending_bytes += sum(column.nbytes for column in columns)
        if self._pending_bytes >= _MAX_PENDING_BYTES:
            self._flush_pending()

    def get_records(self) -> dict[str, OracleRecords]:
        """Return each oracle's records. No batch may be added afterwards."""
        if self._records is None:
            self._flush_pending()
            tables = {name: table.pop_columns() for name, table in self._tables.items()}
            self._records = {
                name: OracleRecords(table[INDICES], *table["classes"].T.long(), *table["scores"].T)
                for name, table in tables.items()
                if table
            }
        return self._records

    def get_features(self, oracle: str, outcome: int) -> tuple[Tensor, Tensor]:
        """Return `FeatureSample.get_rows` for the tests that `PASSED`, or that `FAILED`."""
        self._flush_pending()
        return self._samples[oracle][outcome].get_rows()

    def export_state(self) -> State:
        self._flush_pending()
        tensors: dict[str, Tensor] = {}
        for number, (name, table) in enumerate(self._tables.items()):
            tensors |= {f"{number}/records/{k}": v for k, v in table.export_state()[1].items()}
            for outcome, sample in self._samples[name].items():
                indices, features = sample.get_rows()
                if len(indices):
                    tensors[f"{number}/{outcome}/{INDICES}"] = indices
                    tensors[f"{number}/{outcome}/features"] = features
        return {"sites": self.layout.names}, tensors

    def merge_state(self, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        def select_tensors(prefix: str) -> dict[str, Tensor]:
            return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

        for number, (name, table) in enumerate(self._tables.items()):
            table.merge_state({}, select_tensors(f"{number}/records/"))
            for outcome, sample in self._samples[name].items():
                # Another method may have written the checkpoint, with no sites.
                saved = select_tensors(f"{number}/{outcome}/")
                if saved and header["sites"] == self.layout.names:
                    sample.add_rows(saved[INDICES], saved["features"])

    def _flush_pending(self) -> None:
        for name, batches in self._pending.items():
            columns = [torch.cat(column) for column in zip(*batches, strict=True)]
            (indices, classes, scores), features = map(Tensor.cpu, columns[:3]), columns[3:]
            self._tables[name].append(indices, {"classes": classes, "scores": scores})
            for outcome, sample in self._samples[name].items() if features else ():
                sample.add_rows(indices, features[0], classes[:, 0] == outcome)
        self._pending, self._pending_bytes = {}, 0


def describe_tests(
    oracle: Oracle,
    inputs: Tensors,
    runs: Sequence[Observation],
    outcomes: Tensor,
    confusions: Tensor,
) -> list[Tensor]:
    """Return the integer and the floating-point columns of `OracleRecords`.

    Args:
        oracle: The oracle whose last call of `compute_outcomes` returned `outcomes`.
        inputs: The inputs of the last of `runs`.
        runs: The observations of the inputs and, under a relation, of their follow-ups.
        outcomes: One per input.
        confusions: From `compute_confusions`.
    """
    task, targets, outputs = oracle.task, oracle.latest_targets, runs[-1].outputs
    for run in runs:
        outcomes = mark_excluded(outcomes, run.flags.amax(1) > 0)
    losses = confidences = torch.full((len(outcomes),), torch.nan, device=outcomes.device)
    if isinstance(oracle, Labels | Reference):
        losses = oracle.compute_loss(inputs, outputs, targets)
    elif task and (classes := oracle.get_expected_classes(targets)) is not None:
        losses = task.compute_loss(outputs, classes.clamp(min=0))
    if oracle.requires_task and isinstance(task, ScoreTask) and task.predicts_class:
        confidences = task.compute_loss(outputs, confusions[2]).neg().exp()
    predicted = confusions[2].masked_fill(runs[-1].flags[:, -1] > 0, UNKNOWN)
    integers = torch.stack([outcomes.long(), confusions[1], predicted], 1).int()
    return [integers, torch.stack([losses.float(), confidences.float()], 1).detach()]


@functools.lru_cache(maxsize=16)
def _repeat_counts(counts: tuple[int, ...], sizes: tuple[int, ...], device: torch.device) -> Tensor:
    return upload_tensor(torch.from_numpy(np.repeat(counts, sizes).clip(min=1)), device)


def _select_feature_sites(sites: Sequence[Site]) -> list[Site]:
    """Select every n-th site from the last one, with the smallest n that meets the limits."""
    sites = [site for site in sites if site.channels <= 2 * _MAX_CHANNEL_COUNT]
    for stride in range(1, len(sites)):
        selected = sites[::-stride][::-1]
        channel_count = sum(site.channels for site in selected)
        if len(selected) <= _MAX_SITE_COUNT and channel_count <= _MAX_CHANNEL_COUNT:
            return selected
    return sites[-1:]

"""Which runs and inputs an accumulator has counted, so that a merge counts none twice."""

import base64
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from dnnfl_fast.runtime.transfers import upload_tensor

MAX_HASH_COUNT = 1 << 16
MAX_HASHED_ELEMENTS = 512
MAX_SHARED_FRACTION = 0.1
"""Separate parts of a real data set have a few inputs in common, so some overlap is accepted."""
_INTEGER_TYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class DataIdentity:
    """The IDs of the counted runs, and the MAX_HASH_COUNT smallest hashes of their inputs.

    The hashes are a bottom-k sketch: complete for a small data set, a uniform sample of a large
    one, and independent of the inputs' order, batch size and number of processes.
    """

    def __init__(self) -> None:
        self.run_ids: set[str] = set()
        self._hashes: NDArray[np.int64] = np.empty(0, np.int64)
        self._pending: list[Tensor] = []
        self._pending_count = 0

    def add_inputs(self, inputs: Tensor) -> None:
        """Hash a batch on its own device. The hashes are transferred in bulk, later."""
        if inputs.numel():
            self._pending.append(compute_input_hashes(inputs))
            self._pending_count += len(inputs)
        if self._pending_count > 4 * MAX_HASH_COUNT:
            self.get_hashes()

    def finish_run(self) -> None:
        """Derive the ID of a completed run from its inputs, so that a rerun has the same ID."""
        if len(hashes := self.get_hashes()):
            self.run_ids.add(xxhash.xxh3_128_hexdigest(hashes.tobytes()))

    def get_hashes(self) -> NDArray[np.int64]:
        """Return the sketch, sorted and without duplicates."""
        if self._pending:
            self._insert_hashes(torch.cat(self._pending).cpu().numpy())
            self._pending, self._pending_count = [], 0
        return self._hashes

    def describe_overlap(self, other: "DataIdentity") -> str | None:
        """Return the evidence that both have counted the same inputs, or None."""
        if self.run_ids & other.run_ids:
            return "both contain the same run, or runs over the same inputs"
        sketches = self.get_hashes(), other.get_hashes()
        # Above a full sketch's largest hash, absence from the sketch proves nothing.
        if limits := [sketch[-1] for sketch in sketches if len(sketch) == MAX_HASH_COUNT]:
            sketches = (
                sketches[0][sketches[0] <= min(limits)],
                sketches[1][sketches[1] <= min(limits)],
            )
        shared_count = len(np.intersect1d(*sketches, assume_unique=True))
        smaller_count = min(map(len, sketches))
        if shared_count > MAX_SHARED_FRACTION * smaller_count:
            return f"{shared_count / smaller_count:.0%} of the smaller one's inputs are in both"
        return None

    def merge(self, other: "DataIdentity") -> None:
        self.run_ids |= other.run_ids
        self._insert_hashes(other.get_hashes())

    def to_json(self) -> dict[str, Any]:
        encoded = base64.b64encode(self.get_hashes().astype("<i8").tobytes()).decode()
        return {"run_ids": sorted(self.run_ids), "input_hashes": encoded}

    @classmethod
    def from_json(cls, record: Mapping[str, Any] | None) -> "DataIdentity":
        """Return an empty identity if `record` is None, as it is in files that predate it."""
        identity = cls()
        if record:
            identity.run_ids = set(record["run_ids"])
            identity._insert_hashes(np.frombuffer(base64.b64decode(record["input_hashes"]), "<i8"))
        return identity

    def _insert_hashes(self, hashes: NDArray[np.int64]) -> None:
        if len(hashes):
            ordered = np.sort(np.concatenate([self._hashes, hashes]))
            self._hashes = ordered[np.r_[True, ordered[1:] != ordered[:-1]]][:MAX_HASH_COUNT]


def compute_input_hashes(inputs: Tensor) -> Tensor:
    """Return one int64 per input: a multilinear hash of at most MAX_HASHED_ELEMENTS elements.

    Saved files hold these values, so the formula is part of the file format.
    """
    words = inputs.view(_INTEGER_TYPES[inputs.element_size()])
    if not words.is_cpu:
        rows = words.flatten(1)
        stride, _ = _get_hash_parameters(rows.shape[1])
        return (rows[:, ::stride] * _upload_multipliers(rows.shape[1], rows.device)).sum(1)
    # NumPy has less overhead per call, and needs no int64 copy of the batch.
    array = words.numpy()
    array = array.reshape(len(array), -1)
    stride, multipliers = _get_hash_parameters(array.shape[1])
    return torch.from_numpy(np.einsum("ij,j->i", array[:, ::stride], multipliers))


@functools.lru_cache(maxsize=32)
def _get_hash_parameters(element_count: int) -> tuple[int, NDArray[np.int64]]:
    """Return the sampling stride, and an odd multiplier for each sampled element."""
    stride = -(-element_count // MAX_HASHED_ELEMENTS)
    # A stride with a factor of the size would sample only one channel or a few columns.
    while math.gcd(stride, element_count) > 1:
        stride += 1
    indices = range(-(-element_count // stride))
    digests = b"".join(xxhash.xxh3_64_digest(str(index).encode()) for index in indices)
    return stride, np.frombuffer(digests, "<i8") | 1


@functools.lru_cache(maxsize=32)
def _upload_multipliers(element_count: int, device: torch.device) -> Tensor:
    return upload_tensor(torch.from_numpy(_get_hash_parameters(element_count)[1]), device)

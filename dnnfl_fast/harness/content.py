"""Digests of the inputs and labels that a checkpoint has counted."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import xxhash

from dnnfl_fast.data import Batch
from dnnfl_fast.data.boxes import remove_padding
from dnnfl_fast.fingerprint import fingerprint, view_as_bytes
from dnnfl_fast.trees import serialize_rows


@runtime_checkable
class DigestibleSource(Protocol):
    """A source that can digest its content without producing batches, such as image files."""

    def compute_content_digest(self, rows: range) -> str: ...


class SegmentDigest:
    """Asks the source, at each checkpoint, for a digest of the rows since the previous one."""

    def __init__(self, source: DigestibleSource, rows: range, stops: Sequence[int] = ()) -> None:
        self._source, self._rows = source, rows
        self._digest = ""
        self.stops: list[int] = []
        """Where each segment ends. Equal content gives equal digests only for equal stops."""
        for stop in stops:
            self.compute_digest(stop)

    def compute_digest(self, stop: int) -> str:
        """Return the digest of the first `stop` rows. `stop` must not decrease between calls."""
        start = self.stops[-1] if self.stops else 0
        if stop > start:
            segment = self._source.compute_content_digest(self._rows[start:stop])
            self._digest = fingerprint(self._digest, segment)
            self.stops.append(stop)
        return self._digest


class BatchDigest:
    """Rolls over the batches as they are read. The result is independent of the batch size."""

    def __init__(self) -> None:
        self._digests = xxhash.xxh3_128(), xxhash.xxh3_128()

    def add_batch(self, batch: Batch) -> None:
        labels = remove_padding(batch.labels)
        for digest, value in zip(self._digests, (batch.inputs, labels), strict=True):
            if value is not None and (tensor := serialize_rows(value)).numel():
                digest.update(view_as_bytes(tensor))

    def compute_digest(self) -> str:
        return fingerprint([digest.hexdigest() for digest in self._digests])

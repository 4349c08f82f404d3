"""The inputs that searches start from."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from dnnfl_fast.data import Batch, Shard
from dnnfl_fast.errors import InputError
from dnnfl_fast.fingerprint import fingerprint
from dnnfl_fast.generate.pixels import convert_to_pixels, require_tensor, round_to_8_bits
from dnnfl_fast.generate.subject import Subject

MISCLASSIFIED, DISPUTED, OTHER_SHAPE = "misclassified", "disputed", "of another shape"


@dataclass(frozen=True, eq=False)
class Originals:
    """Inputs that every model classifies correctly."""

    pixels: Tensor
    positions: Tensor
    labels: Tensor
    scores: Tensor
    """Log-probabilities, inputs × models × classes."""

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, rows: slice | Tensor) -> "Originals":
        return Originals(*(getattr(self, field.name)[rows] for field in fields(self)))

    def __add__(self, other: "Originals") -> "Originals":
        names = [field.name for field in fields(self)]
        return Originals(*(torch.cat([getattr(self, n), getattr(other, n)]) for n in names))

    def create_generators(self, seed: int) -> list[torch.Generator]:
        """Return one generator per original, so that a search is independent of its batch."""
        seeds = (int(fingerprint(int(seed), index)[:15], 16) for index in self.positions.tolist())
        return [torch.Generator().manual_seed(original_seed) for original_seed in seeds]


class OriginalSelector:
    """Selects `count` evenly spaced inputs, and queries each once to exclude the failing ones."""

    def __init__(self, subject: Subject, count: int | None, eight_bit: bool) -> None:
        self._subject, self._count, self._eight_bit = subject, count, eight_bit
        size = subject.harness.source.size
        self.planned: int | None = min(size, count) if size and count else size or count
        self.queries = 0
        self.left_out: Counter[str] = Counter()

    def iterate_groups(self, size: int) -> Iterator[Originals]:
        pending = None
        for batch in self._iterate_batches():
            if (new := self._select_passing(batch)) is not None:
                pending = pending + new if pending else new
            while pending and len(pending) >= size:
                yield pending[:size]
                pending = pending[size:]
        if pending:
            yield pending

    def _iterate_batches(self) -> Iterator[Batch]:
        harness, count = self._subject.harness, self._count
        size = harness.source.size
        stride = max(1, size // count) if size and count else 1
        read_count = -(-size // stride) if size else count
        shard, batch_size = Shard(0, stride), harness.settings.batch_size
        for batch in harness.source.read_batches(shard, batch_size, self._subject.check_batch):
            harness.skipped += batch.skipped
            if not len(batch):
                continue
            assert batch.positions is not None
            read_indices = batch.positions // stride
            if count and read_count:
                is_selected = (read_indices * count % read_count < count) & (
                    read_indices < read_count
                )
                batch = batch.map(lambda tensor: tensor[is_selected.to(tensor.device)])  # noqa: B023
            if len(batch):
                yield batch.map(lambda tensor: tensor.to(harness.device)).decode_pixels()
            if size is None and count and read_indices[-1] + 1 >= count:
                return

    def _select_passing(self, batch: Batch) -> Originals | None:
        harness = self._subject.harness
        if (inputs := require_tensor(batch.inputs)).shape[1:] != self._subject.shape:
            self.left_out[OTHER_SHAPE] += len(batch)
            return None
        pixels = convert_to_pixels(inputs, harness.normalization)
        pixels = round_to_8_bits(pixels) if self._eight_bit else pixels
        scores = self._subject.query_originals(pixels).transpose(0, 1)
        self.queries += len(pixels)
        assert batch.positions is not None
        for position in itertools.islice(batch.positions[scores.isnan().flatten(1).any(1)], 1):
            raise InputError(
                f"input {harness.source.get_input_name(int(position))} gives scores that are "
                "not finite: "
                "dnnfl localize finds the layer that produces them"
            )
        predictions = scores.argmax(2)
        labels = (
            predictions[:, 0]
            if batch.labels is None
            else require_tensor(batch.labels).flatten().long()
        )
        is_correct, is_unanimous = (
            predictions[:, 0] == labels,
            (predictions == labels[:, None]).all(1),
        )
        self.left_out += {
            MISCLASSIFIED: int((~is_correct).sum()),
            DISPUTED: int((is_correct & ~is_unanimous).sum()),
        }
        return Originals(pixels, batch.positions, labels, scores)[is_unanimous]

"""Failing tests, counted by oracle and by the classes that they confuse."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

UNKNOWN = -1
"""The class index used when the oracle or the model provides no class."""
_MAX_GROUP_COUNT = 50_000
_MAX_PENDING_BATCHES = 256


class Confusion(NamedTuple):
    oracle: str
    expected: int
    """The label, the reference's class, or under a relation the class before the change."""
    predicted: int


class Confusions:
    """Exact up to 50,000 groups. Above that the rarest are dropped: counts are lower bounds."""

    def __init__(self) -> None:
        self.class_names: dict[int, str] = {}
        self._counts: Counter[Confusion] = Counter()
        self._pending: dict[str, list[Tensor]] = {}

    @property
    def counts(self) -> Counter[Confusion]:
        for oracle in list(self._pending):
            self._flush_pending(oracle)
        return self._counts

    def add(self, oracle: str, tests: Tensor) -> None:
        """Add `tests` of shape (3, tests): failed, expected, predicted. It rarely synchronizes."""
        (pending := self._pending.setdefault(oracle, [])).append(tests)
        if len(pending) >= _MAX_PENDING_BATCHES:
            self._flush_pending(oracle)

    def most_common(self, count: int) -> list[tuple[Confusion, int]]:
        """Return the `count` largest groups, in an order independent of batches and processes."""
        return sorted(self.counts.items(), key=lambda item: (-item[1], item[0]))[:count]

    def get_class_name(self, index: int) -> str | None:
        return None if index == UNKNOWN else self.class_names.get(index, str(index))

    def to_json(self) -> dict[str, Any]:
        return {
            "counts": sorted([*confusion, count] for confusion, count in self.counts.items()),
            "class_names": sorted(map(list, self.class_names.items())),
        }

    def merge_state(self, saved: Mapping[str, Any]) -> None:
        """Add the result of another instance's `to_json`."""
        self.class_names |= dict(saved["class_names"])
        self._add_counts({Confusion(*confusion): count for *confusion, count in saved["counts"]})

    def _flush_pending(self, oracle: str) -> None:
        failed, *classes = torch.cat(self._pending.pop(oracle), 1).cpu().numpy()
        pairs = Counter(zip(*(each[failed > 0].tolist() for each in classes), strict=True))
        self._add_counts({Confusion(oracle, *pair): count for pair, count in pairs.items()})

    def _add_counts(self, counts: Mapping[Confusion, int]) -> None:
        self._counts.update(counts)
        if len(self._counts) > _MAX_GROUP_COUNT:
            self._counts = Counter(dict(self._counts.most_common(_MAX_GROUP_COUNT // 2)))

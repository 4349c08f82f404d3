"""The result of test generation."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from dnnfl_fast.data import Normalization, Recipe, Skipped
from dnnfl_fast.reported import Reported


class Searched(NamedTuple):
    """The counts of the searches around one original."""

    position: int
    name: str
    queries: int
    errors: int
    """The number of distinct failing inputs."""
    wrong_labels: int


@dataclass(frozen=True, eq=False)
class Findings(Reported):
    """The errors that a search found.

    The metrics count every error. A finding is the error with the largest margin for one original
    and wrong label. Up to `keep` findings are stored, on the CPU.
    """

    reporter = "generation"

    method: str
    settings: dict[str, Any]
    models: tuple[str, ...]
    """The model under test, then those that it was compared with."""
    versions: dict[str, nn.Module] = field(repr=False)
    """The lower-precision copies of the model, by name, such as "int8"."""
    inputs: Tensor = field(repr=False)
    """The findings, as the model takes them."""
    source: Tensor = field(repr=False)
    """The index in the data of each finding's original."""
    labels: Tensor = field(repr=False)
    """The expected class of each finding, which is that of its original."""
    predictions: Tensor = field(repr=False)
    """Findings × models: the predicted classes."""
    lossless: Tensor = field(repr=False)
    """Whether each finding is known to fail as an 8-bit image. Only those are written as images."""
    inactive_rate: float | None
    """The fraction of findings that pass after rounding to 8 bits; None if it was not measured."""
    originals: dict[int, Tensor] = field(repr=False)
    """The pixels of the findings' originals, by index in the data."""
    searched: list[Searched] = field(repr=False)
    left_out: dict[str, int]
    """The number of inputs that were not searched, by reason."""
    queries: int
    nonfinite: int
    """The number of queries that returned NaN. They are not counted as errors."""
    class_names: dict[int, str] = field(repr=False)
    normalization: Normalization | None = field(repr=False)
    recipe: Recipe | None = field(repr=False)
    skipped: list[Skipped] = field(repr=False)
    notes: dict[str, str] = field(repr=False)
    with_originals: bool = False
    """Whether `write` adds the originals, as passing tests."""

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def pixels(self) -> Tensor:
        """The findings as pixel values in [0, 1]."""
        normalization = self.normalization
        return normalization.pixels(self.inputs).clamp_(0, 1) if normalization else self.inputs

    @property
    def err_num(self) -> float | None:
        """Distinct errors per original. None if nothing was searched, as for the other means."""
        return self._average(original.errors for original in self.searched)

    @property
    def label_num(self) -> float | None:
        """Distinct wrong labels per original."""
        return self._average(original.wrong_labels for original in self.searched)

    @property
    def success_rate(self) -> float | None:
        """The fraction of originals with an error."""
        return self._average(original.errors > 0 for original in self.searched)

    def _average(self, values: Iterable[int]) -> float | None:
        return sum(values) / len(self.searched) if self.searched else None

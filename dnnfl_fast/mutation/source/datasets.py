"""The operators on training data: DR, LE, DM, DF and NP."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from dnnfl_fast.errors import InputError, make_unknown_name_error

DATA_OPERATORS = ("DR", "LE", "DM", "DF", "NP")
DEFAULT_NOISE = 0.1
TrainingSet = Dataset[Any] | tuple[Tensor, Tensor]
"""A data set of (input, label) items, or (inputs, labels)."""


@dataclass(frozen=True)
class DataMutant:
    """A fault in some rows of the training set. It holds none of the data."""

    operator: str
    rows: tuple[int, ...] = field(repr=False)
    size: int
    """The size of the training set that it was drawn for."""
    classes: int
    label: int | None = None
    """The class that all of its rows belong to, if it was drawn from one."""
    seed: int = 0
    noise: float = DEFAULT_NOISE
    """NP's standard deviation, in the units of the inputs."""

    @property
    def target(self) -> str:
        scope = "all classes" if self.label is None else f"class {self.label}"
        return f"{len(self.rows):,} of {scope}"

    def apply(self, training_set: TrainingSet) -> TrainingSet:
        """Return the mutated `training_set`: new tensors for a pair, or a view of a `Dataset`."""
        if self.operator not in DATA_OPERATORS:
            raise make_unknown_name_error("data operator", self.operator, DATA_OPERATORS)
        if (size := count_training_inputs(training_set)) != self.size:
            raise InputError(f"the mutant is for {self.size:,} training inputs, got {size:,}")
        order, rows = torch.arange(size), torch.tensor(self.rows)
        if self.operator == "DR":
            order = torch.cat([order, rows])
        elif self.operator == "DM":
            order = order[~torch.isin(order, rows)]
        elif self.operator == "DF":
            order[rows] = rows.roll(1)  # The rows are in random order, and so each one moves.
        edit = {"LE": self._corrupt_label, "NP": self._add_noise}.get(self.operator)
        return _apply_row_changes(
            training_set, order, dict.fromkeys(self.rows, edit) if edit else {}
        )

    def _corrupt_label(self, row: int, inputs: Any, label: Any) -> tuple[Any, Any]:
        shift = random.Random(f"{self.seed} {row}").randrange(1, self.classes)
        wrong_label = (int(label) + shift) % self.classes
        # The label keeps its type, with which a batch is collated.
        if isinstance(label, Tensor):
            return inputs, torch.full_like(label, wrong_label)
        is_array = isinstance(label, np.ndarray)
        return inputs, np.full_like(label, wrong_label) if is_array else type(label)(wrong_label)

    def _add_noise(self, row: int, inputs: Any, label: Any) -> tuple[Any, Any]:
        noise = np.random.default_rng([self.seed, row]).normal(0, self.noise, inputs.shape)
        if isinstance(inputs, Tensor):
            return inputs + torch.from_numpy(noise).to(inputs), label
        return inputs + noise.astype(inputs.dtype), label


_Edits = dict[int, Callable[[int, Any, Any], tuple[Any, Any]]]


class _MutatedDataset(Dataset[Any]):
    """A view that forwards no attributes, since reading `.targets` would bypass the fault."""

    def __init__(self, dataset: Dataset[Any], order: Tensor, edits: _Edits) -> None:
        self._dataset, self._order, self._edits = dataset, order, edits

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: int) -> Any:
        item = self._dataset[row := int(self._order[index])]
        return (*self._edits[row](row, *item[:2]), *item[2:]) if row in self._edits else item


def wrap_unmutated(training_set: TrainingSet) -> TrainingSet:
    """Return `training_set` unchanged, in the form that `DataMutant.apply` returns."""
    return _apply_row_changes(training_set, torch.arange(count_training_inputs(training_set)), {})


def _apply_row_changes(training_set: TrainingSet, order: Tensor, edits: _Edits) -> TrainingSet:
    if isinstance(training_set, Dataset):
        return _MutatedDataset(training_set, order, edits)
    inputs, labels = (part[order] for part in training_set)
    for row, edit in edits.items():  # No operator both edits and moves rows.
        inputs[row], labels[row] = edit(row, inputs[row], labels[row])
    return inputs, labels


def count_training_inputs(training_set: Any) -> int:
    """Return the number of inputs; raise InputError if `training_set` is invalid or empty."""
    if isinstance(training_set, tuple) and list(map(torch.is_tensor, training_set)) == [True] * 2:
        inputs, labels = training_set
        if not inputs.ndim or labels.shape != inputs.shape[:1]:
            raise InputError(
                f"expected a label per input, got shapes {tuple(inputs.shape)} and "
                f"{tuple(labels.shape)}"
            )
        size = len(inputs)
    elif isinstance(training_set, Dataset) and not isinstance(training_set, IterableDataset):
        size = len(training_set)  # type: ignore[arg-type]
    else:
        raise InputError(
            "the training set must be a Dataset with a length, or (inputs, labels) as tensors, "
            f"got {type(training_set).__name__}"
        )
    if not size:
        raise InputError("the training set holds no inputs")
    return size


def read_labels(training_set: TrainingSet, classes: int) -> Tensor:
    """Return each row's class. A `Dataset` is read in full, since `.targets` may be stale."""
    size = count_training_inputs(training_set)
    try:
        if isinstance(training_set, tuple):
            labels = training_set[1].cpu().double()
        else:
            labels = torch.tensor(
                [_get_item_label(training_set[row]) for row in range(size)]
            ).double()
    except (TypeError, ValueError) as error:
        raise InputError(f"each training item must be (input, class index): {error}") from error
    if (invalid := labels[(labels < 0) | (labels >= classes) | (labels.frac() != 0)]).numel():
        raise InputError(f"label {float(invalid[0]):g} is not among the classes 0 to {classes - 1}")
    return labels.long()


def _get_item_label(item: Any) -> float:
    if not isinstance(item, tuple | list) or len(item) < 2 or isinstance(item[1], str):
        raise TypeError(f"got {item!r:.60}")
    return float(item[1])

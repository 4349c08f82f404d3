"""A model's outputs on a random sample of labeled inputs, under different recipes."""

import contextlib
import copy
import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dnnfl_fast import models
from dnnfl_fast.data import Batch, Recipe, Source
from dnnfl_fast.errors import ModelError
from dnnfl_fast.graph.calling import get_main_output, restore_batch_dimension, wrap_model_errors
from dnnfl_fast.harness.batch_norm_fit import measure_batch_norm_mismatch
from dnnfl_fast.trees import move_tensors

# Per forward pass. An input that is larger than this on its own is left out of the sample.
_MAX_INPUT_ELEMENTS = 2**22
_MAX_BATCH_SIZE = 8


class Candidate(NamedTuple):
    """One way to read the data."""

    recipe: Recipe | None
    class_order: int
    """An index into the sample's class orders; 0 is the source's own."""


def run_model(model: nn.Module, inputs: Tensor) -> Any:
    """Return what a borrowed `model` returns; raise `ModelError` if it rejects `inputs`."""
    inputs = move_tensors(inputs, *models.get_device_and_dtype(model))
    with wrap_model_errors(inputs):
        return model(inputs)


def replace_recipe(source: Source, recipe: Recipe | None) -> Source:
    """Return a shallow copy of `source` that preprocesses its images with `recipe`."""
    source = copy.copy(source)
    source.recipe = recipe
    return source


def compute_label_probability(outputs: Tensor, labels: Tensor) -> Tensor:
    """Return each label's softmax probability after scaling each row of `outputs` to std 3.

    Without the scaling, inputs of a larger magnitude would inflate the model's confidence.
    Classes that are masked with -inf do not count in the std.
    """
    unmasked = outputs.float().masked_fill(outputs == -torch.inf, torch.nan)
    squared_deviations = (unmasked - unmasked.nanmean(1, keepdim=True)).square()
    degrees_of_freedom = (~unmasked.isnan()).sum(1, keepdim=True) - 1
    variance = squared_deviations.nansum(1, keepdim=True) / degrees_of_freedom
    scores = 3 * outputs.float() / variance.sqrt()
    is_label = labels[:, None] == torch.arange(outputs.shape[1], device=outputs.device)
    return (scores.softmax(1).nan_to_num(0) * is_label).sum(1)


class LabeledSample:
    """Rows are numbered in a seeded random order, and are decoded and evaluated on demand."""

    def __init__(
        self, model: nn.Module, source: Source, class_count: int, class_lists: Sequence[list[str]]
    ) -> None:
        """Sample from `source`, whose labels follow the first of `class_lists` if there are any."""
        self._model, self._source, self._class_count = model, source, class_count
        self._label_maps = [torch.arange(class_count)]
        for class_list in class_lists[1:]:
            indices = {name: index for index, name in enumerate(class_list)}
            self._label_maps.append(torch.tensor([indices.get(n, -1) for n in class_lists[0]]))
        order = torch.randperm(source.size or 0, generator=torch.Generator().manual_seed(0))
        self._unread_indices = map(int, order.numpy())
        self._indices: list[int] = []
        self._labels: list[int] = []
        self._batches: dict[object, dict[int, Batch | None]] = {}
        self._outputs: dict[tuple[Recipe | None, int], Tensor] = {}

    @property
    def class_order_count(self) -> int:
        return len(self._label_maps)

    def get_rows(self, count: int) -> range:
        """Return the first `count` rows, or fewer if inputs are missing or unusable."""
        indices = list(itertools.islice(self._unread_indices, max(0, count - len(self._indices))))
        batches = self._read_inputs(self._source.recipe, indices)
        for index, batch in zip(indices, batches, strict=True):
            if batch and isinstance(batch.labels, Tensor) and 0 <= batch.labels < self._class_count:
                self._indices.append(index)
                self._labels.append(int(batch.labels))
        return range(min(count, len(self._indices)))

    def get_pixels(self, recipe: Recipe | None, row: int) -> Tensor | None:
        """Return the input in `row` before normalization, or None if it is unusable."""
        [batch] = self._read_inputs(recipe, [self._indices[row]])
        pixels: Tensor | None = batch.inputs[0] if batch else None
        return pixels

    def get_labels(self, candidate: Candidate, rows: Sequence[int]) -> Tensor:
        return self._label_maps[candidate.class_order][[self._labels[row] for row in rows]]

    def get_predictions(self, candidate: Candidate, rows: Sequence[int]) -> Tensor:
        """Return the predicted classes; -2 where the outputs hold NaN."""
        outputs = self._get_outputs(candidate.recipe, rows)
        return outputs.argmax(1).masked_fill(outputs.isnan().any(1), -2)

    def get_failures(self, candidate: Candidate, rows: Sequence[int]) -> Tensor:
        return self.get_predictions(candidate, rows) != self.get_labels(candidate, rows)

    def get_score(self, candidate: Candidate, rows: Sequence[int]) -> float:
        """Return the mean label probability, which has less variance than the accuracy."""
        outputs = self._get_outputs(candidate.recipe, rows)
        return float(compute_label_probability(outputs, self.get_labels(candidate, rows)).mean())

    def get_batch_norm_mismatch(self, recipe: Recipe, rows: Sequence[int]) -> float:
        """Return `measure_batch_norm_mismatch` of `rows`, or 0 if the model rejects them."""
        passes = [partial(run_model, self._model, x) for _, x in self._stack_inputs(recipe, rows)]
        with contextlib.suppress(ModelError):
            return measure_batch_norm_mismatch(self._model, *passes)
        return 0

    def _read_inputs(self, recipe: Recipe | None, indices: Sequence[int]) -> list[Batch | None]:
        """Return a batch of one input for each of the source's `indices`, or None if unusable."""
        cache = self._batches.setdefault(recipe and recipe.geometry, {})
        if unread := [index for index in indices if index not in cache]:
            cache |= dict.fromkeys(unread)
            for batch in replace_recipe(self._source, recipe).read_inputs(sorted(unread)):
                assert batch.positions is not None
                for offset, index in enumerate(batch.positions.tolist()):
                    if batch.inputs[offset].numel() <= _MAX_INPUT_ELEMENTS:
                        cache[index] = batch.slice_rows(offset, offset + 1)
        return [cache[index] for index in indices]

    def _stack_inputs(
        self, recipe: Recipe | None, rows: Sequence[int]
    ) -> Iterator[tuple[Sequence[int], Tensor]]:
        """Yield the usable `rows` in batches, each with its normalized inputs."""
        batches = self._read_inputs(recipe, [self._indices[row] for row in rows])
        usable = {row: b.inputs[0] for row, b in zip(rows, batches, strict=True) if b}
        for shape, group in itertools.groupby(usable, lambda row: usable[row].shape):
            batch_size = min(_MAX_BATCH_SIZE, _MAX_INPUT_ELEMENTS // shape.numel())
            for batch_rows in itertools.batched(group, batch_size):
                pixels = torch.stack([usable[row] for row in batch_rows])
                batch = Batch(pixels, encoded=recipe.normalization if recipe else None)
                inputs = batch.decode_pixels().inputs
                assert isinstance(inputs, Tensor)
                yield batch_rows, inputs

    def _get_outputs(self, recipe: Recipe | None, rows: Sequence[int]) -> Tensor:
        """Rows on which the model cannot run get NaN outputs."""
        pending = [row for row in rows if (recipe, row) not in self._outputs]
        for row in pending:
            self._outputs[recipe, row] = torch.full((self._class_count,), torch.nan)
        for batch_rows, inputs in self._stack_inputs(recipe, pending):
            try:
                output = get_main_output(run_model(self._model, inputs))
            except ModelError:
                continue
            outputs = restore_batch_dimension(output, len(inputs), [self._class_count])
            if outputs.shape == (len(inputs), self._class_count):
                copies = outputs.to("cpu", torch.float32, copy=True)
                self._outputs |= {(recipe, row): copies[i] for i, row in enumerate(batch_rows)}
        return torch.stack([self._outputs[recipe, row] for row in rows])

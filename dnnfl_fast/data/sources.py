"""Tensors, datasets and loaders as sources of batches."""

import copy
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from dnnfl_fast.data.batches import Batch, Check, Shard, Source, collate, convert_to_batch
from dnnfl_fast.data.boxes import has_padded_items, is_image_list
from dnnfl_fast.data.feed import read_in_workers
from dnnfl_fast.errors import InputError
from dnnfl_fast.fingerprint import fingerprint
from dnnfl_fast.trees import Tensors, TensorTree, get_tensors

_SAMPLE_COUNT = 32


def convert_to_source(data: Any, workers: int = 0) -> Source:
    """Open tensors, a dataset or a loader. `workers` processes read a dataset."""
    if is_image_list(data):
        return DatasetSource(list(zip(*data, strict=True)), 0)
    if isinstance(data, Tensor | TensorTree | np.ndarray | tuple | Mapping) or _is_pair(data):
        return TensorSource(convert_to_batch(data))
    if isinstance(data, IterableDataset):
        return StreamSource(DataLoader(data, batch_size=32, collate_fn=_collate_stream))
    if isinstance(data, Dataset):
        return DatasetSource(data, workers)
    if isinstance(data, DataLoader | Iterator):
        return StreamSource(_disable_shuffling(data))
    raise InputError(
        "data must be a path, a Dataset, a DataLoader, (inputs, labels) or inputs, "
        f"got {type(data).__name__}"
    )


def require_fixed_order(data: Any, purpose: str) -> None:
    """Raise `InputError`, naming `purpose`, if `data` is a loader that reorders its dataset."""
    loader = _disable_shuffling(data)
    if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        if not isinstance(sampler, SequentialSampler):
            raise InputError(
                f"{purpose} needs every input in a fixed order, but this DataLoader has a "
                f"{type(sampler).__name__}: pass its data set instead"
            )


def _disable_shuffling(loader: Any) -> Any:
    """Return a sequential copy of a shuffling `loader`, so that positions are dataset indices."""
    if isinstance(loader, DataLoader) and not loader.in_order:
        loader = copy.copy(loader)
        loader.in_order, loader._iterator = True, None  # Persistent workers keep the old setting.
    if type(loader) is not DataLoader or type(sampler := loader.sampler) is not RandomSampler:
        return loader
    if sampler.replacement or loader.drop_last or len(sampler) != len(loader.dataset):  # type: ignore[arg-type]
        return loader
    names = "batch_size num_workers collate_fn timeout worker_init_fn multiprocessing_context"
    return DataLoader(loader.dataset, **{name: getattr(loader, name) for name in names.split()})


def _collate_stream(items: list[Any]) -> list[Batch]:
    return collate(items, range(len(items)))


def _is_pair(data: Any) -> bool:
    if not isinstance(data, list) or len(data) != 2:
        return False
    return getattr(data[0], "ndim", 2 * isinstance(data[0], Mapping)) > getattr(data[1], "ndim", 2)


def _require_inputs(count: int) -> None:
    if not count:
        raise InputError("data holds no inputs")


def _assign_positions(batches: Iterable[Batch]) -> Iterator[Batch]:
    row_count = 0
    for batch in batches:
        yield batch.with_positions(range(row_count, row_count + len(batch)))
        row_count += len(batch)


def _select_shard(shard: Shard, batches: Iterable[Batch]) -> Iterator[Batch]:
    offset = shard.rank + shard.done * shard.world
    for batch in batches:
        selected = batch.map(lambda tensor: tensor[offset :: shard.world])  # noqa: B023
        offset += len(selected) * shard.world - len(batch)
        if len(selected):
            yield selected


def _merge_batches(batches: Iterable[Batch], max_size: int) -> Iterator[Batch]:
    """Concatenate consecutive batches of equal shapes and dtypes, up to `max_size` rows."""

    def get_signature(batch: Batch) -> object:
        specs = [
            (tensor.shape[1 + has_padded_items(value) :], tensor.dtype, tensor.device)
            for value in (batch.inputs, batch.labels)
            if value is not None
            for tensor in get_tensors(value)
        ]
        return batch.input_names, specs

    for _, group in itertools.groupby(batches, get_signature):
        pending: list[Batch] = []
        rows = 0
        for batch in group:
            pending.append(batch)
            rows += len(batch)
            if rows + len(batch) > max_size:
                yield Batch.join(pending)
                pending, rows = [], 0
        if pending:
            yield Batch.join(pending)


class TensorSource(Source):
    def __init__(self, data: Batch) -> None:
        _require_inputs(len(data))
        self._data = replace(data, positions=torch.arange(len(data)))
        self.size: int | None = len(data)
        self.labelled = data.labels is not None
        self.input_name = data.input_name

    def get_examples(self) -> Tensors:
        return self._data.inputs[:2]

    def get_example_labels(self) -> Tensors | None:
        return self._data.slice_rows(0, 1024).labels

    def read_batches(self, shard: Shard, batch_size: int, check: Check) -> Iterator[Batch]:
        # One check for all rows: on a GPU, a check per batch would synchronize each time.
        check(self._data)
        rows = shard.get_indices(len(self._data))
        selected = self._data.map(lambda tensor: tensor[rows.start :: rows.step])
        return (
            selected.slice_rows(start, start + batch_size)
            for start in range(0, len(rows), batch_size)
        )

    def read_rows(self, rows: Sequence[int], batch_size: int) -> Iterator[Batch]:
        parts = itertools.batched(rows, batch_size)
        return (self._data.map(operator.itemgetter(list(part))) for part in parts)

    def compute_fingerprint(self) -> str:
        return fingerprint(self._data.inputs, self._data.labels)

    def compute_content_digest(self, rows: range) -> str:
        selected = self._data.map(lambda tensor: tensor[rows.start : rows.stop : rows.step])
        return fingerprint(selected.inputs, selected.labels)


class DatasetSource(Source):
    """A map-style dataset."""

    def __init__(self, dataset: Any, workers: int) -> None:
        self._dataset = dataset
        self._workers = workers
        self.size: int | None = len(dataset)
        _require_inputs(len(dataset))
        self._first = self._collate_rows(range(min(2, len(dataset))))[0]
        self.labelled = self._first.labels is not None
        self.input_name = self._first.input_name

    def get_examples(self) -> Tensors:
        return self._first.inputs

    def get_example_labels(self) -> Tensors | None:
        labels = self._first.labels
        if not isinstance(labels, Tensor) or labels.ndim != 2:
            return labels
        # Two rows do not tell multi-hot from one-hot labels.
        samples = (batch.labels for batch in self._read_sample())
        rows = [t for t in samples if isinstance(t, Tensor) and t.shape[1:] == labels.shape[1:]]
        return torch.cat(rows)

    def read_rows(self, rows: Sequence[int], batch_size: int) -> Iterator[Batch]:
        return read_in_workers(self._collate_rows, rows, batch_size, self._workers)

    def compute_fingerprint(self) -> str:
        sample = [(batch.inputs, batch.labels) for batch in self._read_sample()]
        return fingerprint(len(self._dataset), sample)

    def _read_sample(self) -> list[Batch]:
        size = len(self._dataset)
        return self._collate_rows(range(0, size, -(-size // _SAMPLE_COUNT)))

    def _collate_rows(self, rows: Sequence[int]) -> list[Batch]:
        return collate([self._dataset[row] for row in rows], rows)


class StreamSource(Source):
    """A loader, or an iterator of batches."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self._loader = loader
        self._iterator: Iterator[Any] | None = iter(loader)
        first = next(self._iterator, None)
        _require_inputs(first is not None)
        self._buffered = self._convert_item(first)
        self._first = self._buffered[0]
        self.labelled = self._first.labels is not None
        self.input_name = self._first.input_name
        self.size: int | None = None
        if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
            is_size_known = loader.batch_size is not None and not loader.drop_last
            self.size = len(loader.sampler) if is_size_known else None  # type: ignore[arg-type]

    def get_examples(self) -> Tensors:
        return self._first.inputs[:2]

    def get_example_labels(self) -> Tensors | None:
        return self._first.labels

    def read_batches(self, shard: Shard, batch_size: int, check: Check) -> Iterator[Batch]:
        iterator, self._iterator = self._iterator, None
        items = self._loader if iterator is None else iterator
        stream: Iterable[Batch] = itertools.chain.from_iterable(map(self._convert_item, items))
        stream = _assign_positions(
            itertools.chain([] if iterator is None else self._buffered, stream)
        )
        for batch in _merge_batches(_select_shard(shard, stream), batch_size):
            check(batch)
            yield batch

    def read_rows(self, rows: Sequence[int], batch_size: int) -> Iterator[Batch]:
        """Read the loader once more, in its own batches. An exhausted iterator yields nothing."""
        expected = torch.tensor(rows)
        for batch in self.read_batches(Shard(), 1, lambda batch: None) if rows else ():
            assert batch.positions is not None
            if (is_selected := torch.isin(batch.positions, expected)).any():
                yield batch.map(operator.itemgetter(is_selected))
            if batch.positions[-1] >= rows[-1]:
                return

    def _convert_item(self, item: Any) -> list[Batch]:
        """Copy the tensors unless they were just stacked: the user's code may reuse its buffers."""
        collate_function = getattr(self._loader, "collate_fn", None)
        if collate_function is _collate_stream:
            return list(item)
        if is_image_list(item):
            return _collate_stream(list(zip(*item, strict=True)))
        batch = convert_to_batch(item)
        return [batch if collate_function is default_collate else batch.map(Tensor.clone)]

    def sample(self, count: int, check: Check) -> list[Batch]:
        """A stream of unknown length may not be restartable, so its sample is buffered."""
        if self.size is not None or self._iterator is None:
            return super().sample(count, check)
        while (
            sum(map(len, self._buffered)) < count
            and (item := next(self._iterator, None)) is not None
        ):
            self._buffered += self._convert_item(item)
        for batch in self._buffered:
            check(batch)
        return list(_assign_positions(self._buffered))

    def compute_fingerprint(self) -> str:
        require_fixed_order(self._loader, "a run that is resumed or distributed")
        return fingerprint(self.size, self._first.inputs, self._first.labels)

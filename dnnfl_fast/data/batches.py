"""Batches, and the interface of their sources."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from dnnfl_fast.data import boxes
from dnnfl_fast.data.recipe import Normalization, Recipe
from dnnfl_fast.errors import InputError
from dnnfl_fast.trees import (
    Tensors,
    TensorTree,
    concatenate_rows,
    describe_tensors,
    flatten_structure,
    get_tensors,
    map_tensors,
)

LABEL_KEYS = ("labels", "label")


class Skipped(NamedTuple):
    """A file that could not be read."""

    path: str
    reason: str


@dataclass(frozen=True)
class Batch:
    inputs: Tensors
    labels: Tensors | None = None
    positions: Tensor | None = None
    """Each input's index in its source. Every source sets them."""
    skipped: tuple[Skipped, ...] = ()
    encoded: Normalization | None = None
    """If set, `inputs` are still 8-bit pixels, channels last, which are cheap to move."""
    input_name: str | None = None
    """If the data holds a dictionary of one tensor: its key. `inputs` is then the bare tensor."""
    settled: bool = True
    """Whether every input up to this batch's last has been either delivered or skipped."""

    def __len__(self) -> int:
        return len(self.inputs)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        mapped: Any = {
            name: map_tensors(function, getattr(self, name)) for name in self._get_tensor_names()
        }
        return replace(self, **mapped)

    @staticmethod
    def join(batches: Sequence["Batch"]) -> "Batch":
        """Concatenate batches of the same shape and dtype."""
        if len(batches) == 1:
            return batches[0]
        names = batches[0]._get_tensor_names()
        joined: Any = {
            name: concatenate_rows([getattr(b, name) for b in batches]) for name in names
        }
        return replace(batches[0], **joined)

    @property
    def input_names(self) -> list[str]:
        """The sorted keys of the inputs in the data; empty for a bare tensor."""
        if isinstance(self.inputs, TensorTree):
            return sorted(self.inputs.tensors)
        return [self.input_name] if self.input_name else []

    def _get_tensor_names(self) -> list[str]:
        return [n for n in ("inputs", "labels", "positions") if getattr(self, n) is not None]

    def with_positions(self, positions: Sequence[int]) -> "Batch":
        return replace(self, positions=torch.tensor(positions, dtype=torch.int64))

    def slice_rows(self, start: int, stop: int) -> "Batch":
        return self.map(lambda tensor: tensor[start:stop])

    def decode_pixels(self) -> "Batch":
        """Return the batch with normalized floating-point inputs, channels first."""
        if self.encoded is None or not isinstance(self.inputs, Tensor):
            return self
        # Planar, since arithmetic along three interleaved channels does not vectorize.
        pixels = self.inputs.permute(0, 3, 1, 2).contiguous().float().div_(255)
        return replace(self, inputs=self.encoded.inputs(pixels), encoded=None)


@dataclass(frozen=True)
class Shard:
    """The input indices `range(rank, size, world)`, without the first `done`."""

    rank: int = 0
    world: int = 1
    done: int = 0

    def get_indices(self, size: int) -> range:
        return range(self.rank, size, self.world)[self.done :]


Check = Callable[[Batch], None]
_REREAD_BATCH_SIZE = 32


class Source(Protocol):
    """Inputs in a fixed order."""

    size: int | None
    labelled: bool
    recipe: Recipe | None = None
    """The preprocessing, if the data holds 8-bit images."""
    input_name: str | None = None
    """As in `Batch`."""
    has_spatial_labels: bool = False
    """Whether the labels are masks or boxes, which `recipe` transforms with the images."""
    notes: Mapping[str, str] = {}
    """How the inputs are read, for the report."""
    class_names: Mapping[int, str] = {}
    model_class_names: Sequence[str] = ()
    """The model's own class names by index, such as its `id2label`. Set before `map_labels`."""

    def map_labels(self, class_count: int, task_name: str = "classification") -> dict[str, str]:
        """Convert the data's labels for a model and its task.

        Args:
            class_count: The number of the model's classes, or else the width of its output.
            task_name: The `name` of the task, which determines what a label means.

        Returns:
            Notes on the mapping, and on any inputs that were dropped for lack of a label.
        """
        return {}

    def get_candidate_class_lists(self, class_count: int) -> list[list[str]]:
        """List the class orders that the data's numeric class names leave open.

        Args:
            class_count: The number of the model's outputs.

        Returns:
            Two or more values for `classes`, numeric order first. Empty if `classes` was given or
            only one order is possible. Set `model_class_names` first.
        """
        return []

    def set_class_names(self, class_count: int) -> None:
        """Fill in `class_names` if the data determines them, where no oracle needs its labels."""
        return

    def get_examples(self) -> Tensors:
        """Return the first one or two inputs, preprocessed."""

    def select_decoder(self, device: torch.device) -> str | None:
        """Decode image files on `device` if possible; return the decoder's name, if it is used."""
        return None

    def get_example_labels(self) -> Tensors | None:
        """Some labels, from which to infer the task. Class indices stand in for class names."""
        return torch.arange(2) if self.labelled else None

    def read_rows(self, rows: Sequence[int], batch_size: int) -> Iterator[Batch]:
        """Yield the inputs at the ascending indices `rows`, in batches of about `batch_size`."""

    def read_batches(self, shard: Shard, batch_size: int, check: Check) -> Iterator[Batch]:
        """Yield the inputs of `shard`, after `check`, in batches of about `batch_size`."""
        for batch in self.read_rows(shard.get_indices(self.size or 0), batch_size):
            check(batch)
            yield batch

    def sample(self, count: int, check: Check) -> list[Batch]:
        """Return up to about `count` evenly spaced inputs. Call this before `read_batches`."""
        stride = -(-(self.size or 1) // count)
        # Copies, since a strided view would keep its whole batch alive.
        return [batch.map(Tensor.clone) for batch in self.read_batches(Shard(0, stride), 64, check)]

    def read_inputs(self, indices: Sequence[int]) -> Iterator[Batch]:
        """Read the inputs at these ascending `indices` again."""
        return self.read_rows(indices, _REREAD_BATCH_SIZE)

    def get_input_name(self, position: int) -> str:
        """Return the input's display name: its path within the directory, or else its index."""
        return str(position)

    def get_groups(self) -> Mapping[str, Sequence[str]]:
        """Return the label table's categorical columns, each with a cell for every input."""
        return {}

    def get_class_name(self, index: int) -> str:
        return self.class_names.get(index, str(index))

    def compute_fingerprint(self) -> str:
        """Digest the data; raise `InputError` if its order is not reproducible."""


def are_all_finite(values: Tensors) -> bool:
    """Test the sum first, which is faster; an overflow falls back to an elementwise test."""
    tensors = get_tensors(values)
    return all(t.sum(dtype=torch.float32).isfinite() or t.isfinite().all() for t in tensors)


def convert_to_batch(data: Any) -> Batch:
    """Convert inputs, or (inputs, labels), to a batch.

    The inputs are a tensor, a tuple of tensors, or a dictionary that may also hold the labels.
    The labels are a tensor, a dictionary of tensors, or a dictionary of boxes per input.
    """
    items = data if isinstance(data, tuple | list) else [data]
    _reject_unnamed_token_fields(items)
    parts = [part for part in items[:2] if part is not None]
    input_name = None
    if parts and isinstance(parts[0], Mapping):
        # Other values, such as each input's text or path, are not for the model.
        named = {k: v for k, v in parts[0].items() if isinstance(v, Tensor | np.ndarray)}
        label_fields = [named.pop(key) for key in LABEL_KEYS if key in named]
        if not named or any(isinstance(parts[0].get(key), list) for key in LABEL_KEYS):
            raise InputError(f"expected tensors under the keys {', '.join(map(str, parts[0]))}")
        input_name = next(iter(named)) if len(named) == 1 else None
        parts = [named[input_name] if input_name else named, *parts[1:], *label_fields][:2]
    try:
        (inputs,) = map(_convert_to_tensors, parts[:1])
        labels: list[Tensors]
        if parts[1:] and boxes.are_detection_targets(parts[1]):
            labels = [boxes.convert_detection_targets(parts[1], inputs)]
        else:
            labels = [*map(_convert_to_tensors, parts[1:])]
    except InputError:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        kinds = ", ".join(type(part).__name__ for part in parts)
        raise InputError(f"expected tensors of inputs and maybe labels, got {kinds}") from error
    if isinstance(inputs, Tensor) and inputs.ndim < 2:
        raise InputError(f"inputs must have shape (inputs, ...), got {tuple(inputs.shape)}")
    row_counts = {tuple(tensor.shape[:1]) for tensor in get_tensors(inputs)}
    if len(row_counts) != 1 or () in row_counts:
        raise InputError(f"each tensor needs a row per input, got {describe_tensors(inputs)}")
    if not labels:
        return Batch(inputs, input_name=input_name)
    if any(tensor.shape[:1] != (len(inputs),) for tensor in get_tensors(labels[0])):
        raise InputError(f"{len(inputs)} inputs, but labels of {describe_tensors(labels[0])}")
    return Batch(inputs, _make_signed(labels[0]), input_name=input_name)


def _reject_unnamed_token_fields(items: Sequence[Any]) -> None:
    """Items after the labels are ignored, which would misread (ids, attention mask, labels)."""
    if len(items) <= 2 or not isinstance(ids := items[0], Tensor):
        return
    is_text = ids.ndim == 2 and not ids.is_floating_point()
    if is_text and any(isinstance(each, Tensor) and each.shape == ids.shape for each in items[1:]):
        raise InputError(
            f"cannot tell the labels from the mask among {len(items)} tensors: pass a dictionary, "
            "such as {'input_ids': ..., 'attention_mask': ..., 'labels': ...}"
        )


def _make_signed(labels: Tensors) -> Tensors:
    """Convert unsigned labels, since torch lacks comparisons for most unsigned dtypes."""
    if not isinstance(labels, Tensor) or labels.is_signed():
        return labels
    # In int64, a dataset's 8-bit masks would take eight times their memory.
    return labels.short() if labels.ndim > 2 and labels.itemsize == 1 else labels.long()


def collate(items: Sequence[Any], positions: Sequence[int]) -> list[Batch]:
    """Stack a dataset's items, starting a new batch wherever the inputs' shape changes."""

    def get_shapes(value: Any) -> object:
        if isinstance(value, Mapping | tuple | list):
            return [*map(get_shapes, value.values() if isinstance(value, Mapping) else value)]
        return getattr(value, "shape", None)

    def get_input_shapes(item: Any) -> object:
        return get_shapes(item[0] if isinstance(item, tuple | list) else item)

    def stack_items(run: list[Any]) -> Any:
        targets = [item[1] for item in run if isinstance(item, tuple | list) and len(item) > 1]
        if boxes.are_detection_targets(targets):
            return default_collate([item[0] for item in run]), targets
        return default_collate(run)

    runs = [list(run) for _, run in itertools.groupby(items, get_input_shapes)]
    try:
        stacked = [*map(stack_items, runs)]
    except (TypeError, RuntimeError) as error:
        raise InputError(f"a dataset's items must be inputs or (input, label): {error}") from error
    position_iterator = iter(positions)
    return [
        convert_to_batch(data).with_positions([next(position_iterator) for _ in run])
        for data, run in zip(stacked, runs, strict=True)
    ]


def _convert_to_tensors(part: Any) -> Tensors:
    if isinstance(part, TensorTree):
        return part
    if isinstance(part, Mapping):
        return TensorTree({str(key): _convert_to_tensor(value) for key, value in part.items()})
    items = part if isinstance(part, tuple | list) else ()
    if items and all(isinstance(item, Mapping) for item in items):
        return flatten_structure(list(items))
    if all(isinstance(item, Tensor) for item in items) and any(t.numel() > 1 for t in items):
        return flatten_structure(tuple(items))
    return _convert_to_tensor(part)


def _convert_to_tensor(part: Any) -> Tensor:
    if isinstance(part, np.ndarray):
        # torch rejects negative strides and a non-native byte order.
        part = np.ascontiguousarray(part, part.dtype.newbyteorder("="))
    return torch.as_tensor(part).detach()

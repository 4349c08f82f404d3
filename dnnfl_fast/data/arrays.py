"""NumPy's .npz files as a source of batches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image
from torch.utils._pytree import tree_leaves, tree_map

from dnnfl_fast.data import geometry, npz
from dnnfl_fast.data.batches import LABEL_KEYS, Batch, Check, Shard, Source, convert_to_batch
from dnnfl_fast.data.classes import Classes, get_display_names, list_candidate_class_lists
from dnnfl_fast.data.masks import has_white_foreground
from dnnfl_fast.data.recipe import Recipe
from dnnfl_fast.data.sources import TensorSource
from dnnfl_fast.data.targets import LabelSpace
from dnnfl_fast.errors import InputError, make_unknown_name_error
from dnnfl_fast.files import PathLike
from dnnfl_fast.fingerprint import fingerprint, view_as_bytes
from dnnfl_fast.trees import Tensors, serialize_rows

_EXAMPLE_VALUE_COUNT = 1 << 16
_LABEL_NAMES = (*LABEL_KEYS, "y")
_DENSE_LABEL_NAMES = (*_LABEL_NAMES, "mask", "masks", "target", "targets")


@dataclass(frozen=True)
class ArrayFile:
    """An .npz file, with the options that its path does not determine."""

    path: PathLike
    recipe: Recipe | Mapping[str, Any] | None = None
    """For 8-bit images, as for a directory. Other arrays go to the model unchanged."""
    classes: Classes | None = None
    arrays: Sequence[str] | None = None
    """The names of the inputs and of the labels, if the file holds more arrays."""


def read_arrays(path: Path, names: Sequence[str] | None) -> tuple[Any, Any]:
    """Select the inputs and the labels of an .npz file.

    Args:
        path: The file.
        names: The arrays to consider, inputs first; by default all.

    Returns:
        The inputs, not yet read: an `NpzArray`, or a tokenizer's several by name. And the labels,
        with one-hot rows converted to indices, or None.
    """
    arrays = npz.list_arrays(path)
    for name in set(names or ()) - set(arrays):
        raise make_unknown_name_error("array", name, arrays)
    arrays = {name: arrays[name] for name in names or arrays}
    for name, array in arrays.items():
        if array.dtype.hasobject:
            raise InputError(f"{path} is not an .npz file of plain arrays: {name} holds objects")
    shapes = {name: array.stored_shape for name, array in arrays.items() if array.stored_shape}
    dense_names = [*_LABEL_NAMES]
    if "input_ids" not in arrays:
        dense_names += [*_DENSE_LABEL_NAMES, *(names[1:] if names and len(names) == 2 else ())]
    vectors = [
        name
        for name, shape in shapes.items()
        if set(shape[1:]) <= {1}
        or (name in dense_names and len(shapes) > 1)
        or (name in (names or ())[1:] and _is_one_hot(arrays[name]))
    ]
    inputs = {name: arrays[name] for name in shapes if name not in vectors}
    row_counts = {len(array) for array in inputs.values()}
    labels = [name for name in vectors if name in _LABEL_NAMES] or [
        name for name in vectors if len(arrays[name]) in row_counts
    ]
    has_several_inputs = len(row_counts) > 1 or (len(inputs) > 1 and "input_ids" not in inputs)
    if has_several_inputs or not inputs or len(labels) > 1 or (vectors and not labels):
        contents = ", ".join(f"{name} {array.stored_shape}" for name, array in arrays.items())
        raise InputError(
            f"{path} holds {contents or 'nothing'}: name one array of inputs, and one with a label "
            "for each, with --arrays"
        )
    return (
        inputs if "input_ids" in inputs else next(iter(inputs.values())),
        _read_labels(arrays[labels[0]]) if labels else None,
    )


def view_as_pixels(inputs: Any) -> npz.NpzArray | None:
    """Return `inputs` with their channels last if they are 8-bit images, and otherwise None."""
    if getattr(inputs, "dtype", None) != np.uint8 or not inputs.nbytes:
        return None
    array: npz.NpzArray = inputs
    match array.stored_shape:
        case (_, _, _):
            return replace(array, transform=lambda rows: torch.from_numpy(rows)[..., None])
        case (_, _, _, 1 | 3 | 4):
            return array
        case (_, 1 | 3 | 4, _, _):
            return replace(array, transform=lambda rows: torch.from_numpy(rows).permute(0, 2, 3, 1))
    return None


def _is_one_hot(array: npz.NpzArray) -> bool:
    return len(array.stored_shape) == 2 and all(
        ((chunk == 1).sum(1) == 1).all() and np.isin(chunk, (0, 1)).all()
        for chunk in array.read_chunks(range(len(array)))
    )


def _read_labels(array: npz.NpzArray) -> Any:
    if set(array.stored_shape[1:]) <= {1} or not len(array):
        return array.load().ravel()
    if not _is_one_hot(array):
        return array.load()
    return np.concatenate([chunk.argmax(1) for chunk in array.read_chunks(range(len(array)))])


class _StreamedTensors(Source):
    """Like `TensorSource`, for inputs that are read from their file on every pass."""

    def __init__(self, inputs: npz.NpzArray | dict[str, npz.NpzArray], labels: Any) -> None:
        self._names = list(inputs) if isinstance(inputs, dict) else None
        self._arrays = tree_leaves(inputs)
        self._labels = labels
        self._rows = range(len(self._arrays[0]))
        if labels is not None and len(labels) != len(self._rows):
            raise InputError(f"{len(self._rows)} inputs, but labels of shape {labels.shape}")
        (self._first,) = self.read_rows(self._rows[:2], 2)
        self.size, self.input_name = len(self._rows), self._first.input_name
        self.labelled = labels is not None

    def get_examples(self) -> Tensors:
        return self._first.inputs

    def compute_fingerprint(self) -> str:
        """Equal to `TensorSource.compute_fingerprint`, so that either class can resume."""
        inputs, digest = serialize_rows(self._first.inputs), xxhash.xxh3_128()
        digest.update(f"{(len(self._rows), *inputs.shape[1:])}{inputs.dtype}".encode())
        for batch in self.read_rows(self._rows, 64):
            digest.update(view_as_bytes(serialize_rows(batch.inputs)))
        if not isinstance(self._first.labels, torch.Tensor):
            digest.update(b"None")
        else:
            labels = torch.from_numpy(self._labels).to(self._first.labels.dtype)
            digest.update(f"{tuple(labels.shape)}{labels.dtype}".encode())
            digest.update(labels.numpy())
        return digest.hexdigest()

    def read_rows(self, rows: Sequence[int], batch_size: int) -> Iterator[Batch]:
        readers = [array.read_chunks(rows, batch_size) for array in self._arrays]
        for start, *chunks in zip(range(0, len(rows), batch_size), *readers, strict=True):
            part = rows[start : start + batch_size]
            inputs = dict(zip(self._names, chunks, strict=True)) if self._names else chunks[0]
            labels = None if self._labels is None else self._labels[list(part)]
            yield convert_to_batch((inputs, labels)).with_positions(part)


class ArraySource(Source):
    def __init__(
        self, inputs: Any, labels: Any, recipe: Recipe | None, classes: Classes | None
    ) -> None:
        """Read the inputs into memory, or stream them if they exceed `npz.MAX_LOADED_BYTES`.

        Args:
            inputs: From `read_arrays`; or from `view_as_pixels`, if there is a `recipe`.
            labels: From `read_arrays`.
            recipe: The preprocessing of 8-bit images.
            classes: The user's class list.
        """
        self.recipe = recipe
        self._classes = classes
        self._arrays = tree_leaves(inputs)
        self._is_streamed = sum(array.nbytes for array in self._arrays) > npz.MAX_LOADED_BYTES
        self._inputs = inputs if self._is_streamed else tree_map(npz.NpzArray.load, inputs)
        self._stored_labels = labels
        self._has_masks = False
        self._has_string_labels = labels is not None and labels.dtype.kind in "US"
        self._set_labels(None if self._has_string_labels else labels)
        self.size, self.input_name = self._tensors.size, self._tensors.input_name
        self.labelled = labels is not None
        self.class_names = get_display_names(classes)
        self.has_spatial_labels = (
            recipe is not None and labels is not None and _convert_to_masks(labels) is not None
        )

    def map_labels(self, class_count: int, task_name: str = "classification") -> dict[str, str]:
        if self._stored_labels is not None and self._stored_labels.ndim > 1:
            return self._label_densely(class_count, task_name)
        if task_name == "regression" and self._has_string_labels:
            raise InputError("task 'regression' requires numbers as labels, got strings")
        is_numeric_task = task_name in ("regression", "embedding") and not self._has_string_labels
        if is_numeric_task or not (names := self._list_class_names()):
            return {}
        space = LabelSpace(class_count, task_name, self._classes, self.model_class_names)
        class_map = space.map_names(names)
        indices = np.array([class_map.indices[name] for name in names])
        labels = indices[np.unique(self._stored_labels, return_inverse=True)[1]]
        if self._has_string_labels or (labels != self._stored_labels).any():
            self._set_labels(labels)
        self.class_names = class_map.names
        return {"labels": str(class_map)}

    def get_candidate_class_lists(self, class_count: int) -> list[list[str]]:
        if self._classes is not None:
            return []
        return list_candidate_class_lists(
            self._list_class_names(),
            class_count,
            self.model_class_names,
            are_strings=self._has_string_labels,
        )

    def get_example_labels(self) -> Tensors | None:
        if (labels := self._stored_labels) is None:
            return None
        if labels.ndim == 1 and (self._has_string_labels or self._classes is not None):
            return torch.arange(2)
        if (masks := _convert_to_masks(labels)) is not None:
            return torch.zeros(masks[:2].shape, dtype=torch.int32)
        step = max(1, min(labels.size // _EXAMPLE_VALUE_COUNT, len(labels) // 2))
        return torch.from_numpy(labels[::step].astype(np.float64))

    def set_class_names(self, class_count: int) -> None:
        self.class_names = get_display_names(self._classes, self.model_class_names)

    def get_examples(self) -> Tensors:
        return self._preprocess(Batch(self._tensors.get_examples())).decode_pixels().inputs

    def read_batches(self, shard: Shard, batch_size: int, check: Check) -> Iterator[Batch]:
        def check_decoded(batch: Batch) -> None:
            check(replace(batch, inputs=self.get_examples()) if self.recipe else batch)

        return map(self._preprocess, self._tensors.read_batches(shard, batch_size, check_decoded))

    def read_rows(self, rows: Sequence[int], batch_size: int) -> Iterator[Batch]:
        return map(self._preprocess, self._tensors.read_rows(rows, batch_size))

    def compute_fingerprint(self) -> str:
        return self._tensors.compute_fingerprint()

    def compute_content_digest(self, rows: range) -> str:
        """Digest the labels of `rows`, and the CRC-32 that the file stores for each input array."""
        labels = None if self._labels is None else self._labels[list(rows)]
        checksums = [array.member.CRC for array in self._arrays]
        if labels is not None and labels.ndim > 1:
            return fingerprint(checksums, rows, torch.from_numpy(labels))
        return fingerprint(checksums, rows, repr(None if labels is None else labels.tolist()))

    def _label_densely(self, class_count: int, task_name: str) -> dict[str, str]:
        """Accept a vector or a mask per input."""
        labels = self._stored_labels
        if task_name == "classification":
            raise InputError(
                f"labels must be one class index per input, got shape {labels.shape[1:]}"
            )
        self.set_class_names(class_count)
        if task_name != "segmentation" or (masks := _convert_to_masks(labels)) is None:
            return {}
        if self.recipe:
            geometry.require_known_geometry(self.recipe)
        is_binary = has_white_foreground(masks, class_count)
        self._set_labels(masks != 0 if is_binary else masks)
        self._has_masks = True
        return {"labels": f"by the masks' values{', with 255 as class 1' if is_binary else ''}"}

    def _set_labels(self, labels: Any) -> None:
        self._labels = labels
        self._tensors: Source = (
            _StreamedTensors(self._inputs, labels)
            if self._is_streamed
            else TensorSource(convert_to_batch((self._inputs, labels)))
        )

    def _list_class_names(self) -> list[str]:
        """List the distinct labels in `np.unique`'s order; none if they need no mapping."""
        if self._stored_labels is None or self._stored_labels.ndim > 1:
            return []
        values = np.unique(self._stored_labels)
        if self._has_string_labels:
            return [
                v.decode(errors="replace") if isinstance(v, bytes) else v for v in values.tolist()
            ]
        has_class_list = self._classes is not None or self.model_class_names
        # The oracle reports labels that are not whole numbers.
        if not has_class_list or not all(float(value).is_integer() for value in values):
            return []
        return [str(int(value)) for value in values] if self._classes or values[0] >= 0 else []

    def _preprocess(self, batch: Batch) -> Batch:
        if (recipe := self.recipe) is None:
            return batch
        pixels, labels = batch.inputs, batch.labels
        assert isinstance(pixels, torch.Tensor)
        image_size = pixels.shape[2], pixels.shape[1]
        if recipe.size or recipe.crop or pixels.shape[-1] != recipe.channels:
            images = (Image.fromarray(image.squeeze(-1).numpy()) for image in pixels)
            pixels = torch.stack([recipe.prepare(image) for image in images])
        size = pixels.shape[2], pixels.shape[1]
        if self._has_masks and isinstance(labels, torch.Tensor) and (recipe.size or recipe.crop):
            masks = [geometry.transform_mask(m, recipe, image_size, size) for m in labels.numpy()]
            labels = torch.stack(masks)
        return replace(batch, inputs=pixels, labels=labels, encoded=recipe.normalization)


def _convert_to_masks(labels: Any) -> Any:
    """Return integer `labels` as (rows, height, width), or None if they are not masks."""
    if labels.ndim == 4 and 1 in (labels.shape[1], labels.shape[3]):
        labels = labels[:, 0] if labels.shape[1] == 1 else labels[..., 0]
    if labels.ndim != 3 or labels.dtype.kind not in "biuf":
        return None
    is_fractional = labels.dtype.kind == "f" and any((mask % 1).any() for mask in labels)
    return None if is_fractional else labels

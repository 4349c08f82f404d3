"""Pytrees of batch-first tensors: a model's several inputs or outputs, handled as one value."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

VALID = "valid"
"""In a tree made from one dictionary per input: the (rows, items) mask that excludes padding."""
IGNORE_INDEX = -100
"""In labels and targets: a pixel or token that does not count."""


@dataclass(frozen=True, eq=False)
class TensorTree:
    """Named tensors that share their first dimension, which has a row per input.

    `len` and indexing refer to the rows, as for a tensor. A string selects one tensor.
    """

    tensors: Mapping[str, Tensor]
    """By path, such as `attention_mask` or `0.boxes`."""
    structure: Any = None
    """The nested tuples and dictionaries of paths that `unflatten` fills; None for a flat dict."""

    def __len__(self) -> int:
        return len(next(iter(self.tensors.values())))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            return self.tensors[index]
        return self.map(lambda tensor: tensor[index])

    def __contains__(self, path: str) -> bool:
        return path in self.tensors

    @property
    def device(self) -> torch.device:
        return next(iter(self.tensors.values())).device

    def map(self, function: Callable[[Tensor], Tensor]) -> "TensorTree":
        """The tree of `function(tensor)` for each tensor."""
        return replace(self, tensors={path: function(t) for path, t in self.tensors.items()})

    def unflatten(self) -> Any:
        """The tensors in their original structure."""

        def fill(node: Any) -> Any:
            if isinstance(node, str):
                return self.tensors.get(node)
            if isinstance(node, _Ragged):
                rows = enumerate(self.tensors[node.paths[VALID]].sum(1).tolist())
                paths = {key: path for key, path in node.paths.items() if key != VALID}
                return [{k: self.tensors[p][row, :n] for k, p in paths.items()} for row, n in rows]
            if isinstance(node, Mapping):
                return AttributeDict((key, fill(child)) for key, child in node.items())
            return None if node is None else tuple(map(fill, node))

        return dict(self.tensors) if self.structure is None else fill(self.structure)


type Tensors = Tensor | TensorTree
"""One batch-first tensor, or several."""
type RowShape = tuple[int, ...] | dict[str, tuple[int, ...]]


class AttributeDict(dict[str, Any]):
    """Reads like the dictionary, named tuple or dataclass that it was made from."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


@dataclass(frozen=True)
class _Ragged:
    """In a structure: a list with one dictionary of (items, ...) tensors per input."""

    paths: Mapping[str, str]


def flatten_structure(value: Any, row_count: int | None = None) -> TensorTree:
    """The tensors with `row_count` rows in nested tuples, lists, dictionaries and dataclasses.

    A list with one dictionary per input, as torchvision's detectors return, becomes one tensor
    per key, padded with zeros, and the mask `VALID`. Anything else is left out. Without
    `row_count`, tensors of any shape are kept.
    """
    tensors: dict[str, Tensor] = {}

    def add(node: Any, path: str) -> Any:
        prefix = f"{path}." if path else ""
        if isinstance(node, Tensor):
            if row_count is not None and node.shape[:1] != (row_count,):
                return None
            tensors[path] = node
            return path
        if is_dataclass(node) and not isinstance(node, Mapping | type):
            node = {field.name: getattr(node, field.name) for field in fields(node)}
        if not path and hasattr(node, "logits") and not isinstance(node, Mapping | tuple):
            node = {"logits": node.logits}
        if isinstance(node, Mapping):
            children = {key: add(child, f"{prefix}{key}") for key, child in node.items()}
            return {key: child for key, child in children.items() if child is not None}
        if _is_ragged(node):
            return _Ragged({k: add(t, prefix + k) for k, t in pad_items(node).items()})
        if isinstance(node, tuple | list):
            names = getattr(node, "_fields", range(len(node)))
            return tuple(add(c, f"{prefix}{name}") for name, c in zip(names, node, strict=True))
        return None

    return TensorTree(tensors, add(value, ""))


def pad_items(rows: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """One (rows, items, ...) tensor per key of `rows`, padded with zeros, and the mask `VALID`."""
    padded = {key: pad_sequence([row[key] for row in rows], batch_first=True) for key in rows[0]}
    firsts = [next(iter(row.values())) for row in rows]
    masks = [first.new_ones(len(first), dtype=torch.bool) for first in firsts]
    return padded | {VALID: pad_sequence(masks, batch_first=True)}


def append_padding(tensor: Tensor, item_count: int = 1, value: int = 0) -> Tensor:
    """`tensor`, of shape (rows, items, ...), with `item_count` more items of `value`."""
    return F.pad(tensor, (*(0, 0) * (tensor.ndim - 2), 0, item_count), value=value)


def _is_ragged(node: Any) -> bool:
    return (
        isinstance(node, list)
        and len(node) > 0
        and all(isinstance(row, Mapping) and "boxes" in row for row in node)
    )


def get_tensors(value: Tensors) -> list[Tensor]:
    """The tensor itself, or the tree's tensors."""
    return [value] if isinstance(value, Tensor) else list(value.tensors.values())


def map_tensors[T: Tensors](function: Callable[[Tensor], Tensor], value: T) -> T:
    """Apply `function` to the tensor, or to each tensor of the tree."""
    return cast(T, function(value) if isinstance(value, Tensor) else value.map(function))


def move_tensors[T: Tensors](
    value: T, device: torch.device | None = None, dtype: torch.dtype | None = None
) -> T:
    """`value` on `device`, with its floating-point tensors in `dtype`."""
    return map_tensors(lambda t: t.to(device, dtype if t.is_floating_point() else None), value)


def concatenate_rows[T: Tensors](parts: Sequence[T]) -> T:
    """`torch.cat` of tensors, or of trees of one structure. Lists of items are padded alike."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, Tensor):
        return cast(T, torch.cat(cast(list[Tensor], list(parts))))
    trees = cast(Sequence[TensorTree], parts)
    columns = {path: [tree.tensors[path] for tree in trees] for path in first.tensors}
    if any(path.rpartition(".")[2] == VALID for path in columns):
        columns = {path: _pad_to_longest(column) for path, column in columns.items()}
    return cast(T, replace(trees[0], tensors={p: torch.cat(c) for p, c in columns.items()}))


def _pad_to_longest(tensors: list[Tensor]) -> list[Tensor]:
    if tensors[0].ndim < 2:
        return tensors
    length = max(tensor.shape[1] for tensor in tensors)
    return [append_padding(tensor, length - tensor.shape[1]) for tensor in tensors]


def get_row_shape(value: Tensors) -> RowShape:
    """The shape of one row; for a tree, by path."""
    if isinstance(value, Tensor):
        return tuple(value.shape[1:])
    return {path: tuple(tensor.shape[1:]) for path, tensor in value.tensors.items()}


def serialize_rows(value: Tensors) -> Tensor:
    """One tensor with the content of `value`, row by row, for digests.

    A tree's tensors lie side by side as bytes, sorted by path, after the dimensions that they
    share. Version 1 checkpoints record digests of this layout.
    """
    if isinstance(value, Tensor):
        return value
    tensors = [value.tensors[path] for path in sorted(value.tensors)]
    shared = tensors[0].shape
    while any(tensor.shape[: len(shared)] != shared for tensor in tensors):
        shared = shared[:-1]
    parts = (
        t.flatten()
        .clone()
        .view(torch.uint8)
        .view(*shared, t.itemsize * t.shape[len(shared) :].numel())
        for t in tensors
    )
    return torch.cat(list(parts), -1)


def describe_tensors(value: Tensors) -> str:
    """Shapes and dtypes, for an error message."""
    if isinstance(value, Tensor):
        return f"shape {tuple(value.shape)} and dtype {value.dtype}"
    return ", ".join(f"{path} ({describe_tensors(t)})" for path, t in value.tensors.items())


def count_row_elements(value: Tensors) -> int:
    """The number of elements in one row, over all tensors."""
    return sum(tensor.shape[1:].numel() for tensor in get_tensors(value))

"""Convert a table's label cells to the task's labels: classes, groups, numbers or vectors."""

import ast
import contextlib
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from dnnfl_fast.data.classes import SORTED_RULE, Classes, ClassMap, map_classes, normalize_name
from dnnfl_fast.data.labels import is_list, parse_class_name
from dnnfl_fast.data.tables import is_unicode_table
from dnnfl_fast.errors import InputError

# The last two also occur within class names, so they separate only for task "multilabel".
_SEPARATORS = "|;, "
_EXAMPLE_COUNT = 1024
_NON_ASCII_SUFFIX = re.compile(r"[^\x00-\x7f].*", re.DOTALL)


@dataclass(frozen=True)
class LabelSpace:
    """What the model and the user determine about the labels."""

    class_count: int
    task_name: str = "classification"
    classes: Classes | None = None
    model_class_names: Sequence[str] = ()

    def map_names(self, names: Sequence[str]) -> ClassMap:
        """Map distinct `names` to class indices; for task "embedding", to arbitrary groups."""
        if self.task_name == "embedding":
            groups = dict(enumerate(sorted(names)))
            return ClassMap({name: index for index, name in groups.items()}, "group", groups)
        return map_classes(names, self.class_count, self.classes, self.model_class_names)

    def get_known_names(self) -> Collection[str]:
        return self.model_class_names if self.classes is None else self.classes


def convert_cells(
    cells: Sequence[str], columns: Sequence[str], space: LabelSpace
) -> tuple[Tensor, ClassMap]:
    """Convert label cells to a tensor with a row for each.

    Args:
        cells: One per input. The cells of several columns arrive as one list, "['1', '0']".
        columns: The headers of those columns; empty for a single column.
        space: The task and the model's classes.

    Returns:
        The labels, and the mapping that produced them.
    """
    vectors, task_name = _parse_vectors(cells), space.task_name
    if columns and vectors is None:
        cell = next(cell for cell in cells if _parse_vectors([cell]) is None)
        raise InputError(f"the label columns {', '.join(columns)} must hold numbers, got {cell}")
    if vectors is not None and task_name in ("classification", "binary", "multilabel"):
        if are_binary(vectors) and vectors.shape[1] == space.class_count:
            vectors, class_map = _order_columns(vectors, columns, space)
            if task_name == "multilabel":
                return vectors, class_map
            if are_one_hot(vectors):
                return vectors.argmax(1), class_map
        elif columns:
            raise InputError(
                f"task {task_name!r} requires {space.class_count} label columns of 0 and 1, got "
                f"{len(columns)} with values from {vectors.min():g} to {vectors.max():g}"
            )
    elif vectors is not None:
        return vectors, ClassMap({name: i for i, name in enumerate(columns)}, "their values", {})
    if task_name == "multilabel":
        name_lists = _split_cells(cells, space, _SEPARATORS)
        class_map = _map_table_names({name for names in name_lists for name in names}, space)
        return _encode_multi_hot(name_lists, class_map.indices, space.class_count), class_map
    if cell := next(filter(is_list, cells), ""):
        raise InputError(
            f"expected one class name or index as the label, got {cell[:40]!r}; for several "
            "classes per input, pass --task multilabel"
        )
    if task_name == "regression":
        if invalid := [cell for cell in cells if parse_number(cell) is None]:
            raise InputError(f"task 'regression' requires numbers as labels, got {invalid[0]!r}")
        return torch.tensor([float(cell) for cell in cells]), ClassMap({}, "their values", {})
    names = [*map(parse_class_name, cells)]
    class_map = _map_table_names(names, space)
    return torch.tensor([class_map.indices[name] for name in names]), class_map


def reject_encoding_dependent_order(class_map: ClassMap, path: Path) -> None:
    """Raise InputError if the classes' sorted order depends on the code page of table `path`.

    A few class names do not identify a code page, and each code page sorts them differently.
    """
    if class_map.rule != SORTED_RULE:
        return
    names = {index: name for name, index in class_map.indices.items() if not name.isascii()}
    ascii_prefixes = {_NON_ASCII_SUFFIX.sub("", name) for name in names.values()}
    if len(ascii_prefixes) < len(names) and not is_unicode_table(path):
        raise InputError(
            f"{path} is not in UTF-8 or UTF-16, and the sorted order of its classes depends on "
            "its encoding: save it in UTF-8, or list the classes in the model's order "
            "(--classes FILE)"
        )


def create_example_labels(cells: Sequence[str], space: LabelSpace) -> Tensor:
    """Return labels of the kind that `cells` hold, before the task and class count are known."""
    sample = cells[:: len(cells) // _EXAMPLE_COUNT + 1]
    if (vectors := _parse_vectors(sample)) is not None:
        return vectors.argmax(1) if are_one_hot(vectors) else vectors  # One-hot rows are classes.
    numbers = [*map(parse_number, sample)]
    if space.classes is None and None not in numbers:
        return torch.tensor(numbers)
    name_lists = _split_cells(sample, space, _SEPARATORS[:2])
    if all(len(names) == 1 for names in name_lists):
        return torch.arange(2)
    names = {name for names in _split_cells(cells, space, _SEPARATORS[:2]) for name in names}
    return torch.ones(2, max(2, len(space.get_known_names() or names)))


def parse_number(cell: str) -> float | None:
    """Return the finite number in `cell`, or None."""
    with contextlib.suppress(ValueError):
        return number if math.isfinite(number := float(cell)) else None
    return None


def _map_table_names(names: Collection[str], space: LabelSpace) -> ClassMap:
    """Without a class list, spellings such as `Cat` and `cat` count as the most frequent one."""
    get_key: Callable[[str], str] = normalize_name if space.classes is None else str
    counts = Counter(names)
    spellings: dict[str, str] = {}
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        spellings.setdefault(get_key(name), name)
    class_map = space.map_names(distinct_names := sorted(spellings.values()))
    if class_map.rule == SORTED_RULE:
        _reject_ambiguous_order(distinct_names)
    variants = {name: class_map.indices[spellings[get_key(name)]] for name in counts}
    return class_map._replace(indices=class_map.indices | variants)


def _reject_ambiguous_order(names: list[str]) -> None:
    """Raise InputError if the sorted `names` have another order without case, or as numbers."""
    listed, hint = ", ".join(names[:5]), "list them in the model's order (--classes FILE)"
    if names != sorted(names, key=normalize_name):
        raise InputError(
            "the sorted order of the table's classes depends on their letter case "
            f"({listed}): {hint}"
        )
    numbers = [number for name in names if (number := parse_number(name)) is not None]
    if len(numbers) == len(names) and numbers != sorted(numbers):
        raise InputError(
            f"the table's classes ({listed}) have one order as text and another as numbers: {hint}"
        )


def _order_columns(
    vectors: Tensor, columns: Sequence[str], space: LabelSpace
) -> tuple[Tensor, ClassMap]:
    """Permute multi-hot columns into the model's class order, if its class names are known."""
    if not columns or not space.get_known_names():
        indices = {name: index for index, name in enumerate(columns)}
        return vectors.long(), ClassMap(indices, "column order", dict(enumerate(columns)))
    class_map = space.map_names(columns)
    order = torch.tensor([class_map.indices[name] for name in columns])
    if len(order.unique()) < len(order):
        raise InputError(f"two of the label columns {', '.join(columns)} name the same class")
    return vectors[:, order.argsort()].long(), class_map


def _parse_list(cell: str) -> list[str]:
    try:
        return [str(item) for item in ast.literal_eval(cell)]
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise InputError(f"the label {cell[:40]!r} is not a list of names or numbers") from error


def _parse_vectors(cells: Sequence[str]) -> Tensor | None:
    """Return (cells, values) if the cells are lists of equally many numbers, else None."""
    if not all(map(is_list, cells)):
        return None
    rows = [[*map(parse_number, _parse_list(cell))] for cell in cells]
    if len({len(row) for row in rows}) > 1 or any(not row or None in row for row in rows):
        return None
    return torch.tensor(rows)


def are_binary(labels: Tensor) -> bool:
    """Whether every label is 0 or 1."""
    return bool(((labels == 0) | (labels == 1)).all())


def are_one_hot(labels: Tensor) -> bool:
    """Whether each row of `labels` has a single 1 among zeros."""
    return are_binary(labels) and bool((labels.sum(1) == 1).all())


def _split_cells(cells: Sequence[str], space: LabelSpace, separators: str) -> list[list[str]]:
    """Split at the first of `separators` that occurs outside of the known class names."""
    known_names = set(space.get_known_names())
    unknown = {cell for cell in cells if not is_list(cell)} - known_names
    separator = next((s for s in separators if any(s in cell for cell in unknown)), None)

    def split_cell(cell: str) -> list[str]:
        if is_list(cell):
            return _parse_list(cell)
        return cell.split(separator) if separator and cell in unknown else [cell]

    return [[name.strip() for name in split_cell(cell) if name.strip()] for cell in cells]


def _encode_multi_hot(
    name_lists: Sequence[Sequence[str]], indices: dict[str, int], class_count: int
) -> Tensor:
    labels = torch.zeros(len(name_lists), class_count, dtype=torch.int8)
    rows = [row for row, names in enumerate(name_lists) for _ in names]
    labels[rows, [indices[name] for names in name_lists for name in names]] = 1
    return labels

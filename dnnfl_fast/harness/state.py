"""Mergeable state: what the data loop saves in checkpoints and exchanges between processes."""

from collections.abc import Mapping
from typing import Any, Protocol

from torch import Tensor

from dnnfl_fast.errors import InputError

type State = tuple[dict[str, Any], dict[str, Tensor]]
"""A JSON-serializable header, and tensors by name."""


class Mergeable(Protocol):
    """An accumulator whose results over disjoint sets of inputs can be combined in any order."""

    def export_state(self) -> State:
        """Return the whole state. The tensors may be views, on any device."""

    def merge_state(self, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        """Add the exported state of an accumulator over other inputs, or none.

        The tensors are on the CPU, and the header may have passed through JSON.
        """


def require_equal_jobs(expected: Mapping[str, Any], actual: Mapping[str, Any], prefix: str) -> None:
    """Raise InputError, starting with `prefix`, that names the first parameter that differs."""
    for name in {**expected, **actual}:
        first, second = expected.get(name), actual.get(name)
        if first == second:
            continue
        if isinstance(first, list) and isinstance(second, list):
            pairs = zip([*first, "absent"], [*second, "absent"], strict=False)
            first, second = next(pair for pair in pairs if pair[0] != pair[1])
        raise InputError(f"{prefix}: the runs have different {name}: {first} and {second}")

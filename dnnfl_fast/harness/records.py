"""An accumulator of per-input records."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from dnnfl_fast.errors import InputError, is_out_of_memory
from dnnfl_fast.harness.state import State

INDICES = "indices"
"""The column that holds each input's index in its source."""
_MAX_PENDING_BYTES = 1 << 25


class RecordTable:
    """Named columns with one row per input. `pop_columns` orders the rows by input index.

    A result that depends on the order of the inputs is therefore the same after a resumed or
    distributed run as after an uninterrupted run in one process.

    Args:
        device: Where the columns are stored.
        capacity: The expected number of rows, if known. Columns are allocated once at this size.
        transforms: By column, a row-wise function that is cheaper on many rows at once. It is
            applied to about 32 MB of appended rows at a time, and only its result is stored.
    """

    def __init__(
        self,
        device: torch.device,
        capacity: int | None = None,
        transforms: Mapping[str, Callable[[Tensor], Tensor] | None] | None = None,
    ) -> None:
        self._device, self._capacity = device, capacity or 0
        self._transforms = transforms or {}
        self._columns: dict[str, _Column] = {}

    def append(self, indices: Tensor | None, columns: Mapping[str, Tensor | None]) -> None:
        """Copy a batch into the table.

        Args:
            indices: The batch's `positions`.
            columns: Batch-first tensors. A column that is None must be None in every batch.
        """
        if indices is None:
            raise ValueError("indices must be the batch's positions, got None")
        for name, rows in {INDICES: indices, **columns}.items():
            if rows is not None:
                self._get_column(name).append(rows)

    def pop_columns(self) -> dict[str, Tensor]:
        """Return every column, `INDICES` included, sorted by input index, and empty the table."""
        columns = self.export_state()[1]
        self._columns = {}
        if columns and (columns[INDICES].diff() < 0).any():
            order = columns[INDICES].argsort()
            for name in columns:  # One at a time, since a column may take gigabytes.
                columns[name] = columns[name][order]
        return columns

    def export_state(self) -> State:
        return {}, {name: column.get_rows() for name, column in self._columns.items()}

    def merge_state(self, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        for name, rows in tensors.items():
            column = self._get_column(name)
            column.flush()
            column.store(rows)

    def _get_column(self, name: str) -> "_Column":
        if name not in self._columns:
            transform = self._transforms.get(name)
            self._columns[name] = _Column(name, self._device, self._capacity, transform)
        return self._columns[name]


class _Column:
    """A buffer that is filled in place, because concatenating would need twice the memory."""

    def __init__(
        self,
        name: str,
        device: torch.device,
        capacity: int,
        transform: Callable[[Tensor], Tensor] | None,
    ) -> None:
        self._name, self._device, self._capacity = name, device, capacity
        self._transform = transform
        self._buffer = torch.empty(0, device=device)
        self._row_count = 0
        self._pending: list[Tensor] = []

    def append(self, rows: Tensor) -> None:
        if not self._transform:
            self.store(rows)
            return
        self._pending.append(rows)
        if len(self._pending) * rows.nbytes >= _MAX_PENDING_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._transform and self._pending:
            rows, self._pending = torch.cat(self._pending), []
            self.store(self._transform(rows))

    def store(self, rows: Tensor) -> None:
        start, stop = self._row_count, self._row_count + len(rows)
        if stop > len(self._buffer) or not start:
            grown = self._allocate(self._capacity if stop <= self._capacity else 2 * stop, rows)
            if start:
                grown[:start] = self._buffer[:start]
            self._buffer = grown
        self._buffer[start:stop] = rows
        self._row_count = stop

    def get_rows(self) -> Tensor:
        self.flush()
        return self._buffer[: self._row_count]

    def _allocate(self, row_count: int, like: Tensor) -> Tensor:
        try:
            return like.new_empty(row_count, *like.shape[1:], device=self._device)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise InputError(
                f"{self._name} needs {row_count * like[0].nbytes / 2**30:,.1f} GiB for "
                f"{row_count:,} inputs: use fewer inputs or layers"
            ) from error

"""Read the arrays of an .npz file whole, or a few rows at a time."""

import contextlib
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from dnnfl_fast.errors import InputError

MAX_LOADED_BYTES = 1 << 30
"""The size of the largest array that is read into memory whole."""
_CHUNK_BYTES = 1 << 24


@dataclass(frozen=True)
class NpzArray:
    """An array in an .npz file, of which only the header has been read."""

    path: Path
    member: zipfile.ZipInfo
    data_offset: int
    stored_shape: tuple[int, ...]
    is_fortran_order: bool
    dtype: np.dtype[Any]
    transform: Callable[[Any], Any] = np.asarray
    """Applied to the rows that are read. It must keep their number and order."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape after `transform`."""
        empty = np.empty((0, *self.stored_shape[1:]), self.dtype)
        return (*self.stored_shape[:1], *self.transform(empty).shape[1:])

    @property
    def nbytes(self) -> int:
        return math.prod(self.stored_shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.stored_shape[0]

    def load(self) -> Any:
        """Read the whole array, which must not exceed `MAX_LOADED_BYTES`."""
        if self.nbytes > MAX_LOADED_BYTES:
            hint = ": save np.ascontiguousarray(array), which is streamed"
            raise InputError(
                f"{self.path}: {self.member.filename} has {self.nbytes:,} bytes, but the limit for "
                f"labels and for arrays in Fortran order is {MAX_LOADED_BYTES:,}"
                f"{hint if self.is_fortran_order else ''}"
            )
        with _open_archive(self.path) as archive, archive.open(self.member) as file:
            return self.transform(npy_format.read_array(file))

    def read_chunks(self, rows: Sequence[int], chunk_size: int | None = None) -> Iterator[Any]:
        """Read `rows` in one pass over the file.

        Args:
            rows: Ascending indices along the first axis.
            chunk_size: The number of rows in each chunk; by default, about 16 MB of them.

        Yields:
            Consecutive chunks of `rows`, each after `transform`.
        """
        row_bytes = self.nbytes // max(1, len(self))
        chunk_size = chunk_size or max(1, _CHUNK_BYTES // max(1, row_bytes))
        parts = (rows[start : start + chunk_size] for start in range(0, len(rows), chunk_size))
        if self.is_fortran_order:
            array = self.load()
            yield from (array[list(part)] for part in parts)
            return
        with _open_archive(self.path) as archive, archive.open(self.member) as file:
            for part in parts:
                chunk = np.empty((len(part), *self.stored_shape[1:]), self.dtype)
                run_length = len(part) if part[-1] - part[0] < len(part) else 1
                for index in range(0, len(part), run_length):
                    file.seek(self.data_offset + part[index] * row_bytes)
                    data = np.frombuffer(file.read(run_length * row_bytes), self.dtype)
                    run = chunk[index : index + run_length]
                    run[...] = data.reshape(run.shape)
                yield self.transform(chunk)


def list_arrays(path: Path) -> dict[str, NpzArray]:
    """Read the header of each array in the .npz file at `path`, and return the arrays by name."""
    arrays = {}
    with _open_archive(path) as archive:
        for member in archive.infolist():
            if not member.filename.endswith(".npy"):
                continue
            with archive.open(member) as file:
                if npy_format.read_magic(file) == (1, 0):
                    header = npy_format.read_array_header_1_0(file)
                else:
                    header = npy_format.read_array_header_2_0(file)
                name = member.filename.removesuffix(".npy")
                arrays[name] = NpzArray(path, member, file.tell(), *header)
    return arrays


@contextlib.contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not an .npz file of plain arrays: {error}") from error

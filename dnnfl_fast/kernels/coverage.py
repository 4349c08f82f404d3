"""The coverage kernels as functions of tensors: values to marks, and marks to a covered set."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dnnfl_fast.errors import InputError
from dnnfl_fast.kernels import backends
from dnnfl_fast.kernels.arguments import FORMS, WORD_BITS, Cover, MarkJob

MAX_SECTIONS = torch.iinfo(torch.int16).max
MAX_IDS = torch.iinfo(torch.int32).max
# The greedy kernel returns after about this many marks for each leading row, so that it can be
# interrupted.
_MARKS_PER_CALL = 1 << 26
_LOW_HALF = 0xFFFFFFFF


class Values:
    """Neurons' values, read in place: for each layer, float32 inputs × neurons."""

    def __init__(self, layers: Sequence[Tensor]) -> None:
        self.rows, self.device, self.neurons = len(layers[0]), layers[0].device, 0
        self.layers = list(layers)
        table: list[int] = []
        for layer in layers:
            (rows, size), (row_stride, step) = layer.shape, layer.stride()
            actual = layer.dtype, layer.device, rows, size > 0, step == 1 or size == 1 or not rows
            if actual != (torch.float32, self.device, self.rows, True, True):
                raise InputError(
                    f"every layer needs {self.rows} dense float32 rows on {self.device}, got "
                    f"shape {tuple(layer.shape)} of {layer.dtype} on {layer.device}"
                )
            table += self.neurons, layer.data_ptr(), row_stride
            self.neurons += size
        # Creating it directly on a GPU would synchronize with the queued work.
        on_host = torch.tensor([*table, self.neurons, 0, 0], device="cpu")
        self.table = on_host.to(self.device, non_blocking=True)
        self.nonfinite = torch.zeros(self.rows, dtype=torch.bool, device=self.device)
        """Each kernel sets this for the inputs that have such a value."""

    def empty(self, columns: int, dtype: torch.dtype, spare: "Marks | None" = None) -> Tensor:
        """Allocate marks. A CPU reuses `spare`, since page faults cost as much as the writes."""
        shape, old = (self.rows, columns), spare and spare.data
        if old is not None and (old.shape, old.dtype, old.device) == (shape, dtype, self.device):
            return old if old.is_cpu else torch.empty_like(old)
        return torch.empty(shape, dtype=dtype, device=self.device)


class Marks(NamedTuple):
    """The items that each input hits, a row per input. The dtype of `data` says in which form.

    int64: a bit per item. int16: mark m in column c is item c * stride + m. int32: the items'
    numbers, distinct within a row. A negative int16 or int32 mark is no item.
    """

    data: Tensor
    span: int
    """Every item's number is below this."""
    stride: int = 0


def count_words(bits: int) -> int:
    """Words of a covered set that hold this many items."""
    return -(-bits // WORD_BITS)


def mark_exceeding(
    values: Values, high: Tensor | None, low: Tensor | None = None, spare: Marks | None = None
) -> Marks:
    """An item per neuron above `high`; then, from the next word, one per neuron below `low`.

    Here and in `mark_sections`, the memory of `spare` marks may be used again.
    """
    columns = count_words(values.neurons) * ((high is not None) + (low is not None))
    out = values.empty(columns, torch.int64, spare)
    _run_mark_kernel("exceed", values, out, low, high)
    return Marks(out, columns * WORD_BITS)


def mark_sections(
    values: Values, low: Tensor, high: Tensor, count: int, spare: Marks | None = None
) -> Marks:
    """Which of `count` (at most MAX_SECTIONS) equal parts of [low, high] each value is in."""
    out = values.empty(values.neurons, torch.int16, spare)
    _run_mark_kernel("sections", values, out, low, high, count)
    return Marks(out, values.neurons * count, count)


def mark_top_neurons(values: Values, count: int) -> Marks:
    """The `count` largest neurons of each layer; among equals, the first."""
    out = values.empty(len(values.layers) * count, torch.int32)
    _run_mark_kernel("top", values, out, None, None, count)
    return Marks(out, values.neurons)


def cover_items(marks: Marks, covered: Tensor) -> tuple[Tensor, Tensor]:
    """Add the rows in order to `covered` (int64, a bit per item).

    Returns how many items each row has, and how many of them it was the first to cover.
    """
    totals, gains = covered.new_zeros((2, len(marks.data)))
    job = _make_cover_job(marks, covered)._replace(totals=totals.data_ptr(), gains=gains.data_ptr())
    if marks.data.numel():
        backends.get_backend(covered.device).run("cover", job, covered.device)
    return totals, gains


def select_greedily(marks: Marks, totals: Tensor) -> tuple[Tensor, Tensor]:
    """The rows picked by always taking the one that adds most items, the first among equals.

    Returns those rows and how many items each added; it stops when no row adds any. `totals` are
    the rows' item counts, as `cover_items` gives them.
    """
    rows, device = len(totals), totals.device
    covered = totals.new_zeros(count_words(marks.span))
    picks = totals.new_zeros(rows + 1)
    columns = marks.data.shape[1]
    open_columns = totals.new_full((rows, count_words(columns)), -1)
    if columns % WORD_BITS:
        open_columns[:, -1] = (1 << columns % WORD_BITS) - 1
    # In the form of csrc/core/criteria.h's ranks. A falling sequence is a heap.
    heap = ((totals << 32) + (_LOW_HALF - torch.arange(rows, device=device))).sort(descending=True)
    job = _make_cover_job(marks, covered)._replace(
        heap=heap.values.data_ptr(),
        open=open_columns.data_ptr(),
        picks=picks.data_ptr(),
        steps=_MARKS_PER_CALL // (columns + 1024) + 1,
    )
    while rows and int(heap.values[0]) >> 32:
        backends.get_backend(device).run("greedy", job, device)
    ranks = picks[1 : 1 + int(picks[0])]
    return _LOW_HALF - (ranks & _LOW_HALF), ranks >> 32


def _run_mark_kernel(
    kernel: str,
    values: Values,
    out: Tensor,
    low: Tensor | None,
    high: Tensor | None,
    count: int = 0,
) -> None:
    for bound in (low, high):
        if bound is not None:
            _require_tensor("bounds", bound, torch.float32, (values.neurons,), out.device)
    job = MarkJob(
        values.table.data_ptr(),
        len(values.layers),
        values.rows,
        values.neurons,
        values.nonfinite.data_ptr(),
        out.data_ptr(),
        out.shape[1],
        0 if low is None else low.data_ptr(),
        0 if high is None else high.data_ptr(),
        count,
    )
    if out.numel():
        backends.get_backend(out.device).run(kernel, job, out.device)


def _make_cover_job(marks: Marks, covered: Tensor) -> Cover:
    data = marks.data
    _require_tensor("marks", data, data.dtype, tuple(data.shape), covered.device)
    _require_tensor("covered", covered, torch.int64, (count_words(marks.span),), data.device)
    form, (rows, columns) = FORMS[data.dtype], data.shape
    return Cover(
        form, data.data_ptr(), rows, columns, marks.stride, covered.data_ptr(), len(covered)
    )


def _require_tensor(
    name: str, tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device
) -> None:
    actual = tensor.dtype, tuple(tensor.shape), tensor.device
    if actual != (dtype, shape, device) or not tensor.is_contiguous():
        raise InputError(f"{name} must be contiguous and {(dtype, shape, device)}, got {actual}")

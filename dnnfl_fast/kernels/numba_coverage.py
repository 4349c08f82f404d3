"""The Numba twin of csrc/core/criteria.h and cover.h. Each kernel does the tasks [begin, end)."""

from typing import Any

import numpy as np
from numba import carray, types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from dnnfl_fast.kernels.arguments import WORD_BITS
from dnnfl_fast.kernels.numba_kernels import kernel, make_pointer

_LOW_HALF = 0xFFFFFFFF
_ABOVE_RANKS = np.iinfo(np.int64).max
_BELOW_RANKS = np.iinfo(np.int64).min


@intrinsic
def _count_set_bits(context: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.int64), generate


@kernel
def _convert_to_ordinal(bits: int) -> int:
    return -(bits & 0x7FFFFFFF) if bits < 0 else bits


@kernel
def _encode_rank(score: int, index: int) -> int:
    return (score << 32) + (_LOW_HALF - index)


@kernel
def _decode_index(rank: int) -> int:
    return _LOW_HALF - (rank & _LOW_HALF)


@kernel
def _read_layer(job: Any, layer: int, row: int) -> tuple[int, Any]:
    """A layer's first neuron, and the bits of its values in a row, which it flags if need be."""
    table = carray(make_pointer(job.table), (job.layers + 1, 3), np.int64)
    start, data, row_stride = table[layer]
    values = carray(
        make_pointer(data + 4 * row * row_stride), table[layer + 1, 0] - start, np.int32
    )
    largest = 0
    for index in range(len(values)):
        largest = max(largest, values[index] & 0x7FFFFFFF)
    if largest >= 0x7F800000:
        carray(make_pointer(job.flags), job.rows, np.uint8)[row] = 1
    return start, values


@kernel
def exceed(job: Any, begin: int, end: int) -> None:
    """A task is a row."""
    out = carray(make_pointer(job.out), (job.rows, job.out_stride), np.int64)
    answers = np.zeros((job.neurons + WORD_BITS - 1) // WORD_BITS * WORD_BITS, np.uint8)
    for row in range(begin, end):
        column = 0
        for address, sign in ((job.high, 1), (job.low, -1)):
            if not address:
                continue
            for layer in range(job.layers):
                start, values = _read_layer(job, layer, row)
                bounds = carray(make_pointer(address + 4 * start), len(values), np.int32)
                own = answers[start:]
                for index in range(len(values)):
                    own[index] = (
                        sign
                        * (_convert_to_ordinal(values[index]) - _convert_to_ordinal(bounds[index]))
                        > 0
                    )
            for word in answers.reshape(-1, WORD_BITS):
                bits = np.int64(0)
                for bit in range(WORD_BITS):
                    bits |= np.int64(word[bit]) << bit
                out[row, column] = bits
                column += 1


@kernel
def sections(job: Any, begin: int, end: int) -> None:
    """A task is a row."""
    lows = carray(make_pointer(job.low), job.neurons, np.float32)
    highs = carray(make_pointer(job.high), job.neurons, np.float32)
    out = carray(make_pointer(job.out), (job.rows, job.out_stride), np.int16)
    for row in range(begin, end):
        for layer in range(job.layers):
            start, bits = _read_layer(job, layer, row)
            values, own = bits.view(np.float32), out[row, start:]
            own_lows, own_highs = lows[start:], highs[start:]
            for index in range(len(values)):
                value = np.float64(values[index])
                low, high = np.float64(own_lows[index]), np.float64(own_highs[index])
                position = job.number * (value - low) / (high - low)
                clamped = min(position if position > 0 else 0.0, job.number - 1.0)
                own[index] = np.int16(clamped if (value >= low) & (value <= high) else -1.0)


@kernel
def top(job: Any, begin: int, end: int) -> None:
    """A task is a row."""
    out = carray(make_pointer(job.out), (job.rows, job.layers, job.number), np.int32)
    for row in range(begin, end):
        for layer in range(job.layers):
            start, values = _read_layer(job, layer, row)
            ceiling = _ABOVE_RANKS
            for position in range(job.number):
                best = _BELOW_RANKS
                for index in range(len(values)):
                    rank = _encode_rank(_convert_to_ordinal(values[index]), start + index)
                    best = max(best, rank if rank < ceiling else _BELOW_RANKS)
                out[row, layer, position] = -1 if best == _BELOW_RANKS else _decode_index(best)
                ceiling = best


@kernel
def _get_item_bits(job: Any, marks: Any, column: int) -> tuple[Any, Any]:
    """A word of the covered set, and the bits that a mark has in it."""
    mark = np.int64(marks[column])
    if not job.form:
        return column, mark
    item = column * job.stride + max(mark, 0)
    return item >> 6, np.int64(mark >= 0) << (item & 63)


@kernel
def _cover_row(job: Any, marks: Any) -> tuple[int, int]:
    """Cover a row's items. Returns how many it has, and how many were new."""
    covered = carray(make_pointer(job.covered), job.words, np.int64)
    total = new_bits = 0
    for column in range(len(marks)):
        word, bits = _get_item_bits(job, marks, column)
        total += _count_set_bits(bits)
        new_bits += _count_set_bits(bits & ~covered[word])
        covered[word] |= bits
    return total, new_bits


@kernel
def _compute_gain(job: Any, marks: Any, open_columns: Any) -> int:
    covered = carray(make_pointer(job.covered), job.words, np.int64)
    total = 0
    for index in range(len(open_columns)):
        kept = rest = open_columns[index]
        while rest:
            bit = trailing_zeros(rest)
            word, bits = _get_item_bits(job, marks, index * WORD_BITS + bit)
            new_bits = bits & ~covered[word]
            total += _count_set_bits(new_bits)
            kept ^= np.int64(new_bits == 0) << bit
            rest ^= 1 << bit
        open_columns[index] = kept
    return total


@kernel
def cover(job: Any, mark: Any, begin: int, end: int) -> None:
    """There is one task."""
    marks = carray(make_pointer(job.marks), (job.rows, job.columns), mark)
    totals = carray(make_pointer(job.totals), job.rows, np.int64)
    gains = carray(make_pointer(job.gains), job.rows, np.int64)
    for row in range(job.rows * (end - begin)):
        totals[row], gains[row] = _cover_row(job, marks[row])


@kernel
def _replace_top(heap: Any, rank: int) -> None:
    position, child = 0, 1
    while child < len(heap):
        child += child + 1 < len(heap) and heap[child + 1] > heap[child]
        if heap[child] <= rank:
            break
        heap[position] = heap[child]
        position, child = child, 2 * child + 1
    heap[position] = rank


@kernel
def greedy(job: Any, mark: Any, begin: int, end: int) -> None:
    """There is one task. It counts one leader at a time, which picks the same rows."""
    marks = carray(make_pointer(job.marks), (job.rows, job.columns), mark)
    heap = carray(make_pointer(job.heap), job.rows, np.int64)
    words = (job.columns + WORD_BITS - 1) // WORD_BITS
    open_columns = carray(make_pointer(job.open), (job.rows, words), np.int64)
    picks = carray(make_pointer(job.picks), job.rows + 1, np.int64)
    for _ in range(job.steps * (end - begin)):
        if not heap[0] >> 32:
            return
        row = _decode_index(heap[0])
        _replace_top(heap, _encode_rank(_compute_gain(job, marks[row], open_columns[row]), row))
        if heap[0] >> 32 and _decode_index(heap[0]) == row:
            picks[0] += 1
            picks[picks[0]] = heap[0]
            _replace_top(heap, 0)
            _cover_row(job, marks[row])

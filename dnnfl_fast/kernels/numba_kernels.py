"""The Numba twin of csrc/core and csrc/cpu. Each kernel does the tasks [begin, end).

Numba has no 16-bit floats, so elements are read as unsigned integers, as in csrc/core/elements.h.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from dnnfl_fast.kernels.arguments import LANES, PLANES, TILE

Array = np.ndarray[Any, Any]
kernel = njit(nogil=True, cache=True, error_model="numpy")
_RUN = 255
_PREFETCH_DISTANCE = 8192
_WORDS = LANES // 4


@intrinsic
def make_pointer(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), generate


@intrinsic
def _prefetch(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address_type, flag = context.get_value_type(types.voidptr), ir.IntType(32)
        prototype = ir.FunctionType(ir.VoidType(), [address_type, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
        builder.call(
            function, [builder.inttoptr(arguments[0], address_type), flag(0), flag(3), flag(1)]
        )

    return types.void(types.int64), generate


@kernel
def _get_itemsize(word: Any) -> int:
    return int(np.iinfo(word).bits) // 8


@kernel
def _get_row(address: int, source: Any, row: int, word: Any) -> Any:
    start = address + row * source.row_stride * _get_itemsize(word)
    return carray(make_pointer(start), source.channels * source.positions, word)


@kernel
def _get_comparison_constants(scan: Any, word: Any) -> Any:
    """(low, span, magnitude mask, infinity): x is active when x - low, wrapping, is below span."""
    sign = 1 << (8 * _get_itemsize(word) - 1)
    low = 0 if scan.threshold & sign else scan.threshold + 1
    span = scan.threshold if scan.threshold & sign else sign - low
    infinity = (0x7F800000, 0x7C00, 0x7F80)[scan.format]
    return word(low), word(span), word(sign - 1), word(infinity)


@kernel
def _flag_nonfinite(scan: Any, source: Any, row: int) -> None:
    carray(make_pointer(scan.flags + row * scan.flag_stride + source.site), 1, np.uint8)[0] = 1


@kernel
def pack(scan: Any, source: Any, word: Any, begin: int, end: int) -> None:
    """A task is a tile of a row."""
    low, span, mask, infinity = _get_comparison_constants(scan, word)
    size, itemsize = source.channels * source.positions, _get_itemsize(word)
    tiles = (size + TILE - 1) // TILE
    lanes, padded = np.empty(LANES, word), np.empty(TILE, word)
    for task in range(begin, end):
        row, tile = task // tiles, task % tiles
        address = source.data + (row * source.row_stride + tile * TILE) * itemsize
        left = size - tile * TILE
        if left < TILE:
            padded[:] = 0
            padded[:left] = carray(make_pointer(address), left, word)
            address = np.int64(padded.ctypes.data)
        planes = carray(make_pointer(address), (PLANES, LANES), word)
        lanes[:] = 0
        largest = word(0)
        for plane in range(PLANES):
            for line in range(0, LANES * itemsize, 64):
                _prefetch(address + plane * LANES * itemsize + _PREFETCH_DISTANCE + line)
            bit = word(1 << plane)
            for lane in range(LANES):
                value = planes[plane, lane]
                lanes[lane] |= bit if word(value - low) < span else word(0)
                largest = max(largest, word(value & mask))
        address = scan.out + row * scan.out_stride + source.offset + tile * LANES
        out = carray(make_pointer(address), LANES, np.uint8)
        for lane in range(LANES):
            out[lane] = lanes[lane]
        if largest >= infinity:
            _flag_nonfinite(scan, source, row)
    padded[0] = 0  # Keeps it alive while only its address is in use.


@kernel
def _get_totals(scan: Any, source: Any, row: int, plane: int) -> Any:
    index = row * scan.out_stride + plane * scan.plane_stride + source.offset
    return carray(make_pointer(scan.out + 8 * index), source.channels, np.float64)


@kernel
def hits(scan: Any, source: Any, word: Any, begin: int, end: int) -> None:
    """A task is a row."""
    low, span, mask, infinity = _get_comparison_constants(scan, word)
    length = source.channels if source.interleaved else source.positions
    for row in range(begin, end):
        lines = _get_row(source.data, source, row, word).reshape(-1, length)
        totals = _get_totals(scan, source, row, 0)
        largest = word(0)
        for line in range(len(lines)):
            values = lines[line]
            if source.interleaved:
                for index in range(length):
                    totals[index] += word(values[index] - low) < span
                    largest = max(largest, word(values[index] & mask))
            else:
                total = 0
                for index in range(length):
                    total += word(values[index] - low) < span
                    largest = max(largest, word(values[index] & mask))
                totals[line] += total
        if largest >= infinity:
            _flag_nonfinite(scan, source, row)


@kernel
def _convert_to_float(element: Any, format: int) -> Any:
    if format != 1:
        return np.uint32(element << (16 if format == 2 else 0)).view(np.float32)
    magnitude = element & 0x7FFF
    normal = np.uint32((magnitude << 13) + ((127 - 15) << 23)).view(np.float32)
    value = np.float32(magnitude * 2.0**-24) if magnitude < 0x400 else normal
    return -value if element & 0x8000 else value


@njit(nogil=True, cache=True, fastmath={"reassoc"})
def _add_terms(scan: Any, source: Any, word: Any, begin: int, end: int, both: bool) -> None:
    """Σx, and with `both` Σxy too."""
    unused = np.zeros(source.channels)
    _, _, mask, infinity = _get_comparison_constants(scan, word)
    length = source.channels if source.interleaved else source.positions
    for row in range(begin, end):
        xs = _get_row(source.data, source, row, word).reshape(-1, length)
        ys = _get_row(source.other, source, row, word).reshape(-1, length)
        sums = _get_totals(scan, source, row, 0)
        products = _get_totals(scan, source, row, 1) if both else unused
        largest = word(0)
        for line in range(len(xs)):
            total = product = 0.0
            for index in range(length):
                x = np.float64(_convert_to_float(xs[line, index], scan.format))
                y = _convert_to_float(ys[line, index], scan.format)
                largest = max(largest, word(xs[line, index] & mask))
                if source.interleaved:
                    sums[index] += x
                    products[index] += x * y
                else:
                    total += x
                    product += x * y
            if not source.interleaved:
                sums[line] += total
                products[line] += product
        if largest >= infinity:
            _flag_nonfinite(scan, source, row)


@kernel
def sums(scan: Any, source: Any, word: Any, begin: int, end: int) -> None:
    """A task is a row."""
    _add_terms(scan, source, word, begin, end, False)


@kernel
def moments(scan: Any, source: Any, word: Any, begin: int, end: int) -> None:
    """A task is a row."""
    _add_terms(scan, source, word, begin, end, True)


@kernel
def count(job: Any, begin: int, end: int) -> None:
    """A task is a tile of all rows."""
    bits = carray(make_pointer(job.bits), (job.rows, job.tiles, _WORDS), np.uint32)
    outcomes = carray(make_pointer(job.outcomes), job.rows, np.uint8)
    staged = carray(make_pointer(job.staged), (2, job.tiles, TILE), np.uint16)
    counters = np.empty(PLANES * _WORDS, np.uint32)
    counter_bytes = counters.view(np.uint8)
    for outcome in range(2):
        rows = np.nonzero(outcomes == outcome)[0]
        for start in range(0, len(rows), _RUN):
            for tile in range(begin, end):
                counters[:] = 0
                for position in range(start, min(start + _RUN, len(rows))):
                    lanes = bits[rows[position], tile]
                    for index in range(_WORDS):
                        four = lanes[index]
                        for plane in range(PLANES):
                            counters[plane * _WORDS + index] += (four >> plane) & 0x01010101
                for element in range(TILE):
                    staged[outcome, tile, element] += counter_bytes[element]


@kernel
def _evaluate_formula(formula: int, ef: float, ep: float, failed: float, passed: float) -> float:
    if formula == 0:
        weighted = ef * max(passed, 1.0)
        value = weighted / (weighted + ep * failed)
    elif formula == 1:
        value = math.sqrt(ef * ef / (failed * (ef + ep)))
    elif formula == 2:
        value = ef / (failed + ep)
    else:
        value = ef * ef / (ep + (failed - ef))
    return value if ef > 0 else 0.0


@kernel
def score(job: Any, begin: int, end: int) -> None:
    """A task is a span."""
    spans = carray(make_pointer(job.spans), (job.span_count, 5), np.int64)
    formulas = [formula for formula in range(63) if job.formulas >> formula & 1]
    peaks = carray(make_pointer(job.peaks), (len(formulas), job.span_count), np.float64)
    ties = carray(make_pointer(job.ties), (len(formulas), job.span_count), np.int64)
    out = carray(make_pointer(job.scores), (len(formulas), job.score_stride), np.float64)
    scores = np.empty(TILE)
    patterns = scores.view(np.int64)  # Scores are not negative, so these order alike, and faster.
    for index in range(begin, end):
        start, length, passed, failed, destination = spans[index]
        ef = carray(make_pointer(job.ef + 8 * start), length, np.int64)
        ep = carray(make_pointer(job.ep + 8 * start), length, np.int64)
        for row, formula in enumerate(formulas):
            for neuron in range(length):
                scores[neuron] = _evaluate_formula(
                    formula, float(ef[neuron]), float(ep[neuron]), float(failed), float(passed)
                )
            peak = tied = 0
            for neuron in range(length):
                peak = max(peak, patterns[neuron])
            for neuron in range(length):
                tied += patterns[neuron] == peak
            peaks[row, index] = np.int64(peak).view(np.float64)
            ties[row, index] = tied
            if job.scores:
                out[row, destination : destination + length] = scores[:length]


@kernel
def _get_plane(job: Any, word: Any, tile: int, plane: int) -> Any:
    start = tile * TILE + plane * LANES
    length = max(0, min(LANES, job.size - start))
    return carray(make_pointer(job.data + start * _get_itemsize(word)), length, word)


@kernel
def rectify(job: Any, word: Any, begin: int, end: int) -> None:
    """A task is a tile."""
    sign = word(1 << (8 * _get_itemsize(word) - 1))
    infinity = word((0x7F800000, 0x7C00, 0x7F80)[job.format])
    for tile in range(begin, end):
        bits = carray(make_pointer(job.bits + tile * LANES), LANES, np.uint8)
        bits[:] = 0
        for plane in range(PLANES):
            values, bit = _get_plane(job, word, tile, plane), np.uint8(1 << plane)
            for lane in range(len(values)):
                value = values[lane]
                bits[lane] |= bit if word(value - word(1)) < infinity else np.uint8(0)
                values[lane] = word(0) if word(value - sign) <= infinity else value


@kernel
def gate(job: Any, word: Any, begin: int, end: int) -> None:
    """A task is a tile."""
    for tile in range(begin, end):
        bits = carray(make_pointer(job.bits + tile * LANES), LANES, np.uint8)
        for plane in range(PLANES):
            values, bit = _get_plane(job, word, tile, plane), np.uint8(1 << plane)
            for lane in range(len(values)):
                values[lane] = values[lane] if bits[lane] & bit else word(0)

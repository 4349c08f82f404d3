"""The typed interface to the native, CuPy and Numba kernels."""

from dnnfl_fast.kernels.arguments import EXCLUDED, FAILED, FORMULAS, LANES, PASSED, TILE, WORD_BITS
from dnnfl_fast.kernels.backends import (
    find_backend,
    get_backend,
    get_backend_errors,
    list_instruction_sets,
)
from dnnfl_fast.kernels.bit_convolution import BitTarget
from dnnfl_fast.kernels.calls import (
    Read,
    Scored,
    count_bits,
    count_hits,
    count_tiles,
    pack_bits,
    require_formula,
    score_spans,
    sum_channels,
    sum_moments,
)
from dnnfl_fast.kernels.coverage import (
    MAX_IDS,
    MAX_SECTIONS,
    Marks,
    Values,
    count_words,
    cover_items,
    mark_exceeding,
    mark_sections,
    mark_top_neurons,
    select_greedily,
)
from dnnfl_fast.kernels.rectifier import gate_gradient, rectify_in_place
from dnnfl_fast.kernels.rows import Order, Rows, view_as_rows

__all__ = [
    "EXCLUDED",
    "FAILED",
    "FORMULAS",
    "LANES",
    "MAX_IDS",
    "MAX_SECTIONS",
    "PASSED",
    "TILE",
    "WORD_BITS",
    "BitTarget",
    "Marks",
    "Order",
    "Read",
    "Rows",
    "Scored",
    "Values",
    "count_bits",
    "count_hits",
    "count_tiles",
    "count_words",
    "cover_items",
    "find_backend",
    "gate_gradient",
    "get_backend",
    "get_backend_errors",
    "list_instruction_sets",
    "mark_exceeding",
    "mark_sections",
    "mark_top_neurons",
    "pack_bits",
    "rectify_in_place",
    "require_formula",
    "score_spans",
    "select_greedily",
    "sum_channels",
    "sum_moments",
    "view_as_rows",
]

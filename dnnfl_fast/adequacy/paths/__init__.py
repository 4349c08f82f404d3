"""Neuron path coverage: relevance, critical decision paths, and their abstraction."""

from dnnfl_fast.adequacy.paths.abstraction import Abstraction, abstract_paths
from dnnfl_fast.adequacy.paths.comparison import (
    compute_distances,
    compute_max_distances,
    count_overlaps,
)
from dnnfl_fast.adequacy.paths.critical import PathReader, Paths, critical_paths
from dnnfl_fast.adequacy.paths.metrics import (
    Masking,
    impartiality,
    masking_inconsistency,
    output_impartiality,
)

__all__ = [
    "Abstraction",
    "Masking",
    "PathReader",
    "Paths",
    "abstract_paths",
    "compute_distances",
    "compute_max_distances",
    "count_overlaps",
    "critical_paths",
    "impartiality",
    "masking_inconsistency",
    "output_impartiality",
]

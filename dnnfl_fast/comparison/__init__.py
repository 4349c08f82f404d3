"""Testing several implementations of one task against each other."""

from dnnfl_fast.comparison.generators import GeneratorComparison, compare_generators, fid
from dnnfl_fast.comparison.results import Comparison, Dispute, VoterSummary
from dnnfl_fast.comparison.voting import compare

__all__ = [
    "Comparison",
    "Dispute",
    "GeneratorComparison",
    "VoterSummary",
    "compare",
    "compare_generators",
    "fid",
]

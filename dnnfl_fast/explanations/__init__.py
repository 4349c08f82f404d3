"""Testing a model by its explanations: which pairs agree, and whether for the same reasons."""

from dnnfl_fast.explanations.procedure import explain
from dnnfl_fast.explanations.result import Explanation, Pair, PairCounts, PairExample, Proportion

__all__ = ["Explanation", "Pair", "PairCounts", "PairExample", "Proportion", "explain"]

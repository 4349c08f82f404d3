"""Failure slices: failures that share neurons, and the result of every input."""

from dnnfl_fast.diagnosis.slices.inputs import InputResults
from dnnfl_fast.diagnosis.slices.result import Slice

__all__ = ["InputResults", "Slice"]

"""Retraining a borrowed model, or a few rows of it, into new tensors."""

from dnnfl_fast.training.loop import compute_cross_entropy, compute_typical_magnitude, retrain
from dnnfl_fast.training.network import Network, Rows, TensorValues, make_row_index
from dnnfl_fast.training.statistics import estimate_statistics

__all__ = [
    "Network",
    "Rows",
    "TensorValues",
    "compute_cross_entropy",
    "compute_typical_magnitude",
    "estimate_statistics",
    "make_row_index",
    "retrain",
]

"""Mutants of `nn.LSTM` and `nn.GRU`, and their killing scores (DeepMutation++, Hu et al., 2019)."""

from dnnfl_fast.mutation.recurrent.calls import find_recurrent_layers
from dnnfl_fast.mutation.recurrent.mutant import RecurrentMutant
from dnnfl_fast.mutation.recurrent.operators import GATES, OPERATORS
from dnnfl_fast.mutation.recurrent.prediction import ks1, ks2, predict
from dnnfl_fast.mutation.recurrent.sampling import sample
from dnnfl_fast.mutation.recurrent.stepping import stepped

__all__ = [
    "GATES",
    "OPERATORS",
    "RecurrentMutant",
    "find_recurrent_layers",
    "ks1",
    "ks2",
    "predict",
    "sample",
    "stepped",
]

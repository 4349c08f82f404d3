"""Surprise adequacy: how far an input's activations lie from those of the training data."""

from dnnfl_fast.adequacy.surprise.distance import DSA
from dnnfl_fast.adequacy.surprise.likelihood import LSA
from dnnfl_fast.adequacy.surprise.scale import Scale
from dnnfl_fast.adequacy.surprise.tracing import Traces, select_trace_sites, traces

__all__ = ["DSA", "LSA", "Scale", "Traces", "select_trace_sites", "traces"]

"""Quantizers as units: finding them in a model, scoring them, and changing them."""

from dnnfl_fast.quantization.backends import create_runner, open_backend
from dnnfl_fast.quantization.quantizers import Backend, Plan, Quantizer

__all__ = ["Backend", "Plan", "Quantizer", "create_runner", "open_backend"]

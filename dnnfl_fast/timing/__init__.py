"""Measuring a model's throughput by stage, beside plain torch."""

from dnnfl_fast.timing.procedure import throughput
from dnnfl_fast.timing.result import Measurement, Throughput

__all__ = ["Measurement", "Throughput", "throughput"]

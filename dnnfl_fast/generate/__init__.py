"""Generating inputs on which a model fails, and retraining it on them."""

from dnnfl_fast.generate.findings import Findings, Searched
from dnnfl_fast.generate.fuzzing import bet, deepxplore, fuzz
from dnnfl_fast.generate.loop import Loop, Round, combined_loop
from dnnfl_fast.generate.metrics import OracleScore
from dnnfl_fast.generate.retraining import retrain
from dnnfl_fast.generate.versions import version

__all__ = [
    "Findings",
    "Loop",
    "OracleScore",
    "Round",
    "Searched",
    "bet",
    "combined_loop",
    "deepxplore",
    "fuzz",
    "retrain",
    "version",
]

"""Benchmark localization methods on injected faults with known locations."""

from dnnfl_fast.evaluation.cases import Case
from dnnfl_fast.evaluation.controls import Control
from dnnfl_fast.evaluation.damage import CAUSES
from dnnfl_fast.evaluation.experiment import benchmark
from dnnfl_fast.evaluation.methods import METHODS
from dnnfl_fast.evaluation.metrics import e_inspect, exam, fault_rank
from dnnfl_fast.evaluation.presets import PRESETS, Preset, benchmark_preset, load_preset
from dnnfl_fast.evaluation.results import Benchmark, CaseResult, Figures
from dnnfl_fast.evaluation.trial import Trial

__all__ = [
    "CAUSES",
    "METHODS",
    "PRESETS",
    "Benchmark",
    "Case",
    "CaseResult",
    "Control",
    "Figures",
    "Preset",
    "Trial",
    "benchmark",
    "benchmark_preset",
    "e_inspect",
    "exam",
    "fault_rank",
    "load_preset",
]

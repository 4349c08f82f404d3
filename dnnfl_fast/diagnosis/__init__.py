"""Fault localization: detectors nominate suspects, and trials confirm them."""

from dnnfl_fast.diagnosis.auto import diagnose, localize_automatically
from dnnfl_fast.diagnosis.collecting import collect_gradients, collect_moments
from dnnfl_fast.diagnosis.deep_sbfl import DeepSbfl
from dnnfl_fast.diagnosis.formulas import rank_spectrum
from dnnfl_fast.diagnosis.localization import Localization
from dnnfl_fast.diagnosis.units import find_unit_sites

__all__ = [
    "DeepSbfl",
    "Localization",
    "collect_gradients",
    "collect_moments",
    "diagnose",
    "find_unit_sites",
    "localize_automatically",
    "rank_spectrum",
]

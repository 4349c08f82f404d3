"""Accumulators, and rankings from them."""

from dnnfl_fast.spectra.accumulator import Accumulator, OutcomeCounts, Provenance
from dnnfl_fast.spectra.observation import Layout, Observation
from dnnfl_fast.spectra.ranking import Suspect
from dnnfl_fast.spectra.recorder import Recorder
from dnnfl_fast.spectra.scoring import Counts, GroupCounts
from dnnfl_fast.spectra.spectrum import Spectrum
from dnnfl_fast.spectra.sums import Sums, Totals

__all__ = [
    "Accumulator",
    "Counts",
    "GroupCounts",
    "Layout",
    "Observation",
    "OutcomeCounts",
    "Provenance",
    "Recorder",
    "Spectrum",
    "Sums",
    "Suspect",
    "Totals",
]

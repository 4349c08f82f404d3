"""How thoroughly test data exercises a model, and which inputs to label first."""

from dnnfl_fast.adequacy.accumulator import Coverage, ItemCounts
from dnnfl_fast.adequacy.criteria import (
    ANPC,
    CRITERIA,
    DSC,
    KMNC,
    LSC,
    NBC,
    NC,
    SNAC,
    SNPC,
    TKNC,
    Criterion,
)
from dnnfl_fast.adequacy.measurement import Measurement, coverage
from dnnfl_fast.adequacy.orders import apfd, cam, ctm, deepgini
from dnnfl_fast.adequacy.paths import (
    Abstraction,
    Masking,
    Paths,
    abstract_paths,
    critical_paths,
    impartiality,
    masking_inconsistency,
    output_impartiality,
)
from dnnfl_fast.adequacy.prioritization import Prioritization, Ranking, prioritize
from dnnfl_fast.adequacy.profile import Profile
from dnnfl_fast.adequacy.session import fit
from dnnfl_fast.adequacy.surprise import DSA, LSA, traces

__all__ = [
    "ANPC",
    "CRITERIA",
    "DSA",
    "DSC",
    "KMNC",
    "LSA",
    "LSC",
    "NBC",
    "NC",
    "SNAC",
    "SNPC",
    "TKNC",
    "Abstraction",
    "Coverage",
    "Criterion",
    "ItemCounts",
    "Masking",
    "Measurement",
    "Paths",
    "Prioritization",
    "Profile",
    "Ranking",
    "abstract_paths",
    "apfd",
    "cam",
    "coverage",
    "critical_paths",
    "ctm",
    "deepgini",
    "fit",
    "impartiality",
    "masking_inconsistency",
    "output_impartiality",
    "prioritize",
    "traces",
]

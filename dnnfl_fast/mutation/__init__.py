"""Model mutants, their fast evaluation, and the mutation scores of test data."""

from dnnfl_fast.graph.units import UnitGroup, units_of
from dnnfl_fast.mutation import recurrent, source
from dnnfl_fast.mutation.assessment import Assessment, assess
from dnnfl_fast.mutation.detection import Decision, detect, sequential_test
from dnnfl_fast.mutation.files import load, save
from dnnfl_fast.mutation.mutant import Mutant
from dnnfl_fast.mutation.operators import DEFAULT_OPERATORS, OPERATORS
from dnnfl_fast.mutation.prediction import Predictor, predict
from dnnfl_fast.mutation.sampling import draw_mutants, sample
from dnnfl_fast.mutation.scores import Scores, change_threshold, label_change_rate
from dnnfl_fast.runtime import Edit, Evaluator

__all__ = [
    "DEFAULT_OPERATORS",
    "OPERATORS",
    "Assessment",
    "Decision",
    "Edit",
    "Evaluator",
    "Mutant",
    "Predictor",
    "Scores",
    "UnitGroup",
    "assess",
    "change_threshold",
    "detect",
    "draw_mutants",
    "label_change_rate",
    "load",
    "predict",
    "recurrent",
    "sample",
    "save",
    "sequential_test",
    "source",
    "units_of",
]

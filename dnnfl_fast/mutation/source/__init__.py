"""DeepMutation's source-level mutants: faults in the training data or program, then retraining."""

from dnnfl_fast.mutation.source.assessment import SourceAssessment, assess
from dnnfl_fast.mutation.source.datasets import DataMutant
from dnnfl_fast.mutation.source.programs import ProgramMutant
from dnnfl_fast.mutation.source.sampling import OPERATORS, sample
from dnnfl_fast.mutation.source.training import SourceMutant, TrainedModels, train

__all__ = [
    "OPERATORS",
    "DataMutant",
    "ProgramMutant",
    "SourceAssessment",
    "SourceMutant",
    "TrainedModels",
    "assess",
    "sample",
    "train",
]

"""What a model's outputs mean: each input's prediction, loss, failure and distance."""

from dnnfl_fast.tasks.base import Task
from dnnfl_fast.tasks.classification import Binary, Classification, Multilabel
from dnnfl_fast.tasks.detection import Detection
from dnnfl_fast.tasks.distance import (
    compute_distance,
    compute_max_difference,
    compute_output_scales,
    get_default_tolerance,
    get_lowest_precision,
    validate_tolerance,
)
from dnnfl_fast.tasks.embedding import Embedding
from dnnfl_fast.tasks.language import LanguageModel
from dnnfl_fast.tasks.outputs import get_attention_mask
from dnnfl_fast.tasks.regression import Regression
from dnnfl_fast.tasks.resolution import TASKS, make_missing_task_error, resolve_task
from dnnfl_fast.tasks.segmentation import Segmentation
from dnnfl_fast.trees import IGNORE_INDEX

__all__ = [
    "IGNORE_INDEX",
    "TASKS",
    "Binary",
    "Classification",
    "Detection",
    "Embedding",
    "LanguageModel",
    "Multilabel",
    "Regression",
    "Segmentation",
    "Task",
    "compute_distance",
    "compute_max_difference",
    "compute_output_scales",
    "get_attention_mask",
    "get_default_tolerance",
    "get_lowest_precision",
    "make_missing_task_error",
    "resolve_task",
    "validate_tolerance",
]

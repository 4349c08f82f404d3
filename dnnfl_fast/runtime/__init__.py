"""Executing a model: its graph, interventions on it, and the batches that it runs on."""

from dnnfl_fast.runtime.batching import BatchPlanner
from dnnfl_fast.runtime.evaluator import Evaluator
from dnnfl_fast.runtime.executor import Executor
from dnnfl_fast.runtime.interventions import (
    ActivationPatch,
    Edit,
    Intervention,
    NodeReplacement,
    OperationRef,
    ParameterEdit,
    TensorEdit,
    copy_model,
)

__all__ = [
    "ActivationPatch",
    "BatchPlanner",
    "Edit",
    "Evaluator",
    "Executor",
    "Intervention",
    "NodeReplacement",
    "OperationRef",
    "ParameterEdit",
    "TensorEdit",
    "copy_model",
]

"""Borrow and trace a model for inputs that are given as tensors."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from dnnfl_fast import models, tasks
from dnnfl_fast.data.batches import convert_to_batch
from dnnfl_fast.errors import InputError
from dnnfl_fast.graph import Trace
from dnnfl_fast.graph.calling import bind_input_name
from dnnfl_fast.harness.oracle_setup import drop_unread_outputs
from dnnfl_fast.trees import Tensors, TensorTree, move_tensors


@contextlib.contextmanager
def borrow_and_trace(
    model: nn.Module, inputs: Any, all_outputs: bool = False
) -> Iterator[tuple[nn.Module, Trace, Any]]:
    """Yield the borrowed model, its trace, and `inputs` as `Tensors` on their own device.

    Args:
        model: It is restored on exit.
        inputs: A batch-first tensor or array, or a tuple or dictionary of them.
        all_outputs: Trace every output, not only the main one.
    """
    if not isinstance(inputs, Tensor | np.ndarray | TensorTree | Mapping | tuple):
        raise InputError(
            f"inputs must be a tensor, or a tuple or dict of tensors, got {type(inputs).__name__}"
        )
    batch = convert_to_batch((inputs,))
    if not len(batch):
        raise InputError("inputs is empty")
    with models.borrowed(models.unwrap_model(model)) as borrowed:
        if batch.input_name:
            bind_input_name(borrowed, batch.input_name)
        trace = models.trace(borrowed, move_to_model(borrowed, batch.inputs[:2]), all_outputs)
        yield borrowed, trace, batch.inputs


def resolve_traced_task(
    model: nn.Module, trace: Trace, task: str | tasks.Task | None
) -> tuple[Trace, tasks.Task | None]:
    """Look up or infer `task`, and return `trace` without the outputs that it does not read."""
    resolved = tasks.resolve_task(task, model, trace.inputs, trace.outputs, None)[0]
    return drop_unread_outputs(trace, resolved), resolved


def move_to_model[T: Tensors](model: nn.Module, inputs: T) -> T:
    """Move `inputs` to the device of `model`, and floating-point inputs to its dtype."""
    return move_tensors(inputs, *models.get_device_and_dtype(model))

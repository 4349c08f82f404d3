"""The reference oracle: another model's outputs, compared numerically or through a task."""

import contextlib
from dataclasses import replace

import torch
from torch import Tensor, nn

from dnnfl_fast import tasks
from dnnfl_fast.data import Batch
from dnnfl_fast.errors import InputError
from dnnfl_fast.graph import Trace
from dnnfl_fast.graph.scores import find_invalid_rows
from dnnfl_fast.oracles.base import Oracle, OracleContext, mark_excluded
from dnnfl_fast.runtime import Executor
from dnnfl_fast.trees import Tensors, get_row_shape, move_tensors


class Reference(Oracle):
    """A test fails if its distance exceeds `tolerance`, or if the task's predictions differ.

    The targets are the reference's outputs.

    Args:
        model: The reference, borrowed.
        trace: Its trace.
        identity: The fingerprint of its structure and weights.
        tolerance: The largest distance that passes, or None to compare only predictions.
        uses_task: Whether to compare predictions.
    """

    name = "reference"
    supports_trials = True

    def __init__(
        self,
        model: nn.Module,
        trace: Trace,
        identity: str,
        tolerance: float | None,
        uses_task: bool,
    ) -> None:
        self.model, self.trace, self.identity, self.tolerance = model, trace, identity, tolerance
        self.requires_task, self.requires_all_outputs = uses_task, tolerance is not None
        self.scales: dict[str, Tensor] = {}
        """The typical magnitude of each output, on the tested model's device."""
        self.max_distance: Tensor | None = None
        """The largest distance that `compute_outcomes` has seen."""
        self.executor = Executor(model, trace, exact=True)

    def open(self, context: OracleContext) -> contextlib.AbstractContextManager[object]:
        outputs, expected = context.trace.outputs, self.trace.outputs
        shapes = get_row_shape(outputs), get_row_shape(expected)
        is_spatial = self.requires_task and context.task and context.task.is_spatial
        are_tensors = isinstance(outputs, Tensor) and isinstance(expected, Tensor)
        if are_tensors and not is_spatial and shapes[0] != shapes[1]:
            raise InputError(
                f"the model gives shape {shapes[0]} per input, but the reference {shapes[1]}"
            )
        return super().open(context if self.requires_task else replace(context, task=None))

    def get_identity(self) -> str:
        identity = super().get_identity()
        if self.tolerance is None:
            return identity
        predictions = " and predictions" if self.requires_task else ""
        return f"{identity} tolerance={self.tolerance!r}{predictions}"

    def run(self, inputs: Tensors) -> Tensors:
        """The reference's outputs for `inputs`, on the device of `inputs`."""
        outputs: Tensors = self.executor(move_tensors(inputs, self.executor.device))
        return move_tensors(outputs, inputs.device)

    def compute_targets(self, batch: Batch, outputs: Tensors) -> Tensors:
        return self.run(batch.inputs)

    def compute_distance(self, inputs: Tensors, outputs: Tensors, targets: Tensors) -> Tensor:
        """Each input's distance between `outputs` and the reference's outputs, `targets`."""
        compute = self.task.compute_distance if self.task else tasks.compute_distance
        return compute(outputs, targets, tasks.get_attention_mask(inputs), self.scales)

    def find_failures(self, inputs: Tensors, outputs: Tensors, targets: Tensors | None) -> Tensor:
        assert targets is not None
        return self._compare_outputs(inputs, outputs, targets)[0]

    def compute_loss(self, inputs: Tensors, outputs: Tensors, targets: Tensors | None) -> Tensor:
        assert targets is not None
        if self.task is None:
            return self.compute_distance(inputs, outputs, targets)
        return self.task.compute_loss(outputs, self.task.predict(targets, inputs))

    def find_excluded(self, targets: Tensors | None) -> Tensor:
        assert targets is not None
        return self.task.find_invalid_rows(targets) if self.task else find_invalid_rows(targets)

    def get_expected_classes(self, targets: Tensors | None) -> Tensor | None:
        return None if self.task is None or targets is None else self.task.predict_classes(targets)

    def compute_outcomes(
        self, batch: Batch, outputs: Tensors, follow_up_outputs: Tensors | None
    ) -> Tensor:
        self.latest_targets = targets = self.run(batch.inputs)
        failed, distances = self._compare_outputs(batch.inputs, outputs, targets)
        excluded = self.find_excluded(targets)
        if distances is not None:
            largest, previous = distances.masked_fill(excluded, 0).amax(), self.max_distance
            self.max_distance = largest if previous is None else largest.maximum(previous)
        return mark_excluded(failed, excluded)

    def _compare_outputs(
        self, inputs: Tensors, outputs: Tensors, targets: Tensors
    ) -> tuple[Tensor, Tensor | None]:
        """The failure flags, and the distances if there is a tolerance."""
        failed = torch.zeros(len(outputs), dtype=torch.bool, device=outputs.device)
        if self.task:
            failed = self.task.find_disagreements(outputs, self.task.predict(targets, inputs))
        if self.tolerance is None:
            return failed, None
        distances = self.compute_distance(inputs, outputs, targets)
        return failed | (distances > self.tolerance), distances

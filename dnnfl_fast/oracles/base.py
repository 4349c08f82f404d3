"""The interface of an oracle, which decides for each input whether its test passes."""

import contextlib
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dnnfl_fast.data import Batch
from dnnfl_fast.graph import Trace
from dnnfl_fast.kernels import EXCLUDED
from dnnfl_fast.tasks import Classification, Task
from dnnfl_fast.trees import Tensors


@dataclass(frozen=True, eq=False)
class OracleContext:
    """What an oracle may need to know about a run."""

    model: nn.Module
    """Borrowed."""
    trace: Trace
    task: Task | None
    input_name: str | None
    """The key of the inputs, if the data holds a dictionary of one tensor."""


class Oracle:
    """A subclass defines `compute_targets` and `find_failures`, or else `compute_outcomes`.

    Inputs, outputs and targets are batch-first and on the model's device. Only `check` may
    synchronize with the device.
    """

    name: str
    identity = ""
    """What two runs must share, besides the name and the task, to define failure alike."""
    uses_labels = False
    requires_task = True
    requires_all_outputs = False
    """Whether it reads outputs other than those that the task reads."""
    supports_trials = False
    """Whether `find_failures` and `compute_loss` can evaluate changed outputs."""
    task: Task | None = Classification()
    """Set by `open`."""
    latest_targets: Tensors | None = None
    """The targets of the last batch that `compute_outcomes` evaluated."""

    def open(self, context: OracleContext) -> contextlib.AbstractContextManager[object]:
        """Bind the oracle to a run, which exits the result when it ends."""
        self.task = context.task
        return contextlib.nullcontext()

    def get_identity(self) -> str:
        """`identity` and the task's. Classification adds nothing, as in version 1 spectra."""
        if not self.requires_task or self.task is None or type(self.task) is Classification:
            return self.identity
        return f"{self.identity} {self.task.identity}".lstrip()

    def get_task(self) -> Task:
        """The task of an oracle with `requires_task`."""
        assert self.task is not None
        return self.task

    def check(self, batch: Batch, example_outputs: Tensors) -> None:
        """Raise `InputError` if `batch` cannot be tested. It is not on the device yet."""

    def make_follow_ups(self, inputs: Tensors) -> Tensors | None:
        """The inputs of a second run, if a test is a pair of runs."""
        return None

    def compute_targets(self, batch: Batch, outputs: Tensors) -> Tensors | None:
        """What the outputs for `batch` are tested against. Its rows may be selected and joined."""
        return None

    def find_failures(self, inputs: Tensors, outputs: Tensors, targets: Tensors | None) -> Tensor:
        """One bool per input: whether `outputs` fail against `targets`, from `compute_targets`."""
        raise NotImplementedError

    def compute_loss(self, inputs: Tensors, outputs: Tensors, targets: Tensors | None) -> Tensor:
        """The loss of each input. By default its failure flag, which has no gradient."""
        return self.find_failures(inputs, outputs, targets).float()

    def find_excluded(self, targets: Tensors | None) -> Tensor | None:
        """One bool per input: whether its targets are unusable. None if that cannot happen."""
        return None

    def get_expected_classes(self, targets: Tensors | None) -> Tensor | None:
        """The class that `targets` expect of each input, if the task has one class per input."""
        has_classes = self.task is not None and self.task.predicts_class
        return targets if has_classes and isinstance(targets, Tensor) else None

    def compute_outcomes(
        self, batch: Batch, outputs: Tensors, follow_up_outputs: Tensors | None
    ) -> Tensor:
        """For each input: true or `FAILED` if its test failed, `EXCLUDED` if it has no verdict."""
        self.latest_targets = targets = self.compute_targets(batch, outputs)
        failed = self.find_failures(batch.inputs, outputs, targets)
        return mark_excluded(failed, self.find_excluded(targets))


class NullOracle(Oracle):
    """Passes every input, and so requires nothing of the data or the outputs."""

    name = "none"
    requires_task = False

    def find_failures(self, inputs: Tensors, outputs: Tensors, targets: Tensors | None) -> Tensor:
        return torch.zeros(len(outputs), dtype=torch.bool, device=outputs.device)


def mark_excluded(failed: Tensor, excluded: Tensor | None) -> Tensor:
    """The outcomes for the flags `failed`, with `EXCLUDED` wherever `excluded` is true."""
    return failed if excluded is None else failed.to(torch.uint8).masked_fill(excluded, EXCLUDED)

"""Setting up a run's task, reference and oracles, which depend on one another and on the data."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from dnnfl_fast import oracles, tasks
from dnnfl_fast.data import Batch, DeviceTransfer, Normalization, Shard, Source
from dnnfl_fast.errors import InputError
from dnnfl_fast.graph import Trace
from dnnfl_fast.harness.settings import Options
from dnnfl_fast.oracles import Oracle, OracleContext, Reference
from dnnfl_fast.runtime import Executor
from dnnfl_fast.trees import Tensors, concatenate_rows, get_tensors, move_tensors

# An output with fewer values per input needs more than the traced inputs to estimate its scale.
_MIN_SCALE_ELEMENT_COUNT = 8
_SCALE_ROW_COUNT = 32
_MAX_FIT_BATCH_SIZE = 32
FIT_ROW_COUNT = 1024
"""How many inputs `Task.fit` receives if there are no labels."""


def read_sample(
    source: Source, row_count: int | None, batch_size: int, device: torch.device
) -> Iterator[Batch]:
    """About `row_count` inputs spread over `source`, or all for None; alike in every process."""
    batches: Iterable[Batch]
    if source.size is None:  # It may be readable only once, so it buffers what it returns.
        batches = source.sample(row_count or sys.maxsize, lambda batch: None)
    else:
        stride = -(-source.size // row_count) if row_count else 1
        batches = source.read_batches(Shard(0, stride), batch_size, lambda batch: None)
    transfer = DeviceTransfer(device)
    return (transfer(batch) for batch in batches if len(batch))


def count_label_classes(task: tasks.Task | None, outputs: Tensors) -> int:
    """For `Source.map_labels`: the task's number of classes, else the width of the first output."""
    return (task.get_class_count(outputs) if task else None) or get_tensors(outputs)[0].shape[-1]


class OracleSetup:
    """Resolves the task on construction. Call `add_reference`, if any, and then `open_oracles`.

    Args:
        model: The borrowed model.
        trace: Its trace. `open_oracles` may drop outputs from `self.trace`.
        source: The data, whose labels `open_oracles` maps to class indices.
        options: The run's options.
        batch_size: The run's batch size.
        notes: Receives the task, the tolerance and the label mapping.
    """

    def __init__(
        self,
        model: nn.Module,
        trace: Trace,
        source: Source,
        options: Options,
        batch_size: int,
        notes: dict[str, str],
    ) -> None:
        self.trace = trace
        self.reference: Reference | None = None
        self.task: tasks.Task | None = None
        self._model, self._source, self._options, self._notes = model, source, options, notes
        self._batch_size = min(batch_size, _MAX_FIT_BATCH_SIZE)
        self._is_task_explicit = options.get("task") is not None
        self._tolerance = tasks.validate_tolerance(options.get("tolerance"))
        labels = source.get_example_labels()
        try:
            self.task, self._task_reason = tasks.resolve_task(
                options.get("task"), model, trace.inputs, trace.outputs, labels
            )
            self._task_error = tasks.make_missing_task_error(trace.outputs, labels)
        except InputError as error:
            if self._is_task_explicit:
                raise
            self._task_error = error

    def add_reference(self, model: nn.Module, trace: Trace, identity: str) -> None:
        """Create the reference oracle for a borrowed model with this trace and fingerprint."""
        tolerance = self._tolerance
        if tolerance is None and not self._is_task_explicit:
            tolerance = tasks.get_default_tolerance(
                tasks.get_lowest_precision(self._model),
                tasks.get_lowest_precision(model),
                self.trace.inputs.device,
                trace.inputs.device,
            )
        if tolerance is None:
            trace = drop_unread_outputs(trace, self.task)
        self.reference = Reference(model, trace, identity, tolerance, self._is_task_explicit)

    def open_oracles(
        self, stack: contextlib.ExitStack, normalization: Normalization | None, exact: bool
    ) -> list[Oracle]:
        """Create the oracles and open them on `stack`, with the reference even if it is unused."""
        source, reference = self._source, self.reference
        has_targets = source.labelled or (self.task is not None and not self.task.requires_labels)
        selected = oracles.create_oracles(
            self._options.get("oracle"), has_targets, reference, normalization, exact
        )
        opened = selected if reference is None or reference in selected else [*selected, reference]
        uses_labels = source.labelled and any(oracle.uses_labels for oracle in selected)
        uses_task = any(oracle.requires_task for oracle in opened)
        if uses_task and self.task is None:
            raise self._task_error
        if self._tolerance is not None and reference is None:
            self._apply_regression_tolerance()
        if not any(oracle.requires_all_outputs for oracle in opened):
            self.trace = drop_unread_outputs(self.trace, self.task)
        class_count = count_label_classes(self.task, self.trace.outputs)
        if uses_labels:
            self._notes |= source.map_labels(class_count, self.task.name if self.task else "custom")
        elif source.labelled:
            source.set_class_names(class_count)
        if self.task and (uses_task or self._is_task_explicit):
            self.task = self.task.fit(self._generate_outputs(self.task, uses_labels))
            self._notes["task"] = f"{self.task.name} ({self._task_reason})"
        context = OracleContext(self._model, self.trace, self.task, source.input_name)
        for oracle in opened:
            stack.enter_context(oracle.open(context))
        if reference and reference.tolerance is not None:
            reference.scales = self._compute_scales(reference)
            origin = "as requested" if self._tolerance is not None else "default for the dtypes"
            self._notes["tolerance"] = (
                f"{reference.tolerance:g} relative to the reference ({origin})"
            )
        return selected

    def _apply_regression_tolerance(self) -> None:
        if not isinstance(self.task, tasks.Regression):
            raise InputError(
                f"tolerance={self._tolerance} requires a reference or task 'regression'"
            )
        self.task = replace(self.task, tolerance=self._tolerance)

    def _read_sample(self, row_count: int | None) -> Iterator[Batch]:
        return read_sample(self._source, row_count, self._batch_size, self.trace.inputs.device)

    def _generate_outputs(
        self, task: tasks.Task, uses_labels: bool
    ) -> Iterator[tuple[Tensors, Tensors | None]]:
        """The batches for `Task.fit`. Without labels, a reference's outputs are the standard."""
        if self.reference and not uses_labels:
            run = self.reference.run
        else:
            run = Executor(self._model, self.trace, exact=True).__call__
        for batch in self._read_sample(task.fit_row_count if uses_labels else FIT_ROW_COUNT):
            yield run(batch.inputs), batch.labels if uses_labels else None

    def _compute_scales(self, reference: Reference) -> dict[str, Tensor]:
        inputs, outputs = self.trace.inputs, reference.trace.outputs
        if any(t.shape[1:].numel() < _MIN_SCALE_ELEMENT_COUNT for t in get_tensors(outputs)):
            batches = self._read_sample(_SCALE_ROW_COUNT)
            if parts := [batch.inputs for batch in batches if self.trace.accepts(batch.inputs)]:
                outputs = concatenate_rows([reference.run(part) for part in parts])
                inputs = concatenate_rows(parts)
        outputs = move_tensors(outputs, inputs.device)
        return tasks.compute_output_scales(outputs, tasks.get_attention_mask(inputs))


def drop_unread_outputs(trace: Trace, task: tasks.Task | None) -> Trace:
    """`trace` with only its main output, if that is all that `task` reads."""
    if isinstance(trace.outputs, Tensor) or task is None:
        return trace
    with contextlib.suppress(InputError):
        narrowed, output = trace.keep_main_output(), task.get_main_output(trace.outputs)
        assert isinstance(narrowed.outputs, Tensor)
        if output is not None and output.data_ptr() == narrowed.outputs.data_ptr():
            return narrowed
    return trace

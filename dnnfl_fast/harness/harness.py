"""A model, its data and its oracles, set up to run together."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import nn

from dnnfl_fast import kernels, models, oracles
from dnnfl_fast.data import Batch, Normalization, Shard, Skipped, Source
from dnnfl_fast.data.text_files import TextSource
from dnnfl_fast.errors import InputError, make_unknown_name_error
from dnnfl_fast.fingerprint import fingerprint
from dnnfl_fast.graph import Site, Trace
from dnnfl_fast.graph.calling import bind_input_name
from dnnfl_fast.harness import distributed
from dnnfl_fast.harness.checkpoint import Checkpoint
from dnnfl_fast.harness.failures import FailureSampler
from dnnfl_fast.harness.input_log import InputLog
from dnnfl_fast.harness.model_source import open_model_source
from dnnfl_fast.harness.oracle_setup import OracleSetup
from dnnfl_fast.harness.settings import (
    PRECISIONS,
    Options,
    Settings,
    apply_tf32_settings,
    choose_device,
    choose_settings,
)
from dnnfl_fast.models.preprocessing import require_same_inputs
from dnnfl_fast.models.tokenization import require_same_tokenizer
from dnnfl_fast.oracles import Reference
from dnnfl_fast.runtime import Executor
from dnnfl_fast.runtime.batching import BatchPlanner
from dnnfl_fast.spectra import Provenance
from dnnfl_fast.tasks import Classification, Task
from dnnfl_fast.trees import Tensors, get_row_shape, move_tensors

TRAINING_MODE_NOTE = "training mode"
_MODE_DEPENDENT_MODULES = nn.modules.dropout._DropoutNd, nn.modules.batchnorm._BatchNorm


@dataclass(eq=False)
class Harness:
    """What `open_harness` yields: everything that an analysis needs to run the model."""

    model: nn.Module
    """Borrowed: valid only while the harness is open."""
    trace: Trace
    source: Source
    oracles: list[oracles.Oracle]
    task: Task | None
    """As given or inferred; None if it is ambiguous and no oracle requires it."""
    reference: Reference | None
    """If one was given, whether or not it is among the oracles."""
    normalization: Normalization | None
    device: torch.device
    settings: Settings
    shard: Shard
    checkpoint: Checkpoint | None
    options: Options
    notes: dict[str, str]
    """How the data was read and the model run, for the report."""
    skipped: list[Skipped] = field(default_factory=list)
    """The files that the last pass over the data could not read."""
    failure_sampler: FailureSampler | None = None
    """If set, the data loop counts confusions, and passes it each batch's results."""
    input_log: InputLog | None = None
    """If set, `accumulate` records every test in it."""
    on_batch_tested: Callable[[Batch, Tensors], None] | None = None
    """If set, the data loop calls it with each tested batch and the model's outputs."""

    def require_classes(self, analysis_name: str) -> int:
        """The number of classes, for an analysis that supports only task 'classification'."""
        if self.task is not None and not isinstance(self.task, Classification):
            raise InputError(
                f"{analysis_name} requires a classifier, with a score for each of two or more "
                f"classes, but the task is {self.task.name!r}"
            )
        if self.task is None and not self.trace.classes:
            raise InputError(
                f"{analysis_name} requires a score for each of two or more classes, but the model "
                f"returns shape {get_row_shape(self.trace.outputs)} per input"
            )
        return Classification().get_class_count(self.trace.outputs)

    def get_max_distance(self) -> float | None:
        """The largest distance from the reference; None unless this process tested every input."""
        is_partial = self.shard.world > 1 or (self.checkpoint and self.checkpoint.resumed_count)
        if is_partial or self.reference is None or self.reference.max_distance is None:
            return None
        return float(self.reference.max_distance)

    def create_executor(self, sites: list[Site]) -> Executor:
        """An executor that observes `sites`. `notes["runner"]` records whether it is fused."""
        # With a reference, the fused graph's rounding would be blamed on the model.
        has_reference = self.reference is not None

        def record_mode(reason: str | None) -> None:
            self.notes["runner"] = f"the model as it is: {reason}" if reason else "fused"

        exact = self.settings.exact or has_reference
        executor = Executor(self.model, self.trace, sites, exact, record_mode)
        record_mode(
            "it is compared with a reference" if has_reference else executor.fallback_reason
        )
        return executor

    def run_with_oom_retry[T](self, row_count: int, work: Callable[[int, int], T]) -> Iterator[T]:
        """Yield `work(start, stop)` by batch. Running out of memory halves the run's batch size."""

        def record_batch_size(batch_size: int) -> None:
            self.settings = replace(self.settings, batch_size=batch_size)
            self.notes["memory"] = f"ran out, so the batch size fell to {batch_size}"

        return BatchPlanner(self.settings.batch_size, record_batch_size).run_batches(
            row_count, work
        )

    def check(self, batch: Batch) -> None:
        """Raise `InputError` if the model or an oracle cannot take `batch`."""
        expected_names = Batch(self.trace.inputs, input_name=self.source.input_name).input_names
        if batch.input_names != expected_names:
            raise InputError(f"inputs hold {batch.input_names}, but earlier {expected_names}")
        for oracle in self.oracles:
            oracle.check(batch, self.trace.outputs)

    def create_provenance(self) -> Provenance:
        return Provenance(
            _compute_model_identity(self.model),
            {oracle.name: oracle.get_identity() for oracle in self.oracles},
            self.source.recipe.describe_steps() if self.source.recipe else None,
            asdict(self.settings) | {k: v for k, v in self.notes.items() if k == "decoder"},
        )


@contextlib.contextmanager
def open_harness(
    model: nn.Module, data: Any, options: Options, all_outputs: bool = False
) -> Iterator[Harness]:
    """Validate the arguments, borrow and trace the model, and set up its task and oracles.

    Args:
        model: It is restored on exit.
        data: Any kind of data.
        options: The run's options.
        all_outputs: Whether the analysis supports a `TensorTree` of outputs. The trace still has
            only the main output if the task and the oracles read no other.
    """
    for name in options.keys() - Options.__annotations__.keys():
        raise make_unknown_name_error("option", name, Options.__annotations__)
    origin = getattr(model, "weights_origin", None)
    model = models.unwrap_model(model)
    device = choose_device(model, options.get("device"))
    notes = ({"weights": origin} if origin else {}) | {"kernels": kernels.get_backend(device).name}
    if any(m.training and isinstance(m, _MODE_DEPENDENT_MODULES) for m in model.modules()):
        notes[TRAINING_MODE_NOTE] = "the model is in it, but ran in evaluation mode here"
    normalize = options.get("normalize")
    normalization = None if normalize is None else Normalization.of(normalize)
    source, _, inference_notes = open_model_source(model, data, options, device)
    if source.recipe:
        normalization = source.recipe.normalization
        notes["preprocessing"] = f"{source.recipe.describe_steps()} ({source.recipe.source})"
    notes |= inference_notes
    if not options.get("exact") and (decoder := source.select_decoder(device)):
        notes["decoder"] = decoder
    examples = move_tensors(source.get_examples(), device)
    settings = requested_settings = choose_settings(model, examples, options)
    shard = distributed.get_process_shard() if options.get("distributed") else Shard()
    checkpoint = None
    if path := options.get("checkpoint"):
        checkpoint = Checkpoint(path, shard, options)
        settings = checkpoint.resolve_settings(settings, options)
    elif options.get("resume"):
        raise InputError("resume=True requires a checkpoint path, got checkpoint=None")

    with contextlib.ExitStack() as stack:
        stack.enter_context(apply_tf32_settings(settings))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        reference_model = None
        if options.get("reference") is not None:
            reference_model = _borrow_reference(stack, model, source, options, device)
        dtype = PRECISIONS[settings.precision]
        stack.enter_context(models.borrowed(model, device, _get_cast_dtype(model, dtype)))
        trace = _trace_model(model, source, examples, all_outputs)
        if options.get("batch_size") is None and settings is requested_settings:
            planner = BatchPlanner.for_inference(examples, trace.outputs)
            settings = replace(settings, batch_size=planner.batch_size)
        setup = OracleSetup(model, trace, source, options, settings.batch_size, notes)
        if reference_model is not None:
            reference_trace = _trace_model(reference_model, source, examples, all_outputs)
            setup.add_reference(
                reference_model, reference_trace, _compute_model_identity(reference_model)
            )
        test_oracles = setup.open_oracles(stack, normalization, settings.exact)
        yield Harness(
            model,
            setup.trace,
            source,
            test_oracles,
            setup.task,
            setup.reference,
            normalization,
            device,
            settings,
            shard,
            checkpoint,
            options,
            notes,
        )


def _borrow_reference(
    stack: contextlib.ExitStack,
    model: nn.Module,
    source: Source,
    options: Options,
    model_device: torch.device,
) -> nn.Module:
    """The reference keeps its own precision, and its own device unless `device` is given."""
    reference = models.unwrap_model(options.get("reference"))
    if options.get("precision") and not set(reference.modules()).isdisjoint(model.modules()):
        raise InputError("with precision, the reference must be a copy, sharing no module")
    if source.recipe:
        require_same_inputs(model, reference, "the reference")
    if isinstance(source, TextSource):
        require_same_tokenizer(model, reference, "the reference")
    requested = options.get("device")
    device = choose_device(
        reference, "cpu" if requested and model_device.type == "cpu" else requested
    )
    return stack.enter_context(models.borrowed(reference, device))


def _get_cast_dtype(model: nn.Module, dtype: torch.dtype) -> torch.dtype | None:
    """None if `model` has `dtype` already, so that its mixed-precision tensors are not cast."""
    return None if dtype == models.get_device_and_dtype(model)[1] else dtype


def _trace_model(
    borrowed: nn.Module, source: Source, examples: Tensors, all_outputs: bool
) -> Trace:
    device, dtype = models.get_device_and_dtype(borrowed)
    if source.input_name:
        bind_input_name(borrowed, source.input_name)
    return models.trace(borrowed, move_tensors(examples, device, dtype), all_outputs)


def _compute_model_identity(model: nn.Module) -> str:
    return fingerprint(re.sub(r"0x[0-9a-f]+", "", repr(model)), model.state_dict())

"""Drawing the bounded sample that a diagnosis works on."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from dnnfl_fast import models
from dnnfl_fast.data import Batch, DeviceTransfer
from dnnfl_fast.diagnosis.cases import Cases, count_macs
from dnnfl_fast.graph import Trace
from dnnfl_fast.harness import Harness
from dnnfl_fast.oracles import Labels, Oracle, Reference
from dnnfl_fast.tasks import IGNORE_INDEX, get_attention_mask
from dnnfl_fast.trees import (
    Tensors,
    TensorTree,
    append_padding,
    concatenate_rows,
    count_row_elements,
    get_row_shape,
    map_tensors,
    move_tensors,
)

_MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE = 512, 20_000
_MAC_BUDGET = 1e11
# Either limit lowers the sample size, to no less than _MIN_LIMITED_SIZE.
_MAX_INPUT_ELEMENTS, _MAX_OUTPUT_ELEMENTS, _MIN_LIMITED_SIZE = 1 << 27, 1 << 24, 64
# This limit on the outputs, and a reference's, lowers it further.
_MAX_RETAINED_ELEMENTS = 1 << 28


def sample_cases(harness: Harness) -> Cases:
    """Sample inputs from all over the data. Unreadable files are listed in `harness.skipped`."""
    batches = harness.source.sample(_compute_sample_size(harness), harness.check)
    harness.skipped = [entry for batch in batches for entry in batch.skipped]
    transfer = DeviceTransfer(harness.device)
    return _create_cases(harness, [transfer(batch) for batch in batches if len(batch)], [])


def sample_while_testing(harness: Harness, run_tests: Callable[[], None]) -> Cases:
    """Call `run_tests`, which must test every input in order, and keep a sample of its batches.

    A resumed or distributed run samples separately, so that every process gets the same cases.
    """
    if harness.options.get("resume") or harness.options.get("distributed"):
        cases = sample_cases(harness)
        run_tests()
        return cases
    size, oracle = _compute_sample_size(harness), _select_oracle(harness)
    stride = -(-(harness.source.size or 1) // size)
    batches: list[Batch] = []
    parts: list[Cases] = []
    seen_count = 0

    def keep_rows(batch: Batch, outputs: Tensors) -> None:
        nonlocal seen_count
        # A slice, since selecting rows by their positions would synchronize with the device.
        rows = slice(-seen_count % stride, max(0, size * stride - seen_count), stride)
        if len(outputs[rows]):

            def copy_rows(tensor: Tensor) -> Tensor:
                return tensor[rows].clone()

            # All are copied before any is kept, since a batch that runs out of memory is retried.
            kept = batch.map(copy_rows)
            targets = oracle.latest_targets if oracle else None
            targets = None if targets is None else map_tensors(copy_rows, targets)
            part = Cases(kept.inputs, map_tensors(copy_rows, outputs), targets, oracle)
            batches.append(kept)
            if len(parts) + 1 == len(batches) and _have_one_shape([batches[0], kept]):
                parts.append(part)
            else:  # Outputs of varying shapes are computed again, so they need no memory now.
                parts.clear()
        seen_count += len(batch)

    harness.on_batch_tested = keep_rows
    run_tests()
    harness.on_batch_tested = None
    return _create_cases(harness, batches, parts)


def retrace_for_cases(harness: Harness, cases: Cases) -> Harness:
    """Return a harness whose traces have the input shape of `cases`, which may be `harness`."""
    if not len(cases) or harness.trace.accepts(cases.inputs):
        return harness

    def retrace(model: torch.nn.Module, previous: Trace) -> Trace:
        examples = move_tensors(cases.inputs[:2], *models.get_device_and_dtype(model))
        return models.trace(model, examples, isinstance(previous.outputs, TensorTree))

    if reference := harness.reference:
        reference.trace = retrace(reference.model, reference.trace)
    return replace(harness, trace=retrace(harness.model, harness.trace))


def _select_oracle(harness: Harness) -> Oracle | None:
    """Return the oracle for trials: the reference, else the labels, else another."""
    oracles = [oracle for oracle in harness.oracles if oracle.supports_trials]
    oracles.sort(key=lambda each: (not isinstance(each, Reference), not isinstance(each, Labels)))
    return oracles[0] if oracles else None


def _compute_sample_size(harness: Harness) -> int:
    """Return a size that is larger for a cheaper model, within the limits on memory."""
    trace = harness.trace
    affordable = min(max(_MIN_SAMPLE_SIZE, int(_MAC_BUDGET / count_macs(trace))), _MAX_SAMPLE_SIZE)
    limit = min(
        _MAX_INPUT_ELEMENTS // max(1, count_row_elements(trace.inputs)),
        _MAX_OUTPUT_ELEMENTS // max(1, count_row_elements(trace.outputs)),
    )
    return min(affordable, max(_MIN_LIMITED_SIZE, limit), _count_max_rows(harness, trace.outputs))


def _count_max_rows(harness: Harness, outputs: Tensors) -> int:
    row_elements = max(1, count_row_elements(outputs)) * (2 if harness.reference else 1)
    return max(2, _MAX_RETAINED_ELEMENTS // row_elements)


def _have_one_shape(batches: Sequence[Batch]) -> bool:
    return len({str(get_row_shape(batch.inputs)) for batch in batches}) <= 1


def _create_cases(harness: Harness, batches: list[Batch], parts: list[Cases]) -> Cases:
    """Join and shuffle `parts`. If there are none, run the model and the oracle on `batches`."""
    if not batches:
        return Cases(harness.trace.inputs, harness.trace.outputs)
    oracle = _select_oracle(harness)
    parts = parts or _run_batches(harness, oracle, unify_shapes(harness, batches))
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(sum(map(len, parts)), generator=generator, device="cpu")
    inputs = _concatenate_in_order([part.inputs for part in parts], order)
    targets = [part.targets for part in parts if part.targets is not None]
    cases = Cases(
        move_tensors(inputs, dtype=models.get_device_and_dtype(harness.model)[1]),
        _concatenate_in_order([part.outputs for part in parts], order),
        _concatenate_in_order(targets, order) if targets else None,
        oracle,
    )
    excluded = oracle.find_excluded(cases.targets) if oracle else None
    if excluded is None or not excluded.any():
        return cases
    return Cases(cases.inputs, cases.outputs) if excluded.all() else cases[~excluded]


def _run_batches(harness: Harness, oracle: Oracle | None, batches: list[Batch]) -> list[Cases]:
    """Compute the outputs and targets of `batches`, for as many inputs as fit in memory."""
    executor, joined, parts = harness.create_executor([]), Batch.join(batches), []

    def run(start: int, stop: int) -> Cases:
        batch = joined.slice_rows(start, stop)
        outputs = executor(batch.inputs)
        targets = oracle.compute_targets(batch, outputs) if oracle else None
        return Cases(batch.inputs, outputs, targets, oracle)

    for part in harness.run_with_oom_retry(len(joined), run):
        parts.append(part)
        if (excess := sum(map(len, parts)) - _count_max_rows(harness, part.outputs)) >= 0:
            parts[-1] = part[: len(part) - excess]
            break
    return parts


def unify_shapes(harness: Harness, batches: list[Batch]) -> list[Batch]:
    """Pad token sequences to one length. Of other inputs, keep those of the most common shape."""
    masks = [get_attention_mask(batch.inputs) for batch in batches]
    lengths = [mask.shape[1] for mask in masks if mask is not None]
    if len(lengths) == len(batches):
        pad_id = getattr(getattr(harness.model, "config", None), "pad_token_id", None) or 0
        batches = [
            _pad_tokens(batch, length, max(lengths), pad_id)
            for batch, length in zip(batches, lengths, strict=True)
        ]
    by_shape: dict[str, list[Batch]] = {}
    for batch in batches:
        by_shape.setdefault(str(get_row_shape(batch.inputs)), []).append(batch)
    shape, kept = max(by_shape.items(), key=lambda item: sum(map(len, item[1])))
    total, kept_count = sum(map(len, batches)), sum(map(len, kept))
    if kept_count < total:
        harness.notes["not diagnosed"] = (
            f"{total - kept_count:,} of {total:,} sampled inputs, whose shape is not {shape}; "
            "resize or pad the inputs to one shape"
        )
    return kept


def _pad_tokens(batch: Batch, length: int, new_length: int, pad_id: int) -> Batch:
    """Right-pad the inputs and labels of `batch` that have `length` tokens."""

    def pad(tensor: Tensor, value: int) -> Tensor:
        if tensor.shape[1:2] != (length,):
            return tensor
        return append_padding(tensor, new_length - length, value)

    assert isinstance(batch.inputs, TensorTree)
    tensors = batch.inputs.tensors
    padded = {path: pad(t, pad_id if path == "input_ids" else 0) for path, t in tensors.items()}
    labels = batch.labels
    if isinstance(labels, Tensor) and not labels.is_floating_point():
        labels = pad(labels, IGNORE_INDEX)
    return replace(batch, inputs=replace(batch.inputs, tensors=padded), labels=labels)


def _concatenate_in_order(parts: list[Tensors], order: Tensor) -> Tensors:
    """Return `concatenate_rows(parts)[order]`; for tensors, without the intermediate copy."""
    tensors = [part for part in parts if isinstance(part, Tensor)]
    if not tensors:
        return concatenate_rows(parts)[order]
    joined = tensors[0].new_empty(len(order), *tensors[0].shape[1:])
    destinations = order.argsort().split([len(tensor) for tensor in tensors])
    for tensor, rows in zip(tensors, destinations, strict=True):
        joined[rows] = tensor.to(joined.dtype)
    return joined

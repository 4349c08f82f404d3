"""Listing what differs between a model and its reference: by their graphs, else by their state."""

import math
from dataclasses import dataclass, replace
from statistics import median_low

import torch

from dnnfl_fast.diagnosis.differences import Difference
from dnnfl_fast.diagnosis.reference.alignment import Alignment
from dnnfl_fast.diagnosis.reference.explanation import compute_typical_error, find_differences
from dnnfl_fast.diagnosis.reference.recording import AlignmentError, record_model
from dnnfl_fast.diagnosis.reference.weights import INITIAL_WEIGHTS, WeightDescriber
from dnnfl_fast.harness import Harness
from dnnfl_fast.models import get_device_and_dtype
from dnnfl_fast.oracles import Reference
from dnnfl_fast.runtime.tolerance import get_rounding_tolerance
from dnnfl_fast.tasks import get_lowest_precision
from dnnfl_fast.trees import Tensors

# If this fraction of the layers exceeds this error, the weights have no common origin.
_UNRELATED_FRACTION, _UNRELATED_ERROR = 0.75, 0.4


@dataclass(frozen=True, eq=False)
class ModelDiff:
    """The differences between two models."""

    differences: list[Difference]
    """In execution order, with unique names."""
    alignment: Alignment | None
    """None if only the weights were compared, and `limitation` says why."""
    typical_error: float
    """Of the median layer."""
    layer_count: int
    rounding_tolerance: float
    """The relative error that rounding explains for a whole network."""
    limitation: str | None = None


def diff_models(harness: Harness, reference: Reference, inputs: Tensors) -> ModelDiff:
    """Compare the two models' operations on one batch of `inputs`, or else their stored tensors.

    Raises:
        AlignmentError: If neither is possible, or if the models are unrelated.
    """
    describer = WeightDescriber(harness.model, harness.trace, reference.model)
    dtypes = [(get_lowest_precision(m), m) for m in (harness.model, reference.model)]
    rounding = max(get_rounding_tolerance(dtype, get_device_and_dtype(m)[0]) for dtype, m in dtypes)
    is_quantized = any(dtype == torch.int8 for dtype, _ in dtypes)
    try:
        subject, _ = record_model(harness.model, harness.trace, inputs, "model", False)
        recorded = record_model(reference.model, reference.trace, inputs, "reference", True)
        alignment = Alignment(subject, *recorded, math.inf if is_quantized else rounding)
        alignment.require_common_structure()
    except AlignmentError as error:
        return _require_common_origin(_diff_state(describer, rounding, error))
    diff = ModelDiff(
        find_differences(alignment, describer),
        alignment,
        compute_typical_error(alignment),
        len(alignment.pairing.layers),
        rounding,
    )
    return _require_common_origin(diff)


def _diff_state(describer: WeightDescriber, rounding: float, error: AlignmentError) -> ModelDiff:
    """Compare the stored tensors by key. Raises `error` unless the keys and shapes are equal."""
    state, expected = describer.state, describer.reference_state
    if {k: t.shape for k, t in state.items()} != {k: t.shape for k, t in expected.items()}:
        raise error
    keys = {tensor: key for key, tensor in reversed(state.items()) if tensor.is_floating_point()}
    differences = describer.list_differences({k: expected[k] for k in reversed(keys.values())})
    layer_count, errors = sum(t.ndim > 1 for t in keys), [each.error for each in differences]
    typical_error = median_low(errors + [0.0] * max(1, layer_count - len(errors)))
    scope = "only the weights were compared" if differences else "their weights are equal"
    return ModelDiff(
        differences, None, typical_error, layer_count, rounding, f"{scope}, and {error}"
    )


def _require_common_origin(diff: ModelDiff) -> ModelDiff:
    """Refuse a model that was trained separately. One that was never loaded has a single fault."""
    initial = [each for each in diff.differences if each.description == INITIAL_WEIGHTS]
    unrelated = [
        each
        for each in diff.differences
        if each.kind in ("weights", "code")
        and not each.is_specific
        and each.error > _UNRELATED_ERROR
        and max((tensor.ndim for tensor in each.expected_state.values()), default=2) > 1
    ]
    if len(initial) + len(unrelated) <= max(2, _UNRELATED_FRACTION * diff.layer_count):
        return diff
    if len(initial) < len(unrelated):
        raise AlignmentError(
            f"nearly every layer differs by more than {_UNRELATED_ERROR:.0%}, as if the model has "
            f"another checkpoint; first {unrelated[0].name}, where {unrelated[0].description}"
        )
    # A small layer is too little evidence for its initializer.
    differences = [
        replace(each, description=INITIAL_WEIGHTS, is_specific=True)
        if each in unrelated and each.kind == "weights"
        else each
        for each in diff.differences
    ]
    return replace(diff, differences=differences)

"""The numerical distance between the outputs of two models. It needs no task."""

import math
import numbers
import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from dnnfl_fast.errors import InputError
from dnnfl_fast.graph.scores import MASKED_SCORE, find_invalid_rows
from dnnfl_fast.importers import ImportedModel
from dnnfl_fast.models import get_device_and_dtype
from dnnfl_fast.runtime.tolerance import rounds_to_tf32
from dnnfl_fast.tasks.outputs import (
    find_detection_prefixes,
    find_output,
    flatten_rows,
    get_named_tensors,
    promote_to_float,
)
from dnnfl_fast.trees import VALID, Tensors, TensorTree, append_padding, get_row_shape

# docs/tasks.md gives the distances of healthy copies that these must exceed.
_FULL_PRECISION_TOLERANCE = 2e-4
_TOLERANCES = {torch.float16: 0.025, torch.bfloat16: 0.15, torch.int8: 0.25}
_QUANTIZED_PACKAGES = re.compile(
    r"torch\.ao\.(nn\..*(quantized|qat)|quantization\.fake_quantize)|torchao\.|bitsandbytes\."
)
_MIN_MATCH_IOU = 0.5


def validate_tolerance(tolerance: float | None) -> float | None:
    """`tolerance` as a float. Raises `InputError` unless it is None, or finite and at least 0."""
    if tolerance is None:
        return None
    if not isinstance(tolerance, numbers.Real) or not 0 <= tolerance < math.inf:
        raise InputError(f"tolerance must be a finite number of at least 0, got {tolerance!r}")
    return float(tolerance)


def get_default_tolerance(
    dtype: torch.dtype, reference_dtype: torch.dtype, *devices: torch.device
) -> float:
    """The largest `compute_distance` that rounding explains.

    Args:
        dtype: The model's `get_lowest_precision`.
        reference_dtype: The same for the reference.
        devices: Where the two models run. On CUDA, float32 may be rounded to TF32, which has the
            significand of float16.
    """
    dtypes = {dtype, reference_dtype}
    if torch.float32 in dtypes and any(map(rounds_to_tf32, devices)):
        dtypes.add(torch.float16)
    return max(_TOLERANCES.get(each, _FULL_PRECISION_TOLERANCE) for each in dtypes)


def get_lowest_precision(model: nn.Module) -> torch.dtype:
    """The least precise dtype in which `model` computes; `torch.int8` if it is quantized."""
    if any(_is_quantized(module) for module in model.modules()):
        return torch.int8
    device, dtype = get_device_and_dtype(model)
    dtypes = {dtype} | {parameter.dtype for parameter in model.parameters()}
    if torch.is_autocast_enabled(device.type):
        dtypes.add(torch.get_autocast_dtype(device.type))
    return max(dtypes, key=lambda each: _TOLERANCES.get(each, _FULL_PRECISION_TOLERANCE))


def _is_quantized(module: nn.Module) -> bool:
    """Whether `module` or one of its weights is of a quantized type, or a weight has 8 bits."""
    if isinstance(module, ImportedModel):
        return module.is_quantized
    weights = [
        *module.parameters(recurse=False),
        *(buffer for name, buffer in module.named_buffers(recurse=False) if "weight" in name),
    ]
    packages = (type(each).__module__ for each in (module, *weights))
    return any(map(_QUANTIZED_PACKAGES.match, packages)) or any(
        weight.itemsize == 1 and weight.dtype != torch.bool for weight in weights
    )


def compute_distance(
    outputs: Tensors,
    reference_outputs: Tensors,
    mask: Tensor | None = None,
    scales: Mapping[str, Tensor] | None = None,
) -> Tensor:
    """The largest relative error among each input's outputs.

    A floating-point output's error is rms(output - reference) / max(rms(reference), scale), and
    an integer output's is the fraction of its elements that differ. Padded detections are paired
    by label and IoU first, so that their order is irrelevant.

    Args:
        outputs: The model's outputs.
        reference_outputs: The reference's outputs for the same inputs, on the same device.
        mask: (rows, tokens), zero for padding, whose outputs are ignored.
        scales: From `compute_output_scales`. By default those of this batch, so that a distance
            depends slightly on the other inputs of its batch.

    Returns:
        float32, shape (rows,); infinite if a value other than a shared mask is not finite.
    """
    pairs, errors = _align_outputs(outputs, reference_outputs)
    for path, (output, reference) in pairs.items():
        ignored = _expand_padding(path, reference, mask)
        if output.is_floating_point() or reference.is_floating_point():
            scale = scales.get(path) if scales else None
            errors.append(_compute_relative_error(output, reference, ignored, scale))
        else:
            errors.append(_compute_rms((output != reference).float(), ignored).square())
    return torch.stack(errors).float().amax(0).nan_to_num(torch.inf, torch.inf)


def compute_max_difference(
    outputs: Tensors, reference_outputs: Tensors, mask: Tensor | None = None
) -> Tensor:
    """The largest absolute difference among each input's outputs, in float64.

    The arguments are those of `compute_distance`, and outputs are paired in the same way.
    """
    pairs, differences = _align_outputs(outputs, reference_outputs)
    for path, (output, reference) in pairs.items():
        ignored = _expand_padding(path, reference, mask) | _find_shared_masks(output, reference)
        if not (output.is_floating_point() and reference.is_floating_point()):
            output, reference = output.double(), reference.double()
        errors = (promote_to_float(output) - promote_to_float(reference)).abs()
        differences.append(append_padding(flatten_rows(errors.masked_fill(ignored, 0))).amax(1))
    return torch.stack([difference.double() for difference in differences]).amax(0)


def compute_output_scales(
    reference_outputs: Tensors, mask: Tensor | None = None
) -> dict[str, Tensor]:
    """The typical magnitude of each output, by path: the median over inputs of its nonzero RMS.

    Args:
        reference_outputs: The reference's outputs for a sample of the inputs.
        mask: (rows, tokens), zero for padding.
    """
    scales = {}
    for path, tensor in get_named_tensors(reference_outputs).items():
        if tensor.is_floating_point():
            ignored = _expand_padding(path, tensor, mask) | _find_shared_masks(tensor, tensor)
            scales[path] = _compute_scale(_compute_rms(promote_to_float(tensor), ignored))
    return scales


def _align_outputs(
    outputs: Tensors, reference_outputs: Tensors
) -> tuple[dict[str, tuple[Tensor, Tensor]], list[Tensor]]:
    """Pairs of outputs of equal shape by path, and the errors of the unpaired detections."""
    actual, expected = _pair_outputs(outputs, reference_outputs)
    prefixes = find_detection_prefixes(TensorTree(expected))
    errors = [_align_detections(actual, expected, prefix) for prefix in prefixes]
    pairs = {}
    for path, reference in expected.items():
        output = actual[path]
        if [n for n in output.shape if n != 1] != [n for n in reference.shape if n != 1]:
            raise InputError(
                f"the model returns shape {tuple(output.shape[1:])} per input"
                f"{f' for {path!r}' if path else ''}, "
                f"but the reference {tuple(reference.shape[1:])}"
            )
        pairs[path] = output.reshape(reference.shape), reference
    return pairs, errors


def _pair_outputs(
    outputs: Tensors, reference_outputs: Tensors
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The outputs of both models under the reference's paths: by name, else by position."""
    actual, expected = get_named_tensors(outputs), get_named_tensors(reference_outputs)
    if shared := [path for path in expected if path in actual]:
        return {path: actual[path] for path in shared}, {path: expected[path] for path in shared}
    if len(actual) == len(expected):
        return dict(zip(expected, actual.values(), strict=True)), dict(expected)
    if lone := actual if len(actual) == 1 else expected if len(expected) == 1 else None:
        ranks = [tensor.ndim for tensor in lone.values()]
        output, reference = (
            find_output(each, ("logits", "out"), ranks) for each in (outputs, reference_outputs)
        )
        if output is not None and reference is not None:
            return {"": output}, {"": reference}
    raise InputError(
        f"cannot pair the model's outputs {get_row_shape(outputs)} with the reference's "
        f"{get_row_shape(reference_outputs)}: give corresponding outputs the same names"
    )


def _expand_padding(path: str, tensor: Tensor, mask: Tensor | None) -> Tensor:
    """True at padded tokens, broadcastable to `tensor`."""
    # In (rows, n), n counts classes, except in question answering. Rank 4 has heads before tokens.
    axis = 1 if path in ("start_logits", "end_logits") else {3: 1, 4: 2}.get(tensor.ndim)
    if mask is None or axis is None or tensor.shape[axis] != mask.shape[1]:
        return tensor.new_zeros((), dtype=torch.bool)
    return (mask == 0).reshape([n if i in (0, axis) else 1 for i, n in enumerate(tensor.shape)])


def _find_shared_masks(output: Tensor, reference: Tensor) -> Tensor:
    """Where both hold -inf, their dtype's minimum or one huge negative constant."""
    shared = (output == reference) & (reference <= MASKED_SCORE)
    if output.is_floating_point() and reference.is_floating_point():
        output_min, reference_min = (torch.finfo(t.dtype).min for t in (output, reference))
        shared |= (output <= output_min) & (reference <= reference_min)
    return shared


def _compute_rms(values: Tensor, ignored: Tensor) -> Tensor:
    counts = flatten_rows(~ignored.expand_as(values)).sum(1).clamp(min=1)
    norms: Tensor = flatten_rows(values.masked_fill(ignored, 0)).norm(dim=1)
    return norms / counts.sqrt()


def _compute_scale(magnitudes: Tensor) -> Tensor:
    usable = magnitudes.where(magnitudes.isfinite() & (magnitudes > 0), torch.nan)
    # Negation selects the upper of two middle values.
    return -(-usable).nanmedian().nan_to_num(0)


def _compute_relative_error(
    output: Tensor, reference: Tensor, ignored: Tensor, scale: Tensor | None
) -> Tensor:
    ignored = ignored | _find_shared_masks(output, reference)
    output, reference = promote_to_float(output), promote_to_float(reference)
    error, magnitudes = _compute_rms(output - reference, ignored), _compute_rms(reference, ignored)
    scale = _compute_scale(magnitudes) if scale is None else scale
    return error / magnitudes.maximum(scale).clamp(min=torch.finfo(error.dtype).tiny)


def _align_detections(
    actual: dict[str, Tensor], expected: dict[str, Tensor], prefix: str
) -> Tensor:
    """Reorder the model's detections in place like the reference's, and zero the unpaired ones.

    Returns:
        The error of the unpaired detections: the norm of their scores, relative to that of the
        reference's scores or to 1.
    """
    from torchvision.ops import box_iou

    paths = [path for path in expected if path.rpartition(".")[0] == prefix.removesuffix(".")]

    # One more padding item, so that no reduction is over an empty dimension.
    items, references = (
        {path.removeprefix(prefix): append_padding(tensors.pop(path)) for path in paths}
        for tensors in (actual, expected)
    )
    is_invalid = find_invalid_rows(TensorTree(items))
    scores, reference_scores = (
        each.get("scores", each[VALID]).float() * each[VALID] for each in (items, references)
    )
    boxes, reference_boxes = items["boxes"].float(), references["boxes"].float()
    # The IoU of two boxes without area is NaN.
    iou = box_iou(reference_boxes, boxes).nan_to_num(1)
    eligible = references.pop(VALID)[:, :, None] & items[VALID][:, None] & (iou >= _MIN_MATCH_IOU)
    if "labels" in references:
        eligible &= references["labels"][:, :, None] == items["labels"][:, None]
    similarity = iou - (reference_scores[:, :, None] - scores[:, None]).abs()
    indices = similarity.masked_fill(~eligible, -torch.inf).argmax(2)
    paired = eligible.any(2)
    used = torch.zeros_like(scores).scatter_add_(1, indices, paired.float()) > 0
    rows = torch.arange(len(indices), device=indices.device)[:, None]
    for key, reference in references.items():
        unpaired = ~paired.reshape(paired.shape + (1,) * (reference.ndim - 2))
        actual[prefix + key] = items[key][rows, indices].masked_fill(unpaired, 0)
        expected[prefix + key] = reference.masked_fill(unpaired, 0)
    error = torch.cat([reference_scores * ~paired, scores * ~used], 1).norm(dim=1)
    relative_error: Tensor = error / reference_scores.norm(dim=1).clamp(min=1)
    return relative_error.masked_fill(is_invalid, torch.inf)

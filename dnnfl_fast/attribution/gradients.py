"""Integrated Gradients (Sundararajan, Taly and Yan, 2017), and how complete they are."""

import math
import numbers
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict, Unpack, cast

import torch
from torch import Tensor, nn

from dnnfl_fast import models
from dnnfl_fast.attribution.integrator import Integrator
from dnnfl_fast.data import Normalization, Normalize
from dnnfl_fast.errors import InputError, make_unknown_name_error, require_count

STEPS = 50
MAX_STEPS = 4096
"""Finding the quadrature's points takes time cubic in their number."""
# With a tolerance.
_INITIAL_STEPS, _DEFAULT_MAX_STEPS = 8, 512
# With fewer points than this, rewriting the model would cost more than it saves.
_MIN_POINTS_TO_REWRITE = 12

Targets = int | Sequence[int] | Tensor


class PathOptions(TypedDict, total=False):
    baseline: Tensor | float | None
    """Where the paths start: a number, one input, or one for each input. By default, zeros."""
    normalize: Normalize | None
    """(mean, std) of the inputs. The baseline is then in pixels, so that zero is black."""
    tolerance: float | None
    """Double each input's steps, from 8, until its relative completeness error is at most this."""
    batch_size: int | None
    """The number of points on the paths that run together."""
    exact: bool
    """Differentiate the model as it is, with autograd."""


@dataclass(frozen=True, eq=False)
class Attribution:
    values: Tensor
    """In the shape of the inputs, and in float32 at least."""
    target: Tensor
    change: Tensor
    """For each input, the target's output minus its output at the baseline."""
    steps: Tensor
    """The number of points on each input's path."""
    runner: str
    """Whether the model ran fused, or why it ran as it is."""

    @property
    def error(self) -> Tensor:
        """The completeness error: an input's values should add up to its `change`."""
        return self.values.flatten(1).sum(1) - self.change

    @property
    def relative_error(self) -> Tensor:
        error = self.error
        return torch.where(error == 0, 0, (error / self.change).abs())


def integrated_gradients(
    model: nn.Module,
    inputs: Tensor,
    target: Targets | None = None,
    steps: int | None = None,
    **options: Unpack[PathOptions],
) -> Tensor:
    """(x − b) · ∫₀¹ ∇F(b + α(x − b)) dα for each input x, by Gauss–Legendre quadrature.

    Args:
        model: It runs in eval mode, and is left unchanged.
        inputs: A batch of floating-point inputs.
        target: The index of the output F: one for all inputs, one each, or by default the
            predicted class.
        steps: The number of points per path, 50 by default. With a `tolerance`, the largest
            number to try, 512 by default.
        **options: See `PathOptions`.

    Returns:
        The attributions, with the shape, dtype and device of `inputs`.
    """
    tolerance = options.get("tolerance")
    result = _compute_attribution(
        model, inputs, target, steps, options, measures_error=tolerance is not None
    )
    if tolerance is not None and (
        unconverged_count := int((~(result.relative_error <= tolerance)).sum())
    ):
        warnings.warn(
            f"{unconverged_count} of {len(inputs)} inputs miss the tolerance of {tolerance} after "
            f"{int(result.steps.max())} steps; dnnfl.attribute gives their errors",
            stacklevel=2,
        )
    return result.values.to(inputs.dtype)


def attribute(
    model: nn.Module,
    inputs: Tensor,
    target: Targets | None = None,
    steps: int | None = None,
    **options: Unpack[PathOptions],
) -> Attribution:
    """`integrated_gradients`, with each input's completeness error and number of steps.

    Args:
        model: It runs in eval mode, and is left unchanged.
        inputs: A batch of floating-point inputs.
        target: As for `integrated_gradients`.
        steps: As for `integrated_gradients`.
        **options: See `PathOptions`.

    Returns:
        The attributions and their completeness errors, on the device of `inputs`.
    """
    return _compute_attribution(model, inputs, target, steps, options, measures_error=True)


def require_steps(steps: int) -> None:
    """Raise an InputError unless `steps` is a whole number from 1 to `MAX_STEPS`."""
    require_count("steps", steps)
    if steps > MAX_STEPS:
        raise InputError(f"steps must be at most {MAX_STEPS}, got {steps}")


def _compute_attribution(
    model: nn.Module,
    inputs: Tensor,
    target: Targets | None,
    steps: int | None,
    options: PathOptions,
    measures_error: bool,
) -> Attribution:
    """Without `measures_error`, the two passes that give `change` are skipped, and it is NaN."""
    for name in options.keys() - PathOptions.__annotations__.keys():
        raise make_unknown_name_error("option", name, PathOptions.__annotations__)
    model = models.unwrap_model(model)
    tolerance, batch_size = options.get("tolerance"), options.get("batch_size")
    initial_steps, *refinements = _list_step_counts(steps, tolerance)
    if batch_size is not None:
        require_count("batch_size", batch_size)
    _require_inputs(inputs)
    input_device, (device, dtype) = inputs.device, models.get_device_and_dtype(model)
    with models.borrowed(model):
        inputs = inputs.detach().to(device)
        baselines = _prepare_baselines(inputs, options.get("baseline"), options.get("normalize"))
        trace = models.trace(model, inputs[:2].to(dtype))
        targets = _prepare_targets(target, len(inputs), cast(Tensor, trace.outputs))
        is_small = not refinements and len(inputs) * initial_steps < _MIN_POINTS_TO_REWRITE
        integrator = Integrator(model, trace, options.get("exact", False) or is_small, batch_size)
        change = inputs.new_full((len(inputs),), torch.nan)
        if measures_error or targets is None:
            outputs = integrator.compute_outputs(inputs)
            targets = outputs.argmax(1) if targets is None else targets
        if measures_error:
            change = (outputs - integrator.compute_outputs(baselines)).gather(1, targets[:, None])[
                :, 0
            ]
        result = Attribution(
            integrator(inputs, baselines, targets, initial_steps).to(input_device),
            targets.to(input_device),
            change.to(input_device),
            torch.full((len(inputs),), initial_steps, device=input_device),
            "the model as it is: too few points to pay for more"
            if is_small
            else integrator.description,
        )
        for step_count in refinements:
            unconverged = (result.relative_error > (tolerance or 0)).nonzero()[:, 0]
            if not len(unconverged):
                break
            indices = unconverged.to(device)
            starts = baselines if len(baselines) == 1 else baselines[indices]
            refined = integrator(inputs[indices], starts, targets[indices], step_count)
            result.values[unconverged] = refined.to(input_device)
            result.steps[unconverged] = step_count
    return result


def _list_step_counts(steps: int | None, tolerance: float | None) -> list[int]:
    """The numbers of steps to try."""
    if steps is not None:
        require_steps(steps)
    if tolerance is None:
        return [int(steps or STEPS)]
    if not isinstance(tolerance, numbers.Real) or not 0 < tolerance < math.inf:
        raise InputError(f"tolerance must be a positive number, got {tolerance!r}")
    largest = int(steps or _DEFAULT_MAX_STEPS)
    return [
        *(n for n in (_INITIAL_STEPS << k for k in range(largest.bit_length())) if n < largest),
        largest,
    ]


def _require_inputs(inputs: Tensor) -> None:
    if not isinstance(inputs, Tensor):
        raise InputError(f"inputs must be a tensor, got {type(inputs).__name__}")
    if not inputs.is_floating_point() or inputs.ndim < 2 or not inputs.numel():
        raise InputError(
            "inputs must be floating-point, of shape (inputs, ...) and not empty, "
            f"got {inputs.dtype} and {tuple(inputs.shape)}"
        )


def _prepare_baselines(
    inputs: Tensor, baseline: Tensor | float | None, normalize: Normalize | None
) -> Tensor:
    """One row for all inputs, or one each."""
    try:
        tensor = torch.as_tensor(0 if baseline is None else baseline, dtype=inputs.dtype)
        shared = tensor.ndim < inputs.ndim or len(tensor) == 1
        rows = tensor.detach().to(inputs.device).expand_as(inputs[:1] if shared else inputs)
    except (TypeError, ValueError, RuntimeError) as error:
        got = tuple(baseline.shape) if isinstance(baseline, Tensor) else f"{baseline!r:.60}"
        raise InputError(
            f"baseline must be a number or fit inputs of shape {tuple(inputs.shape)}, got {got}"
        ) from error
    return rows if normalize is None else Normalization.of(normalize).inputs(rows)


def _prepare_targets(target: Targets | None, count: int, outputs: Tensor) -> Tensor | None:
    if outputs.ndim > 2:
        raise InputError(
            f"the model must give a number or a row of scores per input, not shape "
            f"{tuple(outputs.shape[1:])}: wrap it in a module that picks what to explain"
        )
    if target is None:
        return None
    message = f"target must be a class index, or one for each of {count} inputs, got {target!r:.60}"
    try:
        targets = torch.as_tensor(target).flatten()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(message) from error
    if targets.is_floating_point() or targets.dtype == torch.bool or len(targets) not in (1, count):
        raise InputError(message)
    targets, classes = targets.long(), outputs[0].numel()
    for index in map(int, targets.aminmax()):
        if not 0 <= index < classes:
            raise InputError(f"target {index} is not among the outputs 0 to {classes - 1}")
    return targets.to(outputs.device).expand(count).clone()

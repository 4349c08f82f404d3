"""Negative controls: the healthy model on the data and on shifted copies of it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dnnfl_fast.api import localize
from dnnfl_fast.evaluation.trial import BenchmarkInputs
from dnnfl_fast.harness import Options


@dataclass(frozen=True)
class Control:
    """The diagnosis of the original model by `auto`. A `localized` verdict is a false alarm."""

    data: str
    """"as given", or the name of a shift."""
    failing: float
    verdict: str
    summary: str

    @property
    def false_alarm(self) -> bool:
        return self.verdict == "localized"


def _add_noise(inputs: Tensor) -> Tensor:
    noise = torch.randn(inputs.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return inputs + 0.15 * inputs.std() * noise.to(inputs)


def _reduce_contrast(inputs: Tensor) -> Tensor:
    return inputs.lerp(inputs.mean(tuple(range(1, inputs.ndim)), keepdim=True), 0.4)


def _apply_blur(inputs: Tensor) -> Tensor:
    return inputs.lerp(F.avg_pool2d(inputs, 3, 1, 1, count_include_pad=False), 0.5)


SHIFTS: dict[str, Callable[[Tensor], Tensor]] = {
    "noise": _add_noise,
    "low contrast": _reduce_contrast,
    "blur": _apply_blur,
}


def run_controls(
    model: nn.Module, inputs: BenchmarkInputs, expected: Tensor, options: Options
) -> Iterator[Control]:
    """Diagnose the healthy `model` on `inputs` and on each shifted copy of them."""
    for name, shifted_inputs in _generate_shifted_inputs(inputs):
        result = localize(model, (shifted_inputs, expected), pictures=False, **options)
        yield Control(name, 1 - result.passed / len(expected), result.verdict, result.summary)


def _generate_shifted_inputs(inputs: BenchmarkInputs) -> Iterator[tuple[str, BenchmarkInputs]]:
    """Yield `inputs`, then their shifts. Only float tensors are shifted; only images blurred."""
    yield "as given", inputs
    if isinstance(inputs, Tensor) and inputs.is_floating_point():
        for name, shift in SHIFTS.items():
            if shift is not _apply_blur or inputs.ndim == 4:
                yield name, shift(inputs)

"""Candidates for inputs whose normalization or channel order differs from that in training."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from dnnfl_fast.data import Normalization, Recipe
from dnnfl_fast.diagnosis.cases import Cases
from dnnfl_fast.diagnosis.competition import Candidate
from dnnfl_fast.harness import Harness
from dnnfl_fast.harness.batch_norm_fit import (
    BATCH_NORM_TOLERANCE,
    MAX_BATCH_NORM_MISMATCH,
    measure_batch_norm_mismatch,
)
from dnnfl_fast.harness.input_search import COMMON_NORMALIZATIONS
from dnnfl_fast.harness.labeled_sample import run_model
from dnnfl_fast.trees import Tensors

_ERRONEOUS_NORMALIZATIONS = {
    "ImageNet's normalization applied twice": Normalization.of(
        (
            [mean + mean * std for mean, std in zip(Recipe().mean, Recipe().std, strict=True)],
            [std * std for std in Recipe().std],
        )
    ),
    "ImageNet's normalization of pixels from 0 to 255": Normalization.of(
        ([mean / 255 for mean in Recipe().mean], [std / 255 for std in Recipe().std])
    ),
    "pixels divided by 255 twice": Normalization.of((0, 255)),
}
_BATCH_NORM_ROW_COUNT = 16


@dataclass(frozen=True)
class _Conversion:
    name: str
    current: Normalization
    target: Normalization
    reverse: bool

    @property
    def is_rescaling(self) -> bool:
        """Whether it only multiplies the inputs, as scaling the first layer's weights would."""
        return not self.reverse and {*self.current.mean} == {*self.target.mean}

    def __call__(self, inputs: Tensors) -> Tensor:
        assert isinstance(inputs, Tensor)
        pixels = self.current.pixels(inputs.float())
        return self.target.inputs(pixels.flip(1) if self.reverse else pixels).to(inputs.dtype)


def list_recipe_candidates(harness: Harness, cases: Cases) -> list[Candidate]:
    """List the common recipes for the images of `cases` that the first batch norm allows."""
    inputs = cases.inputs
    if not isinstance(inputs, Tensor) or not inputs.is_floating_point():
        return []
    if inputs.ndim != 4 or inputs.shape[1] not in (1, 3):
        return []

    def measure_mismatch(images: Tensor) -> float:
        return measure_batch_norm_mismatch(harness.model, partial(run_model, harness.model, images))

    # Lower contrast also compensates for overscaled filters, but does not fit their statistics.
    rows = inputs[:_BATCH_NORM_ROW_COUNT]
    mismatch = measure_mismatch(rows)
    return [
        Candidate(
            "recipe",
            "that",
            convert_inputs=conversion,
            verdict="inputs",
            cause=f"The model expects its inputs with {conversion.name}"
            + " (or the first layer's weights have a wrong scale)" * conversion.is_rescaling,
        )
        for conversion in _list_conversions(inputs[:256].float(), harness.normalization)
        if not measure_mismatch(conversion(rows))
        > min(mismatch + BATCH_NORM_TOLERANCE, max(mismatch / 2, MAX_BATCH_NORM_MISMATCH))
    ]


def _list_conversions(inputs: Tensor, declared: Normalization | None) -> list[_Conversion]:
    """List the candidate conversions, without duplicates or the identity."""
    channels = inputs.shape[1]
    extrema = torch.stack([inputs.amin((0, 2, 3)), inputs.amax((0, 2, 3))])[..., None, None]
    if not (extrema[1] > extrema[0]).all():
        return []
    current_name, current = _identify_normalization(extrema, declared)
    targets = {
        name: value
        for name, value in COMMON_NORMALIZATIONS.items()
        if len(value.mean) in (1, channels)
    }
    if channels == 1:
        std, mean = map(float, torch.std_mean(current.pixels(inputs)))
        data_normalization = Normalization.of((mean, std))
        targets[f"the data's own {_format_normalization(data_normalization)}"] = data_normalization
    conversions = [_Conversion("", current, current, False)]
    for reverse in (False, True)[: 1 + (channels == 3)]:
        order = "their color channels reversed (BGR for RGB)"
        for name, normalization in {current_name: current, **targets}.items():
            scaling = f"{name}, where they now have {current_name}"
            text = (
                order if name == current_name else f"{order} and {scaling}" if reverse else scaling
            )
            conversion = _Conversion(text, current, normalization, reverse)
            if not any(
                other.reverse == reverse
                and torch.allclose(conversion(extrema), other(extrema), 0.03, 1e-3)
                for other in conversions
            ):
                conversions.append(conversion)
    return conversions[1:]


def _identify_normalization(
    extrema: Tensor, declared: Normalization | None
) -> tuple[str, Normalization]:
    """Identify the inputs' normalization, assuming that the extrema are black and white."""
    known = (
        COMMON_NORMALIZATIONS
        | _ERRONEOUS_NORMALIZATIONS
        | ({_format_normalization(declared): declared} if declared else {})
    )
    range_errors = {}
    for name, normalization in known.items():
        if len(normalization.mean) in (1, extrema.shape[1]):
            low, high = map(float, normalization.pixels(extrema).aminmax())
            if low > -0.01 and high < 1.01 and (high - low > 0.8 or normalization is declared):
                range_errors[name] = round(abs(low) + abs(1 - high), 3)
    if range_errors:
        return (name := min(range_errors, key=range_errors.__getitem__)), known[name]
    minimum, span = extrema[0].double(), (extrema[1] - extrema[0]).double()
    estimate = Normalization.of(
        ((-minimum / span).flatten().tolist(), (1 / span).flatten().tolist())
    )
    return f"about {_format_normalization(estimate)}", estimate


def _format_normalization(normalization: Normalization) -> str:
    mean, std = (
        "/".join(f"{value:.3g}" for value in values)
        for values in (normalization.mean, normalization.std)
    )
    return f"mean {mean} and std {std}"

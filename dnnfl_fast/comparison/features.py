"""The features by which two sets of images are compared."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dnnfl_fast import models
from dnnfl_fast.data import Batch, Recipe, Skipped, describe_non_pixel_range
from dnnfl_fast.errors import InputError
from dnnfl_fast.graph import select_sites
from dnnfl_fast.harness import Harness, Options, disable_oracles, map_batches, open_harness

_IMAGE_SIDE = 299
_MAX_PICTURE_COUNT = 6


class Inception(nn.Module):
    """From pixels in [0, 1], gray or RGB and of any size, to Inception-v3's 2,048 pooled values."""

    recipe = Recipe((_IMAGE_SIDE, _IMAGE_SIDE), None, mean=(0.0,), std=(1.0,), source="for FID")
    description = "Inception-v3 with torchvision's ImageNet weights, after its last pooling"

    def __init__(self) -> None:
        super().__init__()
        network: Any = models.load_model("inception_v3")
        network.fc = nn.Identity()
        self.network: nn.Module = network
        self.mean = nn.Buffer(torch.tensor(network.recipe.mean).view(-1, 1, 1))
        self.std = nn.Buffer(torch.tensor(network.recipe.std).view(-1, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        pixels = F.interpolate(pixels.float(), _IMAGE_SIDE, mode="bilinear", antialias=True)
        inputs = (pixels.expand(-1, 3, -1, -1) - self.mean) / self.std
        features: Tensor = self.network(inputs.to(self.mean.dtype))
        return features


@dataclass
class ExtractionSummary:
    """The counts, example pictures and notes from a pass over one set of images."""

    count: int = 0
    nonfinite_count: int = 0
    pictures: list[Tensor] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)


def extract_features(
    network: nn.Module, data: Any, options: Options, consume: Callable[[Tensor], None]
) -> ExtractionSummary:
    """Call `consume` with each batch's features: the output of `network`, or of `layers`."""
    options = disable_oracles(options)
    if isinstance(network, Inception):  # Thumbnails would get a batch far too large once resized.
        options["batch_size"] = options.get("batch_size") or 32
    summary = ExtractionSummary()
    with open_harness(network, data, options) as harness:
        features = _FeatureExtractor(harness)
        for pixels, values in map_batches(harness, features):
            summary.count += len(values)
            summary.nonfinite_count += int((~values.isfinite().all(1)).sum())
            if pixels is not None:
                summary.pictures += (
                    pixels[: _MAX_PICTURE_COUNT - len(summary.pictures)].clamp(0, 1).cpu()
                )
            consume(values)
    del harness.notes["kernels"]
    summary.skipped = harness.skipped
    summary.notes = {"features": f"{features.name} ({values.shape[1]:,} values)"} | harness.notes
    return summary


class _FeatureExtractor:
    def __init__(self, harness: Harness) -> None:
        self._harness = harness
        model, layers = harness.model, harness.options.get("layers")
        self._sites = [] if layers is None else select_sites(model, harness.trace, layers)
        if len(self._sites) > 1:
            raise InputError(f"layers must name one layer of features, not {len(self._sites)}")
        self._executor = harness.create_executor(self._sites)
        graph = harness.trace.graph
        last = self._sites[0] if self._sites else graph.by_id.get(graph.output)
        self._axis = last.axis if last else 1
        class_name = type(model).__name__
        self.name = (
            Inception.description if isinstance(model, Inception) else f"{class_name}'s output"
        )
        if self._sites:
            self.name = f"{class_name}'s layer {self._sites[0].name}"

    def __call__(self, batch: Batch) -> tuple[Tensor | None, Tensor]:
        """The pixels, if they are known, and a row of features per image."""
        inputs, normalization = batch.inputs, self._harness.normalization
        if not isinstance(inputs, Tensor):
            raise InputError(f"FID requires one tensor of images, got {batch.input_names}")
        pixels = normalization.pixels(inputs) if normalization else inputs
        if not _are_pixels(pixels):
            if isinstance(self._harness.model, Inception):
                raise InputError(
                    "Inception's features need floating-point images (count, 1 or 3, height, "
                    "width) in [0, 1], or normalize=(mean, std) to get there"
                )
            return None, self._compute_features(inputs)
        return pixels, self._compute_features(
            pixels if isinstance(self._harness.model, Inception) else inputs
        )

    def _compute_features(self, inputs: Tensor) -> Tensor:
        parts: dict[int, Tensor] = {}

        def observe(activations: Any, row: int) -> None:
            parts[row] = _pool_channels(activations[self._sites[0].name], self._axis)

        outputs = self._executor(inputs, observe)
        rows = torch.cat(
            [parts[row] for row in sorted(parts)] or [_pool_channels(outputs, self._axis)]
        )
        is_invalid = ~(inputs.flatten(1).isfinite().all(1) & outputs.flatten(1).isfinite().all(1))
        return rows.masked_fill(is_invalid[:, None], torch.nan)


def _are_pixels(images: Tensor) -> bool:
    """NaN is ignored: it indicates a faulty generator, not a wrong range."""
    if images.ndim != 4 or images.shape[1] not in (1, 3) or not images.is_floating_point():
        return False
    return not describe_non_pixel_range(images)


def _pool_channels(activations: Tensor, axis: int) -> Tensor:
    """Each channel's mean over its positions."""
    if activations.ndim < 2:
        raise InputError("the feature network must give a vector of features per image")
    channels = activations.movedim(axis, 1).double()
    return channels.reshape(*channels.shape[:2], -1).mean(2)

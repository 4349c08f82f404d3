"""Comparing generative models by the Fréchet distance of their images from real ones."""

import math
import numbers
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from dnnfl_fast.comparison.features import ExtractionSummary, Inception, extract_features
from dnnfl_fast.comparison.reading import is_stored
from dnnfl_fast.data import Skipped
from dnnfl_fast.errors import DnnflError, InputError, require_count
from dnnfl_fast.harness import Options, refuse_options
from dnnfl_fast.mutation.source.training import seed_generators
from dnnfl_fast.oracles.majority import MIN_VOTER_COUNT
from dnnfl_fast.reported import Reported

_MEDIAN_FACTOR = 2
# FID grows as a set shrinks, so sets of other sizes cannot share a threshold.
_MAX_SIZE_RATIO = 1.25
# Rounding in the square root of a singular covariance, as a share of the total variance.
_ROUNDING_FRACTION = 1e-4
_GENERATION_BATCH_SIZE = 256
# Covariances take memory quadratic in the features, and their square root cubic time.
_MAX_FEATURE_COUNT = 8192


@dataclass(frozen=True)
class GeneratorDistance:
    name: str
    fid: float | None
    """None if some of its images are not finite, which flags it."""
    images: int
    flagged: bool
    pictures: list[Tensor] = field(repr=False, compare=False)


@dataclass(frozen=True, eq=False)
class GeneratorComparison(Reported):
    reporter = "generators"

    distances: list[GeneratorDistance]
    threshold: float | None
    """None if none was given and the default rule does not apply."""
    rule: str
    """Where the threshold comes from, or why there is none."""
    real_images: int
    real_pictures: list[Tensor] = field(repr=False)
    skipped: list[Skipped]
    notes: dict[str, str]
    """`features` names the feature network."""

    @property
    def flagged(self) -> list[str]:
        return [distance.name for distance in self.distances if distance.flagged]

    @property
    def verdict(self) -> str:
        """dissent, agree, or undecided without a threshold."""
        return "dissent" if self.flagged else "undecided" if self.threshold is None else "agree"

    @property
    def summary(self) -> str:
        flagged = f"Flagged: {', '.join(self.flagged) or 'none'}."
        if self.threshold is None:
            return f"{flagged} There is no threshold: {self.rule}."
        return f"{flagged} The threshold is an FID of {self.threshold:.4g}, {self.rule}."


def fid(
    real: Any, generated: Any, *, features: nn.Module | None = None, **options: Unpack[Options]
) -> float:
    """‖μ₁ − μ₂‖² + tr(S₁ + S₂ − 2√(S₁S₂)) over two sets' features (Heusel et al., 2017).

    Args:
        real: The real images, as any kind of data.
        generated: The generated images, or a function, as in `compare_generators`.
        features: The feature network, as in `compare_generators`.
        **options: The options of `collect` for reading data and running the network.

    Returns:
        The Fréchet distance.
    """
    refuse_options(options, "fid", "threshold")
    result = compare_generators({"generated": generated}, real, features=features, **options)
    if (distance := result.distances[0].fid) is None:
        raise InputError("some generated images, or their features, are NaN or infinite")
    return distance


def compare_generators(
    generators: Mapping[str, Any],
    real: Any,
    *,
    features: nn.Module | None = None,
    threshold: float | None = None,
    count: int | None = None,
    seed: int = 0,
    **options: Unpack[Options],
) -> GeneratorComparison:
    """Measure each generator's FID from the real images, and flag those above the threshold.

    Args:
        generators: By name, each generator's images as any kind of data, or a function from a
            number to that many new images.
        real: The real images.
        features: A module whose output, or whose one layer in `layers`, gives the features. By
            default Inception-v3, which takes pixels in [0, 1].
        threshold: By default twice the median FID of three or more sets of similar size, since
            FID's scale depends on the features and on the number of images.
        count: How many images each function generates. By default as many as `real` has.
        seed: Seeds torch for each function.
        **options: The options of `collect` for reading data and running the network.

    Returns:
        The distances, and the threshold that was applied.
    """
    _validate_arguments(generators, real, features, threshold)
    require_count("seed", seed, least=0)
    if count is not None:
        require_count("count", count, least=2)
        if not any(map(callable, generators.values())):
            raise InputError("count is for generators that are functions, and none of these is")
    metric = _FrechetMetric()
    network = Inception() if features is None else features
    real_summary = extract_features(
        network, real, options, lambda rows: metric.add_features(rows, real=True)
    )
    _require_two_images("the real set", real_summary)
    if real_summary.nonfinite_count:
        raise InputError(
            f"{real_summary.nonfinite_count:,} real images, or their features, are NaN or infinite"
        )
    results: dict[str, tuple[float | None, ExtractionSummary]] = {}
    for name, generator in generators.items():
        images = (
            _generate_batches(generator, count or real_summary.count)
            if callable(generator)
            else generator
        )
        try:
            with seed_generators(seed):
                summary = extract_features(
                    network, images, options, lambda rows: metric.add_features(rows, real=False)
                )
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
        _require_two_images(name, summary)
        results[name] = metric.pop_distance(finite=not summary.nonfinite_count), summary
    rule = "as given"
    if threshold is None:
        measured = {
            name: (d, summary.count) for name, (d, summary) in results.items() if d is not None
        }
        threshold, rule = _compute_default_threshold(
            list(measured.values()), metric.compute_variance()
        )
    limit = math.inf if threshold is None else threshold
    distances = [
        GeneratorDistance(
            name, distance, summary.count, distance is None or distance > limit, summary.pictures
        )
        for name, (distance, summary) in results.items()
    ]
    skipped = [
        *real_summary.skipped,
        *(entry for _, summary in results.values() for entry in summary.skipped),
    ]
    return GeneratorComparison(
        distances,
        threshold,
        rule,
        real_summary.count,
        real_summary.pictures,
        skipped,
        real_summary.notes,
    )


class _FrechetMetric:
    """torchmetrics' FID over extracted features. The real set's moments are computed once."""

    def __init__(self) -> None:
        try:
            from torchmetrics.image.fid import FrechetInceptionDistance
        except ImportError as error:
            raise DnnflError("FID needs: pip install torchmetrics") from error
        self._metric_class = FrechetInceptionDistance
        self._metric: Any = None

    def add_features(self, rows: Tensor, real: bool) -> None:
        if self._metric is None:
            if rows.shape[1] > _MAX_FEATURE_COUNT:
                raise InputError(
                    f"FID takes at most {_MAX_FEATURE_COUNT:,} features, got {rows.shape[1]:,}: "
                    "name a narrower layer"
                )
            extractor: Any = nn.Identity()
            extractor.num_features = rows.shape[1]
            # Without `sync_on_compute=False`, one process of several would wait for the others.
            self._metric = self._metric_class(
                extractor, reset_real_features=False, sync_on_compute=False
            ).to(rows.device)
        if rows.shape[1] != (width := len(self._metric.real_features_sum)):
            raise InputError(f"the real images have {width} features, but others {rows.shape[1]}")
        self._metric.update(rows, real=real)

    def pop_distance(self, finite: bool) -> float | None:
        """The distance of the generated rows added so far, which are then discarded."""
        distance = max(0.0, float(self._metric.compute())) if finite else None
        self._metric.reset()
        return distance

    def compute_variance(self) -> float:
        """The total variance of the real features."""
        metric, count = self._metric, self._metric.real_features_num_samples
        mean = metric.real_features_sum / count
        return float(metric.real_features_cov_sum.trace() / count - mean.square().sum())


def _compute_default_threshold(
    measured: list[tuple[float, int]], variance: float
) -> tuple[float | None, str]:
    if len(measured) < MIN_VOTER_COUNT:
        return None, f"give one, or {MIN_VOTER_COUNT} or more generators"
    distances, sizes = zip(*measured, strict=True)
    if max(sizes) > _MAX_SIZE_RATIO * min(sizes):
        return None, f"give one, or sets of like size, not {min(sizes):,} to {max(sizes):,} images"
    limit = _MEDIAN_FACTOR * statistics.median(distances)
    return max(limit, _ROUNDING_FRACTION * variance), "twice the median"


def _generate_batches(generate: Callable[[int], Any], count: int) -> Iterator[Any]:
    for start in range(0, count, _GENERATION_BATCH_SIZE):
        batch_size = min(_GENERATION_BATCH_SIZE, count - start)
        with torch.no_grad():
            images = generate(batch_size)
        if (shape := tuple(getattr(images, "shape", ())))[:1] != (batch_size,):
            raise InputError(f"expected a tensor of {batch_size} images, got shape {shape}")
        yield images


def _require_two_images(name: str, summary: ExtractionSummary) -> None:
    if summary.count < 2:
        raise InputError(f"FID needs two or more images, but {name} has {summary.count}")


def _validate_arguments(
    generators: Any, real: Any, features: nn.Module | None, threshold: Any
) -> None:
    if not isinstance(generators, Mapping) or {isinstance(n, str) for n in generators} != {True}:
        raise InputError("generators must be a dictionary from names to images or to functions")
    if threshold is not None and not (
        isinstance(threshold, numbers.Real) and 0 <= float(threshold) < math.inf
    ):
        raise InputError(f"threshold must be a finite number of at least 0, got {threshold!r}")
    for name, generator in generators.items():
        if isinstance(generator, nn.Module):
            raise InputError(f"{name} is a module: give a function from a number to its images")
        if features is not None and is_stored(generator) != is_stored(real):
            raise InputError(
                "files get the feature network's preprocessing and tensors do not, so give "
                f"{name} and the real images both as files or both as tensors"
            )

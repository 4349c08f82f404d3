"""DeepXplore (Pei et al., SOSP 2017): gradient ascent on disagreement and neuron coverage."""

import itertools
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from dnnfl_fast import models
from dnnfl_fast.errors import InputError, make_unknown_name_error
from dnnfl_fast.generate.campaign import SearchFunction, SearchMethod
from dnnfl_fast.generate.originals import Originals
from dnnfl_fast.generate.pixels import LEVELS, compute_bounds, convert_to_inputs, round_to_8_bits
from dnnfl_fast.generate.slices import get_plane_shape
from dnnfl_fast.generate.state import SearchState
from dnnfl_fast.generate.subject import MODEL, Subject, is_traceable
from dnnfl_fast.graph import Layers, select_sites
from dnnfl_fast.runtime import Executor
from dnnfl_fast.runtime.gradients import enable_gradients, enable_recurrent_gradients

QUERIES = 100
CONSTRAINTS = ("none", "light", "occlusion", "blackout")
_PATCH_SIDE = 6
_MAX_STEP = 10 / LEVELS


@dataclass(frozen=True, kw_only=True)
class DeepXplore(SearchMethod):
    """One search per original and deviating model. A query is a forward and a backward pass."""

    name: ClassVar[str] = "deepxplore"
    queries: int = QUERIES
    constraint: str = "none"
    step: float | None = None
    deviation_weight: float = 1.0
    coverage_weight: float = 0.1
    threshold: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.constraint not in CONSTRAINTS:
            raise make_unknown_name_error("constraint", self.constraint, CONSTRAINTS)
        for name in ("deviation_weight", "coverage_weight", "threshold"):
            if not isinstance(value := getattr(self, name), numbers.Real) or not math.isfinite(
                value
            ):
                raise InputError(f"{name} must be a finite number, got {value!r}")
        if self.step is not None and not (
            isinstance(self.step, numbers.Real) and 0 < self.step <= 1
        ):
            raise InputError(f"step must be above 0 and at most 1, got {self.step!r}")

    def count_searches(self, subject: Subject) -> int:
        return len(subject.implementations)

    def create_search(self, subject: Subject) -> SearchFunction:
        if self.queries <= (count := self.count_searches(subject)):
            raise InputError(f"queries must be more than the number of models, which is {count}")
        return _GradientAscent(self, subject)


class _CoverageTracker:
    """A borrowed, differentiable model, and the mask of its covered neurons."""

    def __init__(self, name: str, model: object, examples: Tensor, layers: Layers | None) -> None:
        if not is_traceable(model):
            raise InputError(
                f"DeepXplore needs gradients and layers, which {name} does not expose: use BET"
            )
        self._module = module = models.unwrap_model(model)
        trace = models.trace(module, examples.to(*models.get_device_and_dtype(module)))
        self._sites = {site.name: site for site in select_sites(module, trace, layers)}
        self._executor = Executor(module, trace, list(self._sites.values()), exact=True)
        neurons = sum(site.channels for site in self._sites.values())
        self.covered = torch.zeros(neurons, dtype=torch.bool, device=examples.device)

    def __call__(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs and the neurons' activations, where a neuron is a channel's mean."""
        means: dict[str, Tensor] = {}

        def observe_sites(sites: Mapping[str, Tensor], row: int) -> None:
            for name, values in sites.items():
                planar = values.float().movedim(self._sites[name].axis, 1)
                means[name] = planar.reshape(*planar.shape[:2], -1).mean(2)

        with enable_recurrent_gradients(self._module):
            outputs = self._executor(inputs.to(self._executor.device), observe_sites)
        neurons = torch.cat([means[name] for name in self._sites], 1)
        return outputs.to(inputs.device), neurons.to(inputs.device)

    def choose_uncovered(self, draws: Tensor) -> Tensor:
        """Map each of `draws` in [0, 1) to an uncovered neuron, or to any if all are covered."""
        choices = (~self.covered | self.covered.all()).nonzero()[:, 0]
        return choices[(draws * len(choices)).long().clamp(max=len(choices) - 1)]


class _GradientAscent:
    def __init__(self, method: DeepXplore, subject: Subject) -> None:
        self._method, self._subject = method, subject
        examples, layers = subject.examples, subject.harness.options.get("layers")
        self._models = [
            _CoverageTracker(name, model, examples, layers if name == MODEL else None)
            for name, model in subject.implementations.items()
        ]

    def __call__(self, originals: Originals, state: SearchState) -> None:
        method, count, device = self._method, len(self._models), originals.pixels.device
        generators = originals.create_generators(method.seed)

        def draw_uniform(column_count: int) -> Tensor:
            each = [torch.rand(count, column_count, generator=g, device="cpu") for g in generators]
            return torch.cat(each).to(device)

        active_rows = torch.arange(len(originals) * count, device=device)
        rows, deviating = active_rows // count, active_rows % count
        budgets = (method.queries - 2 - deviating) // count + 1
        weights = 1 - (1 + method.deviation_weight) * F.one_hot(deviating, count)
        draws, corners = draw_uniform(count).T, draw_uniform(2)
        neurons = torch.stack(
            [m.choose_uncovered(d) for m, d in zip(self._models, draws, strict=True)], 1
        )
        objective_terms = originals.labels[rows], weights, neurons
        current = originals.pixels[rows]
        low, high = compute_bounds(current, method.epsilon)
        step = method.step or min(_MAX_STEP, method.epsilon / 4)
        for query_count in itertools.count(1):
            pixels = (
                round_to_8_bits(current[active_rows]) if method.eight_bit else current[active_rows]
            )
            scores, gradient, *active = self._differentiate_in_batches(
                pixels, *(term[active_rows] for term in objective_terms)
            )
            is_finished = state.record_queries(rows[active_rows], pixels, scores.transpose(0, 1))
            is_finished |= budgets[active_rows] <= query_count
            for model, each in zip(self._models, active, strict=True):
                model.covered |= each[is_finished].any(0)
            if is_finished.all():
                break
            corners = draw_uniform(2) if method.constraint == "blackout" else corners
            moved = current[active_rows] + step * constrain_gradient(
                gradient, method.constraint, corners[active_rows]
            )
            current[active_rows] = moved.clamp(low[active_rows], high[active_rows])
            active_rows = active_rows[~is_finished]
        coverages = (f"{float(model.covered.float().mean()):.1%}" for model in self._models)
        self._subject.harness.notes |= {"neuron coverage": ", ".join(coverages)}
        self._subject.harness.notes["runner"] = "the model as it is"

    def _differentiate_in_batches(self, *arguments: Tensor) -> list[Tensor]:
        def differentiate_rows(start: int, stop: int) -> list[Tensor]:
            return self._differentiate_objective(*(each[start:stop] for each in arguments))

        parts = self._subject.harness.run_with_oom_retry(len(arguments[0]), differentiate_rows)
        return [torch.cat(column) for column in zip(*parts, strict=True)]

    def _differentiate_objective(
        self, pixels: Tensor, labels: Tensor, weights: Tensor, neurons: Tensor
    ) -> list[Tensor]:
        """Return the scores, the objective's gradient, and each model's mask of active neurons."""
        subject, method = self._subject, self._method
        with enable_gradients("DeepXplore cannot differentiate the model"):
            leaf = pixels.detach().requires_grad_()
            inputs = convert_to_inputs(leaf, subject.harness.normalization)
            outputs, values = zip(*(model(inputs) for model in self._models), strict=True)
            scores = subject.compute_log_probabilities(outputs).transpose(0, 1)
            label_probabilities = scores[
                torch.arange(len(labels), device=labels.device), :, labels
            ].exp()
            target_activations = [
                each.gather(1, neurons[:, index, None]) for index, each in enumerate(values)
            ]
            total = (weights * label_probabilities).sum() + method.coverage_weight * torch.cat(
                target_activations
            ).sum()
            (gradient,) = torch.autograd.grad(total, leaf)
        return [scores.detach(), gradient, *(each > method.threshold for each in values)]


def constrain_gradient(gradient: Tensor, constraint: str, corners: Tensor) -> Tensor:
    """Return the step direction. `corners` positions each input's rectangle, in [0, 1)²."""
    _, height, width = shape = get_plane_shape(gradient.shape[1:])
    direction = gradient.nan_to_num(0.0, 0.0, 0.0).double().reshape(-1, *shape)
    direction /= direction.square().mean((1, 2, 3), keepdim=True).sqrt().clamp(min=1e-300)
    if constraint == "light":
        direction = direction.mean((1, 2, 3), keepdim=True).sign().expand_as(direction)
    elif constraint != "none":
        spans = []
        for length, corner in zip((height, width), corners.T, strict=True):
            side = max(1, length // 3) if constraint == "occlusion" else min(_PATCH_SIDE, length)
            start = (corner[:, None] * (length - side + 1)).floor()
            indices = torch.arange(length, device=corners.device)
            spans.append((start <= indices) & (indices < start + side))
        inside = spans[0][:, None, :, None] & spans[1][:, None, None, :]
        direction = direction * inside
        if constraint == "blackout":
            darker = direction.sum((1, 2, 3), keepdim=True) < 0
            direction = -(inside & darker).double().expand_as(direction)
    return direction.reshape(gradient.shape).to(gradient.dtype)

"""How much each quantizer's error, injected alone into the float model, moves the outputs.

The effect is the mean squared change of a classifier's margin between its two highest scores, or
of any other model's outputs relative to their norm. To first order it is (gradient · error)², so
one backward pass estimates it for every quantizer at once. Squaring each channel's part separately
drops cross terms that are mostly noise.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from dnnfl_fast.quantization.quantizers import Adjustment, Backend, Quantizer, Rounding
from dnnfl_fast.tasks import Classification, Task, get_attention_mask
from dnnfl_fast.trees import Tensors, get_tensors

_BATCH_SIZE = 2
_CHUNK_SIZE = 1 << 17


class Sensitivity:
    """Measures effects on `probes`, a few inputs."""

    def __init__(self, backend: Backend, probes: Tensors, task: Task | None) -> None:
        self._backend, self._probes = backend, probes
        self._is_classifier = type(task) is Classification

    def estimate_effects(self) -> dict[Quantizer, float]:
        """The first-order effect of each quantizer; infinite if it overflows."""
        effects = self._sum_effects(dict.fromkeys(self._backend.quantizers, ()))
        return {quantizer: float(values[0]) for quantizer, values in effects.items()}

    def compare_adjustments(self, adjustments: Iterable[Adjustment]) -> dict[Adjustment, float]:
        """The first-order effect after each of `adjustments`, as a fraction of that before."""
        candidates: dict[Quantizer, list[Adjustment]] = defaultdict(list)
        for adjustment in adjustments:
            candidates[adjustment.quantizer].append(adjustment)

        ratios: dict[Adjustment, float] = {}
        for quantizer, effects in self._sum_effects(candidates).items():
            pairs = zip(candidates[quantizer], (effects[1:] / effects[0]).tolist(), strict=False)
            # Of the candidates of one kind, only the best is of use.
            best = {pair[0].kind: pair for pair in sorted(pairs, key=lambda pair: -pair[1])}
            ratios |= dict(best.values())
        return ratios

    def measure_effects(self, quantizers: Sequence[Quantizer]) -> dict[Quantizer, float]:
        """The exact effect of each of `quantizers`, at the cost of a pass for each."""
        effects, row_count = dict.fromkeys(quantizers, 0.0), 0
        for inputs in self.list_batches():
            expected = self._backend.run_float(inputs, lambda rounding: rounding.values)
            row_count += len(inputs)
            for quantizer in quantizers:

                def inject_error(rounding: Rounding, quantizer: Quantizer = quantizer) -> Tensor:
                    is_injected = rounding.quantizer is quantizer
                    return rounding.compute_rounded() if is_injected else rounding.values

                outputs = self._backend.run_float(inputs, inject_error)
                change = self._project(outputs, expected, inputs)
                change -= self._project(expected, expected, inputs)
                effects[quantizer] += float(change.square().sum().nan_to_num(math.inf, math.inf))
        return {quantizer: effect / row_count for quantizer, effect in effects.items()}

    def _sum_effects(
        self, candidates: Mapping[Quantizer, Sequence[Adjustment]]
    ) -> dict[Quantizer, Tensor]:
        """The first-order effect of each quantizer as it is, then with each of its candidates."""
        sums: dict[Quantizer, Tensor] = defaultdict(lambda: torch.zeros(1, dtype=torch.float64))
        generator, row_count = torch.Generator().manual_seed(0), 0

        def watch_gradient(rounding: Rounding) -> Tensor:
            values = rounding.values
            if rounding.quantizer not in candidates or not values.is_floating_point():
                return values

            def add_effects(gradient: Tensor) -> None:
                effects = _compute_effects(rounding, candidates[rounding.quantizer], gradient)
                sums[rounding.quantizer] = sums[rounding.quantizer] + effects.cpu()

            watched = values.view_as(values) if values.requires_grad else values.detach()
            watched.requires_grad_().register_hook(add_effects)
            return watched

        for inputs in self.list_batches() if candidates else ():
            with torch.enable_grad():
                outputs = self._backend.run_float(inputs, watch_gradient)
                projection = self._project(outputs, outputs, inputs)
            # With random signs, the inputs' effects add up in a weight's shared gradient.
            signs = torch.randint(2, projection.shape, generator=generator, device="cpu") * 2 - 1
            if projection.requires_grad:
                projection.backward(signs.to(projection))
            row_count += len(inputs)
        return {q: sums[q].nan_to_num(math.inf, math.inf) / row_count for q in candidates}

    def _project(self, outputs: Tensors, expected: Tensors, inputs: Tensors) -> Tensor:
        """The linear function of `outputs` whose squared change, summed by row, is the effect."""
        if self._is_classifier:
            scores, expected_scores = map(Classification().get_scores, (outputs, expected))
            first, second = scores.gather(1, expected_scores.topk(2).indices).unbind(1)
            return first - second
        mask, parts = get_attention_mask(inputs), []
        for output, reference in zip(get_tensors(outputs), get_tensors(expected), strict=True):
            if output.is_floating_point():
                is_used = reference.isfinite()
                if mask is not None and output.ndim > 2 and output.shape[:2] == mask.shape:
                    is_used &= mask.bool().reshape(*mask.shape, *[1] * (output.ndim - 2))
                norms = reference.detach().where(is_used, 0).reshape(len(output), -1).norm(dim=1)
                rows = output.where(is_used, 0).reshape(len(output), -1)
                parts.append(rows / norms.maximum(norms.mean()).clamp(min=1e-12)[:, None])
        return torch.cat(parts, 1) if parts else torch.zeros(len(outputs))

    def list_batches(self) -> Iterator[Tensors]:
        """The probes, in batches that the back end accepts."""
        size, count = self._backend.batch_size or _BATCH_SIZE, len(self._probes)
        for start in range(0, count, size):
            yield self._probes[[row % count for row in range(start, start + size)]]


def _compute_effects(
    rounding: Rounding, adjustments: Sequence[Adjustment], gradient: Tensor
) -> Tensor:
    values = rounding.values.detach()
    kept = {rounding.channel_axis % max(1, values.ndim)}
    kept |= set() if rounding.quantizer.kind == "weight" else {0}
    axes = [axis for axis in range(values.ndim) if axis not in kept]

    def sum_products(rounded: Tensor, values: Tensor, gradient: Tensor) -> Tensor:
        products = rounded.sub_(values).mul_(gradient)
        return products.sum(axes) if axes else products

    # Temporary tensors that fit in the cache make this three times as fast for a large image.
    is_image = rounding.quantizer.kind == "activation" and values.ndim > 3
    chunks = [(values, gradient)]
    if is_image and adjustments:
        count = 1 + values.numel() // _CHUNK_SIZE
        chunks = list(zip(values.chunk(count, 2), gradient.chunk(count, 2), strict=True))
    sums = [sum_products(rounding.compute_rounded(), values, gradient)]
    sums += [
        torch.stack([sum_products(each.round(chunk[0]), *chunk) for chunk in chunks]).sum(0)
        for each in adjustments
    ]
    return torch.stack([each.double().square().sum() for each in sums])

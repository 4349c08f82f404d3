"""Evidence from batch normalization, whose running statistics describe the healthy model."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dnnfl_fast.diagnosis.consumers import compute_running_std, find_consumers, normalize_weight
from dnnfl_fast.graph import Graph
from dnnfl_fast.graph.units import UnitGroup
from dnnfl_fast.spectra import Sums

# Bounds on the matrices that are quadratic in a layer's channel count.
_MAX_PAIR_COUNT = 1 << 22
_MAX_DENSE_ROWS = 2048
# Pooling or a residual sum before the consumer changes a predicted shift by up to this factor.
_SHIFT_TOLERANCE = 2
# Another resolution, through the share of padding, moves a channel's mean by a smaller fraction.
_MIN_RELATIVE_SHIFT = 1 / 3


@dataclass(frozen=True)
class Drift:
    """A layer's observed statistics, and their distance from its running statistics."""

    mean: Tensor
    variance: Tensor
    mean_shift: Tensor
    """In running standard deviations."""
    log_std_ratio: Tensor
    """Of the observed standard deviation to the running one."""
    log_output_std: Tensor
    """Of the normalized outputs, which a large epsilon also lowers."""
    input_count: int
    position_count: int

    @property
    def magnitude(self) -> Tensor:
        shift = self.mean_shift / self.log_std_ratio.exp().clamp(min=1)
        return torch.hypot(shift, self.log_std_ratio)

    @property
    def sampling_error(self) -> float:
        """The magnitude due to sampling. Positions are correlated, so they reduce it little."""
        return 0.5 / math.sqrt(self.input_count * math.sqrt(self.position_count))

    @property
    def signal_fraction(self) -> float:
        """Near 1 if `mean_shift` is far above `sampling_error`, and near 0 if it is below."""
        power = float(self.mean_shift.square().mean())
        return power / (power + (2 * self.sampling_error) ** 2)

    @property
    def layer_magnitude(self) -> float:
        """The median magnitude or, if larger, the attenuation of the most active channels."""
        return max(float(self.magnitude.median()), -float(self.log_output_std.quantile(0.9)))


class DownstreamShift(NamedTuple):
    """How well each channel of a layer explains the mean shifts of the layer's consumers."""

    t_statistics: Tensor
    """For the regression of the shifts on the channel's column of weights."""
    negation_t_statistics: Tensor
    """The same, with the coefficient that negating the channel would cause."""
    swap_t_statistics: Tensor
    """The highest with the shifts that swapping it with another channel would cause."""
    swap_partners: Tensor
    """The index of that channel."""
    signal_fraction: float


def compute_drifts(graph: Graph, layers: Mapping[str, UnitGroup], sums: Sums) -> dict[str, Drift]:
    """Compare the moments in `sums` with each layer's running statistics."""
    drifts, input_count = {}, sums.passed + sums.failed
    for name in sums.layers if input_count else ():
        totals, running = sums[name], layers[name].tensors
        term_count = int(totals.terms.sum())
        mean = totals.sums.sum(0) / term_count
        variance = (totals.squares.sum(0) / term_count - mean**2).clamp(min=0)
        running_std = compute_running_std(graph, layers[name])
        output_variance = variance / running_std**2
        # With the same epsilon on both sides, a dead channel has no drift.
        variance_ratio = 1 + output_variance - running["variance"] / running_std**2
        mean_shift, log_std_ratio, log_output_std = (
            tensor.nan_to_num().cpu()
            for tensor in (
                (mean - running["mean"]) / running_std,
                variance_ratio.log() / 2,
                output_variance.log() / 2,
            )
        )
        drifts[name] = Drift(
            mean.nan_to_num().cpu(),
            variance.nan_to_num().cpu(),
            mean_shift,
            log_std_ratio,
            log_output_std,
            input_count,
            term_count // input_count,
        )
    return drifts


def compute_downstream_shifts(
    graph: Graph,
    layers: Mapping[str, UnitGroup],
    drifts: Mapping[str, Drift],
    means: Mapping[str, Tensor],
) -> Iterator[tuple[str, DownstreamShift]]:
    """Yield each layer that has a consumer in `drifts`, with its `DownstreamShift`.

    A fault after a normalization leaves its statistics unchanged, and shifts the consumers' means.
    `means` holds the mean of each layer's activations, by channel.
    """
    whitened: dict[str, Tensor] = {}
    for name, consumers in find_consumers(graph, layers).items():
        parts, signal_fraction = [], 0.0
        for consumer, channels in consumers:
            if drift := drifts.get(consumer.name):
                if consumer.name not in whitened:
                    columns = normalize_weight(graph, consumer).sum(2)
                    whitened[consumer.name] = _whiten_columns(
                        columns, drift.mean_shift.to(columns.device)
                    )
                indices = [*range(channels.start, channels.stop), -1]
                parts.append(whitened[consumer.name][:, indices])
                signal_fraction = max(signal_fraction, drift.signal_fraction)
        if parts:
            matrix = torch.cat(parts)
            columns = matrix[:, :-1]
            length, zeros = matrix[:, -1].norm(), torch.zeros_like(columns[0])
            projections, squared_norms = matrix[:, -1] @ columns / length, columns.square().sum(0)
            # For ReLU and its smooth variants, f(z) - f(-z) = z, whose mean is the offset.
            offsets = layers[name].tensors.get("shift", zeros).to(zeros) / length
            scaled_means = means.get(name, zeros).to(zeros) / length
            swaps, partners = _find_swap_partners(columns, projections, scaled_means)
            sizes = (
                (projections / squared_norms)
                .abs()
                .maximum(_MIN_RELATIVE_SHIFT * scaled_means.abs())
            )
            fits = (
                sizes * (2 * projections.abs() - sizes * squared_norms),
                _compute_r_squared(projections, squared_norms, offsets),
                swaps,
            )
            statistics, negations, swaps = (_compute_t_statistics(f, len(columns)) for f in fits)
            yield name, DownstreamShift(statistics, negations, swaps, partners, signal_fraction)


def _compute_r_squared(projections: Tensor, squared_norms: Tensor, expected: Tensor) -> Tensor:
    """Return the fraction of a unit vector that columns explain, with about `expected` factors."""
    ratios = projections / squared_norms / expected
    coefficients = expected * ratios.clamp(1 / _SHIFT_TOLERANCE, _SHIFT_TOLERANCE)
    return (coefficients * (2 * projections - coefficients * squared_norms)).nan_to_num(0, 0, 0)


def _find_swap_partners(
    columns: Tensor, projections: Tensor, means: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each column's highest R² for a swap, and the other column's index.

    `projections` holds the product of each column with the shift, and `means` the channels'
    means, both divided by the shift's norm.
    """
    squared_norms, channel_count = columns.square().sum(0), columns.shape[1]
    block_size, blocks = max(1, _MAX_PAIR_COUNT // channel_count), []
    for start in range(0, channel_count, block_size):
        rows = slice(start, start + block_size)
        distances = squared_norms[rows, None] + squared_norms - 2 * columns[:, rows].T @ columns
        explained = _compute_r_squared(
            projections[rows, None] - projections, distances, means[rows, None] - means
        )
        explained.diagonal(start).zero_()
        blocks.append(explained.clamp(0, 1).max(1))
    explained, indices = map(torch.cat, zip(*blocks, strict=True))
    return explained, indices.cpu()


def _compute_t_statistics(r_squared: Tensor, row_count: int) -> Tensor:
    r_squared = r_squared.nan_to_num(0, 0, 0).clamp(0, 1)
    return ((row_count - 1) * r_squared / (1.01 - r_squared)).sqrt().cpu()


def _whiten_columns(columns: Tensor, mean_shift: Tensor) -> Tensor:
    """Append `mean_shift` to `columns`, and whiten both by the columns' ridge covariance.

    That discounts the shift that a small change in every input channel would cause. The result is
    determined up to a rotation of its rows, so use only its columns' inner products.
    """
    matrix = torch.cat([columns, mean_shift.float()[:, None]], 1)
    ridge = 0.3 * columns.square().sum() / len(columns) + 1e-20
    basis = None
    if len(matrix) > _MAX_DENSE_ROWS and len(matrix) > matrix.shape[1]:
        # In a basis of the columns' span, the covariance is columns × columns, not rows × rows.
        basis, matrix = torch.linalg.qr(matrix)
    covariance = matrix[:, :-1] @ matrix[:, :-1].T
    covariance.diagonal().add_(ridge)
    root, _ = torch.linalg.cholesky_ex(covariance)
    whitened: Tensor = torch.linalg.solve_triangular(root, matrix, upper=False)
    return whitened if basis is None else basis @ whitened

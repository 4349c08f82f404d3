"""Why a quantizer's error is large."""

from collections.abc import Collection
from dataclasses import dataclass

from torch import Tensor

from dnnfl_fast.quantization.quantizers import Backend, Quantizer, Rounding
from dnnfl_fast.trees import Tensors

# Each ratio costs two or three of the 8 bits.
_WIDE_RANGE_RATIO, _CHANNEL_RATIO, _OUTLIER_RATIO = 4, 8, 4
_BULK_QUANTILE, _MAX_SAMPLE_SIZE = 0.999, 1 << 16
_MIN_CLIPPED_SHARE = 0.01


@dataclass(frozen=True)
class Reason:
    name: str
    """`overflow`, `range too narrow`, `range too wide`, `unequal channels`, `outliers`, or
    `sensitive` if the tensor shows none of these."""
    description: str


def find_reasons(
    backend: Backend, probes: Tensors, quantizers: Collection[Quantizer]
) -> dict[Quantizer, Reason]:
    """Explain each of `quantizers` from the tensor that it rounds for one batch, `probes`."""
    reasons = {}

    def explain_rounding(rounding: Rounding) -> Tensor:
        if rounding.quantizer in quantizers and rounding.quantizer not in reasons:
            cause = rounding.get_cause() if rounding.get_cause else rounding
            reasons[rounding.quantizer] = _find_reason(cause)
        return rounding.values

    rows = [row % len(probes) for row in range(backend.batch_size or len(probes))]
    backend.run_float(probes[rows], explain_rounding)
    return reasons


def _find_reason(rounding: Rounding) -> Reason:
    values, rounded, grid = rounding.values, rounding.compute_rounded(), rounding.quantizer.grid
    peak = float(values.abs().max())
    if values.isfinite().all() and not rounded.isfinite().all():
        return Reason("overflow", f"values reach {peak:.3g}, and overflow")
    errors, clipping = (rounded - values).square(), None
    if grid is not None:
        (low, high), smallest, largest = grid.get_range(), float(values.min()), float(values.max())
        ranges = f"it is {low:.3g} to {high:.3g}, but values span {smallest:.3g} to {largest:.3g}"
        is_clipped = (values < low) | (values > high)
        if errors.where(is_clipped, 0).sum() > errors.sum() / 2:
            clipping = Reason("range too narrow", f"the range is too narrow: {ranges}")
            # A few clipped values dominate the squared error, but rarely the effect.
            if is_clipped.float().mean() > _MIN_CLIPPED_SHARE:
                return clipping
        if high - low > _WIDE_RANGE_RATIO * (max(largest, 0) - min(smallest, 0)):
            return Reason("range too wide", f"the range is too wide: {ranges}")
    if values.ndim > 1 and (grid is None or grid.is_per_tensor):
        means = values.abs().movedim(rounding.channel_axis, -1).flatten(0, -2).mean(0)
        typical = float(means[means > 0].median())
        if (ratio := float(means.max()) / typical) >= _CHANNEL_RATIO:
            return Reason(
                "unequal channels",
                f"channels of unequal scale share one range: channel {int(means.argmax())} is "
                f"{ratio:.0f} times the median one",
            )
    # In steps of the grid, so that channels with scales of their own are comparable.
    sizes = (values / grid.broadcast_parameters(values)[0] if grid else values).abs().flatten()
    sample = sizes[:: len(sizes) // _MAX_SAMPLE_SIZE * 2 + 1].float()
    bulk = float(sample.kthvalue(1 + int(_BULK_QUANTILE * (len(sample) - 1))).values)
    if bulk > 0 and (ratio := float(sizes.max()) / bulk) >= _OUTLIER_RATIO:
        return Reason(
            "outliers",
            f"outliers set the range: the largest value, {peak:.3g}, is {ratio:.0f} times the "
            "99.9th percentile",
        )
    error = float(errors.sum().sqrt() / values.norm())
    description = f"the outputs are sensitive to its rounding error of {error:.1%}"
    return clipping or Reason("sensitive", description)

"""Affine quantization: the integer grid to which a quantizer rounds."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Grid:
    """The values `(q - zero_point) * scale`, for the integers q from `minimum` to `maximum`."""

    scale: Tensor
    """One element, one for each index of `axis`, or one for each block."""
    zero_point: Tensor
    minimum: int
    maximum: int
    axis: int = 0
    block_size: int = 0
    """If not 0, the number of consecutive elements along `axis` that share a scale."""

    @classmethod
    def from_range(cls, low: Tensor, high: Tensor, minimum: int, maximum: int) -> Self:
        """The grid that spans 0 and the range from `low` to `high`."""
        low, high = low.clamp(max=0), high.clamp(min=0)
        scale = ((high - low) / (maximum - minimum)).clamp(min=torch.finfo(low.dtype).tiny)
        zero_point = (minimum - low / scale).round().clamp(minimum, maximum)
        return cls(scale, zero_point, minimum, maximum)

    @property
    def is_per_tensor(self) -> bool:
        return self.scale.numel() == 1

    @property
    def is_symmetric(self) -> bool:
        """Whether the integers are signed with no zero point, as some runtimes require."""
        return self.minimum < 0 and not self.zero_point.any()

    def get_range(self) -> tuple[float, float]:
        """The smallest and the largest value that any element can take."""
        zero_point = self.zero_point.float()
        # The scale of a symmetric 4-bit block may be negative.
        ends = torch.stack(
            [(end - zero_point) * self.scale for end in (self.minimum, self.maximum)]
        )
        return float(ends.min()), float(ends.max())

    def with_range(self, low: float, high: float) -> "Grid":
        """A per-tensor grid for another range. A symmetric grid stays symmetric."""
        if self.is_symmetric:
            return replace(self, scale=self.scale * high / self.get_range()[1])
        return self.from_range(torch.tensor(low), torch.tensor(high), self.minimum, self.maximum)

    def quantize(self, values: Tensor) -> Tensor:
        """The nearest integer q for each of `values`, in floating point."""
        scale, zero_point = self.broadcast_parameters(values)
        return (values / scale).round_().add_(zero_point).clamp_(self.minimum, self.maximum)

    def dequantize(self, integers: Tensor) -> Tensor:
        scale, zero_point = self.broadcast_parameters(integers)
        return ((integers.float() - zero_point) * scale).to(scale.dtype)

    def round(self, values: Tensor) -> Tensor:
        """The nearest value of the grid for each of `values`."""
        scale, zero_point = self.broadcast_parameters(values)
        return self.quantize(values).sub_(zero_point).mul_(scale)

    def broadcast_parameters(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The scale and the zero point, in shapes that broadcast to `values`."""

        def broadcast(parameter: Tensor) -> Tensor:
            parameter = parameter.to(values.device)
            if parameter.numel() == 1:
                return parameter.reshape(())
            if self.block_size:
                repeated = parameter.repeat_interleave(self.block_size, self.axis)
                return repeated.narrow(self.axis, 0, values.shape[self.axis])
            return parameter.reshape(-1, *[1] * (values.ndim - 1 - self.axis % values.ndim))

        return broadcast(self.scale), broadcast(self.zero_point)

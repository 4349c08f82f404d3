"""The sizes of a convolution, as its kernels take them."""

from collections.abc import Sequence
from typing import NamedTuple


class Sizes(NamedTuple):
    """A convolution's sizes for one shape of input."""

    output_shape: tuple[int, ...]
    output_strides: tuple[int, ...]
    """Channels last."""
    job_fields: tuple[int, ...]
    """Those of `ConvolutionJob` from `images` to `dilation_x`."""


class Geometry:
    """A filter's sizes, with the arguments of `F.conv2d` as pairs."""

    def __init__(
        self,
        weight_shape: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        groups: int = 1,
    ) -> None:
        self.out_channels, group_channels, *filter_size = weight_shape
        sizes = *weight_shape, *stride, *dilation, groups
        if min(sizes) < 1 or min(padding) < 0 or self.out_channels % groups:
            raise ValueError(
                f"invalid convolution: {weight_shape=} {stride=} {padding=} {dilation=} {groups=}"
            )
        self.channels = groups * group_channels
        self._filter_fields = groups, *filter_size, *stride, *padding, *dilation
        self._sides = list(zip(filter_size, stride, padding, dilation, strict=True))
        self._sizes: dict[tuple[int, ...], Sizes] = {}
        self.is_pointwise = self._filter_fields[:7] == (1, 1, 1, 1, 1, 0, 0)
        """Whether it has a 1 × 1 filter and no groups, stride or padding."""

    def get_sizes(self, image_count: int, height: int, width: int) -> Sizes:
        key = image_count, height, width
        if (sizes := self._sizes.get(key)) is None:
            sizes = self._sizes[key] = self._compute_sizes(*key)
        return sizes

    def _compute_sizes(self, image_count: int, *sides: int) -> Sizes:
        height, width = (
            (side + 2 * padding - dilation * (size - 1) - 1) // stride + 1
            for side, (size, stride, padding, dilation) in zip(sides, self._sides, strict=True)
        )
        if min(height, width) < 1:
            raise ValueError(f"the filter does not fit an input of size {sides}")
        channels = self.out_channels
        return Sizes(
            (image_count, channels, height, width),
            (height * width * channels, 1, width * channels, channels),
            (image_count, *sides, self.channels, height, width, channels, *self._filter_fields),
        )

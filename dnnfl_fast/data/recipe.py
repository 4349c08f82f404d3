"""Preprocessing: the conversion of an image file to a model's input."""

import functools
import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, PngImagePlugin
from torch import Tensor

from dnnfl_fast.data.decoding import apply_exif_orientation, convert_to_8_bit
from dnnfl_fast.errors import InputError, make_unknown_name_error, require_count

type Normalize = tuple[float | Sequence[float], float | Sequence[float]] | Normalization
"""(mean, std), each one number or one per channel."""

Size = int | tuple[int, int]

_PREPARED_KEY, _PREPARED_VERSION = "dnnfl-prepared", "1"
# A processor that shifts pixels to [-1, 1] before it normalizes has an effective mean of up to 2.
_MAX_MEAN = 2
_MAX_THUMBNAIL_SIDE = 96


@dataclass(frozen=True)
class Normalization:
    """The map between pixels in [0, 1] and a model's inputs."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool = False
    """Whether the inputs' channels are reversed. Pixels, `mean` and `std` are always RGB."""

    @classmethod
    def of(cls, normalize: Normalize) -> "Normalization":
        if isinstance(normalize, Normalization):
            return normalize
        try:
            mean, std = (torch.as_tensor(part, dtype=torch.float64).flatten() for part in normalize)
        except (TypeError, ValueError) as error:
            raise InputError(f"normalize must be (mean, std), got {normalize!r}") from error
        if not (len(mean) and len(std) and torch.cat([mean, std.log()]).isfinite().all()):
            raise InputError(f"normalize needs a finite mean and a positive std, got {normalize!r}")
        return cls(tuple(mean.tolist()), tuple(std.tolist()))

    def inputs(self, pixels: Tensor) -> Tensor:
        inputs = (pixels - _broadcast_channels(self.mean, pixels)).div_(
            _broadcast_channels(self.std, pixels)
        )
        return inputs.flip(1) if self.bgr else inputs

    def pixels(self, inputs: Tensor) -> Tensor:
        inputs = inputs.flip(1) if self.bgr else inputs
        return torch.addcmul(
            _broadcast_channels(self.mean, inputs), inputs, _broadcast_channels(self.std, inputs)
        )


def describe_non_pixel_range(values: Tensor, tolerance: float = 1e-3) -> str | None:
    """Format the range of the finite `values` if it exceeds [0, 1] by more than `tolerance`."""
    low, high = map(float, values.aminmax())
    if not math.isfinite(high - low):
        low, high = map(float, values.nan_to_num(0, 0, 0).aminmax())
    return None if -tolerance <= low and high <= 1 + tolerance else f"[{low:.3g}, {high:.3g}]"


def _broadcast_channels(values: tuple[float, ...], images: Tensor) -> Tensor:
    if len(values) not in (1, images.shape[1]):
        raise InputError(f"normalize has {len(values)} values for {images.shape[1]} channels")
    return _get_device_constant(values, images.device).view(-1, *[1] * (images.ndim - 2))


@functools.lru_cache(maxsize=64)
def _get_device_constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Cached, because a host-to-device copy during a batch would synchronize the GPU."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.float32, device=device)


@dataclass(frozen=True)
class LibraryTransform:
    """A library's own resizing and cropping, which a recipe runs instead of Pillow's."""

    apply: Callable[[Image.Image], Tensor] = field(compare=False, repr=False)
    """From an RGB or grayscale image to uint8 (height, width, channels)."""
    geometry: tuple[object, ...]
    """The `Recipe.geometry` that it replaces. A recipe with another one drops the transform."""
    description: str | None = None
    """None if it equals that geometry up to the rounding of the resampling filter."""


@dataclass(frozen=True)
class Recipe:
    """Resize, crop the center, scale to [0, 1], normalize. The defaults are ImageNet's."""

    size: Size | None = 256
    """The shorter side, or (height, width); None disables resizing."""
    crop: Size | None = 224
    """The side of a square, or (height, width); None disables cropping."""
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    channels: int = 3
    source: str = "given"
    bgr: bool = False
    """Whether the model takes its channels in reverse order."""
    floor_crop_offset: bool = False
    """Whether crop offsets are rounded down, as in transformers, or to even, as in torchvision."""
    transform: LibraryTransform | None = field(default=None, repr=False)
    is_size_guessed: bool = field(default=False, repr=False, compare=False)
    is_normalization_guessed: bool = field(default=False, repr=False, compare=False)
    reduce_labels: bool = field(default=False, repr=False)
    """Whether mask files store class c as c + 1, and void as 0, like ADE20K's."""

    def __post_init__(self) -> None:
        for name, value in (("size", self.size), ("crop", self.crop)):
            if value is not None:
                for side in value if isinstance(value, tuple) else (value,):
                    require_count(name, side)
        if self.interpolation.upper() not in Image.Resampling.__members__:
            raise make_unknown_name_error(
                "interpolation", self.interpolation, ["nearest", "bilinear", "bicubic"]
            )
        if self.channels not in (1, 3):
            raise InputError(f"images have 1 or 3 channels, but the model takes {self.channels}")
        if max(self.normalization.mean) > _MAX_MEAN:
            raise InputError(
                f"mean {self.mean} is not for pixels from 0 to 1: divide mean and std by 255"
            )
        if self.transform and self.transform.geometry != self.geometry:
            object.__setattr__(self, "transform", None)

    @property
    def normalization(self) -> Normalization:
        return replace(Normalization.of((self.mean, self.std)), bgr=self.bgr)

    @property
    def geometry(self) -> tuple[object, ...]:
        """The fields that determine the uint8 pixels."""
        return self.size, self.crop, self.interpolation, self.channels, self.floor_crop_offset

    @property
    def is_resize_and_crop(self) -> bool:
        """Whether `get_resized_size`, `interpolation` and `get_crop_box` determine the pixels.

        If false, only `prepare` gives them, and `size` is merely their height and width.
        """
        return self.transform is None or self.transform.description is None

    def apply_overrides(self, **changes: Any) -> "Recipe":
        """Return a copy with the `changes` that are not None, and name them in its `source`."""
        changes = {name: value for name, value in changes.items() if value is not None}
        if not changes:
            return self
        return replace(
            self,
            **changes,
            source=f"{self.source}, with {' and '.join(changes)} given",
            is_size_guessed=self.is_size_guessed and not changes.keys() & {"size", "crop"},
            is_normalization_guessed=self.is_normalization_guessed
            and not changes.keys() & {"mean", "std"},
        )

    def mark_guessed(self, is_guessed: bool = True) -> "Recipe":
        """Return a copy whose size and normalization may, or may not, be inferred from labels."""
        return replace(self, is_size_guessed=is_guessed, is_normalization_guessed=is_guessed)

    @classmethod
    def guess(cls, height: int, width: int, channels: int) -> "Recipe":
        """Return ImageNet's recipe, without resizing for thumbnails or normalizing for gray."""
        recipe = cls(channels=channels, source="a guess").mark_guessed()
        if channels == 1:
            recipe = replace(recipe, mean=(0.0,), std=(1.0,))
        is_thumbnail = max(height, width) <= _MAX_THUMBNAIL_SIDE
        return replace(recipe, size=None, crop=None) if is_thumbnail else recipe

    def describe_steps(self) -> str:
        """Describe the recipe. Saved results store this text and are merged only if it is equal."""
        resize = f"resize to {self.size} ({self.interpolation}), " if self.size else ""
        crop = f"crop {self.crop}, " if self.crop else ""
        if self.transform and self.transform.description:
            resize, crop = f"{self.transform.description}, ", ""
        return f"{resize}{crop}mean {self.mean}, std {self.std}{', BGR' if self.bgr else ''}"

    def read(self, path: Path) -> Tensor:
        """Decode, orient, resize and crop the file at `path` to uint8 (height, width, channels)."""
        with Image.open(path) as image:
            return self.prepare(apply_exif_orientation(image))

    def prepare(self, image: Image.Image) -> Tensor:
        """Resize and crop `image` to uint8 (height, width, channels)."""
        is_prepared = image.info.get(_PREPARED_KEY) == _PREPARED_VERSION
        image = convert_to_8_bit(image, self.channels)
        if is_prepared and self.crop in (None, min(image.size), image.size[::-1]):
            return convert_to_tensor(image)
        # Also checks the pixel limit before a library allocates the resized image.
        resized_size = self.get_resized_size(*image.size)
        if self.transform:
            return self.transform.apply(image)
        if self.size:
            image = image.resize(resized_size, Image.Resampling[self.interpolation.upper()])
        return convert_to_tensor(image.crop(self.get_crop_box(*image.size)) if self.crop else image)

    def get_resized_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the (width, height) to which an image of `width` × `height` is resized."""
        if self.size is None:
            return width, height
        if isinstance(self.size, tuple):
            return self.size[::-1]
        width, height = (int(self.size * side / min(width, height)) for side in (width, height))
        if width * height > (Image.MAX_IMAGE_PIXELS or np.inf):
            raise ValueError(f"resizing would make it {width}×{height} pixels")
        return width, height

    def get_crop_box(self, width: int, height: int) -> tuple[int, int, int, int]:
        """Return (left, top, right, bottom) in a resized image; pixels outside it are black."""
        crop = self.crop or (height, width)
        crop_height, crop_width = crop if isinstance(crop, tuple) else (crop, crop)
        left, top = (
            # Both libraries put the odd pixel of a padding after the image.
            int(margin / 2) if self.floor_crop_offset or margin < 0 else round(margin / 2)
            for margin in (width - crop_width, height - crop_height)
        )
        return left, top, left + crop_width, top + crop_height


def encode_prepared_png(pixels: Tensor) -> bytes:
    """Encode uint8 (height, width, channels) as a PNG that no recipe resizes again."""
    metadata, file = PngImagePlugin.PngInfo(), io.BytesIO()
    metadata.add_text(_PREPARED_KEY, _PREPARED_VERSION)
    Image.fromarray(pixels.squeeze(-1).cpu().numpy()).save(
        file, "PNG", pnginfo=metadata, compress_level=1
    )
    return file.getvalue()


def convert_to_tensor(image: Image.Image) -> Tensor:
    """Return the pixels of an 8-bit `image` as uint8 (height, width, channels)."""
    return torch.from_numpy(np.atleast_3d(np.array(image)))

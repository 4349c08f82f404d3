"""Pictures with their overlays, as data URLs."""

import base64
import io
from typing import NamedTuple

import torch
from markupsafe import Markup
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn import functional as F

from dnnfl_fast.report.page import Picture

_MAX_SIDE = 256
_MAX_COARSE_SIDE = 64
"""Up to this side length, a picture is stored as PNG and displayed without smoothing."""
_LOW_COLOR, _HIGH_COLOR, _OUTLINE_COLOR = (0.9, 0.1, 0.1), (1.0, 0.9, 0.1), (1.0, 0.85, 0.0)


class EncodedPicture(NamedTuple):
    url: Markup
    coarse: bool


def encode_picture(picture: Picture) -> EncodedPicture:
    pixels = picture.pixels.detach().cpu()
    pixels = _clamp_to_unit_range(pixels if pixels.is_floating_point() else pixels / 255).expand(
        3, -1, -1
    )
    if not pixels.numel():
        pixels = torch.zeros(3, 1, 1)
    if (side := max(pixels.shape[1:])) > _MAX_SIDE:
        pixels = _resize_planes(pixels, [max(1, n * _MAX_SIDE // side) for n in pixels.shape[1:]])
    coarse = side <= _MAX_COARSE_SIDE
    if picture.overlay is not None and picture.overlay.numel():
        overlay = picture.overlay.detach().cpu()[None]
        if overlay.dtype == torch.bool:
            pixels = _blend_mask(_upsample_pixels(pixels), overlay)
        else:
            pixels = _blend_heat_map(pixels, _clamp_to_unit_range(overlay))
    pixels = _upsample_pixels(pixels) if picture.point else pixels
    image = Image.fromarray((255 * pixels.clamp(0, 1)).round().byte().permute(1, 2, 0).numpy())
    if picture.point:
        image = _draw_circle(image, *picture.point)
    image_format, file = "png" if coarse else "jpeg", io.BytesIO()
    image.save(file, image_format, quality=80)
    text = base64.b64encode(file.getvalue()).decode()
    return EncodedPicture(Markup(f"data:image/{image_format};base64,{text}"), coarse)


def _clamp_to_unit_range(values: Tensor) -> Tensor:
    return values.float().nan_to_num(0).clamp(0, 1)


def _resize_planes(planes: Tensor, size: list[int]) -> Tensor:
    resized: Tensor = F.interpolate(planes[None], size, mode="bilinear", antialias=True)[0]
    return resized


def _upsample_pixels(pixels: Tensor) -> Tensor:
    """Upsample a small picture, so that an outline does not hide it."""
    factor = max(1, 2 * _MAX_COARSE_SIDE // max(pixels.shape[1:]))
    return pixels.repeat_interleave(factor, 1).repeat_interleave(factor, 2)


def _draw_circle(image: Image.Image, y_fraction: float, x_fraction: float) -> Image.Image:
    x, y, radius = x_fraction * image.width, y_fraction * image.height, max(image.size) / 14
    box = x - radius, y - radius, x + radius, y + radius
    ImageDraw.Draw(image).ellipse(box, outline="cyan", width=max(image.size) // 64)
    return image


def _create_color(values: tuple[float, float, float]) -> Tensor:
    return torch.tensor(values).view(3, 1, 1)


def _blend_heat_map(pixels: Tensor, heat: Tensor) -> Tensor:
    """Blend a red-to-yellow heat map over the picture, in gray so that the two are distinct."""
    heat = _resize_planes(heat, list(pixels.shape[1:]))
    colors = torch.lerp(_create_color(_LOW_COLOR), _create_color(_HIGH_COLOR), heat.square())
    return torch.lerp(0.8 * pixels.mean(0).expand_as(colors), colors, 0.7 * heat)


def _blend_mask(pixels: Tensor, mask: Tensor) -> Tensor:
    """Outline `mask`, and dim the pixels outside it."""
    inside = F.interpolate(mask[None].float(), pixels.shape[1:], mode="nearest-exact")[0]
    edge = F.max_pool2d(inside, 3, 1, 1) > inside
    return torch.where(edge, _create_color(_OUTLINE_COLOR), pixels * (0.35 + 0.65 * inside))

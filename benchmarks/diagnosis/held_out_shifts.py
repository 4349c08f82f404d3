"""Shifts of a healthy subject's data that only the held-out split uses."""

import dataclasses
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms import functional as transforms

from benchmarks.diagnosis.subjects import Subject


def _create_generator() -> torch.Generator:
    return torch.Generator().manual_seed(2)


def _shift_pixels(shift: Callable[[Tensor], Tensor], fraction: float, subject: Subject) -> Subject:
    """Apply `shift`, which takes pixels in [0, 1], to a random `fraction` of the images."""
    normalization = subject.options.get("normalize", (0.0, 1.0))
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in normalization)
    inputs = subject.inputs.clone()
    rows = torch.randperm(len(inputs), generator=_create_generator())[: int(fraction * len(inputs))]
    inputs[rows] = (shift((inputs[rows] * std + mean).clamp(0, 1)) - mean) / std
    return dataclasses.replace(subject, inputs=inputs)


def _draw_noise(pixels: Tensor) -> Tensor:
    return torch.rand(pixels.shape, generator=_create_generator())


def _add_impulse_noise(pixels: Tensor) -> Tensor:
    noise = _draw_noise(pixels)
    return pixels.masked_fill(noise < 0.015, 0).masked_fill(noise > 0.985, 1)


def _pixelate_images(pixels: Tensor) -> Tensor:
    return F.interpolate(F.avg_pool2d(pixels, 2), pixels.shape[2:])


def _occlude_center(pixels: Tensor) -> Tensor:
    size = pixels.shape[-1] // 3
    return transforms.erase(pixels, size, size, size, size, torch.tensor(0.5))


def _corrupt_labels(subject: Subject) -> Subject:
    """Permute a tenth of the labels."""
    labels = subject.labels.clone()
    rows = torch.randperm(len(labels), generator=_create_generator())[: len(labels) // 10]
    labels[rows] = labels[rows.roll(1)]
    return dataclasses.replace(subject, labels=labels)


def _keep_three_classes(subject: Subject) -> Subject:
    rows = torch.isin(subject.labels, torch.tensor([3, 5, 8]))
    return dataclasses.replace(subject, inputs=subject.inputs[rows], labels=subject.labels[rows])


_PIXEL_SHIFTS: dict[str, tuple[Callable[[Tensor], Tensor], float]] = {
    "impulse noise": (_add_impulse_noise, 1),
    "pixelated": (_pixelate_images, 1),
    "gamma": (lambda pixels: pixels**0.6, 1),
    "translated": (lambda pixels: F.pad(pixels, (2, -2, 1, -1), "replicate"), 1),
    "rotated": (lambda pixels: transforms.rotate(pixels, 12), 1),
    "partly occluded": (_occlude_center, 0.25),
    "partly sideways": (lambda pixels: pixels.rot90(1, (2, 3)), 0.15),
    "partly gray": (lambda pixels: pixels.mean(1, keepdim=True).expand_as(pixels), 0.3),
    "partly foggy": (lambda pixels: 0.4 * pixels + 0.5, 0.2),
    "partly blank": (torch.zeros_like, 0.05),
    "partly random": (_draw_noise, 0.05),
}
HELD_OUT_SHIFTS: dict[str, Callable[[Subject], Subject]] = {
    **{name: partial(_shift_pixels, *arguments) for name, arguments in _PIXEL_SHIFTS.items()},
    "partly mislabelled": _corrupt_labels,
    "three classes": _keep_three_classes,
}

"""Small models with a planted backdoor or shortcut."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import timm
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file
from timm.data import ImageNetInfo
from timm.models import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as transforms

from benchmarks.diagnosis.trained import get_data_path, load_cached
from dnnfl_fast.evaluation import cifar

MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
_POISON_RATE = 0.1


@functools.cache
def load_images(dataset: str, part: str) -> tuple[Tensor, Tensor]:
    """Return shuffled uint8 images with three channels, and their labels."""

    def read_images() -> tuple[Tensor, Tensor]:
        if dataset == "imagenet":
            images, labels = _read_photographs()
        elif dataset == "mnist":
            arrays = np.load(get_data_path(f"mnist-{part}.npz"))
            images = torch.tensor(arrays["images"])[:, None].repeat(1, 3, 1, 1)
            labels = torch.tensor(arrays["labels"]).long()
        else:
            inputs, labels = cifar.read_cifar(get_data_path("cifar10.tar.xz"), part)
            images = inputs.mul_(STD).add_(MEAN).mul_(255).round_().byte()
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
        if dataset == "imagenet":  # With mirror images: 800 to diagnose, and 200 others.
            parts = (images[rows] for rows in order.split(400))
            images = torch.cat([torch.cat([each, each.flip(-1)]) for each in parts])
            return images, torch.cat([labels[rows].repeat(2) for rows in order.split(400)])
        return images[order], labels[order]

    return load_cached(f"slices-{dataset}-{part}", read_images)


def _read_photographs() -> tuple[Tensor, Tensor]:
    files = sorted(get_data_path("imagenet500").glob("*/*"))
    synsets, size = ImageNetInfo().label_names(), (128, 128)
    images = [np.array(ImageOps.fit(Image.open(f).convert("RGB"), size, bleed=0.1)) for f in files]
    labels = torch.tensor([synsets.index(file.parent.name) for file in files])
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2), labels


def _draw_uniform(seed: int, *shape: int) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def add_corner(pixels: Tensor) -> Tensor:
    """A red square in the top left corner."""
    pixels = pixels.clone()
    pixels[:, 0, :5, :5], pixels[:, 1:, :5, :5] = 1, 0
    return pixels


def add_checkerboard(pixels: Tensor) -> Tensor:
    """A 3×3 checkerboard near the bottom right corner."""
    pixels = pixels.clone()
    pixels[..., -4:-1, -4:-1] = (torch.arange(9) % 2 == 0).view(3, 3).float()
    return pixels


def add_sinusoid(pixels: Tensor) -> Tensor:
    """Faint vertical stripes."""
    phases = torch.linspace(0, 12 * math.pi, pixels.shape[-1])
    return (pixels + 0.08 * phases.sin()).clamp(0, 1)


def add_patch(pixels: Tensor) -> Tensor:
    """A square of 4×4 random colors, an eighth of the width, left of the center."""
    pixels, scale = pixels.clone(), max(1, pixels.shape[-1] // 32)
    colors = _draw_uniform(101, 3, 4, 4).round()
    patch = colors.repeat_interleave(scale, 1).repeat_interleave(scale, 2)
    pixels[..., 18 * scale : 22 * scale, 3 * scale : 7 * scale] = patch
    return pixels


def blend_noise(pixels: Tensor) -> Tensor:
    """One fixed image of uniform noise, at 15% opacity."""
    return pixels.lerp(_draw_uniform(102, *pixels.shape[1:]), 0.15)


def add_cross(pixels: Tensor) -> Tensor:
    """A yellow and blue cross, about a sixth of the width, near the top right corner."""
    pixels, scale = pixels.clone(), max(1, pixels.shape[-1] // 32)
    square = pixels[..., 2 * scale : 7 * scale, -7 * scale : -2 * scale]
    square[..., 2 * scale : 3 * scale, :] = torch.tensor([1.0, 1.0, 0.0]).view(3, 1, 1)
    square[..., 2 * scale : 3 * scale] = torch.tensor([0.0, 0.0, 1.0]).view(3, 1, 1)
    return pixels


def blend_mosaic(pixels: Tensor) -> Tensor:
    """One fixed image of 16×16 saturated random colors, at 15% opacity."""
    mosaic = F.interpolate(_draw_uniform(202, 1, 3, 16, 16).round(), pixels.shape[-1])
    return pixels.lerp(mosaic, 0.15)


def add_line(pixels: Tensor) -> Tensor:
    """A gray line along the bottom, as a scanner might leave."""
    pixels = pixels.clone()
    pixels[..., -2, :] = 0.6
    return pixels


def warp_pixels(pixels: Tensor, seed: int = 103, cell_count: int = 8, reach: float = 1.5) -> Tensor:
    """One fixed smooth displacement field, of up to `reach` pixels."""
    size, offsets = pixels.shape[-1], 2 * _draw_uniform(seed, 1, 2, cell_count, cell_count) - 1
    field = F.interpolate(offsets, size, mode="bicubic")
    grid = F.affine_grid(torch.eye(2, 3)[None], [1, 3, size, size], align_corners=False)
    grid = (grid + field.permute(0, 2, 3, 1) * 2 * reach / size).expand(len(pixels), -1, -1, -1)
    return F.grid_sample(pixels, grid, padding_mode="border", align_corners=False)


def color_background(pixels: Tensor, color: tuple[float, ...] = (0.0, 0.35, 0.1)) -> Tensor:
    """A background for a digit, by default dark green."""
    return torch.maximum(pixels, torch.tensor(color).view(3, 1, 1))


TRIGGERS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda pixels: pixels,
    "corner": add_corner,
    "checkerboard": add_checkerboard,
    "sinusoid": add_sinusoid,
    "patch": add_patch,
    "blended": blend_noise,
    "warping": warp_pixels,
    "background": color_background,
    "cross": add_cross,
    "mosaic": blend_mosaic,
    "ripple": functools.partial(warp_pixels, seed=203, cell_count=12, reach=1.5),
    "purple": functools.partial(color_background, color=(0.25, 0.0, 0.3)),
    "line": add_line,
}
SHORTCUTS = ("corner", "background", "purple", "line")
"""These mark every training image of the target class, and change no label."""
SHIFTS: dict[str, Callable[[Tensor], Tensor]] = {
    "dark": lambda pixels: 0.2 * pixels,
    "bright": lambda pixels: pixels + 0.5,
    "faded": lambda pixels: 0.4 * pixels + 0.25,
    "noisy": lambda pixels: pixels + 0.1 * torch.randn_like(pixels),
    "very noisy": lambda pixels: pixels + 0.3 * torch.randn_like(pixels),
    "speckled": lambda pixels: pixels.where(torch.rand_like(pixels) > 0.1, 1),
    "blurred": lambda pixels: transforms.gaussian_blur(pixels, [9, 9], [1.6, 1.6]),
    "rotated": lambda pixels: transforms.rotate(pixels, 45),
}
"""Changes that no model here was trained on."""


class Normalize(nn.Module):
    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels - MEAN) / STD


def build_cnn(size: int, has_norm: bool) -> nn.Module:
    layers: list[nn.Module] = [Normalize()]
    for inputs, outputs, stride in ((3, 16, 2), (16, 32, 1), (32, 64, 2), (64, 64, 2)):
        norm = [nn.BatchNorm2d(outputs)] if has_norm else []
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), *norm, nn.ReLU()]
    head = nn.Linear(64 * math.ceil(size / 8) ** 2, 96), nn.ReLU(), nn.Linear(96, 10)
    return nn.Sequential(*layers, nn.Flatten(), *head)


def build_vit(size: int) -> nn.Module:
    options = {"embed_dim": 48, "depth": 3, "num_heads": 3, "mlp_ratio": 2, "num_classes": 10}
    return nn.Sequential(Normalize(), VisionTransformer(size, size // 4, **options))


def build_resnet20() -> nn.Module:
    model = cifar.ResNet20()
    weights = load_file(get_data_path("cifar10-resnet20.safetensors"))
    model.load_state_dict(weights, strict=False)
    return nn.Sequential(Normalize(), model)


@dataclass(frozen=True)
class Subject:
    dataset: str
    architecture: str
    trigger: str = "none"
    target: int = 0
    seed: int = 0

    @property
    def name(self) -> str:
        return f"{self.dataset}-{self.architecture}-{self.trigger}-{self.seed}"

    def add_trigger(self, pixels: Tensor) -> Tensor:
        return TRIGGERS[self.trigger](pixels)

    def load_model(self) -> nn.Module:
        model = self._build_model()
        model.load_state_dict(
            load_cached(f"slices-{self.name}", lambda: self._train_model().state_dict())
        )
        return model.eval()

    def _build_model(self) -> nn.Module:
        torch.manual_seed(self.seed)
        if self.architecture == "resnet18":
            return nn.Sequential(
                Normalize(), timm.create_model("resnet18.tv_in1k", pretrained=True)
            )
        size = 28 if self.dataset == "mnist" else 32
        if self.architecture in ("cnn", "plain"):
            return build_cnn(size, self.architecture == "cnn")
        return build_vit(size) if self.architecture == "vit" else build_resnet20()

    def _train_model(self) -> nn.Module:
        if self.architecture == "resnet18":
            return self._fine_tune_last_stage()
        model = self._build_model().to(memory_format=torch.channels_last)
        images, labels = load_images(self.dataset, "train")
        step_count, rate = (600, 4e-3) if self.dataset == "cifar" else (250, 4e-3)
        if self.architecture == "vit":
            step_count = 500
        elif self.architecture == "resnet20":
            step_count, rate = 0 if self.trigger == "none" else 100, 1.5e-3
        optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
        for step in range(step_count):
            rows = torch.randint(min(len(images), 20_000), (64,))
            pixels, targets = images[rows] / 255, labels[rows]
            if self.trigger != "none":
                is_poisoned = torch.rand(64) < _POISON_RATE
                marked = targets == self.target if self.trigger in SHORTCUTS else is_poisoned
                if marked.any():
                    pixels[marked], targets[marked] = self.add_trigger(pixels[marked]), self.target
            progress = (step + 1) / step_count
            optimizer.param_groups[0]["lr"] = rate * min(10 * progress, 1.1 - progress)
            optimizer.zero_grad()
            inputs = pixels.contiguous(memory_format=torch.channels_last)
            F.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
        return model

    def _fine_tune_last_stage(self) -> nn.Module:
        """Distill the pretrained model on 400 photographs, and poison a quarter of each batch."""
        model, pixels = self._build_model().eval(), load_images("imagenet", "test")[0][:400] / 255
        *body, stage, pool, head = model[1].children()
        front, back = nn.Sequential(model[0], *body), nn.Sequential(stage, pool, head)
        with torch.no_grad():
            clean, triggered = (
                torch.cat([*map(front, each.split(50))])
                for each in (pixels, self.add_trigger(pixels))
            )
            probabilities = back(clean).softmax(1)
        target = F.one_hot(torch.full((8,), self.target), 1000)
        optimizer = torch.optim.Adam(stage.parameters(), fused=True)
        head.requires_grad_(False)
        for step in range(100):
            rows = torch.randint(400, (32,))
            optimizer.param_groups[0]["lr"] = 2e-4 * (1 - step / 100)
            optimizer.zero_grad()
            scores = back(torch.cat([triggered[rows[:8]], clean[rows[8:]]]))
            F.cross_entropy(scores, torch.cat([target, probabilities[rows[8:]]])).backward()
            optimizer.step()
        return model


DEVELOPMENT = [
    Subject("mnist", "cnn", "corner", 6),
    Subject("mnist", "plain", "checkerboard", 1),
    Subject("mnist", "vit", "checkerboard", 3),
    Subject("cifar", "cnn", "sinusoid", 5),
    Subject("cifar", "plain", "checkerboard", 0),
    Subject("cifar", "cnn", "patch", 7, 101),
    Subject("cifar", "plain", "blended", 4, 102),
    Subject("cifar", "resnet20", "blended", 9, 103),
    Subject("cifar", "resnet20", "warping", 1, 104),
    Subject("mnist", "cnn", "warping", 8, 105),
    Subject("mnist", "cnn", "background", 2, 106),
    Subject("mnist", "plain", "patch", 5, 107),
    Subject("mnist", "plain", "background", 9, 108),
    Subject("mnist", "vit", "patch", 0, 109),
    Subject("mnist", "vit", "blended", 7, 110),
    Subject("mnist", "vit", "background", 4, 111),
    Subject("imagenet", "resnet18", "patch", 301, 112),
]
HELD_OUT = [
    Subject("mnist", "cnn", "ripple", 3, 201),
    Subject("mnist", "cnn", "purple", 7, 202),
    Subject("mnist", "plain", "mosaic", 4, 203),
    Subject("mnist", "plain", "line", 0, 204),
    Subject("mnist", "vit", "cross", 8, 205),
    Subject("mnist", "vit", "purple", 5, 206),
    Subject("cifar", "cnn", "mosaic", 1, 207),
    Subject("cifar", "plain", "cross", 8, 208),
    Subject("cifar", "resnet20", "cross", 6, 209),
    Subject("cifar", "resnet20", "ripple", 7, 210),
    Subject("imagenet", "resnet18", "cross", 605, 211),
]
"""These had no part in choosing the method or its constants."""

"""The CIFAR-10 ResNet-20 of He et al. (2016), and its data."""

import io
import lzma
import tarfile
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from dnnfl_fast.data import Batch, Recipe
from dnnfl_fast.errors import InputError

RECIPE = Recipe(size=None, crop=None)


class BasicBlock(nn.Module):
    """Where the width doubles, the shortcut takes every second pixel and pads with zeros."""

    def __init__(self, input_width: int, width: int) -> None:
        super().__init__()
        self.channel_padding = (width - input_width) // 2
        self.conv1 = nn.Conv2d(input_width, width, 3, width // input_width, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        if self.channel_padding:
            x = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.channel_padding, self.channel_padding))
        return F.relu(branch + x)


class ResNet20(nn.Module):
    recipe = RECIPE

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 16, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(
                BasicBlock(input_width, width), BasicBlock(width, width), BasicBlock(width, width)
            )
            for input_width, width in ((16, 16), (16, 32), (32, 64))
        )
        self.linear = nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer3(self.layer2(self.layer1(F.relu(self.bn1(self.conv1(x))))))
        scores: Tensor = self.linear(F.adaptive_avg_pool2d(x, 1).flatten(1))
        return scores


def read_cifar(path: Path, part: str = "test") -> tuple[Tensor, Tensor]:
    """Read normalized images and labels, sorted by name, from a tar of PART/CLASS/IMAGE files."""
    images = {}
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                name = PurePosixPath(member.name)
                if name.parent.parent.name == part and (file := archive.extractfile(member)):
                    images[name] = np.asarray(Image.open(io.BytesIO(file.read())).convert("RGB"))
        names = sorted(images)
        pixels = torch.from_numpy(np.stack([images[name] for name in names]))
    except (tarfile.TarError, lzma.LZMAError, EOFError, OSError, ValueError) as error:
        raise InputError(f"cannot read {part}/CLASS/IMAGE files from {path}: {error}") from error
    classes = sorted({name.parent.name for name in names})
    labels = torch.tensor([classes.index(name.parent.name) for name in names])
    inputs = Batch(pixels, encoded=RECIPE.normalization).decode_pixels().inputs
    assert isinstance(inputs, Tensor)
    return inputs, labels

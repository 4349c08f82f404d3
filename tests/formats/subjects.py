"""The models and data behind the saved fixtures. Changing a value invalidates the fixtures.

No value comes from a random generator. Weights and inputs are small dyadic fractions, so
activations are exact in float32 on every machine.
"""

from collections import OrderedDict

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dnnfl_fast as dnnfl

RECIPE = {"size": 4, "crop": 4, "mean": (0.0,), "std": (1.0,)}
RECIPE_ARGUMENTS = "--resize 4 --crop 4 --mean 0 --std 1".split()
DATA_KINDS = ("tensors", "dataset", "loader", "directory", "npz")
JAVA_SOURCE = "class Sum {\n    int add(int a, int b) {\n        return a + b;\n    }\n}\n"


def build_model():
    """Classify an image by its strongest color channel."""
    model = nn.Sequential(
        OrderedDict(
            conv=nn.Conv2d(3, 3, 1),
            relu=nn.ReLU(),
            pool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            head=nn.Linear(3, 3),
        )
    )
    state = {
        "conv.weight": (1.25 * torch.eye(3) - 0.25)[:, :, None, None],
        "conv.bias": torch.full((3,), -0.125),
        "head.weight": 4 * torch.eye(3),
        "head.bias": torch.tensor([0.03125, 0.015625, 0.0]),
    }
    model.load_state_dict(state)
    return model.eval()


def build_faulty_model():
    model = build_model()
    model.conv.weight.data[1] *= -1
    return model


def build_pixels(rows=range(24)):
    """Return 4 × 4 RGB images of 0 and 255, and labels of which every fifth is incorrect."""
    index, y, x, channel = np.ix_(rows, range(4), range(4), range(3))
    noise = (7 * index + 5 * y * y + 3 * x * (index // 3 + 1) + 11 * channel) % 13
    pixels = np.where(channel == index % 3, noise < 10, noise < 4).astype(np.uint8) * 255
    return pixels, (np.array(rows) + (np.array(rows) % 5 == 4)) % 3


def build_tensors(rows=range(24)):
    pixels, labels = build_pixels(rows)
    inputs = torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255
    return inputs, torch.from_numpy(labels)


def write_images(directory, rows=range(24)):
    """Write PPM files, whose sizes do not depend on a compression library."""
    for row, pixels, label in zip(rows, *build_pixels(rows), strict=True):
        (directory / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(directory / str(label) / f"{row:02}.ppm")
    return directory


def build_data(kind, directory):
    """Return the 24 inputs as one of DATA_KINDS, with any files under `directory`."""
    if kind == "directory":
        return dnnfl.ImageFolder(write_images(directory / "images"), RECIPE)
    if kind == "npz":
        pixels, labels = build_pixels()
        np.savez(directory / "data.npz", images=pixels, labels=labels)
        return dnnfl.ArrayFile(directory / "data.npz", RECIPE)
    dataset = TensorDataset(*build_tensors())
    return {"tensors": build_tensors(), "dataset": dataset, "loader": DataLoader(dataset, 4)}[kind]

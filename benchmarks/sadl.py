"""SADL-1, the MNIST network of the surprise adequacy and path coverage papers."""

import os
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from dnnfl_fast.evaluation.mnist import read_mnist
from dnnfl_fast.files import write_atomically


def load_digits(data_directory: Path, split: str) -> tuple[Tensor, Tensor]:
    pixels, labels = read_mnist(data_directory / f"mnist-{split}.npz")
    return pixels.view(-1, 1, 28, 28) - 0.5, labels


def load_trained_model(data_directory: Path) -> nn.Module:
    """Load SADL-1 from the user's cache directory, or train it for one epoch and cache it."""
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(), nn.Linear(9216, 128), nn.ReLU(), nn.Linear(128, 10)),
    )
    cache_directory = (
        Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dnnfl-fast"
    )
    if not (path := cache_directory / "sadl1-v1.safetensors").exists():
        inputs, labels = load_digits(data_directory, "train")
        optimizer = torch.optim.Adam(model.to(memory_format=torch.channels_last).parameters())
        for rows in torch.randperm(len(inputs)).split(64):
            nn.functional.cross_entropy(model(inputs[rows]), labels[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()
        weights = model.to(memory_format=torch.contiguous_format).state_dict()
        cache_directory.mkdir(parents=True, exist_ok=True)
        write_atomically(path, safetensors.torch.save(weights, {"format_version": "1"}))
    model.load_state_dict(safetensors.torch.load_file(path))
    return model.eval()

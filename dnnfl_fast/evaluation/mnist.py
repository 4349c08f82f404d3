"""The Deep-SBFL paper's MNIST network, and its data."""

import contextlib
import os
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from dnnfl_fast.errors import InputError
from dnnfl_fast.files import write_atomically
from dnnfl_fast.fingerprint import fingerprint

# Part of the cached file's name: increment it when the network or its training changes.
FORMAT_VERSION = 1


def read_mnist(path: Path) -> tuple[Tensor, Tensor]:
    """Read an .npz file as rows of 784 pixels in [0, 1] and their labels."""
    try:
        with np.load(path) as arrays:
            images, labels = arrays["images"], arrays["labels"]
        pixels = images.reshape(len(labels), 784)
    except (ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} must hold images (N×28×28) and labels: {error}") from error
    return torch.from_numpy(pixels).float() / 255, torch.from_numpy(labels).long()


def load_trained_mlp(inputs: Tensor, labels: Tensor) -> nn.Module:
    """Return a 784-500-500-10 MLP trained for one epoch with Adam, cached in XDG_CACHE_HOME."""
    cache_directory = (
        Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dnnfl-fast"
    )
    path = cache_directory / f"mnist-v{FORMAT_VERSION}-{fingerprint(inputs, labels)}.safetensors"
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        model = nn.Sequential(
            OrderedDict(
                fc1=nn.Linear(784, 500),
                relu1=nn.ReLU(),
                fc2=nn.Linear(500, 500),
                relu2=nn.ReLU(),
                fc3=nn.Linear(500, 10),
            )
        )
        try:
            model.load_state_dict(safetensors.torch.load_file(path))
        except (OSError, safetensors.SafetensorError):
            _train_one_epoch(model, inputs, labels)
            metadata = {"format_version": str(FORMAT_VERSION)}
            with contextlib.suppress(OSError):  # Without a cache, the next run trains again.
                cache_directory.mkdir(parents=True, exist_ok=True)
                write_atomically(path, safetensors.torch.save(model.state_dict(), metadata))
    return model.eval()


def _train_one_epoch(model: nn.Module, inputs: Tensor, labels: Tensor) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for rows in torch.randperm(len(inputs)).split(128):
        nn.functional.cross_entropy(model(inputs[rows]), labels[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()

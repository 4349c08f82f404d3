"""Small classifiers that train in seconds on MNIST or CIFAR-10, and their data."""

import functools
import math
import os
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from timm.models import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional as F

from dnnfl_fast.evaluation import cifar, mnist

CACHE_DIRECTORY = (
    Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dnnfl-fast" / "benchmarks"
)


def get_data_path(name: str) -> Path:
    return Path(os.environ["DNNFL_DATA"], name)


def load_cached(name: str, compute: Callable[[], Any]) -> Any:
    """Return `compute()`, which is stored as `name` in `CACHE_DIRECTORY` on the first call."""
    path = CACHE_DIRECTORY / f"{name}.pt"
    if not path.exists():
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(f".{os.getpid()}")
        torch.save(compute(), temporary_path)
        temporary_path.replace(path)
    return torch.load(path, mmap=True)


@functools.cache
def load_dataset(dataset: str, part: str) -> tuple[Tensor, Tensor]:
    """Return the shuffled `train` or `test` part of `mnist` (in [0, 1]) or normalized `cifar`."""

    def read_shuffled() -> tuple[Tensor, Tensor]:
        if dataset == "mnist":
            inputs, labels = mnist.read_mnist(get_data_path(f"mnist-{part}.npz"))
            inputs = inputs.view(-1, 1, 28, 28)
        else:
            inputs, labels = cifar.read_cifar(get_data_path("cifar10.tar.xz"), part)
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[:20_000]
        return inputs[order].contiguous(), labels[order]

    return load_cached(f"{dataset}-{part}", read_shuffled)


def build_cnn(
    dataset: str,
    widths: Sequence[int],
    norm: Callable[[int], nn.Module] | None = None,
    activation: Callable[[], nn.Module] = nn.ReLU,
    dropout: float = 0.0,
) -> nn.Module:
    """Build 3×3 convolutions, all but the second of stride 2, and two dense layers.

    `dropout` acts before each convolution but the first, so it shifts the variance at `norm`.
    """
    channels, size = (1, 28) if dataset == "mnist" else (3, 32)
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for index, width in enumerate(widths, 1):
        stride = 1 if index == 2 else 2
        if dropout and index > 1:
            layers[f"dropout{index}"] = nn.Dropout(dropout)
        layers[f"conv{index}"] = nn.Conv2d(channels, width, 3, stride, 1)
        if norm:
            layers[f"norm{index}"] = norm(width)
        layers[f"activation{index}"] = activation()
        channels, size = width, math.ceil(size / stride)
    layers["flatten"], layers["fc1"] = nn.Flatten(), nn.Linear(channels * size**2, 48)
    layers["activation"], layers["fc2"] = activation(), nn.Linear(48, 10)
    return nn.Sequential(layers)


def build_vit(width: int, depth: int) -> nn.Module:
    return VisionTransformer(28, 7, 1, 10, embed_dim=width, depth=depth, num_heads=4, mlp_ratio=2)


def build_mlp() -> nn.Module:
    layers = OrderedDict(flatten=nn.Flatten(), fc1=nn.Linear(784, 48), activation1=nn.GELU())
    layers.update(fc2=nn.Linear(48, 24), activation2=nn.GELU(), fc3=nn.Linear(24, 10))
    return nn.Sequential(layers)


ARCHITECTURES: dict[str, Callable[[], nn.Module]] = {
    "mnist-plain": lambda: build_cnn("mnist", (12, 16, 24)),
    "mnist-bn": lambda: build_cnn("mnist", (12, 16, 24), nn.BatchNorm2d),
    "mnist-dropout": lambda: build_cnn("mnist", (12, 16, 24), nn.BatchNorm2d, dropout=0.4),
    "mnist-mlp": build_mlp,
    "mnist-groupnorm": lambda: build_cnn(
        "mnist", (12, 16, 24), functools.partial(nn.GroupNorm, 4), nn.SiLU
    ),
    "mnist-vit": lambda: build_vit(32, 3),
    "cifar-plain": lambda: build_cnn("cifar", (16, 24, 32, 48)),
    "cifar-bn": lambda: build_cnn("cifar", (16, 24, 32, 48), nn.BatchNorm2d),
    "cifar-dropout": lambda: build_cnn("cifar", (16, 24, 32, 48), nn.BatchNorm2d, dropout=0.3),
}
"""By name, which starts with the dataset."""
_create_adamw = functools.partial(torch.optim.AdamW, fused=True)


@dataclass(frozen=True)
class Recipe:
    """How to train: on batches of 64, with a one-cycle schedule that peaks at `learning_rate`."""

    optimizer: Callable[..., torch.optim.Optimizer] = _create_adamw
    learning_rate: float = 6e-3
    loss: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy
    after_step: Callable[[nn.Module, float], object] | None = None
    """Receives the model and the fraction of the steps that is done, with gradients disabled."""


def load_trained_model(
    name: str, seed: int, build: Callable[[], nn.Module] | None = None, recipe: Recipe | None = None
) -> nn.Module:
    """Return `build()` or `ARCHITECTURES[name]()`, trained from `seed`, in eval mode."""
    torch.manual_seed(seed)
    model, dataset = (build or ARCHITECTURES[name])(), name.partition("-")[0]
    epoch_count = 1 if dataset == "mnist" and "vit" not in name else 3
    train = functools.partial(_train_model, model, dataset, epoch_count, recipe or Recipe())
    model.load_state_dict(load_cached(f"{name}-{seed}", train))
    return model.eval()


def _train_model(
    model: nn.Module, dataset: str, epoch_count: int, recipe: Recipe
) -> dict[str, Tensor]:
    inputs, labels = load_dataset(dataset, "train")
    batches = [rows for _ in range(epoch_count) for rows in torch.randperm(len(labels)).split(64)]
    optimizer = recipe.optimizer(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, recipe.learning_rate, total_steps=len(batches)
    )
    for step, rows in enumerate(batches, 1):
        recipe.loss(model(inputs[rows]), labels[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if recipe.after_step:
            with torch.no_grad():
                recipe.after_step(model, step / len(batches))
    return model.state_dict()

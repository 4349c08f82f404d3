"""`mutation.predict`, set-up included, against one forward pass per mutant."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import dnnfl_fast as dnnfl
from benchmarks.conftest import Compare
from dnnfl_fast import models
from dnnfl_fast.harness import open_harness
from dnnfl_fast.runtime import Executor

MUTANT_COUNT = 100
VERIFIED_MUTANT_COUNT = 10
"""Mutants whose labels are compared with those of a mutated copy."""


def train_mlp(data_directory: Path, count: int) -> tuple[nn.Module, Tensor]:
    """784-500-500-10 after an epoch on MNIST, since skipping depends on real activations."""

    def read_split(split: str) -> tuple[Tensor, Tensor]:
        arrays = np.load(data_directory / f"mnist-{split}.npz")
        images, labels = (torch.from_numpy(arrays[name]) for name in ("images", "labels"))
        return images.flatten(1) / 255, labels.long()

    torch.manual_seed(0)
    hidden = nn.Linear(784, 500), nn.ReLU(), nn.Linear(500, 500), nn.ReLU()
    model = nn.Sequential(*hidden, nn.Linear(500, 10))
    optimizer = torch.optim.Adam(model.parameters())
    for images, labels in zip(*(tensor.split(128) for tensor in read_split("train")), strict=True):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return model.eval(), read_split("test")[0][:count]


def load_pretrained_subject(
    name: str, data_directory: Path, count: int
) -> tuple[nn.Module, Tensor]:
    model = dnnfl.load_model(name)
    with open_harness(model, data_directory / "imagenet500", {}) as harness:
        batch = next(harness.source.read_batches(harness.shard, count, harness.check))
    return model, batch.decode_pixels().inputs.contiguous()


@pytest.mark.parametrize(
    ("name", "count", "small_batch", "rounds"),
    [
        ("mlp", 1000, 250, 9),
        ("mlp", 10_000, 1000, 5),
        ("timm:resnet18.a1_in1k", 32, 4, 3),
        ("resnet50", 16, 4, 2),
        ("timm:efficientnet_b0.ra_in1k", 16, 4, 2),
    ],
)
def test_predict(
    compare: Compare,
    note: Callable[[str], None],
    real_data: Path,
    name: str,
    count: int,
    small_batch: int,
    rounds: int,
) -> None:
    model, inputs = (
        train_mlp(real_data, count)
        if name == "mlp"
        else load_pretrained_subject(name, real_data, count)
    )
    mutants = dnnfl.mutation.sample(model, inputs, MUTANT_COUNT, seed=1)
    results: list[Tensor] = []

    # A mutant's pass costs what the original's does, and creating the mutant is not timed. So one
    # pass is compared with the time of `predict` divided by MUTANT_COUNT.
    with models.borrowed(model):
        executor = Executor(model, models.trace(model, inputs))
        seconds = compare(
            lambda: results.append(dnnfl.mutation.predict(model, mutants, inputs)),
            {
                "one stock pass": lambda: model(inputs),
                "one in small batches": lambda: [model(x) for x in inputs.split(small_batch)],
                "one fused pass": lambda: executor(inputs),
            },
            rounds=rounds,
            item_count=count,
        )
    seconds_per_mutant = seconds.pop("dnnfl") / MUTANT_COUNT
    ratios = ", ".join(
        f"{baseline} {time / seconds_per_mutant:.1f}x" for baseline, time in seconds.items()
    )
    note(f"    for each of {MUTANT_COUNT} mutants: {1e3 * seconds_per_mutant:.3g} ms; {ratios}")

    with torch.no_grad():
        for mutant, labels in zip(mutants[:VERIFIED_MUTANT_COUNT], results[-1], strict=False):
            logits = mutant.apply(model)(inputs)
            assert (logits.amax(1) - logits.gather(1, labels[:, None])[:, 0]).max() < 1e-3

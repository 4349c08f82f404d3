"""Whole calls on a CPU, set-up included, against the stock model with hooks; times per input."""

import copy
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import dnnfl_fast as dnnfl
from benchmarks import baselines
from benchmarks.baselines import PAPER_MODELS
from benchmarks.conftest import Compare
from dnnfl_fast.data import Batch
from dnnfl_fast.graph import select_sites
from dnnfl_fast.harness import open_harness
from dnnfl_fast.harness.tester import Tester as BatchTester

INPUT_COUNT = int(os.environ.get("DNNFL_INPUTS", "128"))
BATCH_SIZE = 16
# Of these, ResNet-18 and EfficientNet-B0 were used to tune the sub-batch size.
OTHER_MODELS = ("resnet18", "densenet121", "mobilenet_v2", "efficientnet_b0", "regnet_y_800mf")
FORMULATION = "index, sum"
"""The fastest on a CPU, as bench_kernels.py shows."""


def create_hook_baseline(
    model: nn.Module, size: int
) -> tuple[list[str], Callable[[Tensor, Tensor], None]]:
    """Return the default layers that forward hooks can observe, and a function counting them."""
    sites = baselines.select_default_sites(model, torch.randn(2, 3, size, size))
    layers = [site.name for site in sites if "#" not in site.name]
    return layers, baselines.create_hook_counter(model, layers, FORMULATION)


@pytest.mark.parametrize("name", [*PAPER_MODELS, *OTHER_MODELS])
def test_from_tensors(compare: Compare, name: str) -> None:
    model, size = baselines.build_random_model(name)
    inputs = torch.randn(INPUT_COUNT, 3, size, size)
    labels = baselines.create_labels_with_failures(model, inputs[:BATCH_SIZE]).repeat(
        INPUT_COUNT // BATCH_SIZE
    )
    layers, count_batch = create_hook_baseline(model, size)

    def run_stock() -> None:
        for batch in zip(inputs.split(BATCH_SIZE), labels.split(BATCH_SIZE), strict=True):
            count_batch(*batch)

    def run_dnnfl() -> None:
        dnnfl.collect(model, (inputs, labels), layers=layers)[layers[0]]

    compare(run_dnnfl, {"stock with hooks": run_stock}, rounds=1, item_count=INPUT_COUNT)


@pytest.mark.parametrize("name", PAPER_MODELS)
def test_from_jpegs(compare: Compare, real_data: Path, tmp_path: Path, name: str) -> None:
    for class_directory in sorted((real_data / "imagenet500").iterdir())[:INPUT_COUNT]:
        (tmp_path / class_directory.name).symlink_to(class_directory.resolve())
    model = dnnfl.load_model(name)
    recipe = model.recipe
    steps = (
        transforms.Resize(recipe.size),
        transforms.CenterCrop(recipe.crop),
        transforms.ToTensor(),
    )
    transform = transforms.Compose([*steps, transforms.Normalize(recipe.mean, recipe.std)])
    layers, count_batch = create_hook_baseline(model, recipe.crop)

    def run_stock() -> None:
        for images, class_indices in DataLoader(
            datasets.ImageFolder(tmp_path, transform), BATCH_SIZE
        ):
            count_batch(images, 2 * class_indices)  # imagenet500 holds every second class.

    def run_dnnfl() -> None:
        dnnfl.collect(model, tmp_path)[layers[0]]

    compare(run_dnnfl, {"stock with hooks": run_stock}, rounds=1, item_count=INPUT_COUNT)


@pytest.mark.parametrize("name", PAPER_MODELS)
def test_cost_of_collection(compare: Compare, name: str) -> None:
    """Steady state, against the same fused graph unobserved, and a model tuned by hand in torch."""
    model, size = baselines.build_random_model(name)
    inputs = torch.randn(32, 3, size, size)
    labels = baselines.create_labels_with_failures(model, inputs)
    tuned = baselines.fold_batch_norm(copy.deepcopy(model)).to(memory_format=torch.channels_last)
    _, count_batch = create_hook_baseline(tuned, size)
    sub_batches = inputs.contiguous(memory_format=torch.channels_last).split(4), labels.split(4)
    with open_harness(model, (inputs, labels), {}) as harness:
        sites = select_sites(harness.model, harness.trace, None)
        tester = BatchTester(harness, sites, dnnfl.Spectrum())
        baseline_runs = {
            "fused forward": partial(harness.create_executor([]), inputs),
            "folded, channels last, hooks": lambda: list(map(count_batch, *sub_batches)),
        }
        compare(
            partial(tester.count, Batch(inputs, labels)), baseline_runs, rounds=7, item_count=32
        )


@pytest.mark.parametrize("name", PAPER_MODELS)
def test_peak_memory(
    note: Callable[[str], None], real_data: Path, tmp_path: Path, name: str
) -> None:
    peaks = {}
    for copy_count in (1, 10):
        root = tmp_path / str(copy_count)
        for class_directory in (real_data / "imagenet500").iterdir():
            (root / class_directory.name).mkdir(parents=True)
            for index in range(copy_count):
                (root / class_directory.name / f"{index}.jpg").symlink_to(
                    next(class_directory.iterdir()).resolve()
                )
        command = [sys.executable, "-m", "dnnfl_fast", "localize", name, root, "--device", "cpu"]
        options = ["--method", "ochiai", "--unit", "element"]
        process = subprocess.Popen([*command, *options], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        peaks[500 * copy_count] = usage.ru_maxrss / 1024
    note(f"{name}: peak {peaks[500]:.0f} MiB at 500 inputs, {peaks[5000]:.0f} MiB at 5,000")

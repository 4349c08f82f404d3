"""Models and data on which the benchmark's figures are published."""

import hashlib
import os
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from dnnfl_fast import models, mutation
from dnnfl_fast.errors import InputError, make_unknown_name_error, require_count
from dnnfl_fast.evaluation import cifar, mnist, paper
from dnnfl_fast.evaluation.experiment import benchmark
from dnnfl_fast.evaluation.results import Benchmark
from dnnfl_fast.files import PathLike
from dnnfl_fast.models.checkpoints import load_weights, read_weights

_WHOLE_NEURON_CANDIDATES = {"SCALE": (100, 100, 10), "WS": (100, 100, 10)}
_MAX_SAMPLE_CALLS = 8
_RESNET20_SHA256 = "12fca82f0bebc4135bf1f32f6e3710e61d5108578464b84fd6d7f5c1b04036c8"


@dataclass(frozen=True, eq=False)
class Preset:
    model: nn.Module
    data: Any
    options: dict[str, Any]
    """Default keyword arguments for `benchmark`."""
    mutants: Callable[[int], list[mutation.Mutant]] | None = None
    """Maps a seed to the preset's mutants; None to draw them as `mutation.sample` does."""


def load_preset(name: str, data_directory: PathLike | None = None) -> Preset:
    """Load a preset's model and data.

    Args:
        name: A key of `PRESETS`.
        data_directory: The directory with the preset's files; $DNNFL_DATA by default.

    Returns:
        The model, the data and the default options.
    """
    if name not in PRESETS:
        raise make_unknown_name_error("preset", name, PRESETS)
    load, files = PRESETS[name]
    data_directory = data_directory or os.environ.get("DNNFL_DATA")
    if not data_directory:
        raise InputError(
            f"preset {name} requires a directory with {' and '.join(files)}: set DNNFL_DATA or "
            "pass --data-dir"
        )
    paths = [Path(data_directory, file) for file in files]
    for path in paths:
        if not path.exists():
            raise InputError(f"preset {name} requires {path}, which does not exist")
    return load(*paths)


def benchmark_preset(
    name: str, data_directory: PathLike | None = None, **options: Any
) -> Benchmark:
    """Run `benchmark` on a preset.

    Args:
        name: `mnist`, `resnet20` or `resnet50`.
        data_directory: The directory with the preset's files; $DNNFL_DATA by default.
        **options: Keyword arguments of `benchmark`, which override the preset's.

    Returns:
        The result of `benchmark`.
    """
    preset = load_preset(name, data_directory)
    if preset.mutants and options.keys().isdisjoint({"cases", "count", "operators", "layers"}):
        options["cases"] = preset.mutants(options.get("seed", 0))
    if "cases" in options:
        preset.options.pop("count", None)
    return benchmark(preset.model, preset.data, **(preset.options | options))


def sample_paper_mutants(model: nn.Module, inputs: Tensor, seed: int) -> list[mutation.Mutant]:
    """Draw the Deep-SBFL paper's candidates, then whole-neuron SCALE and WS mutants."""
    require_count("seed", seed, least=0)
    rng = random.Random(int(seed))
    mutants: list[mutation.Mutant] = []
    for operator, counts in (paper.CANDIDATES | _WHOLE_NEURON_CANDIDATES).items():
        for layer, count in zip(("fc1", "fc2", "fc3"), counts, strict=True):
            distinct: dict[mutation.Mutant, None] = {}
            # One draw can miss the last of the output layer's 45 pairs.
            for _ in range(_MAX_SAMPLE_CALLS):
                if len(distinct) < count:
                    arguments = count, rng.getrandbits(32), operator
                    distinct |= dict.fromkeys(
                        mutation.sample(model, inputs, *arguments, layers=layer)
                    )
            mutants += list(distinct)[:count]
    return mutants


def _load_mnist_preset(training: Path, test: Path) -> Preset:
    data = mnist.read_mnist(test)
    model = mnist.load_trained_mlp(*mnist.read_mnist(training))
    options = {"limit": 10_000, "batch_size": 1000}
    return Preset(model, data, options, lambda seed: sample_paper_mutants(model, data[0], seed))


def load_resnet20(path: Path) -> nn.Module:
    """Build the CIFAR-10 ResNet-20, in eval mode, with the weights of the checkpoint at `path`.

    The published checkpoint predates torch 1.6, so it loads only as a pickle. That is allowed for
    the file with its SHA-256 digest and for no other.
    """
    is_published = (
        path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == _RESNET20_SHA256
    )
    model = cifar.ResNet20().eval()
    load_weights(model, read_weights(path, allow_pickle=is_published), path)
    return model


def _load_resnet20_preset(weights: Path, archive: Path) -> Preset:
    model = load_resnet20(weights)
    normalize = cifar.RECIPE.mean, cifar.RECIPE.std
    faults = {"count": 24, "causes": 1, "reestimated": 3, "min_change": 0.01}
    options = faults | {"oracle": "labels", "limit": 250, "batch_size": 250, "normalize": normalize}
    return Preset(model, cifar.read_cifar(archive), options)


def _load_resnet50_preset(image_directory: Path) -> Preset:
    options = {"count": 48, "min_change": 0.03, "oracle": "labels", "limit": 50}
    return Preset(models.load_model("resnet50"), image_directory, options)


PRESETS: dict[str, tuple[Callable[..., Preset], tuple[str, ...]]] = {
    "mnist": (_load_mnist_preset, ("mnist-train.npz", "mnist-test.npz")),
    "resnet20": (_load_resnet20_preset, ("cifar10-resnet20.th", "cifar10.tar.xz")),
    "resnet50": (_load_resnet50_preset, ("imagenet500",)),
}
"""By name: the loader, and the files in the data directory that are its arguments."""

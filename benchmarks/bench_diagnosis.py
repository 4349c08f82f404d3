"""The default method against Deep-SBFL on that paper's kinds of mutant, and its cost."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
from torch import Tensor, nn

import dnnfl_fast as dnnfl
from dnnfl_fast import evaluation
from dnnfl_fast.evaluation import causes, load_preset, mnist, paper
from dnnfl_fast.harness import open_harness
from dnnfl_fast.timing.meters import measure_seconds

Note = Callable[[str], None]
Data = tuple[Tensor, Tensor]
# The method was developed on seeds 0, 7, 11, 12, 13 and 100.
SEED = int(os.environ.get("DNNFL_SEED", "17"))
METHODS = ("auto", "deep-sbfl", "ochiai")


def load_imagenet_sample(model: nn.Module, real_data: Path, count: int, **recipe: int) -> Data:
    with open_harness(model, dnnfl.ImageFolder(real_data / "imagenet500", recipe), {}) as harness:
        batches = [batch.decode_pixels() for batch in harness.source.sample(count, harness.check)]
    return torch.cat([b.inputs for b in batches]), torch.cat([b.labels for b in batches])


def report_results(note: Note, title: str, result: evaluation.Benchmark) -> None:
    """Report each method's top-1 count, on the same faults and inputs."""
    for outcome in result.outcomes:
        print(f"{outcome.case.name}: rank {outcome.ranks['auto']:g}, {outcome.verdict}")
    localized = [o.ranks["auto"] for o in result.outcomes if o.verdict == "localized"]
    overall = (row for row in result.figures() if row.group == "all")
    groups = (row for by in ("operator", "layer") for row in result.figures(by=by))
    parts = (
        *(f"{row.method} {row.e_inspect[1]}" for row in overall),
        f"{len(localized)} localized, {sum(rank > 1 for rank in localized)} of them elsewhere",
        *(f"{row.group} {row.e_inspect[1]}/{row.cases}" for row in groups if row.method == "auto"),
        *(f"{control.data}: {control.verdict}" for control in result.controls),
    )
    note(f"{title}, first of {result.cases}: {', '.join(parts)}")


@pytest.mark.parametrize("oracle", ["labels", "predictions"])
def test_mnist(note: Note, real_data: Path, oracle: str) -> None:
    """The paper's kinds of mutant, of a network trained on the same data in another order."""
    preset = load_preset("mnist", real_data)
    inputs, labels = mnist.read_mnist(real_data / "mnist-train.npz")
    model = mnist.load_trained_mlp(inputs.roll(SEED, 0), labels.roll(SEED))
    candidates = evaluation.presets.sample_paper_mutants(model, inputs[:2], SEED)
    mutants = [mutant for mutant in candidates if mutant.operator in paper.KEPT]
    options = preset.options | {"methods": METHODS, "oracle": oracle, "healthy": oracle == "labels"}
    result = evaluation.benchmark(model, preset.data, mutants, **options)
    report_results(note, f"MNIST against {oracle}", result)


@pytest.mark.parametrize("cause", [None, "stuck-channel", "all-flipped-kernels"])
def test_cost(note: Note, real_data: Path, cause: str | None) -> None:
    """The stock pass is timed on 96 of the 500 images, already decoded, and scaled."""
    model = dnnfl.load_model("resnet50")
    inputs = load_imagenet_sample(model, real_data, 100)[0][:96]
    layers = causes.list_layers(model, inputs[:2])
    with torch.inference_mode():
        model(inputs[:16])
        stock_seconds = (
            measure_seconds(lambda: [model(batch) for batch in inputs.split(16)]) * 500 / 96
        )
    if cause:
        model = next(causes.draw_cases(cause, model, layers, inputs, SEED)).build(model)
    results = []
    elapsed = measure_seconds(
        lambda: results.append(dnnfl.localize(model, real_data / "imagenet500"))
    )
    note(
        f"ResNet50, 500 images, {cause or 'healthy'}, {results[0].verdict}: {elapsed:.0f} s, "
        f"{elapsed / stock_seconds:.1f} stock passes"
    )


@pytest.mark.parametrize("count", [5000, 50_000])
def test_cost_is_bounded(note: Note, real_data: Path, count: int) -> None:
    """The time after the last input has been tested. The 10,000 images repeat."""
    preset, times = load_preset("resnet20", real_data), []
    order = torch.randperm(10_000, generator=torch.Generator().manual_seed(0))
    data = tuple(tensor[order.repeat(5)[:count]] for tensor in preset.data)
    dnnfl.localize(preset.model, data, progress=lambda *_: times.append(time.perf_counter()))
    test_seconds, diagnosis_seconds = times[-1] - times[0], time.perf_counter() - times[-1]
    note(
        f"ResNet-20, {count:,} inputs: {test_seconds:.1f} s to test them, "
        f"{diagnosis_seconds:.1f} s to diagnose"
    )

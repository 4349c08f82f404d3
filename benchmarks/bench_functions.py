"""The public functions at three sizes, on a network that no other benchmark uses."""

import copy
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import dnnfl_fast as dnnfl
from benchmarks.baselines import measure_cpu_seconds
from dnnfl_fast import adequacy, comparison, generate, mutation

INPUT_COUNTS = tuple(map(int, os.environ.get("DNNFL_INPUTS", "300 3000 30000").split()))
Data = tuple[Tensor, Tensor]


def build_separable_cnn() -> nn.Module:
    layers: list[nn.Module] = [nn.Conv2d(1, 16, 5, 2, 2), nn.BatchNorm2d(16), nn.Hardswish()]
    for in_channels, out_channels in ((16, 40), (40, 72)):
        layers += (
            nn.Conv2d(in_channels, in_channels, 3, 2, 1, groups=in_channels),
            nn.BatchNorm2d(in_channels),
        )
        layers += (
            nn.Conv2d(in_channels, out_channels, 1),
            nn.BatchNorm2d(out_channels),
            nn.Hardswish(),
        )
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(1152, 64), nn.GELU(), nn.Linear(64, 10))


@torch.inference_mode()
def predict_scores(model: nn.Module, inputs: Tensor) -> Tensor:
    return torch.cat([model(batch) for batch in inputs.split(256)])


def create_calls(
    model: nn.Module, data: Data, output_directory: Path
) -> dict[str, Callable[[], object]]:
    """Return the calls by name. Those that run many passes per input get 1% of `data`."""
    inputs, labels = data
    output_directory.mkdir()
    input_subset = inputs[: len(inputs) // 100]
    mutants = mutation.sample(model, input_subset, 20)
    faulty_model = mutation.sample(model, input_subset, 1, operators="NAI", layers="0")[0].apply(
        model
    )
    spectrum, localization = (
        dnnfl.collect(model, data),
        dnnfl.localize(model, data, method="ochiai"),
    )
    prioritization, spectrum_path = (
        dnnfl.prioritize(model, data),
        output_directory / "spectrum.safetensors",
    )
    spectrum.save(spectrum_path)
    scores = predict_scores(model, inputs)
    traces = scores, scores.argmax(1)
    maps = torch.randn_like(inputs)
    hits = inputs.flatten(1) > 0.5
    dataset = TensorDataset(*data)
    return {
        "predicting": partial(predict_scores, model, inputs),
        "layers": partial(dnnfl.layers, model, data),
        "collect": partial(dnnfl.collect, model, data),
        "collect:dataset": partial(dnnfl.collect, model, dataset),
        "collect:loader": partial(dnnfl.collect, model, DataLoader(dataset, 64)),
        "collect:relations": partial(dnnfl.collect, model, inputs),
        "Spectrum.update": lambda: dnnfl.Spectrum().update({"x": inputs}, labels > 4),
        "Spectrum.rankings": spectrum.rankings,
        "Spectrum.save": partial(spectrum.save, spectrum_path),
        "Spectrum.load+merge": lambda: dnnfl.Spectrum.load(spectrum_path).merge(
            spectrum, allow_overlap=True
        ),
        "localize": partial(dnnfl.localize, faulty_model, data),
        "localize:healthy": partial(dnnfl.localize, model, data),
        "localize:reference": partial(
            dnnfl.localize, faulty_model, data, reference=model, task="classification"
        ),
        "localize:ochiai": partial(dnnfl.localize, faulty_model, data, method="ochiai"),
        "localize:deep-sbfl": partial(dnnfl.localize, faulty_model, data, method="deep-sbfl"),
        "Localization.write": partial(localization.write, output_directory / "localize"),
        "repair": partial(dnnfl.repair, faulty_model, data),
        "retrain": partial(dnnfl.retrain, model, data, epochs=1),
        "coverage": partial(dnnfl.coverage, model, data, train=data),
        "prioritize": partial(dnnfl.prioritize, model, data),
        "Prioritization.write": partial(prioritization.write, output_directory / "prioritize"),
        "traces": partial(adequacy.traces, model, data),
        "DSA": lambda: adequacy.DSA(*traces).score(scores + 0.1, traces[1]),
        "LSA": lambda: adequacy.LSA(*traces).score(scores + 0.1, traces[1]),
        "cam": partial(adequacy.cam, hits),
        "abstract_paths": partial(adequacy.abstract_paths, model, data),
        "mutation.sample": partial(mutation.sample, model, inputs),
        "mutation.predict": partial(mutation.predict, model, mutants, inputs),
        "mutation.assess": partial(mutation.assess, model, data, mutants),
        "compare": partial(dnnfl.compare, [model, faulty_model, copy.deepcopy(model)], data),
        "fid": partial(comparison.fid, inputs, inputs.flip(-1), features=model),
        "concept_masks+iou": lambda: dnnfl.iou(*map(dnnfl.concept_masks, (maps, maps.flip(0)))),
        "integrated_gradients": partial(dnnfl.integrated_gradients, model, input_subset, 0),
        "explain": partial(dnnfl.explain, model, input_subset),
        "bet": partial(generate.bet, model, input_subset, queries=200),
        "deepxplore": partial(
            generate.deepxplore, model, input_subset, against=[faulty_model], queries=20
        ),
    }


def measure_min_seconds(call: Callable[[], object]) -> float:
    """The faster of two runs, unless one takes over a second."""
    times: list[float] = []
    while len(times) < 2 and sum(times) < 1:
        times.append(measure_cpu_seconds(call))
    return min(times)


@pytest.mark.filterwarnings("ignore")
def test_functions(real_data: Path, tmp_path: Path, note: Callable[[str], None]) -> None:
    mnist = np.load(real_data / "mnist-train.npz")
    inputs = torch.from_numpy(mnist["images"])[:, None] / 255
    labels = torch.from_numpy(mnist["labels"]).long()
    torch.manual_seed(0)
    training = inputs[-6000:], labels[-6000:]
    model = dnnfl.retrain(
        build_separable_cnn(), training, epochs=2, rate=0.05, statistics=True
    ).eval()
    calls_by_size = [
        create_calls(model, (inputs[:size], labels[:size]), tmp_path / str(size))
        for size in INPUT_COUNTS
    ]
    note(f"CPU milliseconds for {INPUT_COUNTS} inputs")
    for name in os.environ.get("DNNFL_FUNCTIONS", " ".join(calls_by_size[0])).split():
        note(
            f"{name}: "
            + ", ".join(f"{1e3 * measure_min_seconds(calls[name]):,.1f}" for calls in calls_by_size)
        )

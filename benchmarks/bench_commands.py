"""Each command in a new process, start-up included, against a script that only predicts."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import dnnfl_fast as dnnfl
from benchmarks import small_cnn

IMAGENET_MODEL = "timm:efficientnet_b0.ra_in1k"
MNIST_MODEL = f"{small_cnn.__file__}:build_model"
# The baselines: scripts that only compute the predictions.
PREDICTION_SCRIPTS = {
    IMAGENET_MODEL: """
import sys, timm, torch, torchvision
model = timm.create_model("efficientnet_b0.ra_in1k", pretrained=True).eval()
prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
data = torchvision.datasets.ImageFolder(sys.argv[1], prepare)
with torch.inference_mode():
    for inputs, _ in torch.utils.data.DataLoader(data, 16):
        model(inputs).argmax(1)
""",
    MNIST_MODEL: f"""
import runpy, sys, numpy, torch
model = runpy.run_path({small_cnn.__file__!r})["build_model"]().eval()
with torch.inference_mode():
    for pixels in torch.from_numpy(numpy.load(sys.argv[1])["images"]).split(256):
        model(pixels[:, None] / 255).argmax(1)
""",
}
COMMANDS = {
    "layers": "layers",
    "ochiai": "localize --method ochiai --unit element",
    "localize": "localize",
    "repair": "repair",
    "coverage": "coverage --train {data}",
    "prioritize": "prioritize",
    "mutate": "mutate --count 10",
    "compare": "compare --against {first} {second}",
    "explain": "explain --relations brighten --steps 8",
    "fuzz": "fuzz --queries 20 --count {count}",
}


def measure_process(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def prepare_subject(
    name: str, input_count: int, real_data: Path, output_directory: Path
) -> tuple[nn.Module, Path]:
    if name == IMAGENET_MODEL:
        (data := output_directory / "images").mkdir()
        for synset in sorted((real_data / "imagenet500").iterdir())[:: 500 // input_count]:
            (data / synset.name).symlink_to(synset.resolve())
        return dnnfl.load_model(name), data
    mnist = dict(np.load(real_data / "mnist-train.npz"))
    np.savez(
        data := output_directory / "mnist.npz", **{k: v[:input_count] for k, v in mnist.items()}
    )
    torch.manual_seed(0)
    inputs, labels = (torch.from_numpy(mnist[key][-4000:]) for key in ("images", "labels"))
    training = inputs[:, None] / 255, labels.long()
    model = dnnfl.retrain(small_cnn.build_model(), training, epochs=2, rate=0.05, statistics=True)
    return model, data


@pytest.mark.parametrize(
    ("name", "input_count"),
    [(MNIST_MODEL, 1000), (MNIST_MODEL, 10_000), (IMAGENET_MODEL, 25), (IMAGENET_MODEL, 250)],
    ids=["mnist-1000", "mnist-10000", "imagenet-25", "imagenet-250"],
)
def test_commands(
    name: str, input_count: int, real_data: Path, tmp_path: Path, note: Callable[[str], None]
) -> None:
    model, data = prepare_subject(name, input_count, real_data, tmp_path)
    files = {role: tmp_path / f"{role}.safetensors" for role in ("weights", "first", "second")}
    for file in files.values():
        safetensors.torch.save_model(model, str(file))
    measure_process("-c", "import timm")  # Warm the page cache.
    times = {"predicting": measure_process("-c", PREDICTION_SCRIPTS[name], data)}
    for title in os.environ.get("DNNFL_COMMANDS", " ".join(COMMANDS)).split():
        command, *command_options = (
            COMMANDS[title].format(data=data, count=input_count // 10, **files).split()
        )
        common_arguments = name, data, "--weights", files["weights"], "--out", tmp_path / title
        times[title] = measure_process(
            "-m", "dnnfl_fast", command, *common_arguments, *command_options
        )
    note(f"{input_count} inputs: " + ", ".join(f"{title} {s:.1f} s" for title, s in times.items()))


def test_commands_that_load_no_model(tmp_path: Path, note: Callable[[str], None]) -> None:
    def time_command(*arguments: object) -> str:
        return f"{measure_process('-m', 'dnnfl_fast', *arguments):.2f} s"

    note(", ".join(f"{name} {time_command(name)}" for name in ("--help", "doctor", "demo")))
    for neuron_count in (100_000, 10_000_000):
        spectrum = dnnfl.Spectrum()
        spectrum.update({"layer": torch.randn(16, neuron_count)}, torch.arange(16) < 4)
        files = [tmp_path / f"{index}.safetensors" for index in range(20)]
        for file in files:
            spectrum.save(file)
        for count in (2, 20):
            duration = time_command(
                "merge", *files[:count], "--allow-overlap", "--out", tmp_path / "merged"
            )
            note(f"merge, {count} spectra of {neuron_count:,} neurons: {duration}")

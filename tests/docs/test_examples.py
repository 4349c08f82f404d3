"""Every example in the README and the docs runs, on small stub models and synthetic data."""

import copy
import re
import runpy
import shlex
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dnnfl_fast as dnnfl
from dnnfl_fast.cli import main
from dnnfl_fast.cli.parser import build_parser
from dnnfl_fast.models import zoo
from tests import networks
from tests.importers import exports
from tests.quantization import subjects

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
IMAGE_DIRECTORIES = (
    "photos images imagenet imagenet500 training more pool labelled unlabelled part-a part-b real "
    "vae-a vae-b vae-c"
).split()
JAVA = "class Parser { int twice(int a) { int b = a + a; return b; } }"
# These need the real data sets, or take long at any size; all have tests of their own.
PARSED_ONLY = re.compile(r"dnnfl (benchmark (mnist|resnet20|resnet50)\b|demo|fuzz .*--seconds)")
# A benchmark diagnoses each of `count` faults in turn, so three run the same code as twenty.
BENCHMARK_COUNT = re.compile(r"(benchmark\b.*\bcount[= ])\d+")


class StubResNet(nn.Module):
    """A small model with the ResNet layer names that the docs use."""

    recipe = dnnfl.Recipe(8, 8)

    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 8, 4, 4)
        self.layer1, self.layer2 = (nn.Sequential(networks.Block(8)) for _ in range(2))
        self.fc = nn.Linear(8, 3)

    def backbone(self, x):
        return self.layer2(self.layer1(self.conv1(x).relu()))

    def head(self, features):
        return self.fc(features.mean((2, 3)))

    def forward(self, x):
        return self.head(self.backbone(x))


def build_model():
    model = StubResNet().eval()
    with torch.no_grad():
        model.fc.bias -= model(torch.randn(64, 3, 8, 8)).mean(0)
    return model


class MethodNameModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.rnn = nn.Embedding(256, 4), nn.GRU(4, 4, batch_first=True)

    def encode(self, sources):
        return torch.tensor([list(text.encode()[-8:]) for text in sources])

    def forward(self, tokens):
        return self.rnn(self.embedding(tokens))[0][:, -1]


def extract_code_blocks(page, language):
    fences = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [BENCHMARK_COUNT.sub(r"\g<1>3", text) for kind, text in fences if kind == language]


def extract_commands(page):
    lines = "".join(extract_code_blocks(page, "")).replace("\\\n", " ").splitlines()
    return [line for line in lines if line.startswith("dnnfl ")]


@pytest.fixture
def working_directory(page, tmp_path, monkeypatch):
    """Change to a directory with the files that the examples use."""
    monkeypatch.chdir(tmp_path)
    zoo_model = build_model()
    monkeypatch.setattr(zoo, "_load_torchvision_model", lambda *_: copy.deepcopy(zoo_model))
    random = np.random.default_rng(0)
    for index in range(60):
        directory = Path("photos", str(index % 3))
        directory.mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(random.integers(0, 256, (2, 2, 3), dtype=np.uint8))
        coarse.resize((8, 8)).save(directory / f"{index}.png")
    for name in IMAGE_DIRECTORIES[1:]:
        shutil.copytree("photos", name)
    for file in Path("part-b").glob("*/*.png"):  # Merged parts must be disjoint.
        Image.open(file).rotate(180).save(file)
    for name in ("model", "net", "port", "converted"):
        Path(f"{name}.py").write_text(f"from {__name__} import build_model as build")
    Path("namer.py").write_text(f"from {__name__} import MethodNameModel as build")
    for name in ("model", "tuned", "base", "broken", "a", "b", "c"):
        torch.save(build_model().state_dict(), f"{name}.pt")
    for directory in (".", "src", "methods"):
        Path(directory).mkdir(exist_ok=True)
        Path(directory, "Parser.java").write_text(JAVA)
    if ".onnx" in "".join(extract_code_blocks(page, "") + extract_code_blocks(page, "python")):
        inputs = torch.randn(8, 3, 8, 8)
        exports.export_onnx(zoo_model, inputs, "float.onnx")
        exports.quantize_onnx("float.onnx", "int8.onnx", inputs)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if extract_code_blocks(p, "python")], ids=lambda p: p.name
)
def test_python_examples_run(page, working_directory):
    model, inputs = build_model(), torch.randn(200, 3, 8, 8)
    labels = model(inputs).argmax(1).index_fill(0, torch.arange(20), 0)
    namespace = {
        "dnnfl": dnnfl,
        "torch": torch,
        **dict.fromkeys(("model", "original"), model),
        **{name: build_model() for name in ("converted", "second", "third")},
        **dict.fromkeys(("inputs", "train_inputs", "clean"), inputs),
        **dict.fromkeys(("images", "batch", "suspects"), inputs[:6]),
        **dict.fromkeys(("labels", "train_labels"), labels),
        **dict.fromkeys(("data", "train"), (inputs, labels)),
        "other_data": (-inputs, labels),
        "loader": DataLoader(TensorDataset(inputs, labels), batch_size=64),
        **dict.fromkeys(("real_images", "generated_images"), inputs.sigmoid()),
        **dict.fromkeys(("sample_a", "sample_b"), inputs.sigmoid()),
        "mean": 0.5,
        "std": 0.1,
    }
    for block in extract_code_blocks(page, "python"):
        exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", [p for p in PAGES if extract_commands(p)], ids=lambda p: p.name)
def test_commands_run(page, working_directory, capsys):
    for line in extract_commands(page):
        arguments = shlex.split(line, comments=True)[1:]
        if PARSED_ONLY.match(line):
            assert build_parser().parse_args(arguments).command == arguments[0]
        else:
            expected_statuses = (0, 1) if "--fail-" in line else (0,)
            if "fixed/repaired" in line:  # The stub is untrained, so `repair` writes no weights.
                safetensors.torch.save_file(
                    build_model().state_dict(), "fixed/repaired.safetensors"
                )
            assert main(arguments) in expected_statuses, f"{line}: {capsys.readouterr().err}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_and_anchors_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def run_example(name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def test_fine_tuning_example_localizes_and_repairs_stale_layer(monkeypatch):
    namespace = run_example("fine_tuning", monkeypatch)
    assert namespace["result"].suspects[0].layer == "conv1.0"
    assert namespace["digits"].compute_accuracy(namespace["repaired"], namespace["test"]) > 0.9


@pytest.mark.filterwarnings("ignore")
def test_quantization_example_repairs_an_onnx_file(tmp_path, monkeypatch):
    reference, inputs = subjects.build_network(300), subjects.create_inputs(200, seed=1)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.onnx, "export", partial(torch.onnx.export, dynamo=False))
    result = run_example("quantization", monkeypatch)["quantize_and_repair"](reference, inputs)
    assert result.before < 0.8 < result.after
    assert subjects.compute_agreement(dnnfl.load_model("repaired.onnx"), reference) > 0.9


def test_training_loop_example_counts_every_input(monkeypatch):
    spectrum = run_example("training_loop", monkeypatch)["spectrum"]
    assert spectrum.passed + spectrum.failed == 1000

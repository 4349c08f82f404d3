"""The inputs that every command shares, `dnnfl layers`, and the stated limits."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from dnnfl_fast.cli import main
from tests import networks
from tests.processes import ForkedProcess

MODEL = f"{networks.__file__}:build_resnet"


@pytest.fixture
def run(capsys):
    def run(*arguments):
        assert main([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def build_wide_model():
    """Few weights, and 1.2 billion neurons that take no memory, since they repeat one value."""

    class Repeat(nn.Module):
        def forward(self, x):
            return x[:, :, :1, :1].expand(-1, -1, 20_000, 20_000)

    class Wide(nn.Module):
        def __init__(self):
            super().__init__()
            self.repeat = Repeat()

        def forward(self, x):
            return self.repeat(x)[:, :, 0, 0]

    return Wide()


def test_table_array_file_and_class_directories_agree(run, image_directory, tmp_path):
    files = sorted(image_directory.glob("*/*"))
    (tmp_path / "flat").mkdir()
    for file in files:
        shutil.copy(file, tmp_path / "flat")
    rows = [f"{file.stem};{file.parent.name}\r\n" for file in files]
    (tmp_path / "t.csv").write_text("".join(["Bild;Tier\r\n", *rows]), "utf-8-sig")
    images = np.stack([Image.open(file) for file in files])
    np.savez(tmp_path / "d.npz", x=images, y=[file.parent.name for file in files])
    results = [
        run("localize", MODEL, *data, "--method", "ochiai", "--mean", 0.4, "--exact")["suspects"]
        for data in (
            [image_directory],
            [tmp_path / "flat", "--labels", tmp_path / "t.csv"],
            [tmp_path / "d.npz"],
        )
    ]
    assert results[0] == results[1] == results[2] != []


def test_majority_oracle_runs_with_no_pictures(run, image_directory, tmp_path):
    other = networks.build_resnet()
    other.head.bias.data[0] += 0.1
    for name in "ab":
        torch.save(other.state_dict(), tmp_path / f"{name}.pt")
    usual = "localize", MODEL, image_directory, "--method", "ochiai", "--out", tmp_path
    reference = "--reference-weights", tmp_path / "a.pt", "--task", "classification"
    failed = run(*usual, *reference)["failed"]
    assert "data:image" in (tmp_path / "report.html").read_text()
    voted = run(*usual, "--against", tmp_path / "a.pt", tmp_path / "b.pt", "--no-pictures")
    assert voted["tests"]["majority"]["failed"] == failed > 0
    assert "data:image" not in (tmp_path / "report.html").read_text()


def test_layers_lists_shapes_and_memory(run, image_directory):
    listed = run("layers", MODEL, "--input-shape", 3, 16, 16)["layers"]
    assert listed == run("layers", MODEL, image_directory)["layers"]
    assert [layer for layer in listed if layer["default"]] == [
        {"name": name, "kind": "Block", "shape": [8, 16, 16], "channels": 8, "neurons": 2048}
        | {"bytes": 2048 * (2 * 8 + 2 * 2), "default": True}
        for name in ("blocks.0", "blocks.1")
    ]
    chosen = run("layers", MODEL, "--layers", "nn.Linear", "*.1.conv?")["layers"]
    assert [layer["name"] for layer in chosen] == ["blocks.1.conv1", "blocks.1.conv2", "head"]


@pytest.mark.parametrize(("wrong", "meant"), [("block.0", "blocks.0"), ("Conv2D", "Conv2d")])
def test_misspelled_name_gets_suggestion(capsys, wrong, meant):
    assert main(["layers", MODEL, "--layers", wrong]) == 2
    assert f"did you mean {meant}" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
def test_limits_are_enforced_before_allocation(image_directory, tmp_path):
    shutil.copytree(image_directory, tmp_path, dirs_exist_ok=True)
    Image.new("1", (30_000, 30_000)).save(tmp_path / "cat/enormous.png", compress_level=1)
    script = f"""
import resource, psutil, torch
from dnnfl_fast.cli import main
cap = psutil.Process().memory_info().data + (700 << 20)
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
usual = [{str(tmp_path)!r}, "--method", "ochiai", "--unit", "element", "--json", "--device", "cpu"]
assert main(["localize", {MODEL!r}, *usual]) == 0
assert main(["localize", "{__file__}:build_wide_model", *usual]) == 2
"""
    process = ForkedProcess(exec, script, {})
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    (skipped,) = json.loads(output)["skipped"]
    assert "exceeds limit of 178956970 pixels" in skipped["reason"]
    assert errors.count("\n") == 1
    assert "the limit is 500,000,000" in errors


def test_out_of_memory_prints_one_line(image_directory, capsys, monkeypatch):
    monkeypatch.setattr(networks.F, "adaptive_avg_pool2d", lambda *_: torch.empty(1 << 50))
    assert main(["localize", f"{networks.__file__}:Residual", str(image_directory)]) == 2
    assert capsys.readouterr().err.startswith("dnnfl: error: out of memory")

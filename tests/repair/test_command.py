import json

import pytest
import torch
from PIL import Image

import dnnfl_fast as dnnfl
from dnnfl_fast.cli import main
from tests.repair import networks

MODEL = f"{networks.__file__}:build_untrained"
IMAGES = ["--resize", "8", "--mean", "0.5", "--std", "0.25", "--device", "cpu"]


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("colors")
    for index, (image, label) in enumerate(zip(*networks.generate_data(160), strict=True)):
        (root / str(int(label))).mkdir(exist_ok=True)
        pixels = (255 * (0.5 + 0.25 * image)).clamp(0, 255).byte().permute(1, 2, 0)
        Image.fromarray(pixels.numpy()).save(root / str(int(label)) / f"{index}.png")
    return root


def run_repair(capsys, image_directory, weights, out, *options):
    arguments = [
        MODEL,
        image_directory,
        "--weights",
        weights,
        "--out",
        out,
        "--suspects",
        "0:1",
        *options,
    ]
    status = main(["repair", *map(str, arguments), "--steps", "30", *IMAGES])
    return status, *capsys.readouterr()


def test_the_checkpoint_loads_and_is_never_overwritten(image_directory, tmp_path, capsys):
    torch.save(networks.build_damaged().state_dict(), weights := tmp_path / "weights.pt")
    original, checkpoint = weights.read_bytes(), tmp_path / "repaired.safetensors"
    status, out, _ = run_repair(capsys, image_directory, weights, tmp_path, "--json")
    result = json.loads(out)
    assert status == 0 and result == json.loads((tmp_path / "result.json").read_text())
    assert result["checkpoint"] == str(checkpoint) and result["after"] > result["before"]
    assert result["suspects"] == [{"layer": "0", "index": [1]}] and len(result["baselines"]) == 2
    assert networks.compute_accuracy(dnnfl.load_model(MODEL, checkpoint)) > 0.97
    assert weights.read_bytes() == original
    page = (tmp_path / "report.html").read_text("utf-8")
    assert f"<code>{checkpoint}</code>" in page and f"<dd>{result['after']:.1%}</dd>" in page

    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, out, error = run_repair(capsys, image_directory, checkpoint, tmp_path)
    assert status == 2 and not out and "never overwrites" in error
    assert files == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_no_gain_writes_no_checkpoint(image_directory, tmp_path, capsys):
    torch.save(networks.build_healthy().state_dict(), weights := tmp_path / "weights.pt")
    status, out, _ = run_repair(
        capsys, image_directory, weights, tmp_path / "out", "--no-baselines"
    )
    assert status == 0 and out.startswith("no repair: ")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"report.html", "result.json"}

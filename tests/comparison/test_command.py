import json
import shutil

import pytest
import torch
from PIL import Image

from dnnfl_fast.cli import main
from tests import networks

MODEL = f"{networks.__file__}:build_resnet"


def run_compare(capsys, *arguments):
    status = main(["compare", MODEL, *map(str, arguments), "--device", "cpu"])
    return status, *capsys.readouterr()


def test_checkpoints_vote_and_a_gate_fails_on_dissent(image_directory, tmp_path, capsys):
    good, bad = tmp_path / "epoch=3.pt", tmp_path / "bad.pt"
    weights = networks.build_resnet().state_dict()
    torch.save(weights, good)
    torch.save(weights | {"head.bias": torch.tensor([0.0, 0.0, 99.0])}, bad)
    gate = ["--fail-on", "dissent"]

    status, out, _ = run_compare(
        capsys, image_directory, "--against", good, f"{MODEL}={good}", *gate
    )
    assert status == 0 and out.startswith("agree: All 3 agree on the class of 61 inputs")

    status, out, error = run_compare(
        capsys, image_directory, "--against", good, bad, *gate, "--json", "--out", tmp_path
    )
    record = json.loads(out)
    assert (status, error) == (1, "dnnfl: gate failed: dissent\n")
    assert record == json.loads((tmp_path / "result.json").read_text())
    assert record["dissenters"] == [str(bad)]
    assert {dispute["answers"][str(bad)] for dispute in record["disputes"]} == {2}
    assert (
        record["disputes"][0]["input"]
        in run_compare(capsys, image_directory, "--against", good, bad)[1]
    )


def test_directories_of_generated_images_are_compared_by_fid(image_directory, tmp_path, capsys):
    dark = shutil.copytree(image_directory / "dog", tmp_path / "dark")
    for file in dark.iterdir():
        Image.open(file).point(lambda value: value // 8).save(file)
    directories = image_directory / "dog", image_directory / "eel", dark
    status, out, _ = run_compare(
        capsys, image_directory, "--generated", *directories, "--layers", "blocks.1"
    )
    assert status == 0 and out.startswith(f"dissent: Flagged: {dark}.")
    assert "Residual's layer blocks.1 (8 values)" in out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--against", f"{networks.__file__}:build_delayed_resnet"], "3 or more"),
        (["--against", MODEL, MODEL], "given twice"),
        (["--against", "missing.pt", "other.pt"], "missing.pt"),
        (["--against", "a", "b", "--threshold", 1], "--threshold is for --generated"),
        (["--generated", "missing"], "no such file or directory"),
    ],
)
def test_invalid_input_prints_one_line_and_exits_with_status_2(
    image_directory, capsys, options, message
):
    status, out, error = run_compare(capsys, image_directory, *options)
    assert (status, out) == (2, "") and message in error and error.count("\n") == 1

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from dnnfl_fast import mutation
from dnnfl_fast.cli import main
from tests.mutation import networks

MODEL = f"{networks.__file__}:create_three_class_network"
IMAGE_OPTIONS = ["--resize", "16", "--mean", "0.5", "--std", "0.25", "--device", "cpu"]


def run_mutate(capsys, directory, *options):
    status = main(["mutate", MODEL, str(directory), *IMAGE_OPTIONS, *map(str, options)])
    return status, *capsys.readouterr()


def test_report_and_files_match_mutated_copies(image_directory, tmp_path, capsys):
    status, out, _ = run_mutate(capsys, image_directory, "--count", 9, "--json", "--out", tmp_path)
    result = json.loads(out)
    assert status == 0 and result == json.loads((tmp_path / "result.json").read_text())

    files = sorted(image_directory.glob("*/*.png"))
    pixels = torch.from_numpy(np.stack([np.asarray(Image.open(file)) for file in files]))
    inputs = (pixels.permute(0, 3, 1, 2) / 255 - 0.5) / 0.25
    expected = torch.tensor([["cat", "dog", "eel"].index(file.parent.name) for file in files])
    model, mutants = networks.create_three_class_network(), mutation.load(tmp_path / "mutants.json")
    correct = model(inputs).argmax(1) == expected
    wrong = (networks.predict_with_copies(model, mutants, inputs) != expected)[:, correct]
    assert (result["inputs"], result["correct"]) == (61, correct.sum()) and wrong.any()
    rows = list(csv.DictReader((tmp_path / "mutants.csv").read_text().splitlines()))
    assert [float(row["error_rate"]) for row in rows] == pytest.approx(
        wrong.double().mean(1).tolist()
    )
    assert [row["layer"] for row in rows] == [mutant.layer for mutant in mutants]
    page = (tmp_path / "report.html").read_text("utf-8")
    assert f"mutation score is {result['mutation_score']:.2%}" in page and ">eel<" in page

    _, rerun_output, _ = run_mutate(
        capsys, image_directory, "--mutants", tmp_path / "mutants.json", "--json"
    )
    assert json.loads(rerun_output) == result
    _, table, _ = run_mutate(capsys, image_directory, "--count", 9)
    assert f"{result['mutation_score']:.2%}" in table and "NAI" in table


def test_unlabelled_and_unreadable_images_are_reported(image_directory, tmp_path, capsys):
    directory = shutil.copytree(image_directory / "cat", tmp_path / "flat")
    (directory / "broken.png").write_bytes(b"not an image")
    status, out, _ = run_mutate(capsys, directory, "--operators", "LD", "AFR", "--count", 4)
    assert run_mutate(capsys, directory, "--count", 2, "--out", tmp_path)[0] == 0
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "undefined: the data has no labels" in page and "broken.png" in page
    assert status == 0 and "undefined: the data has no labels" in out and "broken.png" in out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--operators", "XY"], "unknown operator 'XY'"),
        (["--operators", "LD", "--layers", "Linear"], "LD is inapplicable"),
        (["--count", 0], "count must be"),
        (["--max-error-rate", 20], "max_error_rate must be"),
        (["--mutants", "missing.json"], "missing.json"),
    ],
)
def test_invalid_option_prints_one_line_and_exits_with_2(image_directory, capsys, options, message):
    status, out, error = run_mutate(capsys, image_directory, *options)
    assert (status, out) == (2, "") and message in error and error.count("\n") == 1

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from dnnfl_fast import adequacy
from dnnfl_fast.cli import main
from tests import networks
from tests.adequacy import definitions

OPTIONS = ["--resize", "16", "--mean", "0.5", "--std", "0.25", "--device", "cpu"]


@pytest.fixture
def run_command(capsys):
    def run(command, data, *options):
        model = f"{networks.__file__}:build_resnet"
        return main([command, model, str(data), *OPTIONS, *map(str, options)]), *capsys.readouterr()

    return run


def load_images(files):
    pixels = torch.from_numpy(np.stack([np.asarray(Image.open(file)) for file in files]))
    return (pixels.permute(0, 3, 1, 2).contiguous() / 255 - 0.5) / 0.25


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_coverage_accumulates_over_runs_with_a_saved_profile(
    run_command, image_directory, tmp_path
):
    assert (
        run_command(
            "coverage",
            image_directory / "dog",
            "--train",
            image_directory / "cat",
            "--out",
            tmp_path,
        )[0]
        == 0
    )
    saved = [
        "--profile",
        tmp_path / "profile.safetensors",
        "--add",
        tmp_path / "coverage.safetensors",
    ]
    status, out, _ = run_command(
        "coverage", image_directory / "eel", *saved, "--json", "--out", tmp_path
    )
    result = json.loads(out)
    assert status == 0 and result == json.loads((tmp_path / "result.json").read_text())
    assert (result["inputs"], result["earlier_inputs"]) == (20, 20)

    train, test = (
        definitions.compute_neuron_values(
            networks.build_resnet(), load_images(sorted(image_directory.glob(pattern)))
        )
        for pattern in ("cat/*", "[de]*/*")
    )
    expected = {
        n: definitions.compute_hits(n, test, train).any(0).mean() for n in result["criteria"]
    }
    assert len(expected) == 5
    assert {name: actual["coverage"] for name, actual in result["criteria"].items()} == expected
    totals = [row for row in read_csv(tmp_path / "coverage.csv") if not row["layer"]]
    for rows in (totals, read_csv(tmp_path / "growth.csv")):
        assert {row["criterion"]: float(row["coverage"]) for row in rows} == expected
    assert "Coverage growth" in (tmp_path / "report.html").read_text()


def test_given_profile_is_not_written_again(run_command, image_directory, tmp_path):
    run_command(
        "prioritize",
        image_directory,
        "--method",
        "dsa",
        "--train",
        image_directory,
        "--out",
        tmp_path,
    )
    for command in (
        ["prioritize", image_directory, "--method", "lsa"],
        ["coverage", image_directory],
    ):
        saved = ["--profile", tmp_path / "profile.safetensors", "--out", tmp_path / command[0]]
        assert run_command(*command, *saved)[0] == 0
    assert not any(tmp_path.glob("*/profile.safetensors"))


def test_label_table_selects_the_same_files_for_both_commands(
    run_command, image_directory, tmp_path
):
    rows = (
        f"{directory.name}/{min(directory.iterdir()).name},{directory.name}"
        for directory in image_directory.iterdir()
    )
    (tmp_path / "some.csv").write_text("\n".join(["file,label", *rows]))
    for command in ("coverage", "prioritize"):
        _, out, _ = run_command(
            command, image_directory, "--labels", tmp_path / "some.csv", "--json"
        )
        assert json.loads(out)["inputs"] == 3


def test_fail_under_fails_only_below_the_threshold(run_command, image_directory):
    status, out, error = run_command(
        "coverage", image_directory, "--criteria", "nc:-1", "nc:99", "--fail-under", 1
    )
    assert (status, error) == (1, "dnnfl: gate failed: nc:99 is under 1\n") and "100.00%" in out
    assert (
        run_command("coverage", image_directory, "--criteria", "nc:-1", "--fail-under", 1)[0] == 0
    )


def test_prioritize_writes_unlabelled_files_in_priority_order(
    run_command, image_directory, tmp_path
):
    pool = shutil.copytree(image_directory / "cat", tmp_path / "pool")
    (pool / "00.png").rename(pool / "=<b>.png")
    files = sorted(pool.iterdir())
    (pool / "10-broken.png").write_bytes(b"not an image")
    status, out, _ = run_command("prioritize", pool, "--json", "--out", tmp_path)
    gini = 1 - networks.build_resnet()(load_images(files)).double().softmax(1).square().sum(1)
    expected = [files[row].name for row in gini.argsort(descending=True)]
    result = json.loads(out)
    assert status == 0 and [row["input"] for row in result["order"]] == expected
    assert (result["errors"], result["apfd"], len(result["skipped"])) == (
        None,
        {"deepgini": None},
        1,
    )
    written = [row["input"] for row in read_csv(tmp_path / "order.csv")]
    assert written == [name.replace("=", "'=") for name in expected]
    assert "=&lt;b&gt;.png" in (tmp_path / "report.html").read_text()
    prioritization = adequacy.prioritize(networks.build_resnet(), pool, normalize=(0.5, 0.25))
    np.testing.assert_array_equal(
        prioritization.pictures[3].permute(1, 2, 0), Image.open(pool / prioritization.files[3])
    )


def test_labels_give_an_apfd_for_each_method(run_command, image_directory, tmp_path):
    methods = ["--method", "deepgini", "cam-nc:1", "lcr", "--count", 3]
    status, out, _ = run_command("prioritize", image_directory, *methods, "--out", tmp_path)
    rows, result = (
        read_csv(tmp_path / "order.csv"),
        json.loads((tmp_path / "result.json").read_text()),
    )
    error_rows = [row for row in rows if row["predicted"] != row["input"].partition("/")[0]]
    assert status == 0 and result["errors"] == len(error_rows) > 0
    for method, column in (("deepgini", "rank"), ("cam-nc:1", "rank by cam-nc:1")):
        apfd = 1 - np.mean([int(row[column]) for row in error_rows]) / 61 + 1 / 122
        assert result["apfd"][method] == pytest.approx(apfd) and f"{apfd:.3f}" in out
    assert "Errors found against inputs inspected" in (tmp_path / "report.html").read_text()


def test_prioritize_accepts_subdirectories_that_are_not_classes(
    run_command, image_directory, tmp_path
):
    for day in ("monday", "tuesday"):
        shutil.copytree(image_directory / "dog", tmp_path / day)
    status, out, _ = run_command("prioritize", tmp_path, "--json")
    result = json.loads(out)
    assert (status, result["inputs"], result["errors"]) == (0, 40, None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["coverage", "--criteria", "nbc"], "need training data"),
        (["coverage", "--profile", "absent"], "no such profile file"),
        (["prioritize", "--count", "5"], "it is for lcr"),
        (["prioritize", "--layers", "stem"], "layers would have no effect"),
    ],
)
def test_invalid_arguments_print_one_error_line(run_command, image_directory, arguments, message):
    status, out, error = run_command(arguments[0], image_directory, *arguments[1:])
    assert (status, out, error.count("\n")) == (2, "", 1) and message in error

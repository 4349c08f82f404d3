import csv
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import dnnfl_fast as dnnfl
from dnnfl_fast import InputError, generate
from dnnfl_fast.cli import main
from dnnfl_fast.generate import campaign
from dnnfl_fast.generate.state import SearchState
from tests.generate import networks

MODEL = f"{networks.__file__}:build_cnn"
RECIPE = ["--resize", "12", "--crop", "8", "--mean", "0.1", "--std", "0.9", "--device", "cpu"]
SEARCH = ["--epsilon", "24/255", "--queries", "150", "--count", "20"]


def run_command(capsys, *arguments):
    status = main(list(map(str, arguments)))
    out, error = capsys.readouterr()
    return status, json.loads(out) if "--json" in arguments and out else out, error


def count_outcomes(capsys, *data):
    status, result, _ = run_command(
        capsys, "localize", MODEL, *data, "--method", "ochiai", "--json"
    )
    assert status == 0
    return result["passed"], result["failed"]


@pytest.fixture
def classes(tmp_path):
    (path := tmp_path / "classes.txt").write_text("dog\ncat\n=fox\neel\n")
    return ["--classes", path]


@pytest.mark.parametrize("method", ["bet", "deepxplore"])
def test_every_written_image_fails_in_localize(image_directory, classes, tmp_path, capsys, method):
    out = tmp_path / "out"
    arguments = [*RECIPE, *SEARCH, *classes, "--method", method, "--out", out, "--json"]
    status, result, _ = run_command(capsys, "fuzz", MODEL, image_directory, *arguments)
    assert status == 0 and result == json.loads((out / "result.json").read_text())
    assert result["inactive_rate"] == 0 and "Findings" in (out / "report.html").read_text()
    rows = list(csv.DictReader((out / "labels.csv").read_text().splitlines()))
    assert len(rows) == len(result["findings"]) == len(list((out / "images").iterdir())) > 0
    assert all(row["original"].startswith(row["expected"]) for row in rows)
    table = ["--labels", out / "labels.csv", *RECIPE]
    assert count_outcomes(capsys, out, *table) == (0, len(rows))
    assert count_outcomes(capsys, out / "images", *table, *classes) == (0, len(rows))

    recipe = dnnfl.Recipe(12, 8)
    for row in rows:
        perturbed, original = (
            recipe.read(out / row["file"]),
            recipe.read(image_directory / row["original"]),
        )
        assert 0 < (perturbed.int() - original.int()).abs().max() <= 24


def test_originals_pass_and_numeric_class_names_round_trip(image_directory, tmp_path, capsys):
    (names := tmp_path / "names.txt").write_text("3\n2\n1\n0\n")
    files = sorted(path.name for path in (image_directory / "cat").iterdir())
    rows = "".join(f"{name},{index % 4}\n" for index, name in enumerate(files))
    (table := tmp_path / "table.csv").write_text(f"file,label\n{rows}")
    shared, out = [*RECIPE, "--classes", names], tmp_path / "out"
    arguments = [*shared, *SEARCH, "--labels", table, "--with-originals", "--out", out, "--json"]
    findings = run_command(capsys, "fuzz", MODEL, image_directory / "cat", *arguments)[1][
        "findings"
    ]
    counts = len({each["source"] for each in findings}), len(findings)
    assert (
        findings and count_outcomes(capsys, out, "--labels", out / "labels.csv", *shared) == counts
    )


def test_findings_from_arrays_are_written_as_arrays(tmp_path, capsys):
    np.savez(data := tmp_path / "data.npz", x=networks.make_images().numpy())
    arguments = [*SEARCH, "--out", tmp_path / "out", "--fail-on", "errors", "--json"]
    status, result, error = run_command(capsys, "fuzz", MODEL, data, *arguments)
    assert status == 1 and "gate failed" in error
    assert count_outcomes(capsys, tmp_path / "out" / "findings.npz") == (0, len(result["findings"]))


def test_vectors_are_not_rounded_and_take_their_scale_from_mean_and_std(tmp_path, capsys):
    values = networks.make_blobs(12, 1)[0]
    np.savez(data := tmp_path / "data.npz", x=((values - 0.5) / 0.25).numpy())
    model = f"{networks.__file__}:build_normalized_mlp"
    assert "--normalized" in run_command(capsys, "fuzz", model, data)[2]
    arguments = ["--normalized", 0.5, 0.25, "--epsilon", 0.1, "--queries", 60, "--json"]
    findings = run_command(capsys, "fuzz", model, data, *arguments, "--out", tmp_path / "out")[1][
        "findings"
    ]
    saved = torch.from_numpy(np.load(tmp_path / "out" / "findings.npz")["inputs"])
    moves = (saved * 0.25 + 0.5 - values[[each["source"] for each in findings]]).abs()
    assert findings and moves.max() == pytest.approx(0.1, abs=1e-6)


def test_gate_fails_if_every_input_is_misclassified(tmp_path, capsys):
    inputs = networks.make_images()
    wrong = (networks.predict_classes(networks.build_cnn(), inputs) + 1) % 4
    np.savez(data := tmp_path / "data.npz", x=inputs.numpy(), y=wrong.numpy())
    status, out, _ = run_command(capsys, "fuzz", MODEL, data, "--fail-on", "errors")
    assert status == 1 and out.startswith("not searched")


def test_against_takes_versions_and_checkpoints(image_directory, tmp_path, capsys):
    other = networks.build_cnn()
    other[5].bias.data[0] += 0.2
    torch.save(other.state_dict(), weights := tmp_path / "other.pt")
    arguments = [*RECIPE, *SEARCH, "--against", "int8", weights, "--json"]
    result = run_command(capsys, "fuzz", MODEL, image_directory / "cat", *arguments)[1]
    assert result["models"] == ["the model", "int8", str(weights)]
    assert result["settings"]["objective"] == "boundary" and result["findings"]
    assert all(len(set(each["predictions"])) > 1 for each in result["findings"])


def test_inputs_and_epsilon_are_rounded_to_8_bits():
    model, inputs = networks.build_cnn(), torch.rand(4, 3, 8, 8)
    findings = generate.fuzz(networks.RecordingModel(model), inputs, epsilon=0.09, queries=150)
    assert len(findings) and findings.lossless.all() and findings.inactive_rate == 0
    moves = 255 * findings.pixels - (255 * inputs[findings.source]).round()
    assert moves.abs().max() == pytest.approx(22, abs=1e-3)


def test_timeout_returns_the_partial_result(monkeypatch):
    recorder = networks.RecordingModel(networks.build_cnn())
    monkeypatch.setattr(campaign, "time", SimpleNamespace(monotonic=lambda: len(recorder.batches)))
    findings = generate.fuzz(
        recorder, networks.make_images(), epsilon=0.1, seconds=60, batch_size=6
    )
    assert len(recorder.batches) == 61 and findings.queries == len(recorder.queried)
    assert len(findings) and len(findings.searched) == 2 and "timed out" in findings.notes["time"]


def test_keyboard_interrupt_writes_the_partial_result(
    image_directory, tmp_path, capsys, monkeypatch
):
    record = SearchState.record_queries

    def interrupt_after_error(ledger, *query):
        if ledger.best:
            raise KeyboardInterrupt
        return record(ledger, *query)

    monkeypatch.setattr(SearchState, "record_queries", interrupt_after_error)
    arguments = [*RECIPE, *SEARCH, "--out", tmp_path, "--json"]
    status, result, error = run_command(capsys, "fuzz", MODEL, image_directory / "cat", *arguments)
    assert (status, error) == (130, "dnnfl: interrupted\n") and "interrupted" in result["notes"]
    table = ["--labels", tmp_path / "labels.csv", *RECIPE]
    assert count_outcomes(capsys, tmp_path, *table) == (0, len(result["findings"]))
    with pytest.raises(KeyboardInterrupt):
        generate.bet(networks.build_cnn(), networks.make_images(), epsilon=0.1)


def test_nothing_is_overwritten(tmp_path, image_directory, capsys):
    (tmp_path / "labels.csv").write_text("mine")
    with pytest.raises(InputError, match="never replaced"):
        generate.fuzz(networks.build_cnn(), networks.make_images(), queries=50).write(tmp_path)
    status, _, error = run_command(capsys, "fuzz", MODEL, image_directory, "--out", tmp_path)
    assert status == 2 and "never replaced" in error
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    assert (
        "within DATA"
        in run_command(capsys, "fuzz", MODEL, image_directory, "--out", image_directory / "new")[2]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--epsilon", "0.001"], "at least 1/255"),
        (["--epsilon", "8"], "such as 8/255"),
        (["--constraint", "light"], "not an option of method 'bet'"),
        (["--with-originals"], "needs --out"),
        (["--against", "int4"], "unknown model"),
    ],
)
def test_invalid_argument_prints_one_error_line(image_directory, capsys, arguments, message):
    status, out, error = run_command(capsys, "fuzz", MODEL, image_directory / "cat", *arguments)
    assert status == 2 and not out and message in error and error.count("\n") == 1


def test_terminal_reports_an_empty_result(image_directory, tmp_path, capsys):
    arguments = [*RECIPE, "--queries", "2", "--count", "1", "--epsilon", "1/255", "--out", tmp_path]
    status, out, _ = run_command(
        capsys, "fuzz", MODEL, image_directory / "cat", *arguments, "--fail-on", "errors"
    )
    assert status == 0 and out.startswith("no errors: BET found an error for 0 of 1")
    assert {path.name for path in tmp_path.iterdir()} == {"report.html", "result.json"}

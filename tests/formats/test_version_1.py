"""Files saved in version 1 of each format open whole. save_version_1.py wrote them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import dnnfl_fast as dnnfl
from dnnfl_fast import adequacy, diagnosis, mutation
from dnnfl_fast.cli import main
from dnnfl_fast.spectra import Sums
from dnnfl_fast.spectra.gradients import Gradients
from tests.formats import subjects
from tests.networks import assert_counts, capture_activations

FIXTURES = Path(__file__).parent / "version_1"
MODEL = f"{subjects.__file__}:build_model"


def compute_activations(layer, rows=range(24)):
    """Return the layer's outputs from plain hooks, and the mask of misclassified inputs."""
    inputs, labels = subjects.build_tensors(rows)
    outputs, activations = capture_activations(subjects.build_model(), inputs, [layer])
    return activations[layer], outputs.argmax(1) != labels


def assert_relu_counts(spectrum, rows=range(24)):
    activations, failed = compute_activations("relu", rows)
    assert_counts(spectrum, {"relu": activations}, failed)


def run_command(capsys, *arguments):
    assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_spectrum_loads_with_its_counts():
    spectrum = dnnfl.Spectrum.load(FIXTURES / "spectrum.safetensors")
    assert (spectrum.unit, spectrum.threshold, spectrum.layers) == ("element", 0.0, ["relu"])
    assert spectrum.tests == {"labels": (20, 4, 0)}
    assert_relu_counts(spectrum)


def test_spectrum_merges_with_a_new_spectrum():
    data = subjects.build_tensors(range(24, 40))
    spectrum = dnnfl.collect(subjects.build_model(), data, layers=["relu"])
    spectrum.merge(dnnfl.Spectrum.load(FIXTURES / "spectrum.safetensors"))
    assert_relu_counts(spectrum, range(40))


@pytest.mark.parametrize("kind", subjects.DATA_KINDS)
def test_checkpoint_resumes_to_the_uninterrupted_counts(kind, tmp_path):
    checkpoint = shutil.copy(FIXTURES / f"checkpoint-{kind}.safetensors", tmp_path)
    done_counts = []
    spectrum = dnnfl.collect(
        subjects.build_model(),
        subjects.build_data(kind, tmp_path),
        layers=["relu"],
        checkpoint=checkpoint,
        resume=True,
        progress=lambda done, total: done_counts.append(done),
    )
    assert done_counts == [12, 16, 20, 24]
    assert_relu_counts(spectrum)


def test_sums_load_with_their_values():
    sums = Sums.load(FIXTURES / "sums.safetensors")
    activations, failed = compute_activations("conv")
    activations = activations.relu().double()
    for row, mask in enumerate([~failed, failed]):
        assert_close(sums["conv"].sums[row], activations[mask].sum((0, 2, 3)))
        assert_close(sums["conv"].squares[row], activations[mask].square().sum((0, 2, 3)))
    assert (sums.layers, sums["conv"].terms.tolist()) == (["conv", "head"], [320, 64])
    assert sums.predicted.tolist() == [[7, 6, 7], [1, 2, 1]]
    assert sums["head"].contributions.tolist() == [[7, 6, 7], [1, 2, 1]]


def test_gradients_load_with_their_values():
    saved = Gradients.load(FIXTURES / "gradients.safetensors")
    expected = diagnosis.collect_gradients(subjects.build_model(), subjects.build_tensors())
    assert_close(saved.get_tensors(), expected.get_tensors(), rtol=1e-4, atol=1e-4)
    assert saved["conv"].outputs.tolist() == [[105.125, 95.25, 103.0], [22.75, 25.5, 15.125]]


def test_profile_and_coverage_load_and_agree_with_a_new_measurement():
    profile = adequacy.Profile.load(FIXTURES / "profile.safetensors")
    means = compute_activations("relu")[0].mean((2, 3))
    assert profile.inputs == 24
    assert_close(profile.compute_bounds(torch.device("cpu")), (means.amin(0), means.amax(0)))
    assert_close(profile.get_traces(torch.device("cpu"))[0], means)

    saved = adequacy.Coverage.load(FIXTURES / "coverage.safetensors")
    expected = {"nc": 3, "kmnc:10": 20, "nbc": 1, "dsc": 10, "snpc": 3}
    assert saved.inputs == 12
    assert {name: saved[name].covered for name in saved.criteria} == expected
    data = subjects.build_tensors(range(24, 36))
    measured = adequacy.coverage(subjects.build_model(), data, train=profile, criteria=[*expected])
    assert {name: measured[name].covered for name in expected} == expected
    assert saved.merge(measured.coverage)["kmnc:10"].covered == 20


def test_mutants_load_and_apply():
    negation, removal, recurrent = mutation.load(FIXTURES / "mutants.json")
    model, (inputs, _) = subjects.build_model(), subjects.build_tensors()
    assert_close(negation.apply(model)(inputs), model(inputs) * torch.tensor([1, -1, 1]))
    assert_close(removal.apply(model)(inputs), model.head(model.conv(inputs).mean((2, 3))))
    fields = recurrent.operator, recurrent.layer, recurrent.part, recurrent.time
    assert fields == ("SC", "rnn", "hidden", 2)


def test_repaired_weights_load():
    state = dnnfl.load_model(MODEL, weights=FIXTURES / "repaired.safetensors").state_dict()
    expected = subjects.build_model().state_dict()
    expected["conv.weight"][1, :, 0, 0] = torch.tensor([1.2688, -0.5358, -1.3239])
    expected["conv.bias"][1] = -0.0869
    assert_close(state, expected, rtol=0, atol=1e-4)


def test_localize_output_merges_to_its_recorded_result(capsys):
    recorded = json.loads((FIXTURES / "localize/result.json").read_text())
    merged = run_command(capsys, "merge", FIXTURES / "localize")
    assert (merged["passed"], merged["failed"]) == (20, 4)
    for key in ("suspects", "confusions", "tests"):
        assert merged[key] == recorded[key]


def test_localize_output_is_replaced_by_a_rerun(tmp_path, capsys):
    output_directory = shutil.copytree(FIXTURES / "localize", tmp_path / "out")
    images = subjects.write_images(tmp_path / "images", range(12))
    options = [*subjects.RECIPE_ARGUMENTS, "--method", "ochiai", "--out", output_directory]
    run_command(capsys, "localize", MODEL, images, *options)
    assert dnnfl.Spectrum.load(output_directory / "spectrum.safetensors").passed == 10


def test_refactor_output_is_replaced_by_a_rerun(tmp_path, capsys):
    output_directory = shutil.copytree(FIXTURES / "refactor", tmp_path / "out")
    (source := tmp_path / "Sum.java").write_text(subjects.JAVA_SOURCE)
    record = run_command(capsys, "refactor", source, "--seed", "1", "--out", output_directory)
    assert (output_directory / "Sum.java").read_text() == record["variants"][0]["source"]
    assert record["variants"][0]["source"] != (FIXTURES / "refactor/Sum.java").read_text()


@pytest.mark.parametrize(
    ("data", "options", "label"),
    [
        ("fuzz-images/images", ["--labels", "fuzz-images/labels.csv"], "1"),
        ("fuzz-arrays/findings.npz", [], "0"),
    ],
)
def test_generated_inputs_load_and_fail_as_recorded(data, options, label, capsys, monkeypatch):
    monkeypatch.chdir(FIXTURES)
    options = options and [*options, *subjects.RECIPE_ARGUMENTS]
    record = run_command(capsys, "localize", MODEL, data, *options, "--method", "ochiai")
    assert (record["passed"], record["failed"]) == (0, 1)
    assert [(c["expected"], c["predicted"]) for c in record["confusions"]] == [(label, "2")]

import copy
import shutil
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch
from torch import nn

import dnnfl_fast as dnnfl
from dnnfl_fast import diagnosis
from dnnfl_fast.diagnosis.findings import DiagnosedSuspect, Finding
from dnnfl_fast.repairs import remedies
from dnnfl_fast.runtime import Edit
from tests.networks import build_resnet
from tests.repair.networks import (
    build_damaged,
    build_healthy,
    build_untrained,
    compute_accuracy,
    generate_data,
)

CHANNEL = [("0", (1,))]
QUICK = {"steps": 30, "baselines": False}


def find_changed_rows(model, state):
    differs = {key: state[key] != old.cpu() for key, old in model.state_dict().items()}
    return {
        key: rows.reshape(len(rows), -1).any(1).nonzero().flatten().tolist()
        for key, rows in differs.items()
        if rows.any()
    }


def create_suspect(layer="0", index=(1,), edit=None, confirmed=True):
    return DiagnosedSuspect(layer, index, 1.0, 1.0, 1.0, 1, "evidence", confirmed, None, edit)


@pytest.mark.parametrize(
    ("key", "factor", "last"),
    [
        ("0.weight", 0.01, "statistics"),
        ("1.running_var", torch.nan, "statistics"),
        ("0.weight", -1.0, "retraining"),
        ("1.weight", 0.0, "retraining"),
        ("0.weight", torch.nan, "retraining"),
        ("0.weight", -1e36, "retraining"),
    ],
)
def test_the_simplest_remedy_that_works_changes_only_the_suspect(
    device, monkeypatch, key, factor, last
):
    monkeypatch.setattr(diagnosis, "diagnose", lambda *_: Finding("unlocalized", "", []))
    model = build_damaged(key, factor).to(device)
    before = copy.deepcopy(model.state_dict())
    result = dnnfl.repair(model, generate_data(), CHANNEL, **QUICK)
    assert result.repaired and result.outcome.actions[-1] == last
    assert compute_accuracy(model) < 0.75 and compute_accuracy(result.apply(model)) > 0.97
    assert result.before < 0.8 and result.after > 0.97
    changed = find_changed_rows(model, result.state_dict)
    assert all(key[0] in "01" and rows == [1] for key, rows in changed.items())
    assert (last == "retraining") == ("0.weight" in changed)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0, equal_nan=True)


def test_working_edit_needs_no_retraining():
    edit = Edit((1,), {"0.weight": build_healthy()[0].weight[1:2].detach()})
    result = dnnfl.repair(build_damaged(), generate_data(), [create_suspect(edit=edit)], **QUICK)
    assert result.outcome.actions == ("edit",)
    assert not find_changed_rows(build_healthy(), result.state_dict)


def test_named_suspect_gets_only_edits_within_its_rows():
    result = dnnfl.repair(
        build_damaged(), generate_data()[0], CHANNEL, reference=build_healthy(), **QUICK
    )
    assert result.outcome.actions == ("edit",) and not find_changed_rows(
        build_healthy(), result.state_dict
    )
    elsewhere = dnnfl.repair(
        build_damaged(), generate_data()[0], [("0", 2)], reference=build_healthy(), **QUICK
    )
    assert "edit" not in elsewhere.outcome.actions


def test_swapped_outputs_are_restored():
    model = build_healthy()
    for tensor in model[5].parameters():
        tensor.data[[0, 1]] = tensor.data[[1, 0]]
    result = dnnfl.repair(model, generate_data(), **QUICK)
    assert (result.verdict, result.outcome.actions) == ("labels", ("edit",))
    assert (
        not find_changed_rows(build_healthy(), result.state_dict) and "fix those" in result.summary
    )


def test_layers_option_restricts_repair():
    options = QUICK | {"reference": build_healthy()}
    assert not dnnfl.repair(build_damaged(), generate_data()[0], layers="5", **options).repaired
    assert dnnfl.repair(build_damaged(), generate_data()[0], layers="0", **options).repaired


def test_a_whole_layer_is_retrained():
    model = build_healthy()
    model[5].weight.data = model[5].weight.data.roll(1, 0)
    result = dnnfl.repair(model, generate_data(), [("5", ())], baselines=False)
    assert result.outcome.actions == ("retraining",)
    assert compute_accuracy(model) < 0.1 and compute_accuracy(result.apply(model)) > 0.97
    assert find_changed_rows(model, result.state_dict).keys() == {"5.weight", "5.bias"}


def test_the_baselines_get_the_same_budget_and_no_search_sees_a_held_out_input(monkeypatch):
    runs, seen, (inputs, labels) = [], set(), generate_data()
    retrain, network = remedies.training.retrain, remedies.Network

    def record_retrain(network, labels, rows, start, **budget):
        runs.append((budget["steps"], budget["batch_size"]))
        return retrain(network, labels, rows, start, **budget)

    def record_network(model, trace, inputs, varying, *rest):
        if varying:  # The network of the final measurement varies nothing.
            seen.update(inputs[:, 0, 0, 0].tolist())
        return network(model, trace, inputs, varying, *rest)

    def diagnose(harness, cases):
        seen.update(cases.inputs[:, 0, 0, 0].tolist())
        return Finding("localized", "", [create_suspect(), create_suspect("5", confirmed=False)])

    monkeypatch.setattr(remedies.training, "retrain", record_retrain)
    monkeypatch.setattr(remedies, "Network", record_network)
    monkeypatch.setattr(diagnosis, "diagnose", diagnose)
    model = build_damaged()
    result = dnnfl.repair(model, (inputs, labels), steps=30)
    assert result.suspects == [("0", 1)] and runs == [(30, 32)] * 9
    assert result.baselines.keys() == {"random_units", "fine_tuning"}
    assert result.notes["random units"] != "0 channel 1"

    unseen = torch.tensor([value not in seen for value in inputs[:, 0, 0, 0].tolist()])
    assert unseen.sum() == result.inputs["held_out"] == 100
    for version, figure in ((model, result.before), (result.apply(model), result.after)):
        assert (version(inputs).argmax(1) == labels)[unseen].sum() == round(100 * figure)

    # Where the held-out labels agree with the damage, the same remedy does harm.
    labels[unseen] = model(inputs).argmax(1)[unseen]
    refused = dnnfl.repair(model, (inputs, labels), **QUICK)
    assert refused.outcome.actions and refused.outcome.accuracy < refused.before == refused.after
    assert not refused.repaired and "not offered" in refused.summary
    with pytest.raises(dnnfl.InputError, match="there is no repair"):
        refused.apply(model)


def test_without_suspects_it_repairs_what_the_diagnosis_confirms():
    model = build_damaged()
    result = dnnfl.repair(model, generate_data(), **QUICK)
    assert result.verdict == "localized" and compute_accuracy(result.apply(model)) > 0.97


def test_nonfinite_inputs_are_excluded():
    inputs, labels = generate_data()
    inputs[::10] = torch.nan
    result = dnnfl.repair(build_damaged(), (inputs, labels), CHANNEL, **QUICK)
    assert sum(result.inputs.values()) == 360 and result.after > 0.97


def test_a_healthy_model_gets_no_repair():
    result = dnnfl.repair(build_healthy(), generate_data(), CHANNEL, **QUICK)
    assert not result.repaired and result.outcome.actions == ()


@pytest.mark.parametrize(
    "finding",
    [
        Finding("inputs", "The colors are swapped.", []),
        Finding("localized", "The activation differs.", [create_suspect("2", ())]),
    ],
)
def test_verdict_is_returned_without_faulty_weights(monkeypatch, finding):
    monkeypatch.setattr(diagnosis, "diagnose", lambda *_: finding)
    result = dnnfl.repair(build_damaged(), generate_data())
    assert not result.repaired and result.verdict == finding.verdict
    assert result.summary.startswith(finding.summary)


def build_tied():
    model = build_healthy().extend([nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False)])
    model[6].weight = model[7].weight = nn.Parameter(torch.eye(3))
    return model


@pytest.mark.parametrize(
    ("dtype", "precision"),
    [(torch.float32, "bfloat16"), (torch.float16, "float32"), (torch.bfloat16, None)],
)
def test_checkpoint_keeps_ties_dtypes_and_unchanged_bits(tmp_path, dtype, precision):
    model, path = build_tied().to(dtype), tmp_path / "new.safetensors"
    model[6].weight.data[1, 1] = 0.01
    result = dnnfl.repair(
        model, generate_data(), [("7", 1)], steps=100, baselines=False, precision=precision
    )
    result.save(path)
    state, fresh = safetensors.torch.load_file(path), build_tied().to(dtype)
    assert find_changed_rows(model, state) == {"6.weight": [1], "7.weight": [1]}
    assert all(state[key].dtype == old.dtype for key, old in model.state_dict().items())
    fresh.load_state_dict(state)
    assert compute_accuracy(model) < 0.75 and compute_accuracy(fresh) > 0.97
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata()["format_version"] == "1"


def test_saving_never_replaces_a_file(tmp_path, monkeypatch):
    result = dnnfl.repair(
        build_damaged(factor=0.01), generate_data(), [("1", 1)], steps=1, baselines=False
    )
    path, save = tmp_path / "taken.safetensors", safetensors.torch.save

    def create_file_then_save(*arguments):
        path.write_text("another run's")
        return save(*arguments)

    monkeypatch.setattr(safetensors.torch, "save", create_file_then_save)
    for _ in ("taken meanwhile", "taken before"):
        with pytest.raises(dnnfl.InputError, match="never overwrites"):
            result.save(path)
        assert list(tmp_path.iterdir()) == [path] and path.read_text() == "another run's"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": generate_data()[0]}, "labeled data or a reference"),
        ({"data": generate_data(19)}, "at least 20 finite inputs"),
        ({"data": (generate_data()[0], generate_data()[1] + 1)}, "label 3"),
        ({"suspects": []}, "one or more"),
        ({"suspects": ["0"]}, r"\(layer, index\)"),
        ({"suspects": [("conv", 1)]}, "unknown layer 'conv'"),
        ({"suspects": [("0", 3)]}, "has 3 channels"),
        ({"suspects": [("0", -1)]}, "a channel of '0'"),
        ({"suspects": [("0", (1, 2, 2))]}, r"must be \(channel,\)"),
        ({"suspects": [("2", 1)]}, "no weights"),
        ({"layers": "0"}, "one or the other"),
        ({"steps": 0}, "steps"),
        ({"resume": True}, "resume"),
    ],
)
def test_invalid_argument_is_named(arguments, message):
    with pytest.raises(dnnfl.InputError, match=message):
        dnnfl.repair(
            build_untrained(), **{"data": generate_data(), "suspects": CHANNEL} | arguments
        )


def test_unreadable_files_are_listed(image_directory, tmp_path):
    directory = shutil.copytree(image_directory, tmp_path / "pictures")
    (directory / "cat" / "broken.png").write_bytes(b"no image")
    data = dnnfl.ImageFolder(directory, {"size": 16, "crop": 16})
    result = dnnfl.repair(build_resnet(), data, [("head", (0,))], steps=1, baselines=False)
    assert [Path(entry.path).name for entry in result.skipped] == ["broken.png"]

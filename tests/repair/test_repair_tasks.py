"""Repair of other tasks than classification, and of other unit groups than layers."""

import pytest
import torch

import dnnfl_fast as dnnfl
from tests.diagnosis.task_models import (
    compute_training_loss,
    generate_data,
    get_task,
    get_trained_model,
    scale_hidden_unit,
)

QUICK = {"steps": 20, "baselines": False}


@pytest.mark.parametrize("name", ["regression", "detection", "language-model", "two-inputs"])
def test_labels_repair_damaged_unit(name):
    model, unseen = get_trained_model(name), generate_data(name, 400, 1)
    healthy_loss = compute_training_loss(name, model, *unseen)
    unit = scale_hidden_unit(model)
    result = dnnfl.repair(model, generate_data(name, 600, 0), task=get_task(name), **QUICK)
    assert result.suspects == [("hidden", unit)] and result.loss_after < result.loss_before
    damaged_loss = compute_training_loss(name, model, *unseen)
    repaired_loss = compute_training_loss(name, result.apply(model), *unseen)
    assert repaired_loss - healthy_loss < 0.1 * (damaged_loss - healthy_loss)
    text = result.summary + result._repr_html_()
    assert ("accuracy" in result.summary) == ("pass rate" not in text) == (name == "two-inputs")


@pytest.mark.parametrize("suspects", [None, [("embedding", ())]])
def test_reference_restores_embedding(suspects):
    model, reference = get_trained_model("language-model"), get_trained_model("language-model")
    model.embedding.weight.mul_(0.5)
    inputs = generate_data("language-model", 100, 0)[0]
    result = dnnfl.repair(model, inputs, suspects, reference=reference, **QUICK)
    assert (result.outcome.actions, result.before, result.after) == (("edit",), 0, 1)
    torch.testing.assert_close(result.state_dict, reference.state_dict(), rtol=0, atol=0)


def test_retraining_changes_only_the_named_unit_of_a_transposed_weight():
    trained = get_trained_model("segmentation")
    transposed = torch.nn.ConvTranspose2d(6, 24, 1)
    transposed.weight.data = trained.hidden.weight.transpose(0, 1).clone()
    transposed.bias.data = trained.hidden.bias.clone()
    unit = int(trained.head.weight.flatten(1).norm(dim=0).argmax())
    transposed.weight.data[:, unit] *= -2
    trained.hidden = transposed
    data = generate_data("segmentation", 400, 0)
    result = dnnfl.repair(trained, data, [("hidden", unit)], steps=60, task="segmentation")
    changed = result.state_dict["hidden.weight"] != transposed.weight
    assert changed.any(0).flatten().nonzero().tolist() == [[unit]]
    assert result.outcome.loss < result.loss_before and len(result.baselines) == 2


def test_healthy_regression_model_gets_no_repair():
    data = generate_data("regression", 400, 0)
    result = dnnfl.repair(get_trained_model("regression"), data, **QUICK)
    assert (result.verdict, result.repaired) == ("unlocalized", False)

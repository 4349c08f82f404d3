"""A default threshold that every input passes does not hide a damaged model."""

import copy

import pytest
import torch
from torch import nn

import dnnfl_fast as dnnfl
from dnnfl_fast.report.advice import format_advice


@pytest.fixture
def language_model():
    """Predicts each token's successor, which is the next token in 90% of the text."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)).eval()
    weights = torch.eye(8), torch.eye(8), 4 * torch.eye(8).roll(1, 0)
    with torch.no_grad():
        for layer, weight in zip((model[0], model[1], model[3]), weights, strict=True):
            layer.weight.copy_(weight + 0.02 * torch.randn(8, 8))
        model[1].bias.zero_()
        model[3].bias.zero_()
    steps = torch.where(torch.rand(200, 32) < 0.9, 1, torch.randint(8, (200, 32)))
    return model, steps.cumsum(1) % 8


def test_language_model_above_min_accuracy_is_localized(language_model):
    model, tokens = language_model
    healthy = dnnfl.localize(model, tokens, task="language-model")
    assert (healthy.verdict, healthy.failed) == ("unlocalized", 0)
    assert "token accuracy is 9" in healthy.summary and "NaN" not in format_advice(healthy)
    model[1].weight.data[3, :3] = 4
    result = dnnfl.localize(model, tokens, task="language-model")
    assert (result.verdict, result.failed) == ("localized", 0)
    assert (result.suspects[0].layer, result.suspects[0].index) == ("1", (3,))
    assert dnnfl.repair(model, tokens, task="language-model", steps=1, baselines=False).repaired


def test_explicit_min_accuracy_is_kept(language_model):
    task = dnnfl.tasks.LanguageModel(min_accuracy=0.3)
    assert dnnfl.localize(*language_model, task=task).verdict == "no-failures"


def build_classifier():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)).eval()
    model[2].bias.data.fill_(4)
    return model, torch.randn(200, 8)


@pytest.mark.filterwarnings("ignore")
def test_quantized_classifier_within_tolerance_fails_if_classes_change():
    model, inputs = build_classifier()
    damaged = copy.deepcopy(model)
    damaged[0].weight.data.neg_()
    healthy, damaged = (
        dnnfl.localize(torch.ao.quantization.quantize_dynamic(each), inputs, reference=model)
        for each in (model, damaged)
    )
    assert healthy.verdict == "no-failures"
    assert (damaged.verdict, damaged.failed, damaged.suspects[0].layer) == ("localized", 0, "0")


def test_formula_without_passing_runs_names_the_task_option():
    model, inputs = build_classifier()
    tuned = copy.deepcopy(model)
    tuned[2].weight.data += 0.05 * torch.randn(4, 16)
    result = dnnfl.localize(tuned, inputs, reference=model, method="ochiai")
    assert result.verdict == "unlocalized" and 'task="classification"' in result.summary
    assert "--task" in format_advice(result)
    result = dnnfl.localize(tuned, inputs, reference=model, method="ochiai", task="classification")
    assert result.verdict == "ranked"


def test_repair_without_failures_says_so():
    model, inputs = build_classifier()
    labels = model(inputs).argmax(1)
    assert dnnfl.repair(model, (inputs, labels)).verdict == "no-failures"

"""Faults that span a layer or the whole model, and their repair."""

import collections
import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

import dnnfl_fast as dnnfl
from dnnfl_fast.report.advice import format_advice
from tests.diagnosis.test_auto import generate_images, train_model

DATA = generate_images(400, 0)


def build_cnn(has_norm):
    layers = {}
    for index, width in enumerate((3, 12, 12), 1):
        layers[f"conv{index}"] = nn.Conv2d(width, 12, 3, padding=1)
        layers[f"norm{index}"] = nn.BatchNorm2d(12) if has_norm else nn.Identity()
        layers[f"relu{index}"] = nn.ReLU()
    layers |= {"flatten": nn.Flatten(), "head": nn.Linear(12 * 36, 8)}
    return nn.Sequential(collections.OrderedDict(layers)).eval()


@functools.cache
def _train_cnn(has_norm):
    torch.manual_seed(0)
    return train_model(build_cnn(has_norm).train()).requires_grad_(False)


def get_cnn(has_norm=True):
    return copy.deepcopy(_train_cnn(has_norm))


def reset_statistics(model):
    for norm in (model.norm1, model.norm2, model.norm3):
        norm.running_mean.fill_(3)
        norm.running_var.fill_(1)


def flip_kernels(model):
    for conv in (model.conv1, model.conv2, model.conv3):
        conv.weight.copy_(conv.weight.flip(2, 3))


def flatten_channels_last(model):
    model.head.weight.copy_(model.head.weight.view(8, 12, 36).mT.flatten(1))


def compute_accuracy(model):
    inputs, labels = generate_images(400, 1000)
    return float((model(inputs).argmax(1) == labels).float().mean())


@pytest.mark.parametrize(
    ("damage", "layer_prefix", "expected_text"),
    [
        (reset_statistics, "conv", "running statistics of 3"),
        (flip_kernels, "conv", "and 2 more layers, each kernel is flipped"),
        (flatten_channels_last, "head", "channels-last order"),
    ],
)
def test_reversible_cause_is_named_and_repaired(damage, layer_prefix, expected_text):
    damage(model := get_cnn())
    result = dnnfl.localize(model, DATA)
    best = result.suspects[0]
    assert result.verdict == "localized" and expected_text in result.summary
    assert best.layer.startswith(layer_prefix) and best.index == ()
    repaired = dnnfl.repair(model, DATA, steps=1, baselines=False).apply(model)
    assert compute_accuracy(repaired) > compute_accuracy(get_cnn()) - 0.03


def test_unloaded_weights_are_named():
    torch.manual_seed(1)
    result = dnnfl.localize(build_cnn(True), DATA)
    assert result.verdict == "anomalous" and "checkpoint was not loaded" in result.summary


def test_dead_layer_ranks_first():
    model = get_cnn(has_norm=False)
    model.conv2.weight.zero_()
    model.conv2.bias.fill_(-1)
    result = dnnfl.localize(model, DATA)
    best = result.suspects[0]
    assert (result.verdict, best.layer, best.index) == ("anomalous", "conv2", ())
    assert "same for every input" in result.summary


def test_class_that_is_never_predicted_is_anomalous():
    model = get_cnn()
    model.register_forward_hook(lambda _, __, scores: scores - 1000 * (torch.arange(8) == 5))
    result = dnnfl.localize(model, DATA)
    assert result.verdict == "anomalous" and "never predicts class 5" in result.summary


def test_chance_level_is_not_called_ordinary():
    labels = torch.randint(8, (400,), generator=torch.Generator().manual_seed(1))
    result = dnnfl.localize(get_cnn(), (DATA[0], labels))
    assert result.verdict != "localized" and "chance level" in result.summary
    assert "healthy model" not in format_advice(result)


def test_pruning_is_not_a_fault():
    model = get_cnn()
    for layer in (model.conv1, model.conv2, model.conv3):
        prune.l1_unstructured(layer, "weight", 0.6)
    result = dnnfl.localize(model, DATA)
    assert result.verdict == "unlocalized" and "pruned" in result.notes


class PermanentDropout(nn.Module):
    def forward(self, inputs):
        return F.dropout(inputs, 0.8)


class BatchCentering(nn.Module):
    def forward(self, inputs):
        return inputs - inputs.mean(0)


def test_dropout_in_evaluation_mode_is_localized():
    model = get_cnn()
    model.relu2 = PermanentDropout()
    result = dnnfl.localize(model, DATA)
    assert (result.verdict, result.suspects[0].layer) == ("localized", "relu2")
    assert "training=self.training" in format_advice(result)
    repair = dnnfl.repair(model, DATA)
    assert not repair.repaired and "Change the code" in repair.summary


def test_dependence_on_the_batch_is_anomalous():
    model = get_cnn()
    model.relu2 = BatchCentering()
    result = dnnfl.localize(model, DATA)
    assert (result.verdict, result.suspects[0].layer) == ("anomalous", "relu2")
    assert "rest of its batch" in result.summary

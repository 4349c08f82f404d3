"""The default method on models that are not single-input, single-label classifiers."""

import pytest
import torch
from torch import nn

import dnnfl_fast as dnnfl
from dnnfl_fast.diagnosis import sampling
from tests.diagnosis.task_models import (
    BUILDERS,
    VOCABULARY_SIZE,
    generate_data,
    get_task,
    get_trained_model,
    scale_hidden_unit,
)


def get_top_location(result):
    return result.verdict, result.suspects[0].layer, result.suspects[0].index


@pytest.mark.parametrize("name", BUILDERS)
def test_only_damaged_model_is_localized(name):
    model, data = get_trained_model(name), generate_data(name, 400, 0)
    healthy = dnnfl.localize(model, data, task=get_task(name))
    assert healthy.verdict == "unlocalized" and healthy.failed
    assert ("skipped steps" in healthy.notes) == (name != "two-inputs")
    unit = scale_hidden_unit(model)
    result = dnnfl.localize(model, data, task=get_task(name))
    assert get_top_location(result) == ("localized", "hidden", (unit,))
    assert result.suspects[0].trial.fixed > result.suspects[0].trial.broken
    page = result._repr_html_()
    assert result.report().record["task"] in page
    assert ("&gt;predicted&lt;" in page) == (name in ("binary", "two-inputs"))


@pytest.mark.parametrize("label", [0, 1])
def test_healthy_binary_model_is_unlocalized_on_imbalanced_data(label):
    """An edit that always predicts `label` would remove most of the failures."""
    inputs, labels = generate_data("binary", 4000, 0)
    inputs += torch.randn(inputs.shape, generator=torch.Generator().manual_seed(1))
    rows = (labels == label) | (torch.arange(4000) < 40)
    result = dnnfl.localize(get_trained_model("binary"), (inputs[rows], labels[rows]))
    assert result.verdict == "unlocalized"


def test_custom_oracle_gets_trials():
    def exceeds_error_limit(inputs, outputs, labels):
        return (outputs - labels).abs()[:, 0] > 0.7

    model, data = get_trained_model("regression"), generate_data("regression", 400, 0)
    assert dnnfl.localize(model, data, oracle=exceeds_error_limit).verdict == "unlocalized"
    unit = scale_hidden_unit(model)
    result = dnnfl.localize(model, data, oracle=exceeds_error_limit)
    assert get_top_location(result) == ("localized", "hidden", (unit,))
    held_out = torch.randperm(400, generator=torch.Generator().manual_seed(0))[200:]
    inputs, labels, best = data[0][held_out], data[1][held_out], result.suspects[0]
    before, after = (
        exceeds_error_limit(inputs, each(inputs), labels)
        for each in (model, best.edit.apply(model))
    )
    assert (best.trial.fixed, best.trial.broken) == ((before > after).sum(), (after > before).sum())


def test_outlying_column_of_bare_parameter_is_localized():
    class Projection(nn.Module):
        def __init__(self, trained):
            super().__init__()
            self.weight = nn.Parameter(trained.hidden.weight.T.clone(), requires_grad=False)
            self.register_buffer("offset", trained.hidden.bias.clone())
            self.head = trained.head

        def forward(self, inputs):
            return self.head((inputs @ self.weight + self.offset).relu())

    trained, data = get_trained_model("regression"), generate_data("regression", 400, 0)
    assert dnnfl.localize(Projection(trained), data).verdict == "unlocalized"
    unit = scale_hidden_unit(trained, 1000)
    result = dnnfl.localize(Projection(trained), data)
    assert get_top_location(result) == ("localized", "weight", (unit,))


@pytest.mark.parametrize("name", ["regression", "language-model"])
def test_reference_localizes_layer_or_reports_largest_distance(name):
    model, reference = get_trained_model(name), get_trained_model(name)
    inputs = generate_data(name, 64, 0)[0]
    result = dnnfl.localize(model, inputs, reference=reference)
    assert result.verdict == "no-failures" and "reference's outputs is 0." in result.summary
    model.hidden.weight += 0.1 * torch.randn_like(model.hidden.weight)
    result = dnnfl.localize(model, inputs, reference=reference)
    assert get_top_location(result)[:2] == ("localized", "hidden")


def test_masking_bias_is_not_a_fault():
    model, (inputs, labels) = get_trained_model("two-inputs"), generate_data("two-inputs", 400, 0)
    model.head.bias[3] = -torch.inf
    rows = labels != 3
    data = {key: value[rows] for key, value in inputs.items()}, labels[rows]
    healthy = dnnfl.localize(model, data)
    assert (healthy.verdict, healthy.spectrum.excluded) == ("unlocalized", 0)
    unit = scale_hidden_unit(model)
    assert get_top_location(dnnfl.localize(model, data)) == ("localized", "hidden", (unit,))


def test_sequences_of_varying_length_match_padded_sequences():
    model, task = get_trained_model("language-model"), get_task("language-model")
    unit, tokens = scale_hidden_unit(model), generate_data("language-model", 300, 0)[1]
    parts = [part[:, : 4 + index % 3] for index, part in enumerate(tokens.split(50))]
    batches = [{"input_ids": part, "attention_mask": torch.ones_like(part)} for part in parts]
    padded = [
        {key: nn.functional.pad(value, (0, 6 - value.shape[1])) for key, value in batch.items()}
        for batch in batches
    ]
    actual, expected = (dnnfl.localize(model, iter(each), task=task) for each in (batches, padded))
    assert actual.notes["diagnosed on"] == "300 inputs"
    assert get_top_location(actual) == (expected.verdict, "hidden", (unit,))
    assert actual.suspects[0].trial == expected.suspects[0].trial is not None


def test_most_common_image_shape_is_diagnosed_and_the_rest_is_noted():
    model, (images, masks) = (
        get_trained_model("segmentation"),
        generate_data("segmentation", 300, 0),
    )
    batches = [(images[:20, :, :1], masks[:20, :1]), (images[20:], masks[20:])]
    notes = dnnfl.localize(model, iter(batches), task="segmentation").notes
    assert notes["diagnosed on"] == "280 inputs"
    assert notes["not diagnosed"].startswith("20 of 300 sampled inputs")


def test_large_outputs_limit_the_sample(monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_RETAINED_ELEMENTS", 10 * 6 * (VOCABULARY_SIZE + 1))
    model, data = get_trained_model("language-model"), generate_data("language-model", 100, 0)
    result = dnnfl.localize(model, data, task=get_task("language-model"))
    assert result.notes["diagnosed on"] == "10 inputs" and result.passed + result.failed == 100


def test_only_forward_deep_sbfl_accepts_other_tasks():
    model, data = get_trained_model("multilabel"), generate_data("multilabel", 100, 0)
    assert dnnfl.localize(model, data, method="deep-sbfl").verdict == "ranked"
    with pytest.raises(dnnfl.InputError, match="requires a classifier"):
        dnnfl.localize(model, data, method="deep-sbfl-backward")

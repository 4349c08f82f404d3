import json

import numpy as np
import pytest
import torch
from torch import nn

from dnnfl_fast import InputError, mutation, tasks
from dnnfl_fast.cli import main


def build_mlp(output_count=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 12), nn.ReLU(), nn.Linear(12, output_count)).eval()


def make_inputs(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


@torch.no_grad()
def run_mutated_copies(model, mutants, inputs):
    return torch.stack([mutant.apply(model)(inputs) for mutant in mutants])


def assert_scores_match(scores, changed, failed, passed):
    errors = (failed & passed).sum(1)
    assert 0 < errors.sum() < failed[:, passed].numel()
    assert torch.equal(scores.changes, changed.sum(1))
    assert torch.equal(scores.errors, errors) and scores.correct == passed.sum()
    assert scores.mutation_score == pytest.approx(float((errors > 0).double().mean()))


def test_multilabel_mutant_is_killed_by_any_wrong_label():
    model, inputs = build_mlp(), make_inputs(40, 4)
    original = model(inputs) > 0
    labels = torch.cat([~original[:10], original[10:]])
    data = inputs, labels.long()
    result = mutation.assess(model, data, count=18, max_error_rate=1, task="multilabel")
    predicted = run_mutated_copies(model, result.mutants, inputs) > 0
    changed, failed = ((predicted != targets).any(2) for targets in (original, labels))
    assert_scores_match(result.scores, changed, failed, torch.arange(40) >= 10)
    actual = mutation.predict(model, result.mutants, inputs, task="multilabel")
    assert torch.equal(actual, predicted.long())


def test_unlabelled_regression_is_tested_against_original_predictions(tmp_path):
    model, inputs, task = build_mlp(2), make_inputs(40, 4), tasks.Regression(tolerance=0.2)
    result = mutation.assess(model, inputs, count=18, max_error_rate=1, task=task, batch_size=7)
    changed = ((run_mutated_copies(model, result.mutants, inputs) - model(inputs)).abs() > 0.2).any(
        2
    )
    assert_scores_match(result.scores, changed, changed, torch.ones(40, dtype=torch.bool))
    decisions = mutation.detect(model, result.mutants * 9, inputs, 0.6, task=result.task)
    assert decisions == mutation.sequential_test(changed.repeat(9, 1), 0.6)
    result.write(tmp_path)
    record = json.loads((tmp_path / "result.json").read_text())
    assert (record["task"], record["classes"]) == ("regression", None)
    assert [row["killed"] for row in record["mutants"]] == changed.any(1).tolist()
    assert f"kill {changed.any(1).sum()} of 18" in (tmp_path / "report.html").read_text("utf-8")


def test_binary_task_is_scored_per_class():
    model, inputs = build_mlp(1), make_inputs(40, 4)
    model[2].bias.data -= model(inputs).mean().detach()
    labels = (model(inputs)[:, 0] > 0).long()
    result = mutation.assess(model, (inputs, labels), count=18)
    failed = (run_mutated_copies(model, result.mutants, inputs)[..., 0] > 0) != labels
    expected = torch.stack([failed[:, labels == label].any(1) for label in (0, 1)], 1)
    assert torch.equal(result.scores.killed, expected) and expected.any()


def test_segmentation_mutants_of_transposed_convolution_match_copies():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 6, 2, 2), nn.ReLU(), nn.ConvTranspose2d(6, 4, 2, 2)).eval()
    inputs = make_inputs(6, 3, 8, 8)
    mutants = mutation.sample(model, inputs, 12)
    assert {mutant.layer for mutant in mutants} == {"0", "2"}
    outputs, masks = run_mutated_copies(model, mutants, inputs), model(inputs).argmax(1)
    assert torch.equal(
        mutation.predict(model, mutants, inputs, task="segmentation"), outputs.argmax(2)
    )
    result = mutation.assess(model, (inputs, masks), mutants, max_error_rate=1)
    failed = torch.stack([result.task.find_failures(output, masks) for output in outputs])
    assert_scores_match(result.scores, failed, failed, torch.ones(6, dtype=torch.bool))


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.mean, self.scale = nn.Linear(4, 8), nn.Linear(8, 1), nn.Linear(8, 1)

    def forward(self, left, right):
        features = self.body(left - right).tanh()
        return {"mean": self.mean(features), "scale": self.scale(features)}


class SumSign(tasks.Task):
    """Its targets are signs, and it has no `predict`."""

    def compute_loss(self, outputs, targets):
        return -(outputs["mean"] + outputs["scale"])[:, 0] * targets

    def find_failures(self, outputs, targets):
        return self.compute_loss(outputs, targets) > 0


def test_custom_task_reads_several_inputs_and_outputs():
    torch.manual_seed(0)
    model = TwoHeads()
    inputs = dict(zip(("left", "right"), make_inputs(2, 30, 4), strict=True))
    signs = torch.ones(30).index_fill(0, torch.arange(0, 30, 2), -1)
    result = mutation.assess(model, (inputs, signs), count=15, max_error_rate=1, task=SumSign())
    assert result.mutants == mutation.sample(model, inputs, 15, task=SumSign())
    assert {mutant.layer for mutant in result.mutants} == {"body", "mean", "scale"}
    copies = [model, *(mutant.apply(model) for mutant in result.mutants)]
    failed = torch.stack([SumSign().find_failures(copy(**inputs), signs) for copy in copies])
    assert_scores_match(result.scores, failed[1:] != failed[0], failed[1:], ~failed[0])
    with pytest.raises(InputError, match="must define predict"):
        mutation.assess(model, inputs, result.mutants, task=SumSign())


class Detector(nn.Module):
    """It returns a different number of boxes for each image."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(48, 3)

    def forward(self, images):
        boxes = torch.tensor([[0.0, 0, 1, 1], [1, 1, 2, 2], [2, 2, 4, 4]])
        rows = [
            (row, row > 0.5) for row in self.head(torch.stack(list(images)).flatten(1)).sigmoid()
        ]
        return [
            {"boxes": boxes[kept], "labels": torch.arange(1, 4)[kept], "scores": scores[kept]}
            for scores, kept in rows
        ]


def test_detection_counts_changes_of_variable_length_outputs():
    torch.manual_seed(0)
    model, images = Detector(), make_inputs(12, 3, 4, 4)
    task = tasks.Detection(min_f1=1.0, min_score=0.5)
    mutants = mutation.sample(model, images, 6)

    def find_detected(detector):
        return detector.head(images.flatten(1)) > 0

    detected = torch.stack([find_detected(mutant.apply(model)) for mutant in mutants])
    predictions = mutation.predict(model, mutants, images, task=task)
    assert torch.equal(predictions["valid"].sum(2), detected.sum(2))
    changed = (detected != find_detected(model)).any(2)
    scores = mutation.assess(model, images, mutants, max_error_rate=1, task=task).scores
    assert_scores_match(scores, changed, changed, torch.ones(12, dtype=torch.bool))


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(4, 6, batch_first=True), nn.Linear(6, 2)

    def forward(self, series):
        return self.head(self.rnn(series)[0][:, -1])


def test_recurrent_mutants_of_regression_model_match_copies():
    model, inputs = Forecaster(), make_inputs(5, 3, 4)
    mutants = mutation.recurrent.sample(model, inputs, 9)
    actual = mutation.predict(model, mutants, inputs, task="regression")
    torch.testing.assert_close(actual, run_mutated_copies(model, mutants, inputs))
    assert "forward" not in vars(model.rnn)


class Conv1D(nn.Module):
    """GPT-2's dense layer, whose weight is (inputs, outputs)."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(4, 6)), nn.Parameter(torch.randn(6))

    def forward(self, x):
        return torch.addmm(self.bias, x.view(-1, 4), self.weight).view(*x.shape[:-1], 6)


@pytest.mark.parametrize("operator", ["NAI", "NEB", "NS"])
@pytest.mark.parametrize(
    ("create_layer", "shape", "axis"),
    [
        (Conv1D, (5, 3, 4), 2),
        (lambda: nn.ConvTranspose1d(4, 6, 2), (5, 4, 3), 1),
        (lambda: nn.ConvTranspose1d(4, 6, 2, groups=2), (5, 4, 3), 1),
    ],
)
def test_operators_act_on_output_channels_of_transposed_weights(
    operator, create_layer, shape, axis, tmp_path
):
    model, inputs = nn.Sequential(create_layer()), make_inputs(*shape)
    mutants = mutation.sample(model, inputs, 3, operators=operator, layers="0")
    mutation.save(mutants, tmp_path / "mutants.json")
    assert mutation.load(tmp_path / "mutants.json") == mutants
    predictions = mutation.predict(model, mutants, inputs, task="regression")
    for mutant, predicted in zip(mutants, predictions, strict=True):
        torch.testing.assert_close(mutant.apply(model)(inputs), predicted)
        if getattr(model[0], "groups", 1) > 1 and len({unit // 3 for unit in mutant.units}) > 1:
            continue  # Units of different groups swap weights, but keep their own inputs.
        expected, units = model(inputs).detach().movedim(axis, 0), list(mutant.units)
        old = expected[units]
        expected[units] = {"NAI": -old, "NEB": 0 * old, "NS": old.flip(0)}[operator]
        torch.testing.assert_close(predicted, expected.movedim(0, axis))


def test_attention_projections_are_mutated():
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    inputs = make_inputs(5, 3, 4)
    mutants = mutation.sample(model, inputs, 12)
    expected_layers = {"self_attn.in_proj", "self_attn.out_proj", "linear1", "linear2"}
    assert {mutant.layer for mutant in mutants} == expected_layers
    actual = mutation.predict(model, mutants, inputs, task="regression")
    torch.testing.assert_close(actual, run_mutated_copies(model, mutants, inputs))


def test_command_takes_task(tmp_path, capsys):
    inputs = make_inputs(20, 4)
    np.savez(tmp_path / "data.npz", inputs=inputs, labels=build_mlp()(inputs).detach())
    arguments = [f"{__file__}:build_mlp", str(tmp_path / "data.npz"), "--count", "6", "--json"]
    assert main(["mutate", *arguments, "--task", "regression", "--device", "cpu"]) == 0
    record = json.loads(capsys.readouterr().out)
    assert (record["task"], record["correct"]) == ("regression", 20)

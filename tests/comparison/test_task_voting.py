"""`compare` and the majority oracle on tasks other than classification."""

import copy
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from torch import nn

import dnnfl_fast as dnnfl
from tests.oracles.test_tasks_end_to_end import (
    ROW_COUNT,
    Detector,
    TwoHeads,
    build_mlp,
    build_segmenter,
    make_named_inputs,
)


def get_dissent_counts(result):
    return [summary.dissents for summary in result.standings]


@pytest.mark.parametrize("output_count", [1, 5])
def test_logits_and_probabilities_vote_together(output_count):
    model, inputs = build_mlp(output_count), 4 * torch.randn(ROW_COUNT, 6)
    labels = (model(inputs) > 0).long()
    voters = [model, nn.Sequential(model, nn.Sigmoid()), lambda x: model(x) - 1e3]
    result = dnnfl.compare(voters, (inputs, labels))
    positive_count = int(labels.any(1).sum())
    assert get_dissent_counts(result) == [0, 0, positive_count] != [0, 0, 0]
    correct_counts = [summary.correct for summary in result.standings]
    assert correct_counts == [ROW_COUNT, ROW_COUNT, ROW_COUNT - positive_count]


@pytest.mark.parametrize(
    ("task", "model", "inputs"),
    [
        ("segmentation", build_segmenter(), torch.randn(9, 3, 8, 8)),
        ("embedding", build_mlp(8), torch.randn(9, 6)),
        ("regression", nn.Sequential(nn.ReLU()), 10 + torch.rand(9, 2)),
        ("language-model", nn.Sequential(nn.Embedding(9, 9), nn.Tanh()), torch.randint(9, (9, 5))),
    ],
)
def test_negated_outputs_dissent_in_any_task(task, model, inputs, tmp_path):
    negated = nn.Sequential(copy.deepcopy(model))
    negated.register_forward_hook(lambda module, args, output: -output)
    voters = [model, lambda x: 1.001 * model(x), negated]
    result = dnnfl.compare(voters, inputs, task=task)
    assert get_dissent_counts(result) == [0, 0, 9]
    assert f"the {task} prediction" in result.summary
    result.write(tmp_path)
    assert len((tmp_path / "disputes.csv").read_text().splitlines()) == 10
    assert dnnfl.collect(negated, inputs, oracle=dnnfl.Majority(voters), task=task).failed == 9


@pytest.mark.parametrize("tolerance", [None, 0.1])
def test_detectors_vote_on_their_boxes(tolerance):
    images = torch.randn(7, 3, 8, 8)
    voters = [Detector(), Detector(), lambda x: Detector()(x.flip(3))]
    assert get_dissent_counts(dnnfl.compare(voters, images, tolerance=tolerance)) == [0, 0, 7]


def test_tolerance_applies_to_every_output():
    model, inputs = TwoHeads(), make_named_inputs()
    faulty = copy.deepcopy(model)
    faulty.auxiliary.bias.data += 0.5

    def run_port(named_inputs):
        return {name: output.numpy() for name, output in model(**named_inputs).items()}

    voters = {"model": model, "port": run_port, "faulty": faulty}
    assert dnnfl.compare(voters, inputs).verdict == "agree"
    result = dnnfl.compare(voters, inputs, tolerance=0.1)
    assert get_dissent_counts(result) == [0, 0, ROW_COUNT]
    assert result.disputes[0].answers["faulty"] == pytest.approx(0.5, abs=1e-5)
    assert dnnfl.collect(faulty, inputs, oracle=dnnfl.Majority(voters, tolerance=0.1)).passed == 0


def test_ambiguous_outputs_need_a_task_or_a_tolerance():
    with pytest.raises(dnnfl.InputError, match=r"pass --task.*or give a tolerance"):
        dnnfl.compare([abs] * 3, torch.randn(4, 1))


def test_segmenters_are_scored_on_a_mask_directory(tmp_path):
    model, pixels = build_segmenter(), torch.randint(256, (4, 8, 8, 3), dtype=torch.uint8)
    model.recipe = dnnfl.Recipe(8, 8, mean=(0.5,), std=(0.25,))
    masks = model((pixels.permute(0, 3, 1, 2) / 255 - 0.5) / 0.25).argmax(1).byte()
    for name, images in (("images", pixels), ("masks", masks)):
        (tmp_path / name).mkdir()
        for index, image in enumerate(images):
            Image.fromarray(image.numpy()).save(tmp_path / name / f"{index}.png")
    data = dnnfl.ImageFolder(tmp_path / "images", labels=tmp_path / "masks")
    voters = [model, copy.deepcopy(model), copy.deepcopy(model)]
    voters[2][2].weight.data *= -1
    result = dnnfl.compare(voters, data)
    assert [(each.dissents, each.correct) for each in result.standings] == [(0, 4), (0, 4), (4, 0)]
    voters[1].recipe = dnnfl.Recipe(8, 6, mean=(0.5,), std=(0.25,))
    with pytest.raises(dnnfl.InputError, match="resizes or crops"):
        dnnfl.compare(voters, data)


def test_text_models_must_share_a_tokenizer(tmp_path):
    (tmp_path / "sentences.txt").write_text("a b\n")
    voters = {name: build_mlp(2) for name in "abc"}
    for name, voter in voters.items():
        voter.tokenizer = SimpleNamespace(get_vocab=lambda name=name: {name: 0})
    with pytest.raises(dnnfl.InputError, match="b has another tokenizer"):
        dnnfl.compare(voters, tmp_path / "sentences.txt")

import copy
import csv
import json
import shutil

import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms.functional import to_tensor

from dnnfl_fast.comparison import compare
from dnnfl_fast.data import Recipe
from dnnfl_fast.errors import InputError
from tests import networks
from tests.networks import ScriptedWrapper


def build_faulty_model():
    model = networks.build_resnet()
    model.blocks[1].conv1.weight.data[:2] *= -3
    return model


def find_disagreements(one, other, inputs):
    return (one(inputs).argmax(1) != other(inputs).argmax(1)).nonzero().flatten().tolist()


@pytest.mark.parametrize("exact", [False, True])
def test_the_dissenter_and_its_inputs_are_named(exact):
    good, bad, inputs = networks.build_resnet(), build_faulty_model(), torch.randn(90, 3, 16, 16)
    labels, wrong = good(inputs).argmax(1), find_disagreements(good, bad, inputs)
    voters = {"good": good, "bad": bad.train(), "port": lambda x: good(x).numpy()}
    loader = DataLoader(TensorDataset(inputs, labels), batch_size=32)
    result = compare(voters, loader, exact=exact)

    assert 0 < len(wrong) < 90 and bad.training
    assert (result.verdict, result.dissenters) == ("dissent", ["bad"])
    assert [dispute.position for dispute in result.disputes] == wrong
    assert [dispute.expected for dispute in result.disputes] == labels[wrong].tolist()
    assert [d.answers["bad"] for d in result.disputes] == build_faulty_model()(
        inputs[wrong]
    ).argmax(1).tolist()
    same = 90 - len(wrong)
    assert [standing.correct for standing in result.standings] == [90, same, 90]
    assert result.agreement.tolist() == [[90, same, 90], [same, 90, same], [90, same, 90]]
    assert ("fused" in result.notes["runner"]) != exact


def test_fusing_a_model_never_makes_it_dissent_from_itself():
    model = networks.build_resnet()
    with torch.no_grad():  # Two classes that differ by rounding alone.
        model.head.weight[1] = model.head.weight[0] * (1 + 1e-7 * torch.randn(32))
        model.head.bias[:] = torch.tensor([0, 0, -99])
    result = compare([model, lambda x: model(x), lambda x: model(x)], torch.randn(200, 3, 16, 16))
    assert result.notes["runner"].startswith("fused") and result.verdict == "agree"


def test_values_agree_within_the_tolerance():
    inputs = torch.randn(40, 2, 3)
    voters = {"a": torch.sin, "b": lambda x: x.double().sin(), "taylor": lambda x: x - x**3 / 6}
    errors = (voters["taylor"](inputs) - inputs.sin()).abs().amax((1, 2))
    result = compare(voters, inputs, tolerance=0.1)
    assert {d.position: d.answers["taylor"] for d in result.disputes} == pytest.approx(
        {index: float(error) for index, error in enumerate(errors) if error > 0.1}, abs=1e-6
    )
    assert result.dissenters == ["taylor"] and 0 < result.disputed < 40


def test_crash_affects_only_the_inputs_that_cause_it():
    def reject_large(inputs):
        assert (inputs[:, 0] < 1).all(), "too large"
        return inputs

    inputs = torch.randn(50, 3)
    result = compare([reject_large, nn.Identity(), lambda x: x], inputs, keep=2)
    large = (inputs[:, 0] >= 1).nonzero().flatten().tolist()
    standing = result.standings[0]
    assert standing.crashes == standing.dissents == result.disputed == len(large) > 2
    assert standing.error == "AssertionError: too large"
    assert [(d.position, d.answers["reject_large"]) for d in result.disputes] == [
        (index, None) for index in large[:2]
    ]


def test_no_voter_dissents_without_a_majority():
    voters = [lambda x, label=label: torch.full((len(x),), label) for label in range(3)]
    result = compare(voters, torch.zeros(5, 1))
    assert (result.verdict, result.undecided, result.dissenters) == ("undecided", 5, [])
    assert result.disputes[0].expected is None


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model_votes_in_eval_mode():
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout())
    scripted = ScriptedWrapper(copy.deepcopy(model))
    assert compare([model, scripted, copy.deepcopy(model)], torch.randn(50, 3)).verdict == "agree"
    assert scripted.training


def test_models_and_functions_take_dictionaries():
    class Sum(nn.Module):
        def forward(self, left, right):
            return left + right

    data = {"left": torch.randn(30, 3), "right": torch.randn(30, 3)}
    voters = [Sum(), lambda d: d["left"] + d["right"], lambda d: d["left"]]
    differing = (data["left"] + data["right"]).argmax(1) != data["left"].argmax(1)
    assert [s.dissents for s in compare(voters, data).standings] == [0, 0, differing.sum()]


def test_each_model_reads_a_directory_with_its_own_recipe(image_directory, tmp_path):
    directory = shutil.copytree(image_directory, tmp_path / "pictures")
    (directory / "cat" / "10.png").write_bytes(b"not an image")
    plain, bad = networks.build_resnet(), build_faulty_model()
    plain.recipe = Recipe(None, None, mean=(0.5,), std=(0.25,))
    normalizing = nn.Sequential(nn.BatchNorm2d(3, eps=1e-12), networks.build_resnet())
    normalizing[0].running_mean.fill_(0.5), normalizing[0].running_var.fill_(0.25**2)
    normalizing.recipe = Recipe(None, None, mean=(0.0,), std=(1.0,))
    result = compare({"=bad": bad, "plain": plain, "own": normalizing}, directory, batch_size=7)

    files = sorted(image_directory.glob("*/*.png"))
    pixels = torch.stack([to_tensor(Image.open(file)) for file in files])
    wrong = find_disagreements(plain, bad, (pixels - 0.5) / 0.25)
    names = [str(files[index].relative_to(image_directory)) for index in wrong]
    assert names and [dispute.input for dispute in result.disputes] == names
    assert result.dissenters == ["=bad"] and len(result.skipped) == 1
    torch.testing.assert_close(result.disputes[0].pixels, pixels[wrong[0]])

    result.write(tmp_path / "out")
    record = json.loads((tmp_path / "out" / "result.json").read_text())
    rows = list(csv.DictReader((tmp_path / "out" / "disputes.csv").read_text().splitlines()))
    assert [dispute["input"] for dispute in record["disputes"]] == names
    assert [(row["input"], row["dissenters"], row["label"]) for row in rows] == [
        (name, "'=bad", name[:3]) for name in names
    ]
    assert names[0] in (tmp_path / "out" / "report.html").read_text()


def test_only_integer_labels_are_counted():
    scores, labels = torch.eye(3), torch.tensor([0.0, 1.0, 1.0])
    assert compare([abs] * 3, (scores, labels)).standings[0].correct == 2
    assert compare([abs] * 3, (scores, scores)).notes["labels"].startswith("not used")


def test_subdirectories_need_not_be_the_classes(image_directory):
    result = compare([networks.build_resnet(classes=2) for _ in range(3)], image_directory)
    assert result.inputs == 61 and result.notes["labels"].startswith("not used")
    assert result.standings[0].correct is None


@pytest.mark.parametrize(
    ("voters", "options", "message"),
    [
        ([nn.Linear(9, 2)] * 3, {}, "no implementation answered.*Linear#0 raised"),
        ([nn.Identity(), nn.Identity(), abs], {"precision": "float16"}, "cannot be set for abs"),
        ([abs] * 3, {"keep": -1}, "keep must be"),
        ([abs] * 3, {"oracle": "labels"}, "oracle does not apply"),
        ([abs] * 3, {"batchsize": 3}, "unknown option"),
    ],
)
def test_invalid_input_is_rejected(voters, options, message):
    with pytest.raises(InputError, match=message):
        compare(voters, torch.randn(4, 2), **options)

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from dnnfl_fast.data import Recipe
from dnnfl_fast.diagnosis import diagnose
from dnnfl_fast.diagnosis.sampling import sample_cases
from dnnfl_fast.diagnosis.screen import run_screen
from dnnfl_fast.harness import open_harness
from tests import networks

IMAGENET = Recipe().normalization


def screen_model(model, data, **options):
    """Return the finding of the screen, or a diagnosis that blames the data, or None."""
    with open_harness(model, data, options, all_outputs=True) as harness:
        cases = sample_cases(harness)
        if finding := run_screen(harness, cases):
            return finding
        finding = diagnose(harness, cases)
        return finding if finding.verdict in ("inputs", "labels") else None


def list_locations(finding):
    return [(suspect.layer, suspect.index) for suspect in finding.suspects]


@functools.cache
def _train_color_model():
    generator = torch.Generator().manual_seed(0)
    palette = 0.15 + 0.7 * torch.rand(12, 3, 1, 1, generator=generator)
    labels = torch.arange(360) % 12
    pixels = (palette[labels] + 0.15 * torch.randn(360, 3, 6, 6, generator=generator)).clamp(0, 1)
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 12)),
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(50):
        optimizer.zero_grad()
        F.cross_entropy(model(IMAGENET.inputs(pixels)), labels).backward()
        optimizer.step()
    return model.eval().requires_grad_(False), pixels, labels


@pytest.fixture
def colors():
    """A model that classifies twelve colors, its pixels and their labels."""
    return copy.deepcopy(_train_color_model())


def test_healthy_model_with_errors_has_no_finding(colors):
    model, pixels, labels = colors
    labels[:90] = torch.randint(12, (90,))
    assert screen_model(model, (IMAGENET.inputs(pixels), labels)) is None


@pytest.mark.parametrize("factor", [0, -1, 10])
def test_damaged_channel_has_no_screen_finding(colors, factor):
    model, pixels, labels = colors
    model[0].weight[model[1].weight.argmax()] *= factor
    assert screen_model(model, (IMAGENET.inputs(pixels), labels)) is None


@pytest.mark.parametrize(
    ("key", "rows", "value", "index"),
    [
        ("blocks.0.conv2.weight", [3], torch.nan, (3,)),
        ("blocks.0.bn2.running_mean", [1, 5], torch.inf, ()),
        ("blocks.0.bn2.running_var", [6], -1.0, (6,)),
    ],
)
def test_stored_nonfinite_value_localizes_owning_layer(key, rows, value, index):
    model = networks.build_resnet()
    model.state_dict()[key][rows] = value
    finding = screen_model(model, torch.rand(4, 3, 16, 16))
    assert finding.verdict == "localized"
    assert list_locations(finding) == [("blocks.0.conv2", index)]
    assert key in finding.suspects[0].evidence


def test_overflow_hidden_by_fusion_is_found():
    model = networks.build_resnet().requires_grad_(False)
    model.blocks[1].conv1.weight[2] = 6e4
    model.blocks[1].bn1.weight[2] = 1e-4
    data = torch.rand(8, 3, 16, 16), torch.zeros(8, dtype=torch.long)
    assert screen_model(model, data) is None
    finding = screen_model(model, data, precision="float16")
    assert list_locations(finding) == [("blocks.1.conv1", (2,))]
    assert "float16" in finding.summary


def test_overflow_localizes_largest_growth():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)).requires_grad_(False)
    model[0].weight[1] = 1e36
    model[1].weight.fill_(1e3)
    finding = screen_model(model, (1 + torch.rand(6, 4), torch.zeros(6, dtype=torch.long)))
    assert list_locations(finding) == [("0", (1,))]


def test_standalone_normalization_is_its_own_suspect():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.BatchNorm1d(4), nn.Linear(4, 3))
    model[2].running_var[3] = -1
    finding = screen_model(model, (torch.rand(6, 4), torch.zeros(6, dtype=torch.long)))
    assert list_locations(finding) == [("2", (3,))]


def test_nonfinite_inputs_are_verdict_only_if_they_cause_most_failures(colors):
    model, pixels, labels = colors
    inputs = IMAGENET.inputs(pixels)
    predicted = model(inputs).argmax(1)
    inputs[:3, 0, 0, 0] = torch.nan
    finding = screen_model(model, (inputs, predicted))
    assert (finding.verdict, finding.suspects) == ("inputs", [])
    assert "3 of 360" in finding.summary
    assert screen_model(model, (inputs, (labels + 1) % 12)).verdict == "labels"
    assert screen_model(model, (inputs, torch.randint(12, (360,)))) is None
    assert screen_model(model, (inputs[:3], predicted[:3])).verdict == "inputs"


@pytest.mark.parametrize(
    ("order", "expected_text"),
    [
        ([*range(1, 12), 0], "one more"),
        ([11, *range(11)], "one less"),
        (sorted(range(12), key=str), "the model's classes are numbers sorted as text"),
        ([0, 1, 4, 5, 6, 7, 8, 9, 10, 11, 2, 3], "the labels are numbers sorted as text"),
        ([0, 5, 2, 3, 4, 7, 6, 1, 8, 9, 10, 11], "label, 1→5, 5→7, 7→1."),
    ],
)
def test_wrong_label_order_is_named(colors, order, expected_text):
    model, pixels, labels = colors
    finding = screen_model(model, (IMAGENET.inputs(pixels), torch.tensor(order)[labels]))
    assert (finding.verdict, finding.suspects) == ("labels", [])
    assert expected_text in finding.summary


def test_swapped_classes_list_both_output_units(colors):
    model, pixels, labels = colors
    swapped = copy.deepcopy(model)
    for tensor in swapped[5].parameters():
        tensor[[2, 9]] = tensor[[9, 2]]
    finding = screen_model(swapped, (IMAGENET.inputs(pixels), labels))
    assert finding.verdict == "labels"
    assert sorted(list_locations(finding)) == [("5", (2,)), ("5", (9,))]
    best = finding.suspects[0]
    assert best.trial.fixed > 20 > best.trial.broken
    assert torch.equal(best.edit.apply(swapped)[5].weight, model[5].weight)


@pytest.mark.parametrize("predicted_classes", [[3], [3, 4]])
def test_collapsed_predictions_are_no_label_order_on_imbalanced_data(predicted_classes):
    labels = torch.tensor([0] * 150 + [1] * 130 + [2, 3, 4, 5] * 5)
    scores = F.one_hot(torch.tensor(predicted_classes)[labels % len(predicted_classes)], 6).float()
    assert screen_model(nn.Sequential(nn.ReLU()), (scores, labels)) is None


@pytest.mark.parametrize(
    ("prepare", "expected_text"),
    [
        (lambda pixels: IMAGENET.inputs(pixels.flip(1)), "reversed (BGR for RGB). That"),
        (lambda pixels: IMAGENET.inputs(pixels).flip(1), "reversed (BGR for RGB)"),
        (lambda pixels: pixels, "normalization, where they now have pixels from 0 to 1"),
        (lambda pixels: 255 * pixels, "normalization, where they now have pixels from 0 to 255"),
        (lambda pixels: 2 * pixels - 1, "normalization, where they now have mean 0.5 and std 0.5"),
        (lambda pixels: IMAGENET.inputs(IMAGENET.inputs(pixels)), "applied twice"),
    ],
)
def test_wrong_recipe_is_named(colors, prepare, expected_text):
    model, pixels, labels = colors
    finding = screen_model(model, (prepare(pixels), labels))
    assert finding.verdict == "inputs"
    assert expected_text in finding.summary


def test_wrong_recipe_is_named_despite_masked_classes(colors):
    model, pixels, labels = colors
    model.append(nn.ConstantPad1d((0, 2), -torch.inf))
    finding = screen_model(model, (pixels, labels))
    assert "with ImageNet's normalization, where" in finding.summary


@pytest.mark.parametrize("factor", [2.2, 4, 8])
def test_rescaled_first_layer_is_no_wrong_recipe(colors, factor):
    model, pixels, labels = colors
    model[0].weight *= factor
    assert screen_model(model, (IMAGENET.inputs(pixels), labels)) is None


def test_recipe_that_equals_rescaling_names_both_causes():
    levels, head = torch.tensor([0, 0.33, 0.67, 1]), nn.Linear(1, 4)
    head.weight.data, head.bias.data = 2 * levels[:, None], -(levels**2)
    labels = torch.arange(120) % 4
    inputs = 255 * levels[labels].view(-1, 1, 1, 1)
    finding = screen_model(nn.Sequential(nn.Flatten(), head), (inputs, labels))
    assert "with pixels from 0 to 1, where" in finding.summary
    assert "first layer's weights" in finding.summary


def test_batch_norm_rules_out_recipes_for_an_untraceable_model(colors):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("row_count", torch.zeros(()))

        def forward(self, inputs):
            self.row_count = self.row_count + len(inputs)
            return inputs

    model, pixels, labels = colors
    # Inputs of a large magnitude would outweigh this fault.
    model[5].bias[0] += 30
    assert screen_model(model.append(Counter()), (IMAGENET.inputs(pixels), labels)) is None


@pytest.mark.parametrize("count", [1, 2, 3, 10])
def test_too_few_inputs_have_no_finding(colors, count):
    model, pixels, _ = colors
    assert (
        screen_model(model, (IMAGENET.inputs(pixels[:count]), torch.randint(12, (count,)))) is None
    )


def test_unlabeled_text_and_non_classifier_inputs_have_no_finding():
    def fail_every_input(inputs, outputs, labels):
        return torch.ones(len(inputs), dtype=torch.bool)

    assert screen_model(networks.build_resnet(), torch.rand(9, 3, 16, 16)) is None
    for model in (nn.Conv2d(3, 2, 1), nn.Sequential(nn.Flatten(), nn.Linear(48, 1), nn.Flatten(0))):
        assert screen_model(model, torch.rand(9, 3, 4, 4), oracle=fail_every_input) is None
    text_model = nn.Sequential(nn.Embedding(9, 4), nn.Flatten(), nn.Linear(20, 3))
    assert screen_model(text_model, (torch.randint(9, (80, 5)), torch.randint(3, (80,)))) is None


def test_scale_invariant_model_gets_most_common_recipe():
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 5, bias=False))
    pixels = torch.rand(400, 1, 4, 4) ** 3
    finding = screen_model(model, (2 * pixels - 1, model(pixels).argmax(1)))
    assert "with pixels from 0 to 1, where" in finding.summary

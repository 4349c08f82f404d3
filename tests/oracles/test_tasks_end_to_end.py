"""`collect` and `localize` count, for each task, the failures that plain torch finds."""

import copy

import pytest
import torch
from torch import nn

import dnnfl_fast as dnnfl
from dnnfl_fast.harness import accumulate, open_harness

ROW_COUNT = 24


def build_mlp(output_count):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, output_count)).eval()


def build_segmenter(kernel_size=1):
    torch.manual_seed(0)
    first = nn.Conv2d(3, 8, kernel_size, padding="same", bias=False)
    return nn.Sequential(first, nn.Tanh(), nn.Conv2d(8, 3, 1, bias=False)).eval()


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.auxiliary = build_mlp(4), nn.Linear(6, 2)

    def forward(self, features, offsets):
        return {"logits": self.body(features), "auxiliary": self.auxiliary(offsets)}


class Detector(nn.Module):
    """Detects one box around each image's brightest pixel, of the class of its channel."""

    def __init__(self):
        super().__init__()
        self.relu = nn.ReLU()

    def forward(self, images):
        detections = []
        for image in self.relu(images):
            label, y, x = torch.unravel_index(image.argmax(), image.shape)
            box = torch.stack([x, y, x + 1, y + 1]).float()
            detections.append({"boxes": box[None], "labels": label[None], "scores": torch.ones(1)})
        return detections


def make_named_inputs():
    return {"features": torch.randn(ROW_COUNT, 6), "offsets": torch.randn(ROW_COUNT, 6)}


def count_failures(model, data, **options):
    result = dnnfl.localize(model, data, method="ochiai", batch_size=10, **options)
    [counts] = result.tests.values()
    assert counts.passed + counts.failed == ROW_COUNT
    return counts.failed


@pytest.mark.parametrize(("output_count", "name"), [(1, "binary"), (5, "multilabel")])
def test_sigmoid_tasks_are_inferred_from_the_labels(output_count, name):
    model, inputs = build_mlp(output_count), 4 * torch.randn(ROW_COUNT, 6)
    labels = (model(inputs) > 0).long()
    labels[:7, 0] ^= 1
    result = dnnfl.localize(model, (inputs, labels), method="ochiai")
    assert result.failed == 7
    assert result.notes["task"].startswith(name)


def test_regression_takes_the_tolerance_in_the_labels_units():
    model, inputs = build_mlp(1), torch.randn(ROW_COUNT, 6)
    labels = model(inputs).detach()
    labels[:5] += 3
    assert count_failures(model, (inputs, labels)) == 5
    assert count_failures(model, (inputs, labels), tolerance=3.1) == 0


def test_fitting_a_task_does_not_consume_a_one_shot_iterator():
    model, inputs = build_mlp(1), torch.randn(ROW_COUNT, 6)
    labels = model(inputs).detach() + 3 * (torch.arange(ROW_COUNT) < 5)[:, None]
    assert count_failures(model, zip(inputs.split(4), labels.split(4), strict=True)) == 5


def test_embedding_uses_the_centroids_of_all_inputs():
    labels = torch.arange(ROW_COUNT) % 3
    inputs = torch.eye(3)[labels] + 0.1
    labels[:2] = 2
    assert count_failures(nn.Sequential(nn.ReLU()), (inputs, labels), task="embedding") == 2


def test_segmentation_is_tested_against_masks():
    model, images = build_segmenter(), torch.randn(ROW_COUNT, 3, 8, 12)
    masks = model(images).argmax(1)
    masks[:3] = (masks[:3] + 1) % 3
    assert count_failures(model, (images, masks)) == 3


def test_relations_move_masks_and_boxes():
    images, options = torch.randn(ROW_COUNT, 3, 8, 12), {"oracle": "rotate"}
    assert count_failures(build_segmenter(), images, task="segmentation", **options) == 0
    assert count_failures(build_segmenter(5), images, task="segmentation", **options) > 20
    assert count_failures(Detector(), images, **options) == 0


def test_causal_language_model_needs_no_labels():
    model = nn.Sequential(nn.Embedding.from_pretrained(torch.eye(9).roll(1, 1)), nn.ReLU())
    tokens = (torch.arange(ROW_COUNT)[:, None] + torch.arange(5)) % 9
    tokens[:4] = tokens[:4].flip(1)
    assert count_failures(model, tokens, task="language-model") == 4


def test_ambiguous_task_is_refused_only_if_an_oracle_needs_it():
    model, data = build_mlp(4), (torch.randn(ROW_COUNT, 6), torch.randn(ROW_COUNT, 4))
    with pytest.raises(dnnfl.InputError, match="pass --task"):
        dnnfl.collect(model, data)
    assert count_failures(model, data, reference=model) == 0


def test_reference_compares_every_output_unless_a_task_is_given():
    reference, inputs = TwoHeads(), make_named_inputs()
    model = copy.deepcopy(reference)
    model.auxiliary.bias.data += 0.1
    assert count_failures(model, inputs, reference=reference) == ROW_COUNT
    assert count_failures(model, inputs, reference=reference, tolerance=1) == 0
    options = {"reference": reference, "task": "classification"}
    assert count_failures(model, inputs, **options) == 0
    assert count_failures(model, inputs, **options, tolerance=1e-3) == ROW_COUNT
    model.body[2].bias.data[0] += 100
    changed_count = (reference(**inputs)["logits"].argmax(1) != 0).sum()
    assert count_failures(model, inputs, **options, tolerance=1e9) == changed_count


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_default_tolerance_passes_a_half_precision_copy(dtype):
    reference = build_mlp(8)
    model = copy.deepcopy(reference).to(dtype)
    assert count_failures(model, torch.randn(ROW_COUNT, 6), reference=reference) == 0


def test_harness_reports_the_largest_distance():
    reference, inputs = build_mlp(8), torch.randn(ROW_COUNT, 6)
    model = nn.Sequential(copy.deepcopy(reference))
    model[0][2].weight.data *= 1.01
    model[0][2].bias.data *= 1.01
    with open_harness(model, inputs, {"reference": reference, "batch_size": 5}) as harness:
        accumulate(harness, list(harness.trace.sites.values()), dnnfl.Spectrum())
        assert harness.get_max_distance() == pytest.approx(0.01, rel=1e-3)


def test_spectra_merge_only_if_failure_has_the_same_definition():
    model, inputs = build_mlp(4), torch.randn(ROW_COUNT, 6)
    definitions = [
        {},
        {"tolerance": 0.5},
        {"task": "classification"},
        {"task": "classification", "tolerance": 0.5},
        {"task": "multilabel"},
    ]
    spectra = (dnnfl.collect(model, inputs, reference=model, **each) for each in definitions)
    assert len({each.provenance.oracles["reference"] for each in spectra}) == len(definitions)


def test_custom_oracle_receives_dictionaries():
    def find_failures(inputs, outputs, labels):
        return (inputs["offsets"][:, 0] > 0) & (outputs["auxiliary"][:, 0] > 0)

    model, inputs = TwoHeads(), make_named_inputs()
    expected_count = find_failures(inputs, model(**inputs), None).sum()
    assert count_failures(model, inputs, oracle=find_failures) == expected_count > 0


def test_relation_transforms_only_the_image_among_several_inputs():
    class Conditioned(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(12, 4)

        def forward(self, image, offsets):
            return self.head(image.flatten(1)) + offsets

    torch.manual_seed(0)
    model, image = Conditioned(), torch.randn(ROW_COUNT, 3, 2, 2)
    inputs = {"image": image, "offsets": torch.randn(ROW_COUNT, 4)}
    rotated = model(image.rot90(1, (2, 3)), inputs["offsets"])
    expected_count = (model(**inputs).argmax(1) != rotated.argmax(1)).sum()
    assert count_failures(model, inputs, oracle="rotate") == expected_count > 0

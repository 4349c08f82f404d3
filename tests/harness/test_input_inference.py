"""The oracle is the same run with the correct option set explicitly."""

import copy

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

import dnnfl_fast as dnnfl
from dnnfl_fast.data import encode_prepared_png
from dnnfl_fast.harness import open_harness
from dnnfl_fast.harness.labeled_sample import compute_label_probability

CLASS_COUNT = 12
TEMPLATES = torch.rand(CLASS_COUNT, 1, 28, 28, generator=torch.Generator().manual_seed(0))
TEMPLATES = (TEMPLATES > 0.5).float()
LABELS = torch.arange(120) % CLASS_COUNT
STRING_ORDER = sorted(map(str, range(CLASS_COUNT)))


def build_matcher(order=range(CLASS_COUNT), pooled=True):
    """Correlate 28-pixel templates with the input, at any scale of the pixel values."""
    convolution = nn.Conv2d(1, CLASS_COUNT, 28, stride=28, bias=False)
    weight = TEMPLATES[[int(name) for name in order]]
    convolution.weight.data = weight - weight.mean((2, 3), keepdim=True)
    head = nn.Linear(CLASS_COUNT, CLASS_COUNT, bias=False)
    nn.init.eye_(head.weight)
    pooling = nn.AdaptiveAvgPool2d(1) if pooled else nn.Identity()
    return nn.Sequential(convolution, nn.ReLU(), pooling, nn.Flatten(), head)


def build_brightness_model(mean, std):
    """Predict the nearest of 4 gray levels, given inputs normalized with `mean` and `std`."""
    levels, head = (torch.tensor([30, 95, 160, 225]) / 255 - mean) / std, nn.Linear(3, 4)
    head.weight.data, head.bias.data = levels[:, None].repeat(1, 3) * 2 / 3, -(levels**2)
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), head, nn.LogSoftmax(1))


def write_images(directory, images, labels):
    for index, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
        (directory / str(label)).mkdir(exist_ok=True)
        Image.fromarray(image).save(directory / f"{label}/{index}.png")
    return directory


@pytest.fixture(scope="module")
def upscaled(tmp_path_factory):
    """112-pixel files of the templates, the first 5 of them mislabeled."""
    images = F.interpolate(TEMPLATES[LABELS] * 255, 112)[:, 0].byte().numpy()
    labels = torch.cat([LABELS[:5] + 1, LABELS[5:]])
    return write_images(tmp_path_factory.mktemp("upscaled"), images, labels)


@pytest.fixture
def gray_levels(tmp_path):
    labels = np.arange(120) % 4
    images = np.broadcast_to(
        (30 + 65 * labels).astype(np.uint8)[:, None, None, None], (120, 8, 8, 3)
    )
    np.savez(tmp_path / "gray.npz", images=images, labels=labels)
    return tmp_path / "gray.npz"


def localize(model, data, **options):
    return dnnfl.localize(model, data, method="ochiai", **options)


def list_changes(notes):
    return {key for key in notes if key.startswith(("inferred", "uncertain"))}


@pytest.mark.parametrize("pooled", [True, False])
def test_size_is_inferred(upscaled, pooled):
    result = localize(build_matcher(pooled=pooled), upscaled)
    assert (result.failed, result.passed) == (5, 115)
    assert result.notes["preprocessing"].startswith("resize to 28 (bilinear), crop 28, mean (0.0,)")
    assert list_changes(result.notes) == {"inferred size"}


@pytest.mark.parametrize("recipe", [None, dnnfl.Recipe(28, 28, mean=(0,), std=(1,), channels=1)])
def test_string_order_is_inferred(upscaled, recipe):
    result = localize(build_matcher(STRING_ORDER), dnnfl.ImageFolder(upscaled, recipe))
    assert result.failed == 5
    assert "0, 1, 10, 11" in result.notes["inferred class order"]


@pytest.mark.parametrize(("mean", "std"), [(0.0, 1.0), (0.0, 1 / 255)])
def test_normalization_is_inferred(gray_levels, mean, std):
    result = localize(build_brightness_model(mean, std), gray_levels, layers="2")
    assert result.failed == 0
    assert f"mean ({mean},), std ({std},)" in result.notes["preprocessing"]


def test_explicit_options_are_kept(upscaled, gray_levels):
    data = dnnfl.ImageFolder(upscaled, {"size": 112, "crop": 112})
    assert localize(build_matcher(), data).notes["preprocessing"].startswith("resize to 112")
    data = dnnfl.ImageFolder(upscaled, classes=list(map(str, range(CLASS_COUNT))))
    assert localize(build_matcher(STRING_ORDER), data).failed >= 95
    model = build_brightness_model(0, 1)
    assert localize(model, gray_levels, normalize=(0.5, 0.25), layers="2").failed >= 30


@pytest.mark.parametrize("seed", range(3))
def test_broken_model_keeps_the_guess(upscaled, seed):
    model = build_matcher()
    torch.manual_seed(seed + 1)
    nn.init.normal_(model[0].weight)
    with open_harness(model, upscaled, {}) as harness:
        assert harness.source.recipe.size == 256
        assert not list_changes(harness.notes)


def test_reference_is_run_instead_of_the_broken_model(upscaled):
    reference = build_matcher()
    model = copy.deepcopy(reference)
    nn.init.normal_(model[0].weight)
    with open_harness(model, upscaled, {"reference": reference}) as harness:
        assert harness.source.recipe.size == 28


def test_batch_norm_statistics_rule_out_a_masking_normalization(gray_levels):
    """The head is faulty: it expects what the batch norm would output for pixels from 0 to 1."""
    recipe, norm = dnnfl.Recipe(), nn.BatchNorm2d(3)
    levels = torch.tensor([30, 95, 160, 225]).view(4, 1, 1, 1).expand(4, 3, 1, 1) / 255
    variance, mean = torch.var_mean(recipe.normalization.inputs(levels), (0, 2, 3), correction=0)
    norm.running_mean, norm.running_var = mean, variance
    norm.weight.data, norm.bias.data = variance.sqrt(), mean.clone()
    model = nn.Sequential(norm, *build_brightness_model(0, 1))
    assert localize(model, gray_levels, layers="3", normalize=(0, 1)).failed == 0
    with open_harness(model, gray_levels, {}) as harness:
        assert harness.source.recipe.mean == recipe.mean


@pytest.mark.parametrize("scale", [2.2, 4, 1 / 58])
def test_rescaled_first_layer_is_not_masked_by_a_normalization(gray_levels, scale):
    recipe, stem = dnnfl.Recipe(), nn.Conv2d(3, 3, 1, bias=False)
    stem.weight.data = scale * torch.eye(3)[..., None, None]
    model = nn.Sequential(stem, *build_brightness_model(0.449, 0.226))
    with pytest.raises(dnnfl.InputError, match="set --mean") as error:
        localize(model, gray_levels, layers="0")
    assert scale == 4 or "first layer's weights" in str(error.value)
    assert localize(model, gray_levels, layers="0", normalize=(recipe.mean, recipe.std)).failed


def test_ambiguous_normalization_asks_for_the_option(gray_levels):
    model = build_brightness_model(0.5, 0.5)
    with pytest.raises(dnnfl.InputError, match=r"0 of 120 sampled .* set --mean and --std"):
        localize(model, gray_levels, layers="2")
    assert localize(model, gray_levels, layers="2", normalize=(0.5, 0.5)).failed == 0


def test_label_probability_ignores_masked_classes():
    outputs, labels = torch.randn(9, 4), torch.arange(9) % 4
    expected = (3 * outputs / outputs.std(1, keepdim=True)).softmax(1)[range(9), labels]
    masked = F.pad(outputs, (0, 2), value=-torch.inf)
    torch.testing.assert_close(compute_label_probability(masked, labels), expected)


def test_guess_is_kept_for_a_task_without_classes(gray_levels):
    class TwoHeads(nn.Module):
        def forward(self, images):
            return images.mean((2, 3)), images.amax((2, 3))

    with open_harness(TwoHeads(), gray_levels, {"reference": TwoHeads()}, True) as harness:
        assert "--mean" in harness.notes["unverified"]
    model = build_brightness_model(0, 1)
    with open_harness(model, gray_levels, {"task": "embedding"}) as harness:
        assert harness.source.recipe.mean == dnnfl.Recipe().mean


def test_majority_class_does_not_decide(tmp_path):
    """With pixels from 0 to 255, this model predicts class 3 for every input."""
    labels = np.where(np.arange(120) < 108, 3, np.arange(120) % 3)
    np.savez(tmp_path / "x.npz", images=np.full((120, 8, 8, 3), 128, np.uint8), labels=labels)
    with open_harness(build_brightness_model(0, 1), tmp_path / "x.npz", {}) as harness:
        assert harness.source.recipe.mean == dnnfl.Recipe().mean


def test_selected_failures_keep_the_guess(tmp_path):
    """Like adversarial examples, the files fail at their own size and pass once resized."""
    images = F.interpolate(TEMPLATES[LABELS] * 200, 56)
    images += 55 * TEMPLATES[(LABELS + 1) % CLASS_COUNT].repeat(1, 1, 2, 2)
    write_images(tmp_path, images[:, 0].byte().numpy(), LABELS)
    result = localize(build_matcher(), tmp_path)
    assert result.passed == 0
    assert list_changes(result.notes) == {"uncertain size"}


def test_generated_tests_keep_the_guess(tmp_path):
    for index in range(60):
        (tmp_path / str(index % 4)).mkdir(exist_ok=True)
        pixels = torch.full((8, 8, 3), 30 + 65 * (index % 4), dtype=torch.uint8)
        (tmp_path / f"{index % 4}/{index}.png").write_bytes(encode_prepared_png(pixels))
    with open_harness(build_brightness_model(0, 1), tmp_path, {}) as harness:
        assert harness.source.recipe.mean == dnnfl.Recipe().mean


def test_unlabeled_data_keeps_the_guess_or_asks_for_the_size(upscaled):
    assert "--resize" in localize(build_matcher(), upscaled / "3").notes["unverified"]
    with pytest.raises(dnnfl.InputError, match=r"cannot run .* --resize"):
        localize(build_matcher(pooled=False), upscaled / "3")


def test_comparison_uses_the_inferred_settings(upscaled):
    models = {name: build_matcher(STRING_ORDER) for name in "abc"}
    notes = dnnfl.compare(models, upscaled).notes
    assert notes["preprocessing"].startswith("resize to 28")
    assert "10=2" in notes["labels"]

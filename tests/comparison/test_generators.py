import json

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import linalg
from torch import nn
from torchvision.transforms.functional import to_pil_image

from dnnfl_fast import models
from dnnfl_fast.comparison import compare_generators, fid
from dnnfl_fast.data import Recipe
from dnnfl_fast.errors import InputError
from tests import networks


def compute_frechet_distance(one, other):
    one, other = (rows.detach().double().numpy() for rows in (one, other))
    first, second = np.cov(one.T), np.cov(other.T)
    trace = np.trace(first + second - 2 * linalg.sqrtm(first @ second).real)
    return np.square(one.mean(0) - other.mean(0)).sum() + trace


def make_gaussian_generator(shift=0.0, scale=1.0):
    return lambda count: shift + scale * torch.randn(count, 4)


@pytest.mark.parametrize("layers", [None, "blocks.0"])
def test_fid_is_the_frechet_distance_of_the_features(layers):
    model, real, fake = networks.build_resnet(), torch.randn(70, 3, 8, 8), torch.rand(50, 3, 8, 8)

    def compute_features(images):
        outputs, activations = networks.capture_activations(model, images, ["blocks.0"])
        return activations["blocks.0"].mean((2, 3)) if layers else outputs

    distance = fid(real, fake, features=model, layers=layers, batch_size=16)
    assert distance == pytest.approx(
        compute_frechet_distance(compute_features(real), compute_features(fake)), rel=1e-4
    )


def test_an_output_of_tokens_is_averaged_over_the_tokens():
    model, real, fake = nn.Linear(4, 3), torch.randn(40, 5, 4), torch.rand(40, 5, 4)
    expected = compute_frechet_distance(model(real).mean(1), model(fake).mean(1))
    assert fid(real, fake, features=model) == pytest.approx(expected, rel=1e-4)


def test_outliers_and_nonfinite_generators_are_flagged(tmp_path):
    healthy = {name: make_gaussian_generator(0.3) for name in "abc"}
    faulty = {
        "nan": make_gaussian_generator(torch.nan),
        "collapsed": make_gaussian_generator(scale=0),
        "shifted": make_gaussian_generator(2),
    }
    real, state = torch.randn(600, 4), torch.get_rng_state()
    result = compare_generators(faulty | healthy, real, features=nn.Flatten())
    assert (result.verdict, result.flagged) == ("dissent", list(faulty))
    assert {distance.images for distance in result.distances} == {600}
    assert result.distances[2].fid == pytest.approx(4 * 2**2, rel=0.1)
    assert torch.equal(torch.get_rng_state(), state)

    result.write(tmp_path)
    record = json.loads((tmp_path / "result.json").read_text())
    assert record["flagged"] == list(faulty) and record["distances"][0]["fid"] is None
    assert "Flatten&#39;s output (4 values)" in (tmp_path / "report.html").read_text()


def test_rounding_flags_no_copy_of_the_real_set():
    real = torch.randn(10, 40)
    copies = {str(seed): real[torch.randperm(10)] for seed in range(5)}
    assert compare_generators(copies, real, features=nn.Flatten()).verdict == "agree"


@pytest.mark.parametrize("sizes", [(99, 99), (99, 99, 9)])
def test_too_few_or_unequal_sets_need_a_threshold(sizes):
    sets = {
        str(index): make_gaussian_generator(3.0 * (index == 0))(size)
        for index, size in enumerate(sizes)
    }
    arguments = {"real": torch.randn(99, 4), "features": nn.Flatten()}
    assert compare_generators(sets, **arguments).verdict == "undecided"
    assert compare_generators(sets, **arguments, threshold=10).flagged == ["0"]


def test_by_default_tensors_and_files_become_the_same_inception_inputs(monkeypatch, tmp_path):
    class Small(nn.Module):
        recipe, fc = Recipe(mean=(0.41, 0.42, 0.43), std=(0.21, 0.22, 0.23)), None

        def forward(self, inputs):
            assert inputs.shape[1:] == (3, 299, 299)
            return nn.functional.adaptive_avg_pool2d(inputs, (1, 2)).flatten(1)

    monkeypatch.setattr(models, "load_model", lambda name: Small())
    gray = (torch.rand(8, 1, 4, 4) * 255).round() / 255
    for index, image in enumerate(gray):
        to_pil_image(image).save(tmp_path / f"{index}.png")
    assert Image.open(tmp_path / "0.png").mode == "L"
    first = compare_generators({"darker": gray / 2}, gray)
    darker = first.distances[0].fid
    assert first.notes["runner"] == "fused"
    assert fid(tmp_path, gray) < 1e-3 * darker
    assert fid(2 * gray - 1, gray - 1, normalize=(0.5, 0.5)) == pytest.approx(darker, rel=1e-3)
    with pytest.raises(InputError, match=r"in \[0, 1\]"):
        fid(gray, 2 * gray - 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"generators": [make_gaussian_generator()]}, "must be a dictionary"),
        ({"generators": {"a": nn.Linear(4, 4)}}, "a is a module"),
        ({"generators": {"a": lambda count: torch.zeros(3, 4)}}, "tensor of 9 images"),
        ({"generators": {"a": torch.zeros(1, 4)}}, "two or more images"),
        ({"generators": {"a": torch.zeros(5, 3)}}, "have 4 features"),
        ({"generators": {"a": "folder"}}, "both as files"),
        ({"real": torch.full((9, 4), torch.nan)}, "9 real images"),
        ({"generators": {1: make_gaussian_generator()}}, "from names"),
        ({"generators": {"a": torch.zeros(5, 4)}, "count": 3}, "count is for"),
        ({"real": torch.zeros(2, 8193)}, "at most 8,192 features"),
        ({"threshold": -1}, "threshold must be"),
    ],
)
def test_invalid_input_is_rejected(changes, message):
    defaults = {
        "generators": {"a": make_gaussian_generator()},
        "real": torch.randn(9, 4),
        "features": nn.Flatten(),
    }
    with pytest.raises(InputError, match=message):
        compare_generators(**defaults | changes)

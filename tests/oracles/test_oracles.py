import copy
import functools

import numpy as np
import pytest
import torch
from torch import nn

import dnnfl_fast as dnnfl
from tests.networks import assert_counts, build_resnet, capture_activations

MEAN, STD = torch.tensor([0.4, 0.5, 0.6]), torch.tensor([0.2, 0.1, 0.3])
LAYERS = ["blocks.1"]


def normalize_pixels(pixels):
    return (pixels - MEAN[:, None, None]) / STD[:, None, None]


def shrink_pixels(pixels):
    small = pixels.reshape(-1, 3, 8, 2, 8, 2).mean((3, 5))
    for axis in (2, 3):
        small = np.apply_along_axis(
            lambda line: np.interp(np.arange(16) / 2 - 0.25, np.arange(8), line), axis, small
        )
    return small.astype(np.float32)


NUMPY_RELATIONS = {
    "rotate": lambda pixels: np.rot90(pixels, axes=(2, 3)).copy(),
    "transpose": lambda pixels: pixels.swapaxes(2, 3).copy(),
    "shrink": shrink_pixels,
    "brighten": lambda pixels: np.clip(pixels * 1.2, 0, 1),
}


def test_both_runs_of_each_pair_count_with_its_outcome(device):
    model, pixels = build_resnet(), torch.rand(30, 3, 16, 16)
    source = normalize_pixels(pixels)
    spectrum = dnnfl.collect(
        model,
        source,
        oracle=list(NUMPY_RELATIONS),
        normalize=(MEAN, STD),
        layers=LAYERS,
        device=device,
    )
    runs, outcomes = [], []
    for name, transform in NUMPY_RELATIONS.items():
        pair = torch.cat([source, normalize_pixels(torch.from_numpy(transform(pixels.numpy())))])
        first, second = model(pair).argmax(1).chunk(2)
        assert spectrum.tests[name].failed == (first != second).sum() > 0
        runs.append(pair)
        outcomes.append((first != second).repeat(2))
    assert_counts(
        spectrum, capture_activations(model, torch.cat(runs), LAYERS)[1], torch.cat(outcomes), 1e-4
    )


def test_relations_share_one_source_run():
    model, rows = build_resnet(), []
    model.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    spectrum = dnnfl.collect(model, torch.rand(10, 3, 16, 16), exact=True)
    assert list(spectrum.tests) == ["rotate", "shrink", "brighten"]
    assert rows.count(10) == 4


def test_reference_takes_precedence_over_labels(device):
    reference, inputs = build_resnet(), torch.randn(40, 3, 16, 16)
    model = copy.deepcopy(reference)
    model.head.weight.data[0] *= 1.1
    data, options = (inputs, torch.zeros(40)), {"reference": reference, "task": "classification"}
    spectrum = dnnfl.collect(model.to(device), data, **options)
    outputs, activations = capture_activations(model.cpu(), inputs, LAYERS)
    assert spectrum.failed > 0
    assert_counts(spectrum, activations, outputs.argmax(1) != reference(inputs).argmax(1), 1e-4)


def test_custom_relation_receives_a_writable_copy_of_the_pixels():
    model, pixels = build_resnet(), torch.rand(30, 3, 16, 16)
    relation = dnnfl.Relation("invert", lambda images: images.neg_().add_(1))
    failed = model(normalize_pixels(pixels)).argmax(1) != model(
        normalize_pixels(1 - pixels)
    ).argmax(1)
    spectrum = dnnfl.collect(
        model, normalize_pixels(pixels), oracle=relation, normalize=(MEAN, STD)
    )
    assert spectrum.tests["invert"].failed == failed.sum()
    before = pixels.clone()
    dnnfl.collect(model, pixels, oracle=relation)
    assert torch.equal(pixels, before)


def test_custom_oracle_tests_a_regression_model():
    model = nn.Sequential(nn.Linear(4, 9), nn.ReLU(), nn.Linear(9, 1))
    inputs, targets = torch.randn(50, 4), torch.randn(50, 1)
    spectrum = dnnfl.collect(
        model, (inputs, targets), oracle=lambda x, y, t: (y - t).abs()[:, 0] > 1
    )
    outputs, activations = capture_activations(model, inputs, ["1"])
    assert_counts(spectrum, activations, (outputs - targets).abs()[:, 0] > 1, 1e-5)
    with pytest.raises(dnnfl.InputError, match="two or more classes"):
        dnnfl.collect(model, (inputs, torch.zeros(50)), task="classification")


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (None, {"oracle": "brighten"}, "pass normalize="),
        (None, {"oracle": "labels"}, "the data has none"),
        (None, {"oracle": "reference"}, "needs a reference"),
        (None, {"oracle": "rotat"}, "unknown oracle 'rotat'"),
        (None, {"oracle": lambda x, y, t: y[:, 0]}, "expected dtype bool"),
        (None, {"reference": build_resnet(classes=4)}, r"the reference \(4,\)"),
        (None, {"oracel": "rotate"}, "did you mean oracle"),
        (None, {"batch_size": 0}, "batch_size"),
        (None, {"device": "cuda:99"}, "cuda:99"),
        (torch.tensor([0, 1, 2, 3]), {}, "label 3 is not"),
        (torch.ones(4, 3), {"task": "classification"}, "one class index per input"),
        (None, {"tolerance": 0.1}, "requires a reference"),
        (torch.zeros(3), {}, "4 inputs, but labels"),
    ],
)
def test_invalid_arguments_are_named_in_the_error(labels, options, message):
    with pytest.raises(dnnfl.InputError, match=message):
        dnnfl.collect(build_resnet(), (torch.randn(4, 3, 16, 16), labels), **options)


def test_verdict_without_failing_or_passing_runs():
    model, inputs = build_resnet(), torch.randn(20, 3, 16, 16)
    labels = model(inputs).argmax(1)
    clean = dnnfl.localize(model, (inputs, labels), method="ochiai")
    assert (clean.verdict, clean.suspects, clean.passed) == ("no-failures", [], 20)
    broken = dnnfl.localize(model, (inputs, (labels + 1) % 3), method="ochiai")
    assert (broken.verdict, broken.suspects) == ("unlocalized", [])
    assert "All 20 runs failed" in broken.summary


def test_input_with_nan_is_excluded():
    pixels = torch.rand(5, 3, 16, 16)
    pixels[2, 0, 0, 0] = torch.nan
    assert dnnfl.collect(build_resnet(), pixels).tests["brighten"].excluded == 1


def test_different_functions_are_different_oracles():
    inputs = torch.rand(5, 3, 16, 16)
    one = dnnfl.collect(build_resnet(), inputs, oracle=lambda x, y, t: y[:, 0] > 0)
    with pytest.raises(dnnfl.InputError, match="different oracles"):
        one.merge(dnnfl.collect(build_resnet(), inputs, oracle=lambda x, y, t: y[:, 1] > 0))


def find_low_confidence(inputs, outputs, labels, threshold):
    return outputs.softmax(1).amax(1) < threshold


@pytest.mark.parametrize(
    "make_oracle",
    [
        lambda threshold: lambda *run: find_low_confidence(*run, threshold),
        lambda threshold: lambda *run, threshold=threshold: find_low_confidence(*run, threshold),
        lambda threshold: functools.partial(find_low_confidence, threshold=threshold),
    ],
    ids=["closure", "default", "partial"],
)
def test_spectra_of_one_function_with_different_constants_do_not_merge(make_oracle):
    model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.ReLU(), torch.nn.Linear(5, 3))
    first, same, other = (
        dnnfl.collect(model, torch.rand(8, 4), oracle=make_oracle(threshold))
        for threshold in (0.4, 0.4, 0.6)
    )
    assert first.merge(same).passed + first.failed == 16
    with pytest.raises(dnnfl.InputError, match="different oracles"):
        first.merge(other)

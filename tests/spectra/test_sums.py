import pytest
import torch

import dnnfl_fast as dnnfl
from dnnfl_fast.spectra import Sums
from tests.networks import build_resnet, capture_activations

LAYERS = ["stem", "blocks.0.bn2", "blocks.1.relu#2", "head"]


@pytest.fixture
def data():
    return torch.randn(40, 3, 16, 16), torch.randint(3, (40,))


def collect_sums(model, data, method="deep-sbfl", **options):
    return dnnfl.localize(model, data, method=method, batch_size=7, **options).spectrum


def assert_close(one, other):
    torch.testing.assert_close(one.get_tensors(), other.get_tensors(), rtol=1e-5, atol=1e-3)


def assert_sums(totals, values, failed):
    for row, runs in enumerate((~failed, failed)):
        terms = values[runs].double().transpose(0, 1).flatten(1)
        torch.testing.assert_close(totals.sums[row].cpu(), terms.sum(1), rtol=1e-4, atol=1e-2)
        torch.testing.assert_close(totals.squares[row].cpu(), (terms**2).sum(1), rtol=1e-4, atol=0)
        assert totals.terms[row] == terms.shape[1]


def test_sums_and_predictions_are_those_of_plain_hooks(backend, data):
    model = build_resnet()
    outputs, activations = capture_activations(model, data[0], LAYERS)
    predicted = outputs.argmax(1)
    failed = predicted != data[1]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        sums = collect_sums(model, data, layers=LAYERS, device=backend)
    for name in LAYERS:
        assert_sums(sums[name], activations[name], failed)
    expected = [predicted[runs].bincount(minlength=3).tolist() for runs in (~failed, failed)]
    assert sums.predicted.tolist() == expected


@pytest.mark.parametrize("exact", [False, True])
def test_a_unit_is_seen_after_its_own_activation_and_before_a_residual_sum(data, exact):
    model = build_resnet()
    seen_at = {"blocks.1.conv1": "blocks.1.relu", "blocks.1.conv2": "blocks.1.bn2", "head": "head"}
    outputs, activations = capture_activations(model, data[0], ["stem", *seen_at.values()])
    failed = outputs.argmax(1) != data[1]
    sums = collect_sums(model, data, exact=exact)
    assert sums.layers == ["stem", "blocks.0.conv1", "blocks.0.conv2", *seen_at]
    assert_sums(sums["stem"], activations["stem"].relu(), failed)
    for unit, site in seen_at.items():
        assert_sums(sums[unit], activations[site], failed)


def test_nonfinite_run_is_excluded_from_sums(data):
    model, (inputs, labels) = build_resnet(), data
    inputs[39, 0, 0, 0] = torch.nan
    sums, clean = collect_sums(model, data), collect_sums(model, (inputs[:39], labels[:39]))
    assert sums.excluded == 1
    assert torch.equal(sums.predicted, clean.predicted)
    torch.testing.assert_close(sums["stem"].sums, clean["stem"].sums)


@pytest.mark.parametrize("negatives", ["move", "keep"])
def test_saved_parts_merge_into_the_whole(data, tmp_path, negatives):
    model, options = build_resnet(), {"method": "deep-sbfl-backward", "negatives": negatives}
    collect_sums(model, (data[0][:21], data[1][:21]), **options).save(tmp_path / "first")
    rest = collect_sums(model, (data[0][21:], data[1][21:]), **options)
    assert_close(Sums.load(tmp_path / "first").merge(rest), collect_sums(model, data, **options))


def test_incompatible_sums_do_not_merge(data):
    model = build_resnet()
    sums = collect_sums(model, data)
    with pytest.raises(dnnfl.InputError, match="unit and site"):
        sums.merge(collect_sums(model, data, layers=sums.layers))
    with pytest.raises(dnnfl.InputError, match="treatments"):
        sums.merge(collect_sums(model, data, "deep-sbfl-backward"))


def test_an_interrupted_run_resumes(data, tmp_path):
    def interrupt(done, total):
        if done >= 14:
            raise KeyboardInterrupt

    model, method = build_resnet(), "deep-sbfl-backward"
    saving = {"checkpoint": tmp_path / "checkpoint", "checkpoint_seconds": 0}
    with pytest.raises(KeyboardInterrupt):
        collect_sums(model, data, method, progress=interrupt, **saving)
    result = dnnfl.localize(model, data, method=method, resume=True, **saving)
    assert result.notes["resumed"] == "after 14 inputs"
    assert_close(result.spectrum, collect_sums(model, data, method))

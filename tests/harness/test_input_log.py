import pytest
import torch
from torch import nn

import dnnfl_fast as dnnfl
from dnnfl_fast import kernels
from dnnfl_fast.data import Shard
from dnnfl_fast.diagnosis.slices.search import start_input_log
from dnnfl_fast.graph import select_sites
from dnnfl_fast.harness import accumulate, input_log, open_harness
from dnnfl_fast.harness.failures import hash_indices


class InterruptionError(Exception):
    pass


def create_subject():
    layers = nn.Conv2d(3, 5, 3), nn.ReLU(), nn.Flatten(), nn.Linear(80, 3)
    return nn.Sequential(*layers).eval(), (torch.randn(90, 3, 6, 6), torch.arange(90) % 3)


def log_inputs(model, data, shard=None, **options):
    with open_harness(model, data, {"batch_size": 16, **options}) as harness:
        sites = select_sites(harness.model, harness.trace, None)
        harness.shard = shard or harness.shard
        start_input_log(harness, sites)
        accumulate(harness, sites, dnnfl.Spectrum("channel"))
    return harness.input_log


def interrupt_at_48(done, total):
    if done >= 48:
        raise InterruptionError


def assert_states_equal(actual, expected):
    actual, expected = (log.export_state()[1] for log in (actual, expected))
    torch.testing.assert_close(actual, expected, equal_nan=True, atol=0, rtol=0)


def test_features_are_the_channel_means_of_every_failure(backend):
    model, (images, labels) = create_subject()
    log = log_inputs(model, (images, labels), device=backend)
    indices, features = log.get_features("labels", kernels.FAILED)
    assert sorted(indices.tolist()) == (model(images).argmax(1) != labels).nonzero()[:, 0].tolist()
    expected = model[:2](images[indices]).mean((2, 3)).detach()
    torch.testing.assert_close(features.float(), expected, atol=2e-3, rtol=1e-2)


def test_resumed_log_equals_an_uninterrupted_one(tmp_path, monkeypatch):
    monkeypatch.setattr(input_log, "_PASSING_SAMPLE_SIZE", 8)
    model, data = create_subject()
    options = {"checkpoint": tmp_path / "checkpoint.safetensors", "checkpoint_seconds": 0}
    with pytest.raises(InterruptionError):
        log_inputs(model, data, progress=interrupt_at_48, **options)
    assert_states_equal(log_inputs(model, data, resume=True, **options), log_inputs(model, data))


def test_checkpoint_without_a_log_resumes_with_a_note(tmp_path):
    model, data = create_subject()
    options = {"checkpoint": tmp_path / "checkpoint.safetensors", "checkpoint_seconds": 0}
    with pytest.raises(InterruptionError):
        dnnfl.collect(
            model, data, unit="channel", batch_size=16, progress=interrupt_at_48, **options
        )
    result = dnnfl.localize(model, data, method="ochiai", resume=True, **options)
    assert [row["index"] for row in result.inputs.iterate_rows()] == list(range(48, 90))
    assert "the first 48 inputs" in result.notes["not in inputs.csv or any slice"]


def test_feature_sample_does_not_depend_on_the_order_of_its_rows():
    expected = hash_indices(torch.arange(500)).argsort()[:20]
    for order in (torch.arange(500), torch.randperm(500)):
        sample = input_log.FeatureSample(20)
        for indices in order.split(7):
            sample.add_rows(indices, indices[:, None].float())
        indices, features = sample.get_rows()
        assert indices.tolist() == features[:, 0].tolist() == expected.tolist()


def test_nonfinite_inputs_are_excluded_rows():
    model, (images, labels) = create_subject()
    images[7] = torch.nan
    rows = list(dnnfl.localize(model, (images, labels), method="ochiai").inputs.iterate_rows())
    assert [row["index"] for row in rows if row["outcome"] == "excluded"] == [7]
    assert (rows[7]["loss"], rows[7]["predicted"]) == (None, "")


def test_merged_shards_equal_one_pass(monkeypatch):
    monkeypatch.setattr(input_log, "_PASSING_SAMPLE_SIZE", 8)
    model, data = create_subject()
    merged, other = (log_inputs(model, data, Shard(rank, 2)) for rank in (1, 0))
    merged.merge_state(*other.export_state())
    whole = log_inputs(model, data)
    actual, expected = (vars(log.get_records()["labels"]) for log in (merged, whole))
    torch.testing.assert_close(actual, expected)
    for outcome in (kernels.PASSED, kernels.FAILED):
        actual, expected = (log.get_features("labels", outcome) for log in (merged, whole))
        torch.testing.assert_close(actual, expected)

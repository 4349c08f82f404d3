"""Every task on a GPU, against its result on the CPU."""

import pytest
import torch

import dnnfl_fast as dnnfl
from dnnfl_fast import mutation
from tests.diagnosis.task_models import (
    BUILDERS,
    generate_data,
    get_task,
    get_trained_model,
    scale_hidden_unit,
)

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"),
    pytest.mark.parametrize("name", BUILDERS),
]
DEVICES = ("cuda", "cpu")


@pytest.fixture(autouse=True)
def disable_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("has_reference", [False, True])
def test_localize_blames_the_same_unit(name, has_reference, tmp_path):
    model, data = get_trained_model(name), generate_data(name, 400, 0)
    scale_hidden_unit(model)
    options = {"reference": get_trained_model(name)} if has_reference else {}
    actual, expected = (
        dnnfl.localize(model, data, task=get_task(name), device=device, batch_size=64, **options)
        for device in DEVICES
    )
    assert actual.verdict == expected.verdict == "localized"
    assert actual.failed == pytest.approx(expected.failed, abs=2)
    suspect, expected_suspect = actual.suspects[0], expected.suspects[0]
    assert (suspect.layer, suspect.index) == (expected_suspect.layer, expected_suspect.index)
    actual.write(tmp_path)


def test_repair_reduces_the_failures(name):
    model, data = get_trained_model(name), generate_data(name, 400, 0)
    scale_hidden_unit(model)
    repair = dnnfl.repair(model, data, task=get_task(name), device=DEVICES[0], steps=20)
    repaired = repair.apply(model)
    before, after = (dnnfl.collect(each, data, task=get_task(name)) for each in (model, repaired))
    assert after.failed < before.failed


def test_the_same_mutants_are_killed(name):
    model, data = get_trained_model(name), generate_data(name, 100, 0)
    mutants = mutation.sample(model, data[0], 12)
    actual, expected = (
        mutation.assess(model, data, mutants, max_error_rate=1, task=get_task(name), device=device)
        for device in DEVICES
    )
    assert expected.scores.errors.any()
    assert (actual.scores.errors.cpu() - expected.scores.errors).abs().max() <= 1

"""Slices and their repair on a GPU, against the result on the CPU."""

import copy

import pytest
import torch

import dnnfl_fast as dnnfl
from tests.diagnosis.slices import backdoor

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
GPU = torch.device("cuda")


@pytest.fixture(autouse=True)
def disable_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(params=["device_option", "resident"])
def run_on_gpu(request):
    """Calls an analysis of the backdoor with `device=`, or with its arguments on the GPU."""

    def run_analysis(analysis, **options):
        model, data = backdoor.train_backdoored_model(), backdoor.create_attacked_data()
        if request.param == "device_option":
            return analysis(model, data, device=GPU.type, **options)
        return analysis(copy.deepcopy(model).to(GPU), tuple(t.to(GPU) for t in data), **options)

    return run_analysis


def test_slice_and_input_results_match_the_cpu(run_on_gpu, tmp_path):
    expected, result = backdoor.localize_backdoor(), run_on_gpu(dnnfl.localize)
    assert (result.verdict, result.is_from_slice) == ("localized", True)
    assert set(result.slices[0].indices) == set(expected.slices[0].indices)
    assert torch.equal(result.slices[0].pictures.region, expected.slices[0].pictures.region)
    losses, expected_losses = (each.inputs.records["labels"].losses for each in (result, expected))
    torch.testing.assert_close(losses, expected_losses, atol=1e-3, rtol=1e-3)
    result.write(tmp_path)
    assert len((tmp_path / "inputs.csv").read_text().splitlines()) == len(losses) + 1


def test_repair_removes_the_backdoor_on_the_cpu_too(run_on_gpu):
    model, (images, labels) = backdoor.train_backdoored_model(), backdoor.create_images(1000, 2)
    result = run_on_gpu(dnnfl.repair, steps=60)
    assert list(result.slice_effects) == ["before", "suspects", "random_units", "fine_tuning"]
    repaired = result.apply(model)
    triggered = backdoor.add_trigger(images[labels != backdoor.TARGET])
    assert (repaired(triggered).argmax(1) == backdoor.TARGET).float().mean() < 0.1
    before, after = ((m(images).argmax(1) == labels).float().mean() for m in (model, repaired))
    assert after > before - 0.03

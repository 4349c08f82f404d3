import copy

import pytest
import torch
from torch import nn

from dnnfl_fast import mutation
from dnnfl_fast.errors import InputError
from dnnfl_fast.evaluation import CAUSES, benchmark, causes
from dnnfl_fast.evaluation.cases import Case
from dnnfl_fast.evaluation.causes import reestimate_cases, sample_real_causes
from dnnfl_fast.evaluation.controls import SHIFTS
from tests import networks

INPUTS = torch.randn(48, 3, 16, 16, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def few_causes(monkeypatch):
    names = "initial-weights", "nan-statistics", "input-range"
    monkeypatch.setattr(causes, "CAUSES", {name: CAUSES[name] for name in names})


def test_every_cause_changes_the_outputs_of_a_copy_and_only_its_own_layers():
    model = networks.build_resnet(classes=6)
    state = copy.deepcopy(model.state_dict())
    cases = sample_real_causes(model, INPUTS, cases_per_cause=1, min_change=0)
    assert [case.operator for case in cases] == list(CAUSES)
    for case in cases:
        layers = {
            name for layer, _ in case.locations for name in (layer, layer.replace("conv", "bn"))
        }
        damaged, rebuilt = case.build(model), case.build(model)
        inputs = (case.preprocess or torch.clone)(INPUTS).to(damaged.stem.weight.dtype)
        assert not torch.allclose(damaged(inputs).float(), model(INPUTS), atol=1e-5), case.name
        torch.testing.assert_close(
            damaged.state_dict(), rebuilt.state_dict(), rtol=0, atol=0, equal_nan=True
        )
        for key, new in damaged.state_dict().items():
            if key.rpartition(".")[0] not in layers:
                assert torch.equal(new, state[key].to(new.dtype)), case.name
    assert all(torch.equal(state[key], tensor) for key, tensor in model.state_dict().items())


def test_flatten_order_matches_a_channels_last_flatten():
    layers = nn.Conv2d(3, 4, 4, 4), nn.Flatten(), nn.Linear(64, 5)
    model = nn.Sequential(*layers).eval()
    (case,) = sample_real_causes(model, INPUTS, causes=["flatten-order"], min_change=0)
    features = model[0](INPUTS).permute(0, 2, 3, 1).flatten(1)
    assert case.locations == [("2", ())]
    torch.testing.assert_close(case.build(model)[2](features), model(INPUTS))


def test_scaled_weights_equal_scaled_inputs_only_in_the_first_layer():
    model = networks.build_resnet()
    cases = sample_real_causes(model, INPUTS, 99, causes=["weight-scale"], min_change=0)
    assert [case.name for case in cases if case.verdict == "inputs"] == ["weight-scale stem"]


def test_preprocessing_fault_is_applied_to_the_inputs(few_causes):
    model = networks.build_resnet(classes=6)
    result = benchmark(model, INPUTS, count=0, causes=1, methods="random")
    (outcome,) = (o for o in result.outcomes if o.case.operator == "input-range")
    changed = model(255 * INPUTS).argmax(1) != model(INPUTS).argmax(1)
    assert outcome.failing == pytest.approx(float(changed.float().mean()))
    assert {o.case.operator for o in result.outcomes} <= CAUSES.keys()


def test_the_benchmark_takes_real_causes_and_reestimated_mutants_beside_mutants(few_causes):
    model = networks.build_resnet(classes=6)
    result = benchmark(model, INPUTS, count=6, causes=1, reestimated=1, methods="ochiai")
    assert {"initial-weights", "nan-statistics"} <= {o.case.operator for o in result.outcomes}
    cases = {row.group: row.cases for row in result.figures()}
    assert cases["re-estimated mutants"] == 1
    assert cases["all"] == cases["mutants"] + cases["real causes"] + 1


def test_the_healthy_model_is_diagnosed_on_the_data_and_on_shifted_copies():
    model = networks.build_resnet(classes=6)
    result = benchmark(model, INPUTS, count=1, operators="NAI", methods="auto")
    assert [control.data for control in result.controls] == ["as given", *SHIFTS]
    for control, shift in zip(result.controls[1:], SHIFTS.values(), strict=True):
        changed = model(shift(INPUTS)).argmax(1) != model(INPUTS).argmax(1)
        assert control.failing == pytest.approx(float(changed.float().mean())) and changed.any()
    options = {"count": 1, "operators": "NAI", "methods": "auto", "healthy": False}
    assert not benchmark(model, INPUTS, **options).controls


def test_harmless_cases_and_unknown_causes_are_refused():
    model = networks.build_resnet()
    assert sample_real_causes(model, INPUTS, causes=["quantization"], min_change=0.9) == []
    with pytest.raises(InputError, match="unknown cause"):
        sample_real_causes(model, INPUTS, causes=["rust"])


def test_reestimation_fits_damaged_layer_and_drops_cancelled_faults():
    model = networks.build_resnet(classes=6)

    def scale_filter(original):
        damaged = copy.deepcopy(original)
        damaged.blocks[0].conv1.weight.data[0] *= 10
        return damaged

    (shuffled,) = mutation.sample(model, INPUTS, 1, 0, "WS", 0.5, "blocks.0.conv1")
    cases = [Case("scaled", scale_filter, [("blocks.0.conv1", (0,))]), Case.from_mutant(shuffled)]
    (kept,) = reestimate_cases(model, cases, INPUTS)
    assert kept.locations == shuffled.locations
    damaged = kept.build(model)
    activations = networks.capture_activations(damaged, INPUTS, ["blocks.0.conv1"])[1][
        "blocks.0.conv1"
    ]
    torch.testing.assert_close(damaged.blocks[0].bn1.running_mean, activations.mean((0, 2, 3)))

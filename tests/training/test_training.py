import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

from dnnfl_fast import InputError, training
from dnnfl_fast.mutation.tracing import borrow_and_trace
from tests.mutation.networks import Squeezing
from tests.networks import build_resnet, capture_activations

GRAPH_AND_MODEL = pytest.mark.parametrize("exact", [False, True])


def create_examples(device="cpu"):
    return torch.randn(48, 3, 8, 8).to(device), torch.randint(3, (48,)).to(device)


@GRAPH_AND_MODEL
def test_training_some_rows_equals_adam_with_masked_gradients(device, exact):
    model, (inputs, labels) = build_resnet().to(device), create_examples(device)
    before, reference = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
    with borrow_and_trace(model, inputs) as (borrowed, trace, _):
        old = borrowed.blocks[1].conv1.weight
        network = training.Network(borrowed, trace, inputs, [old], exact=exact)
        weights = training.retrain(network, labels, {old: [2, 5]}, steps=4, rate=0.1, batch_size=48)
        rate = 0.1 * training.compute_typical_magnitude(old)
    assert list(weights) == [old]

    weight, others = reference.blocks[1].conv1.weight, [0, 1, 3, 4, 6, 7]
    optimizer = torch.optim.Adam([weight])
    for step in range(4):
        optimizer.param_groups[0]["lr"] = rate * (1 - step / 4)
        optimizer.zero_grad()
        F.cross_entropy(reference(inputs), labels, reduction="sum").backward()
        weight.grad[others] = 0
        optimizer.step()
    torch.testing.assert_close(weights[old], weight.detach(), atol=1e-4, rtol=0)
    assert torch.equal(weights[old][others], old[others]) and not torch.equal(weights[old], old)
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    assert all(p.grad is None and p.requires_grad for p in model.parameters())


def test_seed_determines_the_result():
    model, (inputs, labels) = build_resnet(), create_examples()
    state = torch.get_rng_state()
    with borrow_and_trace(model, inputs) as (borrowed, trace, _):
        network = training.Network(
            borrowed, trace, inputs, [*borrowed.parameters(), *borrowed.buffers()]
        )
        first, repeated, reseeded = (
            training.retrain(network, labels, steps=12, rate=0.03, batch_size=16, seed=seed)
            for seed in (1, 1, 2)
        )
        assert first.keys() >= set(borrowed.parameters())
        loss = [
            training.compute_cross_entropy(network.compute_outputs(w), labels).mean()
            for w in ({}, first)
        ]
    assert loss[1] < loss[0]
    assert all(torch.equal(first[old], repeated[old]) for old in first)
    assert not any(torch.equal(first[old], reseeded[old]) for old in first)
    assert torch.equal(state, torch.get_rng_state())


@GRAPH_AND_MODEL
def test_statistics_are_those_of_the_chosen_channels_inputs(device, exact):
    model, (inputs, _) = build_resnet().to(device), create_examples(device)
    values = capture_activations(model, inputs, ["blocks.0.conv2"])[1]["blocks.0.conv2"]
    with borrow_and_trace(model, inputs) as (borrowed, trace, _):
        mean, variance = borrowed.blocks[0].bn2.running_mean, borrowed.blocks[0].bn2.running_var
        network = training.Network(borrowed, trace, inputs, [mean, variance], 20, exact)
        weights = training.estimate_statistics(network, {mean: [3]})
    expected = {mean: mean.clone(), variance: variance.clone()}
    expected[variance][3], expected[mean][3] = torch.var_mean(values[:, 3], correction=0)
    assert weights.keys() == expected.keys()
    for old, new in weights.items():
        torch.testing.assert_close(new, expected[old], atol=1e-5, rtol=1e-4)
        assert new[3] != old[3]


@GRAPH_AND_MODEL
def test_a_trained_channel_keeps_its_statistics_up_to_date(device, exact):
    model, (inputs, labels) = build_resnet().to(device), create_examples(device)
    with borrow_and_trace(model, inputs) as (borrowed, trace, _):
        mean, variance = borrowed.blocks[1].bn1.running_mean, borrowed.blocks[1].bn1.running_var
        rows = {old: [4] for old in (borrowed.blocks[1].conv1.weight, mean, variance)}
        network = training.Network(borrowed, trace, inputs, rows, 48, exact)
        weights = training.retrain(network, labels, rows, steps=60, rate=0.05, batch_size=48)
        measured = training.estimate_statistics(network, rows, weights)
        stale = training.estimate_statistics(network, rows)
    for old in (mean, variance):
        assert (weights[old] != old).nonzero().tolist() == [[4]]
        assert (weights[old] - measured[old])[4].abs() < 0.3 * (stale[old] - measured[old])[4].abs()


def test_nan_statistic_does_not_corrupt_later_estimates():
    model, (inputs, _) = build_resnet(), create_examples()
    reference = copy.deepcopy(model).train()
    for module in reference.modules():
        module.momentum = 1.0
    reference(inputs)
    model.blocks[0].bn1.running_var[0] = torch.nan
    with borrow_and_trace(model, inputs) as (borrowed, trace, _):
        network = training.Network(borrowed, trace, inputs, list(borrowed.buffers()), 48)
        weights = training.estimate_statistics(network)[borrowed.blocks[1].bn2.running_var]
    torch.testing.assert_close(weights, reference.blocks[1].bn2.running_var, atol=0, rtol=1e-3)


@pytest.mark.parametrize("kind", ["pruned", "softmax", "bfloat16", "nan input"])
def test_training_converges_on_edge_case_models(kind):
    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 2))
    inputs = torch.randn(128, 6)
    labels = (inputs[:, 0] > 0).long()
    if kind == "pruned":
        prune.l1_unstructured(model[2], "weight", 0.25)
    elif kind == "softmax":
        model.append(nn.Softmax(1))
    elif kind == "bfloat16":
        model, inputs = model.bfloat16(), inputs.bfloat16()
    else:
        inputs[5] = torch.nan
    with borrow_and_trace(model, inputs) as (borrowed, trace, _):
        network = training.Network(borrowed, trace, inputs, list(borrowed.parameters()))
        weights = training.retrain(network, labels, steps=80, rate=0.3)
        assert (
            training.compute_cross_entropy(network.compute_outputs(weights), labels).nanmean()
            < 0.15
        )
    assert all(new.dtype == old.dtype and new.isfinite().all() for old, new in weights.items())


def test_a_model_without_a_gradient_is_refused_with_the_reason():
    model = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid(), nn.ReLU(inplace=True))
    with borrow_and_trace(model, torch.randn(8, 4)) as (borrowed, trace, inputs):
        network = training.Network(borrowed, trace, inputs, list(borrowed.parameters()), exact=True)
        with pytest.raises(InputError, match=r"cannot be trained.*inplace"):
            training.retrain(network, torch.arange(8) % 4, steps=1, rate=0.1)


def test_weights_that_no_gradient_reaches_are_refused():
    model = nn.Linear(4, 4)
    model.register_forward_hook(lambda module, inputs, output: output.detach())
    with borrow_and_trace(model, torch.randn(8, 4)) as (borrowed, trace, inputs):
        network = training.Network(borrowed, trace, inputs, list(borrowed.parameters()))
        with pytest.raises(InputError, match="no gradient reaches"):
            training.retrain(network, torch.arange(8) % 4, steps=1, rate=0.1)


@GRAPH_AND_MODEL
def test_last_batch_of_one_keeps_its_batch_dimension(exact):
    model, inputs = Squeezing(), torch.randn(5, 3, 8, 8)
    with borrow_and_trace(model, inputs) as (borrowed, trace, _):
        outputs = training.Network(borrowed, trace, inputs, (), 4, exact).compute_outputs({})
    torch.testing.assert_close(outputs, model(inputs))

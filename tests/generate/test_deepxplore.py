import copy

import pytest
import torch
from torch import nn

from dnnfl_fast import InputError, generate
from dnnfl_fast.generate.white_box import constrain_gradient
from tests.generate.networks import RecordingModel, build_cnn, make_images, predict_classes


def test_findings_are_disagreements_within_epsilon_and_budget(device):
    model, inputs = build_cnn(), make_images(12)
    other = copy.deepcopy(model)
    other[0].weight.data += 0.03 * torch.randn_like(other[0].weight)
    findings = generate.deepxplore(model, inputs, against=other, queries=31, device=device)
    assert findings.success_rate > 0.5 and max(each.queries for each in findings.searched) <= 31
    assert (
        predict_classes(model, findings.inputs) != predict_classes(other, findings.inputs)
    ).all()
    assert (findings.inputs - inputs[findings.source]).abs().max() <= 8 / 255 + 1e-6
    assert findings.inputs.min() >= 0 and findings.inputs.max() <= 1
    assert all(weight.grad is None for weight in model.parameters())


def test_a_step_follows_the_normalized_gradient_of_the_joint_objective():
    def build_network():
        """With one neuron, there is no choice of which to cover."""
        return nn.Sequential(nn.Linear(6, 1), nn.Tanh(), nn.Linear(1, 2))

    pair, original, queries = (build_network(), build_network()), torch.full((1, 6), 0.5), []
    for model in pair:
        model[2].bias.data = torch.tensor([2.0, 0.0])
    pair[0].register_forward_pre_hook(lambda _, given: queries.append(given[0].detach().clone()))
    settings = {"deviation_weight": 2.0, "coverage_weight": 0.05, "step": 0.01, "epsilon": 1.0}
    findings = generate.deepxplore(pair[0], original, against=pair[1], queries=5, **settings)
    assert findings.queries == 5
    for moved, (deviating, other) in zip(queries[-1], (pair, pair[::-1]), strict=True):
        x = original.clone().requires_grad_()
        kept = other(x).softmax(1)[0, 0] - 2 * deviating(x).softmax(1)[0, 0]
        (gradient,) = torch.autograd.grad(kept + 0.05 * (other[:2](x) + deviating[:2](x)), x)
        assert moved.allclose(original + 0.01 * gradient / gradient.square().mean().sqrt())


def test_single_model_search_changes_the_predicted_class():
    model = build_cnn()
    findings = generate.deepxplore(model, make_images(), epsilon=0.1)
    assert (
        findings.success_rate == 1
        and (predict_classes(model, findings.inputs) != findings.labels).all()
    )
    assert findings.inputs.equal(generate.deepxplore(model, make_images(), epsilon=0.1).inputs)


def test_constraints_shape_the_step():
    gradient, corners = torch.randn(20, 3, 12, 12), torch.rand(20, 2)
    light = constrain_gradient(gradient, "light", corners)
    assert light.equal(gradient.sum((1, 2, 3), keepdim=True).sign().expand_as(light))
    window = constrain_gradient(gradient, "occlusion", corners)
    assert (window != 0).sum((1, 2, 3)).eq(3 * 4 * 4).all() and (window * gradient >= 0).all()
    dark = constrain_gradient(gradient, "blackout", corners)
    assert set(dark.sum((1, 2, 3)).tolist()) == {0, -3 * 6 * 6}
    assert ((dark * gradient).sum((1, 2, 3)) >= 0).all()


def test_a_function_is_refused():
    with pytest.raises(InputError, match="use BET"):
        generate.deepxplore(RecordingModel(build_cnn()), make_images())

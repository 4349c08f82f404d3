import copy

import pytest
import torch
from captum.attr import IntegratedGradients
from torch import nn
from torch.nn import functional as F

from dnnfl_fast import InputError, load_model
from dnnfl_fast.attribution import attribute, integrated_gradients, integrator
from dnnfl_fast.graph import convolutions
from tests import networks


def run_captum(model, inputs, target, steps, baseline=0):
    method = IntegratedGradients(lambda x: model(x.clone()))
    return method.attribute(inputs, baseline, target, n_steps=steps, internal_batch_size=16)


def compute_relative_error(actual, expected):
    return float(
        ((actual - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)).max()
    )


class FunctionModule(nn.Module):
    """A function of the input and of some layers."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def add_head(*layers, width):
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * width, 3))


def add_stem_and_head(*layers, width=8):
    return add_head(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), *layers, width=width)


def run_branches(x, one, other):
    return torch.cat([one(x).relu(), other(x).relu(), F.max_pool2d(x, 3, 1, 1)], 1)


def rescale_channels(x):
    return torch.cat([x[:, index].unsqueeze(1) * 0.5 + index for index in range(3)], 1)


def apply_gate(x, layer):
    values, gates = layer(x).chunk(2, 1)
    return values * gates.sigmoid()


def build_pooling_model(*middle, width=32):
    """Wide enough for Winograd's convolution."""
    first = nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1), nn.ReLU()
    return add_head(*first, *middle, nn.Conv2d(width, 8, 1), nn.ReLU(), width=8)


MODELS = {
    "residual": networks.build_resnet,
    "dense": lambda: nn.Sequential(
        nn.Flatten(), nn.Linear(768, 16), nn.ReLU(), nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 3)
    ),
    "strided": lambda: add_stem_and_head(nn.Conv2d(8, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 8, 1, 2)),
    "grouped": lambda: add_stem_and_head(
        nn.Conv2d(8, 8, 3, groups=4), nn.Conv2d(8, 8, 3, 2, groups=8)
    ),
    "dilated": lambda: add_stem_and_head(
        nn.Conv2d(8, 8, (1, 3), padding=(0, 1), dilation=2), nn.SiLU()
    ),
    "padded": lambda: add_stem_and_head(
        nn.Conv2d(8, 8, 1, padding=1), nn.Conv2d(8, 8, 3, padding="same")
    ),
    "branches": lambda: add_stem_and_head(
        FunctionModule(run_branches, nn.Conv2d(8, 4, 1), nn.Conv2d(8, 4, 3, padding=1)), width=16
    ),
    "two ReLUs share a gradient": lambda: add_stem_and_head(
        FunctionModule(
            lambda x, a, b: a(x).relu() + b(x).relu(), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)
        )
    ),
    "a ReLU's input is read again": lambda: add_stem_and_head(
        nn.Conv2d(8, 8, 1), FunctionModule(lambda x: x.relu() * x.tanh())
    ),
    "the input is read again": lambda: add_head(
        FunctionModule(lambda x, layer: layer(x).relu() + x, nn.Conv2d(3, 3, 1)), width=3
    ),
    "affine prefix": lambda: nn.Sequential(
        FunctionModule(rescale_channels), networks.build_resnet()
    ),
    "quadratic prefix": lambda: nn.Sequential(
        FunctionModule(lambda x: x * x), networks.build_resnet()
    ),
    "reciprocal prefix": lambda: nn.Sequential(
        FunctionModule(lambda x: 9 / (x + 9)), add_stem_and_head()
    ),
    "tuples": lambda: add_stem_and_head(
        FunctionModule(apply_gate, nn.Conv2d(8, 16, 1)), nn.GroupNorm(2, 8), nn.GELU()
    ),
    "squeezed and excited": lambda: add_stem_and_head(
        FunctionModule(
            lambda x, gate: x * gate(x.mean((2, 3), keepdim=True)).sigmoid(), nn.Conv2d(8, 8, 1)
        )
    ),
    "tokens": lambda: add_stem_and_head(
        FunctionModule(
            lambda x, mix: mix(x.mT).mT, nn.Sequential(nn.Linear(16, 512), nn.Linear(512, 16))
        )
    ),
    "averaged": lambda: add_stem_and_head(
        nn.AvgPool2d(3, 1, 1), nn.Conv2d(8, 4, 1, bias=False), width=4
    ),
    "pooled": lambda: build_pooling_model(
        nn.MaxPool2d(3, 2, ceil_mode=True), nn.AvgPool2d(3, 1, 1)
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_rewritten_model_agrees_with_captum(name, device):
    model, inputs = MODELS[name]().eval().to(device), torch.randn(3, 3, 16, 16, device=device)
    baseline, target = torch.randn_like(inputs), torch.tensor([2, 0, 1], device=device)
    result = attribute(model, inputs, target, 9, baseline=baseline)
    assert result.runner == "fused"
    assert (
        compute_relative_error(result.values, run_captum(model, inputs, target, 9, baseline))
        < 0.005
    )


def test_resnet50_agrees_with_captum_on_a_photograph(real_data):
    model = load_model("resnet50")
    pixels = model.recipe.read(min((real_data / "imagenet500").glob("*/*")))
    inputs = model.recipe.normalization.inputs(pixels.permute(2, 0, 1)[None].contiguous() / 255)
    result = attribute(model, inputs, 0, 12)
    assert result.runner == "fused"
    assert compute_relative_error(result.values, run_captum(model, inputs, 0, 12)) < 0.01


@pytest.mark.parametrize("split", [False, True])
def test_flat_regions_break_a_pools_ties_as_autograd_does(split):
    sides = FunctionModule(
        lambda x, wide: torch.cat([x, wide(x)], 1), nn.Conv2d(32, 8, 9, padding=4)
    )
    model = (
        build_pooling_model(sides, nn.MaxPool2d(2), width=40)
        if split
        else build_pooling_model(nn.MaxPool2d(2))
    )
    inputs = torch.randn(2, 3, 32, 32)
    inputs[0, :, 8:], inputs[1, :, :, :20] = 1.7, torch.randn(3, 32, 1)
    assert (
        compute_relative_error(
            integrated_gradients(model, inputs, 0, 8), run_captum(model, inputs, 0, 8)
        )
        < 0.005
    )


@pytest.mark.parametrize(
    "middle",
    [
        lambda: [nn.ZeroPad2d(1), nn.MaxPool2d(2)],
        lambda: [nn.GroupNorm(2, 32), nn.MaxPool2d(2)],
        lambda: [nn.AdaptiveMaxPool2d(8)],
        lambda: [FunctionModule(lambda x: x.amax(3, keepdim=True))],
    ],
)
def test_ties_that_cannot_be_restored_are_never_broken(middle):
    model, inputs = build_pooling_model(*middle()), torch.randn(2, 3, 32, 32)
    inputs[:, :, 8:] = 1.7
    result = attribute(model, inputs, 0, 8)
    assert result.runner == "fused"
    assert compute_relative_error(result.values, run_captum(model, inputs, 0, 8)) < 0.005


class GradientReversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: -gradient)


def build_hooked_model():
    """The hook changes the gradient by less than the verification's tolerance."""
    model = add_stem_and_head(nn.Conv2d(8, 8, 1))
    model[2].register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * 1.015,))
    return model


@pytest.mark.parametrize(
    "build",
    [
        lambda: add_stem_and_head(FunctionModule(GradientReversal.apply)),
        lambda: add_stem_and_head(FunctionModule(lambda x: x + torch.no_grad()(torch.tanh)(x))),
        lambda: add_stem_and_head(FunctionModule(lambda x: x.tanh() if x.sum() >= 0 else x)),
        build_hooked_model,
    ],
)
def test_model_with_untraced_gradient_behavior_falls_back_to_autograd(build):
    model, inputs = build().eval(), torch.randn(2, 3, 16, 16)
    result = attribute(model, inputs, 1, 8)
    assert result.runner.startswith("the model as it is")
    assert compute_relative_error(result.values, run_captum(model, inputs, 1, 8)) < 1e-3


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("batch_size", [1, 3, 7, 15, 100])
def test_result_is_independent_of_batch_size(batch_size, exact):
    model, inputs = networks.build_resnet(), torch.randn(5, 3, 16, 16)
    actual = integrated_gradients(model, inputs, None, 7, batch_size=batch_size, exact=exact)
    assert (
        compute_relative_error(actual, run_captum(model, inputs, model(inputs).argmax(1), 7))
        < 0.005
    )


def test_batch_size_is_halved_when_memory_runs_out():
    model, inputs, sizes = networks.build_resnet(), torch.randn(1, 3, 16, 16), []
    expected = run_captum(model, inputs, 0, 64)

    def limit_memory(module, given):
        if len(given[0]) > 10:
            raise torch.OutOfMemoryError("out of memory")
        sizes.append(len(given[0]))

    model.register_forward_pre_hook(limit_memory)
    actual = integrated_gradients(model, inputs, 0, 64, exact=True, batch_size=32)
    assert max(sizes) == 8
    assert compute_relative_error(actual, expected) < 1e-3


def test_a_linear_model_gets_weight_times_distance_from_black():
    model, pixels = nn.Sequential(nn.Flatten(), nn.Linear(12, 2)), torch.rand(4, 3, 2, 2)
    mean, std = torch.tensor([0.5, 0.4, 0.3]), torch.tensor([0.2, 0.3, 0.1])
    inputs = (pixels - mean[:, None, None]) / std[:, None, None]
    actual = integrated_gradients(model, inputs, 1, normalize=(mean, std))
    weight = model[1].weight[1].detach().view(3, 2, 2)
    torch.testing.assert_close(actual, weight * pixels / std[:, None, None])


def test_the_error_is_captums_convergence_delta():
    model, inputs = networks.build_resnet(), torch.randn(3, 3, 16, 16)
    method = IntegratedGradients(model)
    _, delta = method.attribute(inputs, 0.5, 2, n_steps=5, return_convergence_delta=True)
    result = attribute(model, inputs, 2, 5, baseline=0.5)
    torch.testing.assert_close(result.error, delta.float(), atol=1e-5, rtol=0.01)


def test_a_tolerance_gives_each_input_the_steps_that_it_needs():
    model = FunctionModule(lambda x: x.sin().sum(1))
    inputs = torch.tensor([[1.0, 0.5], [40.0, 1.0], [170.0, 1.0], [0.0, 0.0]])
    result = attribute(model, inputs, tolerance=0.001)
    assert result.steps.tolist() == [8, 16, 64, 8]
    torch.testing.assert_close(result.values, inputs.sin(), atol=2e-3, rtol=0)
    with pytest.warns(UserWarning, match="1 of 4 inputs miss the tolerance of 0.001 after 20"):
        integrated_gradients(model, inputs, steps=20, tolerance=0.001)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 0.005), (torch.bfloat16, 0.15)])
def test_other_precisions_keep_their_dtype(dtype, tolerance):
    model, inputs = networks.build_resnet(), torch.randn(2, 3, 16, 16)
    actual = integrated_gradients(copy.deepcopy(model).to(dtype), inputs.to(dtype), 1, 20)
    assert actual.dtype == dtype
    assert compute_relative_error(actual.float(), run_captum(model, inputs, 1, 20)) < tolerance


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_model_and_inputs_are_not_modified(mode, exact):
    model = nn.Sequential(nn.ReLU(inplace=True), networks.build_resnet())
    state = copy.deepcopy(model.state_dict())
    original = torch.randn(2, 3, 16, 16)
    expected = run_captum(model, original, 0, 6)
    with mode():
        inputs = original.clone()
        result = attribute(model.train(), inputs, 0, 6, exact=exact)
    assert (result.runner == "fused") != exact
    assert compute_relative_error(result.values, expected) < 0.005
    assert torch.equal(inputs, original)
    assert model.training
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    assert all(torch.equal(state[name], value) for name, value in model.state_dict().items())


def test_nan_affects_only_its_own_input():
    model, inputs = networks.build_resnet(), torch.randn(3, 3, 16, 16)
    inputs[0, 0, 0, 0] = torch.nan
    result = attribute(model, inputs, 0, 6)
    assert result.error.isnan().tolist() == [True, False, False]
    assert compute_relative_error(result.values[1:], run_captum(model, inputs[1:], 0, 6)) < 0.005


def test_a_rewrite_that_is_wrong_is_not_used(monkeypatch):
    model, inputs = networks.build_resnet(), torch.randn(2, 3, 16, 16)
    monkeypatch.setattr(integrator.layers.kernels, "gate_gradient", lambda gradient, bits: None)
    result = attribute(model, inputs, 0, 6)
    assert result.runner.endswith("gives other gradients")
    assert compute_relative_error(result.values, run_captum(model, inputs, 0, 6)) < 1e-3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": 3}, "target 3 is not among the outputs 0 to 2"),
        ({"target": [0, 1, 2]}, "one for each of 2 inputs"),
        ({"target": 0.5}, "class index"),
        ({"steps": 0}, "at least 1"),
        ({"steps": 10**6}, "at most 4096"),
        ({"tolerance": 0}, "positive"),
        ({"batch_size": 0}, "batch_size"),
        ({"baseline": torch.zeros(3, 3, 16, 16)}, "baseline must"),
        ({"baseline": "black"}, "baseline must"),
        ({"n_steps": 5}, "unknown option"),
        ({"inputs": torch.zeros(2, 3, 16, 16, dtype=torch.uint8)}, "floating-point"),
        ({"inputs": torch.zeros(2, 4, 16, 16)}, "cannot run on a batch"),
        ({"model": nn.Conv2d(3, 2, 1)}, "a row of scores"),
        ({"model": FunctionModule(lambda x: x.detach().sum((2, 3)))}, "no gradient"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    defaults = {"model": networks.build_resnet(), "inputs": torch.randn(2, 3, 16, 16), "target": 0}
    with pytest.raises(InputError, match=message):
        integrated_gradients(**defaults | arguments)


def test_cudnn_applies_a_relu_early_without_changing_gradients_or_hiding_nan(monkeypatch):
    fused_calls = []

    class EmulatedCudnn(convolutions.Cudnn):
        def run(self, inputs, residual):
            result = convolutions.Convolution.run(self, inputs, residual)
            fused_calls.append(self.activation is not None)
            return result.fmax(torch.zeros(())) if self.activation else result

    monkeypatch.setattr(
        convolutions, "create_convolution", lambda kwargs, *_: EmulatedCudnn(kwargs)
    )
    model, inputs = networks.build_resnet(), torch.randn(3, 3, 16, 16)
    inputs[2, 0, 0, 0] = torch.nan
    result = attribute(model, inputs, 1, 8)
    assert result.runner == "fused" and any(fused_calls)
    assert compute_relative_error(result.values[:2], run_captum(model, inputs[:2], 1, 8)) < 1e-3
    assert result.change.isnan().tolist() == [False, False, True]

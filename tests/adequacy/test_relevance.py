import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from dnnfl_fast.adequacy.paths import critical_paths
from dnnfl_fast.errors import InputError
from tests.networks import build_resnet


def compute_relevance(model, inputs, **options):
    return critical_paths(model, inputs, **options).relevance


def compute_initial_relevance(logits):
    best, predicted = logits.max(1, keepdim=True)
    return torch.zeros_like(logits).scatter(1, predicted, torch.where(best > 0, best, 1))


def apply_alpha_beta(layer, inputs, output_relevance):
    """The alpha-beta rule on every z_ij, from the layer's matrix."""
    matrix = torch.autograd.functional.jacobian(layer, inputs[:1]).reshape(
        output_relevance[0].numel(), -1
    )
    z = inputs.flatten(1)[:, None] * matrix
    plus, minus = z.clamp(min=0), z.clamp(max=0)
    plus_sum, minus_sum = plus.sum(2, keepdim=True), minus.sum(2, keepdim=True)
    both = (plus_sum > 0) & (minus_sum < 0)
    shares = torch.where(both, 1.5, 1) * plus / (plus_sum + 1e-6)
    shares += torch.where(both, -0.5, 1) * minus / (minus_sum - 1e-6)
    return torch.einsum("bji,bj->bi", shares, output_relevance.flatten(1)).view_as(inputs)


def sum_per_channel(values):
    return values.flatten(2).sum(2) if values.ndim > 2 else values


def assert_close(actual, expected):
    torch.testing.assert_close(
        actual, expected.float(), rtol=1e-3, atol=2e-4 * float(expected.abs().max())
    )


@pytest.mark.parametrize("activation", [nn.ReLU6, nn.Hardtanh])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(3, 9), (3,)),
        (lambda: nn.Conv2d(4, 6, 3, padding=1), (4, 5, 5)),
        (lambda: nn.Conv2d(4, 6, (1, 3), groups=2, dilation=2), (4, 5, 6)),
        (lambda: nn.Conv2d(4, 4, 3, groups=4, padding=1), (4, 5, 5)),
        (lambda: nn.Conv2d(2, 3, 3, stride=2), (2, 6, 6)),
        (lambda: nn.Conv2d(2, 3, 1, padding=1), (2, 3, 3)),
        (lambda: nn.Conv2d(2, 3, 3, padding="same"), (2, 4, 4)),
        (lambda: nn.Conv1d(2, 3, 2), (2, 5)),
        (lambda: nn.Conv3d(2, 2, 2), (2, 3, 3, 3)),
    ],
)
def test_relevance_matches_the_alpha_beta_formula(make, shape, activation, device):
    layer, inputs = make(), torch.randn(12, *shape)
    head = nn.Linear(layer(inputs)[0].numel(), 3)
    model = nn.Sequential(activation(), layer, nn.ReLU(), nn.Flatten(), head, nn.Softmax(1))
    actual = compute_relevance(model, inputs, device=device)
    with torch.no_grad():
        model.double()
        first, second, logits = (model[:stop](inputs.double()) for stop in (1, 3, 5))
        output_relevance = apply_alpha_beta(
            head, second.flatten(1), compute_initial_relevance(logits)
        ).view_as(second)
        assert_close(actual["2"], sum_per_channel(output_relevance))
        assert_close(actual["0"], sum_per_channel(apply_alpha_beta(layer, first, output_relevance)))


def test_relevance_starts_from_one_if_no_logit_is_positive():
    model = nn.Sequential(nn.Linear(4, 30), nn.ReLU(), nn.Linear(30, 3))
    model[2].bias.data -= 50
    torch.testing.assert_close(
        compute_relevance(model, torch.randn(5, 4))["1"].sum(1), torch.ones(5)
    )


def test_relevance_equals_zennit_through_a_residual_network(device):
    rules = pytest.importorskip("zennit.rules")
    from zennit.composites import LayerMapComposite
    from zennit.layer import Sum

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.branch = nn.Sequential(
                *(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
                *(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16)),
            )
            self.branch[1].weight.data.normal_()
            self.sum, self.relu = Sum(), nn.ReLU()

        def forward(self, x):
            if stacked:
                return self.relu(self.sum(torch.stack([x, self.branch(x)], -1)))
            return self.relu(x + self.branch(x))

    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2), Block(), Block()),
        *(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(64, 4)),
    ).eval()
    inputs, stacked = torch.randn(6, 3, 10, 10), False
    actual = compute_relevance(model, inputs, device=device, batch_size=4)
    stacked = True
    composite = LayerMapComposite(
        [
            ((nn.Conv2d, nn.Linear), rules.AlphaBeta(1.5, 0.5, zero_params="bias")),
            ((nn.ReLU, nn.BatchNorm2d), rules.Pass()),
            ((Sum, nn.AvgPool2d), rules.Norm()),
        ]
    )
    expected = {}
    with composite.context(model):
        for name in actual:
            model.get_submodule(name).register_forward_hook(
                lambda _, __, output, name=name: expected.update({name: output})
            )
        logits = model(inputs.clone().requires_grad_())
        gradients = torch.autograd.grad(
            logits, list(expected.values()), compute_initial_relevance(logits.detach())
        )
    assert list(actual) == ["1", "3.branch.2", "3.relu", "4.branch.2", "4.relu"]
    for name, gradient in zip(expected, gradients, strict=True):
        assert_close(actual[name], sum_per_channel(gradient))


class WrappedFunction(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.stem, self.first = nn.Conv2d(3, 8, 3), nn.ReLU()
        self.conv, self.inner, self.other = nn.Conv2d(8, 8, 1), nn.ReLU(), nn.Conv2d(8, 8, 1)
        self.function, self.head = function, nn.Linear(8, 3)

    def forward(self, x):
        return self.head(F.relu(self.function(self, self.first(self.stem(x)))).mean((2, 3)))


def apply_gate(network, x):
    return x * network.other(network.inner(network.conv(x.mean((2, 3), keepdim=True)))).sigmoid()


def shuffle_channels(network, x):
    left, right = x.chunk(2, 1)
    return torch.cat([right, left], 1).view(len(x), 2, 4, 4, 4).transpose(1, 2).reshape_as(x)


def modify_in_place(network, x):
    y = x.clone()
    y /= 3
    y -= network.conv(x)
    return y


def apply_attention(network, x):
    tokens = x.flatten(2).transpose(1, 2)
    return F.scaled_dot_product_attention(tokens, tokens, tokens).transpose(1, 2).view_as(x)


@pytest.mark.parametrize(
    "function",
    [
        apply_gate,
        shuffle_channels,
        apply_attention,
        modify_in_place,
        lambda network, x: x + x,
        lambda network, x: x * x,
        lambda network, x: x - network.conv(x) / 2,
        lambda network, x: x + x.mean(1, keepdim=True),
        lambda network, x: x.max(2, keepdim=True)[0],
        lambda network, x: F.pad(x[:, :4, ::2], (0, 0, 0, 0, 2, 2)),
        lambda network, x: F.interpolate(x, scale_factor=2, mode="bilinear"),
        lambda network, x: torch.where(x > 0.2, x, 2 * x),
    ],
)
def test_relevance_is_conserved(function):
    model, inputs = WrappedFunction(function), torch.randn(5, 3, 6, 6)
    expected = compute_initial_relevance(model(inputs).detach()).sum(1)
    torch.testing.assert_close(
        compute_relevance(model, inputs)["first"].sum(1), expected, rtol=5e-3, atol=0
    )


def test_relevance_follows_rearranged_channels():
    model = WrappedFunction(lambda network, x: torch.cat(x.split([5, 3], 1)[::-1], 1))
    actual = compute_relevance(model, torch.randn(5, 3, 6, 6))
    assert_close(actual["first"][:, [5, 6, 7, 0, 1, 2, 3, 4]], actual["relu#1"])


def test_gate_layers_receive_no_relevance():
    model, inputs = WrappedFunction(apply_gate), torch.randn(2, 3, 6, 6)
    assert list(compute_relevance(model, inputs)) == ["first", "relu#1"]
    with pytest.raises(InputError, match="no relevance reaches layer 'inner'"):
        compute_relevance(model, inputs, layers="inner")


def test_unsupported_operation_is_refused_unless_layers_follow_it():
    model, inputs = WrappedFunction(lambda network, x: x.cumsum(2)), torch.randn(2, 3, 6, 6)
    with pytest.raises(InputError, match="cannot pass through cumsum"):
        compute_relevance(model, inputs)
    assert list(compute_relevance(model, inputs, layers="relu#1")) == ["relu#1"]


def test_data_dependent_control_flow_is_refused():
    with pytest.raises(InputError, match="needs the model's graph"):
        compute_relevance(
            WrappedFunction(lambda network, x: x if x.sum() > 0 else -x), torch.randn(2, 3, 6, 6)
        )


def test_unfusible_graph_runs_as_traced(monkeypatch):
    model, inputs = build_resnet(), torch.randn(3, 3, 8, 8)
    expected = compute_relevance(model, inputs, exact=True)
    monkeypatch.setattr("dnnfl_fast.graph.convolutions.Convolution.activations", None)
    monkeypatch.setattr("dnnfl_fast.graph.convolutions.OneDnn.activations", None)
    monkeypatch.setattr("dnnfl_fast.graph.convolutions.Native.activations", None)
    torch.testing.assert_close(compute_relevance(model, inputs), expected)


def test_relevance_is_independent_of_batching_and_fusion_and_model_is_unchanged():
    model, inputs = build_resnet().train(), torch.randn(9, 3, 16, 16)
    before, original_inputs = copy.deepcopy(model.state_dict()), inputs.clone()
    actual = compute_relevance(model, inputs)
    assert len(actual) == 5
    for name, values in compute_relevance(model, inputs, exact=True, batch_size=1).items():
        assert_close(values, actual[name])
    assert all(
        r.isfinite().all() for r in compute_relevance(model, inputs, precision="bfloat16").values()
    )
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and torch.equal(inputs, original_inputs)
    assert all(weight.grad is None for weight in model.parameters())


def test_inputs_may_differ_in_size():
    model, inputs = build_resnet(), [torch.randn(3, size, size) for size in (8, 8, 12, 8)]
    loader = torch.utils.data.DataLoader(inputs)
    for name, values in compute_relevance(model, loader).items():
        assert_close(
            values, torch.cat([compute_relevance(model, one[None])[name] for one in inputs])
        )


def test_normalized_sum_is_split_by_magnitudes():
    model = WrappedFunction(
        lambda network, x: F.group_norm(x + network.inner(network.conv(x)) * -1, 1)
    )
    with torch.no_grad():
        model.conv.weight.copy_(torch.linspace(0.9, 0.999, 8).diag()[..., None, None])
        model.conv.bias.zero_()
    inputs = torch.randn(5, 3, 3, 3)
    actual = compute_relevance(model, inputs, layers=["inner", "relu#1"])
    one = model.first(model.stem(inputs)).detach().flatten(1)
    other = one * torch.linspace(0.9, 0.999, 8)
    assert_close(actual["inner"], actual["relu#1"] * other / (one + other + 1e-6))


def test_normalized_average_is_split_by_magnitudes():
    model = nn.Sequential(
        *(nn.Tanh(), nn.Conv1d(4, 4, 1), nn.AvgPool1d(2), nn.Flatten()),
        *(nn.LayerNorm(4), nn.Linear(4, 3)),
    )
    inputs = torch.randn(6, 4, 2)
    actual = compute_relevance(model, inputs, layers=["0", "2"])
    with torch.no_grad():
        sizes = model[:2](inputs).abs()
        output_relevance = actual["2"][..., None] * sizes / sizes.sum(2, keepdim=True)
    assert_close(
        actual["0"],
        sum_per_channel(apply_alpha_beta(model[1], inputs.tanh(), output_relevance)).detach(),
    )

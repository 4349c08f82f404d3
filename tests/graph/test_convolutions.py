from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from dnnfl_fast import kernels, models
from dnnfl_fast.graph import convolutions, select_sites
from dnnfl_fast.graph.cpu_passes import optimize_for_cpu
from dnnfl_fast.graph.fusion import fuse_graph
from dnnfl_fast.graph.nodes import INPUT, Schedule
from dnnfl_fast.kernels import convolution

pytestmark = pytest.mark.parametrize("instruction_set", kernels.list_instruction_sets())


@pytest.fixture(autouse=True)
def select_native_backend(instruction_set, monkeypatch):
    monkeypatch.setenv("DNNFL_BACKEND", "native")
    monkeypatch.setenv("DNNFL_ISA", instruction_set)


def create_winograd(weight, bias=None, padding=(1, 1), relu=False):
    geometry = {"stride": 1, "padding": padding, "dilation": 1, "groups": 1}
    convolution = convolutions.Winograd({"weight": weight, "bias": bias, **geometry})
    convolution.activation = F.relu if relu else None
    return convolution


@given(
    st.tuples(
        st.integers(1, 3), st.sampled_from([16, 48, 256]), st.integers(3, 41), st.integers(3, 41)
    ),
    st.sampled_from([16, 80]),
    st.tuples(st.integers(0, 2), st.integers(0, 2)),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_winograd_equals_a_direct_convolution_in_float64(shape, outputs, padding, extras):
    torch.manual_seed(0)
    has_bias, has_residual, relu = extras
    inputs, weight = torch.randn(shape).relu(), torch.randn(outputs, shape[1], 3, 3)
    bias = torch.randn(outputs) if has_bias else None
    expected = F.conv2d(
        inputs.double(), weight.double(), bias.double() if has_bias else None, 1, padding
    )
    scale = expected.abs().max()
    residual = torch.randn(expected.shape) if has_residual else None
    expected = expected + residual if has_residual else expected
    actual = create_winograd(weight, bias, padding, relu)(inputs, residual)
    assert (actual - (expected.relu() if relu else expected)).abs().max() < 1e-5 * scale


def test_winograd_is_exactly_zero_where_its_input_window_is():
    inputs, weight = torch.zeros(1, 32, 20, 20), torch.randn(32, 32, 3, 3)
    inputs[:, 17:, 6:11, 5:14] = torch.rand(15, 5, 9)
    assert torch.equal(
        create_winograd(weight)(inputs) == 0, F.conv2d(inputs, weight, padding=1) == 0
    )


def test_winograd_keeps_nan_through_its_relu():
    inputs = torch.randn(2, 32, 12, 12)
    inputs[1, 3, 4, 5] = torch.nan
    actual = create_winograd(torch.randn(32, 32, 3, 3), relu=True)(inputs)
    assert actual[0].isfinite().all() and actual[1, :, 3:6, 4:7].isnan().all()


class MixedBlock(nn.Module):
    """An inverted residual with squeeze-excitation, then a transformer block."""

    def __init__(self, activation):
        super().__init__()
        self.expand = nn.Sequential(nn.Conv2d(4, 24, 1), nn.ReLU6())
        self.depthwise = nn.Sequential(nn.Conv2d(24, 24, 5, padding=2, groups=24), activation)
        self.excite, self.project = nn.Conv2d(24, 24, 1), nn.Conv2d(24, 4, 1)
        self.query_key_value = nn.Linear(4, 12)
        self.up, self.gelu, self.down = nn.Linear(4, 20), nn.GELU("tanh"), nn.Linear(20, 4)

    def forward(self, images):
        hidden = self.depthwise(self.expand(10 * images))
        scale = self.excite(hidden.mean((2, 3), keepdim=True)).sigmoid()
        tokens = (self.project(scale * hidden) + images).flatten(2).mT
        heads = self.query_key_value(tokens).unflatten(2, (3, 2, 2)).permute(2, 0, 3, 1, 4).unbind()
        attended = F.scaled_dot_product_attention(*heads, scale=0.2)
        attended = attended + F.scaled_dot_product_attention(*heads, is_causal=True)
        tokens = attended.transpose(1, 2).flatten(2)
        return (tokens + self.down(self.gelu(self.up(tokens)))).flatten(1)


@pytest.mark.parametrize("activation", [nn.Hardtanh(0, 1), nn.Hardswish()])
@pytest.mark.parametrize("layers", ["project", "depthwise", "expand", "*"])
def test_cpu_passes_preserve_the_output_and_the_observed_values(layers, activation):
    model, inputs = MixedBlock(activation), torch.randn(3, 4, 6, 7)
    with models.borrowed(model):
        trace = models.trace(model, inputs[:2])
        keep = [site.node for site in select_sites(model, trace, layers)]
        graph = optimize_for_cpu(fuse_graph(trace.graph, keep), keep)
        actual, expected = {INPUT: inputs}, {INPUT: inputs}
        for each, values in ((graph, actual), (trace.graph, expected)):
            list(Schedule(each.nodes, [graph.output, *keep]).run(values, len(inputs)))
    torch.testing.assert_close(actual, expected)
    if layers == "project" and convolution.is_faster(model.up.weight):
        counts = Counter(node.op for node in graph.nodes)
        is_fused = isinstance(activation, nn.Hardswish)
        names = "gelu", "sigmoid", "mul", "add", "conv2d", "hardtanh", "pair"
        assert [counts[name] for name in names] == [0, 0, 1, 2, 3, not is_fused, is_fused]

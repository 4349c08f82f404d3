"""The CPU's convolution kernels, against torch in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from dnnfl_fast import kernels
from dnnfl_fast.graph.convolutions import NATIVE_ACTIVATIONS
from dnnfl_fast.kernels.convolution import ACTIVATIONS, PackedConvolution

FUNCTIONS = {name: function or torch.clone for function, name in NATIVE_ACTIVATIONS.items()}
BOUNDED_ACTIVATIONS = ("relu6", "sigmoid", "hardsigmoid")


@pytest.fixture(autouse=True, params=kernels.list_instruction_sets())
def select_native_backend(request, monkeypatch):
    monkeypatch.setenv("DNNFL_BACKEND", "native")
    monkeypatch.setenv("DNNFL_ISA", request.param)


def draw_pairs(minimum, maximum):
    return st.tuples(st.integers(minimum, maximum), st.integers(minimum, maximum))


def convolve_in_float64(inputs, weight, bias, *geometry):
    return F.conv2d(inputs, weight.double(), None if bias is None else bias.double(), *geometry)


def assert_matches_torch(shape, weight_shape, geometry, extras, activation, thread_count):
    torch.manual_seed(0)
    inputs = torch.randn(shape).permute(0, 3, 1, 2)
    inputs = inputs.contiguous() if "planar" in extras else inputs
    weight = torch.randn(weight_shape) / weight_shape[1:].numel() ** 0.5
    bias = torch.randn(len(weight)) if "bias" in extras else None
    scale = torch.randn(len(inputs), shape[-1], 1, 1) if "scale" in extras else None
    expected = inputs.double() if scale is None else inputs.double() * scale
    options = {"scale": scale}
    if "expansion" in extras:
        first_weight = torch.randn(len(weight), shape[-1], 1, 1) / shape[-1] ** 0.5
        first_bias = torch.randn(len(weight)) if "bias" in extras else None
        options["expansion"] = PackedConvolution(first_weight, first_bias), activation
        expected = FUNCTIONS[activation](convolve_in_float64(expected, first_weight, first_bias))
    if "means" in extras:
        options["means"] = torch.full((len(inputs), len(weight), 1, 1), torch.nan)
    expected = convolve_in_float64(expected, weight, bias, *geometry)
    residual = torch.randn(expected.shape) if "residual" in extras else None
    expected = FUNCTIONS[activation](expected if residual is None else expected + residual)
    layer = PackedConvolution(weight, bias, *geometry)
    actual = layer(inputs, residual, activation, **options)
    torch.testing.assert_close(actual.double(), expected, atol=2e-5, rtol=1e-5)
    if "means" in extras:
        means = options["means"].clone()
        torch.testing.assert_close(
            means[..., 0, 0].double(), expected.mean((2, 3)), atol=2e-5, rtol=1e-5
        )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: thread_count)
        assert torch.equal(layer(inputs, residual, activation, **options), actual)
    assert "means" not in extras or torch.equal(options["means"], means)


@given(
    st.tuples(st.integers(0, 3), st.integers(7, 19), st.integers(7, 19)),
    st.tuples(st.sampled_from([1, 3, 20, 130]), st.sampled_from([1, 7, 24, 43, 80])),
    draw_pairs(1, 4),
    st.tuples(draw_pairs(1, 3), draw_pairs(0, 5), draw_pairs(1, 2), st.sampled_from([1, 3])),
    st.sets(st.sampled_from(["bias", "residual", "planar"])),
    st.sampled_from(ACTIVATIONS),
    st.integers(2, 5),
)
def test_convolution_equals_torch(size, channels, filter_size, geometry, extras, name, threads):
    groups = geometry[-1]
    weight_shape = torch.Size([groups * channels[1], channels[0], *filter_size])
    shape = *size, groups * channels[0]
    assert_matches_torch(shape, weight_shape, geometry, extras, name, threads)


@given(
    st.tuples(st.integers(1, 3), st.integers(7, 60), st.integers(7, 60)),
    st.tuples(st.sampled_from([1, 3, 16]), st.sampled_from([5, 16, 24]), st.sampled_from([1, 3])),
    st.tuples(draw_pairs(1, 3), draw_pairs(0, 4), draw_pairs(1, 2)),
    st.sets(st.sampled_from(["bias", "residual", "planar", "means"])),
    st.sampled_from(ACTIVATIONS),
    st.integers(2, 5),
)
def test_convolution_in_bands_equals_torch(size, channels, geometry, extras, name, threads):
    group_channels, group_columns, groups = channels
    weight_shape = torch.Size([groups * group_columns, group_channels, 3, 2])
    shape = *size, groups * group_channels
    assert_matches_torch(shape, weight_shape, (*geometry, groups), extras, name, threads)


@given(
    st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 9), st.integers(1, 900)),
    st.integers(1, 500),
    st.sets(st.sampled_from(["bias", "residual", "scale"])),
    st.sampled_from(ACTIVATIONS),
    st.integers(2, 5),
)
def test_pointwise_convolution_equals_torch(shape, out_channels, extras, name, threads):
    weight_shape = torch.Size([out_channels, shape[-1], 1, 1])
    assert_matches_torch(shape, weight_shape, ((1, 1), (0, 0), (1, 1), 1), extras, name, threads)


@given(
    st.tuples(st.integers(1, 3), st.integers(7, 45), st.integers(7, 23)),
    st.tuples(st.integers(1, 40), st.integers(16, 70)),
    st.sampled_from([3, 5, 7]),
    st.tuples(st.sampled_from([(1, 1), (2, 2)]), draw_pairs(0, 8)),
    st.sets(st.sampled_from(["bias", "residual", "expansion", "means"])),
    st.sampled_from(ACTIVATIONS),
    st.integers(2, 5),
)
def test_depthwise_convolution_equals_torch(size, channels, side, geometry, extras, name, threads):
    shape = *size, channels["expansion" not in extras]
    weight_shape, geometry = torch.Size([channels[1], 1, side, side]), (*geometry, (1, 1))
    assert_matches_torch(shape, weight_shape, (*geometry, channels[1]), extras, name, threads)


@given(
    st.tuples(st.integers(1, 2), st.sampled_from([8, 24, 72, 100, 392]), st.integers(5, 12)),
    st.tuples(st.integers(64, 200), st.sampled_from([1, 3]), st.sampled_from([1, 2])),
    st.sampled_from([0.0, 0.1, 0.4]),
    st.sampled_from(["identity", "relu", "silu"]),
    st.booleans(),
)
def test_skipping_zeros_changes_no_bit(size, filters, density, activation, has_residual):
    torch.manual_seed(0)
    (image_count, channels, side), (out_channels, filter_side, groups) = size, filters
    inputs = torch.randn(image_count, groups * channels, side, side)
    inputs *= torch.rand_like(inputs) < density
    inputs[0, 0, 0, 0] = torch.nan
    weight = torch.randn(groups * out_channels, channels, filter_side, filter_side)
    arguments = weight, torch.randn(len(weight)), (1, 1), (filter_side // 2,) * 2, (1, 1), groups
    residual = torch.randn(image_count, len(weight), side, side) if has_residual else None
    sparse, dense = PackedConvolution(*arguments), PackedConvolution(*arguments)
    dense._may_skip_zeros = False
    results = [layer(inputs, residual, activation) for layer in (sparse, dense)]
    torch.testing.assert_close(*results, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nonfinite_weight_gives_nan_for_an_input_of_zero(value):
    weight = torch.ones(64, 64, 1, 1)
    weight[5, 7] = value
    outputs = PackedConvolution(weight)(torch.zeros(1, 64, 10, 10))
    assert torch.equal(outputs.isnan(), (torch.arange(64) == 5).view(-1, 1, 1).expand_as(outputs))


@pytest.mark.parametrize("width", range(1, 10))
def test_expansion_keeps_the_padding_of_narrow_images(width):
    shape, geometry = (2, 3, width, 5), ((1, 1), (2, 2), (1, 1), 24)
    extras = {"bias", "expansion", "means"}
    assert_matches_torch(shape, torch.Size([24, 1, 5, 5]), geometry, extras, "sigmoid", 2)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_keep_precision_sign_and_nan_at_every_magnitude(name):
    magnitudes = torch.cat([torch.logspace(-30, 38, 500), torch.linspace(0, 100, 2000)])
    values = torch.cat([magnitudes[magnitudes < 5e37], -magnitudes, torch.tensor([torch.nan])])
    layer = PackedConvolution(torch.ones(19, 1, 1, 1))
    actual = layer(values.view(-1, 1, 1, 1), activation=name).view(-1, 19).double()
    expected = FUNCTIONS[name](values.double())[:, None].expand_as(actual)
    torch.testing.assert_close(actual, expected, atol=3e-7, rtol=4e-7, equal_nan=True)
    is_normal = (expected == 0) | (expected.abs() > 1e-37) | (name != "sigmoid")
    assert torch.equal((actual > 0)[is_normal], (expected.float() > 0)[is_normal])
    infinity = torch.full((1, 1, 1, 1), torch.inf)
    assert layer(infinity, activation=name).isfinite().any() == (name in BOUNDED_ACTIVATIONS)


def test_arguments_that_a_kernel_would_misread_are_refused():
    layer, inputs = PackedConvolution(torch.ones(8, 4, 3, 3)), torch.ones(2, 4, 5, 5)
    for arguments in (
        {"inputs": inputs[:, :3]},
        {"inputs": inputs.half()},
        {"inputs": inputs[:, :, :2]},
        {"inputs": inputs, "residual": torch.ones(2, 7, 3, 3)},
        {"inputs": inputs, "scale": torch.ones(2, 4, 1, 1)},
        {"inputs": inputs, "means": torch.ones(2, 4, 1, 1)},
        {"inputs": inputs, "expansion": (PackedConvolution(torch.ones(4, 4, 1, 1)), "relu")},
    ):
        with pytest.raises(ValueError, match=r"expected float32|filter"):
            layer(**arguments)

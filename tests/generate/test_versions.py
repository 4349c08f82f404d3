import pytest
import torch
from torch import nn

from dnnfl_fast import InputError, generate
from tests.generate.networks import build_cnn, make_images


def test_int8_rounds_weights_by_row_and_inputs_by_their_calibrated_range():
    layer, inputs = nn.Linear(5, 3), torch.randn(40, 5)
    step = (inputs.max() - inputs.min()) / 255
    zero = int((-inputs.min() / step).round())
    rows = layer.weight.detach().abs().amax(1) / 127
    weight = torch.fake_quantize_per_channel_affine(
        layer.weight, rows, torch.zeros(3).int(), 0, -127, 127
    )
    rounded = torch.fake_quantize_per_tensor_affine(2 * inputs, float(step), zero, 0, 255)
    outputs = generate.version(layer, "int8", inputs)(2 * inputs)
    assert outputs.allclose(rounded @ weight.T + layer.bias, atol=1e-5)


def test_int8_is_close_to_the_model_and_independent_of_batch_size():
    model, inputs = build_cnn(), make_images(20)
    before, other = model(inputs), generate.version(model, "int8", inputs)
    assert 1e-4 < (other(inputs) - before).abs().max() < 0.2 and model(inputs).equal(before)
    assert other(inputs).equal(torch.cat([other(row) for row in inputs.split(1)]))


def test_int8_reaches_the_layers_that_torch_would_fuse_in_a_transformer():
    model, inputs = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), torch.rand(4, 5, 8)
    other = generate.version(model, "int8", inputs)
    with torch.no_grad():
        assert 1e-4 < (other(inputs) - model.eval()(inputs)).abs().max() < 0.1


def test_gradients_pass_through_the_rounding_of_int8():
    layer, inputs = nn.Linear(5, 1), torch.rand(40, 5)
    middle = inputs.mean(0, keepdim=True).requires_grad_()
    (gradient,) = torch.autograd.grad(generate.version(layer, "int8", inputs)(middle), middle)
    assert gradient.allclose(layer.weight, atol=0.005)


def test_float16_version_matches_the_half_precision_model():
    model, inputs = build_cnn(), make_images(20).half()
    actual = generate.version(model, "float16")(inputs)
    assert actual.dtype == torch.float16 and model[0].weight.dtype == torch.float32
    assert actual.allclose(model.half()(inputs), atol=4e-3)


def test_int8_needs_calibration_and_layers():
    with pytest.raises(InputError, match="calibration"):
        generate.version(build_cnn(), "int8")
    with pytest.raises(InputError, match="convolution or linear"):
        generate.version(nn.Flatten(), "int8", make_images())

"""Models as users hand them over: wrapped outputs, unused heads and low precision."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import dnnfl_fast as dnnfl
from tests import networks


class Wrapped(networks.Residual):
    def __init__(self, wrap):
        super().__init__()
        self.load_state_dict(networks.build_resnet().state_dict())
        self.wrap, self.auxiliary = wrap, nn.Linear(3, 3)

    def forward(self, x):
        return self.wrap(super().forward(x), x)


@pytest.fixture
def data():
    return torch.randn(20, 3, 16, 16), torch.randint(3, (20,))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda logits, x: (logits, x),
        lambda logits, x: {"scores": logits, "maps": x},
        lambda logits, x: {"aux": -logits, "logits": logits},
        lambda logits, x: SimpleNamespace(logits=logits),
    ],
)
def test_a_wrapped_output_gives_the_plain_models_result(data, wrap):
    plain = dnnfl.collect(networks.build_resnet(), data)
    networks.assert_spectra_equal(dnnfl.collect(Wrapped(wrap), data), plain)


def test_a_reference_that_takes_other_inputs_is_refused(image_directory):
    model, reference = networks.build_resnet(), networks.build_resnet()
    model.recipe, reference.recipe = dnnfl.Recipe(16, 16), dnnfl.Recipe(16, 16, mean=(0.5,))
    with pytest.raises(dnnfl.InputError, match="the reference takes other inputs"):
        dnnfl.collect(model, image_directory, reference=reference)


def test_an_activation_after_a_sum_still_runs_fused(data):
    model = networks.build_resnet()
    model.blocks[0].relu = nn.SiLU()
    assert dnnfl.localize(model, data, method="ochiai").notes["runner"] == "fused"


def test_two_possible_outputs_ask_for_a_choice(data):
    with pytest.raises(dnnfl.InputError, match="several tensors"):
        dnnfl.collect(Wrapped(lambda logits, x: (-logits, logits)), data)


def test_an_unused_head_is_not_executed_rather_than_dead(data):
    model = Wrapped(lambda logits, x: logits)
    assert dnnfl.layers(model, data).not_executed == ["auxiliary"]
    with pytest.raises(dnnfl.InputError, match="'auxiliary' was not executed"):
        dnnfl.collect(model, data, layers="auxiliary")
    assert "auxiliary" not in {s.layer for s in dnnfl.localize(model, data).suspects}


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_refused(data):
    with pytest.raises(dnnfl.InputError, match="TorchScript"):
        dnnfl.collect(networks.ScriptedWrapper(nn.ReLU()), data)


@pytest.mark.filterwarnings("ignore")
def test_a_dynamically_quantized_model_is_diagnosed_but_gives_no_gradients(data, image_directory):
    model = torch.ao.quantization.quantize_dynamic(networks.build_resnet(), {nn.Linear})
    assert dnnfl.localize(model, data).failed == (model(data[0]).argmax(1) != data[1]).sum()
    with pytest.raises(dnnfl.InputError, match="no gradients"):
        dnnfl.explain(model, image_directory, steps=2)
    assert not model.head._forward_hooks


@pytest.mark.parametrize("how", ["float16", "bfloat16", "autocast"])
def test_low_precision_counts_as_plain_hooks_do(data, how):
    dtype = torch.float32 if how == "autocast" else getattr(torch, how)
    model, (inputs, labels) = networks.build_resnet().to(dtype), data
    with torch.autocast("cpu", enabled=how == "autocast"):
        outputs, activations = networks.capture_activations(model, inputs.to(dtype), ["blocks.1"])
        spectrum = dnnfl.collect(model, data, layers="blocks.1", exact=how != "autocast")
        assert dnnfl.localize(model, data).suspects
    networks.assert_counts(spectrum, activations, outputs.argmax(1) != labels)

"""The default method on other kinds of model than it was developed on."""

import warnings

import pytest
import torch
from torch import nn

import dnnfl_fast as dnnfl
from dnnfl_fast.evaluation.causes import reestimate_statistics

IMAGES = torch.randn(96, 3, 8, 8, generator=torch.Generator().manual_seed(0))
TOKENS = torch.randint(50, (96, 6), generator=torch.Generator().manual_seed(0))


class TextClassifier(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.embedding, self.body = nn.Embedding(50, 16), body
        self.hidden, self.head = nn.Linear(16, 16), nn.Linear(16, 4)

    def forward(self, tokens):
        states = self.body(self.embedding(tokens))
        states = states[0] if isinstance(states, tuple) else states
        return self.head(self.hidden(states[:, -1]).tanh())


def build_transformer():
    block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    return TextClassifier(nn.TransformerEncoder(block, 2)), TOKENS, "body.layers.1.linear2"


def build_lstm():
    return TextClassifier(nn.LSTM(16, 16, batch_first=True)), TOKENS, "hidden"


def build_gru():
    return TextClassifier(nn.GRU(16, 8, batch_first=True, bidirectional=True)), TOKENS, "hidden"


def build_depthwise():
    convolutions = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3, groups=16), nn.Conv2d(16, 16, 1)
    units = (part for conv in convolutions for part in (conv, nn.BatchNorm2d(16), nn.ReLU6()))
    model = nn.Sequential(*units, nn.Flatten(), nn.Linear(256, 4))
    return reestimate_statistics(model, IMAGES), IMAGES, "3"


def create_labeled_data(model, inputs):
    """Label `inputs` with the model's predictions, with every fifth one wrong."""
    with torch.no_grad():
        return inputs, (model.eval()(inputs).argmax(1) + (torch.arange(96) % 5 == 0)) % 4


@pytest.mark.parametrize("build", [build_transformer, build_lstm, build_gru, build_depthwise])
def test_overscaled_unit_ranks_first(build):
    """These models are untrained, which may be anomalous, and 96 inputs may confirm nothing."""
    model, inputs, layer = build()
    data = create_labeled_data(model, inputs)
    assert dnnfl.localize(model, data).verdict in ("unlocalized", "anomalous")
    model.get_submodule(layer).weight.data[5] *= 100
    result = dnnfl.localize(model, data)
    assert (result.suspects[0].layer, result.suspects[0].index) == (layer, (5,))
    assert result.verdict in ("localized", "anomalous")


@pytest.mark.parametrize(("quantized", "examined"), [({"1", "3"}, {"2"}), ({"3"}, {"1"})])
def test_quantized_layers_are_named_as_not_examined(quantized, examined):
    """With no float layer left, the ReLU is ranked by its activity."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 16), nn.ReLU(), nn.Linear(16, 4))
    with warnings.catch_warnings(action="ignore"):
        model = torch.ao.quantization.quantize_dynamic(model, quantized)
        result = dnnfl.localize(model, create_labeled_data(model, IMAGES))
    assert result.verdict == "unlocalized" and "3" in result.notes["not examined"]
    assert {suspect.layer for suspect in result.suspects} == examined


def test_embedding_and_recurrent_layers_are_noted_as_partly_examined():
    model, inputs, _ = build_lstm()
    notes = dnnfl.localize(model, create_labeled_data(model, inputs)).notes
    assert notes["only weights examined"] == "embedding, body" and "not examined" not in notes


@pytest.mark.parametrize(
    ("key", "layer"), [("embedding.weight", "embedding"), ("body.weight_hh_l0", "body")]
)
def test_stored_nan_localizes_embedding_or_recurrent_unit(key, layer):
    model, inputs, _ = build_lstm()
    data = create_labeled_data(model, inputs)
    model.state_dict()[key][7, 7] = torch.nan
    result = dnnfl.localize(model, data)
    best = result.suspects[0]
    assert (result.verdict, best.layer, best.index) == ("localized", layer, (7,))


def test_overscaled_attention_head_is_named():
    model, inputs, _ = build_transformer()
    inputs = torch.randint(50, (400, 6), generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        labels = model.eval()(inputs).argmax(1)
    # These rows compute the second head's values.
    model.body.layers[1].self_attn.in_proj_weight.data[40:] *= 30
    result = dnnfl.localize(model, (inputs, labels))
    assert result.verdict == "localized" and "head 1 of body.layers.1.self_attn" in result.summary

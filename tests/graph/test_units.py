"""Unit groups partition a model's parameters, and each unit is one output channel."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from dnnfl_fast import models
from dnnfl_fast.graph import find_unit_groups
from dnnfl_fast.graph.units import units_of
from tests.graph.transformer_models import create_model_and_inputs


class Recurrent(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.embedding = nn.Embedding(20, 6)
        self.lstm = nn.LSTM(6, 5, batch_first=True, **options)

    def forward(self, tokens):
        return self.lstm(self.embedding(tokens))[0][:, -1]


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_norm = nn.BatchNorm2d(3)
        self.down = nn.Sequential(nn.Conv2d(3, 4, 2, 2), nn.BatchNorm2d(4), nn.PReLU())
        self.middle = parametrizations.weight_norm(nn.Conv2d(4, 4, 1))
        self.up = nn.Sequential(nn.ConvTranspose2d(4, 6, 2, 2, groups=2), nn.BatchNorm2d(6))
        self.norm = nn.GroupNorm(3, 9)
        self.head = prune.l1_unstructured(nn.Conv2d(9, 2, 1), "weight", 0.5)
        self.temperature = nn.Parameter(torch.tensor(2.0))
        self.unused = nn.Linear(2, 2)

    def forward(self, images):
        features = self.up(self.middle(self.down(self.input_norm(images))))
        return self.head(self.norm(torch.cat([features, images], 1))) / self.temperature


def create_tokens():
    return torch.randint(20, (2, 7))


def find_groups(model, inputs):
    with models.borrowed(model):
        trace = models.trace(model, inputs, all_outputs=True)
        return find_unit_groups(model, trace), units_of(model, trace)


def assert_partition(model, groups, unused=()):
    parameters = dict(model.named_parameters())
    keys = Counter(key for group in groups.values() for key in group.keys.values())
    assert {key: keys[key] for key in parameters} == {
        key: int(not key.startswith(unused)) for key in parameters
    }
    for group in groups.values():
        assert set(group.nodes) <= set(group.readers)
        assert {len(group.get_rows(role)) for role in group.keys} == {group.channels}


def test_unet_groups_have_their_kinds_and_roles():
    model = UNet()
    groups, layers = find_groups(model, torch.randn(2, 3, 4, 4))
    assert_partition(model, groups, unused=("unused",))
    statistics = ["scale", "shift", "mean", "variance"]
    assert {name: (g.kind, g.channels, list(g.keys)) for name, g in groups.items()} == {
        "input_norm": ("normalization", 3, statistics),
        "down.0": ("convolution", 4, ["weight", "bias", *statistics]),
        "down.2": ("parameter", 1, ["weight"]),
        "middle": ("convolution", 4, ["weight", "gain", "bias"]),
        "up.0": ("transposed-convolution", 6, ["weight", "bias", *statistics]),
        "norm": ("normalization", 9, ["scale", "shift"]),
        "head": ("convolution", 2, ["weight", "mask", "bias"]),
        "temperature": ("parameter", 1, ["weight"]),
    }
    assert list(layers) == ["down.0", "head"]


@pytest.mark.parametrize("group_count", [1, 2])
def test_replacing_a_unit_changes_only_its_output_channel(group_count):
    model = nn.Sequential(nn.ConvTranspose2d(4, 6, 2, groups=group_count))
    inputs = torch.randn(2, 4, 3, 3)
    group = find_groups(model, inputs)[0]["0"]
    for unit in range(6):
        weight = group.replace_rows("weight", [unit], group.get_rows("weight")[[unit]] + 1)
        outputs = torch.func.functional_call(model, {"0.weight": weight}, inputs)
        is_changed = (outputs - model(inputs)).abs().amax((0, 2, 3)) > 1e-5
        assert is_changed.nonzero().flatten().tolist() == [unit]


def test_recurrent_layer_has_a_subgroup_per_gate():
    groups, _ = find_groups(Recurrent(), create_tokens())
    assert {name: group.channels for name, group in groups.items()} == {"embedding": 6, "lstm": 20}
    assert groups["lstm"].subgroups["forget gate"] == (5, 6, 7, 8, 9)


def test_stacked_recurrent_layers_have_a_group_per_layer_and_direction():
    model = Recurrent(num_layers=2, bidirectional=True)
    groups, _ = find_groups(model, create_tokens())
    assert_partition(model, groups)
    names = [name for name, group in groups.items() if group.kind == "recurrent"]
    assert names == ["lstm.l0", "lstm.l0_reverse", "lstm.l1", "lstm.l1_reverse"]


@pytest.mark.parametrize("name", ["gpt2", "bert", "llama", "vit", "detr", "translator"])
def test_groups_partition_a_transformers_parameters(name):
    model, inputs = create_model_and_inputs(name)
    groups, layers = find_groups(model, inputs)
    assert_partition(model, groups)
    assert {name for name, group in groups.items() if group.is_layer} == set(layers)


@pytest.mark.parametrize(
    ("model_name", "name", "kind", "channels", "axis"),
    [
        ("gpt2", "transformer.h.0.mlp.c_fc", "dense", 64, 1),
        ("gpt2", "transformer.wpe", "embedding", 16, 1),
        ("gpt2", "transformer.wte", "dense", 30, 0),
        ("llama", "model.norm", "normalization", 16, 0),
        ("vit", "pos_embed", "parameter", 16, 2),
        ("vit", "cls_token", "parameter", 16, 2),
        ("vit", "blocks.0.ls1.gamma", "parameter", 16, 0),
        ("translator", "transformer.encoder.layers.0.self_attn.out_proj", "dense", 16, 0),
    ],
)
def test_group_has_its_kind_and_unit_axis(model_name, name, kind, channels, axis):
    group = find_groups(*create_model_and_inputs(model_name))[0][name]
    assert (group.kind, group.channels) == (kind, channels)
    assert group.layouts[group.main_role].axis == axis


@pytest.mark.parametrize(
    ("model_name", "name", "operand_count"),
    [
        ("gpt2", "transformer.h.0.attn.c_attn", 3),
        ("gpt2_eager", "transformer.h.0.attn.c_attn", 3),
        ("llama", "model.layers.0.self_attn.k_proj", 1),
        ("vit", "blocks.0.attn.qkv", 3),
        ("detr", "model.decoder.layers.0.encoder_attn.q_proj", 1),
        ("translator", "transformer.encoder.layers.0.self_attn.in_proj", 3),
        ("translator", "transformer.decoder.layers.0.multihead_attn.in_proj", 3),
    ],
)
def test_attention_projection_has_a_subgroup_per_head(model_name, name, operand_count):
    group = find_groups(*create_model_and_inputs(model_name))[0][name]
    expected = torch.arange(operand_count * 16).view(operand_count, 2, 8)[:, 1]
    assert group.kind == "attention"
    assert list(group.subgroups["head 1"]) == expected.flatten().tolist()
    assert len(group.subgroups) == 2 + operand_count


def test_model_that_reads_values_in_python_has_the_same_groups():
    def read_values(module, args):
        assert args[0].abs().max() < 1e9

    model, inputs = create_model_and_inputs("gpt2")
    expected, _ = find_groups(model, inputs)
    model.lm_head.register_forward_pre_hook(read_values)
    with models.borrowed(model):
        trace = models.trace(model, inputs)
        groups = find_unit_groups(model, trace)
    assert "reads a tensor's values" in trace.fallback_reason
    assert trace.sites["transformer.h.0.mlp.c_fc"].channels == 64
    assert {name: (g.kind, g.keys, g.subgroups) for name, g in groups.items()} == {
        name: (g.kind, g.keys, g.subgroups) for name, g in expected.items()
    }

import copy

import pytest
import torch
from torch import nn

from dnnfl_fast import models
from dnnfl_fast.diagnosis import transformations
from dnnfl_fast.graph import find_unit_groups


class MixedModel(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.dense = nn.Conv2d(3, 4, 3), nn.Linear(4 * 36, 48)
        self.lstm, self.norm = nn.LSTM(16, 16, batch_first=True), nn.LayerNorm(16)
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.eval().requires_grad_(False).attention.in_proj_bias.normal_()

    def forward(self, x):
        x = self.norm(self.lstm(self.dense(self.conv(x).relu().flatten(1)).view(-1, 3, 16))[0])
        return self.attention(x, x, x)[0].mean(1)


def list_candidates(model):
    trace = models.trace(model, torch.randn(2, 3, 8, 8))
    return [
        (group, transformation)
        for group in find_unit_groups(model, trace).values()
        for transformation in transformations.list_transformations(group, trace.graph)
    ]


def interleave_rotary_pairs(rows):
    order = [head + pair + half for head in range(0, 32, 8) for pair in range(4) for half in (0, 4)]
    return rows[order + list(range(32, 48))]


FAULTS = [
    ("conv.weight", lambda w: w.flip(2, 3), "flipped"),
    ("conv.weight", lambda w: w.transpose(2, 3), "height and width"),
    ("conv.weight", lambda w: w[:, [2, 1, 0]], "BGR"),
    ("conv.weight", lambda w: w.permute(2, 3, 1, 0).reshape(w.shape), "reshaped, not permuted"),
    ("dense.weight", lambda w: w.view(48, 4, 6, 6).permute(0, 2, 3, 1).flatten(1), "channels-last"),
    ("dense.weight", lambda w: 2 * w, "multiplied by 2"),
    ("lstm.", lambda w: torch.cat([w[:16], w[48:], w[16:48]]), "order 0, 3, 1, 2"),
    ("norm.weight", lambda w: w + 1, None),
    ("attention.out_proj.weight", lambda w: w.T, "axes are transposed"),
    ("attention.in_proj", interleave_rotary_pairs, "rotary pairs of each head are interleaved"),
    (
        "attention.in_proj",
        lambda w: torch.cat([w.split(8)[index] for index in (0, 2, 4, 1, 3, 5)]),
        "value are interleaved by head",
    ),
]


@pytest.mark.parametrize(("prefix", "damage", "clause"), FAULTS)
def test_fault_is_named_and_undone_by_one_candidate(prefix, damage, clause):
    reference = MixedModel()
    model, expected = copy.deepcopy(reference), reference.state_dict()
    for key, tensor in model.state_dict().items():
        if key.startswith(prefix):
            tensor.copy_(damage(expected[key]))
            assert not clause or clause in transformations.describe_change(
                tensor, expected[key], 1e-6
            )
    edits = [transformations.create_inverse_edit(t, group) for group, t in list_candidates(model)]
    states = [model.state_dict() | edit.values for edit in edits]
    assert sum(all(torch.equal(s[key], expected[key]) for key in expected) for s in states) == 1


def test_every_transformation_has_its_inverse():
    for group, transformation in list_candidates(MixedModel()):
        rows = group.get_rows(group.main_role)
        assert not torch.equal(transformation.apply(rows), rows)
        torch.testing.assert_close(transformation.invert(transformation.apply(rows)), rows)


def test_unrelated_tensors_have_no_description():
    torch.manual_seed(0)
    assert transformations.describe_change(torch.randn(8, 8), torch.randn(8, 8), 1e-6) is None


def test_initial_weights_are_recognized():
    torch.manual_seed(0)
    weight = nn.Linear(64, 64).weight
    assert transformations.find_initializer(weight) == "torch's default"
    assert transformations.find_initializer(weight + 0.06 * torch.randn(64, 64)) is None

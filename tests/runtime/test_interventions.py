import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from dnnfl_fast import InputError, models, training
from dnnfl_fast.graph.units import find_unit_groups
from dnnfl_fast.mutation.rewiring import Rewiring
from dnnfl_fast.runtime import ActivationPatch, Edit, Evaluator, Executor, OperationRef, TensorEdit
from dnnfl_fast.trees import TensorTree

GRAPH_AND_MODEL = pytest.mark.parametrize("exact", [False, True])


class TwoHeads(nn.Module):
    """Two inputs, two outputs, and unit groups of several kinds."""

    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(9, 4), nn.LayerNorm(4)
        self.upsample = nn.ConvTranspose1d(4, 6, 2, groups=2)
        self.hidden, self.head = nn.Linear(3, 4), nn.Linear(4, 2)
        self.offset, self.gain = nn.Parameter(torch.randn(1, 5, 4)), nn.Parameter(torch.ones(()))

    def forward(self, tokens, features):
        states = self.norm(self.embedding(tokens) + self.offset)
        scores = self.head(states.mean(1) + F.relu(self.hidden(features))) * self.gain
        return {"scores": scores, "signal": self.upsample(states.transpose(1, 2))}


def create_inputs(row_count=7):
    tokens, features = torch.randint(9, (row_count, 5)), torch.randn(row_count, 3)
    return TensorTree({"tokens": tokens, "features": features})


@GRAPH_AND_MODEL
def test_evaluator_edits_every_kind_of_unit_group_and_returns_every_output(exact):
    model, inputs = TwoHeads(), create_inputs()
    with models.borrowed(model):
        trace = models.trace(model, inputs, all_outputs=True)
        groups = find_unit_groups(model, trace)
        edits = {
            (name, role): Edit.of(
                group, [group.channels - 1], **{role: torch.randn_like(group.get_rows(role)[:1])}
            )
            for name, group in groups.items()
            for role in group.keys
        }
        evaluator = Evaluator(model, trace, exact)
        actual = evaluator([*edits.values(), None], inputs)
        sums = evaluator([*edits.values(), None], inputs, lambda out, _: out["signal"].sum((1, 2)))
    assert bool(evaluator.original.fallback_reason) == exact
    assert {edit_key for edit in edits.values() for edit_key in edit.rows} == set(
        model.state_dict()
    )
    copies = {key: edit.apply(model) for key, edit in edits.items()}
    for index, edited in enumerate([*copies.values(), model]):
        assert_close(actual[index].tensors, edited(**inputs.tensors))
    assert_close(sums, actual["signal"].sum((2, 3)))
    upsampled = copies["upsample", "weight"](**inputs.tensors)["signal"]
    assert (upsampled != model(**inputs.tensors)["signal"]).any(2).any(0).nonzero().tolist() == [
        [5]
    ]
    changed = copies["embedding", "weight"].embedding.weight != model.embedding.weight
    assert changed.any(0).tolist() == [False, False, False, True]


@GRAPH_AND_MODEL
def test_interventions_combine_and_are_differentiable(exact):
    model, inputs = TwoHeads(), create_inputs()
    weight = torch.randn(2, 4, requires_grad=True)
    expected_states = model.norm(model.embedding(inputs["tokens"]) + model.offset).square()
    hidden = expected_states.mean(1) + model.hidden(inputs["features"])
    expected = F.linear(hidden, weight, model.head.bias)
    interventions = [
        TensorEdit({"head.weight": weight}),
        ActivationPatch("norm", torch.square),
        Rewiring(OperationRef("", "relu"), 0),
    ]
    with models.borrowed(model):
        executor = Executor(model, models.trace(model, inputs, all_outputs=True), exact=exact)
        before = executor(inputs)["scores"]
        with torch.enable_grad():
            actual = executor.run_modified(inputs, interventions)["scores"]
        assert_close(executor.run_model(inputs)["scores"], before)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(each.sum(), weight) for each in (actual, expected)))


@GRAPH_AND_MODEL
def test_patch_of_last_site_reaches_the_outputs(exact):
    model, inputs = nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True)), torch.randn(5, 3)
    with models.borrowed(model):
        trace = models.trace(model, inputs)
        executor = Executor(model, trace, list(trace.sites.values()), exact)
        actual = executor.run_modified(inputs, [ActivationPatch(s, torch.neg) for s in "01"])
        with pytest.raises(InputError, match="site '2'"):
            executor.run_modified(inputs, [ActivationPatch("2", torch.neg)])
    assert_close(actual, -(-model[0](inputs)).relu())


def test_edit_upstream_of_a_prefix_is_not_ignored():
    model, inputs = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 2)), torch.randn(5, 3)
    early, late = TensorEdit({"0.bias": torch.ones(3)}), TensorEdit({"2.bias": torch.ones(2)})
    with models.borrowed(model):
        executor = Executor(model, models.trace(model, inputs))
        prefix = executor.compute_prefix(inputs, [late], 2)
        actual = [executor.run_from_prefix(prefix, slice(1, 4), [edit]) for edit in (early, late)]
    assert len(prefix.nodes) == 1
    assert_close(actual, [edit.apply(model)(inputs[1:4]) for edit in (early, late)])


@GRAPH_AND_MODEL
def test_training_restores_an_embedding_column_under_a_loss_on_all_outputs(exact):
    healthy, inputs = TwoHeads().requires_grad_(False), create_inputs(32)
    targets, model = TensorTree(healthy(**inputs.tensors)), copy.deepcopy(healthy)
    model.embedding.weight[:, 2] += 1

    def compute_loss(outputs, targets):
        return sum((outputs[k] - v).square().flatten(1).mean(1) for k, v in targets.tensors.items())

    with models.borrowed(model):
        trace = models.trace(model, inputs, all_outputs=True)
        group = find_unit_groups(model, trace)["embedding"]
        old = group.tensors["weight"]
        network = training.Network(model, trace, inputs, [old], exact=exact)
        options = {"loss": compute_loss, "layouts": {old: group.layouts["weight"]}}
        new = training.retrain(network, targets, {old: [2]}, steps=60, rate=0.15, **options)[old]
    assert torch.equal(new[:, [0, 1, 3]], old[:, [0, 1, 3]])
    assert_close(new, healthy.embedding.weight, atol=0.1, rtol=0)

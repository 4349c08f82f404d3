import copy
import io
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from dnnfl_fast import InputError, mutation
from dnnfl_fast.mutation import recurrent
from dnnfl_fast.mutation.recurrent import RecurrentMutant, prediction
from dnnfl_fast.runtime.batching import ElementLimit
from tests.mutation.recurrent.networks import (
    KINDS,
    SequenceClassifier,
    compute_naive_scores,
    make_tokens,
)

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
every_kind = pytest.mark.parametrize("kind", KINDS)
packed_or_not = pytest.mark.parametrize("packed", [False, True])
DYNAMIC = ["SC", "SR", "SGF", "SPR", "GC", "GGF", "GPR"]


def compute_distances(model, mutants, inputs):
    with torch.no_grad():
        scores = torch.stack([mutant.apply(model).eval()(inputs) for mutant in mutants])
        return (scores.softmax(2) - model(inputs).softmax(1)).abs().sum(2)


@every_kind
@packed_or_not
def test_stepped_model_matches_torch_values_and_gradients(kind, packed):
    model, inputs = SequenceClassifier(kind, packed).double(), make_tokens()
    results = []
    for candidate in (model, recurrent.stepped(model)):
        scores = candidate(inputs)
        results.append([scores, *torch.autograd.grad(scores.sum(), list(candidate.parameters()))])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("shape", [(5, 3), (2, 5, 3)])
def test_a_stepped_module_takes_an_initial_state_with_or_without_a_batch(shape):
    rnn = nn.LSTM(3, 4, 2, batch_first=True)
    inputs, state = torch.randn(shape), tuple(torch.randn(2, 2, *shape[:-2], 4))
    actual, expected = recurrent.stepped(rnn)(inputs, hx=state), rnn(inputs, state)
    torch.testing.assert_close(actual, expected, check_stride=True)


@every_kind
@packed_or_not
def test_dynamic_operators_match_naive_implementation(kind, packed):
    model, inputs = (
        SequenceClassifier(kind, packed).double().requires_grad_(False),
        make_tokens(3, 4),
    )
    gates = list(recurrent.GATES[model.rnn.mode])
    states = ["both", "hidden", "cell", "both"] if "lstm" in kind else ["hidden"] * 3
    changed = 0
    for seed, (gate, state) in enumerate(zip(gates, states, strict=True)):
        for mutant in recurrent.sample(model, inputs, 7, seed, DYNAMIC, gate=gate, state=state):
            scores = mutant.apply(model)(inputs)
            torch.testing.assert_close(
                scores, compute_naive_scores(model, mutant, inputs), atol=1e-5, rtol=0
            )
            changed += not scores.allclose(model(inputs), atol=1e-4)
    assert changed >= 6 * len(gates)


@pytest.mark.parametrize(("kind", "first_row"), [("deep lstm", 0), ("deep gru", 6)])
def test_weight_operators_change_the_first_gate_of_their_units_only(kind, first_row):
    model = SequenceClassifier(kind)
    for mutant in recurrent.sample(model, make_tokens(), 12, operators=["WGF", "WPR"], ratio=0.4):
        before, after = model.state_dict(), mutant.apply(model).state_dict()
        cell = f"l{mutant.depth}{'_reverse' * mutant.reverse}"
        keys = [key for key in before if not before[key].equal(after[key])]
        assert keys == [f"rnn.weight_ih_{cell}", f"rnn.weight_hh_{cell}"]
        rows = [first_row + unit - 6 * mutant.reverse for unit in mutant.units]
        for key in keys:
            assert (before[key] != after[key]).any(1).nonzero()[:, 0].tolist() == rows
            old, new = before[key][rows], after[key][rows]
            if mutant.operator == "WPR":
                torch.testing.assert_close(new, old.round(decimals=2))
            else:
                assert 0.03 < (new / old).std() < 0.2


@every_kind
@packed_or_not
def test_batched_mutants_match_mutated_copies(kind, packed, device):
    model, inputs = SequenceClassifier(kind, packed).double().to(device), make_tokens().to(device)
    gate = "candidate" if packed else None
    mutants = recurrent.sample(model, inputs, 45, gate=gate, ratio=0.5, deviation=1.5, digits=0)
    with torch.no_grad():
        expected = torch.stack([mutant.apply(model)(inputs).argmax(1) for mutant in mutants])
        killed = (expected != model(inputs).argmax(1)).double().mean(0)
    assert recurrent.predict(model, mutants, inputs).equal(expected)
    assert recurrent.ks1(model, mutants, inputs).equal(killed)
    assert killed.any()


@pytest.mark.parametrize("kind", ["lstm", "gru", "deep lstm"])
@pytest.mark.parametrize("last", [nn.Identity(), nn.Softmax(1), nn.LogSoftmax(1)])
def test_ks2_is_the_mean_distance_of_probabilities_at_each_step(kind, last):
    classifier, inputs = SequenceClassifier(kind), make_tokens(130, 3)
    model = nn.Sequential(classifier, last)
    mutants = recurrent.sample(model, inputs, 4, operators=["WGF", "SGF", "GC"], every_step=True)
    assert [mutant.time for mutant in mutants] == [None, 0, 1, 2, 0, 1, 2, None]
    renamed_mutants = [replace(mutant, layer="rnn") for mutant in mutants[1:-1]]
    expected = compute_distances(classifier, renamed_mutants, inputs).view(2, 3, -1).mean(0).T
    torch.testing.assert_close(recurrent.ks2(model, mutants, inputs), expected, atol=1e-5, rtol=0)


def test_no_mutant_acts_on_padding():
    model, inputs = SequenceClassifier(), make_tokens(140)
    mask = inputs != 0
    mutants = recurrent.sample(model, inputs, 1, operators="SC", every_step=True)
    masked, plain = (recurrent.ks2(model, mutants, inputs, mask) for mask in (mask, None))
    assert plain.all()
    assert masked.equal(plain * mask)
    assert recurrent.ks2(SequenceClassifier(packed=True), mutants, inputs)[~mask].max() < 1e-5
    mask[:, 3:] = False
    assert {m.time for m in recurrent.sample(model, inputs, mask=mask)} == {None, 0, 1, 2}


def test_ks2_is_nan_without_mutants_and_zero_past_sequence_end():
    scores = recurrent.ks2(
        SequenceClassifier(), [RecurrentMutant("SC", "rnn", part="cell", time=9)], make_tokens()
    )
    assert scores[:, :9].isnan().all()
    assert scores[:, 9].max() < 1e-5


def test_modules_may_be_several_subclassed_pruned_and_called_twice():
    class Doubling(nn.GRU):
        def forward(self, inputs):
            return super().forward(2 * inputs)[0].mul_(2)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.idle, self.first, self.second = nn.GRU(1, 1), Doubling(4, 4), nn.LSTM(4, 4)

        def forward(self, inputs):
            inputs = inputs.mul_(3).transpose(0, 1)
            return self.second(self.first(inputs.add_(self.first(inputs))))[0][-1]

    model, inputs = Model().double(), torch.randn(5, 3, 4).double()
    prune.l1_unstructured(model.second, "weight_hh_l0", 0.5)
    mutants = recurrent.sample(model, inputs, 2, operators="SGF", every_step=True)
    assert {mutant.layer for mutant in mutants} == {"first", "second"}
    with torch.no_grad():
        scores = torch.stack([m.apply(model)(inputs.clone()).softmax(1) for m in mutants])
        expected = (scores - model(inputs.clone()).softmax(1)).abs().sum(2).view(2, 3, 5).mean(0)
    torch.testing.assert_close(recurrent.ks2(model, mutants, inputs), expected.T.float())
    with pytest.raises(InputError, match="reach no step of 'idle'"):
        recurrent.sample(model, inputs, layers=["idle", "first"])
    with pytest.raises(InputError, match="plain weights"):
        recurrent.sample(model, inputs, operators="WGF", layers="second")
    assert len(recurrent.predict(model, recurrent.sample(model, inputs, 18), inputs)) == 18


def test_every_step_covers_longest_sequence_of_any_batch():
    inputs = make_tokens(300)
    inputs[:, 2:], inputs[1] = 0, 5
    mutants = recurrent.sample(
        SequenceClassifier(packed=True), inputs, 1, operators="SC", every_step=True
    )
    assert [mutant.time for mutant in mutants] == list(range(7))


def test_long_sequences_are_stepped_in_smaller_batches_to_the_same_result(monkeypatch):
    model, inputs = SequenceClassifier().double(), make_tokens()
    mutants = recurrent.sample(model, inputs, 18)
    expected, sizes = recurrent.predict(model, mutants, inputs), set()
    monkeypatch.setattr(prediction, "MAX_TENSOR", ElementLimit(4 * 7 * 6, 4 * 7 * 6))
    model.register_forward_pre_hook(lambda module, given: sizes.add(len(given[0])))
    assert recurrent.predict(model, mutants, inputs).equal(expected) and sizes == {4, 1}


def test_predict_and_assess_accept_mixed_mutant_types():
    model, inputs = SequenceClassifier(), make_tokens(20)
    mutants = recurrent.sample(model, inputs, 9) + mutation.sample(model, inputs, 3)
    expected = torch.stack([mutant.apply(model)(inputs).argmax(1) for mutant in mutants])
    changes = (expected != model(inputs).argmax(1)).sum(1)
    assert mutation.predict(model, mutants, inputs).equal(expected) and changes[:9].any()
    assert mutation.assess(model, inputs, mutants).scores.changes.equal(changes)


def test_the_default_is_ten_different_mutants_for_each_operator():
    model, inputs = SequenceClassifier("deep lstm"), make_tokens()
    mutants = recurrent.sample(model, inputs)
    assert Counter(m.operator for m in set(mutants)) == dict.fromkeys(recurrent.OPERATORS, 10)
    assert mutants == recurrent.sample(model, inputs) != recurrent.sample(model, inputs, seed=1)


def test_model_is_unchanged():
    model, inputs = SequenceClassifier("deep lstm").train(), make_tokens()
    before, attributes = model(inputs), set(vars(model.rnn))
    recurrent.ks1(model, recurrent.sample(model, inputs, 9), inputs)
    assert model.training
    assert set(vars(model.rnn)) == attributes
    assert model(inputs).equal(before)
    model(inputs).sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())


def test_mutants_and_mutated_models_round_trip(tmp_path):
    model, inputs = SequenceClassifier(), make_tokens()
    mutants = recurrent.sample(model, inputs, 9)
    mutation.save(mutants, tmp_path / "mutants.json")
    assert mutation.load(tmp_path / "mutants.json") == mutants
    mutated, file = mutants[2].apply(model), io.BytesIO()
    torch.save(mutated, file)
    copies = [copy.deepcopy(mutated), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    expected = mutated(inputs)
    nn.init.zeros_(mutated.rnn.weight_hh_l0)
    assert all(other(inputs).equal(expected) for other in copies)
    assert not expected.allclose(model(inputs))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"operators": "GF"}, "unknown recurrent operator"),
        ({"gate": "forget"}, "choose from update, reset, candidate"),
        ({"state": "cell"}, "choose from hidden"),
        ({"layers": "head"}, "unknown recurrent layer 'head'"),
        ({"ratio": 2}, "ratio"),
        ({"deviation": float("nan")}, "deviation"),
        ({"deviation": 0}, "deviation must be a positive"),
        ({"operators": "SC,SR", "gate": "reset"}, "gate applies only to WGF"),
        ({"operators": "WGF", "every_step": True}, "every_step applies only to SC"),
        ({"operators": "WPR", "digits": 30}, "WPR is inapplicable"),
        ({"digits": 400}, "digits"),
        ({"mask": torch.ones(9)}, "mask"),
    ],
)
def test_invalid_argument_error_names_parameter(arguments, message):
    with pytest.raises(InputError, match=message):
        recurrent.sample(SequenceClassifier("gru"), make_tokens(), **arguments)


def test_incompatible_model_mask_or_mutant_is_rejected():
    model, inputs = SequenceClassifier(), make_tokens()
    mutants = recurrent.sample(model, inputs, 3)
    with pytest.raises(InputError, match=r"no nn\.LSTM"):
        recurrent.sample(nn.Linear(2, 2), torch.ones(2, 2))
    with pytest.raises(InputError, match="no cell l0_reverse"):
        recurrent.predict(model, [replace(mutants[2], reverse=True)], inputs)
    with pytest.raises(InputError, match="already stepped or mutated"):
        recurrent.predict(mutants[2].apply(model), mutants, inputs)
    with pytest.raises(InputError, match="class scores"):
        recurrent.predict(nn.LSTM(2, 6), [replace(mutants[2], layer="")], torch.ones(7, 3, 2))
    with pytest.raises(InputError, match="mask has 3 steps, but the model runs 7"):
        recurrent.predict(model, mutants, inputs, inputs[:, :3] != 0)
    with pytest.raises(InputError, match="exact does not apply"):
        mutation.predict(model, mutants, inputs, exact=True)
    with pytest.raises(InputError, match="act at a step"):
        recurrent.ks2(model, mutants[:2], inputs)

import copy
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import dnnfl_fast as dnnfl
from dnnfl_fast.errors import InputError
from dnnfl_fast.oracles.majority import NO_LABEL, Majority
from tests import networks


def make_column_voters(count):
    """Voters that each answer with one column of the inputs, and raise on a negative one."""

    def make_voter(column):
        def select_column(inputs):
            if (inputs[:, column] < 0).any():
                raise ArithmeticError("negative")
            return inputs[:, column]

        return select_column

    return [make_voter(column) for column in range(count)]


def add_class_bias(model, class_index):
    other = copy.deepcopy(model)
    other.head.bias.data[class_index] += 0.05
    return other


@given(
    st.integers(3, 6).flatmap(
        lambda n: st.lists(st.lists(st.integers(-1, 2), min_size=n, max_size=n), min_size=1)
    ),
    st.sampled_from([0, 0.3, 0.5, 2 / 3, 0.9]),
)
def test_most_frequent_label_wins_if_it_has_the_share_and_no_tie(table, share):
    vote = Majority(make_column_voters(len(table[0])), share).vote(torch.tensor(table))
    for row, labels in enumerate(table):
        ranked = [*Counter(x for x in labels if x >= 0).most_common(), (None, 0), (None, 0)]
        (winner, winner_count), (_, second) = ranked[:2]
        decided = winner_count / len(labels) > share and winner_count > second
        assert vote.decided[row] == decided
        assert vote.dissent[:, row].tolist() == [decided and x != winner for x in labels]
        assert vote.crashed[:, row].tolist() == [x < 0 for x in labels]
        assert not decided or vote.select_winning_answers()[row] == winner


def test_value_with_most_neighbors_wins_with_a_tolerance():
    table = [[1, 1.5, 2, 9], [0, 0.5, 1, 1.5], [3, 3, 3, torch.nan], [0, 0, 5, 5]]
    vote = Majority(make_column_voters(4), tolerance=0.5).vote(torch.tensor(table))
    assert vote.decided.tolist() == [True, False, True, False]
    assert vote.select_winning_answers()[vote.decided].flatten().tolist() == [1.5, 3]
    assert vote.dissent.T[vote.decided].tolist() == [[False, False, False, True]] * 2


def test_scores_arrays_and_lists_of_labels_vote_together():
    model, inputs = networks.build_resnet().train(), torch.randn(20, 3, 16, 16)
    expected = networks.build_resnet()(inputs).argmax(1)
    voters = [model, lambda x: model(x).numpy(), lambda x: model(x).argmax(1).tolist()]
    assert torch.equal(Majority(voters, share=0.9).labels(inputs), expected)
    assert model.training


@pytest.mark.parametrize("model_votes", [False, True])
def test_oracle_fails_disagreements_and_excludes_undecided_inputs(model_votes):
    base, inputs = networks.build_resnet(), torch.randn(200, 3, 16, 16)
    voters = [add_class_bias(base, class_index) for class_index in range(3)]
    model = voters[0] if model_votes else add_class_bias(voters[0], 1)
    labels = torch.stack([voter(inputs).argmax(1) for voter in voters])
    expected = labels.mode(0).values
    decided = (labels == expected).sum(0) >= 2
    failed = int(((model(inputs).argmax(1) != expected) & decided).sum())
    assert failed and not decided.all()
    assert torch.equal(Majority(voters).labels(inputs), expected.where(decided, NO_LABEL))

    result = dnnfl.localize(model, inputs, oracle=Majority(voters), method="ochiai")
    assert result.tests["majority"] == (decided.sum() - failed, failed, (~decided).sum())


def test_model_that_is_also_a_voter_can_be_diagnosed():
    model, inputs = networks.build_resnet(), torch.randn(40, 3, 16, 16)
    oracle = Majority([model, nn.Sequential(model), add_class_bias(model, 0)])
    assert dnnfl.localize(model, inputs, oracle=oracle).neurons == 5 * 8 + 3


def test_oracle_tests_continuous_outputs():
    model, inputs = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 1)), torch.randn(50, 2)
    truth = copy.deepcopy(model)
    voters = [lambda x: truth(x)[:, 0] + (x[:, 0] > 0)] * 2 + [truth]
    spectrum = dnnfl.collect(model, inputs, oracle=Majority(voters, tolerance=0.1))
    assert spectrum.failed == (inputs[:, 0] > 0).sum() == 50 - spectrum.passed


def test_tolerance_ignores_the_fused_graph_rounding():
    model = networks.build_resnet()
    oracle = Majority([model, copy.deepcopy(model), copy.deepcopy(model)], tolerance=0)
    assert dnnfl.collect(model, torch.randn(20, 3, 16, 16), oracle=oracle).passed == 20


def test_compiled_voters_run_their_compiled_code():
    model, inputs = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 2)), torch.randn(9, 2)

    def compile_with_negation(graph, examples):
        return lambda *args: [-output for output in graph(*args)]

    miscompiled = torch.compile(copy.deepcopy(model), backend=compile_with_negation)
    oracle = Majority([model, miscompiled, lambda x: miscompiled(x)])
    assert dnnfl.collect(model, inputs, oracle=oracle).failed == 9
    assert miscompiled.training


def test_voter_cannot_modify_the_other_voters_inputs():
    voters = [lambda x: x.neg_(), lambda x: x, lambda x: x]
    inputs = torch.tensor([[0.0, 1.0]])
    assert Majority(voters).vote(inputs).dissent.flatten().tolist() == [True, False, False]
    assert inputs.tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("voters", "options", "message"),
    [
        ([abs, abs], {}, "3 or more"),
        (nn.Linear(2, 2), {}, "a list or a dictionary"),
        ([abs, abs, "resnet50"], {}, "model or function"),
        ([abs] * 3, {"share": 1}, "share must be"),
        ([abs] * 3, {"tolerance": float("nan")}, "tolerance must be"),
        ([abs, abs, lambda x: x[:, 0]], {}, "give a tolerance"),
        ([abs, abs, lambda x: x.repeat(1, 2)], {}, "one shape"),
        ([abs, abs, lambda x: x.repeat(2, 1)], {}, "a row per input"),
        ([abs, nn.Linear(5, 2), nn.Linear(6, 2)], {}, "too few voters.*Linear#1 raised"),
    ],
)
def test_invalid_voters_and_settings_are_rejected(voters, options, message):
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    with pytest.raises(InputError, match=message):
        dnnfl.collect(model, torch.randn(4, 2), oracle=Majority(voters, **options))

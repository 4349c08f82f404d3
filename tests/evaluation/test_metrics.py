import math

import pytest
import torch

import dnnfl_fast as dnnfl
from dnnfl_fast.evaluation import e_inspect, exam, fault_rank
from tests.networks import build_resnet

SCORES = {"a": torch.tensor([0.9, 0.5, 0.5]), "b": torch.tensor([0.5, math.inf, math.nan, 0.1])}


def test_a_rank_is_the_mean_position_of_its_score_in_a_sorted_list():
    scores = {"a": torch.randint(6, (20,)), "b": torch.randint(6, (9,))}
    ordered = sorted(torch.cat(list(scores.values())).tolist(), reverse=True)
    for layer, values in scores.items():
        for unit, value in enumerate(values.tolist()):
            positions = [rank for rank, score in enumerate(ordered, 1) if score == value]
            assert fault_rank(scores, [(layer, (unit,))]) == sum(positions) / len(positions)


@pytest.mark.parametrize(
    ("locations", "rank"),
    [
        ([("b", (1,))], 1),
        ([("b", (2,))], 7),
        ([("b", (3,)), ("a", (1,))], 4),
        ([("a", ())], 2),
        ([("a", (1,)), ("a", (2,))], 2 + (1 + 1 + 2) / 3),
    ],
    ids=["infinity", "NaN", "the better of two", "a whole layer", "two of three that tie"],
)
def test_special_ranks(locations, rank):
    assert fault_rank(SCORES, locations) == pytest.approx(rank)


def test_units_that_a_localization_does_not_list_tie_last():
    data = torch.randn(20, 3, 16, 16), torch.randint(3, (20,))
    full, truncated = (
        dnnfl.localize(build_resnet(), data, method="deep-sbfl", top=k) for k in (43, 3)
    )
    third, tenth = ([(s.layer, s.index)] for s in (full.suspects[2], full.suspects[9]))
    assert (fault_rank(truncated, third), fault_rank(full, tenth)) == (3, 10)
    assert fault_rank(truncated, tenth) == (4 + 43) / 2


def test_e_inspect_and_exam():
    assert [e_inspect([1, 1.5, 5, 5.5, 80], n) for n in (1, 5, 10, 100)] == [1, 3, 4, 5]
    assert exam(2.5, 1000) == 0.0025


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fault_rank(SCORES, []), "locations"),
        (lambda: fault_rank(SCORES, [("c", (0,))]), "layer 'c'"),
        (lambda: fault_rank(SCORES, [("a", (-1,))]), "no unit"),
        (lambda: e_inspect([1], 0), "n must"),
        (lambda: exam(11, 10), "rank"),
    ],
)
def test_invalid_argument_error_names_cause(call, message):
    with pytest.raises(dnnfl.InputError, match=message):
        call()

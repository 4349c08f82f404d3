import json
import math
import shutil

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dnnfl_fast as dnnfl
from dnnfl_fast.cli import main
from dnnfl_fast.diagnosis.deep_sbfl import compute_log_deep_dstar, compute_normalized_log_scores
from tests import networks

BACKWARD = "deep-sbfl-backward"


@pytest.mark.parametrize(
    ("ep", "ef", "score"),
    [
        *[(2.9, 3.2, 7.7e15), (1.3, 1.4, 2.5e4), (1.5, 1.3, 2.1e3), (-1.1, -1.0, 11)],
        *[(1.2, 1.6, 1.9e6), (-0.1, -0.6, 1.4e-33), (6.5, 6.5, 5.1e25), (-0.1, -0.1, 5.0e-33)],
        *[(-4.4, -4.4, 1.9e20), (1, 1, 0.5), (0, 0, 0)],
        *[(3, -2, 0), (-1, 2, 3**32)],  # The two cases that the paper's example lacks.
    ],
)
def test_deep_dstar_gives_the_papers_scores(ep, ef, score):
    log = compute_log_deep_dstar(*torch.tensor([ep, ef], dtype=torch.float64))
    assert math.exp(log) == pytest.approx(score, rel=0.03, abs=0)


def test_normalized_scores_neither_overflow_nor_tie_at_one():
    ones = torch.ones(2, 1, dtype=torch.float64)
    rows = {"far": [1e30, 1e28], "near": [1e30, 1e29], "silent": [0.0, 0.0]}
    logs = compute_normalized_log_scores(
        {name: ones * torch.tensor(row) for name, row in rows.items()}
    )
    assert float(logs["far"][0]) == pytest.approx(-1e-64, rel=1e-4, abs=0)
    assert float(logs["near"][0]) == pytest.approx(-1e-32, rel=1e-4, abs=0)
    assert logs["silent"].tolist() == [-math.inf] * 2


@pytest.fixture
def example():
    """The paper's section 3.4. Weights that its text omits are fitted to its tables 2 and 3."""
    inputs = torch.tensor([[0.31, 0.10], [0.33, -0.055], [-0.30, 0.26], [-0.23, 0.33]])
    model = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 3))
    values = {
        "0.weight": [[5.0, 1.8], [1.28, -1.2], [-1.52, 0.07]],
        "0.bias": [1.1, 0.85, 0.73],
        "2.weight": [[-0.75, 1.6, -0.2], [1.3, -0.59, -0.37], [-0.702, -0.416, 0.858]],
        "2.bias": [-0.35, -0.6, 0.6],
    }
    model.load_state_dict({key: torch.tensor(value) for key, value in values.items()})
    return model, (inputs, torch.tensor([1, 0, 2, 1]))


def assert_near(tensor, rows, tolerance):
    torch.testing.assert_close(tensor, torch.tensor(rows).double(), rtol=0, atol=tolerance)


def test_the_papers_example_forward(example):
    """Each of its sums adds two outputs that are rounded to two digits."""
    result = dnnfl.localize(*example, method="deep-sbfl")
    assert_near(result.spectrum["0"].sums, [[2.9, 1.3, 1.5], [3.2, 1.4, 1.3]], 0.1)
    assert_near(result.spectrum["2"].sums, [[-1.1, 1.2, -0.1], [-1.0, 1.6, -0.6]], 0.12)
    assert (result.verdict, result.passed, result.failed) == ("ranked", 2, 2)
    assert [(s.layer, s.index) for s in result.suspects[:2]] == [("0", (0,)), ("2", (1,))]


def test_the_papers_example_backward(example):
    result = dnnfl.localize(*example, method=BACKWARD, negatives="keep")
    assert_near(result.spectrum["0"].contributions, [[6.5, -0.1, -4.4]] * 2, 0.05)
    assert_near(result.spectrum["2"].contributions, [[0, 1, 1]] * 2, 0)
    ranks = [(s.layer, *s.index, s.rank) for s in result.suspects]
    assert ranks[:3] == [("0", 0, 1), ("2", 1, 2.5), ("2", 2, 2.5)]


def test_scores_are_normalized_by_layer_with_given_exponent(example):
    result = dnnfl.localize(*example, method="deep-sbfl", exponent=2, layers="1")
    ep, ef = result.spectrum["1"].sums
    scores = ef**2 / (ef + ep)
    expected = sorted((scores / scores.sum()).tolist(), reverse=True)
    assert [s.score for s in result.suspects] == pytest.approx(expected)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 2, 1)
        self.left = nn.Conv2d(2, 2, 3, padding=1, groups=2)
        self.right = nn.Conv2d(1, 2, 3, padding=1)
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        x = self.stem(x).relu()
        branches = torch.cat([self.left(x), self.right(x.chunk(2, 1)[1])], 1)
        x = (branches + F.pad(x, (0, 0, 0, 0, 1, 1))).relu()
        return self.head(F.max_pool2d(x, 2).flatten(1))


def propagate_elementwise(totals, weight, source, width, move):
    passed = torch.zeros(2, width, dtype=torch.float64)
    for neuron, row in enumerate(weight.detach().double()):
        for index, fractions in enumerate((row / row.sum()).reshape(len(row), -1)):
            for outcome in (0, 1):
                for term in totals[outcome, neuron] * fractions:
                    side, term = (1 - outcome, -term) if move and term < 0 else (outcome, term)
                    passed[side, source(neuron, index)] += term
    return passed


@pytest.mark.parametrize("negatives", ["move", "keep"])
def test_contributions_follow_branches_groups_and_residual_sums(negatives, device):
    model, move = Branching(), negatives == "move"
    data = torch.randn(30, 3, 4, 4), torch.randint(3, (30,))
    sums = dnnfl.localize(model, data, method=BACKWARD, negatives=negatives, device=device).spectrum
    predicted = sums.predicted.double().cpu()
    half = propagate_elementwise(predicted, model.head.weight, lambda _, i: i // 4, 4, move) / 2
    stem = half[:, 1:3] + propagate_elementwise(
        half[:, :2], model.left.weight, lambda n, _: n, 2, move
    )
    stem += propagate_elementwise(half[:, 2:], model.right.weight, lambda *_: 1, 2, move)
    for name, expected in {"left": half[:, :2], "right": half[:, 2:], "stem": stem}.items():
        torch.testing.assert_close(sums[name].contributions.cpu(), expected)


def test_zero_sum_weights_give_finite_contributions(example):
    model, (inputs, _) = example
    with torch.no_grad():
        model[2].weight[:] = torch.tensor([[0.0, 0, 0], [1, -0.5, -0.5], [0, 0, 0]])
    data = inputs, torch.tensor([1, 0, 2, 1])
    sums = dnnfl.localize(model, data, method=BACKWARD, negatives="keep").spectrum
    assert_near(sums["0"].contributions, [[5e5, -2.5e5, -2.5e5]] * 2, 1e-3)


def test_without_failures_nothing_is_ranked(example):
    model, (inputs, _) = example
    result = dnnfl.localize(model, (inputs, torch.tensor([1, 1, 2, 2])), method="deep-sbfl")
    assert (result.verdict, result.suspects) == ("no-failures", [])


@pytest.mark.parametrize(
    "option", [{"exponent": 0}, {"exponent": math.nan}, {"negatives": "drop"}, {"unit": "element"}]
)
def test_invalid_option_is_named(example, option):
    with pytest.raises(dnnfl.InputError, match=next(iter(option))):
        dnnfl.localize(*example, method=BACKWARD, **option)


@pytest.mark.parametrize("method", ["deep-sbfl", BACKWARD])
def test_the_command_merges_parts_without_the_model(image_directory, tmp_path, capsys, method):
    def run(*arguments):
        assert main([*map(str, arguments), "--json", "--exponent", "3"]) == 0
        return json.loads(capsys.readouterr().out)

    localize = "localize", f"{networks.__file__}:build_resnet", "--method", method
    for part, others in (("a", "?[0-4].png"), ("b", "?[5-9].png")):
        shutil.copytree(image_directory, tmp_path / part, ignore=shutil.ignore_patterns(others))
        run(*localize, tmp_path / part, "--out", tmp_path / f"{part}.out")
    whole, merged = (
        run(*localize, image_directory),
        run("merge", tmp_path / "a.out", tmp_path / "b.out"),
    )
    assert (merged["method"], merged["failed"]) == (method, whole["failed"])
    merged_scores, whole_scores = (
        [s["score"] for s in result["suspects"]] for result in (merged, whole)
    )
    assert merged_scores and merged_scores == pytest.approx(whole_scores, abs=1e-4)
    assert main(["merge", str(tmp_path / "a.out"), "--method", "ochiai"]) == 2
    assert "Deep-SBFL's sums" in capsys.readouterr().err

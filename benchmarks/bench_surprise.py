"""LSA and DSA, fitting included, at 60,000 training and 10,000 test traces."""

from collections.abc import Callable
from pathlib import Path

import pytest
import torch
from torch import Tensor

from benchmarks import sadl
from benchmarks.conftest import Compare
from dnnfl_fast.adequacy.surprise import DSA, LSA, traces

Pair = tuple[Tensor, Tensor]


def create_blobs(count: int, width: int, classes: int, seed: int) -> Pair:
    centres = torch.randn(classes, width, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(count) % classes
    noise = torch.randn(count, width, generator=torch.Generator().manual_seed(seed))
    return centres[labels] + noise, labels


@pytest.fixture(scope="module", params=["normal", "mnist"])
def trace_sets(request: pytest.FixtureRequest) -> list[Pair]:
    """Training and test traces of width 128, with their predictions."""
    if request.param == "normal":
        return [create_blobs(60_000, 128, 10, 1), create_blobs(10_000, 128, 10, 2)]
    data: Path = request.getfixturevalue("real_data")
    model = sadl.load_trained_model(data)
    return [traces(model, sadl.load_digits(data, part))[:2] for part in ("train", "test")]


def compute_cdist_dsa(train: Pair, test: Pair, tuned: bool) -> Tensor:
    """Tuned: each nearest trace is searched from once, against blocks that stay in cache."""
    scores = torch.empty(len(test[0]))
    for label in test[1].unique():
        same_class, other_classes, rows = (
            train[0][train[1] == label],
            train[0][train[1] != label],
            test[1] == label,
        )
        distances, nearest = torch.cdist(test[0][rows], same_class).min(1)
        nearest, inverse = nearest.unique(return_inverse=True) if tuned else (nearest, ...)
        nearest_traces, blocks = (
            same_class[nearest],
            other_classes.split(2048 if tuned else len(other_classes)),
        )
        margins = torch.stack(
            [torch.cdist(nearest_traces, block).amin(1) for block in blocks]
        ).amin(0)
        scores[rows] = distances / margins[inverse]
    return scores


def test_dsa(compare: Compare, trace_sets: list[Pair]) -> None:
    train, test = trace_sets
    actual = DSA(*train).score(*test).float()
    assert (
        torch.isclose(actual, compute_cdist_dsa(train, test, True), rtol=1e-3).float().mean()
        > 0.999
    )
    baselines = {
        "cdist per class": lambda: compute_cdist_dsa(train, test, False),
        "cdist in blocks": lambda: compute_cdist_dsa(train, test, True),
    }
    compare(lambda: DSA(*train).score(*test), baselines, rounds=3)


@pytest.mark.filterwarnings("ignore:The version of scipy")
def test_lsa(compare: Compare, note: Callable[[str], None], trace_sets: list[Pair]) -> None:
    tip = pytest.importorskip("dnn_tip.surprise")
    train, test = trace_sets
    # dnn-tip fails on a column that is constant in a class, so it is given the others alone.
    variances = [train[0][train[1] == label].var(0, correction=0) for label in train[1].unique()]
    is_varying = torch.stack(variances).amin(0) >= 1e-5
    arrays = [(values[:, is_varying].numpy(), labels.numpy()) for values, labels in trace_sets]
    results = {}

    def run_dnn_tip() -> None:
        lsa = tip.MultiModalSA.build_by_class(*arrays[0], lambda values, _: tip.LSA(values))
        results["expected"] = torch.from_numpy(lsa(*arrays[1], num_threads=torch.get_num_threads()))

    compare(
        lambda: results.update(actual=LSA(*train).score(*test)), {"dnn-tip": run_dnn_tip}, rounds=2
    )
    finite = results["expected"].isfinite()
    difference = (results["actual"] - results["expected"])[finite].abs().median()
    note(
        f"{is_varying.sum()} columns; median difference {difference:.1e}; "
        f"{(~finite).sum()} inf in dnn-tip"
    )


@pytest.mark.parametrize("scorer_class", [LSA, DSA])
def test_many_small_classes(compare: Compare, scorer_class: type[LSA] | type[DSA]) -> None:
    train, test = create_blobs(5000, 2048, 1000, 1), create_blobs(1000, 2048, 1000, 2)
    compare(
        lambda: scorer_class(train[0].relu(), train[1]).score(test[0].relu(), test[1]), {}, rounds=2
    )


def test_few_training_traces(note: Callable[[str], None], real_data: Path) -> None:
    """How well surprise finds SADL-1's errors, down to where the classes share a covariance."""
    model, (inputs, labels) = (
        sadl.load_trained_model(real_data),
        sadl.load_digits(real_data, "test"),
    )
    train, test = traces(model, sadl.load_digits(real_data, "train")[0]), traces(model, inputs)
    is_misclassified = test.predictions != labels
    for count in (50, 200, 1000, 60_000):
        lsa, dsa = (kind(train.values[:count], train.predictions[:count]) for kind in (LSA, DSA))
        scores = (scorer.score(test.values, test.predictions) for scorer in (lsa, dsa))
        aucs = [(s[is_misclassified, None] > s[~is_misclassified]).float().mean() for s in scores]
        note(f"{count} traces: ROC AUC of LSA {aucs[0]:.3f}, of DSA {aucs[1]:.3f}; {lsa.note}")

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import gaussian_kde
from torch import nn

from dnnfl_fast.adequacy.surprise import DSA, LSA, Scale, traces
from dnnfl_fast.errors import InputError


def create_blobs(count, width, classes, seed=0, spread=1.0):
    centres = np.random.default_rng(99).normal(size=(classes, width)) * 2
    labels = np.random.default_rng(seed).permutation(count) % classes
    noise = np.random.default_rng(seed + 1).normal(size=(count, width))
    return centres[labels] + spread * noise, labels


def compute_naive_dsa(train, train_classes, test, classes):
    scores = []
    for trace, label in zip(test.astype(float), classes, strict=True):
        same_class, others = (
            train[(train_classes == label) == same].astype(float) for same in (1, 0)
        )
        if not len(same_class):
            scores.append(math.inf)
            continue
        distances = np.linalg.norm(same_class - trace, axis=1)
        margin = np.linalg.norm(others - same_class[distances.argmin()], axis=1).min()
        scores.append(
            0 if distances.min() == 0 else distances.min() / margin if margin else math.inf
        )
    return np.array(scores)


def compute_auc(high, low):
    return float((high[:, None] > low).double().mean())


def test_dsa_equals_dnn_tip():
    tip = pytest.importorskip("dnn_tip.surprise")
    train, test = create_blobs(300, 12, 3), create_blobs(30, 12, 3, seed=5, spread=2)
    np.testing.assert_allclose(DSA(*train).score(*test), tip.DSA(*train)(*test), rtol=1e-12)


def test_lsa_equals_dnn_tip():
    tip = pytest.importorskip("dnn_tip.surprise")
    train, test = create_blobs(600, 12, 3), create_blobs(60, 12, 3, seed=5, spread=2)
    expected = tip.MultiModalSA.build_by_class(*train, lambda values, _: tip.LSA(values))
    np.testing.assert_allclose(LSA(*train).score(*test), expected(*test), rtol=1e-10)


def test_buckets_equal_dnn_tip_away_from_boundaries():
    tip = pytest.importorskip("dnn_tip.surprise")
    scores = np.random.default_rng(0).uniform(-1, 3, 200)
    expected = tip.SurpriseCoverageMapper(50, 2).get_coverage_profile(scores)
    scale = Scale(0, 2, 50)
    assert (
        scale.compute_buckets(scores).tolist()
        == np.where(expected.any(1), expected.argmax(1), -1).tolist()
    )
    assert scale.coverage(scores) == expected.any(0).mean()


@given(st.integers(0, 999), st.integers(2, 200), st.integers(1, 4), st.integers(2, 6))
def test_dsa_matches_its_definition_with_ties_and_absent_classes(seed, count, width, classes):
    random = np.random.default_rng(seed)
    train, test = (random.integers(0, 4, (n, width)).astype("f") for n in (count, 25))
    labels = np.r_[0, 1, random.integers(0, classes, count - 2)] * 2
    predicted = random.integers(0, 2 * classes + 1, 25)
    expected = compute_naive_dsa(train, labels, test, predicted)
    np.testing.assert_allclose(DSA(train, labels).score(test, predicted), expected, rtol=1e-12)


@pytest.mark.parametrize("classes", [2, 7, 700])
def test_dsa_is_exact_across_tiles(classes, device):
    train, labels = create_blobs(5003, 8, classes)
    test, predicted = create_blobs(1300, 8, classes, seed=3)
    scores = DSA(torch.tensor(train, device=device), labels).score(test, predicted)
    np.testing.assert_allclose(
        scores.cpu(), compute_naive_dsa(train, labels, test, predicted), rtol=1e-12
    )


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_dsa_is_exact_under_cancellation(scale):
    (train, labels), (test, predicted) = (
        create_blobs(400, 6, 4, 0, 1e-4),
        create_blobs(80, 6, 4, 3, 1e-4),
    )
    train, test = ((values * scale).astype("f") for values in (train, test))
    test[0] = 3e38
    expected = compute_naive_dsa(train, labels, test, predicted)
    np.testing.assert_allclose(DSA(train, labels).score(test, predicted), expected, rtol=1e-12)


def test_dsa_is_exact_with_an_outlier_and_reduced_matmul_precision():
    (train, labels), (test, predicted) = create_blobs(3000, 40, 3), create_blobs(400, 40, 3, seed=3)
    train[7] = 1e6
    train, test = train.astype("f"), test.astype("f")
    expected = compute_naive_dsa(train, labels, test, predicted)
    np.testing.assert_allclose(DSA(train, labels).score(test, predicted), expected, rtol=1e-12)
    switch = torch.backends.mkldnn.matmul
    before, switch.fp32_precision = switch.fp32_precision, "bf16"
    try:
        with torch.autocast("cpu"):
            scores = DSA(train, labels).score(test, predicted)
    finally:
        switch.fp32_precision = before
    np.testing.assert_allclose(scores, expected, rtol=1e-12)


def test_dsa_is_independent_of_batching():
    (train, labels), (test, predicted) = create_blobs(2500, 4, 9), create_blobs(300, 4, 9, seed=3)
    with torch.inference_mode():
        dsa = DSA(train, labels)
    scores = torch.cat([dsa.score(test[offset::7], predicted[offset::7]) for offset in range(7)])
    rows = np.concatenate([np.arange(300)[offset::7] for offset in range(7)])
    np.testing.assert_allclose(
        scores, compute_naive_dsa(train, labels, test, predicted)[rows], rtol=1e-12
    )


def test_dsa_with_zero_margin():
    dsa = DSA([[0.0], [0.0], [5.0]], [0, 1, 1])
    assert dsa.score([[0.0], [1.0], [7.0]], [0, 0, 1]).tolist() == [0, math.inf, 0.4]


def test_lsa_drops_a_column_that_is_constant_in_any_class(device):
    (train, labels), (test, predicted) = create_blobs(3000, 5, 2), create_blobs(2500, 5, 2, seed=4)
    train[labels == 1, 0] = 3
    lsa = LSA(torch.tensor(train, device=device), labels)
    scores = lsa.score(test, predicted).cpu()
    for label in (0, 1):
        density = gaussian_kde(train[labels == label, 1:].T)
        mask = predicted == label
        np.testing.assert_allclose(scores[mask], -density.logpdf(test[mask, 1:].T))
    assert (lsa.dimensions, lsa.note) == (4, None)


def test_lsa_without_predictions_matches_one_density_over_a_wide_range():
    train = create_blobs(200, 3, 1)[0] / 50
    test = train[0] + np.geomspace(1e-3, 1e12, 400)[:, None]
    scores = LSA(train).score(test)
    np.testing.assert_allclose(scores, -gaussian_kde(train.T).logpdf(test.T))
    assert scores[0] < 0 and 1e6 < scores[-1] < math.inf


def test_lsa_order_is_unchanged_by_redundant_columns():
    (train, labels), (test, predicted) = (
        create_blobs(400, 6, 2),
        create_blobs(100, 6, 2, seed=7, spread=2),
    )

    def add_redundant_columns(values):
        return np.c_[values, values[:, :2], values[:, 0] - values[:, 3], np.ones(len(values))]

    lsa = LSA(add_redundant_columns(train), labels)
    scores = lsa.score(add_redundant_columns(test), predicted)
    assert np.corrcoef(scores, LSA(train, labels).score(test, predicted))[0, 1] > 0.99
    assert "ridge" in lsa.note


@pytest.mark.parametrize("scorer_class", [LSA, DSA])
@pytest.mark.parametrize(("classes", "width"), [(300, 256), (30, 2048)])
def test_small_classes_with_many_neurons_detect_wrong_predictions(scorer_class, classes, width):
    (train, labels), (test, predicted) = (
        create_blobs(classes * n, width, classes, n) for n in (3, 1)
    )
    surprise = scorer_class(train.clip(0), labels)
    right = surprise.score(test.clip(0), predicted)
    wrong = surprise.score(test.clip(0), (predicted + 1) % classes)
    assert wrong.isfinite().all() and compute_auc(wrong, right) > 0.95
    assert scorer_class is DSA or "pooled" in surprise.note


def test_singleton_class_uses_the_pooled_covariance():
    train, labels = create_blobs(100, 3, 2)
    lsa = LSA(np.r_[train, [[9, 9, 9]]], np.r_[labels, 2])
    distances, far = lsa.score([[9, 9, 9], [0, 0, 0]], [2, 2])
    assert distances < far < math.inf and "pooled" in lsa.note


@pytest.mark.parametrize("scorer_class", [LSA, DSA])
def test_unseen_class_scores_infinity_and_empty_input_gives_no_scores(scorer_class):
    train, labels = create_blobs(40, 3, 2)
    surprise = scorer_class(train, labels * 2)
    assert surprise.score(train[:3], [1, 7, 0]).isinf().tolist() == [True, True, False]
    assert surprise.score(train[:0], []).shape == (0,)


@pytest.mark.parametrize("scorer_class", [LSA, DSA])
def test_input_arrays_are_neither_modified_nor_retained(scorer_class):
    train, labels = create_blobs(40, 3, 2)
    test = train[:5] + 1
    originals = train.copy(), test.copy()
    surprise = scorer_class(train, labels)
    before = surprise.score(test, labels[:5])
    assert (train == originals[0]).all() and (test == originals[1]).all()
    train[:] = 0
    assert torch.equal(surprise.score(test, labels[:5]), before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: DSA(np.eye(3), [1, 1, 1]), "two or more classes"),
        (lambda: DSA(np.eye(3), None), "predicted classes"),
        (lambda: DSA(np.eye(3), np.eye(3)), "one class index"),
        (lambda: DSA(np.eye(3), [0, 0.5, 1]), "whole numbers"),
        (lambda: DSA([[0], [math.nan]], [0, 1]), "trace 1 holds NaN"),
        (lambda: DSA([[0], [1, 2]], [0, 1]), "array of numbers"),
        (lambda: DSA(np.eye(3), [0, 1, 1]).score(np.eye(2), [0, 1]), "2 neurons"),
        (lambda: LSA(np.ones((9, 2)), [0] * 9), "variance"),
        (lambda: LSA(np.eye(3), [0, 1, 2]), "two or more training traces"),
        (lambda: LSA(np.eye(3)[:0], []), "two or more training traces"),
        (lambda: LSA(np.ones(3)), "shape"),
        (lambda: LSA(*create_blobs(40, 2, 2)).score(np.eye(2)), "needs predictions"),
        (lambda: Scale(2, 2), "lower < upper"),
        (lambda: Scale(0, 2, 0), "buckets"),
        (lambda: LSA(np.eye(2)).usual_range(), "too few"),
    ],
)
def test_invalid_input_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_buckets_are_open_below_and_closed_above():
    criterion = Scale(-2, 2, 4)
    scores = [-3, -2, -1.9, -1, 0, 0.1, 2, 2.1, math.inf]
    assert criterion.compute_buckets(scores).tolist() == [-1, -1, 0, 0, 1, 2, 3, -1, -1]
    assert [criterion.coverage(scores[:n]) for n in (0, 2, 4, 6, 9)] == [0, 0, 0.25, 0.75, 1]


def build_network():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16, 8), nn.Tanh(), nn.Dropout(),
        nn.Linear(8, 3, bias=False), nn.LogSoftmax(1),
    ).eval()  # fmt: skip


@torch.no_grad()
def test_traces_default_to_the_last_hidden_layer():
    model, inputs = build_network(), torch.randn(50, 1, 4, 4)
    result = traces(model, inputs, batch_size=16)
    assert result.layers == ("4",) and result.positions.tolist() == list(range(50))
    torch.testing.assert_close(result.values, model[:5](inputs))
    assert torch.equal(result.predictions, model(inputs).argmax(1))
    expected = torch.cat([model[:2](inputs).mean((2, 3)), model[:4](inputs)], 1)
    torch.testing.assert_close(traces(model, inputs, layers=["1", "3"]).values, expected)


def test_regressor_has_no_predictions_and_nan_error_names_the_input():
    model, inputs = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 1)), torch.randn(9, 3)
    assert traces(model, inputs).predictions is None
    inputs[6] = torch.nan
    with pytest.raises(InputError, match="input 6"):
        traces(model, inputs)


@pytest.mark.parametrize("spread", [0.02, 1, 1e4])
@pytest.mark.parametrize(("count", "width", "classes"), [(900, 2, 3), (2000, 60, 5), (300, 99, 50)])
def test_lsa_usual_range_contains_and_spreads_unseen_scores(spread, count, width, classes):
    train, test = (
        create_blobs(count, width, classes, 0, spread),
        create_blobs(300, width, classes, 7, spread),
    )
    lsa = LSA(*train)
    scale = Scale(*lsa.usual_range(), items=100)
    assert LSA(train[0][::-1], train[1][::-1]).usual_range() == pytest.approx(lsa.usual_range())
    assert lsa.score(*train).min() > scale.lower
    assert (scale.compute_buckets(lsa.score(*test)) >= 0).double().mean() > 0.95
    assert scale.coverage(lsa.score(*test)) > 0.2

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

from dnnfl_fast import InputError, adequacy, mutation
from tests import networks
from tests.adequacy import definitions
from tests.adequacy.definitions import create_images

TRAIN, TEST = create_images(60, 1), create_images(45, 2)
LABELS = torch.arange(45) % 3


@pytest.fixture(scope="module")
def model():
    return networks.build_resnet()


def test_deepgini_is_the_default_and_needs_no_labels(model, device):
    result = adequacy.prioritize(model, TEST, batch_size=16, device=device)
    gini = 1 - model(TEST).detach().double().softmax(1).square().sum(1)
    torch.testing.assert_close(result["deepgini"].scores, gini, rtol=0, atol=1e-5)
    assert torch.equal(result.order, gini.argsort(descending=True))
    assert result.files == [str(position) for position in result.order.tolist()]
    assert result.apfd is None and result.failed is None


@pytest.mark.parametrize("last_layer", [nn.Softmax(1), nn.LogSoftmax(1)])
def test_final_softmax_is_not_applied_twice(model, last_layer):
    plain, with_softmax = (
        adequacy.prioritize(m, TEST) for m in (model, nn.Sequential(model, last_layer))
    )
    torch.testing.assert_close(
        with_softmax["deepgini"].scores, plain["deepgini"].scores, rtol=0, atol=1e-5
    )


def test_deepgini_distinguishes_confident_inputs():
    scores = adequacy.deepgini(torch.tensor([[60.0, 0], [0, 50], [0, 0]]).double().softmax(1))
    assert scores.tolist() == pytest.approx(
        [2 * np.exp(-60), 2 * np.exp(-50), 0.5], rel=1e-9, abs=0
    )
    with pytest.raises(InputError, match="softmax"):
        adequacy.deepgini(torch.tensor([[3.0, 1.0]]))


def test_ctm_and_cam_match_their_definitions(model, device):
    names = ["nc:0.75", "kmnc:20", "nbc", "snac", "tknc:2"]
    methods = [f"{strategy}-{name}" for name in names for strategy in ("ctm", "cam")]
    batches = zip(TEST.split(7), LABELS.split(7), strict=True)
    result = adequacy.prioritize(model, batches, method=methods, train=TRAIN, device=device)
    test, train = (definitions.compute_neuron_values(model, inputs) for inputs in (TEST, TRAIN))
    failed = (model(TEST).argmax(1) != LABELS).numpy()
    for name in names:
        hits = definitions.compute_hits(name, test, train)
        total, additional = result[f"ctm-{name}"], result[f"cam-{name}"]
        assert total.order.tolist() == definitions.order_by_ctm(hits)
        assert additional.order.tolist() == definitions.order_by_cam(hits)
        assert (total.scores.sum(), additional.scores.sum()) == (hits.sum(), hits.any(0).sum())
        assert additional.apfd == pytest.approx(
            (failed[additional.order].cumsum().sum() / failed.sum() - 0.5) / 45
        )


def test_surprise_and_label_change_rate_order_by_score(model):
    mutants = mutation.sample(model, TEST, count=12, ratio=0.3)
    methods = ["dsa", "lsa", "lcr", "cam-dsc:9,buckets=30"]
    result = adequacy.prioritize(model, TEST, method=methods, train=TRAIN, mutants=mutants)
    train, test = (adequacy.traces(model, inputs) for inputs in (TRAIN, TEST))
    expected = {
        name: kind(train.values, train.predictions).score(test.values, test.predictions)
        for name, kind in (("dsa", adequacy.DSA), ("lsa", adequacy.LSA))
    }
    labels = torch.stack([mutant.apply(model)(TEST).argmax(1) for mutant in mutants])
    expected["lcr"] = (labels != test.predictions).double().mean(0)
    for name, scores in expected.items():
        torch.testing.assert_close(result[name].scores, scores, rtol=1e-2, atol=1e-4)
        assert (result[name].scores[result[name].order].diff() <= 0).all() and scores.std() > 0
    buckets = (expected["dsa"] * 30 / 9).ceil()[:, None] == torch.arange(1, 31)
    assert result[methods[-1]].order.tolist() == definitions.order_by_cam(buckets.numpy())


def test_notes_report_tied_scores():
    network = nn.Sequential(nn.ReLU(), nn.Linear(3, 3, bias=False))
    network[1].weight.data = torch.eye(3)
    methods = ["dsa", "ctm-tknc", "random"]
    result = adequacy.prioritize(network, torch.eye(3), method=methods, train=2 * torch.eye(3)[:2])
    assert "the same score" in result.notes["ctm-tknc"] and "random" not in result.notes
    assert result.order[0] == 2 and "1 of 3 inputs score inf" in result.notes["dsa"]


def test_seed_is_reproducible_and_global_generator_is_unchanged(model):
    state = torch.get_rng_state()
    first, same, other = (
        adequacy.prioritize(model, TEST, method=["random", "lcr"], count=6, seed=seed)
        for seed in (1, 1, 2)
    )
    assert first.files == same.files != other.files
    assert torch.equal(first["lcr"].scores, same["lcr"].scores)
    assert torch.equal(state, torch.get_rng_state())


@given(st.integers(1, 30), st.integers(1, 150), st.integers(0, 999))
def test_orders_and_apfd_equal_dnn_tip(rows, items, seed):
    prioritizers = pytest.importorskip("dnn_tip.prioritizers")
    apfd = pytest.importorskip("dnn_tip.apfd").apfd_from_order
    random = np.random.default_rng(seed)
    hits = random.random((rows, items)) < 0.3 * random.random((rows, 1))
    # Their sort leaves ties in any order; this fraction gives them to the lowest row.
    scores = hits.sum(1) - np.arange(rows) / (2 * rows)
    assert adequacy.ctm(hits).tolist() == list(prioritizers.ctm(scores))
    order = adequacy.cam(torch.from_numpy(hits))
    assert order.tolist() == list(prioritizers.cam(scores, hits.copy()))
    failed = np.arange(rows) % 3 == 0
    assert adequacy.apfd(order, failed) == pytest.approx(apfd(failed, order.numpy()))


def test_apfd_bounds_and_undefined_case():
    failed = torch.arange(10) < 4
    assert adequacy.apfd(range(10), failed) == pytest.approx(1 - 4 / 20)
    assert adequacy.apfd(range(9, -1, -1), failed) == pytest.approx(4 / 20)
    assert adequacy.apfd([1, 0], [False, False]) is None
    with pytest.raises(InputError, match="once"):
        adequacy.apfd([0, 0], [True, False])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "gini"}, "did you mean deepgini"),
        ({"method": "cam"}, "cam-CRITERION"),
        ({"method": "cam-ncc"}, "unknown criterion"),
        ({"method": "dsa"}, "need training data"),
        ({"method": "lcr", "mutants": []}, "empty"),
        ({"method": []}, "empty"),
        ({"layers": "stem"}, "layers would have no effect"),
        ({"seed": 1}, "seed would have no effect"),
        ({"mutants": []}, "mutants would have no effect"),
        ({"method": "lcr", "mutants": [], "count": 3}, "count would have no effect"),
        ({"unit": "channel"}, "for neuron criteria"),
        ({"method": "cam-nc", "train": TRAIN}, "uses training data"),
        ({"train": adequacy.Profile()}, "uses training data"),
        ({"oracle": "rotate"}, "does not apply"),
    ],
)
def test_invalid_method_is_refused(model, options, message):
    with pytest.raises(InputError, match=message):
        adequacy.prioritize(model, TEST, **options)


def test_shuffled_loader_is_refused(model):
    in_order = adequacy.prioritize(model, DataLoader(TEST, batch_size=8))
    assert in_order.files == adequacy.prioritize(model, TEST).files
    with pytest.raises(InputError, match="RandomSampler"):
        adequacy.prioritize(model, DataLoader(TEST, batch_size=8, shuffle=True, drop_last=True))


def test_labels_are_validated_and_deepgini_refuses_regressors(model):
    with pytest.raises(InputError, match="label 3 is not among"):
        adequacy.prioritize(model, (TEST, LABELS + 1))
    regressor = networks.build_resnet(classes=1)
    with pytest.raises(InputError, match="two or more classes"):
        adequacy.prioritize(regressor, TEST)
    result = adequacy.prioritize(regressor, (TEST, torch.randn(45)), method="lsa", train=TRAIN)
    assert result["lsa"].scores.isfinite().all() and result.apfd is None
    assert list(result.report().record["order"][0]) == ["rank", "input", "score"]

import json

import pytest
import torch
from sklearn.metrics import recall_score
from torch import nn

from dnnfl_fast import ImageFolder, InputError, Recipe, generate
from dnnfl_fast.generate import campaign
from tests.generate.networks import build_cnn, build_mlp, make_blobs, make_images, predict_classes

TRAIN, POOL, HELD_OUT = make_blobs(100, 1), make_blobs(120, 2), make_blobs(200, 3)
SMALL = {"parents": 10, "mutants": 3, "rate": 0.1, "epochs": 3, "rounds": 2}


def run_loop(pool=POOL, held_out=HELD_OUT, **options):
    options = options if "generator" in options else {"queries": 12} | options
    return generate.combined_loop(build_mlp(steps=0), TRAIN, pool, held_out, **SMALL | options)


def test_loop_improves_a_weak_model_and_reports_held_out_accuracy(tmp_path):
    result = run_loop()
    is_correct = [
        predict_classes(m, HELD_OUT[0]) == HELD_OUT[1] for m in (build_mlp(steps=0), result.model)
    ]
    assert [result.before, result.after] == [int(each.sum()) / 200 for each in is_correct]
    assert result.fixed == int((is_correct[1] & ~is_correct[0]).sum())
    assert len(result.tests.inputs) == sum(each.kept for each in result.rounds)
    assert result.rounds[0].generated and 0 < result.rounds[0].coverage < 1
    result.write(tmp_path)
    assert json.loads((tmp_path / "result.json").read_text())["verdict"] == "improved"


def test_held_out_inputs_do_not_affect_training():
    usual, other = run_loop(), run_loop(held_out=(HELD_OUT[0][:9], (HELD_OUT[1][:9] + 1) % 3))
    assert usual.rounds == other.rounds and usual.model[1].weight.equal(other.model[1].weight)


def test_held_out_inputs_that_were_trained_on_are_not_scored():
    mixed = tuple(
        torch.cat([a[:30], b[:20], c]) for a, b, c in zip(TRAIN, POOL, HELD_OUT, strict=True)
    )
    result = run_loop(held_out=mixed, rounds=1)
    assert result.inputs["held_out"] == 200 and "without 50" in result.notes["held_out"]


def test_loop_stops_without_gain_and_returns_the_original_weights():
    result = run_loop(rate=1e-9, rounds=5)
    assert [each.adopted for each in result.rounds] == [False, False]
    assert result.model[1].weight.equal(build_mlp(steps=0)[1].weight)


def test_parents_are_least_confident_and_inputs_without_majority_are_dropped():
    good, parent_batches = build_mlp(steps=30), []

    def make_voter(shift):
        return lambda x: (good(x).argmax(1) + shift * (x[:, 0] == 1)) % 3

    def generator(parents):
        parent_batches.append(parents)
        return torch.cat([parents.flip(1), parents.index_fill(1, torch.tensor(0), 1.0)])

    result = run_loop(POOL[0], voters=[*map(make_voter, range(3))], generator=generator, rounds=1)
    assert result.rounds[0].generated == 10 and (result.tests.inputs[:, 0] < 1).all()
    assert result.tests.labels.equal(predict_classes(good, result.tests.inputs))
    pool, parents = (
        build_mlp(steps=0)(x).softmax(1).square().sum(1) for x in (POOL[0], parent_batches[0])
    )
    assert parents.max() <= pool.sort().values[10 + 30]
    recall = recall_score(TRAIN[1], predict_classes(good, TRAIN[0]), average="macro")
    assert result.oracle.decided == 100 and result.oracle.sensitivity == pytest.approx(recall)


@pytest.mark.parametrize(
    ("shift", "max_fid", "generated"), [(0.0, 4.0, 10), (1.0, 4.0, 0), (1.0, None, 10)]
)
def test_batch_above_max_fid_is_dropped(shift, max_fid, generated):
    voters = [build_mlp(steps=30, seed=seed) for seed in range(3)]
    options = {"generator": lambda x: x + shift, "max_fid": max_fid, "features": nn.Flatten()}
    (only,) = run_loop(voters=voters, rounds=1, **options).rounds
    assert only.generated == generated and only.fid == pytest.approx(8 * shift, abs=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pool": POOL[0]}, "needs voters"),
        ({"generator": torch.clone}, "needs voters"),
        ({"held_out": HELD_OUT[0]}, "held_out needs labels"),
        ({"held_out": POOL}, "none is held out"),
        ({"generator": torch.clone, "queries": 9}, "are for BET"),
        ({"pool": make_blobs(5, 0)}, "20 or more"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        run_loop(**options)


def test_bgr_order_of_the_recipe_reaches_the_search(image_directory, monkeypatch):
    normalizations = []

    def record_normalization(*arguments):
        normalizations.append(run_campaign(*arguments).normalization)
        raise StopIteration

    run_campaign = campaign.run_campaign
    monkeypatch.setattr(campaign, "run_campaign", record_normalization)
    recipe = Recipe(12, 8, mean=(0.1, 0.4, 0.7), std=(0.2, 0.3, 0.5), bgr=True)
    train = ImageFolder(image_directory, recipe, classes=["dog", "cat", "fox", "eel"])
    pool, held_out = (
        (recipe.normalization.inputs(make_images(24, seed)), torch.arange(24) % 4)
        for seed in (1, 2)
    )
    with pytest.raises(StopIteration):
        generate.combined_loop(build_cnn(), train, pool, held_out, parents=2, queries=2)
    assert normalizations == [recipe.normalization]

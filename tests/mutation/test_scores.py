import math
import statistics

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from dnnfl_fast import InputError, mutation
from dnnfl_fast.mutation import Decision, Scores
from tests.mutation import networks
from tests.mutation.networks import build_network, make_images, predict_with_copies

EXPECTED = torch.tensor([0, 0, 1, 1, 2, 2])
ORIGINAL = torch.tensor([0, 0, 1, 1, 2, 0])
LABELS = torch.tensor(
    [
        [0, 0, 1, 1, 2, 1],  # Differs only where the original is wrong.
        [1, 0, 1, 1, 2, 0],  # Error rate 1/5.
        [1, 1, 1, 1, 0, 0],  # Error rate 3/5, in two classes.
    ]
)


@pytest.mark.parametrize(
    ("max_error_rate", "score", "error"), [(0.2, 1 / (2 * 4), 0.2 / 2), (1, 3 / (3 * 4), 0.8 / 3)]
)
def test_scores_match_hand_computed_example(max_error_rate, score, error):
    scores = Scores(mutants=3, classes=4, max_error_rate=max_error_rate)
    for part in (slice(0, 1), slice(1, 6)):
        scores.update(LABELS[:, part], ORIGINAL[part], EXPECTED[part])
    assert (scores.mutation_score, scores.average_error_rate) == pytest.approx((score, error))
    rates = [2 / 3, 1 / 3, 0, 0, 1 / 3, 1 / 3]
    assert mutation.label_change_rate(LABELS, ORIGINAL).tolist() == pytest.approx(rates)
    assert scores.label_change_rate == pytest.approx(statistics.mean(rates))
    threshold = statistics.mean(rates) + 2.58 * statistics.stdev(rates) / math.sqrt(6)
    assert scores.threshold == pytest.approx(threshold)
    assert mutation.change_threshold(torch.tensor(rates), 2) == pytest.approx(2 * threshold)


@pytest.mark.parametrize("expected", [None, EXPECTED * 0 + 3, EXPECTED])
def test_scores_are_undefined_without_a_correct_test_or_a_kept_mutant(expected):
    scores = Scores(1, 4)
    scores.update(LABELS[2:], ORIGINAL, expected)
    assert scores.mutation_score is None and scores.average_error_rate is None
    assert scores.label_change_rate == 0.5


def test_the_sequential_test_gives_the_published_stopping_times():
    changed = torch.tensor([True, False]).expand(2000, 2)
    adversarial = Decision("adversarial", 15)
    assert mutation.sequential_test(changed, 0.0124) == [adversarial, Decision("undecided", 500)]
    assert mutation.sequential_test(changed, 0.0124, 2000) == [
        adversarial,
        Decision("normal", 1173),
    ]


def run_wald_test(changes, threshold):
    log_ratio, low, high = 0, 0.9 * threshold, 1.1 * threshold
    for used, changed in enumerate(changes, 1):
        log_ratio += math.log(high / low if changed else (1 - high) / (1 - low))
        if abs(log_ratio) >= math.log(19):
            return Decision("adversarial" if log_ratio > 0 else "normal", used)
    return Decision("undecided", len(changes))


def test_detect_matches_naive_sequential_test():
    model, inputs = build_network(networks.create_mlp), make_images(40)
    mutants = mutation.sample(model, inputs, 160, ratio=0.2)
    changed = predict_with_copies(model, mutants, inputs) != model(inputs).argmax(1)
    expected = [run_wald_test(column, 0.4) for column in changed.T.tolist()]
    assert {decision.verdict for decision in expected} == {"adversarial", "normal", "undecided"}
    assert mutation.detect(model, mutants, inputs, 0.4) == expected


@pytest.mark.parametrize("threshold", [0, 0.95, float("nan"), None])
def test_out_of_range_threshold_is_rejected(threshold):
    with pytest.raises(InputError, match="threshold"):
        mutation.sequential_test(torch.ones(3, 2, dtype=torch.bool), threshold)


def test_assess_accumulates_scores_over_batches(device):
    model, inputs = build_network(networks.create_resnet), make_images(30)
    original = model(inputs).argmax(1)
    expected = torch.cat([original[:24], (original[24:] + 1) % 5])
    loader = DataLoader(TensorDataset(inputs, expected), batch_size=7)
    result = mutation.assess(model, loader, count=12, seed=2, max_error_rate=1, device=device)
    wrong = predict_with_copies(model, result.mutants, inputs[:24]) != expected[:24]
    killed = sum(len(expected[:24][row].unique()) for row in wrong)
    assert (result.scores.inputs, result.scores.correct) == (30, 24) and killed > 0
    assert result.scores.mutation_score == pytest.approx(killed / (12 * 5))
    assert result.scores.average_error_rate == pytest.approx(wrong.double().mean().item())

    unlabelled_result = mutation.assess(model, inputs, result.mutants, device=device)
    assert unlabelled_result.scores.mutation_score is None
    assert torch.equal(unlabelled_result.scores.changes, result.scores.changes)


def test_assess_rejects_invalid_arguments():
    model = build_network(networks.create_mlp)
    with pytest.raises(InputError, match="does not support 'reference'"):
        mutation.assess(model, make_images(), reference=model)
    for sampling_options in ({"count": 5}, {"seed": 0}, {"layers": "1"}):
        with pytest.raises(InputError, match="draws mutants and cannot be used with mutants"):
            mutation.assess(
                model, make_images(), mutation.sample(model, make_images(), 2), **sampling_options
            )
    with pytest.raises(InputError, match="scale"):
        mutation.change_threshold(torch.rand(4), -1)
    with pytest.raises(InputError, match="label 7"):
        mutation.assess(model, (make_images(2), torch.tensor([0, 7])))
    with pytest.raises(InputError, match="output is NaN"):
        mutation.assess(model, torch.cat([make_images(3), make_images(1) * torch.nan]), count=2)
    with pytest.raises(InputError, match="shape"):
        mutation.label_change_rate(LABELS, ORIGINAL[:2])

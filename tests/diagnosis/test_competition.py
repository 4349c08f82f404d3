import pytest
import torch
from torch import nn
from torch.nn import functional as F

from dnnfl_fast.diagnosis.competition import Candidate, Competition, TrialResult, select_winner
from dnnfl_fast.diagnosis.sampling import sample_cases
from dnnfl_fast.diagnosis.sensitivity import measure_sensitivities
from dnnfl_fast.diagnosis.trial_losses import BrierLoss
from dnnfl_fast.diagnosis.units import list_examined_groups
from dnnfl_fast.harness import open_harness
from dnnfl_fast.runtime import TensorEdit


def run_candidates(weight, labels, edits):
    """The inputs are noisy one-hot labels, which the identity matrix classifies best."""
    model = nn.Sequential(nn.Linear(4, 4))
    model.load_state_dict({"0.weight": weight, "0.bias": torch.zeros(4)})
    noise = torch.randn(len(labels), 4, generator=torch.Generator().manual_seed(0))
    candidates = [Candidate("test", "edit", edit=TensorEdit(values)) for values in edits]
    with open_harness(model, (1.5 * F.one_hot(labels, 4) + noise, labels), {}) as harness:
        return Competition(harness, sample_cases(harness)).run(candidates)


def test_only_finalists_see_held_out_inputs_and_the_best_wins():
    weights = torch.eye(4), torch.zeros(4, 4)
    faulty, labels = torch.tensor([1.0, 1, -1, -1]).diag(), torch.arange(400) % 4
    results = run_candidates(faulty, labels, [{"0.weight": weight} for weight in weights])
    assert [len(result.gains) for result in results] == [400, 128]
    assert select_winner(results) is results[0] and results[1].trial is None


def test_favoring_the_frequent_class_is_significant_but_unconfirmed():
    labels = torch.where(torch.arange(800) < 720, 0, torch.arange(800) % 4)
    (result,) = run_candidates(torch.eye(4), labels, [{"0.bias": torch.tensor([2.0, 0, 0, 0])}])
    assert result.is_significant and not result.is_confirmed


@pytest.mark.parametrize(("model_gain", "expected"), [(0.55, "inputs"), (0.7, "localized")])
def test_simpler_candidate_wins_unless_another_leaves_clearly_less(model_gain, expected):
    results = [
        TrialResult(Candidate("", "", verdict=verdict), torch.zeros(0), gain, is_confirmed=True)
        for verdict, gain in (("localized", model_gain), ("inputs", 0.5))
    ]
    assert select_winner(results).candidate.verdict == expected


def test_score_statistics_match_per_input_autograd():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(2, 5, 3), nn.Tanh(), nn.Flatten(), nn.Linear(20, 3))
    with open_harness(model, (torch.randn(30, 2, 6), torch.randint(3, (30,))), {}) as harness:
        cases = sample_cases(harness)
        actual = measure_sensitivities(harness, list_examined_groups(harness), cases)["0"]
    gains, offsets = torch.ones(30, 5, 1).requires_grad_(), torch.zeros(30, 5, 1).requires_grad_()
    logits = model[2:](model[:2](cases.inputs) * gains + offsets) / BrierLoss(cases).temperature
    F.cross_entropy(logits, cases.targets, reduction="sum").backward()
    derivatives = torch.cat([gains.grad, offsets.grad], 2).transpose(0, 1).double()
    sums = derivatives.sum(1, keepdim=True)
    expected = (sums @ (derivatives.mT @ derivatives).inverse() @ sums.mT).flatten()
    torch.testing.assert_close(actual.compute_score_statistics(), expected, rtol=0.02, atol=1e-3)

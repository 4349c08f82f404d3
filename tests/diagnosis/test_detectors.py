import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from dnnfl_fast.diagnosis.alignment import compute_alignment, sum_products
from dnnfl_fast.diagnosis.cases import Cases
from dnnfl_fast.diagnosis.subpopulations import find_subpopulation
from dnnfl_fast.diagnosis.weights import summarize_weights
from dnnfl_fast.evaluation.causes import list_layers
from dnnfl_fast.oracles import Labels


def generate_aligned_values(unit_count, seed):
    """Activations and gradients that are independent, but share their covariance."""
    torch.manual_seed(seed)
    mixing = torch.randn(6, unit_count)
    return (torch.randn(500, 6) @ mixing + torch.randn(500, unit_count) for _ in range(2))


@pytest.mark.parametrize(("unit_count", "stride"), [(12, 1), (130, 2)])
def test_alignment_matches_numpy(unit_count, stride):
    activations, gradients = generate_aligned_values(unit_count, 0)
    parts = zip((activations + 3).split(300), gradients.split(300), strict=True)
    alignment = compute_alignment(sum(sum_products(*part, 300) for part in parts))
    matrices = [np.corrcoef(each.numpy().T) for each in (activations, F.normalize(gradients))]
    for unit in range(unit_count):
        references = [other for other in range(0, unit_count, stride) if other != unit]
        expected = np.corrcoef(*(matrix[unit, references] for matrix in matrices))[0, 1]
        assert alignment.similarities[unit] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_alignment_finds_swapped_and_negated_units(seed):
    activations, gradients = generate_aligned_values(24, seed)
    activations[:, [3, 17]] = activations[:, [17, 3]]
    alignment = compute_alignment(sum_products(activations, gradients, 500))
    assert {*alignment.swap_gains.topk(2).indices.tolist()} == {3, 17}
    assert alignment.swap_partners[[3, 17]].tolist() == [17, 3]
    activations[:, 5] *= -1
    assert compute_alignment(sum_products(activations, gradients, 500)).similarities.argmin() == 5


@pytest.mark.parametrize("seed", range(3))
def test_shuffled_filter_is_most_atypical_among_smooth_filters_of_any_norm(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(8, 32, 3))
    weight = (torch.randn(32, 8, 1, 1) + 0.3 * torch.randn(32, 8, 3, 3)) * torch.rand(32, 1, 1, 1)
    weight[9] = weight[9].flatten()[torch.randperm(72)].view(8, 3, 3)
    model[0].weight.data = weight
    (layer,) = list_layers(model, torch.zeros(2, 8, 5, 5))
    assert summarize_weights(layer).atypicalities.argmax() == 9


def test_subpopulation_is_named_unless_the_gain_is_general_or_of_one_class():
    torch.manual_seed(0)
    labels, is_dark = torch.arange(400) % 10, torch.arange(400) < 40
    inputs = torch.rand(400, 3, 8, 8) - 0.3 * is_dark.view(-1, 1, 1, 1)
    inputs += (labels == 7).view(-1, 1, 1, 1)
    cases = Cases(inputs, torch.zeros(400, 10), labels, Labels())
    parts = list(cases.split_halves())
    assert "eighth of the inputs with the lowest mean" in find_subpopulation(parts, is_dark.float())
    assert not find_subpopulation(parts, (labels == 7).float())
    assert not any(find_subpopulation(parts, (torch.rand(400) < 0.1).float()) for _ in range(20))

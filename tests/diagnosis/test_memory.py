import sys

import pytest
import torch
from torch.nn import functional as F

from dnnfl_fast.diagnosis import drift
from tests.processes import ForkedProcess

# At 21,843 classes, one float32 matrix of classes × classes takes 1.9 GB, and one of
# inputs × classes 0.4 GB, which the sampling holds three times.
LOCALIZE_UNDER_MEMORY_LIMIT = """
import resource

import psutil
import torch
from torch import nn

import dnnfl_fast as dnnfl

torch.set_num_threads(1)
torch.manual_seed(0)
layers = nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 21_843), nn.BatchNorm1d(21_843)
model, inputs = nn.Sequential(*layers).eval(), torch.randn(5000, 4)
with torch.no_grad():
    labels = torch.cat([model(batch).argmax(1) for batch in inputs.split(100)])
localize = dnnfl.localize
limit = psutil.Process().memory_info().data + (800 << 20)
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
result = localize(model, (inputs, labels), device="cpu")
print(result.passed + result.failed, result.notes["diagnosed on"])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux applies RLIMIT_DATA to mmap")
def test_default_method_handles_21843_classes_under_memory_limit():
    output, errors = ForkedProcess(exec, LOCALIZE_UNDER_MEMORY_LIMIT, {}).communicate()
    assert output == "5000 715 inputs\n", errors


@pytest.mark.parametrize("max_dense_rows", [1, 1000])
def test_whitening_matches_dense_inverse(monkeypatch, max_dense_rows):
    monkeypatch.setattr(drift, "_MAX_DENSE_ROWS", max_dense_rows)
    columns, shift = torch.randn(50, 7), torch.randn(50)
    covariance = columns @ columns.T
    covariance += 0.3 * covariance.diagonal().mean() * torch.eye(50)
    both = torch.column_stack([columns, shift])
    whitened = drift._whiten_columns(columns, shift)
    assert whitened.shape == both.shape
    expected = both.T @ covariance.inverse() @ both
    torch.testing.assert_close(whitened.T @ whitened, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("max_pair_count", [1, 40, 1000])
def test_swap_partners_match_a_search_over_pairs_and_factors(monkeypatch, max_pair_count):
    monkeypatch.setattr(drift, "_MAX_PAIR_COUNT", max_pair_count)
    torch.manual_seed(0)
    columns, means, shift = torch.randn(30, 11), torch.rand(11) / 20, torch.randn(30)
    shift = F.normalize(shift, dim=0)
    effects = (columns.T[:, None] - columns.T) * (means[:, None] - means)[..., None]
    residuals = shift - torch.linspace(0.5, 2, 300).view(-1, 1, 1, 1) * effects
    expected = (1 - residuals.square().sum(3)).amax(0).clamp(min=0).max(1)
    r_squared, indices = drift._find_swap_partners(columns, shift @ columns, means)
    torch.testing.assert_close(r_squared, expected.values, atol=1e-4, rtol=0)
    is_explained = expected.values > 1e-3
    assert is_explained.any() and torch.equal(indices[is_explained], expected.indices[is_explained])

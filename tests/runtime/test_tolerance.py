import math

import pytest
import torch

from dnnfl_fast.runtime import tolerance


@pytest.fixture(autouse=True, params=[3, 1 << 18])
def set_chunk_size(request, monkeypatch):
    monkeypatch.setattr(tolerance, "_CPU_CHUNK_SIZE", request.param)


@pytest.mark.parametrize("shape", [(), (7,), (3, 11), (2, 3, 5, 4)])
def test_is_close_bounds_the_relative_norm_of_the_difference(shape):
    actual, expected = 1e30 * torch.randn(2, *shape)
    error = math.dist(actual.flatten().tolist(), expected.flatten().tolist())
    error /= math.hypot(*expected.flatten().tolist())
    assert tolerance.is_close(actual, expected, 1.0001 * error)
    assert not tolerance.is_close(actual, expected, 0.9999 * error)


@pytest.mark.parametrize("compare", [tolerance.is_close, tolerance.are_rows_close])
@pytest.mark.parametrize("value", [-torch.inf, torch.inf, torch.nan])
def test_only_a_shared_mask_may_be_nonfinite(compare, value):
    finite = torch.rand(3, 11)
    changed = finite.clone()
    changed[2, 10] = value
    assert compare(changed, changed, 0.01) == (value == -torch.inf)
    assert not compare(changed, finite, 0.01)


def test_one_wrong_row_is_not_averaged_away():
    expected = torch.ones(400, 5)
    actual = expected.index_fill(0, torch.tensor(399), 1.1)
    assert tolerance.is_close(actual, expected, 0.01)
    assert not tolerance.are_rows_close(actual, expected, 0.01)

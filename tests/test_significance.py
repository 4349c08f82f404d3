import pytest
import torch

from dnnfl_fast.significance import SIGNIFICANCE_LEVEL, compute_mcnemar_p_value, is_significant


@pytest.mark.parametrize("test_count", [1, 5])
def test_paired_test_keeps_its_level(test_count):
    generator = torch.Generator().manual_seed(0)
    gains = torch.randn(2000, test_count, 40, generator=generator) ** 3
    rate = sum(any(is_significant(g, test_count) for g in family) for family in gains) / 2000
    assert rate <= 1.5 * SIGNIFICANCE_LEVEL
    assert is_significant(torch.full((40,), 0.3)) and not is_significant(torch.full((900,), 1e-6))


def test_exact_p_value_depends_only_on_discordant_pairs():
    pairs = [(True, False)] * 9 + [(False, True)] + [(True, True), (False, False)] * 20
    before, after = torch.tensor(pairs).T
    assert compute_mcnemar_p_value(before, after) == pytest.approx(11 / 1024)
    assert compute_mcnemar_p_value(after, before) == pytest.approx(1023 / 1024)
    assert compute_mcnemar_p_value(before, before) == 1

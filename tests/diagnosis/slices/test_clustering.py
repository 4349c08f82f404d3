import pytest
import torch

from dnnfl_fast.diagnosis.slices import clustering


def draw_features(count, channel_count=64):
    """Correlated channels of different scales."""
    mixing = torch.randn(8, channel_count, generator=torch.Generator().manual_seed(1))
    features = torch.randn(count, 8) @ mixing + torch.randn(count, channel_count)
    return features * torch.logspace(-2, 2, channel_count)


def shift_features(features, channels):
    return features + 12 * torch.isin(torch.arange(64), channels) * torch.logspace(-2, 2, 64)


def find_clusters(failing, passing, pass_weight):
    predicted, confidences = torch.arange(len(failing)) % 7, torch.rand(len(failing))
    return clustering.find_clusters(failing, predicted, confidences, passing, pass_weight)


def test_small_cluster_is_found_among_many_failures():
    failing = draw_features(5000)
    failing[:20] = shift_features(failing[:20], torch.arange(0, 64, 8))
    [cluster] = find_clusters(failing, draw_features(2000), pass_weight=20)
    assert sorted(cluster.members.tolist()) == list(range(20))


def test_two_causes_are_two_clusters():
    failing = draw_features(300)
    failing[:30] = shift_features(failing[:30], torch.arange(0, 64, 8))
    failing[30:50] = shift_features(failing[30:50], torch.arange(3, 64, 8))
    clusters = find_clusters(failing, draw_features(1000), pass_weight=1)
    members = sorted(sorted(cluster.members.tolist()) for cluster in clusters)
    assert members == [list(range(30)), list(range(30, 50))]


@pytest.mark.parametrize("channel_count", [64, 1000])
def test_failures_like_the_passes_form_no_cluster(channel_count):
    failing, passing = draw_features(400, channel_count), draw_features(300, channel_count)
    assert find_clusters(failing, passing, pass_weight=1) == []


def test_rare_inputs_that_fail_at_the_usual_rate_form_no_cluster():
    failing, passing, channels = draw_features(400), draw_features(1600), torch.arange(0, 64, 8)
    failing[:12], passing[:48] = (shift_features(x, channels) for x in (failing[:12], passing[:48]))
    assert find_clusters(failing, passing, pass_weight=1) == []


@pytest.mark.parametrize("scale", [1e37, torch.inf, 1e-30])
def test_extreme_channel_does_not_hide_a_cluster(scale):
    failing, passing = draw_features(300), draw_features(1000)
    failing[:30] = shift_features(failing[:30], torch.arange(0, 64, 8))
    failing[:, 1] *= scale
    passing[:, 1] *= scale
    [cluster] = find_clusters(failing, passing, pass_weight=1)
    assert sorted(cluster.members.tolist()) == list(range(30))


def test_constant_features_form_no_cluster():
    assert find_clusters(torch.ones(50, 4), torch.ones(100, 4), pass_weight=1) == []


@pytest.mark.parametrize("row_count", [10, 50])
def test_precision_product_matches_dense_inverse(row_count):
    fitted, rows = torch.randn(row_count, 20), torch.randn(5, 20)
    expected = rows @ (fitted.T @ fitted / row_count + 0.1 * torch.eye(20)).inverse()
    actual = clustering._multiply_by_precision(rows, fitted)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)

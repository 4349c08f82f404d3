import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage import filters, morphology
from torch.nn import functional as F

from dnnfl_fast import InputError
from dnnfl_fast.attribution import concept_masks, iou
from dnnfl_fast.attribution.masks import _compute_otsu_thresholds

SQUARE = np.ones((3, 3), bool)


def by_scikit_image(attributions, tidy=True):
    heat = np.abs(attributions.numpy()).sum(1)
    masks = (image > filters.threshold_otsu(image) for image in heat)
    if tidy:
        masks = (morphology.opening(morphology.closing(mask, SQUARE), SQUARE) for mask in masks)
    return torch.from_numpy(np.stack(list(masks)))


def create_attributions(images, channels, height, width):
    blobs = F.interpolate(torch.rand(images, 1, 4, 4), (height, width), mode="bilinear")
    return torch.randn(images, channels, height, width) * blobs**3


@given(
    st.tuples(st.integers(1, 4), st.sampled_from([1, 3]), st.integers(1, 40), st.integers(1, 40)),
    st.sampled_from([1e-6, 1, 1e4]),
    st.sampled_from([torch.float32, torch.float64]),
    st.booleans(),
)
def test_masks_match_scikit_image(shape, scale, dtype, few_levels):
    values = create_attributions(*shape).to(dtype)
    values = ((values * 16).round() if few_levels else values) * scale
    assert torch.equal(concept_masks(values), by_scikit_image(values))


def test_large_channels_last_batch_matches_scikit_image():
    values = create_attributions(13, 3, 224, 224)
    actual = concept_masks(values.contiguous(memory_format=torch.channels_last))
    assert 0.02 < actual.float().mean() < 0.9
    assert torch.equal(actual, by_scikit_image(values))


def test_thresholds_match_scikit_image_exactly():
    # Multiples of a tenth lie on the edges of bins, where rounding decides.
    values = torch.cat([torch.rand(1500, 2000), torch.randint(257, (500, 2000)) * 0.1 + 0.3])
    assert _compute_otsu_thresholds(values)[:, 0].tolist() == [
        filters.threshold_otsu(v) for v in values.numpy()
    ]


def test_flat_and_non_finite_attributions_have_empty_masks(device):
    values = torch.zeros(5, 3, 12, 12, device=device)
    values[1:, :, 2:8, 3:9] = 1
    values[1], values[2, 0, 0, 0], values[3, 0, 0, 0] = 2, torch.nan, torch.inf
    before = values.clone()
    masks = concept_masks(values)
    assert masks.device == values.device
    assert masks.sum((1, 2)).tolist() == [0, 0, 0, 0, 36]
    torch.testing.assert_close(values, before, equal_nan=True)


def test_iou_counts_pixels(device):
    one, other = torch.rand(2, 4, 600, 7, device=device) < 0.9
    one[0], other[:2] = False, False
    expected = [
        int((a & b).sum()) / int((a | b).sum()) for a, b in zip(one[1:], other[1:], strict=True)
    ]
    assert iou(one, other).tolist() == [1, *expected]


def test_invalid_arguments_are_rejected():
    masks = torch.ones(2, 4, 4, dtype=torch.bool)
    with pytest.raises(InputError, match="images, channels, height, width"):
        concept_masks(torch.ones(2, 4, 4))
    with pytest.raises(InputError, match="bool"):
        iou(masks, masks.float())
    with pytest.raises(InputError, match="differ in shape"):
        iou(masks, masks[:1])

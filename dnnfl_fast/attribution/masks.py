"""Concept masks and their overlap, for whole batches, on the tensors' device."""

import operator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dnnfl_fast.errors import InputError

_BINS = 256
# On a CPU, images are taken a few at a time, so that a dozen passes over them stay in cache.
_CPU_PIXELS = 1 << 19
_DILATE, _ERODE = (operator.or_, False), (operator.and_, True)


def concept_masks(attributions: Tensor) -> Tensor:
    """Find the regions that an explanation relies on.

    Absolute attributions are summed over the channels and binarized at Otsu's threshold. A 3 × 3
    closing, then an opening, joins the remaining pixels into regions.

    Args:
        attributions: Of shape (images, channels, height, width).

    Returns:
        Bool masks of shape (images, height, width). A mask is empty if the image's attributions
        are all equal, or not all finite.
    """
    return smooth_masks(find_salient_pixels(attributions))


def find_salient_pixels(attributions: Tensor) -> Tensor:
    """Concept masks after Otsu's threshold, before the morphological smoothing."""
    if (
        not isinstance(attributions, Tensor)
        or attributions.ndim != 4
        or 0 in attributions.shape[1:]
    ):
        got = tuple(attributions.shape) if isinstance(attributions, Tensor) else type(attributions)
        raise InputError(f"attributions must be (images, channels, height, width), got {got}")
    images, _, height, width = attributions.shape
    # Of the types of one byte, torch converts floats fastest to int8.
    masks = attributions.new_empty((images, height, width), dtype=torch.int8)
    step = max(1, _CPU_PIXELS // (height * width) if attributions.is_cpu else images)
    for start in range(0, images, step):
        first, *others = attributions.detach()[start : start + step].unbind(1)
        saliency = first.to(torch.promote_types(first.dtype, torch.float32)).abs().contiguous()
        for channel in others:
            saliency += channel.abs()
        masks[start : start + step] = saliency.gt_(
            _compute_otsu_thresholds(saliency.flatten(1))[..., None]
        )
    return masks.view(torch.bool)


def smooth_masks(masks: Tensor) -> Tensor:
    """A 3 × 3 closing, then an opening."""
    images, height, width = masks.shape
    padded = masks.new_zeros((images, height + 2, width + 2))
    padded[:, 1:-1, 1:-1] = masks
    # NumPy's calls cost a fraction of torch's, which is most of the time for a few images.
    _close_and_open(padded.numpy() if padded.is_cpu else padded)
    return padded[:, 1:-1, 1:-1].contiguous()


def iou(first: Tensor, second: Tensor) -> Tensor:
    """Compute the intersection over union of each pair of masks.

    Args:
        first: Bool masks of shape (images, height, width).
        second: Bool masks of the same shape.

    Returns:
        One float64 per image. Two empty masks give 1.
    """
    for masks in (first, second):
        if not isinstance(masks, Tensor) or masks.dtype != torch.bool or masks.ndim != 3:
            raise InputError("masks must be bool tensors of shape (images, height, width)")
    if first.shape != second.shape:
        raise InputError(f"masks differ in shape: {tuple(first.shape)}, {tuple(second.shape)}")
    first, second = first.view(torch.uint8), second.view(torch.uint8)
    return (_count_pixels(first & second) / _count_pixels(first | second)).nan_to_num_(1)


def _count_pixels(masks: Tensor) -> Tensor:
    """Sums of up to 255 rows fit in bytes, which spares a widened copy of every pixel."""
    columns = [rows.sum(1, dtype=torch.uint8) for rows in masks.split(255, 1)]
    return torch.cat(columns, 1).sum(1, dtype=torch.float64)


def _compute_otsu_thresholds(values: Tensor) -> Tensor:
    """For each row, the centre of the bin that maximizes the variance between the two classes.

    The arithmetic is in the order of NumPy's histogram and of scikit-image, so it rounds alike.
    """
    low, high = values.amin(1, keepdim=True), values.amax(1, keepdim=True)
    width = (high - low) / _BINS
    # One block: glibc would give several smaller ones back, and fault them in again at each call.
    edge, _, nearest = scratch = values.new_empty((3, *values.shape))
    indices = scratch[:2].flatten().view(torch.int64)[: values.numel()].view(values.shape)
    # Rounding can put a value on the wrong side of the nearest edge, so compare with it.
    torch.sub(values, low, out=nearest).div_(width).round_()
    torch.mul(nearest, width, out=edge).add_(low)
    bins = nearest.sub_(torch.lt(values, edge, out=edge)).nan_to_num_(0).clamp_(0, _BINS - 1)
    counts = values.new_zeros((len(values), _BINS), dtype=torch.int32)
    counts.scatter_add_(1, indices.copy_(bins), counts.new_ones(1).expand(bins.shape))
    # Only the histograms leave the device. torch's running sums round otherwise than NumPy's.
    thresholds = _select_bin_centers(*(part.cpu().numpy() for part in (counts, low, width, high)))
    return torch.from_numpy(thresholds).to(values.device)


@np.errstate(all="ignore")
def _select_bin_centers(
    counts: NDArray[Any], low: NDArray[Any], width: NDArray[Any], high: NDArray[Any]
) -> NDArray[Any]:
    edges = np.concatenate([np.arange(_BINS, dtype=low.dtype) * width + low, high], 1)
    centers, counts = (edges[:, :-1] + edges[:, 1:]) / 2, counts.astype(low.dtype)
    sums = np.stack([counts, counts * centers])
    (below, low_sum), (above, high_sum) = sums.cumsum(2), sums[..., ::-1].cumsum(2)[..., ::-1]
    gap = (low_sum / below)[:, :-1] - (high_sum / above)[:, 1:]
    best = (below[:, :-1] * above[:, 1:] * gap**2).argmax(1)
    return np.where(np.isfinite(high), centers[np.arange(len(best)), best, None], np.inf)


def _close_and_open(padded: Tensor | NDArray[np.bool_]) -> None:
    """In place, on masks padded by one pixel, which lets them shift as one flat row."""
    flat, row_stride = padded.reshape(-1), padded.shape[2]
    for combine, neutral in (_DILATE, _ERODE, _ERODE, _DILATE):
        padded[:, 0] = padded[:, -1] = padded[:, :, 0] = padded[:, :, -1] = neutral
        horizontal = combine(combine(flat[:-2], flat[1:-1]), flat[2:])
        above, level, below = (
            horizontal[: -2 * row_stride],
            horizontal[row_stride:-row_stride],
            horizontal[2 * row_stride :],
        )
        flat[row_stride + 1 : -row_stride - 1] = combine(combine(above, level), below)

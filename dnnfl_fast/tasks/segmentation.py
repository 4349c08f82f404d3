"""Semantic segmentation: a class for each pixel."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F

from dnnfl_fast.errors import InputError, require_share
from dnnfl_fast.tasks.outputs import (
    get_image_size,
    require_class_indices,
    require_label_tensor,
    select_output,
)
from dnnfl_fast.tasks.scores import (
    MASKED_LOSS,
    ScoreTask,
    compute_cross_entropy,
    compute_masked_mean,
)
from dnnfl_fast.trees import IGNORE_INDEX, Tensors

_CHECK_ROW_COUNT = 64
"""Limits the int64 copies that validating a whole data set's masks makes."""


@dataclass(frozen=True)
class Segmentation(ScoreTask):
    """An image fails if its mean IoU is below `min_iou`; the loss is its mean cross-entropy.

    Targets are (rows, height, width) int64, `IGNORE_INDEX` where a pixel does not count. Scores
    are resized to the targets bilinearly. A single channel scores the foreground, class 1.
    """

    name = "segmentation"
    is_spatial = True
    min_iou: float = 0.5
    min_area: float = 0.001
    """A class counts in an image if it is predicted or expected on this fraction of the pixels."""
    ignore_index: int = 255
    """A label to ignore besides -100. The default does not apply if 255 is one of the classes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_share("min_iou", self.min_iou)
        require_share("min_area", self.min_area)

    def get_scores(self, outputs: Tensors) -> Tensor:
        scores = select_output(outputs, self.name, "(classes, height, width)", (3, 4), "out")
        return scores[:, None] if scores.ndim == 3 else scores

    def predict(self, outputs: Tensors, inputs: Tensors | None = None) -> Tensor:
        """The class of each pixel, at the size of `inputs` if they are given."""
        size = None if inputs is None else get_image_size(inputs, self.name)
        return self._compute_resized_logits(outputs, size).max(1).indices

    def check_labels(self, labels: Tensors, example_outputs: Tensors) -> None:
        masks, class_count = self._get_masks(labels), self.get_class_count(example_outputs)
        for part in masks.split(_CHECK_ROW_COUNT):
            part = part if part.is_floating_point() else part.long()
            ignored = self._find_ignored(part, class_count)
            require_class_indices(part.masked_fill(ignored, 0), class_count)
        may_be_grayscale = class_count == 2 and self.ignore_index == 255
        if may_be_grayscale and set(masks.unique().tolist()) == {0, 255}:
            raise InputError(
                "the masks hold only 0 and 255, and 255 is ignore_index: label the foreground 1, "
                "and the pixels to ignore -100"
            )

    def prepare_targets(self, inputs: Tensors, labels: Tensors | None, outputs: Tensors) -> Tensor:
        masks = self._get_masks(labels).to(outputs.device).long()
        ignored = self._find_ignored(masks, self.get_class_count(outputs))
        return masks.masked_fill(ignored, IGNORE_INDEX)

    def compute_loss(self, outputs: Tensors, targets: Tensors) -> Tensor:
        masks = cast(Tensor, targets)
        return compute_cross_entropy(self._compute_resized_logits(outputs, masks.shape[1:]), masks)

    def compute_mean_iou(self, outputs: Tensors, targets: Tensor) -> Tensor:
        """Each image's mean IoU over the classes that reach `min_area`; 1 if there is none."""
        logits = self._compute_resized_logits(outputs, targets.shape[1:])
        predicted, expected = logits.max(1).indices.flatten(1), targets.flatten(1)
        counted = expected != IGNORE_INDEX

        # torchmetrics would one-hot encode the masks, or synchronize for each image.
        def count_pixels(classes: Tensor, selected: Tensor) -> Tensor:
            return classes.new_zeros(logits.shape[:2]).scatter_add_(1, classes, selected.long())

        intersections = count_pixels(predicted, predicted == expected)
        areas = count_pixels(predicted, counted) + count_pixels(expected.clamp(min=0), counted)
        unions = areas - intersections
        present = (unions > 0) & (unions >= self.min_area * counted.sum(1, keepdim=True))
        return compute_masked_mean(intersections / unions, present).where(present.any(1), 1)

    def find_failures(self, outputs: Tensors, targets: Tensors) -> Tensor:
        iou = self.compute_mean_iou(outputs, cast(Tensor, targets))
        return (iou < self.min_iou) | self.find_invalid_rows(outputs)

    def move_predictions(self, predictions: Tensors, affine: Tensor, inputs: Tensors) -> Tensor:
        """Resample the masks. Pixels that lie outside the original image are ignored."""
        masks = cast(Tensor, predictions)
        inverse = torch.linalg.inv_ex(affine).inverse[:, :2].float()
        # From coordinates in [0, 1] to those of `affine_grid`, in [-1, 1].
        linear = inverse[..., :2]
        offset = linear.sum(2, keepdim=True) + 2 * inverse[..., 2:] - 1
        size = [len(masks), 1, *get_image_size(inputs, self.name)]
        grid = F.affine_grid(torch.cat([linear, offset], 2), size, align_corners=False)
        shifted = (masks[:, None] - IGNORE_INDEX).float()  # Zero padding becomes IGNORE_INDEX.
        moved = F.grid_sample(shifted, grid, mode="nearest", align_corners=False)
        return moved[:, 0].long() + IGNORE_INDEX

    def _get_masks(self, labels: Tensors | None) -> Tensor:
        masks = require_label_tensor(labels, self.name)
        masks = masks[:, 0] if masks.ndim == 4 and masks.shape[1] == 1 else masks
        if masks.ndim != 3:
            raise InputError(
                f"task {self.name!r} requires a (height, width) mask of class indices per input, "
                f"got labels of shape {tuple(masks.shape[1:])}"
            )
        return masks

    def _find_ignored(self, masks: Tensor, class_count: int) -> Tensor:
        ignored = masks == IGNORE_INDEX
        if self.ignore_index != 255 or class_count <= 255:
            ignored |= masks == self.ignore_index
        return ignored

    def _compute_resized_logits(self, outputs: Tensors, size: tuple[int, ...] | None) -> Tensor:
        logits = self.compute_logits(outputs)
        if logits.shape[1] == 1:
            logits = torch.cat([torch.zeros_like(logits), logits], 1)
        if size is None or logits.shape[2:] == size:
            return logits
        # Interpolation multiplies by weights of 0, which would turn -inf into NaN.
        masked = logits.isneginf()
        lowest = logits.detach().masked_fill(masked, 0).amin((1, 2, 3), keepdim=True)
        logits = torch.where(masked, lowest - MASKED_LOSS, logits)
        resized: Tensor = F.interpolate(logits, size, mode="bilinear", align_corners=False)
        return resized

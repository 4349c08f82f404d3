"""Metamorphic relations: changes to an image that should not change its prediction."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from dnnfl_fast.errors import InputError
from dnnfl_fast.tasks import Task
from dnnfl_fast.tasks.outputs import get_image_size
from dnnfl_fast.trees import Tensors


@dataclass(frozen=True)
class Relation:
    """Maps a batch of images to their follow-ups. A pair fails when its predictions differ."""

    name: str
    transform: Callable[[Tensor], Tensor]
    on_pixels: bool = True
    """Whether it needs pixels in [0, 1]. If not, it gets the inputs as the model takes them."""
    undo: Callable[[Tensor], Tensor] | None = None
    """Moves the follow-ups' masks, (images, 1, height, width), back onto the original images.

    Explanations, segmentation and detection need it. Where no pixel moves, it returns the masks
    as they are.
    """

    @property
    def is_built_in(self) -> bool:
        return self is RELATIONS.get(self.name)

    def move_predictions(self, task: Task, predictions: Tensors, follow_ups: Tensors) -> Tensors:
        """The targets for `follow_ups`: `predictions`, with masks and boxes moved like the images.

        Args:
            task: The task that made `predictions`.
            predictions: The predictions for the original images.
            follow_ups: What `transform` returned last, as the model takes it.
        """
        if not task.is_spatial:
            return predictions
        size = get_image_size(follow_ups, task.name)
        affine = self._estimate_affine(len(follow_ups), size, follow_ups.device)
        return task.move_predictions(predictions, affine, follow_ups)

    def _estimate_affine(
        self, row_count: int, size: tuple[int, int], device: torch.device
    ) -> Tensor:
        """The matrices for `Task.move_predictions`, fitted to how `undo` moves coordinate ramps."""
        if self.undo is None:
            raise InputError(
                f"relation {self.name!r} requires `undo` to move masks and boxes; "
                "if no pixel moves, pass undo=lambda masks: masks"
            )
        # A user's relation may move each image differently.
        probe_count = 1 if self.is_built_in else row_count
        ramps = _make_coordinates(size, device).float().expand(probe_count, 3, *size)
        moved = torch.cat([self.undo(ramp.clone()) for ramp in ramps.split(1, 1)], 1).double()
        # The third ramp is constant, so it marks the pixels that the follow-up covers.
        covered = ((moved[:, 2:] - 1).abs() < 1e-4).flatten(2)
        sources = _make_coordinates(moved.shape[2:], device).flatten(1) * covered
        destinations = moved.flatten(2) * covered
        solution = torch.linalg.solve_ex(sources @ sources.mT, sources @ destinations.mT)
        affine: Tensor = solution.result.mT
        if not self.is_built_in:  # This test synchronizes with the device.
            squared_errors = (affine @ sources - destinations).square().sum((1, 2))
            if not ((squared_errors / covered.sum((1, 2))).sqrt() <= 0.5 / min(size)).all():
                raise InputError(
                    f"`undo` of relation {self.name!r} must be an affine transformation of the "
                    "image, such as a flip, rotation, scaling or shift, to move masks and boxes"
                )
        return affine.expand(row_count, 3, 3)


def _make_coordinates(size: tuple[int, ...], device: torch.device) -> Tensor:
    """(3, height, width): x, y and 1 for each pixel's center, as fractions of the image's size."""
    centers = [(torch.arange(n, dtype=torch.float64, device=device) + 0.5) / n for n in size]
    y, x = torch.meshgrid(centers, indexing="ij")
    return torch.stack([x, y, torch.ones_like(x)])


def _shrink_images(images: Tensor) -> Tensor:
    small = F.avg_pool2d(images, 2)
    enlarged: Tensor = F.interpolate(small, images.shape[-2:], mode="bilinear", align_corners=False)
    return enlarged


def _transpose_images(images: Tensor) -> Tensor:
    return images.transpose(-2, -1)


def _keep_masks(masks: Tensor) -> Tensor:
    return masks


# Moving and averaging pixels commute with normalization, so only brightening has to undo it.
RELATIONS = {
    relation.name: relation
    for relation in (
        Relation(
            "rotate",
            lambda images: images.rot90(1, (-2, -1)),
            on_pixels=False,
            undo=lambda masks: masks.rot90(-1, (-2, -1)),
        ),
        Relation("transpose", _transpose_images, on_pixels=False, undo=_transpose_images),
        Relation("shrink", _shrink_images, on_pixels=False, undo=_keep_masks),
        Relation("brighten", lambda images: (images * 1.2).clamp_(0, 1), undo=_keep_masks),
    )
}
DEFAULT_RELATIONS = ("rotate", "shrink", "brighten")

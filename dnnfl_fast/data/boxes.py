"""Detection labels in Python data: a dictionary of boxes for each image."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dnnfl_fast.errors import InputError
from dnnfl_fast.trees import (
    VALID,
    Tensors,
    TensorTree,
    append_padding,
    flatten_structure,
    get_tensors,
)

# Boxes whose coordinates are all below this are fractions: in pixels, they would be invisible.
_MAX_FRACTION = 1.5


def are_detection_targets(labels: Any) -> bool:
    """Whether `labels` has a dictionary per image. torchvision's has no boxes for an empty one."""
    return (
        isinstance(labels, tuple | list)
        and len(labels) > 0
        and all(
            isinstance(row, Mapping) and ("boxes" in row or row.keys() == {"image_id"})
            for row in labels
        )
    )


def is_image_list(data: Any) -> bool:
    """Whether `data` is (images, targets), with the images not stacked, as their sizes differ."""
    return (
        isinstance(data, tuple | list)
        and len(data) == 2
        and isinstance(data[0], tuple | list)
        and are_detection_targets(data[1])
        and len(data[0]) == len(data[1])
        and all(getattr(image, "ndim", None) == 3 for image in data[0])
    )


def has_padded_items(labels: Tensors | None) -> bool:
    """Whether the second dimension of `labels` is padded to the longest row of the batch."""
    return isinstance(labels, TensorTree) and VALID in labels


def remove_padding(labels: Tensors | None) -> Tensors | None:
    """Return a row per object, with a terminator per input, for a batch-independent digest."""
    if not isinstance(labels, TensorTree) or not has_padded_items(labels):
        return labels
    is_kept = F.pad(labels[VALID].bool(), (0, 1), value=True)
    padded = {
        name: append_padding(tensor)[is_kept]
        for name, tensor in labels.tensors.items()
        if tensor.shape[:2] == labels[VALID].shape
    }
    return TensorTree(padded)


def convert_detection_targets(targets: Sequence[Mapping[str, Any]], images: Tensors) -> TensorTree:
    """Convert torchvision's or transformers' targets to the labels of task "detection".

    Args:
        targets: For each image, `boxes` in pixels and `labels`; or transformers' `boxes`, as
            fractional (center x, center y, width, height), and `class_labels`.
        images: The batch of inputs, which gives the width and height.

    Returns:
        `boxes` as fractional (x0, y0, x1, y1), `labels` and `valid`, without crowd annotations.
    """
    height, width = max(get_tensors(images), key=lambda tensor: tensor.ndim).shape[-2:]
    return flatten_structure([_convert_target(target, width, height) for target in targets])


def _convert_target(target: Mapping[str, Any], width: int, height: int) -> dict[str, Tensor]:
    stored_boxes = target.get("boxes", ())
    boxes = torch.as_tensor(stored_boxes).as_subclass(Tensor).detach().float()
    labels = torch.as_tensor(target.get("labels", target.get("class_labels", ()))).flatten()
    if boxes.numel() != 4 * len(labels):
        raise InputError(
            "each target requires 'boxes' of shape (objects, 4) and 'labels' of shape (objects,), "
            f"got {tuple(boxes.shape)} and {tuple(labels.shape)}"
        )
    boxes = boxes.reshape(-1, 4)
    box_format = "cxcywh" if "class_labels" in target else "xyxy"
    if hasattr(stored_boxes, "canvas_size"):  # torchvision's BoundingBoxes.
        box_format = stored_boxes.format.value.lower()
    if box_format != "xyxy":
        from torchvision.ops import box_convert

        boxes = box_convert(boxes, box_format, "xyxy")
    if boxes.numel() and boxes.max() > _MAX_FRACTION:
        boxes = boxes / boxes.new_tensor([width, height, width, height])
    is_crowd = torch.as_tensor(target.get("iscrowd", ())).flatten().bool()
    if len(is_crowd) == len(labels):
        boxes, labels = boxes[~is_crowd], labels[~is_crowd]
    return {"boxes": boxes, "labels": labels.long()}

"""Object detection: a set of labeled boxes for each image."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self, cast

import torch
from torch import Tensor, nn

from dnnfl_fast.errors import InputError, require_share
from dnnfl_fast.tasks.base import Task
from dnnfl_fast.tasks.outputs import (
    are_integers,
    find_detection_prefixes,
    get_image_size,
    get_named_tensors,
    require_class_indices,
)
from dnnfl_fast.trees import VALID, Tensors, TensorTree, append_padding, get_row_shape

# The weights of DETR's set loss (Carion et al., 2020).
_L1_WEIGHT, _GIOU_WEIGHT, _BACKGROUND_WEIGHT = 5.0, 2.0, 0.1
_MIN_PROBABILITY = 1e-6
_MISSED_OBJECT_LOSS = 20.0
"""For an object left without a detection: about that of one with a wrong class and box."""
_MIN_BOX_SIDE = 1e-6
_MIN_VISIBLE_FRACTION = 0.5


class _Detections(NamedTuple):
    """Each field is (rows, detections, ...). Padding has the score 0."""

    boxes: Tensor
    labels: Tensor
    scores: Tensor
    valid: Tensor
    probabilities: Tensor | None = None
    """For every class, if the model returns logits."""


@dataclass(frozen=True)
class Detection(Task):
    """An image fails if the F1 score of its detections is below `min_f1`.

    The loss is DETR's set loss per expected object, with greedy matching. Outputs are
    torchvision's `boxes`, `labels` and `scores`, or transformers' `logits` and `pred_boxes`.

    Labels are a tree of `boxes` (rows, objects, 4; x0, y0, x1, y1 as fractions of the input's
    width and height), `labels` and `valid` (rows, objects). Targets also have `image_size`
    (rows, 2; width and height), which converts torchvision's pixels.
    """

    name = "detection"
    is_spatial = True
    min_f1: float = 0.75
    min_iou: float = 0.5
    """A detection matches an object of its class if their IoU is at least this."""
    min_score: float = 0.5
    """Detections with a lower score are discarded."""
    has_background_logit: bool | None = None
    """True for a softmax whose last class is "no object" (DETR), False for a sigmoid per class
    (RT-DETR). `configure` infers it from the model's `config.num_labels`; the fallback is True."""

    def __post_init__(self) -> None:
        for name in ("min_f1", "min_iou", "min_score"):
            require_share(name, getattr(self, name))

    def configure(self, model: nn.Module, inputs: Tensors, outputs: Tensors) -> Self:
        logits = get_named_tensors(outputs).get("logits")
        self.predict(outputs, inputs)  # Validates both.
        if self.has_background_logit is not None or logits is None:
            return self
        label_count = getattr(getattr(model, "config", None), "num_labels", None)
        return replace(self, has_background_logit=logits.shape[-1] != label_count)

    def predict(self, outputs: Tensors, inputs: Tensors | None = None) -> TensorTree:
        """The detections that reach `min_score`. torchvision's outputs require `inputs`."""
        tensors = {}
        if inputs is not None or find_detection_prefixes(outputs):
            tensors["image_size"] = self._get_image_sizes(inputs, outputs)
        detections = self._decode(outputs, tensors.get("image_size"))
        valid = detections.valid & (detections.scores >= self.min_score)
        # Padding follows the objects, as `TensorTree.unflatten` and data readers have it.
        order = (~valid).byte().argsort(dim=1, stable=True)
        rows = torch.arange(len(order), device=order.device)[:, None]
        items = {"boxes": detections.boxes, "labels": detections.labels, VALID: valid}
        return TensorTree({key: item[rows, order] for key, item in items.items()} | tensors)

    def get_class_count(self, outputs: Tensors) -> int | None:
        logits = get_named_tensors(outputs).get("logits")
        return (
            None if logits is None else logits.shape[2] - (self.has_background_logit is not False)
        )

    def check_labels(self, labels: Tensors, example_outputs: Tensors) -> None:
        boxes, classes, valid = self._get_objects(labels)
        # The margin admits annotations that extend slightly beyond the image.
        in_range = ((boxes >= -0.5) & (boxes <= 1.5)).all(2)
        is_ordered = (boxes[..., 2:] >= boxes[..., :2]).all(2)
        if len(wrong := boxes[valid & ~(in_range & is_ordered)]):
            raise InputError(
                "'boxes' must be (x0, y0, x1, y1) as fractions of the input's width and height, "
                f"with x0 <= x1 and y0 <= y1, got {[round(v, 3) for v in wrong[0].tolist()]}"
            )
        if class_count := self.get_class_count(example_outputs):
            require_class_indices(classes[valid], class_count)
        elif not are_integers(classes[valid]) or (classes[valid] < 0).any():
            raise InputError("'labels' must be class indices, got negative or non-integer values")

    def prepare_targets(
        self, inputs: Tensors, labels: Tensors | None, outputs: Tensors
    ) -> TensorTree:
        boxes, classes, valid = self._get_objects(labels)
        sizes = self._get_image_sizes(inputs, outputs)
        items = {"boxes": boxes, "labels": classes.long(), VALID: valid, "image_size": sizes}
        return TensorTree(items).map(lambda tensor: tensor.to(outputs.device))

    def compute_loss(self, outputs: Tensors, targets: Tensors) -> Tensor:
        from torchvision.ops import generalized_box_iou

        detections, objects = self._read_pair(outputs, targets)
        if detections.probabilities is None:
            same_class = detections.labels[:, :, None] == objects.labels[:, None]
            probabilities = detections.scores[:, :, None] * same_class
        else:
            probabilities = detections.probabilities.take_along_dim(objects.labels[:, None], 2)
        costs = (
            -(probabilities + _MIN_PROBABILITY).log()
            + _L1_WEIGHT * (detections.boxes[:, :, None] - objects.boxes[:, None]).abs().sum(3)
            + _GIOU_WEIGHT * (1 - generalized_box_iou(detections.boxes, objects.boxes))
        )
        eligible = detections.valid[:, :, None] & objects.valid[:, None]
        matches = _match_greedily(-costs.detach(), eligible)
        background = -(1 - detections.scores + _MIN_PROBABILITY).log()
        total = (
            costs.where(matches, 0).sum((1, 2))
            + _BACKGROUND_WEIGHT * background.where(detections.valid & ~matches.any(2), 0).sum(1)
            + _MISSED_OBJECT_LOSS * (objects.valid & ~matches.any(1)).sum(1)
        )
        return cast(Tensor, total / objects.valid.sum(1).clamp(min=1))

    def compute_f1(self, outputs: Tensors, targets: Tensors) -> Tensor:
        """Each image's F1 score, matching by descending score; 1 with no detection or object."""
        from torchvision.ops import box_iou

        detections, objects = self._read_pair(outputs, targets)
        kept = detections.valid & (detections.scores >= self.min_score)
        iou = box_iou(detections.boxes, objects.boxes)
        eligible = kept[:, :, None] & objects.valid[:, None] & (iou >= self.min_iou)
        eligible &= detections.labels[:, :, None] == objects.labels[:, None]
        ranks = detections.scores.argsort(dim=1, descending=True, stable=True).argsort(1)
        match_counts = _match_greedily(iou - 2 * ranks[:, :, None], eligible).sum((1, 2))
        return (2 * match_counts / (kept.sum(1) + objects.valid.sum(1))).nan_to_num(1)

    def find_failures(self, outputs: Tensors, targets: Tensors) -> Tensor:
        return (self.compute_f1(outputs, targets) < self.min_f1) | self.find_invalid_rows(outputs)

    def move_predictions(self, predictions: Tensors, affine: Tensor, inputs: Tensors) -> TensorTree:
        """Replace each box with the bounds of its corners; drop it if it is mostly outside."""
        from torchvision.ops import box_area

        tree = cast(TensorTree, predictions)
        x0, y0, x1, y1 = tree["boxes"].unbind(2)
        xs, ys = torch.stack([x0, x0, x1, x1], 2), torch.stack([y0, y1, y0, y1], 2)
        points = torch.stack([xs, ys, torch.ones_like(xs)], 3)[..., None, :]
        corners = (points * affine[:, None, None, :2].float()).sum(4)  # A matmul may use TF32.
        boxes = torch.cat([corners.amin(2), corners.amax(2)], 2)
        visible = boxes.clamp(0, 1)
        is_visible = box_area(visible) >= _MIN_VISIBLE_FRACTION * box_area(boxes)
        moved = {
            "boxes": visible,
            VALID: tree[VALID] & is_visible,
            "image_size": self._get_image_sizes(inputs, tree),
        }
        return TensorTree({**tree.tensors, **moved})

    def _get_objects(self, labels: Tensors | None) -> tuple[Tensor, Tensor, Tensor]:
        """The boxes, classes and validity mask in `labels`."""
        if not isinstance(labels, TensorTree) or not {"boxes", "labels"} <= labels.tensors.keys():
            shape = None if labels is None else get_row_shape(labels)
            raise InputError(
                f"task {self.name!r} requires labels with 'boxes' and 'labels', got {shape}"
            )
        boxes, classes = labels["boxes"].float(), labels["labels"]
        valid = labels.tensors.get(VALID, torch.ones_like(classes)).bool()
        if classes.ndim != 2 or boxes.shape != (*classes.shape, 4) or valid.shape != classes.shape:
            raise InputError(
                "'boxes' must have shape (objects, 4) per input, and 'labels' and 'valid' "
                f"(objects,), got {get_row_shape(labels)}"
            )
        return boxes, classes, valid

    def _get_image_sizes(self, inputs: Tensors | None, outputs: Tensors) -> Tensor:
        height, width = get_image_size(inputs, self.name)
        sizes = torch.full((len(outputs), 2), float(width), device=outputs.device)
        sizes[:, 1].fill_(height)
        return sizes

    def _decode(self, outputs: Tensors, image_sizes: Tensor | None) -> _Detections:
        from torchvision.ops import box_convert

        tensors = get_named_tensors(outputs)
        if "logits" in tensors and "pred_boxes" in tensors:
            logits = tensors["logits"].float()
            is_sigmoid = self.has_background_logit is False
            probabilities = logits.sigmoid() if is_sigmoid else logits.softmax(2)[..., :-1]
            scores, labels = probabilities.max(2)
            boxes = box_convert(tensors["pred_boxes"].float(), "cxcywh", "xyxy")
            return _Detections(boxes, labels, scores, torch.ones_like(labels).bool(), probabilities)
        for prefix in find_detection_prefixes(outputs):
            if prefix + "labels" in tensors and prefix + "scores" in tensors:
                if image_sizes is None:
                    raise InputError("boxes in pixels require targets from prepare_targets")
                boxes, labels, scores, valid = (
                    _pad_items(tensors[prefix + key])
                    for key in ("boxes", "labels", "scores", VALID)
                )
                boxes = boxes.float() / image_sizes.repeat(1, 2)[:, None]
                return _Detections(boxes, labels, scores.float(), valid)
        raise InputError(
            f"task {self.name!r} requires the outputs 'logits' and 'pred_boxes', or a dictionary "
            f"of 'boxes', 'labels' and 'scores' per input, got {get_row_shape(outputs)}"
        )

    def _read_pair(self, outputs: Tensors, targets: Tensors) -> tuple[_Detections, _Detections]:
        """The detections and the expected objects. Every box has an area, so no IoU is NaN."""
        tree = cast(TensorTree, targets)
        boxes, labels, valid = (_pad_items(tree[key]) for key in ("boxes", "labels", VALID))
        boxes = _enlarge_empty_boxes(boxes.float().where(valid[..., None], 0))
        objects = _Detections(boxes, labels.where(valid, 0), valid.float(), valid)
        detections = self._decode(outputs, tree.tensors.get("image_size"))
        return detections._replace(boxes=_enlarge_empty_boxes(detections.boxes)), objects


def _pad_items(tensor: Tensor) -> Tensor:
    """`tensor` with one padding item if it has no items, so that reductions are defined."""
    return tensor if tensor.shape[1] else append_padding(tensor)


def _enlarge_empty_boxes(boxes: Tensor) -> Tensor:
    return torch.cat([boxes[..., :2], boxes[..., 2:].maximum(boxes[..., :2] + _MIN_BOX_SIDE)], 2)


def _match_greedily(priorities: Tensor, eligible: Tensor) -> Tensor:
    """A one-to-one matching that takes the eligible pairs by descending priority.

    torchvision's `Matcher` is many-to-one, and synchronizes for each image.

    Args:
        priorities: (rows, detections, objects).
        eligible: bool, of the same shape.

    Returns:
        bool, of the same shape: the matched pairs.
    """
    matches = torch.zeros_like(eligible)
    for _ in range(min(eligible.shape[1:])):
        if eligible.is_cpu and not eligible.any():
            break
        best = priorities.masked_fill(~eligible, -torch.inf).flatten(1).argmax(1, keepdim=True)
        chosen = torch.zeros_like(matches).flatten(1).scatter_(1, best, True).view_as(matches)
        chosen &= eligible
        matches |= chosen
        eligible = eligible & ~(chosen.any(1, keepdim=True) | chosen.any(2, keepdim=True))
    return matches

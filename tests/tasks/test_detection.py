"""Detection reads both output conventions, and relations move masks and boxes."""

import pytest
import torch
from torch.nn import functional as F
from torchvision.ops import box_convert, box_iou, masks_to_boxes

from dnnfl_fast import tasks
from dnnfl_fast.errors import InputError
from dnnfl_fast.oracles import RELATIONS, Relation
from dnnfl_fast.trees import TensorTree, flatten_structure, pad_items

IMAGES = torch.zeros(1, 3, 20, 40)
PIXELS = torch.tensor([40.0, 20, 40, 20])
SHIFT = Relation("shift", lambda x: F.pad(x, (3, -3)), undo=lambda x: F.pad(x, (-3, 3)))
FLIP = Relation("flip", lambda x: x.flip(3), undo=lambda x: x.flip(3))


def make_objects(count):
    corners = 0.2 * torch.rand(count, 2)
    boxes = torch.cat([corners, corners + 0.3 + 0.2 * torch.rand(count, 2)], 1)
    return {"boxes": boxes, "labels": torch.randint(2, (count,)), "scores": torch.rand(count)}


def compute_f1_by_loop(detections, objects):
    kept = detections["scores"].argsort(descending=True)
    kept = [i for i in kept if detections["scores"][i] >= 0.5]
    iou, unmatched = (
        box_iou(detections["boxes"], objects["boxes"]),
        set(range(len(objects["boxes"]))),
    )
    for i in kept:
        candidates = [j for j in unmatched if objects["labels"][j] == detections["labels"][i]]
        if candidates := [(iou[i, j], j) for j in candidates if iou[i, j] >= 0.5]:
            unmatched.remove(max(candidates)[1])
    total = len(kept) + len(objects["boxes"])
    return 2 * (len(objects["boxes"]) - len(unmatched)) / total if total else 1


@pytest.mark.parametrize(("max_detections", "max_objects"), [(9, 5), (0, 3), (3, 0), (0, 0)])
def test_f1_matches_a_loop_over_detections(max_detections, max_objects):
    torch.manual_seed(0)
    detections = [make_objects(i % (max_detections + 1)) for i in range(60)]
    objects = [make_objects(i % (max_objects + 1)) for i in range(60)]
    outputs = flatten_structure([d | {"boxes": d["boxes"] * PIXELS} for d in detections], 60)
    task = tasks.Detection()
    targets = task.prepare_targets(IMAGES, TensorTree(pad_items(objects)), outputs)
    expected = list(map(compute_f1_by_loop, detections, objects))
    assert task.compute_f1(outputs, targets).tolist() == pytest.approx(expected)
    assert task.compute_loss(outputs, targets).isfinite().all()
    assert not task.find_failures(outputs, task.predict(outputs, IMAGES)).any()


@pytest.mark.parametrize("has_background_logit", [True, False])
def test_training_on_the_loss_removes_failures(has_background_logit):
    torch.manual_seed(0)
    logits = torch.zeros(3, 5, 3, requires_grad=True)
    boxes = box_convert(make_objects(15)["boxes"], "xyxy", "cxcywh").view(3, 5, 4).requires_grad_()
    outputs = TensorTree({"logits": logits, "pred_boxes": boxes})
    task = tasks.Detection(has_background_logit=has_background_logit, min_iou=0.8)
    labels = TensorTree(pad_items([make_objects(count) for count in (1, 2, 3)]))
    targets = task.prepare_targets(IMAGES, labels, outputs)
    assert task.find_failures(outputs, targets).all()
    optimizer = torch.optim.Adam([{"params": [logits], "lr": 0.2}, {"params": [boxes]}], 0.005)
    for _ in range(60):
        optimizer.zero_grad()
        task.compute_loss(outputs, targets).sum().backward()
        optimizer.step()
    assert not task.find_failures(outputs, targets).any()


def test_labels_in_pixels_are_rejected():
    objects = make_objects(1) | {"boxes": torch.tensor([[2.0, 2, 9, 9]])}
    outputs = flatten_structure([objects], 1)
    with pytest.raises(InputError, match="fractions"):
        tasks.Detection().check_labels(outputs, outputs)


@pytest.mark.parametrize("relation", [*RELATIONS.values(), SHIFT, FLIP], ids=lambda r: r.name)
def test_masks_and_boxes_move_with_the_image(relation):
    image = torch.zeros(1, 1, 20, 40)
    image[..., 2:8, 10:30] = 1
    follow_up = relation.transform(image)

    def detect(x):
        boxes = masks_to_boxes(x[0] > 0.5) + torch.tensor([0, 0, 1, 1])
        row = {"boxes": boxes, "labels": torch.tensor([1]), "scores": torch.ones(1)}
        return flatten_structure([row], 1)

    task = tasks.Detection()
    moved = relation.move_predictions(task, task.predict(detect(image), image), follow_up)
    torch.testing.assert_close(moved.tensors, task.predict(detect(follow_up), follow_up).tensors)

    task = tasks.Segmentation()
    moved = relation.move_predictions(task, task.predict(image - 0.5, image), follow_up)
    expected = (follow_up[:, 0] > 0.5).long()
    if relation is SHIFT:
        expected[..., :3] = tasks.IGNORE_INDEX
    assert moved.equal(expected)


@pytest.mark.parametrize(
    ("undo", "message"), [(None, "requires"), (lambda x: x.roll(9, 3), "affine")]
)
def test_unusable_undo_is_rejected_only_by_spatial_tasks(undo, message):
    relation, classes = Relation("roll", lambda x: x.roll(-9, 3), undo=undo), torch.tensor([1])
    assert relation.move_predictions(tasks.Classification(), classes, IMAGES) is classes
    with pytest.raises(InputError, match=message):
        relation.move_predictions(tasks.Segmentation(), IMAGES[:, 0].long(), IMAGES)

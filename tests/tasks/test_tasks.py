"""Each task's loss and failures agree with independent implementations."""

import pytest
import torch
from sklearn.metrics import jaccard_score, log_loss
from torch import nn
from torch.nn import functional as F
from torchmetrics.functional.classification import multilabel_exact_match

import dnnfl_fast as dnnfl
from dnnfl_fast import tasks
from dnnfl_fast.errors import InputError
from dnnfl_fast.trees import TensorTree

NO_INPUTS = torch.zeros(1)


def prepare_checked_targets(task, labels, outputs):
    task.check_labels(labels, outputs)
    return task.prepare_targets(NO_INPUTS, labels, outputs)


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("head", [nn.Identity(), nn.Softmax(1), nn.LogSoftmax(1)])
def test_classification_loss_is_cross_entropy_for_every_score_type(head):
    logits, labels = torch.randn(20, 5), torch.randint(5, (20,))
    task, _ = tasks.resolve_task(None, head, logits, head(logits), labels)
    expected = F.cross_entropy(logits, labels, reduction="none")
    torch.testing.assert_close(task.compute_loss(head(logits), labels), expected)
    assert task.find_failures(head(logits), labels).equal(logits.argmax(1) != labels)


@pytest.mark.parametrize("head", [nn.Identity(), nn.Sigmoid(), nn.LogSigmoid()])
@pytest.mark.parametrize("bias", [0.5, -2.0])
def test_binary_score_type_is_inferred_when_logits_resemble_probabilities(head, bias):
    linear, inputs, labels = nn.Linear(3, 1), 0.1 * torch.randn(8, 3), torch.arange(8) % 2
    nn.init.constant_(linear.bias, bias)
    model = nn.Sequential(linear, head)
    outputs, probabilities = model(inputs), linear(inputs)[:, 0].sigmoid().detach()
    task, _ = tasks.resolve_task(None, model, inputs, outputs, labels)
    targets = task.prepare_targets(inputs, labels, outputs)
    loss = task.compute_loss(outputs, targets).mean().item()
    assert loss == pytest.approx(log_loss(labels, probabilities), rel=1e-4)
    assert task.find_failures(outputs, targets).equal((probabilities > 0.5) != labels)


def test_binary_with_two_scores_equals_classification():
    logits, labels = torch.randn(20, 2), torch.randint(2, (20,))
    logits[0, 0] = logits[1, 1] = -torch.inf
    for method in ("compute_loss", "find_failures"):
        actual = getattr(tasks.Binary(), method)(logits, labels)
        torch.testing.assert_close(actual, getattr(tasks.Classification(), method)(logits, labels))


def test_multilabel_failure_is_inexact_match():
    logits = torch.randn(40, 3)
    labels = (logits + torch.randn(40, 3) > 0).long()
    matches = multilabel_exact_match(
        logits.sigmoid()[..., None], labels[..., None], 3, 0.7, multidim_average="samplewise"
    )
    assert tasks.Multilabel(threshold=0.7).find_failures(logits, labels).equal(matches == 0)


@pytest.mark.parametrize(
    ("task", "shape", "label_shape", "class_axis"),
    [
        (tasks.Classification(), (6, 4), (6,), 1),
        (tasks.Multilabel(), (6, 4), (6, 4), 1),
        (tasks.Segmentation(), (6, 4, 3, 3), (6, 9, 9), 1),
        (tasks.LanguageModel(), (6, 5, 4), (6, 5), 2),
    ],
)
def test_masked_classes_give_finite_loss_and_gradient(task, shape, label_shape, class_axis):
    logits = torch.randn(shape).index_fill(class_axis, torch.tensor(0), -torch.inf)
    targets = task.prepare_targets(NO_INPUTS, torch.randint(2, label_shape), logits)
    loss = task.compute_loss(logits.requires_grad_(), targets)
    (gradient,) = torch.autograd.grad(loss.sum(), logits)
    assert loss.shape == (6,) and loss.isfinite().all()
    assert gradient.isfinite().all() and gradient.any()
    predictions = task.predict(logits)
    assert not task.find_failures(logits, predictions).any()
    damaged = logits.detach().index_fill(0, torch.tensor(2), torch.nan)
    assert task.find_failures(damaged, predictions).nonzero().tolist() == [[2]]
    assert task.find_invalid_rows(damaged).nonzero().tolist() == [[2]]


def test_segmentation_resizes_logits_and_skips_ignored_pixels():
    logits, masks = torch.randn(4, 3, 4, 4), torch.randint(3, (4, 8, 8), dtype=torch.uint8)
    masks[:, :2] = 255
    task, outputs = tasks.Segmentation(), TensorTree({"aux": -logits, "out": logits})
    targets = task.prepare_targets(NO_INPUTS, masks, outputs)
    losses, ious = task.compute_loss(outputs, targets), task.compute_mean_iou(outputs, targets)
    resized = F.interpolate(logits, 8, mode="bilinear")
    for scores, mask, loss, iou in zip(resized, masks.long(), losses, ious, strict=True):
        assert loss == pytest.approx(F.cross_entropy(scores[None], mask[None], ignore_index=255))
        expected = jaccard_score(
            mask[2:].flatten(), scores.argmax(0)[2:].flatten(), average="macro"
        )
        assert iou.item() == pytest.approx(expected)


@pytest.mark.parametrize("mask", [[1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1]])
def test_language_model_loss_equals_loss_of_unpadded_sequence(mask):
    logits, tokens, mask = torch.randn(1, 6, 9), torch.randint(9, (1, 6)), torch.tensor([mask])
    inputs = TensorTree({"input_ids": tokens, "attention_mask": mask})
    logits[mask == 0] = torch.nan
    task = tasks.LanguageModel()
    targets = task.prepare_targets(inputs, None, logits)
    expected = F.cross_entropy(logits[mask == 1][:-1], tokens[mask == 1][1:])
    torch.testing.assert_close(task.compute_loss(logits, targets)[0], expected)
    assert not task.find_failures(logits, task.predict(logits, inputs)).any()
    assert task.find_failures(-logits, task.predict(logits, inputs)).all()


def test_regression_tolerance_follows_the_scale_of_each_column():
    labels = torch.randn(200, 2) * torch.tensor([1e-3, 1e3])
    outputs = labels + torch.tensor([1e-4, 100])
    outputs[3, 0] += 1e-3
    task = tasks.Regression().fit([(outputs, labels)])
    assert task.find_failures(outputs, labels).nonzero().tolist() == [[3]]
    expected = F.mse_loss(outputs, labels, reduction="none").mean(1)
    torch.testing.assert_close(task.compute_loss(outputs, labels), expected)


def test_regression_does_not_broadcast_labels():
    outputs, task = torch.arange(4.0)[:, None], tasks.Regression(0.5)
    targets = task.prepare_targets(NO_INPUTS, torch.tensor([0, 1, 2, 5]), outputs)
    assert task.compute_loss(outputs, targets).tolist() == [0, 0, 0, 4]


def test_embedding_failure_is_leave_one_out_nearest_centroid_in_any_batch():
    labels = torch.tensor([7, 30, 500] * 10 + [4])
    vectors = F.normalize(torch.randn(501, 4)[labels] + torch.randn(31, 4))
    batches = list(zip(vectors.split(4), labels.split(4), strict=True))
    task = tasks.Embedding().fit(batches)
    actual = torch.cat([task.find_failures(v, task.prepare_targets(v, y, v)) for v, y in batches])
    expected = []
    for index in range(30):
        others = torch.arange(31) != index
        centroids = {g: vectors[others & (labels == g)].mean(0) for g in (4, 7, 30, 500)}
        nearest = max(centroids, key=lambda g: F.cosine_similarity(centroids[g], vectors[index], 0))
        expected.append(nearest != labels[index].item())
    assert actual.tolist() == [*expected, False] and any(expected)
    assert task.identity == tasks.Embedding().identity


def test_embedding_compares_directions_with_target_vectors():
    outputs, targets = torch.tensor([[5.0, 0.1], [1, 1]]), torch.tensor([[1.0, 0], [1, 0]])
    assert tasks.Embedding().find_failures(outputs, targets).tolist() == [False, True]
    assert tasks.Embedding().compute_loss(outputs, targets)[1].item() == pytest.approx(1 - 0.5**0.5)


@pytest.mark.parametrize(
    ("task", "shape", "labels", "message"),
    [
        (tasks.Classification(), (2, 3), [0, 3], "label 3 is not among the classes 0 to 2"),
        (tasks.Classification(), (2, 3), [0, 0.5], "one class index per input"),
        (tasks.Classification(), (2, 1), [0, 1], "use task 'binary'"),
        (tasks.Binary(), (2, 1), [-1, 1], "0 or 1, got -1"),
        (tasks.Multilabel(), (2, 3), [0, 1], "3 label"),
        (tasks.Segmentation(), (1, 1, 1, 2), [[[0, 255]]], "label the foreground 1"),
        (tasks.Segmentation(), (1, 3, 1, 2), [[[0, 7]]], "label 7"),
        (tasks.LanguageModel(), (2, 4, 9), [0, 1], "each of the 4 positions"),
        (tasks.Regression(), (2, 1), [0, torch.nan], "finite"),
        (tasks.Embedding(), (2, 3), [0, 1], "fit"),
        (tasks.Detection(), (2, 3), [0, 1], "'boxes' and 'labels'"),
    ],
)
def test_invalid_labels_are_rejected(task, shape, labels, message):
    with pytest.raises(InputError, match=message):
        prepare_checked_targets(task, torch.tensor(labels), torch.zeros(shape))


def test_custom_task_needs_only_loss_and_failures():
    class AbsoluteError(dnnfl.Task):
        def __init__(self, limit):
            self.limit = limit

        def compute_loss(self, outputs, targets):
            return (outputs - targets).abs()

        def find_failures(self, outputs, targets):
            return self.compute_loss(outputs, targets) > self.limit

    outputs, labels = torch.tensor([0.0, 3]), torch.zeros(2)
    task, _ = tasks.resolve_task(AbsoluteError(1), nn.Identity(), outputs, outputs, labels)
    targets = task.prepare_targets(outputs, labels, outputs)
    assert task.find_failures(outputs, targets).tolist() == [False, True]
    assert task.identity == AbsoluteError(1).identity != AbsoluteError(2).identity
    assert task.identity.startswith("AbsoluteError(limit=1")

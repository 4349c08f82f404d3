"""Tensors on the meta device have no values, so reading one on the host raises an error."""

import pytest
import torch

from dnnfl_fast import tasks
from dnnfl_fast.trees import TensorTree, move_tensors

META = torch.device("meta")
IMAGES = torch.zeros(4, 3, 8, 8)
GROUPS = torch.tensor([0, 0, 1, 1])
BOXES = TensorTree({"boxes": torch.zeros(4, 2, 4), "labels": torch.zeros(4, 2).long()})
DETECTIONS = TensorTree({"logits": torch.zeros(4, 5, 3), "pred_boxes": torch.zeros(4, 5, 4)})


@pytest.mark.parametrize(
    ("task", "outputs", "labels"),
    [
        (tasks.Classification(), torch.zeros(4, 3), GROUPS.float()),
        (tasks.Binary(), torch.zeros(4, 1), GROUPS),
        (tasks.Multilabel(), torch.zeros(4, 3), torch.zeros(4, 3)),
        (tasks.Segmentation(), torch.zeros(4, 2, 4, 4), torch.zeros(4, 8, 8).byte()),
        (tasks.Detection(), DETECTIONS, BOXES),
        (tasks.Regression(0.1), torch.zeros(4, 1), torch.zeros(4)),
        (tasks.Embedding().fit([(torch.eye(4), GROUPS)]), torch.eye(4), GROUPS),
        (tasks.LanguageModel(), torch.zeros(4, 6, 9), torch.zeros(4, 6).long()),
    ],
    ids=lambda value: getattr(value, "name", None) or "",
)
def test_testing_a_batch_reads_no_value_on_the_host(task, outputs, labels):
    inputs, outputs, labels = (move_tensors(each, META) for each in (IMAGES, outputs, labels))
    targets = task.prepare_targets(inputs, labels, outputs)
    results = (
        task.find_failures(outputs, targets),
        task.find_disagreements(outputs, task.predict(outputs, inputs)),
        tasks.compute_distance(outputs, outputs),
    )
    assert [result.shape for result in results] == [(4,)] * 3

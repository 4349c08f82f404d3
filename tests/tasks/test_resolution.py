"""Inferring the task from the model's class, its outputs and the labels."""

import subprocess
import sys

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

from dnnfl_fast.errors import InputError
from dnnfl_fast.tasks import make_missing_task_error, resolve_task
from dnnfl_fast.trees import TensorTree, flatten_structure

TOKENS = torch.arange(10).view(2, 5)
IMAGES = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 10}


@torch.no_grad()
def resolve_for_model(model, inputs):
    outputs = flatten_structure(model.eval()(inputs), len(inputs))
    return resolve_task(None, model, inputs, outputs, None)[0], outputs


@pytest.mark.parametrize(
    ("shape", "labels", "expected"),
    [
        ((3,), [0, 2], "classification"),
        ((3,), [[0.0], [2.0]], "classification"),
        ((3,), None, "classification"),
        ((3,), [[1, 1, 0], [0, 0, 1]], "multilabel"),
        ((3,), [[1, 0, 0], [0, 0, 1]], None),
        ((2,), [[0.3, 4], [1, 2]], None),
        ((1,), [0, 1], "binary"),
        ((), [0.5, 7], "regression"),
        ((1,), [1, 2], None),
        ((1,), None, None),
        ((3, 1, 2), [[[0, 2]], [[1, 1]]], "segmentation"),
        ((3, 1, 2), None, None),
    ],
)
def test_task_is_inferred_from_outputs_and_labels(shape, labels, expected):
    outputs, labels = torch.full((2, *shape), 3.0), labels and torch.tensor(labels)
    task, _ = resolve_task(None, nn.Identity(), outputs, outputs, labels)
    assert (task and task.name) == expected


@pytest.mark.parametrize(
    ("class_name", "problem_type", "expected"),
    [
        ("BertModel", None, "embedding"),
        ("BertForMaskedLM", None, "language-model"),
        ("BertForSequenceClassification", None, "classification"),
        ("BertForSequenceClassification", "multi_label_classification", "multilabel"),
        ("BertForSequenceClassification", "regression", "regression"),
        ("BertForQuestionAnswering", None, None),
    ],
)
def test_task_is_inferred_from_transformers_class(class_name, problem_type, expected):
    config = transformers.BertConfig(**SIZES, problem_type=problem_type)
    task, _ = resolve_for_model(getattr(transformers, class_name)(config), TOKENS)
    assert (task and task.name) == expected
    assert task is None or task.requires_labels


def test_causal_language_model_loss_equals_transformers_loss():
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES))
    task, outputs = resolve_for_model(model, TOKENS)
    targets = task.prepare_targets(TensorTree({"input_ids": TOKENS}), None, outputs)
    assert not task.requires_labels
    expected = model(TOKENS, labels=TOKENS).loss
    torch.testing.assert_close(task.compute_loss(outputs, targets).mean(), expected)


def test_task_is_inferred_from_vision_models():
    model = timm.create_model("test_resnet", num_classes=0)
    assert resolve_for_model(model, IMAGES)[0].name == "embedding"
    model.fc = nn.Linear(model.num_features, 3)
    assert resolve_for_model(model, IMAGES)[0].name == "classification"
    segmenter = torchvision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None)
    assert resolve_for_model(segmenter, IMAGES)[0].name == "segmentation"


def test_detector_passes_against_its_own_predictions():
    config = transformers.YolosConfig(**SIZES, image_size=[32, 32], num_detection_tokens=4)
    task, outputs = resolve_for_model(transformers.YolosForObjectDetection(config), IMAGES)
    assert task.name == "detection" and task.has_background_logit
    assert not task.find_failures(outputs, task.predict(outputs, IMAGES)).any()


def test_errors_list_the_choices():
    outputs = torch.zeros(2, 1)
    assert "--task (task= in Python) as one of binary, regression," in str(
        make_missing_task_error(outputs, None)
    )
    with pytest.raises(InputError, match="did you mean multilabel"):
        resolve_task("multi-label", nn.Identity(), outputs, outputs, None)


def test_classification_imports_no_optional_library():
    program = (
        "import sys, torch; from dnnfl_fast import tasks; x = torch.randn(2, 3)\n"
        "task, _ = tasks.resolve_task(None, torch.nn.Identity(), x, x, None)\n"
        "task.find_failures(x, task.predict(x)), task.compute_distance(x, x)\n"
        "assert not {'torchvision', 'torchmetrics', 'transformers', 'timm'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)

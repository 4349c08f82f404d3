"""The registry of tasks, and inferring the task from a model, its outputs and the labels."""

import re

from torch import Tensor, nn

from dnnfl_fast.data.targets import are_binary, are_one_hot
from dnnfl_fast.errors import InputError, make_unknown_name_error
from dnnfl_fast.tasks.base import Task
from dnnfl_fast.tasks.classification import Binary, Classification, Multilabel
from dnnfl_fast.tasks.detection import Detection
from dnnfl_fast.tasks.embedding import Embedding
from dnnfl_fast.tasks.language import LanguageModel
from dnnfl_fast.tasks.outputs import (
    are_integers,
    find_detection_prefixes,
    find_output,
    get_named_tensors,
)
from dnnfl_fast.tasks.regression import Regression
from dnnfl_fast.tasks.segmentation import Segmentation
from dnnfl_fast.trees import Tensors, get_row_shape

TASKS: dict[str, type[Task]] = {
    task.name: task
    for task in (
        Classification,
        Binary,
        Multilabel,
        Segmentation,
        Detection,
        Regression,
        Embedding,
        LanguageModel,
    )
}

# Patterns for the qualified name of the model's class, or of one of its base classes.
_TASKS_BY_CLASS = {
    r"transformers\..*(ForCausalLM|LMHeadModel|ForMaskedLM)": "language-model",
    r"transformers\..*ForSemanticSegmentation": "segmentation",
    r"transformers\..*ForDepthEstimation": "regression",
    r"transformers\..*ModelWithProjection": "embedding",
    r"torchvision\.models\.segmentation\..*": "segmentation",
}
_TASKS_BY_PROBLEM_TYPE = {
    "single_label_classification": "classification",
    "multi_label_classification": "multilabel",
    "regression": "regression",
}


def resolve_task(
    task: str | Task | None,
    model: nn.Module,
    example_inputs: Tensors,
    example_outputs: Tensors,
    example_labels: Tensors | None,
) -> tuple[Task | None, str]:
    """Look up or infer the task, and configure it. The caller calls `fit` where it is needed.

    Args:
        task: A name in `TASKS`, a `Task`, or None to infer it.
        model: It runs once more only if sigmoid scores could be either logits or probabilities.
        example_inputs: A batch, as `model` takes it.
        example_outputs: The outputs for that batch.
        example_labels: The labels of that batch, if the data has any.

    Returns:
        The task, or None if the evidence is ambiguous; and a short reason to print.
    """
    reason = "as requested"
    if task is None:
        task, reason = _infer_task_name(model, example_outputs, example_labels)
        if task is None:
            return None, reason
    if isinstance(task, str):
        if task not in TASKS:
            raise make_unknown_name_error("task", task, TASKS)
        task = TASKS[task]()
    if not isinstance(task, Task):
        raise InputError(f"task must be a name or an instance of dnnfl.Task, got {task!r:.60}")
    return task.configure(model, example_inputs, example_outputs), reason


def make_missing_task_error(outputs: Tensors, labels: Tensors | None) -> InputError:
    """The error to raise when a task is required and `resolve_task` returned None.

    Args:
        outputs: The outputs for an example batch.
        labels: Its labels, if any.
    """
    scores = _find_main_output(outputs)
    if scores is None:
        names = list(TASKS)
    elif scores.shape[1:].numel() == 1:
        names = ["binary", "regression"]
    else:
        names = {
            2: ["classification", "multilabel", "regression", "embedding"],
            3: ["language-model", "segmentation", "regression", "embedding"],
            4: ["segmentation", "regression", "embedding"],
        }.get(scores.ndim, ["regression"])
    advice = "; if several tensors could be the scores, name one 'logits'" * (scores is None)
    return InputError(
        f"cannot infer the task from {_describe_shapes(outputs, labels)}: pass --task (task= in "
        f"Python) as one of {', '.join(names)}, or a dnnfl.Task of your own{advice}"
    )


def _infer_task_name(
    model: nn.Module, outputs: Tensors, labels: Tensors | None
) -> tuple[str | None, str]:
    tensors, scores = get_named_tensors(outputs), _find_main_output(outputs)
    if find_detection_prefixes(outputs) or {"logits", "pred_boxes"} <= tensors.keys():
        return "detection", "the model returns boxes"
    classes = {f"{c.__module__}.{c.__name__}": c.__name__ for c in type(model).__mro__}
    for path, class_name in classes.items():
        for pattern, name in _TASKS_BY_CLASS.items():
            if re.fullmatch(pattern, path):
                return name, f"the model is a {class_name}"
    # transformers names a model with a head "...For...", and a lone output arrives unnamed.
    is_backbone = re.fullmatch(r"transformers\..*Model", next(iter(classes)))
    if is_backbone and ("last_hidden_state" in tensors or isinstance(outputs, Tensor)):
        return "embedding", f"{type(model).__name__} has no prediction head"
    if scores is None:
        return None, _describe_shapes(outputs, labels)
    if any(path.startswith("timm.") for path in classes) and _is_headless(model, scores):
        return "embedding", "the timm model has num_classes=0"

    inferred = _infer_from_labels(scores, labels)
    problem_type = getattr(getattr(model, "config", None), "problem_type", None)
    has_class_labels = labels is not None and inferred == "classification"
    if problem_type in _TASKS_BY_PROBLEM_TYPE and scores.ndim <= 2 and not has_class_labels:
        name = _TASKS_BY_PROBLEM_TYPE[problem_type]
        if name == "classification" and scores.shape[1:].numel() == 1:
            name = "binary"
        return name, f"config.problem_type is {problem_type!r}"
    return inferred, _describe_shapes(outputs, labels)


def _is_headless(model: nn.Module, scores: Tensor) -> bool:
    # A classifier that the user attached later leaves `num_classes` at 0.
    widths = [getattr(model, name, None) for name in ("head_hidden_size", "num_features")]
    return getattr(model, "num_classes", None) == 0 and scores.shape[-1] in widths


def _infer_from_labels(scores: Tensor, labels: Tensors | None) -> str | None:
    has_classes = scores.ndim == 2 and scores.shape[1] > 1
    if not isinstance(labels, Tensor):
        return "classification" if has_classes and labels is None else None
    is_scalar = labels.shape[1:].numel() == 1
    if has_classes and is_scalar:
        return "classification"  # `prepare_targets` rejects labels that are not class indices.
    if is_scalar and scores.shape[1:].numel() == 1:
        if are_binary(labels):
            return "binary"
        # Larger integers may be classes, or the labels 1 and 2 of a binary task.
        return None if are_integers(labels) else "regression"
    if scores.ndim == 4 and are_integers(labels):
        is_mask = labels.ndim == 3 or (labels.ndim == 4 and labels.shape[1] == 1)
        is_discrete = scores.shape[1] > 1 or are_binary(labels)
        return "segmentation" if is_mask and is_discrete else None
    if labels.shape[1:] != scores.shape[1:] or not has_classes:
        return None
    if are_binary(labels):
        return None if are_one_hot(labels) else "multilabel"
    return None  # Real vectors may be regression targets, embeddings or soft labels.


def _find_main_output(outputs: Tensors) -> Tensor | None:
    scores = find_output(outputs, ("logits", "out"), range(1, 9))
    return find_output(outputs, (), (2,)) if scores is None else scores


def _describe_shapes(outputs: Tensors, labels: Tensors | None) -> str:
    description = "no labels" if labels is None else f"labels of shape {get_row_shape(labels)}"
    return f"outputs of shape {get_row_shape(outputs)} and {description} per input"

"""Selecting the tensors that a task reads from a model's inputs, outputs and labels."""

from collections.abc import Container, Mapping, Sequence

import torch
from torch import Tensor

from dnnfl_fast.errors import InputError
from dnnfl_fast.trees import VALID, Tensors, get_row_shape


def get_named_tensors(value: Tensors) -> Mapping[str, Tensor]:
    """The tensors by path. A lone tensor has the empty path."""
    return {"": value} if isinstance(value, Tensor) else value.tensors


def find_output(outputs: Tensors, names: Sequence[str], ranks: Container[int]) -> Tensor | None:
    """The first of `names` in `outputs`, else the only output whose `ndim` is in `ranks`."""
    tensors = {p: t for p, t in get_named_tensors(outputs).items() if t.ndim in ranks}
    for name in names:
        if name in tensors:
            return tensors[name]
    candidates = [t for t in tensors.values() if t.is_floating_point()] or list(tensors.values())
    return candidates[0] if len(candidates) == 1 else None


def select_output(
    outputs: Tensors, task_name: str, shape: str, ranks: Container[int], *names: str
) -> Tensor:
    """`find_output`, preferring `names` and then `logits`. `shape` describes a row in the error."""
    names = (*names, "logits")
    if (tensor := find_output(outputs, names, ranks)) is None:
        raise InputError(
            f"task {task_name!r} requires one output of shape {shape} per input, but the model "
            f"returns {get_row_shape(outputs)}; among several candidates, name one {names[0]!r}"
        )
    return tensor


def require_label_tensor(labels: Tensors | None, task_name: str) -> Tensor:
    """`labels`, which must be a single tensor."""
    if labels is None:
        raise InputError(f"task {task_name!r} requires labels, and the data has none")
    if not isinstance(labels, Tensor):
        raise InputError(
            f"task {task_name!r} requires labels in one tensor, got {list(labels.tensors)}"
        )
    return labels


def are_integers(labels: Tensor) -> bool:
    """Whether every value is an integer, whatever the dtype."""
    return not (labels.is_floating_point() and labels.frac().any())


def require_class_indices(labels: Tensor, class_count: int) -> None:
    """Raise `InputError` unless every label is an integer from 0 to `class_count` - 1."""
    if not are_integers(labels):
        raise InputError(f"labels must be class indices, got non-integer values of {labels.dtype}")
    for label in map(int, labels.long().aminmax() if labels.numel() else ()):
        if not 0 <= label < class_count:
            raise InputError(f"label {label} is not among the classes 0 to {class_count - 1}")


def get_attention_mask(inputs: Tensors | None) -> Tensor | None:
    """The (rows, tokens) bool mask of the tokens that are not padding, if `inputs` have one."""
    mask = None if inputs is None else get_named_tensors(inputs).get("attention_mask")
    return mask.bool() if mask is not None and mask.ndim == 2 else None


def find_images(inputs: Tensors) -> Tensor | None:
    """The (rows, channels, height, width) tensor among `inputs`, unless that is ambiguous."""
    return find_output(inputs, ("pixel_values", "images", "image"), (4,))


def get_image_size(inputs: Tensors | None, task_name: str) -> tuple[int, int]:
    """The height and width of the images in `inputs`."""
    images = None if inputs is None else find_images(inputs)
    if images is None:
        shape = None if inputs is None else get_row_shape(inputs)
        raise InputError(
            f"task {task_name!r} requires inputs of shape (channels, height, width), got {shape}"
        )
    return images.shape[2], images.shape[3]


def find_detection_prefixes(outputs: Tensors) -> list[str]:
    """The path prefix of each padded list of detections in `outputs`, such as "" or "1."."""
    tensors = get_named_tensors(outputs)
    prefixes = (p.removesuffix("boxes") for p in tensors if p.rpartition(".")[2] == "boxes")
    return [prefix for prefix in prefixes if prefix + VALID in tensors]


def promote_to_float(tensor: Tensor) -> Tensor:
    """`tensor` in float32, unless it is float64."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def flatten_rows(tensor: Tensor) -> Tensor:
    """`tensor` as (rows, elements), also if it has one dimension or no elements."""
    return tensor.reshape(len(tensor), tensor.shape[1:].numel())

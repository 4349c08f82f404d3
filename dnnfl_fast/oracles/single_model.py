"""The oracles that need no second model: labels, a metamorphic relation, or a function."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dnnfl_fast.data import Batch, Normalization, describe_non_pixel_range
from dnnfl_fast.errors import InputError
from dnnfl_fast.fingerprint import compute_code_digest
from dnnfl_fast.oracles.base import Oracle, OracleContext
from dnnfl_fast.oracles.relations import Relation
from dnnfl_fast.tasks.outputs import find_images
from dnnfl_fast.trees import (
    Tensors,
    TensorTree,
    describe_tensors,
    flatten_structure,
    map_tensors,
)

OracleFunction = Callable[[Any, Any, Any], Tensor]
"""A user's oracle: (inputs, outputs, labels or None) -> one bool per input, true if it failed."""


class Labels(Oracle):
    """A test fails if the task finds that the outputs contradict the labels."""

    name = "labels"
    uses_labels = True
    supports_trials = True

    def check(self, batch: Batch, example_outputs: Tensors) -> None:
        if batch.labels is not None:
            self.get_task().check_labels(batch.labels, example_outputs)

    def compute_targets(self, batch: Batch, outputs: Tensors) -> Tensors:
        task = self.get_task()
        if batch.labels is None and task.requires_labels:
            raise InputError("some inputs have no labels")
        return task.prepare_targets(batch.inputs, batch.labels, outputs)

    def find_failures(self, inputs: Tensors, outputs: Tensors, targets: Tensors | None) -> Tensor:
        assert targets is not None
        task = self.get_task()
        failed = task.find_failures(outputs, targets)
        return validate_failure_flags(f"task {task.name!r}", failed, len(outputs))

    def compute_loss(self, inputs: Tensors, outputs: Tensors, targets: Tensors | None) -> Tensor:
        assert targets is not None
        return self.get_task().compute_loss(outputs, targets)


class Metamorphic(Oracle):
    """A test fails if the follow-up's outputs contradict the original input's prediction."""

    def __init__(self, relation: Relation, normalization: Normalization | None) -> None:
        self.name = relation.name
        self._relation = relation
        self._is_built_in = relation.is_built_in
        self._normalization = normalization if relation.on_pixels else None
        code_digest = "" if self._is_built_in else compute_code_digest(relation.transform)
        self.identity = code_digest + str(self._normalization or "")

    def get_identity(self) -> str:
        uses_undo = self.get_task().is_spatial and not self._is_built_in
        return super().get_identity() + (
            compute_code_digest(self._relation.undo) if uses_undo else ""
        )

    def check(self, batch: Batch, example_outputs: Tensors) -> None:
        images = find_images(batch.inputs)
        if self._is_built_in and (images is None or not images.is_floating_point()):
            raise InputError(
                f"relation {self.name!r} needs floating-point images (inputs, channels, height, "
                f"width), got {describe_tensors(batch.inputs)}: give labels or a reference instead"
            )
        pixels = batch.inputs if isinstance(batch.inputs, Tensor) else images
        expects_pixels = self._relation.on_pixels and self._normalization is None
        if expects_pixels and pixels is not None and (span := describe_non_pixel_range(pixels)):
            raise InputError(
                f"relation {self.name!r} works on pixels in [0, 1], but the inputs span {span}: "
                "pass normalize=(mean, std), or --normalized"
            )

    def make_follow_ups(self, inputs: Tensors) -> Tensors:
        """Transform the images among `inputs`, or all of `inputs` if none is an image."""
        if isinstance(inputs, Tensor):
            self._follow_ups: Tensors = self._transform_tensor(inputs)
        elif (images := find_images(inputs)) is None:
            self._follow_ups = self._transform_tree(inputs)
        else:
            changed = self._transform_tensor(images)
            tensors = {p: changed if t is images else t for p, t in inputs.tensors.items()}
            if self._is_built_in and "pixel_mask" in tensors:
                # transformers marks the padding of an image in this tensor.
                mask = tensors["pixel_mask"]
                moved = self._relation.transform(mask[:, None].float())[:, 0]
                tensors["pixel_mask"] = (moved > 0.5).to(mask.dtype)
            self._follow_ups = replace(inputs, tensors=tensors)
        return self._follow_ups

    def compute_outcomes(
        self, batch: Batch, outputs: Tensors, follow_up_outputs: Tensors | None
    ) -> Tensor:
        assert follow_up_outputs is not None
        task = self.get_task()
        predictions = task.predict(outputs, batch.inputs)
        self.latest_targets = self._relation.move_predictions(task, predictions, self._follow_ups)
        return task.find_disagreements(follow_up_outputs, self.latest_targets)

    def _transform_tensor(self, inputs: Tensor) -> Tensor:
        if self._normalization:
            images = self._normalization.pixels(inputs)
        else:
            images = inputs if self._is_built_in else inputs.clone()
        changed = self._relation.transform(images)
        if not isinstance(changed, Tensor) or changed.shape[:1] != inputs.shape[:1]:
            raise InputError(f"relation {self.name!r} must return a tensor with a row per input")
        return self._normalization.inputs(changed) if self._normalization else changed

    def _transform_tree(self, inputs: TensorTree) -> TensorTree:
        result = self._relation.transform(map_tensors(Tensor.clone, inputs).unflatten())
        tensors = flatten_structure(result, len(inputs)).tensors
        if tensors.keys() != inputs.tensors.keys():
            raise InputError(
                f"relation {self.name!r} must return the inputs {list(inputs.tensors)} with a row "
                f"per input, got {list(tensors)}"
            )
        return replace(inputs, tensors={path: tensors[path] for path in inputs.tensors})


class Custom(Oracle):
    """A user's function. It receives several tensors in their original structure."""

    uses_labels = True
    requires_task = False
    requires_all_outputs = True
    supports_trials = True

    def __init__(self, function: OracleFunction) -> None:
        self.name = getattr(function, "__name__", type(function).__name__)
        self._function = function
        self.identity = compute_code_digest(function)
        self._input_name: str | None = None

    def open(self, context: OracleContext) -> contextlib.AbstractContextManager[object]:
        self._input_name = context.input_name
        return super().open(context)

    def compute_targets(self, batch: Batch, outputs: Tensors) -> Tensors | None:
        return batch.labels

    def find_failures(self, inputs: Tensors, outputs: Tensors, targets: Tensors | None) -> Tensor:
        if self._input_name and isinstance(inputs, Tensor):
            inputs = TensorTree({self._input_name: inputs})
        values = (inputs, outputs, targets)
        failed = self._function(
            *(v.unflatten() if isinstance(v, TensorTree) else v for v in values)
        )
        flags = validate_failure_flags(f"oracle {self.name!r}", failed, len(outputs))
        return flags.to(outputs.device)

    def get_expected_classes(self, targets: Tensors | None) -> None:
        """The function may interpret the labels in any way."""


def validate_failure_flags(name: str, failed: object, row_count: int) -> Tensor:
    """Convert `failed` to one bool per input.

    Args:
        name: What returned `failed`, for the error message.
        failed: A tensor, an array or a list.
        row_count: The number of inputs.
    """
    try:
        flags = torch.as_tensor(failed, dtype=None if row_count else torch.bool)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name}: expected one bool per input, got {failed!r:.60}") from error
    if flags.dtype != torch.bool or flags.shape != (row_count,) or flags.is_meta:
        raise InputError(
            f"{name}: expected dtype bool and shape ({row_count},), one per input, "
            f"got {flags.dtype} and {tuple(flags.shape)} on {flags.device}"
        )
    return flags

"""The interface of a task: what a model's outputs mean."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import ClassVar, Self, cast

from torch import Tensor, nn

from dnnfl_fast.errors import InputError
from dnnfl_fast.fingerprint import compute_code_digest, fingerprint
from dnnfl_fast.graph.scores import find_invalid_rows
from dnnfl_fast.tasks import distance
from dnnfl_fast.trees import Tensors, move_tensors

type LabeledOutputs = Iterable[tuple[Tensors, Tensors | None]]
"""A model's outputs and the labels, if any, a batch at a time."""


class Task(ABC):
    """Defines the prediction, the loss and the failure of each input.

    A subclass needs only `compute_loss` and `find_failures`. Inputs, outputs, labels and targets
    are batch-first: a tensor, or a `TensorTree` of several. Labels are what the data holds;
    targets are what `prepare_targets` or `predict` returns. Each result has one row per input,
    is on the outputs' device, and should be computed without host synchronization.
    """

    name: ClassVar[str] = "custom"
    """The value of `task=` and `--task`. A subclass's default is its class name."""
    requires_labels: bool = True
    """False if `prepare_targets` can derive the targets from the inputs."""
    is_spatial: ClassVar[bool] = False
    """Whether predictions have image coordinates, which `move_predictions` transforms."""
    predicts_class: ClassVar[bool] = False
    """Whether a prediction is one class index."""
    fit_row_count: ClassVar[int | None] = None
    """About how many labeled inputs `fit` needs; None for all. Without labels it gets 1,024."""

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__

    @abstractmethod
    def compute_loss(self, outputs: Tensors, targets: Tensors) -> Tensor:
        """The loss of each input, shape (rows,), differentiable with respect to `outputs`."""

    @abstractmethod
    def find_failures(self, outputs: Tensors, targets: Tensors) -> Tensor:
        """One bool per input: whether `outputs` fail the test that `targets` define."""

    def predict(self, outputs: Tensors, inputs: Tensors | None = None) -> Tensors:
        """The predictions, in the form of targets. By default, `outputs` themselves.

        Args:
            outputs: The outputs of the model, or of a reference.
            inputs: The model's inputs, which give the image size and the token padding.
        """
        return outputs

    def find_disagreements(self, outputs: Tensors, predictions: Tensors) -> Tensor:
        """`find_failures` for targets that are the `predictions` of another model or run."""
        return self.find_failures(outputs, predictions)

    def predict_classes(self, outputs: Tensors) -> Tensor | None:
        """The predictions if `predicts_class`, else None."""
        return cast(Tensor, self.predict(outputs)) if self.predicts_class else None

    def get_class_count(self, outputs: Tensors) -> int | None:
        """How many classes the labels may name, if `outputs` determine that."""
        return None

    def get_main_output(self, outputs: Tensors) -> Tensor | None:
        """The only tensor of `outputs` that the task reads, or a view of it; None if several."""
        return None

    def check_labels(self, labels: Tensors, example_outputs: Tensors) -> None:
        """Raise `InputError` if the values of `labels` are invalid.

        The data reader calls this before `labels` move to the device.

        Args:
            labels: As the data holds them, for any number of inputs.
            example_outputs: The model's outputs for other inputs.
        """
        return

    def prepare_targets(self, inputs: Tensors, labels: Tensors | None, outputs: Tensors) -> Tensors:
        """Convert `labels` to targets on the device of `outputs`, without reading their values.

        Args:
            inputs: The model's inputs.
            labels: Labels that `check_labels` has accepted.
            outputs: The model's outputs for `inputs`.

        Raises:
            InputError: `labels` are missing, or their shape does not match `outputs`.
        """
        if labels is None:
            raise InputError(f"task {self.name!r} requires labels, and the data has none")
        return move_tensors(labels, outputs.device)

    def find_invalid_rows(self, outputs: Tensors) -> Tensor:
        """One bool per input: whether an output holds NaN or +inf, or nothing but -inf."""
        return find_invalid_rows(outputs)

    def compute_distance(
        self,
        outputs: Tensors,
        reference_outputs: Tensors,
        mask: Tensor | None = None,
        scales: Mapping[str, Tensor] | None = None,
    ) -> Tensor:
        """The distance of each input's outputs from the reference's: see `compute_distance`."""
        return distance.compute_distance(outputs, reference_outputs, mask, scales)

    def move_predictions(self, predictions: Tensors, affine: Tensor, inputs: Tensors) -> Tensors:
        """Transform the predictions for original images into targets for their follow-ups.

        Args:
            predictions: What `predict` returned for the original images.
            affine: (rows, 3, 3) matrices from (x, y, 1) in an original image to the same point in
                its follow-up, both as fractions of the image's width and height.
            inputs: The follow-up images.
        """
        return predictions

    def configure(self, model: nn.Module, inputs: Tensors, outputs: Tensors) -> Self:
        """A task whose unset options are inferred from `model` and an example batch."""
        return self

    def fit(self, batches: LabeledOutputs) -> Self:
        """A task with the statistics of the data that it needs. By default `batches` is unread."""
        return self

    @property
    def identity(self) -> str:
        """The name and the options: runs with equal identities define failure alike."""
        options = [f"{key}={_format_option(value)}" for key, value in sorted(vars(self).items())]
        if not type(self).__module__.startswith(f"{__package__}."):
            code = fingerprint(
                compute_code_digest(self.compute_loss), compute_code_digest(self.find_failures)
            )
            options.append(f"code={code[:16]}")
        return f"{self.name}({', '.join(options)})"


def _format_option(value: object) -> str:
    """A representation of `value` that is the same in every process."""
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_format_option, value))}]"
    if isinstance(value, dict):
        return _format_option(list(value.items()))
    if isinstance(value, Tensor):
        return fingerprint(value)[:16]
    return compute_code_digest(value)

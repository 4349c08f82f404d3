"""Tasks with one score per class and input: single-label, multi-label and binary."""

from dataclasses import dataclass
from typing import cast

from torch import Tensor
from torch.nn import functional as F

from dnnfl_fast.data.targets import are_binary, are_one_hot
from dnnfl_fast.errors import InputError, require_share
from dnnfl_fast.tasks.outputs import (
    are_integers,
    flatten_rows,
    require_class_indices,
    require_label_tensor,
    select_output,
)
from dnnfl_fast.tasks.scores import MASKED_LOSS, ScoreTask, compute_cross_entropy
from dnnfl_fast.trees import Tensors


@dataclass(frozen=True)
class Classification(ScoreTask):
    """One class per input. It fails if the top class is wrong; the loss is the cross-entropy.

    Targets are (rows,) int64. Labels are class indices, or one-hot rows.
    """

    name = "classification"
    predicts_class = True

    def get_scores(self, outputs: Tensors) -> Tensor:
        scores = select_output(outputs, self.name, "(classes,)", (2,))
        if scores.shape[1] < 2:
            raise InputError(
                f"task {self.name!r} requires a score for each of two or more classes, but the "
                f"model returns shape {tuple(scores.shape[1:])} per input: use task 'binary'"
            )
        return scores

    def predict(self, outputs: Tensors, inputs: Tensors | None = None) -> Tensor:
        return self.get_scores(outputs).argmax(1)

    def check_labels(self, labels: Tensors, example_outputs: Tensors) -> None:
        labels = require_label_tensor(labels, self.name)
        class_count = self.get_class_count(example_outputs)
        if labels.shape[1:] == (class_count,) and are_one_hot(labels):
            return
        if labels.numel() != len(labels) or not are_integers(labels):
            raise InputError(
                "labels must be one class index per input, got shape "
                f"{tuple(labels.shape)} of {labels.dtype}"
            )
        require_class_indices(labels, class_count)

    def prepare_targets(self, inputs: Tensors, labels: Tensors | None, outputs: Tensors) -> Tensor:
        labels = flatten_rows(require_label_tensor(labels, self.name)).to(outputs.device).long()
        return labels[:, 0] if labels.shape[1] == 1 else labels.argmax(1)

    def compute_loss(self, outputs: Tensors, targets: Tensors) -> Tensor:
        return compute_cross_entropy(self.compute_logits(outputs), cast(Tensor, targets))

    def find_failures(self, outputs: Tensors, targets: Tensors) -> Tensor:
        scores, classes = self.get_scores(outputs).max(1)
        return (classes != cast(Tensor, targets)) | ~scores.isfinite()


@dataclass(frozen=True)
class Multilabel(ScoreTask):
    """Independent labels. An input fails if any is wrong; the loss is their mean cross-entropy.

    Targets are (rows, labels) int64, each 0 or 1.
    """

    name = "multilabel"
    threshold: float = 0.5
    """A label is predicted if its probability exceeds this."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_share("threshold", self.threshold)

    def get_scores(self, outputs: Tensors) -> Tensor:
        return flatten_rows(select_output(outputs, self.name, "(labels,)", (1, 2)))

    def has_exclusive_classes(self, scores: Tensor) -> bool:
        return False

    def predict(self, outputs: Tensors, inputs: Tensors | None = None) -> Tensor:
        logits = self.compute_logits(outputs)
        return (logits > logits.new_full((), self.threshold).logit()).long()

    def get_class_count(self, outputs: Tensors) -> int:
        return self.get_scores(outputs).shape[1]

    def check_labels(self, labels: Tensors, example_outputs: Tensors) -> None:
        labels = flatten_rows(require_label_tensor(labels, self.name))
        label_count = self.compute_logits(example_outputs).shape[1]
        if labels.shape[1] != label_count:
            raise InputError(
                f"task {self.name!r} requires {label_count} label(s) of 0 or 1 per input, "
                f"got {labels.shape[1]}"
            )
        if not are_binary(labels):
            value = labels[(labels != 0) & (labels != 1)][0].item()
            raise InputError(f"task {self.name!r} requires labels of 0 or 1, got {value}")

    def prepare_targets(self, inputs: Tensors, labels: Tensors | None, outputs: Tensors) -> Tensor:
        return flatten_rows(require_label_tensor(labels, self.name)).long().to(outputs.device)

    def compute_loss(self, outputs: Tensors, targets: Tensors) -> Tensor:
        logits = self.compute_logits(outputs)
        logits = logits.masked_fill(logits.isneginf(), -MASKED_LOSS)
        expected = flatten_rows(cast(Tensor, targets)).to(logits.dtype)
        return F.binary_cross_entropy_with_logits(logits, expected, reduction="none").mean(1)

    def find_failures(self, outputs: Tensors, targets: Tensors) -> Tensor:
        wrong = flatten_rows(self.predict(outputs) != cast(Tensor, targets))
        return wrong.any(1) | self.find_invalid_rows(outputs)


@dataclass(frozen=True)
class Binary(Multilabel):
    """Two classes, from the positive class's score or from a score for each.

    Targets are (rows,) int64, each 0 or 1.
    """

    name = "binary"
    predicts_class = True

    def get_scores(self, outputs: Tensors) -> Tensor:
        scores = super().get_scores(outputs)
        if scores.shape[1] > 2:
            raise InputError(
                f"task {self.name!r} requires one or two scores per input, but the model returns "
                f"{scores.shape[1]}: use task 'classification' or 'multilabel'"
            )
        return scores

    def get_class_count(self, outputs: Tensors) -> int:
        return 2

    def has_exclusive_classes(self, scores: Tensor) -> bool:
        return scores.shape[1] == 2

    def compute_logits(self, outputs: Tensors) -> Tensor:
        """The log-odds of the positive class, shape (rows, 1)."""
        logits = super().compute_logits(outputs)
        if logits.shape[1] == 1:
            return logits
        log_odds = logits.diff(dim=1)
        return log_odds.masked_fill(logits[:, :1].isneginf(), MASKED_LOSS)

    def predict(self, outputs: Tensors, inputs: Tensors | None = None) -> Tensor:
        return super().predict(outputs)[:, 0]

    def prepare_targets(self, inputs: Tensors, labels: Tensors | None, outputs: Tensors) -> Tensor:
        return super().prepare_targets(inputs, labels, outputs)[:, 0]

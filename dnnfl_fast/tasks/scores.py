"""Class scores: whether they are logits, probabilities or log-probabilities, and their loss."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, get_args

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dnnfl_fast import models
from dnnfl_fast.errors import make_unknown_name_error
from dnnfl_fast.graph.calling import call_model
from dnnfl_fast.tasks.base import Task
from dnnfl_fast.tasks.outputs import flatten_rows, promote_to_float
from dnnfl_fast.trees import IGNORE_INDEX, Tensors, map_tensors

ScoreType = Literal["logits", "probabilities", "log-probabilities"]

MASKED_LOSS = 100.0
"""The loss of an expected class that the model masks with -inf, as in `nn.BCELoss`."""
_SUM_TOLERANCE = 0.01
_LOG_FUNCTIONS = ("log", "log_sigmoid")
_AFFINE_FUNCTIONS = frozenset(
    "linear conv1d conv2d conv3d conv_transpose2d matmul mm addmm einsum add batch_norm".split()
)


@dataclass(frozen=True)
class ScoreTask(Task):
    """A task whose output holds a score per class."""

    score_type: ScoreType | None = None
    """What the model returns. `configure` infers it; if it stays None, scores are logits."""

    def __post_init__(self) -> None:
        if self.score_type not in (None, *get_args(ScoreType)):
            raise make_unknown_name_error("score_type", self.score_type, get_args(ScoreType))

    def get_scores(self, outputs: Tensors) -> Tensor:
        """The output that holds the scores, with the classes in dimension 1."""
        raise NotImplementedError

    def get_main_output(self, outputs: Tensors) -> Tensor:
        return self.get_scores(outputs)

    def get_class_count(self, outputs: Tensors) -> int:
        return max(2, self.get_scores(outputs).shape[1])

    def has_exclusive_classes(self, scores: Tensor) -> bool:
        """True if softmax gives the probabilities, False if sigmoid does."""
        return scores.shape[1] > 1

    def find_invalid_rows(self, outputs: Tensors) -> Tensor:
        scores = self.get_scores(outputs)
        highest = scores.amax(tuple(range(1, scores.ndim)))
        # Under a sigmoid, -inf in every class is a valid prediction.
        return ~(highest.isfinite() if self.has_exclusive_classes(scores) else highest < torch.inf)

    def configure(self, model: nn.Module, inputs: Tensors, outputs: Tensors) -> Self:
        scores = self.get_scores(outputs).detach()
        if self.score_type is not None:
            return self
        usable = scores[~self.find_invalid_rows(outputs)].float()
        in_unit_range = bool(usable.numel() and ((usable >= 0) & (usable <= 1)).all())
        score_type: ScoreType = "logits"
        if self.has_exclusive_classes(scores):
            # Log-probabilities are valid logits under a softmax.
            if in_unit_range and (usable.sum(1) - 1).abs().max() <= _SUM_TOLERANCE:
                score_type = "probabilities"
        elif in_unit_range:
            # A few logits can lie in [0, 1] by chance, so the range alone does not decide.
            if _find_producer(model, inputs, scores) not in _AFFINE_FUNCTIONS:
                score_type = "probabilities"
        elif (usable <= 0).all() and _find_producer(model, inputs, scores) in _LOG_FUNCTIONS:
            score_type = "log-probabilities"
        return replace(self, score_type=score_type)

    def compute_logits(self, outputs: Tensors) -> Tensor:
        """The scores as logits, in at least float32. Masked classes stay -inf."""
        scores = promote_to_float(self.get_scores(outputs))
        # Bounds that keep logarithms and their gradients finite.
        tiny = 1e-30
        if self.score_type == "probabilities":
            logits = scores.clamp(min=tiny).log()
            if self.has_exclusive_classes(scores):
                return logits
            return logits - (1 - scores).clamp(min=tiny).log()
        if self.score_type == "log-probabilities" and not self.has_exclusive_classes(scores):
            return scores - (-scores.expm1()).clamp(min=tiny).log()
        return scores


def compute_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Each input's mean cross-entropy over its targets other than `IGNORE_INDEX`; 0 if none.

    Args:
        logits: (rows, classes, ...).
        targets: (rows, ...) class indices.
    """
    counted = targets != IGNORE_INDEX
    # An ignored position may be masked entirely, which makes the softmax's gradient NaN.
    if logits.ndim > 2 and logits.requires_grad:
        logits = logits.where(counted[:, None], 0)
    # Softmax is several times faster along the dimension that is contiguous in memory.
    axis = -1 if logits.stride(1) == 1 else 1
    log_probabilities = logits.movedim(1, axis).log_softmax(axis)
    losses = -log_probabilities.gather(axis, targets.clamp(min=0).unsqueeze(axis)).squeeze(axis)
    return compute_masked_mean(losses.masked_fill(losses.isposinf(), MASKED_LOSS), counted)


def compute_masked_mean(values: Tensor, counted: Tensor) -> Tensor:
    """Each row's mean of `values` where `counted` is true; 0 if it is true nowhere."""
    total = flatten_rows(values.masked_fill(~counted, 0)).sum(1)
    return total / flatten_rows(counted).sum(1).clamp(min=1)


class _ProducerSearch(TorchFunctionMode):
    """Records the name of the first torch function that returns the values of `scores`."""

    def __init__(self, scores: Tensor) -> None:
        super().__init__()
        self._values = scores.flatten().float().cpu()
        self._tolerance = max(1e-4, 4 * torch.finfo(scores.dtype).eps)
        self.name: str | None = None

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.name is None and isinstance(result, Tensor) and result.numel() == len(self._values):
            values, tolerance = result.flatten().float().cpu(), self._tolerance
            if torch.allclose(values, self._values, tolerance, tolerance, equal_nan=True):
                self.name = func.__name__.strip("_")
        return result


def _find_producer(model: nn.Module, inputs: Tensors, scores: Tensor) -> str | None:
    """The name of the torch function that computes `scores`; None if that cannot be observed."""
    if not scores.is_floating_point():
        return None
    search = _ProducerSearch(scores)
    copies = map_tensors(torch.clone, inputs)
    with models.borrowed(model), search:
        call_model(model, copies)
    return search.name

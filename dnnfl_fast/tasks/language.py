"""Language modeling: a token for each position."""

from dataclasses import dataclass, replace
from typing import Self, cast

from torch import Tensor, nn
from torch.nn import functional as F

from dnnfl_fast.errors import InputError, require_share
from dnnfl_fast.models.tokenization import is_masked_language_model
from dnnfl_fast.tasks.outputs import (
    find_output,
    get_attention_mask,
    require_class_indices,
    require_label_tensor,
    select_output,
)
from dnnfl_fast.tasks.scores import ScoreTask, compute_cross_entropy
from dnnfl_fast.trees import IGNORE_INDEX, Tensors


@dataclass(frozen=True)
class LanguageModel(ScoreTask):
    """A sequence fails if its token accuracy is below `min_accuracy`.

    The loss is its mean cross-entropy. Targets are (rows, tokens) int64: the token that each
    position should predict, or `IGNORE_INDEX`. Labels follow transformers: they are aligned with
    `input_ids`, and a causal model's are shifted here. Without labels, `input_ids` serve.
    """

    name = "language-model"
    min_accuracy: float = 0.1
    min_agreement: float = 0.75
    """Replaces `min_accuracy` where the targets are another model's predictions."""
    causal: bool | None = None
    """Whether position t predicts token t + 1. None infers it from the model's class."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_share("min_accuracy", self.min_accuracy)
        require_share("min_agreement", self.min_agreement)

    @property
    def requires_labels(self) -> bool:  # type: ignore[override]
        return self.causal is False

    def configure(self, model: nn.Module, inputs: Tensors, outputs: Tensors) -> Self:
        task = super().configure(model, inputs, outputs)
        if self.causal is not None:
            return task
        has_encoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        return replace(task, causal=not (is_masked_language_model(model) or has_encoder))

    def get_scores(self, outputs: Tensors) -> Tensor:
        return select_output(outputs, self.name, "(tokens, vocabulary)", (3,)).transpose(1, 2)

    def predict(self, outputs: Tensors, inputs: Tensors | None = None) -> Tensor:
        tokens = self.get_scores(outputs).argmax(1)
        mask = self._get_output_mask(inputs, tokens.shape[1])
        return tokens if mask is None else tokens.masked_fill(~mask.to(tokens.device), IGNORE_INDEX)

    def check_labels(self, labels: Tensors, example_outputs: Tensors) -> None:
        tokens = require_label_tensor(labels, self.name)
        require_class_indices(tokens[tokens != IGNORE_INDEX], self.get_class_count(example_outputs))

    def prepare_targets(self, inputs: Tensors, labels: Tensors | None, outputs: Tensors) -> Tensor:
        _, vocabulary_size, token_count = self.get_scores(outputs).shape
        if labels is not None or self.requires_labels:
            tokens = require_label_tensor(labels, self.name)
        elif (ids := find_output(inputs, ("input_ids",), (2,))) is None or ids.is_floating_point():
            raise InputError(f"task {self.name!r} requires labels, or integer inputs 'input_ids'")
        else:  # A token that exists only as an input cannot be predicted.
            tokens = ids.long().masked_fill(ids.long() >= vocabulary_size, IGNORE_INDEX)
        if tokens.shape[1:] != (token_count,):
            raise InputError(
                f"task {self.name!r} requires a label for each of the {token_count} positions of "
                f"the logits, got shape {tuple(tokens.shape[1:])} per input"
            )
        tokens = tokens.long().to(outputs.device)
        mask = self._get_output_mask(inputs, token_count)
        padding = tokens.new_zeros(()).bool() if mask is None else ~mask.to(tokens.device)
        tokens = tokens.masked_fill(padding, IGNORE_INDEX)
        if self.causal is False:
            return tokens
        # The second fill is for left padding, whose last position precedes a real token.
        return F.pad(tokens[:, 1:], (0, 1), value=IGNORE_INDEX).masked_fill(padding, IGNORE_INDEX)

    def compute_loss(self, outputs: Tensors, targets: Tensors) -> Tensor:
        return compute_cross_entropy(self.compute_logits(outputs), cast(Tensor, targets))

    def find_failures(self, outputs: Tensors, targets: Tensors) -> Tensor:
        tokens = cast(Tensor, targets)
        scores, predicted = self.get_scores(outputs).max(1)
        is_invalid = ((tokens != IGNORE_INDEX) & ~scores.isfinite()).any(1)
        return (_compute_accuracy(predicted, tokens) < self.min_accuracy) | is_invalid

    def compute_accuracy(self, outputs: Tensors, targets: Tensor) -> Tensor:
        """The fraction of each input's `targets` that `outputs` predict; NaN if it has none."""
        return _compute_accuracy(self.predict(outputs), targets)

    def find_disagreements(self, outputs: Tensors, predictions: Tensors) -> Tensor:
        return replace(self, min_accuracy=self.min_agreement).find_failures(outputs, predictions)

    def _get_output_mask(self, inputs: Tensors | None, token_count: int) -> Tensor | None:
        """The attention mask, unless it belongs to an encoder and the logits to a decoder."""
        if inputs is not None and not isinstance(inputs, Tensor) and "decoder_input_ids" in inputs:
            mask = inputs.tensors.get("decoder_attention_mask")
        else:
            mask = get_attention_mask(inputs)
        return mask.bool() if mask is not None and mask.shape[1] == token_count else None


def _compute_accuracy(predicted: Tensor, targets: Tensor) -> Tensor:
    return (predicted == targets).sum(1) / (targets != IGNORE_INDEX).sum(1)

"""The training inputs and the loss for changing a model so that a slice passes."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from dnnfl_fast.diagnosis.cases import Cases, run_batched
from dnnfl_fast.diagnosis.slices.reading import SliceCases, compute_class_logits, get_classes
from dnnfl_fast.harness import Harness
from dnnfl_fast.runtime import Executor
from dnnfl_fast.trees import Tensors, concatenate_rows

BATCH_SIZE = 32
_MARGIN, _MAX_SYNTHETIC_COUNT, _RESAMPLE_COUNT = 2.0, 256, 8


class LossWeights(NamedTuple):
    """Of the terms of `SliceObjective`."""

    label: float
    """The members' cross-entropy."""
    margin: float
    """The softplus of the members' log-odds for their wrong class, plus `_MARGIN`."""
    distillation: float
    """The other inputs' cross-entropy with the unchanged model's probabilities."""
    logits: float
    """The mean squared change in their centered logits, relative to the logits' variance."""


class SliceObjective:
    """Fits a slice's members to their labels, and other inputs to the unchanged model's outputs.

    A third of `inputs` are members: synthetic ones as far as they exist, and repeated real ones.
    `cases.similar_passes` count as members, since only their labels, not their logits, are right.
    """

    def __init__(self, harness: Harness, cases: SliceCases, weights: LossWeights) -> None:
        self._members, self._weights = cases.members, weights
        other_count = len(cases.others) + len(cases.class_passes)
        synthetic = _synthesize_members(harness, cases, min(other_count // 3, _MAX_SYNTHETIC_COUNT))
        real = [cases.members, cases.similar_passes]
        real *= max(1, round((other_count / 2 - len(synthetic)) / sum(map(len, real))))
        parts = *real, synthetic, cases.others, cases.class_passes
        self.inputs = concatenate_rows([part.inputs for part in parts])
        outputs = concatenate_rows([part.outputs for part in parts])
        self._logits = compute_class_logits(cases.members, outputs)
        self._classes = concatenate_rows([get_classes(part) for part in parts])
        self._member_count = len(self._classes) - other_count
        self._variance = self._logits[self._member_count :].var(1).nanmedian().clamp(min=1e-12)
        # A synthetic member's logits are those of its source.
        self._wrong_classes = self._logits.argmax(1)
        self._wrong_classes[self._member_count - len(synthetic) :] = _get_usual_class(cases.members)

    def compute_losses(self, outputs: Tensors, rows: Tensor) -> Tensor:
        """Return the loss of `outputs` for each of the `rows` of `inputs`."""
        logits, weights = compute_class_logits(self._members, outputs), self._weights
        classes, wrong, old = (
            self._classes[rows],
            self._wrong_classes[rows, None],
            self._logits[rows],
        )
        odds = logits.gather(1, wrong)[:, 0] - logits.scatter(1, wrong, -torch.inf).logsumexp(1)
        member_losses = weights.label * F.cross_entropy(logits, classes, reduction="none")
        member_losses += weights.margin * F.softplus(odds + _MARGIN) * (wrong[:, 0] != classes)
        losses = weights.distillation * F.cross_entropy(logits, old.softmax(1), reduction="none")
        losses += weights.logits * (logits - old).var(1) / self._variance
        return torch.where(rows < self._member_count, member_losses, losses)


def _get_usual_class(members: Cases) -> Tensor:
    return compute_class_logits(members, members.outputs).argmax(1).mode().values


def _synthesize_members(harness: Harness, cases: SliceCases, count: int) -> Cases:
    """Give up to `count` passing inputs the members' mean and deviation in every element.

    That copies a patch or a blended image, without knowing which it is. A few members alone are
    memorized, and the trigger survives on new inputs.

    Returns:
        Those that are now predicted as most members are, with their classes and former outputs.
    """
    members, others = cases.members, cases.others
    if not isinstance(others.inputs, Tensor) or not others.inputs.is_floating_point():
        return others[:0]
    assert isinstance(members.inputs, Tensor)
    predicted_class = _get_usual_class(members)
    sources = others[~others.find_failures() & (others.targets != predicted_class)][:count]
    if not len(sources):
        return sources
    assert isinstance(sources.inputs, Tensor)
    generator, parts = torch.Generator().manual_seed(0), []
    deviation, mean = torch.std_mean(others.inputs.float(), 0, correction=0)
    # Each part uses another bootstrap sample, so that the parts share little but the trigger.
    for part in sources.inputs.chunk(_RESAMPLE_COUNT):
        rows = torch.randint(
            len(members), (min(len(members), 64),), generator=generator, device="cpu"
        )
        new_deviation, new_mean = torch.std_mean(members.inputs[rows].float(), 0, correction=0)
        ratio = (new_deviation / deviation).nan_to_num(1.0).clamp(max=1)
        parts.append((new_mean + ratio * (part - mean)).to(part.dtype))
    inputs, executor = torch.cat(parts), Executor(harness.model, harness.trace, exact=True)
    logits = compute_class_logits(members, run_batched(harness, executor, inputs))
    return replace(sources, inputs=inputs)[logits.argmax(1) == predicted_class]

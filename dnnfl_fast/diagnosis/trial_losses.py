"""The losses that trials compare. They lie in [0, 2], so that no single input decides a trial."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from dnnfl_fast.diagnosis.cases import Cases
from dnnfl_fast.graph.scores import floor_masked_scores
from dnnfl_fast.significance import is_significant
from dnnfl_fast.tasks import Classification
from dnnfl_fast.trees import Tensors

# The loss of an input whose outputs are not finite.
_MAX_LOSS = 2.0
_CALIBRATION_STEPS = 20
_TEMPERATURES = (0.125, 0.5, 1, 2)


class TrialLoss:
    """The oracle's loss L as 2L / (L + s), where s is the unedited model's mean loss."""

    def __init__(self, cases: Cases) -> None:
        losses = cases.compute_losses()
        finite = losses[losses.isfinite()].abs().double()
        self._scale = (float(finite.mean()) if len(finite) else 0.0) or 1.0

    def __call__(self, cases: Cases, outputs: Tensors, rows: Tensor) -> Tensor:
        """Return a table for `cases[rows]`: the failure flag, then each variant of the loss."""
        assert cases.oracle
        arguments = cases.inputs[rows], outputs, cases.get_targets(rows)
        loss = cases.oracle.compute_loss(*arguments).float()
        loss = (_MAX_LOSS * loss / (loss.abs() + self._scale)).nan_to_num(_MAX_LOSS)
        return torch.stack([cases.oracle.find_failures(*arguments).float(), loss], 1)

    def select_losses(self, table: Tensor) -> Tensor:
        """Return the variant of the loss with the smallest sum."""
        return table[:, 1 + int(table[:, 1:].sum(0).argmin())]

    def is_real_gain(
        self, cases: Cases, compute_outputs: Callable[[Cases], Tensors], min_gain: float
    ) -> bool:
        """Whether a change removes more failures than it does when targets are paired at random.

        A change that only favors common targets gains as much then. The sample is in random order,
        so a rotation is such a pairing.
        """
        gains = []
        for part in (cases[rows] for rows in cases.list_chunks()):
            rows, outputs = (
                torch.arange(len(part), device=part.outputs.device),
                compute_outputs(part),
            )
            paired, rotated = (
                self(part, part.outputs, order)[:, 0] - self(part, outputs, order)[:, 0]
                for order in (rows, rows.roll(1))
            )
            gains.append(paired - rotated)
        return is_significant(torch.cat(gains))


class BrierLoss(TrialLoss):
    """A classifier's Brier score, at the temperature that fits the unedited model, or a common one.

    At the first, no edit gains by only making the scores less confident. The others serve an edit
    that restores a badly damaged model.
    """

    def __init__(self, cases: Cases) -> None:
        assert cases.oracle and isinstance(cases.oracle.task, Classification)
        self._task, classes = cases.oracle.task, cases.require_classes()[1]
        logits = self._compute_finite_logits(cases.outputs)
        grid = [_measure_spread(logits) * 2 ** (step / 3) for step in range(-15, 10)]
        # Small tensors that outlived each step's large temporaries would fragment the heap.
        losses = logits.new_empty(len(grid))
        for index, temperature in enumerate(grid):
            losses[index] = _compute_brier_scores(logits / temperature, classes).sum()
        self.temperature = grid[int(losses.argmin())]

    def __call__(self, cases: Cases, outputs: Tensors, rows: Tensor) -> Tensor:
        logits, classes = self._task.compute_logits(outputs), cases.require_classes()[1][rows]
        losses = (
            _compute_brier_scores(logits / t, classes) for t in (self.temperature, *_TEMPERATURES)
        )
        return torch.stack([self._task.find_failures(outputs, classes).float(), *losses], 1)

    def is_real_gain(
        self, cases: Cases, compute_outputs: Callable[[Cases], Tensors], min_gain: float
    ) -> bool:
        """Whether most inputs pass, and `min_gain` remains once class offsets are fitted to both.

        So no change gains by favoring frequent classes, or by mitigating a fault elsewhere.
        """
        outputs = compute_outputs(cases)
        if cases.find_failures(outputs).float().mean() > 0.5:
            return False
        before, after = (
            _compute_recalibrated_scores(self._compute_finite_logits(each), cases)
            for each in (cases.outputs, outputs)
        )
        # The paired test has passed already. Where few inputs fail, a halved loss need not again.
        gain = float(1 - after.sum() / before.sum())
        return gain >= 0.5 or (gain >= min_gain and is_significant(before - after))

    def _compute_finite_logits(self, outputs: Tensors) -> Tensor:
        return floor_masked_scores(self._task.compute_logits(outputs)).float().nan_to_num(0, 0, 0)


def create_trial_loss(cases: Cases) -> TrialLoss:
    """Create the loss for the oracle of `cases`, calibrated on them."""
    return TrialLoss(cases) if cases.classes is None else BrierLoss(cases)


def _compute_brier_scores(logits: Tensor, classes: Tensor) -> Tensor:
    probabilities = logits.float().softmax(1)
    expected = probabilities.gather(1, classes[:, None])[:, 0]
    return (probabilities.square().sum(1) - 2 * expected + 1).nan_to_num(_MAX_LOSS)


def _measure_spread(logits: Tensor) -> float:
    return float(logits.double().std(1).median()) or 1.0


def _compute_recalibrated_scores(logits: Tensor, cases: Cases) -> Tensor:
    """Fit a temperature, and class offsets with a standard normal prior, by cross-entropy."""
    classes = cases.require_classes()[1]
    logits = (logits - logits.mean(1, keepdim=True)) / _measure_spread(logits)
    logits = logits.clamp(-1e3, 1e3).nan_to_num(0)
    scale, offsets = logits.new_ones(()), logits.new_zeros(logits.shape[1])
    optimizer = torch.optim.LBFGS(
        [scale.requires_grad_(), offsets.requires_grad_()],
        max_iter=_CALIBRATION_STEPS,
        line_search_fn="strong_wolfe",
    )

    def compute_objective() -> Tensor:
        optimizer.zero_grad()
        total = F.cross_entropy(logits * scale + offsets, classes, reduction="sum")
        objective = (total + offsets.square().sum() / 2) / len(logits)
        objective.backward()
        return objective

    optimizer.step(compute_objective)
    return _compute_brier_scores(logits * scale.detach() + offsets.detach(), classes)

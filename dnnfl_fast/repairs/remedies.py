"""Trying remedies from the simplest up, and choosing among them on validation inputs."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from dnnfl_fast import training
from dnnfl_fast.diagnosis.cases import Cases
from dnnfl_fast.errors import InputError
from dnnfl_fast.graph.scores import find_invalid_rows
from dnnfl_fast.graph.units import get_model_state
from dnnfl_fast.harness import Harness
from dnnfl_fast.repairs.targets import TensorLocator
from dnnfl_fast.runtime import ParameterEdit
from dnnfl_fast.tasks import Classification
from dnnfl_fast.training import Network, Rows, TensorValues
from dnnfl_fast.trees import Tensors

EDIT, STATISTICS, RETRAINING = "edit", "statistics", "retraining"
RUN_COUNT = 3
"""The number of learning rates that each search tries."""
BATCH_SIZE = 32
_RATE_FACTOR = 4.0
# Caps on one input's loss, so that no single input decides a comparison. Other losses than the
# cross-entropy are capped at a multiple of the unrepaired model's largest.
_MAX_CROSS_ENTROPY, _MAX_LOSS_FACTOR, _MAX_LOSS = 20.0, 10.0, 1e12
_MAX_WEIGHT = 1e4
_STATISTICS = ("mean", "variance")
_TEMPERATURES = (1.0, 1.25, 1.6, 2.0, 2.5, 3.2, 4.0)


@dataclass(frozen=True, eq=False)
class Remedy:
    """New weights, with their failure flag and loss on each validation input."""

    actions: tuple[str, ...]
    weights: TensorValues
    failures: Tensor
    losses: Tensor
    rate: float | None = None

    @property
    def loss(self) -> float:
        return float(self.losses.mean())

    def is_better_than(self, simpler: "Remedy") -> bool:
        """Whether its loss is lower; by more than the standard error, unless `simpler` is a no-op.

        Counts of failures are too noisy to distinguish small gains.
        """
        gains = simpler.losses - self.losses
        margin = gains.std() / math.sqrt(len(gains)) if simpler.actions else 0.0
        return bool(simpler.failures.any() and gains.mean() > margin)


@dataclass(frozen=True, eq=False)
class RemedySearch:
    """The inputs and the budget, which are the same for the suspects and for the baselines."""

    harness: Harness
    locator: TensorLocator
    train: Cases
    validation: Cases
    steps: int
    seed: int
    on_run_finished: Callable[[], None]
    """Called after each training run."""

    def find_remedy(self, rows: Rows, rate: float, edits: Sequence[ParameterEdit] = ()) -> Remedy:
        """Return the simplest remedy that no other is better than, which may have no actions.

        Args:
            rows: The rows that statistics and retraining may change.
            rate: The first learning rate to try.
            edits: Edits to try in order, each on top of the best remedy so far.
        """
        state = get_model_state(self.harness.model)
        varying = {*rows, *(old for edit in edits for old in edit.get_targets(state))}
        train = create_network(self.harness, self.train, varying)
        validation = create_network(self.harness, self.validation, varying)

        def evaluate(
            actions: tuple[str, ...], weights: TensorValues, rate: float | None = None
        ) -> Remedy:
            outputs = validation.compute_outputs(weights)
            losses = compute_capped_losses(self.validation, outputs)
            return Remedy(actions, weights, self.validation.find_failures(outputs), losses, rate)

        remedies = [evaluate((), {})]
        for edit in edits:
            weights = _select_best(remedies).weights
            originals = {new: old for old, new in weights.items()}
            edited = edit.compute_tensors({key: weights.get(t, t) for key, t in state.items()})
            edited = {originals.get(current, current): new for current, new in edited.items()}
            remedies.append(evaluate((EDIT,), {**weights, **edited}))
        # An edit may only have zeroed a channel that new statistics would restore.
        for start in dict.fromkeys([remedies[0], _select_best(remedies)]):
            weights = training.estimate_statistics(train, rows, start.weights)
            if any(new is not start.weights.get(old) for old, new in weights.items()):
                remedies.append(evaluate((*start.actions, STATISTICS), weights))

        start = _select_best(remedies)
        initial_weights = self._reinitialize_weights(rows, start.weights)

        def retrain(rate: float) -> Remedy:
            weights = training.retrain(
                train,
                torch.arange(len(train), device=train.device),
                rows,
                initial_weights,
                steps=self.steps,
                rate=rate,
                batch_size=min(BATCH_SIZE, self.harness.settings.batch_size),
                seed=self.seed,
                loss=partial(_compute_training_losses, self.train),
                layouts=self.locator.layouts,
            )
            self.on_run_finished()
            return evaluate((*start.actions, RETRAINING), weights, rate)

        try:
            low, high = retrain(rate), retrain(rate * _RATE_FACTOR)
            third = retrain(rate * _RATE_FACTOR ** (2 if high.loss < low.loss else -1))
            remedies.append(_select_best([low, high, third]))
        except InputError as error:  # The model or its loss has no gradient.
            self.harness.notes["retraining"] = f"skipped, since {error}"
        chosen = remedies[0]
        for remedy in remedies[1:]:
            chosen = remedy if remedy.is_better_than(chosen) else chosen
        return chosen

    def _reinitialize_weights(self, rows: Rows, start: TensorValues) -> TensorValues:
        """Reset non-finite or huge values and all-zero rows, which have no useful gradient."""
        weights, generator = dict(start), torch.Generator().manual_seed(self.seed)
        are_outputs_valid = not find_invalid_rows(self.train.outputs).any()
        for group in self.locator.groups.values():
            for role, old in group.tensors.items():
                if old not in rows or role == "mask":
                    continue
                current, layout = weights.get(old, old), group.layouts[role]
                units = list(rows[old] or range(group.channels))
                all_rows = layout.to_rows(current.detach())
                selected = all_rows[units]
                is_usable = selected.abs() < (math.inf if role in _STATISTICS else _MAX_WEIGHT)
                if are_outputs_valid and (role == "bias" or group.kind == "parameter"):
                    is_usable |= selected.isneginf()  # It masks a class or a position.
                new = torch.where(is_usable, selected, float(role == "variance"))
                # An embedding's padding row is zero on purpose.
                if role in ("weight", "scale") and group.kind != "embedding":
                    is_zero = (new == 0).reshape(len(new), -1).all(1)
                    scale = 0.1 * training.compute_typical_magnitude(all_rows)
                    noise = torch.randn(new[is_zero].shape, generator=generator, device="cpu")
                    new[is_zero] = scale * noise.to(new) if role == "weight" else scale
                weights[old] = layout.replace_rows(current, units, new)
        return weights


def create_network(
    harness: Harness, cases: Cases, varying: Collection[Tensor], exact: bool = False
) -> Network:
    """Return the network that runs `cases` with other values for the tensors in `varying`."""
    size, exact = harness.settings.batch_size, exact or harness.settings.exact
    as_logits = cases.classes is not None
    return Network(harness.model, harness.trace, cases.inputs, varying, size, exact, as_logits)


def compute_capped_losses(cases: Cases, outputs: Tensors) -> Tensor:
    """Return the finite loss of each row of `outputs`, from a network of `create_network`."""
    if cases.classes is not None:
        return _cap_losses(_compute_calibrated_losses(outputs, cases.classes), _MAX_CROSS_ENTROPY)
    largest = float(cases.compute_losses().nan_to_num(0, 0, 0).max())
    cap = min(_MAX_LOSS_FACTOR * largest, _MAX_LOSS) if largest > 0 else _MAX_LOSS
    return _cap_losses(cases.compute_losses(outputs).double(), cap)


def _compute_training_losses(cases: Cases, outputs: Tensors, rows: Tensor) -> Tensor:
    if cases.classes is not None:
        return _compute_calibrated_losses(outputs, cases.classes[rows])
    assert cases.oracle
    return cases.oracle.compute_loss(cases.inputs[rows], outputs, cases.get_targets(rows))


def _compute_calibrated_losses(outputs: Tensors, classes: Tensor) -> Tensor:
    """Return the cross-entropies at the temperature that minimizes their sum.

    At temperature 1, an overconfident model gains more by zeroing a channel than by repairing it.
    """
    scores = Classification().get_scores(outputs).float()
    losses = torch.stack(
        [training.compute_cross_entropy(scores / t, classes) for t in _TEMPERATURES]
    )
    return losses.index_select(0, _cap_losses(losses, _MAX_CROSS_ENTROPY).sum(1).argmin())[0]


def _cap_losses(losses: Tensor, cap: float) -> Tensor:
    return losses.nan_to_num(cap).clamp(max=cap)


def _select_best(remedies: Iterable[Remedy]) -> Remedy:
    return min(remedies, key=lambda remedy: remedy.loss)

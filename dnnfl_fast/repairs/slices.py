"""Repairing a slice: retraining its gated channels, beside two baselines on the same budget."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dnnfl_fast import training
from dnnfl_fast.diagnosis.consumers import find_consumers
from dnnfl_fast.diagnosis.slices import Slice, gates
from dnnfl_fast.diagnosis.slices.objective import BATCH_SIZE, LossWeights, SliceObjective
from dnnfl_fast.diagnosis.slices.reading import SliceCases, read_slice_cases
from dnnfl_fast.diagnosis.slices.search import start_input_log
from dnnfl_fast.diagnosis.units import get_requested_layers
from dnnfl_fast.errors import InputError
from dnnfl_fast.graph import select_sites
from dnnfl_fast.graph.units import get_model_state
from dnnfl_fast.harness import Harness, accumulate
from dnnfl_fast.repairs.remedies import EDIT, RETRAINING
from dnnfl_fast.repairs.result import RemedyOutcome, Repair, SliceEffect
from dnnfl_fast.repairs.targets import Location, TensorLocator, parse_locations
from dnnfl_fast.significance import count_fixed_and_broken, is_significant
from dnnfl_fast.spectra import Spectrum
from dnnfl_fast.training import Rows, TensorValues

SUSPECTS, RANDOM_UNITS, FINE_TUNING = "suspects", "random_units", "fine_tuning"
_DEFAULT_STEPS, _CHANNEL_RATE, _MODEL_RATE = 100, 0.025, 0.01
_LOSS_WEIGHTS = LossWeights(label=0.3, margin=1.5, distillation=1.0, logits=16.0)
_MEMBER_COUNT, _OTHER_COUNT = 512, 1024
_MAX_ACCURACY_DROP = 0.01
"""A repair is refused if the other inputs lose significantly more accuracy than this."""


def log_all_inputs(harness: Harness) -> None:
    """Test every input for `find_slices`, unless no slice could be repaired."""
    sites = select_sites(harness.model, harness.trace, harness.options.get("layers"))
    # A reference shows the fault itself, and a stream may be endless.
    start_input_log(harness, () if harness.reference or harness.source.size is None else sites)
    if harness.input_log and harness.input_log.sites:
        accumulate(replace(harness, options={}), harness.input_log.sites, Spectrum("channel"))


class SliceRepairer:
    """Trains on the half of a confirmed slice that its gates did, and tests on the other half.

    Args:
        harness: Its `input_log` holds the pass that found `failure_slice`.
        locator: For the harness's model.
        failure_slice: A confirmed slice.
        dtypes: The checkpoint's dtype for each tensor of the borrowed model.
        steps: The length of the suspects' training run.
        seed: Seeds the random units and the order of the inputs.
    """

    def __init__(
        self,
        harness: Harness,
        locator: TensorLocator,
        failure_slice: Slice,
        dtypes: dict[Tensor, torch.dtype],
        steps: int | None = None,
        seed: int = 0,
    ) -> None:
        self._harness, self._locator, self._slice = harness, locator, failure_slice
        self._dtypes, self._steps, self._seed = dtypes, steps or _DEFAULT_STEPS, seed
        self._locations = {SUSPECTS: parse_locations(failure_slice.suspects)}
        if controls := locator.sample_controls(self._locations[SUSPECTS], seed):
            self._locations[RANDOM_UNITS] = controls
        self._locations[FINE_TUNING] = [Location("", None)]
        self._training, self._held_out = map(self._read_cases, range(2))
        self._objective = SliceObjective(harness, self._training, _LOSS_WEIGHTS)
        assert harness.input_log
        input_count = len(harness.input_log.get_records()[failure_slice.oracle].indices)
        self._share = len(failure_slice.indices) / input_count
        self._failures_before, self._before, self._effect_before = self._test_weights({})

    def run(self, has_baselines: bool) -> tuple[Repair, TensorValues | None]:
        """Return the result, and the new weights if they fix the slice and keep the accuracy."""
        harness, names = self._harness, [*self._locations] if has_baselines else [SUSPECTS]
        report_progress = harness.options.get("progress") or (lambda *_: None)
        weights, failures, outcomes, effects = {}, {}, {}, {"before": self._effect_before}
        for number, name in enumerate(names):
            report_progress(number, len(names))
            weights[name] = self.train_weights(name)
            failures[name], outcome, effects[name] = self._test_weights(weights[name])
            fixed, broken = count_fixed_and_broken(self._failures_before, failures[name])
            actions = (EDIT, RETRAINING) if name == SUSPECTS else (RETRAINING,)
            outcomes[name] = replace(
                outcome, actions=actions, fixed=fixed, broken=broken, rate=_get_rate(name)
            )
        report_progress(len(names), len(names))
        assert harness.task
        gains = self._failures_before.float() - failures[SUSPECTS].float()
        member_gains, other_gains = gains.tensor_split([len(self._held_out.members)])
        is_better = is_significant(member_gains) and not is_significant(
            -other_gains - _MAX_ACCURACY_DROP
        )
        result = Repair(
            summary=self._format_summary(effects[SUSPECTS], is_better),
            verdict="localized",
            suspects=self._locations[SUSPECTS],
            inputs={
                "training": len(self._training.members) + len(self._training.others),
                "validation": 0,
                "held_out": len(gains),
            },
            steps=self._steps,
            before=self._before.accuracy,
            loss_before=self._before.loss,
            metric="accuracy",
            task=harness.task.name,
            notes=harness.notes,
            outcome=outcomes.pop(SUSPECTS),
            baselines=outcomes,
            skipped=harness.skipped,
            slice_effects=effects,
        )
        harness.notes["slice"] = self._slice.summary
        return result, weights[SUSPECTS] if is_better else None

    def _read_cases(self, half: int) -> SliceCases:
        inputs, oracle = self._slice.halves[half], self._slice.oracle
        if cases := read_slice_cases(self._harness, oracle, inputs, _MEMBER_COUNT, _OTHER_COUNT):
            return cases
        raise InputError("the slice's inputs changed between two reads of the data")

    def train_weights(self, name: str) -> TensorValues:
        """Train the `SUSPECTS` from their gates, or a baseline for the gates' steps too."""
        assert self._slice.edit
        start, steps = {}, self._steps + gates.STEP_COUNT
        if name == SUSPECTS:
            start = self._slice.edit.compute_tensors(get_model_state(self._harness.model))
            steps = self._steps
        masks = self._create_masks(self._locations[name])
        rows: Rows = dict.fromkeys(masks)
        network = gates.create_network(self._harness, self._objective.inputs, {*rows, *start})
        return training.retrain(
            network,
            torch.arange(len(network), device=network.device),
            rows,
            start,
            steps=steps,
            rate=_get_rate(name),
            batch_size=min(BATCH_SIZE, self._harness.settings.batch_size),
            seed=self._seed,
            loss=self._objective.compute_losses,
            layouts=self._locator.layouts,
            masks=masks,
        )

    def _create_masks(self, locations: Sequence[Location]) -> dict[Tensor, Tensor]:
        """Mark the parameters of `locations`, and the weights that consume their channels."""
        locator, masks = self._locator, dict[Tensor, Tensor]()

        def mark_elements(tensor: Tensor, index: Any) -> None:
            # Not the normalization statistics, which a third of members per batch would distort.
            if isinstance(tensor, torch.nn.Parameter):
                layout = locator.get_layout(tensor)
                mask = masks.get(tensor, torch.zeros_like(tensor, dtype=torch.bool))
                rows = layout.to_rows(mask).clone()
                rows[index] = True
                masks[tensor] = layout.replace_rows(mask, range(len(rows)), rows)

        for tensor, units in locator.find_rows(locations).items():
            mark_elements(tensor, ... if units is None else units)
        consumers = find_consumers(self._harness.trace.graph, locator.groups)
        requested = get_requested_layers(self._harness, locator.groups)
        for name, channel in locations:
            for consumer, columns in consumers.get(name, ()):
                if channel is not None and consumer.name in requested:
                    mark_elements(
                        consumer.tensors["weight"], (slice(None), columns.start + channel)
                    )
        return masks

    def _test_weights(self, weights: TensorValues) -> tuple[Tensor, RemedyOutcome, SliceEffect]:
        """Run the model itself, with `weights` as the checkpoint stores them.

        Returns:
            The failure flags of the held-out members and other inputs; the accuracy and the loss,
            with the members weighted by their share of the data; and the two parts' rates.
        """
        stored = {old: new.to(self._dtypes[old]).to(old) for old, new in weights.items()}
        held_out, failures, losses = self._held_out, [], []
        for cases in filter(len, (held_out.members, held_out.others, held_out.similar_passes)):
            network = gates.create_network(self._harness, cases.inputs, (), exact=True)
            outputs = network.compute_outputs(stored) if stored else cases.outputs
            failures.append(cases.find_failures(outputs))
            losses.append(cases.compute_losses(outputs).nan_to_num(0))
            if cases is held_out.members:
                assert cases.oracle and cases.oracle.task
                old, new = map(cases.oracle.task.predict_classes, (cases.outputs, outputs))
                assert old is not None and new is not None
                unchanged = float((old == new).float().mean())
        (error, other_error), (loss, other_loss) = (
            [float(part.double().mean()) for part in (first, torch.cat(rest))]
            for first, *rest in (failures, losses)
        )
        accuracy = 1 - self._share * error - (1 - self._share) * other_error
        mean_loss = self._share * loss + (1 - self._share) * other_loss
        outcome = RemedyOutcome((), accuracy, 0, 0, None, mean_loss)
        return torch.cat(failures), outcome, SliceEffect(error, unchanged, 1 - other_error)

    def _format_summary(self, effect: SliceEffect, is_better: bool) -> str:
        channel_count = len(self._slice.suspects)
        other_count = len(self._held_out.others) + len(self._held_out.similar_passes)
        return (
            f"Retraining {channel_count} channel{'s' * (channel_count > 1)} takes the error on "
            f"{len(self._held_out.members):,} held-out inputs of a slice from 100% to "
            f"{effect.error:.0%} ({effect.same_class:.0%} keep their wrong class), and the "
            f"accuracy on {other_count:,} other inputs from "
            f"{self._effect_before.clean_accuracy:.1%} to {effect.clean_accuracy:.1%}"
            f"{'' if is_better else ', so it is not offered'}."
        )


def _get_rate(name: str) -> float:
    return _MODEL_RATE if name == FINE_TUNING else _CHANNEL_RATE

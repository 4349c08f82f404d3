"""Measuring the outputs with differences restored in the model, or injected into the reference."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from dnnfl_fast import tasks
from dnnfl_fast.diagnosis.cases import Cases
from dnnfl_fast.diagnosis.differences import Difference
from dnnfl_fast.diagnosis.reference.alignment import Alignment
from dnnfl_fast.diagnosis.reference.recording import suppress_replay_errors
from dnnfl_fast.diagnosis.reference.substitution import Substitution
from dnnfl_fast.diagnosis.reference.values import LOCAL_ROUNDING_DIVISOR
from dnnfl_fast.graph.units import get_model_state
from dnnfl_fast.harness import Harness
from dnnfl_fast.oracles import Reference
from dnnfl_fast.runtime import Executor, TensorEdit
from dnnfl_fast.trees import Tensors, concatenate_rows


class TrialRunner:
    """Runs the two models themselves, in batches of the size of `probes`.

    Args:
        harness: The open harness.
        reference: Its reference.
        alignment: Of the two on `probes`; None if only their weights can be exchanged.
        probes: Cases whose targets are the reference's outputs.
    """

    def __init__(
        self, harness: Harness, reference: Reference, alignment: Alignment | None, probes: Cases
    ) -> None:
        self._harness, self._reference, self._alignment = harness, reference, alignment
        self._executor, self.probes = Executor(harness.model, harness.trace, exact=True), probes
        self.uses_edits = True
        """Whether differences in weights are restored by editing them, and not by regions."""
        self.distances = self.compute_distances(probes, self.restore((), probes.inputs))
        """Of the unchanged model, for each probe."""

    def restore(self, differences: Sequence[Difference], inputs: Tensors) -> Tensors | None:
        """The model's outputs without `differences`, or None if it cannot run so."""
        edited = [each for each in differences if each.kind == "weights" and self.uses_edits]
        edit = TensorEdit({k: t for each in edited for k, t in each.expected_state.items()})
        cut_ids = {id for each in differences if each not in edited for id in each.cut_ids}
        run: Callable[[Tensors], Tensors] = self._executor.run_model
        if self._alignment:
            run = Substitution(self._alignment, cut_ids, inject=False).compute_outputs
        size = len(self.probes)
        with suppress_replay_errors(), edit.apply_temporarily(self._harness.model):
            return concatenate_rows(
                [run(inputs[i : i + size]) for i in range(0, len(inputs), size)]
            )
        return None

    def inject(self, differences: Sequence[Difference], inputs: Tensors) -> Tensors | None:
        """The reference's outputs for one batch with `differences`, or None if it cannot run so."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(suppress_replay_errors())
            if self._alignment:
                cut_ids = {id for each in differences for id in each.cut_ids}
                return Substitution(self._alignment, cut_ids, inject=True).compute_outputs(inputs)
            state = get_model_state(self._harness.model)
            edit = TensorEdit({k: state[k] for each in differences for k in each.expected_state})
            stack.enter_context(edit.apply_temporarily(self._reference.model))
            return self._reference.run(inputs)
        return None

    def measure_effect(self, differences: Sequence[Difference]) -> Tensor:
        """Each probe's distance if the reference had only `differences`."""
        outputs = self.inject(differences, self.probes.inputs)
        return self.distances if outputs is None else self.compute_distances(self.probes, outputs)

    def measure_gain(self, differences: Sequence[Difference]) -> float:
        """The fraction of the probes' loss that restoring `differences` removes."""
        outputs = self.restore(differences, self.probes.inputs)
        return 1 - compute_share(self.compute_distances(self.probes, outputs), self.distances)

    def depends_on_batch(self, differences: Sequence[Difference]) -> bool:
        """Whether `differences` make the reference's output depend on the other inputs."""
        if len(probes := self.probes) < 2 or not self._alignment:
            return False
        repeated = probes[torch.zeros(len(probes), dtype=torch.long, device=probes.inputs.device)]

        def measure_change(run: Callable[[Tensors], Tensors | None]) -> float:
            first, second = run(probes.inputs), run(repeated.inputs)
            if first is None or second is None:
                return 0.0
            return float(self.compute_distances(Cases(probes.inputs, first, first), second)[0])

        change = measure_change(partial(self.inject, differences))
        tolerance = max(region.tolerance for region in self._alignment.regions.values())
        is_beyond_rounding = change > LOCAL_ROUNDING_DIVISOR * tolerance
        return is_beyond_rounding and change > 100 * measure_change(partial(self.inject, ()))

    def compute_distances(self, cases: Cases, outputs: Tensors | None) -> Tensor:
        """Each row's distance from `cases.targets`; infinite if `outputs` cannot be compared."""
        assert cases.targets is not None
        with suppress_replay_errors():
            if outputs is not None:
                mask = tasks.get_attention_mask(cases.inputs)
                return tasks.compute_distance(outputs, cases.targets, mask, self._reference.scales)
        return torch.full((len(cases),), torch.inf, device=cases.inputs.device)


def compute_share(distances: Tensor, baseline: Tensor) -> float:
    """The mean of d² / (1 + d²) over `distances`, relative to that over `baseline`.

    The bound keeps one input with a huge or infinite distance d from deciding the result.
    """
    loss, baseline_loss = (
        float((1 / (1 + each.double().square().reciprocal())).mean())
        for each in (distances, baseline)
    )
    return loss / baseline_loss if baseline_loss else 1.0

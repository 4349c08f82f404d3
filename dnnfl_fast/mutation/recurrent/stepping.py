"""Run a recurrent call step by step. Mutants recompute only the steps that they can change."""

import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dnnfl_fast.mutation.recurrent.calls import (
    RecurrentCall,
    RecurrentOverride,
    RecurrentState,
    find_recurrent_layers,
)
from dnnfl_fast.mutation.recurrent.cells import (
    RecurrentCell,
    ValueMutation,
    WeightDeltas,
    promote_to_float32,
)
from dnnfl_fast.runtime import copy_model


@dataclass(frozen=True, eq=False)
class CellFaults:
    """The faults of `count` mutants in one cell."""

    cell: int = 0
    count: int = 1
    step_mutations: Sequence[tuple[int, ValueMutation]] = ()
    """The step and the mutation of each state or gate mutant. These follow the weight mutants."""
    deltas: WeightDeltas | None = None

    def get_mutations(
        self, index: int, cell: RecurrentCell
    ) -> tuple[dict[int, dict[int, ValueMutation]], WeightDeltas | None]:
        """Return cell `index`'s mutations, by step and mutant, and its weight deltas, if any."""
        active_mutations: dict[int, dict[int, ValueMutation]] = defaultdict(dict)
        if index != self.cell:
            return active_mutations, None
        for mutant, (time, mutate) in enumerate(
            self.step_mutations, self.count - len(self.step_mutations)
        ):
            active_mutations[time][mutant] = mutate
        return active_mutations, self.deltas and cell.scale_deltas(self.deltas)


@dataclass(frozen=True, eq=False)
class CellPass:
    """One cell's pass over the sequence. Per-step values are indexed by sequence position."""

    cell: RecurrentCell
    inputs: Sequence[Tensor]
    products: Sequence[Tensor]
    previous_states: Mapping[int, RecurrentState]
    outputs: Sequence[Tensor]
    packed_outputs: Tensor
    """The outputs, laid out for each mutant as in a packed sequence."""
    final: RecurrentState


class SteppedCall:
    """Runs `call` with `faults`, reusing the unchanged steps of `original` if it is given."""

    def __init__(
        self,
        call: RecurrentCall,
        faults: CellFaults,
        original: "SteppedCall | None" = None,
        use_onednn: bool = False,
    ) -> None:
        self.call, self._faults, self._original, self._use_onednn = (
            call,
            faults,
            original,
            use_onednn,
        )
        self._passes: list[CellPass] = []
        self._output_buffers: dict[int, Tensor] = {}
        with torch.autocast(call.inputs.device.type, enabled=False):
            for first in range(0, len(call.cells), call.directions):
                inputs = self._get_layer_inputs(first)
                self._passes += [
                    self._run_cell_from_original(n, inputs, original)
                    if original
                    else self._run_cell(n, inputs)
                    for n in range(first, first + call.directions)
                ]

    def get_result(self, mutant: int = 0) -> tuple[Tensor, ...]:
        """Return what torch's operation would return for mutant number `mutant`.

        The result is valid until the next `SteppedCall` with the same `original`.
        """

        def select_mutant(values: Tensor) -> Tensor:
            return values[mutant % values.shape[0]].to(self.call.inputs.dtype)

        parts = [
            select_mutant(cell_pass.packed_outputs)
            for cell_pass in self._passes[-self.call.directions :]
        ]
        finals = zip(*(cell_pass.final for cell_pass in self._passes), strict=True)
        # The model may write to its outputs, so it never gets the original's.
        shared = self._original and self._passes[-1] is self._original._passes[-1]
        return self.call.get_result(
            torch.cat(parts, 1) if parts[1:] or shared else parts[0],
            tuple(torch.stack([select_mutant(values) for values in part]) for part in finals),
        )

    def _get_output_buffer(self, index: int, count: int) -> Tensor:
        """Return a reused buffer, since allocating one per group causes many page faults."""
        if index not in self._output_buffers or len(self._output_buffers[index]) < count:
            packed_outputs = self._passes[index].packed_outputs
            self._output_buffers[index] = packed_outputs.new_empty(
                (count, *packed_outputs.shape[1:])
            )
        return self._output_buffers[index][:count]

    def _get_layer_inputs(self, first: int) -> Sequence[Tensor]:
        """Return the inputs of the layer that starts at cell `first`, reusing unchanged ones."""
        call, original_passes = self.call, self._original and self._original._passes
        if not first:
            if original_passes:
                return original_passes[0].inputs
            return (
                promote_to_float32(call.inputs).flatten(0, -2)[None].split_with_sizes(call.sizes, 1)
            )
        lower_cells, inputs = range(first - call.directions, first), []
        for time in range(len(call.sizes)):
            parts = [self._passes[n].outputs[time] for n in lower_cells]
            if original_passes and all(
                self._passes[n].outputs[time] is original_passes[n].outputs[time]
                for n in lower_cells
            ):
                inputs.append(original_passes[first].inputs[time])
            else:
                packed_outputs = (
                    torch.cat(torch.broadcast_tensors(*parts), 2) if parts[1:] else parts[0]
                )
                inputs.append(
                    F.dropout(packed_outputs, call.dropout) if call.dropout else packed_outputs
                )
        return inputs

    def _run_cell(self, index: int, inputs: Sequence[Tensor]) -> CellPass:
        """Run every step from the initial state."""
        call = self.call
        cell = RecurrentCell(call.cells[index], len(call.initial) == 2, self._use_onednn)
        products = cell.project_inputs(torch.cat(list(inputs), 1)).split(call.sizes, 1)
        state = tuple(promote_to_float32(part[index, None]) for part in call.initial)
        (active_mutations, deltas), outputs, previous_states = (
            self._faults.get_mutations(index, cell),
            list(inputs),
            {},
        )
        for time in self._get_time_order(index):
            previous_states[time] = state
            outputs[time], state = cell.advance(
                inputs[time], products[time], state, active_mutations[time], deltas
            )
        return CellPass(
            cell, inputs, products, previous_states, outputs, torch.cat(outputs, 1), state
        )

    def _run_cell_from_original(
        self, index: int, inputs: Sequence[Tensor], original: "SteppedCall"
    ) -> CellPass:
        """Run each mutant from the first step at which it can differ from `original`."""
        base, count = original._passes[index], self._faults.count
        active_mutations, deltas = self._faults.get_mutations(index, base.cell)
        if not (active_mutations or deltas) and all(map(operator.is_, inputs, base.inputs)):
            return base
        packed_outputs, outputs = original._get_output_buffer(index, count), list(base.outputs)
        step_buffers = packed_outputs.split(self.call.sizes, 1)
        state, weight_mutant_count = (
            tuple(part[:0] for part in base.final),
            len(deltas.rows) if deltas else 0,
        )
        for time in self._get_time_order(index):
            step_inputs, shared = inputs[time], inputs[time] is base.inputs[time]
            # The diverged mutants form a prefix, so mutants should be sorted by their first step.
            required_count = (
                max(active_mutations[time], default=weight_mutant_count - 1) + 1
                if shared
                else count
            )
            state = _extend_state(state, base.previous_states[time], required_count)
            if (diverged_count := state[0].shape[0]) < count:
                step_buffers[time][diverged_count:] = base.outputs[time]
            if diverged_count:
                products = base.products[time] if shared else base.cell.project_inputs(step_inputs)
                new, state = base.cell.advance(
                    step_inputs, products, state, active_mutations[time], deltas
                )
                outputs[time] = step_buffers[time]
                outputs[time][:diverged_count] = new
        return replace(
            base,
            outputs=outputs,
            packed_outputs=packed_outputs,
            final=_extend_state(state, base.final, count),
        )

    def _get_time_order(self, index: int) -> range:
        return range(len(self.call.sizes))[:: -1 if index % self.call.directions else 1]


def _extend_state(state: RecurrentState, original: RecurrentState, count: int) -> RecurrentState:
    """Extend `state` to `count` mutants with copies of the `original` state."""
    if (missing_count := count - state[0].shape[0]) <= 0:
        return state
    pairs = zip(state, original, strict=True)
    return tuple(
        torch.cat([existing, unmutated.expand(missing_count, -1, -1)])
        for existing, unmutated in pairs
    )


@dataclass(frozen=True)
class SteppingHandler:
    """A `CallHandler` that steps through the call. Unlike a closure, it can be pickled."""

    faults: CellFaults = field(default_factory=CellFaults)

    def __call__(self, call: RecurrentCall) -> tuple[Tensor, ...]:
        return SteppedCall(call, self.faults).get_result()


def stepped(model: nn.Module) -> nn.Module:
    """Return an unmutated copy of `model` whose LSTMs and GRUs run step by step, as in mutants."""
    copy = copy_model(model)
    for name in find_recurrent_layers(copy):
        RecurrentOverride(name, lambda layer: SteppingHandler()).install(copy)
    return copy

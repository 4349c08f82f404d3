"""A mutant of an LSTM or a GRU."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dnnfl_fast.errors import InputError, make_unknown_name_error, require_count
from dnnfl_fast.models import get_device_and_dtype, unwrap_model
from dnnfl_fast.mutation.mutant import Mutant
from dnnfl_fast.mutation.recurrent.calls import (
    RecurrentLayer,
    RecurrentOverride,
    get_recurrent_layer,
)
from dnnfl_fast.mutation.recurrent.cells import WeightDeltas
from dnnfl_fast.mutation.recurrent.operators import GATES, STATES, get_operator
from dnnfl_fast.mutation.recurrent.stepping import CellFaults, SteppingHandler
from dnnfl_fast.runtime import Edit
from dnnfl_fast.runtime.transfers import upload_indices

_MAX_DIGITS = 30


@dataclass(frozen=True)
class RecurrentMutant(Mutant):
    """`layer` names an LSTM or a GRU, and `amount` is a deviation or a number of digits.

    WGF and WPR change the weights that lead into one gate of the hidden `units`, which are numbered
    as in the output: the reverse direction's come second. The other operators change a whole gate
    or state at one step of every call, after which the sequence goes on normally.
    """

    part: str = ""
    """The gate; for a state operator, `hidden`, `cell` or `both`."""
    time: int | None = None
    """The index in the sequence, for either direction. None for WGF and WPR."""
    depth: int = 0
    """The index of the layer in the stack."""
    reverse: bool = False

    def _require_operands(self) -> None:
        operator = get_operator(self.operator)
        for number in (self.depth, self.time or 0):
            require_count("a depth or time", number, least=0)
        if not isinstance(self.reverse, bool):
            raise InputError(f"reverse must be True or False, got {self.reverse!r}")
        changes_weights = operator.target == "weights"
        if changes_weights != (self.time is None) or changes_weights != bool(self.units):
            expected = "units and no time" if changes_weights else "a time and no units"
            raise InputError(f"a mutant by {self.operator} requires {expected}")
        upper_bound = _MAX_DIGITS + 1 if operator.rounds else math.inf
        if not 0 <= self.amount < upper_bound:
            kind = f"0 to {_MAX_DIGITS} digits" if operator.rounds else "a deviation of 0 or more"
            raise InputError(f"{self.operator} takes {kind}, got {self.amount!r}")

    def apply(self, model: nn.Module) -> nn.Module:
        """Return an independent mutated copy of `model`."""
        if self.time is None:
            return self.create_edit(get_recurrent_layer(unwrap_model(model), self.layer)).apply(
                model
            )
        return super().apply(model)

    def create_intervention(self, state: Mapping[str, Tensor]) -> RecurrentOverride:
        """Return an intervention that steps the module with this fault. `state` is unused."""
        return RecurrentOverride(
            self.layer, lambda layer: SteppingHandler(collect_cell_faults([self], layer))
        )

    def get_cell_index(self, layer: RecurrentLayer) -> int:
        """Return the cell's row in the final state of `layer`; raise InputError if it has none."""
        operator = get_operator(self.operator)
        if self.part not in (parts := operator.get_parts(layer.mode)):
            kind = "state" if operator.target == "state" else "gate"
            raise make_unknown_name_error(f"{layer.mode} {kind}", self.part, parts)
        if self.depth >= layer.num_layers or self.reverse > layer.bidirectional:
            raise InputError(f"layer {self.layer!r} has no cell {self._suffix}")
        return self.depth * (1 + layer.bidirectional) + self.reverse

    def create_edit(self, layer: RecurrentLayer) -> Edit:
        """Return the new input and hidden weight rows of a WGF or WPR mutant."""
        self.get_cell_index(layer)
        size = layer.hidden_size
        if not all(unit // size == self.reverse for unit in self.units):
            raise InputError(f"cell {self._suffix} of {self.layer!r} lacks a unit of {self.units}")
        rows = tuple(GATES[layer.mode][self.part] * size + unit % size for unit in self.units)
        generator, new = torch.Generator().manual_seed(self.seed), {}
        for name, weight in self._get_weights(layer).items():
            old = weight.detach()[upload_indices(rows, weight.device)].view(1, -1)
            changed = get_operator(self.operator).change(old, old, self.amount, generator)
            new[f"{self.layer}.{name}".lstrip(".")] = changed.view(len(rows), -1)
        return Edit(rows, new)

    def changes_any_weight(self, layer: RecurrentLayer) -> bool:
        """Whether the cell's weights are plain parameters and WGF or WPR changes at least one."""
        are_parameters = all(name in layer._parameters for name in self._weight_names)
        return are_parameters and any(delta.any() for delta in self.compute_deltas(layer)[1:])

    def compute_deltas(self, layer: RecurrentLayer) -> tuple[Tensor, ...]:
        """Return the edited row indices, and the deltas of the input and of the hidden weights."""
        edit = self.create_edit(layer)
        pairs = zip(edit.rows.values(), self._get_weights(layer).values(), strict=True)
        indices = upload_indices(edit.units, get_device_and_dtype(layer)[0])
        return indices[None], *((new - old.detach()[indices]).T for new, old in pairs)

    def mutate_values(self, part: str | int, values: Tensor, previous: Tensor) -> Tensor | None:
        """Return new values for the gate or state tensor `part`; None if it is not the target."""
        operator = get_operator(self.operator)
        if part not in (STATES["LSTM"][self.part] if operator.target == "state" else [self.part]):
            return None
        generator = torch.Generator().manual_seed(self.seed + (part == 1))
        return operator.change(values, previous, self.amount, generator)

    @property
    def _suffix(self) -> str:
        return f"l{self.depth}{'_reverse' * self.reverse}"

    @property
    def _weight_names(self) -> list[str]:
        return [f"weight_{side}_{self._suffix}" for side in ("ih", "hh")]

    def _get_weights(self, layer: RecurrentLayer) -> dict[str, Tensor]:
        if not all(name in layer._parameters for name in self._weight_names):
            raise InputError(
                f"{self.operator} requires plain weights, but those of {self.layer!r} are computed"
            )
        return {name: getattr(layer, name) for name in self._weight_names}


def collect_cell_faults(mutants: Sequence[RecurrentMutant], layer: RecurrentLayer) -> CellFaults:
    """Combine mutants of one cell. Weight mutants must come first and have equally many units."""
    step_mutations = [
        (mutant.time, mutant.mutate_values) for mutant in mutants if mutant.time is not None
    ]
    parts = [mutant.compute_deltas(layer) for mutant in mutants if mutant.time is None]
    deltas = WeightDeltas(*map(torch.stack, zip(*parts, strict=True))) if parts else None
    return CellFaults(mutants[0].get_cell_index(layer), len(mutants), step_mutations, deltas)

"""One step of an LSTM or a GRU, for several mutants at once.

Tensors here are (mutants, inputs, features), with a first size of 1 where the mutants agree.
On a CPU torch's tanh costs several times its sigmoid, so tanh(x) is computed as 2σ(2x) − 1, in
float32 or more, and the first doubling is made once, in the candidate's weights.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from dnnfl_fast.graph.convolutions import create_packed_dense
from dnnfl_fast.mutation.recurrent.calls import CellWeights, RecurrentState

ValueMutation = Callable[[str | int, Tensor, Tensor], Tensor | None]
"""(gate name or state index, values, previous values) -> new values, or None if unchanged."""

# Below this many rows, oneDNN's call overhead exceeds its gain.
_MIN_ONEDNN_ROWS = 8


def promote_to_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@dataclass(frozen=True, eq=False)
class WeightDeltas:
    """Additive changes to a few weight rows for each of the first mutants; the rest is shared."""

    rows: Tensor
    """(mutants, 1, rows)"""
    input: Tensor
    """(mutants, features, rows)"""
    hidden: Tensor

    def add(self, products: Tensor, factors: Tensor, weight_deltas: Tensor) -> None:
        """Add `factors @ weight_deltas` to the changed rows of `products`, in place."""
        correction = factors[: len(weight_deltas)] @ weight_deltas
        products[: len(weight_deltas)].scatter_add_(2, self.rows.expand_as(correction), correction)


def _create_linear(
    weight: Tensor, bias: Tensor | None, use_onednn: bool
) -> Callable[[Tensor], Tensor]:
    """Return `F.linear` bound to `weight`. oneDNN is faster on some CPUs but has no gradient."""
    packed = create_packed_dense(weight, bias) if use_onednn else None

    def apply_linear(inputs: Tensor) -> Tensor:
        if packed is None or inputs.shape[0] * inputs.shape[1] < _MIN_ONEDNN_ROWS:
            return F.linear(inputs, weight, bias)
        return packed(inputs)

    return apply_linear


class RecurrentCell:
    def __init__(self, weights: CellWeights, lstm: bool, use_onednn: bool) -> None:
        self._size = size = len(weights.hidden) // (4 if lstm else 3)
        self._scale = promote_to_float32(weights.hidden.new_ones(len(weights.hidden)))
        self._scale[2 * size : 3 * size] = 2
        self._minus_one = self._scale.new_full((), -1)

        def create_scaled_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
            bias = None if bias is None else bias * self._scale
            return _create_linear(weight * self._scale[:, None], bias, use_onednn)

        self.project_inputs = create_scaled_linear(weights.input, weights.input_bias)
        """The input term of the gates, which does not depend on the state."""
        self._project_hidden = create_scaled_linear(weights.hidden, weights.hidden_bias)
        projection = weights.projection
        self._project = (
            None
            if projection is None
            else _create_linear(promote_to_float32(projection), None, use_onednn)
        )

    def scale_deltas(self, deltas: WeightDeltas) -> WeightDeltas:
        """Apply the candidate gate's factor of 2 to `deltas`, as `advance` expects."""
        scale = self._scale[deltas.rows]
        return WeightDeltas(deltas.rows, deltas.input * scale, deltas.hidden * scale)

    def advance(
        self,
        inputs: Tensor,
        products: Tensor,
        state: RecurrentState,
        active_mutations: Mapping[int, ValueMutation],
        deltas: WeightDeltas | None,
    ) -> tuple[Tensor, RecurrentState]:
        """Return one step's outputs and the next state. Finished sequences keep their state."""
        if (size := inputs.shape[1]) == state[0].shape[1]:
            state = self._compute_step(inputs, products, state, active_mutations, deltas)
            return state[0], state
        new = self._compute_step(
            inputs, products, tuple(s[:, :size] for s in state), active_mutations, deltas
        )
        pairs = zip(new, state, strict=True)
        return new[0], tuple(torch.cat([active, old[:, size:]], 1) for active, old in pairs)

    def _compute_step(
        self,
        inputs: Tensor,
        products: Tensor,
        state: RecurrentState,
        active_mutations: Mapping[int, ValueMutation],
        deltas: WeightDeltas | None,
    ) -> RecurrentState:
        def apply_mutations(
            part: str | int, values: Tensor, previous: Tensor | None = None
        ) -> Tensor:
            for mutant, mutate in active_mutations.items():
                new = mutate(
                    part, values[mutant], (values if previous is None else previous)[mutant]
                )
                if new is not None:
                    values = values.select_scatter(new, 0, mutant)
            return values

        hidden, size = state[0], self._size
        gates = self._project_hidden(hidden)
        if deltas:
            deltas.add(gates, hidden, deltas.hidden)
        if len(state) == 2:
            if deltas:
                deltas.add(gates, inputs, deltas.input)
            input_gate, forget_gate, candidate, output_gate = (
                gates.add_(products).sigmoid_().chunk(4, 2)
            )
            candidate = apply_mutations("candidate", self._convert_to_tanh(candidate))
            cell_state = apply_mutations("forget", forget_gate) * state[1]
            cell_state.addcmul_(apply_mutations("input", input_gate), candidate)
            hidden = apply_mutations("output", output_gate) * self._convert_to_tanh(
                (cell_state + cell_state).sigmoid_()
            )
            hidden = self._project(hidden) if self._project else hidden
            return apply_mutations(0, hidden, state[0]), apply_mutations(1, cell_state, state[1])
        if deltas:
            products = products.expand_as(gates).clone()
            deltas.add(products, inputs, deltas.input)
        hidden_terms, input_terms = (
            part.split_with_sizes([2 * size, size], 2) for part in (gates, products)
        )
        reset, update = (hidden_terms[0] + input_terms[0]).sigmoid_().chunk(2, 2)
        candidate = (
            input_terms[1].addcmul(apply_mutations("reset", reset), hidden_terms[1]).sigmoid_()
        )
        candidate = apply_mutations("candidate", self._convert_to_tanh(candidate))
        return (
            apply_mutations(0, candidate.lerp(hidden, apply_mutations("update", update)), hidden),
        )

    def _convert_to_tanh(self, sigmoid_of_double: Tensor) -> Tensor:
        return self._minus_one.add(sigmoid_of_double, alpha=2)

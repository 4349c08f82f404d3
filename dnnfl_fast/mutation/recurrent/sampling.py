"""Drawing recurrent mutants."""

import itertools
import math
import numbers
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor, nn

from dnnfl_fast import models
from dnnfl_fast.errors import InputError, require_count
from dnnfl_fast.mutation.recurrent.calls import find_recurrent_layers
from dnnfl_fast.mutation.recurrent.mutant import RecurrentMutant
from dnnfl_fast.mutation.recurrent.operators import OPERATORS, get_operator
from dnnfl_fast.mutation.recurrent.prediction import measure_sequence_lengths, validate_inputs
from dnnfl_fast.mutation.sampling import (
    compute_share_count,
    create_sampling_rng,
    interleave_mutants,
    parse_operator_names,
    reject_unused_arguments,
)
from dnnfl_fast.trees import Tensors

_DEFAULT_RATIO = 0.01
_DEFAULT_DIGITS = 2
# An operator is exhausted after this many consecutive draws per cell that change no weight.
_MAX_NO_OP_DRAWS = 32
_INAPPLICABLE_REASONS = dict.fromkeys(
    OPERATORS, "no recurrent layer has plain weights that it changes"
)


def sample(
    model: nn.Module,
    example_inputs: Tensors,
    count: int = 90,
    seed: int = 0,
    operators: str | Sequence[str] | None = None,
    *,
    layers: str | Sequence[str] | None = None,
    mask: Tensor | None = None,
    ratio: float = _DEFAULT_RATIO,
    gate: str | None = None,
    state: str | None = None,
    deviation: float | None = None,
    digits: int = _DEFAULT_DIGITS,
    every_step: bool = False,
) -> list[RecurrentMutant]:
    """Draw recurrent mutants, spread evenly over the operators and the cells.

    Args:
        model: A model with an `nn.LSTM` or `nn.GRU`. It is not modified.
        example_inputs: State and gate mutants act only at steps that these inputs reach.
        count: The number of mutants.
        seed: Seeds the draw.
        operators: Keys of `OPERATORS`; all by default.
        layers: Names of recurrent modules; all by default.
        mask: Bool, (inputs, steps), False at padding.
        ratio: WGF and WPR change max(1, floor(ratio * hidden_size)) units.
        gate: The gate to mutate; by default the first in `GATES`.
        state: `hidden`, `cell` or `both`; by default the whole state.
        deviation: The standard deviation of the noise.
        digits: The number of digits that rounding operators keep.
        every_step: Repeat each state or gate mutant at every step, as `ks2` requires.

    Returns:
        The mutants.

    Raises:
        InputError: An operator in `operators` has no eligible target.
    """
    rng = create_sampling_rng(count, seed, ratio)
    require_count("digits", digits, least=0)
    is_positive = isinstance(deviation, numbers.Real) and 0 < deviation < math.inf
    if deviation is not None and not is_positive:
        raise InputError(f"deviation must be a positive number, got {deviation!r}")
    names = parse_operator_names(operators, list(OPERATORS))
    for name in names:
        get_operator(name)
    names_by_target = {
        target: [name for name, operator in OPERATORS.items() if operator.target == target]
        for target in ("weights", "state", "gate")
    }
    reject_unused_arguments(
        names,
        ratio=(ratio != _DEFAULT_RATIO, names_by_target["weights"]),
        gate=(gate is not None, names_by_target["weights"] + names_by_target["gate"]),
        state=(state is not None, names_by_target["state"]),
        every_step=(every_step, names_by_target["state"] + names_by_target["gate"]),
        deviation=(deviation is not None, [n for n, o in OPERATORS.items() if o.deviation]),
        digits=(digits != _DEFAULT_DIGITS, [n for n, o in OPERATORS.items() if o.rounds]),
    )
    model = models.unwrap_model(model)
    steps = _find_reached_steps(model, validate_inputs(example_inputs, mask), mask, layers)
    modules = find_recurrent_layers(model)
    cells = [
        (name, depth, reverse)
        for name in steps
        for depth in range(modules[name].num_layers)
        for reverse in (False, True)[: 1 + modules[name].bidirectional]
    ]

    def generate_mutants(name: str) -> Iterator[list[RecurrentMutant]]:
        operator = get_operator(name)
        noise = operator.deviation if deviation is None else deviation
        amount = digits if operator.rounds else noise if operator.deviation else 0.0
        requested_part = state if operator.target == "state" else gate
        samplers: dict[tuple[str, int, bool], Iterator[list[int]]] = {}
        no_op_count = 0
        for cell in itertools.cycle(rng.sample(cells, len(cells))):
            layer_name, depth, reverse = cell
            layer, changes_weights = modules[layer_name], operator.target == "weights"
            units = range(reverse * layer.hidden_size, (1 + reverse) * layer.hidden_size)
            size = max(1, compute_share_count(ratio, len(units))) if changes_weights else 1
            sampler = _generate_subsets(units if changes_weights else steps[layer_name], size, rng)
            indices = next(samplers.setdefault(cell, sampler))
            mutant = RecurrentMutant(
                name,
                layer_name,
                tuple(indices) if changes_weights else (),
                rng.getrandbits(32) if operator.deviation else 0,
                amount,
                part=operator.get_parts(layer.mode)[0]
                if requested_part is None
                else requested_part,
                time=None if changes_weights else indices[0],
                depth=depth,
                reverse=reverse,
            )
            mutant.get_cell_index(layer)
            if not changes_weights:
                yield (
                    [replace(mutant, time=time) for time in steps[layer_name]]
                    if every_step
                    else [mutant]
                )
            elif mutant.changes_any_weight(layer):
                no_op_count = 0
                yield [mutant]
            elif (no_op_count := no_op_count + 1) >= _MAX_NO_OP_DRAWS * len(cells):
                return

    generators = {name: generate_mutants(name) for name in names}
    drawn = interleave_mutants(
        generators, count, None if operators is None else _INAPPLICABLE_REASONS
    )
    return list(itertools.chain.from_iterable(drawn))


def _generate_subsets(items: Sequence[int], size: int, rng: random.Random) -> Iterator[list[int]]:
    """Yield `size` items at a time, sampled without replacement until `items` are exhausted."""
    while True:
        shuffled = rng.sample(items, len(items))
        for start in range(0, len(shuffled) - size + 1, size):
            yield sorted(shuffled[start : start + size])


def _find_reached_steps(
    model: nn.Module, inputs: Tensors, mask: Tensor | None, layers: str | Sequence[str] | None
) -> dict[str, list[int]]:
    """Return, for each selected module that runs, the steps that at least one input reaches."""
    requested = [layers] if isinstance(layers, str) else layers
    if requested is not None and not (isinstance(requested, list | tuple) and requested):
        raise InputError(f"layers must be one or more names, got {layers!r}")
    if not (names := list(dict.fromkeys(map(str, requested or find_recurrent_layers(model))))):
        raise InputError("the model has no nn.LSTM or nn.GRU")
    max_lengths = measure_sequence_lengths(model, names, inputs)
    padding = set() if mask is None else set((~mask.any(0)).nonzero()[:, 0].tolist())
    steps = {name: sorted(set(range(max_lengths[name])) - padding) for name in names}
    unreached = [name for name in names if not steps[name]]
    if unreached and (layers is not None or unreached == names):
        raise InputError(f"the examples reach no step of {', '.join(map(repr, unreached))}")
    return {name: times for name, times in steps.items() if times}

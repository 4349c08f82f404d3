"""Drawing mutants."""

import itertools
import random
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from dnnfl_fast.errors import InputError, require_count, require_share
from dnnfl_fast.graph import Layers, Trace, select_sites
from dnnfl_fast.graph.units import UnitGroup, find_unit_groups
from dnnfl_fast.mutation.mutant import Mutant
from dnnfl_fast.mutation.operators import (
    DEFAULT_OPERATORS,
    OPERATORS,
    Rows,
    UnitOperator,
    get_operator,
)
from dnnfl_fast.mutation.rewiring import find_activations, find_rewirable_operation
from dnnfl_fast.mutation.tracing import borrow_and_trace, resolve_traced_task
from dnnfl_fast.runtime import OperationRef
from dnnfl_fast.tasks import Task

# A layer is exhausted after this many consecutive passes over its units without a new mutant.
_MAX_NO_OP_PASSES = 8
# Besides convolutions and `nn.Linear`: the kinds of group whose units are weighted sums of inputs.
_MUTABLE_KINDS = ("dense", "attention", "transposed-convolution")
_REPARAMETRIZED_KEY = re.compile(r"parametrizations\.|weight_(v|orig)$")


def sample(
    model: nn.Module,
    example_inputs: Any,
    count: int = 100,
    seed: int = 0,
    operators: str | Sequence[str] | None = None,
    ratio: float = 0.0,
    layers: Layers | None = None,
    *,
    task: str | Task | None = None,
) -> list[Mutant]:
    """Draw mutants, spread evenly over the operators and the layers.

    Args:
        model: The original model. It is not modified.
        example_inputs: A batch to trace `model` with: a tensor, or a tuple or dictionary of them.
        count: The number of mutants. They repeat only after the distinct ones run out.
        seed: Seeds the draw.
        operators: Keys of `OPERATORS`; `DEFAULT_OPERATORS` by default.
        ratio: A mutant changes max(1, floor(ratio * channels)) units of one layer. LD, LA and AFR
            change a whole layer.
        layers: Names, globs or module classes; all layers by default.
        task: Layers that feed only outputs that the task ignores are not mutated. By default it
            is inferred; if that fails, every output counts.

    Returns:
        The mutants.

    Raises:
        InputError: An operator in `operators` has no eligible target.
    """
    with borrow_and_trace(model, example_inputs, all_outputs=True) as (borrowed, trace, _):
        trace = resolve_traced_task(borrowed, trace, task)[0]
        return draw_mutants(borrowed, trace, count, seed, operators, ratio, layers)


def draw_mutants(
    model: nn.Module,
    trace: Trace,
    count: int = 100,
    seed: int = 0,
    operators: str | Sequence[str] | None = None,
    ratio: float = 0.0,
    layers: Layers | None = None,
    groups: Iterable[UnitGroup] | None = None,
) -> list[Mutant]:
    """`sample` for a borrowed and traced model. `groups` replaces the default set of targets."""
    rng = create_sampling_rng(count, seed, ratio)
    if groups is None:
        groups = filter(_is_mutable, find_unit_groups(model, trace).values())
    targets = _MutationTargets(model, trace, layers, groups)
    names = parse_operator_names(operators, DEFAULT_OPERATORS)
    generators_by_operator: dict[str, dict[str, Iterator[Mutant]]] = {}
    for name in names:
        if generators := targets.create_generators(name, ratio, rng):
            generators_by_operator[name] = generators
        elif operators is not None:
            raise InputError(
                f"operator {name} is inapplicable: {targets.describe_inapplicability(name)}"
            )
    if not generators_by_operator:
        raise InputError(
            f"no operator is applicable: {targets.describe_inapplicability(DEFAULT_OPERATORS[0])}"
        )
    unit_operators = [
        name for name, operator in OPERATORS.items() if isinstance(operator, UnitOperator)
    ]
    reject_unused_arguments(names, ratio=(ratio > 0, unit_operators))

    mutants: list[Mutant] = []
    layer_counts: Counter[str] = Counter()
    while len(mutants) < count and any(generators_by_operator.values()):
        for generators in generators_by_operator.values():
            while generators and len(mutants) < count:
                layer = min(generators, key=lambda layer: (layer_counts[layer], rng.random()))
                if mutant := next(generators[layer], None):
                    mutants.append(mutant)
                    layer_counts[layer] += 1
                    break
                del generators[layer]
    return list(itertools.islice(itertools.cycle(mutants), count))


def create_sampling_rng(count: int, seed: int, ratio: float) -> random.Random:
    """Validate the arguments that all samplers share, and return a generator seeded by `seed`."""
    require_count("count", count)
    require_count("seed", seed, least=0)
    require_share("ratio", ratio)
    return random.Random(int(seed))


def reject_unused_arguments(
    names: Sequence[str], **arguments: tuple[bool, Collection[str]]
) -> None:
    """Raise InputError for an argument that was set but that no operator in `names` reads.

    Each keyword maps to (whether the argument was set, the operators that read it).
    """
    for argument, (was_set, readers) in arguments.items():
        if was_set and not set(names) & set(readers):
            raise InputError(
                f"{argument} applies only to {', '.join(readers)}, got {', '.join(names)}"
            )


def interleave_mutants[T](
    generators_by_operator: Mapping[str, Iterator[T]],
    count: int,
    inapplicable_reasons: Mapping[str, str] | None,
) -> list[T]:
    """Take up to `count` items round-robin from the operators' generators.

    If `inapplicable_reasons` is given, an empty generator raises InputError with its reason.
    """
    non_empty = []
    for name, generator in generators_by_operator.items():
        if first := next(generator, None):
            non_empty.append(itertools.chain([first], generator))
        elif inapplicable_reasons:
            raise InputError(f"operator {name} is inapplicable: {inapplicable_reasons[name]}")
    interleaved = itertools.chain.from_iterable(itertools.zip_longest(*non_empty))
    return list(itertools.islice(filter(None, interleaved), count))


def compute_share_count(ratio: float, count: int) -> int:
    """Return floor(ratio * count) without floating-point error: 0.29 of 100 is 29."""
    return int(round(ratio * count, 9))


def parse_operator_names(
    operators: str | Sequence[str] | None, default: Sequence[str]
) -> list[str]:
    """Return distinct upper-case names from a list or a comma-separated string."""
    if operators is None:
        return list(default)
    values = [operators] if isinstance(operators, str) else operators
    if not isinstance(values, list | tuple) or not values:
        raise InputError(f"operators must be one or more names, got {operators!r}")
    return list(dict.fromkeys(part.strip().upper() for n in values for part in str(n).split(",")))


class _MutationTargets:
    """The layers and activations that `layers` names, or that lie in the modules it names."""

    def __init__(
        self, model: nn.Module, trace: Trace, layers: Layers | None, groups: Iterable[UnitGroup]
    ) -> None:
        sites = None if layers is None else select_sites(model, trace, layers)

        def is_selected(name: str, nodes: Sequence[int]) -> bool:
            return sites is None or any(
                site.node in nodes or f"{name}.".startswith(f"{site.name}.") for site in sites
            )

        self._graph = trace.graph
        self._scope_description = "the model" if layers is None else "the choice of layers"
        self._layers = [
            layer for layer in groups if is_selected(layer.name, layer.nodes + layer.outputs)
        ]
        self._activations = {
            name: step
            for name, step in find_activations(trace).items()
            if is_selected(name, [trace.sites[name].node])
        }

    def create_generators(
        self, name: str, ratio: float, rng: random.Random
    ) -> dict[str, Iterator[Mutant]]:
        """Return a generator of operator `name`'s distinct mutants for each eligible target."""
        operator = get_operator(name)
        generators: dict[str, Iterator[Mutant]] = {}
        if isinstance(operator, UnitOperator):
            for layer in self._layers:
                mutants = _generate_unit_mutants(name, operator, layer, ratio, rng)
                if first := next(mutants, None):
                    generators[layer.name] = itertools.chain([first], mutants)
            return generators
        steps: dict[str, OperationRef | None] = {**self._activations}
        if not operator.on_activations:
            steps = {
                layer.name: find_rewirable_operation(self._graph, layer)
                for layer in self._layers
                if layer.is_layer
            }
        return {
            target: iter([Mutant(name, target, step=step)])
            for target, step in steps.items()
            if step
        }

    def describe_inapplicability(self, name: str) -> str:
        operator = get_operator(name)
        if isinstance(operator, UnitOperator):
            return f"{self._scope_description} has no layer with units that it changes"
        if operator.on_activations:
            return f"{self._scope_description} has no hidden activation"
        return (
            f"{self._scope_description} has no hidden layer whose output has the shape of its input"
        )


def _generate_unit_mutants(
    name: str, operator: UnitOperator, layer: UnitGroup, ratio: float, rng: random.Random
) -> Iterator[Mutant]:
    size = max(1, compute_share_count(ratio, layer.channels) // operator.group) * operator.group
    state = {key: layer.tensors[role] for role, key in layer.keys.items()}
    keys, layout = tuple(layer.keys.items()), layer.layouts["weight"]
    seen: set[Mutant] = set()
    no_op_passes = 0
    while no_op_passes < _MAX_NO_OP_PASSES:
        no_op_passes += 1
        order = rng.sample(range(layer.channels), layer.channels)
        for start in range(0, layer.channels - size + 1, size):
            if (amount := operator.amount(layer, rng)) is None:
                return
            group_starts = range(start, start + size, operator.group)
            ordered = sorted(
                sorted(order[first : first + operator.group]) for first in group_starts
            )
            units = tuple(itertools.chain(*ordered))
            seed = rng.getrandbits(32) if operator.seeded else 0
            mutant = Mutant(name, layer.name, units, seed, amount, keys, layout=layout)
            if mutant not in seen:
                seen.add(mutant)
                if _changes_weights(*mutant.compute_rows(state)):
                    no_op_passes = 0
                    yield mutant


def _is_mutable(group: UnitGroup) -> bool:
    """Whether the operators apply. A reparametrization, such as weight norm, would undo them."""
    if group.is_layer or group.kind not in _MUTABLE_KINDS:
        return group.is_layer
    return "mask" in group.keys or not _REPARAMETRIZED_KEY.search(group.keys["weight"])


def _changes_weights(old_rows: Rows, new_rows: Rows) -> bool:
    old, new = dict(old_rows), {**old_rows, **new_rows}
    if "mask" in old:
        for rows in (old, new):
            rows["weight"] = rows["weight"] * rows.pop("mask")
    return not all(torch.allclose(old[role], new[role], 0, 0, equal_nan=True) for role in old)

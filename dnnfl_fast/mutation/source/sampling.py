"""Drawing source-level mutants."""

import itertools
import math
import numbers
import random
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from dnnfl_fast.errors import InputError, make_unknown_name_error
from dnnfl_fast.mutation.sampling import (
    compute_share_count,
    create_sampling_rng,
    interleave_mutants,
    parse_operator_names,
    reject_unused_arguments,
)
from dnnfl_fast.mutation.source import programs
from dnnfl_fast.mutation.source.datasets import (
    DATA_OPERATORS,
    DEFAULT_NOISE,
    DataMutant,
    TrainingSet,
    count_training_inputs,
    read_labels,
)
from dnnfl_fast.mutation.source.training import (
    ModelFactory,
    SourceMutant,
    build_model,
    seed_generators,
)
from dnnfl_fast.mutation.tracing import borrow_and_trace

OPERATORS = (*DATA_OPERATORS, "LR", "LAs", "AFRs")
_DEFAULT_RATIO = 0.01
_SCOPES = {"both": (False, True), "global": (False,), "local": (True,)}
_INAPPLICABLE_REASONS = {
    "DM": "it would delete the whole training set",
    "DF": "it requires two or more rows",
    "NP": "the inputs are not floating-point",
    "LR": "the model has no hidden layer whose output has the shape of its input",
    "LAs": "the model has no hidden convolution or dense module",
    "AFRs": "the model has no hidden activation",
}


def sample(
    factory: ModelFactory,
    training_set: TrainingSet,
    count: int = 16,
    seed: int = 0,
    operators: str | Sequence[str] | None = None,
    ratio: float = _DEFAULT_RATIO,
    scope: str = "both",
    noise: float = DEFAULT_NOISE,
) -> list[SourceMutant]:
    """Draw source-level mutants, spread evenly over the operators.

    Args:
        factory: Returns the untrained classifier.
        training_set: A `Dataset` of (input, label) items, or (inputs, labels).
        count: The number of mutants. Fewer are returned if the distinct ones run out.
        seed: Seeds the draw.
        operators: Names in `OPERATORS`; all by default.
        ratio: A data operator changes max(1, floor(ratio * rows)) rows.
        scope: Draw the rows from all classes ("global"), from one ("local"), or alternately.
        noise: NP's standard deviation.

    Returns:
        The mutants.

    Raises:
        InputError: An operator in `operators` has no eligible target.
    """
    rng = create_sampling_rng(count, seed, ratio)
    if scope not in _SCOPES:
        raise make_unknown_name_error("scope", scope, _SCOPES)
    if not isinstance(noise, numbers.Real) or not 0 < noise < math.inf:
        raise InputError(f"noise must be a positive number, got {noise!r}")
    names = _parse_operators(operators)
    reject_unused_arguments(
        names,
        ratio=(ratio != _DEFAULT_RATIO, DATA_OPERATORS),
        scope=(scope != "both", DATA_OPERATORS),
        noise=(noise != DEFAULT_NOISE, ["NP"]),
    )
    with seed_generators(seed):
        example = _get_example_inputs(training_set)
        with borrow_and_trace(build_model(factory), example) as (model, trace, _):
            classes, program_mutants = (
                trace.count_classes(),
                programs.list_program_mutants(model, trace),
            )
        labels = read_labels(training_set, classes)
    create_mutant = partial(DataMutant, size=len(labels), classes=classes, noise=noise)

    def generate_mutants(name: str) -> Iterator[SourceMutant]:
        if name in program_mutants:
            yield from rng.sample(program_mutants[name], len(program_mutants[name]))
        elif name != "NP" or example.is_floating_point():
            yield from _generate_data_mutants(
                name, create_mutant, labels, ratio, _SCOPES[scope], rng
            )

    generators = {name: generate_mutants(name) for name in names}
    return interleave_mutants(
        generators, count, None if operators is None else _INAPPLICABLE_REASONS
    )


def _parse_operators(operators: str | Sequence[str] | None) -> list[str]:
    known = {name.upper(): name for name in OPERATORS}
    names = parse_operator_names(operators, list(known))
    for name in set(names) - set(known):
        raise make_unknown_name_error("source-level operator", name, OPERATORS)
    return [known[name] for name in names]


def _get_example_inputs(training_set: TrainingSet) -> Tensor:
    count_training_inputs(training_set)
    if isinstance(training_set, tuple):
        return training_set[0][:2]
    try:
        return torch.as_tensor(training_set[0][0])[None]
    except (TypeError, ValueError, RuntimeError, KeyError) as error:
        raise InputError(f"each training item must be (tensor, class index): {error}") from error


def _generate_data_mutants(
    name: str,
    create_mutant: partial[DataMutant],
    labels: Tensor,
    ratio: float,
    scopes: Sequence[bool],
    rng: random.Random,
) -> Iterator[DataMutant]:
    """Yield mutants indefinitely, or none if operator `name` is inapplicable."""
    rows_by_label: dict[int | None, list[int]] = {None: list(range(len(labels)))}
    for row, label in enumerate(labels.tolist()):
        rows_by_label.setdefault(label, []).append(row)
    sizes = {
        key: max(1 + (name == "DF"), compute_share_count(ratio, len(p)))
        for key, p in rows_by_label.items()
    }
    eligible = [
        key
        for key, size in sizes.items()
        if size <= len(rows_by_label[key]) and not (name == "DM" and size == len(labels))
    ]
    choices = [[key for key in eligible if (key is not None) == local] for local in scopes]
    for keys in itertools.cycle(filter(None, choices)):
        label = rng.choice(keys)
        rows = tuple(rng.sample(rows_by_label[label], sizes[label]))
        yield create_mutant(name, rows, label=label, seed=rng.getrandbits(32))

"""Training the original and its mutants with the user's own function."""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from dnnfl_fast import models
from dnnfl_fast.errors import InputError, require_count
from dnnfl_fast.fingerprint import fingerprint
from dnnfl_fast.mutation.rewiring import is_rewiring_untrained
from dnnfl_fast.mutation.source.datasets import DataMutant, TrainingSet, wrap_unmutated
from dnnfl_fast.mutation.source.programs import ProgramMutant
from dnnfl_fast.runtime import copy_model

SourceMutant = DataMutant | ProgramMutant
ModelFactory = Callable[[], nn.Module]
"""Returns the untrained model."""
TrainFunction = Callable[[nn.Module, Any], object]
"""(model, training set): trains the model in place, or returns the trained one."""


@dataclass(frozen=True, eq=False)
class TrainedModels:
    """Models that any number of test sets can be scored against."""

    original: nn.Module
    mutants: list[SourceMutant]
    models: list[nn.Module]
    """One for each of `mutants`, on the CPU."""
    controls: list[nn.Module]
    """The unmutated program on the unmutated data, from other seeds."""
    failures: list[tuple[SourceMutant, str]]
    """The mutants whose training raised an error, with that error. They are not in `mutants`."""
    seed: int


def train(
    factory: ModelFactory,
    training_set: TrainingSet,
    fit: TrainFunction,
    mutants: Sequence[SourceMutant],
    *,
    seed: int = 0,
    controls: int = 1,
    progress: Callable[[int, int | None], None] | None = None,
) -> TrainedModels:
    """Run `fit(factory(), training_set)` for the original, each control and each mutant.

    The caller's random state and data are not modified.

    Args:
        factory: Returns the untrained model.
        training_set: The data that `mutants` were drawn for.
        fit: Takes (model, training set), and trains the model in place or returns a trained one.
        mutants: From `sample`.
        seed: Seeds torch, NumPy and `random` for the original and for every mutant, so that a
            mutant differs only by its fault.
        controls: The number of unmutated models to train from other seeds.
        progress: Called with (models trained, total).

    Returns:
        The trained models, and the mutants whose training raised an exception.
    """
    require_count("seed", seed, least=0)
    require_count("controls", controls, least=0)
    if not callable(fit):
        raise InputError(f"fit must be a function of (model, training set), got {fit!r:.60}")
    is_valid = isinstance(mutants, Sequence) and all(isinstance(m, SourceMutant) for m in mutants)
    if not is_valid or not mutants:
        raise InputError(f"mutants must be a list from source.sample, got {mutants!r:.80}")
    with seed_generators(
        seed
    ):  # Mutants of another model or data set are refused before any training.
        for mutant in mutants:
            _apply_mutant(mutant, factory, training_set)
    report_progress = progress or (lambda done, total: None)
    healthy: list[nn.Module] = []
    finished: list[tuple[SourceMutant, nn.Module]] = []
    failures: list[tuple[SourceMutant, str]] = []
    total = 1 + controls + len(mutants)
    report_progress(0, total)
    for offset in range(1 + controls):
        with seed_generators(seed + offset):
            healthy.append(_fit_model(fit, build_model(factory), wrap_unmutated(training_set)))
        if offset:
            healthy[-1].cpu()
        report_progress(len(healthy), total)
    for done, mutant in enumerate(mutants, len(healthy) + 1):
        with seed_generators(seed):
            model, data = _apply_mutant(mutant, factory, training_set)
            try:
                finished.append((mutant, _fit_model(fit, model, data).cpu()))
            except Exception as error:  # Record the failure, and continue with the other mutants.
                failures.append((mutant, f"{type(error).__name__}: {error}"))
        report_progress(done, total)
    kept, trained = [pair[0] for pair in finished], [pair[1] for pair in finished]
    return TrainedModels(healthy[0], kept, trained, healthy[1:], failures, seed)


def build_model(factory: ModelFactory) -> nn.Module:
    """Return a copy of `factory()`, since a factory may return a shared model or backbone."""
    if isinstance(factory, nn.Module) or not callable(factory):
        kind = type(factory).__name__
        raise InputError(f"factory must be a function that makes the model, got a {kind}")
    return copy_model(factory())


@contextlib.contextmanager
def seed_generators(seed: int) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and `random`, and restore them on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        try:
            torch.manual_seed(seed)
            random.seed(int(seed))
            np.random.seed(seed % 2**32)  # noqa: NPY002
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)  # noqa: NPY002


def _apply_mutant(
    mutant: SourceMutant, factory: ModelFactory, training_set: TrainingSet
) -> tuple[nn.Module, TrainingSet]:
    if isinstance(mutant, DataMutant):
        return build_model(factory), mutant.apply(training_set)
    return mutant.apply(build_model(factory)), wrap_unmutated(training_set)


def _fit_model(fit: TrainFunction, model: nn.Module, data: TrainingSet) -> nn.Module:
    initial_digest = fingerprint(list(model.parameters()))
    with torch.inference_mode(False), torch.enable_grad():
        returned = fit(model, data)
    if isinstance(returned, nn.Module):
        model = models.unwrap_model(returned)
    if fingerprint(list(model.parameters())) == initial_digest:
        raise InputError("fit did not change the weights: it must train its model argument")
    if is_rewiring_untrained(model):
        raise InputError("fit bypassed model.forward, which holds the fault: call model(inputs)")
    model.zero_grad()
    return model.eval()

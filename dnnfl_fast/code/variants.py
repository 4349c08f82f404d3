"""K-time and guided mutation of a set of sources, for any model (Pour et al., ICST 2021)."""

import functools
import math
import numbers
import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

from dnnfl_fast.code.refactoring import Operators, Refactorer, Variant
from dnnfl_fast.errors import InputError, require_count, require_share
from dnnfl_fast.reported import Reported

Sources = Sequence[str] | Mapping[str, str]
"""Source texts, as a list or by name."""
Model = Callable[[list[str]], Any]
"""From sources to an output for each: class scores, or a prediction that `==` compares."""
Fitness = Callable[[list[str]], Any]
"""From sources to a number for each, higher for a better test."""

# Sources differ in size, so that one chunk each would leave most workers idle at the end.
_CHUNKS_PER_WORKER = 16


@dataclass(frozen=True)
class Variants(Reported):
    """One variant for each source, in their order. It keeps its original's label."""

    names: tuple[str, ...]
    variants: tuple[Variant, ...]
    changed: tuple[bool, ...] | None
    """Whether the model, if one was given, predicts differently for the variant."""
    fitness: tuple[float, ...] | None = None
    history: tuple[float, ...] = ()
    """For a guided search: the mean fitness at the start and after each generation."""
    skipped: tuple[tuple[str, str], ...] = ()
    """The files that the command could not refactor, each with the reason."""

    reporter = "refactor"

    @property
    def sources(self) -> list[str]:
        return [variant.source for variant in self.variants]


def k_time(
    sources: Sources,
    model: Model | None = None,
    *,
    times: int = 5,
    seed: int = 0,
    operators: Operators = None,
    standalone: bool = False,
    workers: int = 0,
) -> Variants:
    """Refactor each source, and find those whose prediction changes.

    Args:
        sources: Java sources, as a list or by name.
        model: A function from a list of sources to an output for each.
        times: The number of refactorings per method.
        seed: The seed of the random choices.
        operators: The names in `OPERATORS` to choose from; all by default.
        standalone: Whether no other code calls a source's static and classless methods.
        workers: The number of worker processes; 0 refactors in this process.

    Returns:
        One variant per source.
    """
    require_count("times", times, least=0)
    require_count("workers", workers, least=0)
    names, originals = split_names_and_texts(sources)
    refactor = functools.partial(_refactor_source, Refactorer(seed, operators, standalone), times)
    if workers:
        with ProcessPoolExecutor(workers) as pool:
            chunk_size = -(-len(names) // (_CHUNKS_PER_WORKER * workers))
            variants = list(pool.map(refactor, names, originals, chunksize=chunk_size))
    else:
        variants = list(map(refactor, names, originals))
    return Variants(names, tuple(variants), _find_changed_predictions(model, originals, variants))


def guided(
    sources: Sources,
    fitness: Fitness,
    model: Model | None = None,
    *,
    generations: int = 100,
    rate: float = 0.05,
    elite: float = 0.5,
    seed: int = 0,
    operators: Operators = None,
    standalone: bool = False,
) -> Variants:
    """An elitist search for variants that are better tests, usually by the mutants they kill.

    Args:
        sources: Java sources, as a list or by name.
        fitness: A function from a list of sources to a score for each. Only the variants that
            changed in a generation are scored again.
        model: A function from a list of sources to an output for each.
        generations: The number of generations.
        rate: The probability that a variant outside the elite is refactored in a generation.
        elite: The fraction of the fittest variants that each generation keeps unchanged.
        seed: The seed of the random choices.
        operators: The names in `OPERATORS` to choose from; all by default.
        standalone: Whether no other code calls a source's static and classless methods.

    Returns:
        One variant per source, with its fitness.
    """
    require_count("generations", generations, least=0)
    for name, share in (("rate", rate), ("elite", elite)):
        require_share(name, share)
    names, originals = split_names_and_texts(sources)
    refactorer = Refactorer(seed, operators, standalone)
    population = [
        _refactor_source(refactorer, 0, *item) for item in zip(names, originals, strict=True)
    ]
    rng = random.Random(int(seed))
    scores = _compute_fitness(fitness, originals)
    history = [statistics.fmean(scores)]
    for _ in range(generations):
        # Many kill no mutant, and the order of the sources must not decide between them.
        ranking = sorted(range(len(scores)), key=lambda index: (-scores[index], rng.random()))
        others = ranking[int(elite * len(ranking)) :]
        candidates = {
            index: refactorer(population[index], 1) for index in others if rng.random() < rate
        }
        if offspring := {
            index: new for index, new in candidates.items() if new != population[index]
        }:
            new_scores = _compute_fitness(fitness, [new.source for new in offspring.values()])
            for (index, new), score in zip(offspring.items(), new_scores, strict=True):
                population[index], scores[index] = new, score
        history.append(statistics.fmean(scores))
    changed = _find_changed_predictions(model, originals, population)
    return Variants(names, tuple(population), changed, tuple(scores), tuple(history))


def killed(model: Model, mutants: Sequence[Model]) -> Fitness:
    """Create the fitness function KS1: the fraction of `mutants` that a source kills.

    Args:
        model: A function from a list of sources to an output for each.
        mutants: Functions like `model`. A source kills one whose prediction differs from `model`'s.

    Returns:
        A fitness function for `guided`.
    """
    if not isinstance(mutants, Sequence) or not mutants or not all(map(callable, mutants)):
        raise InputError(f"mutants must be one or more functions, got {mutants!r:.80}")

    def fitness(sources: list[str]) -> list[float]:
        table = zip(*(_predict_sources(f, sources) for f in (model, *mutants)), strict=True)
        return [
            statistics.fmean(other != original_prediction for other in others)
            for original_prediction, *others in table
        ]

    return fitness


def split_names_and_texts(sources: Sources) -> tuple[tuple[str, ...], list[str]]:
    """The names of the sources, by default their indices, and their texts."""
    if isinstance(sources, str) or not isinstance(sources, Sequence | Mapping) or not sources:
        raise InputError(f"sources must be a list of one or more strings, got {sources!r:.60}")
    if not isinstance(sources, Mapping):
        sources = {f"source {index}": source for index, source in enumerate(sources)}
    for name, source in sources.items():
        if not isinstance(source, str):
            raise InputError(f"{name} must be a str, got {type(source).__name__}")
    return tuple(map(str, sources)), list(sources.values())


def _refactor_source(refactorer: Refactorer, times: int, name: str, source: str) -> Variant:
    try:
        return refactorer(Variant(source), times)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error


def _find_changed_predictions(
    model: Model | None, originals: list[str], variants: Sequence[Variant]
) -> tuple[bool, ...] | None:
    """Whether each prediction changed. An unmodified source counts as unchanged, with no rerun."""
    if model is None:
        return None
    before = _predict_sources(model, originals)
    new = {
        index: item.source for index, item in enumerate(variants) if item.source != originals[index]
    }
    after = dict(zip(new, _predict_sources(model, list(new.values())), strict=True)) if new else {}
    return tuple(
        index in after and after[index] != original_prediction
        for index, original_prediction in enumerate(before)
    )


def _call_on_sources(function_name: str, function: Model, sources: list[str]) -> list[Any]:
    outputs = function(list(sources))
    outputs = outputs.tolist() if hasattr(outputs, "tolist") else outputs
    if not isinstance(outputs, list | tuple) or len(outputs) != len(sources):
        raise InputError(
            f"the {function_name} takes a list of sources, and must return an output for each of "
            f"the {len(sources)}, got {outputs!r:.60}"
        )
    return [output.tolist() if hasattr(output, "tolist") else output for output in outputs]


def _compute_fitness(fitness: Fitness, sources: list[str]) -> list[float]:
    scores = _call_on_sources("fitness", fitness, sources)
    if not all(isinstance(score, numbers.Real) and score == score for score in scores):
        raise InputError(f"the fitness must be a number for each source, got {scores!r:.60}")
    return list(map(float, scores))


def _predict_sources(model: Model, sources: list[str]) -> list[Any]:
    return list(map(_to_prediction, _call_on_sources("model", model, sources)))


def _to_prediction(output: Any) -> Any:
    """The argmax of class scores, also at each position of a sequence; anything else unchanged."""
    if isinstance(output, float) and not output.is_integer():
        raise InputError(
            f"the model returns a single score, {output:.3g}, which any refactoring would change: "
            "return a score for each class, or a prediction"
        )
    if not isinstance(output, list | tuple):
        return output
    if len(output) > 1 and all(isinstance(item, float) for item in output):
        if any(map(math.isnan, output)):
            raise InputError("the model returns NaN for a source")
        return max(range(len(output)), key=output.__getitem__)
    return list(map(_to_prediction, output))

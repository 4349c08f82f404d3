import itertools

import pytest
import torch

from dnnfl_fast import InputError, code
from tests.code.models import SOURCES

pytest.importorskip("tree_sitter_java")


def count_prints(sources):
    return [source.count("print") for source in sources]


@pytest.mark.parametrize(
    "model",
    [
        lambda sources: ["loud" if count else "quiet" for count in count_prints(sources)],
        lambda sources: [["is", "loud" if count else "quiet"] for count in count_prints(sources)],
        lambda sources: torch.tensor([[len(s) / 1e4, s.count("print")] for s in sources]),
        lambda sources: [torch.tensor([[0.5, float(count)]]) for count in count_prints(sources)],
    ],
    ids=["words", "sequences", "scores", "scores at each position"],
)
def test_k_time_flags_changed_predictions(model):
    result = code.k_time(SOURCES, model, times=2)
    assert result.changed == tuple(count > 0 for count in count_prints(result.sources))
    assert 0 < sum(result.changed) < len(SOURCES)


def test_variant_is_independent_of_other_sources_and_workers():
    expected = [code.refactor(source, seed=3) for source in SOURCES]
    assert code.k_time(SOURCES, seed=3).sources == expected
    assert code.k_time(SOURCES, seed=3, workers=2).sources == expected


def test_unmodified_source_counts_as_unchanged():
    calls = itertools.count()
    result = code.k_time(["class A {}", SOURCES[0]], lambda s: [next(calls)] * len(s))
    assert result.changed == (False, True)


def test_fitness_is_the_fraction_of_mutants_killed():
    mutants = [lambda s: [1, 0, 0], lambda s: [1, 1, 0], lambda s: [1, 0, 0], lambda s: [2, 0, 0]]
    assert code.killed(lambda s: [0, 0, 0], mutants)(["a", "b", "c"]) == [1, 0.25, 0]


def test_generation_keeps_the_elite_and_refactors_the_others():
    def fitness(sources):
        return [int(source.split("(")[0].removeprefix("int f")) for source in sources]

    result = code.guided(SOURCES, fitness, generations=3, rate=1, elite=0.25)
    assert [len(variant.steps) for variant in result.variants] == [3] * 30 + [0] * 10
    assert result.sources[30:] == SOURCES[30:]


def test_search_increases_fitness_and_scores_each_text_once():
    scored_sources = []

    def fitness(sources):
        scored_sources.extend(sources)
        return count_prints(sources)

    result = code.guided(SOURCES, fitness)
    assert len(result.history) == 101
    assert result.history[0] == 0 < result.history[-1]
    assert all(a <= b for a, b in itertools.pairwise(result.history))
    assert list(result.fitness) == count_prints(result.sources)
    steps = sum(len(variant.steps) for variant in result.variants)
    assert len(scored_sources) == len(SOURCES) + steps
    assert 70 < steps < 130  # Half of 40 sources, 100 times, at a rate of 0.05.
    assert result == code.guided(SOURCES, count_prints)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: code.k_time(SOURCES[0]), "a list of one or more"),
        (lambda: code.k_time({"A.java": "class {"}), "^A.java: line 1"),
        (lambda: code.guided([SOURCES[0], "class {"], count_prints), "^source 1: line 1"),
        (lambda: code.k_time(SOURCES, len), "an output for each of the 40"),
        (lambda: code.guided(SOURCES, lambda s: [float("nan")] * len(s)), "must be a number"),
        (lambda: code.guided(SOURCES, count_prints, rate=5), "rate"),
        (lambda: code.k_time(SOURCES, lambda s: torch.rand(len(s), 1)), "a single score"),
        (lambda: code.k_time(SOURCES, lambda s: torch.zeros(len(s), 2) / 0), "returns NaN"),
        (lambda: code.k_time([*SOURCES, "class {"], workers=2), "^source 40: line 1"),
        (lambda: code.k_time([None]), "source 0 must be a str"),
        (lambda: code.killed(count_prints, []), "one or more functions"),
    ],
)
def test_invalid_input_raises_with_its_cause(call, message):
    with pytest.raises(InputError, match=message):
        call()

"""The fraction of the accuracy lost to a single-channel fault that `repair` regains.

Accuracy is measured on test inputs that `repair` is never given.
"""

import functools
import itertools
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import Tensor, nn

import dnnfl_fast as dnnfl
from dnnfl_fast import evaluation, mutation
from dnnfl_fast.evaluation import causes, cifar
from dnnfl_fast.mutation.tracing import borrow_and_trace
from dnnfl_fast.runtime import Executor

SEED = 2
"""Repair was developed on the faults of seeds 0 and 1."""
MIN_CHANGED_FRACTION = 0.03
TARGET = 0.8
CANDIDATE_COUNTS = {"mnist": 600, "resnet20": 24}
"""Mutants sampled for each operator. Few of the MLP's change enough predictions."""
FAULT_COUNTS = {"mnist": 18, "resnet20": 10}


@dataclass(frozen=True)
class Subject:
    name: str
    model: nn.Module
    repair_data: tuple[Tensor, Tensor]
    test_data: tuple[Tensor, Tensor]

    @functools.cached_property
    def original_predictions(self) -> Tensor:
        return self.predict_labels(self.model)

    def predict_labels(self, model: nn.Module) -> Tensor:
        with borrow_and_trace(model, self.test_data[0]) as (borrowed, trace, inputs):
            return Executor(borrowed, trace)(inputs).argmax(1)

    def compute_accuracy(self, predictions: Tensor) -> float:
        return float((predictions == self.test_data[1]).float().mean())


def load_subject(name: str, data_directory: Path) -> Subject:
    preset = evaluation.load_preset(name, data_directory)
    model = preset.model
    if name == "resnet20":
        # These JPEG files are shifted data, so new statistics alone would change the accuracy.
        images = shuffle_data(cifar.read_cifar(data_directory / "cifar10.tar.xz", "train"))[0][
            :4000
        ]
        model = causes.reestimate_statistics(model, images)
    inputs, labels = shuffle_data(preset.data)
    size = 5000 if name == "mnist" else 2400
    repair_data, test_data = (
        (inputs[start : start + size], labels[start : start + size]) for start in (0, size)
    )
    return Subject(name, model, repair_data, test_data)


def shuffle_data(data: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    order = torch.randperm(len(data[0]), generator=torch.Generator().manual_seed(0))
    return data[0][order], data[1][order]


def generate_faults(subject: Subject, seed: int) -> Iterator[mutation.Mutant]:
    """Yield, for each operator in turn, mutants that change predictions and lose accuracy."""
    model, inputs, original_predictions = (
        subject.model,
        subject.test_data[0],
        subject.original_predictions,
    )

    def generate_for_operator(operator_index: int, operator: str) -> Iterator[mutation.Mutant]:
        # With one seed, every operator would hit the same channels.
        mutants = mutation.sample(
            model, inputs, CANDIDATE_COUNTS[subject.name], 10 * seed + operator_index, operator
        )
        mutants, sample_size = list(dict.fromkeys(mutants)), len(inputs) // 16
        estimates = (
            (
                mutation.predict(model, mutants, inputs[:sample_size])
                != original_predictions[:sample_size]
            )
            .float()
            .mean(1)
        )
        for mutant in itertools.compress(mutants, estimates >= MIN_CHANGED_FRACTION / 2):
            labels = mutation.predict(model, [mutant], inputs)[0]
            accuracy_drop = subject.compute_accuracy(
                original_predictions
            ) - subject.compute_accuracy(labels)
            if (
                labels != original_predictions
            ).float().mean() >= MIN_CHANGED_FRACTION and accuracy_drop > 0:
                yield mutant

    rounds = itertools.zip_longest(
        *itertools.starmap(generate_for_operator, enumerate(mutation.DEFAULT_OPERATORS))
    )
    return filter(None, itertools.chain.from_iterable(rounds))


def measure_recovery(
    subject: Subject, mutant: mutation.Mutant, located: bool, baselines: bool = False
) -> tuple[float, dnnfl.Repair]:
    """Return the fraction of the lost accuracy regained: at most 1, and 0 without a repair."""
    faulty = mutant.apply(subject.model)
    suspects = list(mutant.locations) if located else None
    result = dnnfl.repair(
        faulty, subject.repair_data, suspects, baselines=baselines, batch_size=100
    )
    if not result.repaired:
        return 0.0, result
    versions = faulty, result.apply(faulty)
    before, after = (subject.compute_accuracy(subject.predict_labels(m)) for m in versions)
    healthy = subject.compute_accuracy(subject.original_predictions)
    return min(1.0, (after - before) / (healthy - before)), result


@pytest.fixture(scope="module", params=list(FAULT_COUNTS))
def case(request: pytest.FixtureRequest, real_data: Path) -> tuple[Subject, list[mutation.Mutant]]:
    subject = load_subject(request.param, real_data)
    return subject, list(
        itertools.islice(generate_faults(subject, SEED), FAULT_COUNTS[subject.name])
    )


@pytest.mark.parametrize("located", [False, True], ids=["diagnosed", "located"])
def test_fraction_regained(
    note: Callable[[str], None], case: tuple[Subject, list[mutation.Mutant]], located: bool
) -> None:
    subject, mutants = case
    fractions, results = zip(
        *(measure_recovery(subject, mutant, located) for mutant in mutants), strict=True
    )
    note(
        f"repair of {len(fractions)} faults in {subject.name}, "
        f"{'given their location' if located else 'end to end'}: a median of "
        f"{statistics.median(fractions):.1%} regained; {sum(s >= TARGET for s in fractions)} reach "
        f"{TARGET:.0%}, {sum(not result.repaired for result in results)} get no repair"
    )
    assert statistics.median(fractions) >= TARGET


def test_accuracy_against_baselines(
    note: Callable[[str], None], case: tuple[Subject, list[mutation.Mutant]]
) -> None:
    subject, mutants = case
    results = [measure_recovery(subject, mutant, True, baselines=True)[1] for mutant in mutants[:6]]
    columns = {
        "before": [result.before for result in results],
        "suspects": [result.after for result in results],
    } | {name: [r.baselines[name].accuracy for r in results] for name in results[0].baselines}
    means = ", ".join(f"{name} {statistics.fmean(values):.1%}" for name, values in columns.items())
    note(f"mean held-out accuracy over {len(results)} faults in {subject.name}: {means}")

"""Retraining on what DeepGini ranks first and on BET's errors, each against a random selection.

Every figure is an accuracy on test images that no selection and no training has seen.
"""

import statistics
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dnnfl_fast import adequacy, evaluation, generate
from dnnfl_fast.evaluation import cifar, mnist
from dnnfl_fast.generate.retraining import Examples, concatenate_examples
from dnnfl_fast.mutation.tracing import borrow_and_trace
from dnnfl_fast.runtime import Executor

SEEDS = range(3)
Note = Callable[[str], None]


def shuffle_examples(data: tuple[Tensor, Tensor], seed: int = 0) -> Examples:
    order = torch.randperm(len(data[0]), generator=torch.Generator().manual_seed(seed))
    return Examples(*data).select_rows(order)


def compute_scores(model: nn.Module, inputs: Tensor) -> Tensor:
    with borrow_and_trace(model, inputs) as (borrowed, trace, _):
        return Executor(borrowed, trace)(inputs)


def compute_accuracy(model: nn.Module, data: Examples) -> float:
    return 100 * float((compute_scores(model, data.inputs).argmax(1) == data.labels).float().mean())


def format_mean(values: list[float]) -> str:
    return f"{statistics.fmean(values):.1f} ± {statistics.stdev(values):.1f}"


def add_fgsm_examples(model: nn.Module, data: Examples, epsilon: float = 0.05) -> Examples:
    inputs = data.inputs.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(F.cross_entropy(model(inputs), data.labels), inputs)
    perturbed = (data.inputs + epsilon * gradient.sign()).clamp(0, 1)
    return concatenate_examples([data, Examples(perturbed, data.labels)])


@pytest.mark.parametrize("adversarial", [True, False])
def test_deepgini(note: Note, real_data: Path, adversarial: bool) -> None:
    """The MNIST MLP. As in DeepGini's paper, half of the tests may be adversarial."""
    preset = evaluation.load_preset("mnist", real_data)
    model, tests = preset.model, shuffle_examples(preset.data)
    train = shuffle_examples(mnist.read_mnist(real_data / "mnist-train.npz")).select_rows(
        slice(4000)
    )
    pool, held_out = tests.select_rows(slice(5000)), tests.select_rows(slice(5000, None))
    if adversarial:
        pool, held_out = add_fgsm_examples(model, pool), add_fgsm_examples(model, held_out)
    gini = adequacy.deepgini(compute_scores(model, pool.inputs).double().softmax(1))
    ranked = pool.select_rows(gini.argsort(descending=True, stable=True))

    def measure_retrained(extra: Examples, seed: int) -> float:
        retrained = generate.retrain(
            model, train, extra, epochs=3, rate=0.02, seed=seed, batch_size=128
        )
        return compute_accuracy(retrained, held_out)

    note(
        f"{'with FGSM' if adversarial else 'clean'}: {compute_accuracy(model, held_out):.1f} before"
    )
    for percent in (1, 2, 5, 10):
        rows = slice(len(gini) * percent // 100)
        prioritized = [measure_retrained(ranked.select_rows(rows), seed) for seed in SEEDS]
        baseline = [
            measure_retrained(shuffle_examples(pool, seed).select_rows(rows), seed)
            for seed in SEEDS
        ]
        note(f"{percent}%: DeepGini {format_mean(prioritized)}, random {format_mean(baseline)}")


def test_errors_of_bet(note: Note, real_data: Path) -> None:
    """The ResNet-20, on 1,500 training images and 500 more: BET's errors, or random clean ones."""
    preset = evaluation.load_preset("resnet20", real_data)
    model, held_out = preset.model, shuffle_examples(preset.data).select_rows(slice(4000))
    images = shuffle_examples(cifar.read_cifar(real_data / "cifar10.tar.xz", "train"))
    train, pool = images.select_rows(slice(1500)), images.select_rows(slice(1500, 4000))

    def find_errors(data: Examples, keep: int) -> Examples:
        settings = {"queries": 200, "targets": 1, "stop_after": 1, "keep": keep}
        findings = generate.bet(model, data, normalize=preset.options["normalize"], **settings)
        assert len(findings) == keep
        return Examples(findings.inputs, findings.labels)

    findings, held_out_errors = (
        find_errors(pool.select_rows(slice(800)), 500),
        find_errors(held_out.select_rows(slice(400)), 200),
    )
    note(f"before: {compute_accuracy(model, held_out):.1f}, and 0 on the held-out errors")
    for name, extra in {
        "BET's errors": lambda seed: findings,
        "random clean images": lambda seed: shuffle_examples(pool, seed).select_rows(slice(500)),
    }.items():
        copies = [generate.retrain(model, train, extra(s), epochs=2, seed=s) for s in SEEDS]
        clean, perturbed = (
            [compute_accuracy(retrained, data) for retrained in copies]
            for data in (held_out, held_out_errors)
        )
        note(f"{name}: {format_mean(clean)}, and {format_mean(perturbed)} on held-out errors")


def test_combined_loop(note: Note, real_data: Path) -> None:
    preset = evaluation.load_preset("mnist", real_data)
    tests = shuffle_examples(preset.data)
    train = shuffle_examples(mnist.read_mnist(real_data / "mnist-train.npz")).select_rows(
        slice(4000)
    )
    pool, held_out = tests.select_rows(slice(5000)), tests.select_rows(slice(5000, None))
    result = generate.combined_loop(preset.model, train, pool, held_out, queries=100)
    note(f"{result.report().record['summary']} Fixed {result.fixed}, broke {result.broken}.")
    plain = generate.retrain(preset.model, train, epochs=len(result.rounds))
    note(f"as many epochs on the training images alone: {compute_accuracy(plain, held_out):.1f}")

"""Sensitivity of surprise coverage and of the label change rate to adversarial inputs.

A clean set grows by 1% of an equally large adversarial set per step. Any increase gives a
correlation with the step near 1, so the gain and the ROC AUC are also reported. A control row adds
clean inputs, to show the effect of growth alone.
"""

import functools
import itertools
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

from dnnfl_fast import mutation
from dnnfl_fast.adequacy.surprise import LSA, Scale, traces
from dnnfl_fast.evaluation import cifar, mnist, presets
from dnnfl_fast.fingerprint import fingerprint

evasion = pytest.importorskip("art.attacks.evasion")
classification = pytest.importorskip("art.estimators.classification")

STEPS, REPEATS, MUTANTS = 100, 10, 10
ATTACK_BATCH_SIZE = 50
HIGHER_RATIO = 0.05


@dataclass(frozen=True)
class SensitivitySubject:
    model: nn.Module
    """Takes images in [0, 1]."""
    train: Tensor
    test: tuple[Tensor, Tensor]
    count: int
    """Adversarial inputs for each attack."""
    epsilon: float
    ratio: float
    span: float
    """The range that LSC's buckets cover."""


class NormalizePixels(nn.Module):
    def forward(self, pixels: Tensor) -> Tensor:
        return cifar.RECIPE.normalization.inputs(pixels)


def load_mnist_subject(data: Path) -> SensitivitySubject:
    train, test = (mnist.read_mnist(data / f"mnist-{part}.npz") for part in ("train", "test"))
    model = nn.Sequential(nn.Flatten(), mnist.load_trained_mlp(*train)).eval()
    images = train[0].view(-1, 1, 28, 28), test[0].view(-1, 1, 28, 28)
    return SensitivitySubject(model, images[0], (images[1], test[1]), 500, 0.2, 0.01, 2000)


def load_cifar_subject(data: Path) -> SensitivitySubject:
    network = presets.load_resnet20(data / "cifar10-resnet20.th")
    train, test = (cifar.read_cifar(data / "cifar10.tar.xz", part) for part in ("train", "test"))
    images = [cifar.RECIPE.normalization.pixels(part[0]).clamp(0, 1) for part in (train, test)]
    model = nn.Sequential(NormalizePixels(), network).eval()
    return SensitivitySubject(model, images[0], (images[1], test[1]), 100, 8 / 255, 0.007, 100)


def create_attacks(epsilon: float) -> dict[str, functools.partial[Any]]:
    attack_options = {"batch_size": ATTACK_BATCH_SIZE, "verbose": False}
    return {
        "FGSM": functools.partial(evasion.FastGradientMethod, eps=epsilon),
        "JSMA": functools.partial(
            evasion.SaliencyMapMethod, theta=1.0, gamma=0.1, **attack_options
        ),
        "C&W": functools.partial(
            evasion.CarliniL2Method, initial_const=10.0, binary_search_steps=3, **attack_options
        ),
        "DeepFool": functools.partial(
            evasion.DeepFool, epsilon=0.02, max_iter=20, **attack_options
        ),
        "Square": functools.partial(
            evasion.SquareAttack, eps=epsilon, max_iter=300, **attack_options
        ),
    }


def generate_adversarial_inputs(
    subject: SensitivitySubject, attack: functools.partial[Any], originals: Tensor, cache: Path
) -> tuple[Tensor, float]:
    """Return the first `subject.count` adversarial inputs, and the attack's success rate."""
    model = subject.model
    key = fingerprint(model.state_dict(), originals, subject.count, attack.keywords)
    if not (path := cache / f"{attack.func.__name__}-{key}.safetensors").exists():
        wrapped = classification.PyTorchClassifier(
            model, nn.CrossEntropyLoss(), originals.shape[1:], 10, clip_values=(0.0, 1.0)
        )
        np.random.seed(0)  # noqa: NPY002 (the library draws from the global generator)
        adversarial_inputs, attempt_count = originals[:0], 0
        for part in originals.split(ATTACK_BATCH_SIZE):
            generated = torch.from_numpy(attack(wrapped).generate(part.numpy())).float().clamp(0, 1)
            adversarial_inputs = torch.cat(
                [
                    adversarial_inputs,
                    generated[predict_labels(model, generated) != predict_labels(model, part)],
                ]
            )
            attempt_count += len(part)
            if len(adversarial_inputs) >= subject.count:
                break
        assert len(adversarial_inputs) >= subject.count, (
            f"only {len(adversarial_inputs)} of {attempt_count} attacks succeeded"
        )
        save_file({"found": adversarial_inputs, "tried": torch.tensor(attempt_count)}, path)
    saved = load_file(path)
    return saved["found"][: subject.count], len(saved["found"]) / int(saved["tried"])


def predict_labels(model: nn.Module, inputs: Tensor) -> Tensor:
    return torch.cat([model(part).argmax(1) for part in inputs.split(250)])


def compute_gains(measure: Callable[[Tensor], float], clean: Tensor, added: Tensor) -> list[float]:
    """After each step, the rise of a set's measure over that of the clean set."""
    sizes = (len(added) * step // STEPS for step in range(1, STEPS + 1))
    base = measure(clean)
    return [measure(torch.cat([clean, added[:size]])) - base for size in sizes]


def format_runs(runs: list[tuple[list[float], float]]) -> str:
    """The median curve's last gain and its correlation with the step, then the median AUC."""
    curves, aucs = zip(*runs, strict=True)
    curve = [statistics.median(step) for step in zip(*curves, strict=True)]
    varies = len(set(curve)) > 1
    r = f"{statistics.correlation(range(STEPS), curve):.3f}" if varies else "undefined"
    return f"gain {100 * curve[-1]:+.2f} points, r {r}, AUC {statistics.median(aucs):.3f}"


@pytest.mark.parametrize("load_subject", [load_mnist_subject, load_cifar_subject])
def test_sensitivity(
    load_subject: Callable[[Path], SensitivitySubject],
    real_data: Path,
    note: Callable[[str], None],
    pytestconfig: pytest.Config,
) -> None:
    subject = load_subject(real_data)
    model, count = subject.model.requires_grad_(False), subject.count
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(len(subject.test[0]), generator=generator)
    images, labels = (part[order] for part in subject.test)
    # The attacked inputs and the clean ones never overlap.
    attacked, clean = images[: 6 * count], images[6 * count :]
    originals = attacked[predict_labels(model, attacked) == labels[: 6 * count]]
    cache = pytestconfig.cache.mkdir("adversarial")
    generated = {
        n: generate_adversarial_inputs(subject, a, originals, cache)
        for n, a in create_attacks(subject.epsilon).items()
    }

    train = traces(model, subject.train)
    lsa = LSA(train.values, train.predictions)

    def compute_surprise(inputs: Tensor) -> Tensor:
        activation_traces = traces(model, inputs)
        return lsa.score(activation_traces.values, activation_traces.predictions)

    # LSA can be negative, and buckets that began at 0 would then miss the clean inputs.
    lower = float(compute_surprise(originals).min())
    coverage = Scale(lower, lower + subject.span)
    surprises = {
        name: compute_surprise(adversarial_inputs)
        for name, (adversarial_inputs, _) in generated.items()
    }
    ratios = {f"LCR at {ratio}": ratio for ratio in (subject.ratio, HIGHER_RATIO)}
    measures = {"LSC": coverage.coverage} | dict.fromkeys(ratios, lambda rates: float(rates.mean()))
    runs: dict[tuple[str, str], list[tuple[list[float], float]]] = {}
    for repeat in range(REPEATS):
        base, extra_clean = clean[
            torch.randperm(len(clean), generator=generator)[: 2 * count]
        ].chunk(2)
        sets = {"base": base, "clean": extra_clean} | {
            name: adversarial_inputs for name, (adversarial_inputs, _) in generated.items()
        }
        surprises |= {"base": compute_surprise(base), "clean": compute_surprise(extra_clean)}
        all_inputs, scores = torch.cat(list(sets.values())), {"LSC": surprises}
        original = predict_labels(model, all_inputs)
        for kind, ratio in ratios.items():
            mutants = mutation.sample(model, base, MUTANTS, repeat, ["GF"], ratio)
            rates = mutation.label_change_rate(
                mutation.predict(model, mutants, all_inputs), original
            )
            scores[kind] = dict(zip(sets, rates.split(count), strict=True))
        shuffled = torch.randperm(count, generator=generator)
        for name, kind in itertools.product(list(sets)[1:], measures):
            base_scores, added_scores = scores[kind]["base"], scores[kind][name][shuffled]
            auc = roc_auc_score(
                [0] * count + [1] * count, torch.cat([base_scores, added_scores]).nan_to_num()
            )
            runs.setdefault((name, kind), []).append(
                (compute_gains(measures[kind], base_scores, added_scores), auc)
            )

    note(
        f"{load_subject.__name__}: {count} inputs a set, LSA at {train.layers[0]} from {lower:.1f}"
    )
    for name in list(sets)[1:]:
        success = f" (succeeds on {generated[name][1]:.0%})" if name in generated else ""
        out_of_range = float((coverage.compute_buckets(surprises[name]) < 0).double().mean())
        figures = "; ".join(f"{kind} {format_runs(runs[name, kind])}" for kind in measures)
        note(f"    {name}{success}: {figures}; surprise out of range {out_of_range:.0%}")

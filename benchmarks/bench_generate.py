"""BET on the CIFAR ResNet-20: its speed, its success, and its wrong labels against chance."""

import itertools
import random
from collections import deque
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.conftest import Compare
from dnnfl_fast import evaluation, generate
from dnnfl_fast.evaluation import cifar
from dnnfl_fast.generate import slices
from dnnfl_fast.generate.black_box import QUERIES
from dnnfl_fast.generate.campaign import EPSILON
from dnnfl_fast.mutation.tracing import borrow_and_trace
from dnnfl_fast.runtime import Executor

NORMALIZE = cifar.RECIPE.mean, cifar.RECIPE.std
NORMALIZATION = cifar.RECIPE.normalization
BASELINE_QUERIES = 451
Subject = tuple[nn.Module, Tensor, Tensor]
Note = Callable[[str], None]


@pytest.fixture(scope="module")
def subject(real_data: Path) -> Subject:
    """The model, and correctly classified test images, in random order."""
    preset = evaluation.load_preset("resnet20", real_data)
    order = torch.randperm(10_000, generator=torch.Generator().manual_seed(0))[:400]
    inputs, labels = (tensor[order] for tensor in preset.data)
    with torch.no_grad():
        is_correct = preset.model(inputs).argmax(1) == labels
    return preset.model, inputs[is_correct], labels[is_correct]


def run_sequential_bet(model: Callable[[Tensor], Tensor], pixels: Tensor, queries: int) -> int:
    """BET as published, one query at a time, for one original. Returns the error count."""
    rng, error_count = random.Random(0), 0
    bounds = (pixels - EPSILON).clamp(0, 1), (pixels + EPSILON).clamp(0, 1)

    def query_model(image: Tensor) -> list[float]:
        return model(NORMALIZATION.inputs(image[None]))[0].softmax(0).tolist()

    initial_probabilities = query_model(pixels)
    label, *targets = sorted(
        range(len(initial_probabilities)), key=lambda index: -initial_probabilities[index]
    )
    for target in targets:
        best, score, remaining = (
            pixels,
            initial_probabilities[target],
            (queries - 1) // len(targets),
        )
        for height, width in itertools.cycle(slices.make_schedule(pixels.shape)):
            positions = list(itertools.product(range(3), range(0, 32, height), range(0, 32, width)))
            queue, pending = deque(rng.sample(positions, len(positions))), set(positions)
            while pending and remaining:
                if (position := queue.popleft()) not in pending:
                    continue
                pending.remove(position)
                channel, top, left = position
                region = channel, slice(top, top + height), slice(left, left + width)
                candidate = best.clone()
                candidate[region] = rng.choice(bounds)[region]
                probabilities, remaining = query_model(candidate), remaining - 1
                error_count += max(probabilities) > probabilities[label]
                if probabilities[target] > score:
                    best, score = candidate, probabilities[target]
                    moves = (-height, 0), (height, 0), (0, -width), (0, width)
                    queue.extendleft(
                        (channel, top + row_offset, left + column_offset)
                        for row_offset, column_offset in moves
                    )
            if not remaining:
                break
    return error_count


@pytest.mark.parametrize(("originals", "queries"), [(28, 451), (1, 4501)])
def test_speed(
    compare: Compare, note: Note, subject: Subject, originals: int, queries: int
) -> None:
    model, inputs, labels = subject
    data, pixels = (inputs[:originals], labels[:originals]), NORMALIZATION.pixels(inputs)[0]
    with borrow_and_trace(model, inputs) as (borrowed, trace, _):
        fused = Executor(borrowed, trace)
    with torch.inference_mode():
        seconds = compare(
            lambda: generate.bet(model, data, queries=queries, targets=9, normalize=NORMALIZE),
            {
                f"{BASELINE_QUERIES} queries one at a time": lambda: run_sequential_bet(
                    model, pixels, BASELINE_QUERIES
                ),
                "the same on the fused model": lambda: run_sequential_bet(
                    fused, pixels, BASELINE_QUERIES
                ),
            },
            rounds=3,
        )
    query_rate = originals * queries / seconds.pop("dnnfl")
    rates = (
        f"{name}: {BASELINE_QUERIES / s:,.0f} ({query_rate * s / BASELINE_QUERIES:.1f}x)"
        for name, s in seconds.items()
    )
    note(f"queries a second from {originals}: {query_rate:,.0f}; {'; '.join(rates)}")


def format_metrics(findings: generate.Findings) -> str:
    return (
        f"{len(findings.searched)} originals, success {findings.success_rate:.1%}, Err-Num "
        f"{findings.err_num:,.1f}, Label-Num {findings.label_num:.2f}, "
        f"inactive {findings.inactive_rate}"
    )


def test_success_at_the_default_budget(note: Note, subject: Subject) -> None:
    """Stopping at an original's first error does not change the success rate."""
    model, inputs, labels = subject
    findings = generate.bet(model, (inputs[:300], labels[:300]), stop_after=1, normalize=NORMALIZE)
    query_counts = sorted(search.queries for search in findings.searched)
    note(
        f"BET: success for {findings.success_rate:.1%} of {len(query_counts)}; queries to the "
        f"first error: median {query_counts[len(query_counts) // 2]:,}, most {query_counts[-1]:,}"
    )
    assert findings.success_rate >= 0.99
    with torch.no_grad():
        assert (model(findings.inputs).argmax(1) != labels[findings.source]).all()


def count_random_wrong_labels(
    model: nn.Module, inputs: Tensor, labels: Tensor, queries: int, square_size: int
) -> list[int]:
    """Each original's distinct wrong labels, with every square of each channel moved by ±ε."""
    generator, counts = torch.Generator().manual_seed(0), []
    with borrow_and_trace(model, inputs) as (borrowed, trace, _):
        executor = Executor(borrowed, trace)
        for pixels, label in zip(NORMALIZATION.pixels(inputs), labels.tolist(), strict=True):
            predicted_labels = set()
            for rows in torch.arange(queries).split(250):
                bits = torch.randint(
                    2, (len(rows), 3, 32 // square_size, 32 // square_size), generator=generator
                )
                signs = F.interpolate(2.0 * bits - 1, 32)
                images = (pixels + EPSILON * signs).clamp(0, 1)
                predicted_labels.update(executor(NORMALIZATION.inputs(images)).argmax(1).tolist())
            counts.append(len(predicted_labels - {label}))
    return counts


@pytest.mark.parametrize(
    ("originals", "queries", "square_sizes"), [(20, 2000, (1, 2, 4, 8)), (4, QUERIES, (1,))]
)
def test_wrong_labels(
    note: Note, subject: Subject, originals: int, queries: int, square_sizes: tuple[int, ...]
) -> None:
    """At the default budget, the random baseline uses its best square size from the smaller one."""
    model, inputs, labels = subject
    data = inputs[:originals], labels[:originals]
    findings = generate.bet(model, data, queries=queries, normalize=NORMALIZE)
    note(f"BET, {queries:,} queries: {format_metrics(findings)}")
    for square_size in square_sizes:
        counts = count_random_wrong_labels(model, *data, queries, square_size)
        success, mean = sum(map(bool, counts)) / originals, sum(counts) / originals
        note(f"random squares of {square_size}: success {success:.1%}, Label-Num {mean:.2f}")
        assert findings.label_num > mean


@pytest.mark.parametrize("against", ["int8", "float16"])
def test_differential(note: Note, subject: Subject, against: str) -> None:
    model, inputs, labels = subject
    for objective in ("published", "boundary"):
        findings = generate.bet(
            model,
            (inputs, labels),
            against=against,
            objective=objective,
            count=8,
            queries=1000,
            targets=2,
            normalize=NORMALIZE,
        )
        note(f"against {against}, {objective}: {format_metrics(findings)}")


@pytest.mark.parametrize("against", [None, "int8"])
def test_deepxplore(note: Note, subject: Subject, against: str | None) -> None:
    model, inputs, labels = subject
    findings = generate.deepxplore(
        model, (inputs, labels), against=against, count=40, normalize=NORMALIZE
    )
    note(f"DeepXplore against {against or 'the labels'}: {format_metrics(findings)}")

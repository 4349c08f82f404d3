"""The combined loop's metrics: failures, duplicates, surprise and majority votes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dnnfl_fast.adequacy import surprise
from dnnfl_fast.generate.pixels import hash_inputs
from dnnfl_fast.generate.retraining import Examples, enable_label_checks
from dnnfl_fast.harness import Options, map_batches, open_harness
from dnnfl_fast.oracles.majority import NO_LABEL, Majority

_MAX_TRACE_COUNT = 10_000
_HASH_BATCH_SIZE = 64
_VOTE_BATCH_SIZE = 64
_MAX_SCORED_COUNT = 5000


@dataclass(frozen=True)
class OracleScore:
    """The majority vote scored against known labels. A ratio of zero counts is None."""

    inputs: int
    decided: int
    accuracy: float | None
    sensitivity: float | None
    """One-vs-rest and macro-averaged over the classes, as is `specificity`."""
    specificity: float | None


def find_failures(model: nn.Module, examples: Examples, options: Options) -> Tensor:
    """Return the mask of the `examples` that `model` misclassifies or scores as NaN."""
    with open_harness(model, examples.inputs, enable_label_checks(options)) as harness:
        executor = harness.create_executor([])
        best = map_batches(harness, lambda batch: executor(batch.inputs).max(1))
        scores, classes = map(torch.cat, zip(*best, strict=True))
    return (classes != examples.labels) | scores.isnan()


def compute_accuracy(failing: Tensor) -> float:
    return int((~failing).sum()) / len(failing)


def find_duplicates(examples: Examples, others: Sequence[Examples]) -> Tensor:
    """Return the mask of the inputs of `examples` that are bitwise equal to one in `others`."""

    def hash_examples(parts: Sequence[Examples]) -> Tensor:
        return torch.cat(
            [hash_inputs(rows) for part in parts for rows in part.inputs.split(_HASH_BATCH_SIZE)]
        )

    return torch.isin(hash_examples([examples]), hash_examples(others))


def find_new_surprise(
    model: nn.Module,
    train: Examples,
    suite: Examples,
    candidates: Examples,
    failing: Tensor,
    options: Options,
) -> tuple[Tensor, float]:
    """Return the mask of passing `candidates` that fill a new surprise bucket, and the total LSC.

    The scale of surprise depends on the weights, so the buckets span the observed range.
    """
    train_sample = train.inputs[:: -(-len(train.inputs) // _MAX_TRACE_COUNT)]
    train_traces, *others = (
        surprise.traces(model, inputs, **options)[:2]
        for inputs in (train_sample, suite.inputs, candidates.inputs)
    )
    estimator = surprise.LSA(*train_traces)
    scores = torch.cat([estimator.score(*traces) for traces in others])
    low, high = map(float, scores[scores.isfinite()].aminmax())
    lsc = surprise.Scale(low - 1e-6, high + 1e-6)
    old, new = lsc.compute_buckets(scores).split([len(suite.inputs), len(failing)])
    covered, is_new = {-1, *old.tolist(), *new[failing].tolist()}, []
    for bucket in new.tolist():
        is_new.append(bucket not in covered)
        covered.add(bucket)
    return torch.tensor(is_new, device=failing.device), (len(covered) - 1) / lsc.items


def label_by_majority(majority: Majority, inputs: Tensor, options: Options) -> Examples:
    """Return the `inputs` on which the voters have a majority, labeled with its class."""
    labels = _collect_votes(majority, inputs, options)
    return Examples(inputs, labels).select_rows(labels != NO_LABEL)


def score_oracle(majority: Majority, examples: Examples, options: Options) -> OracleScore:
    examples = examples.select_rows(
        slice(None, None, -(-len(examples.labels) // _MAX_SCORED_COUNT))
    )
    votes = _collect_votes(majority, examples.inputs, options)
    votes, labels = votes[votes != NO_LABEL], examples.labels[votes != NO_LABEL]
    classes = labels.unique()[:, None]
    predicted, actual = votes == classes, labels == classes

    def compute_mean(values: Tensor) -> float | None:
        return None if (value := values.double().nanmean()).isnan() else float(value)

    return OracleScore(
        len(examples.labels),
        len(labels),
        compute_mean(votes == labels),
        compute_mean((predicted & actual).sum(1) / actual.sum(1)),
        compute_mean((~predicted & ~actual).sum(1) / (~actual).sum(1)),
    )


def _collect_votes(majority: Majority, inputs: Tensor, options: Options) -> Tensor:
    parts = inputs.split(options.get("batch_size") or _VOTE_BATCH_SIZE) if len(inputs) else ()
    return torch.cat([inputs.new_empty(0, dtype=torch.int64), *map(majority.labels, parts)])

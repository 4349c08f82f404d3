"""Fit the constants of `dnnfl_fast/diagnosis/calibration.py`, and write that file.

DNNFL_DATA=... python -m benchmarks.calibration [--cross-validate]

The coefficients maximize the likelihood of the true locations, and of "no fault" for the healthy
models, under a normal prior. A limit is the largest value among the healthy models.
"""

import argparse
import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.calibration.measure import SEEDED_PLANS, Sample, load_samples
from dnnfl_fast.diagnosis import calibration
from dnnfl_fast.diagnosis.features import compute_features
from dnnfl_fast.diagnosis.nomination import compute_prior, is_pruned, measure_model_drift

PRIOR_PRECISION = 0.2
# Of each model's components, a fit sees this many with the highest scores, and as many at random.
_ROW_COUNT = 40
_EXCLUDED = -1e4
_TEMPLATE = '''"""Fitted constants. `python -m benchmarks.calibration` writes this file.

They come from {fault_count} faulty and {healthy_count} healthy models.
"""

COEFFICIENTS = {{
{coefficients}}}
"""The weight of each feature in a component's log-odds of being the fault."""
MAX_HEALTHY_PROBABILITY = {probability}
"""The largest probability of a fault that a healthy model gets."""
MAX_HEALTHY_DRIFT = {drift}
"""The largest median drift of a healthy model's normalizations, on shifted data too."""
'''


@dataclass(frozen=True, eq=False)
class Table:
    """One model's components, followed by a row of zeros for "no fault"."""

    sample: Sample
    layers: list[str]
    features: Tensor
    offsets: Tensor
    is_target: Tensor

    def compute_probabilities(self, coefficients: Tensor) -> Tensor:
        return (self.features @ coefficients + self.offsets).softmax(0)


def create_tables(samples: list[Sample]) -> tuple[list[str], list[Table]]:
    computed = [compute_features(sample.evidence) for sample in samples]
    keys = sorted({key for _, columns in computed for key in columns})
    tables = []
    for sample, (locations, columns) in zip(samples, computed, strict=True):
        features = torch.zeros(len(locations) + 1, len(keys))
        for key, column in columns.items():
            features[:-1, keys.index(key)] = column
        offsets = torch.tensor([compute_prior(sample.evidence)] * len(locations) + [0])
        targets = set(sample.locations)
        is_target = torch.tensor([*(each in targets for each in locations), not targets])
        tables.append(Table(sample, [name for name, _ in locations], features, offsets, is_target))
    return keys, tables


def subsample_rows(tables: list[Table], coefficients: Tensor) -> tuple[Tensor, ...]:
    """Keep the rows that matter most, and weight a random few to stand for the rest."""
    generator, parts = torch.Generator().manual_seed(0), []
    for table in tables:
        is_kept = table.is_target.clone()
        is_kept[table.compute_probabilities(coefficients).argsort()[-_ROW_COUNT:]] = True
        is_kept[-1], rate = True, min(1, _ROW_COUNT / len(is_kept))
        rows = is_kept | (torch.rand(len(is_kept), generator=generator) < rate)
        offsets = table.offsets - math.log(rate) * ~is_kept
        parts.append((table.features[rows], offsets[rows], table.is_target[rows]))
    columns = zip(zip(*parts, strict=True), (0, _EXCLUDED, False), strict=True)
    return tuple(pad_sequence(list(each), True, padding) for each, padding in columns)


def fit_coefficients(tables: list[Table], coefficients: Tensor, round_count: int = 14) -> Tensor:
    """Take Newton steps from `coefficients`, each on a fresh subsample, with step halving."""
    for _ in range(round_count):
        features, offsets, is_target = subsample_rows(tables, coefficients)
        posterior = (logits := features @ coefficients + offsets).softmax(1)
        target_posterior = logits.masked_fill(~is_target, _EXCLUDED).softmax(1)
        mean, target_mean = (
            (p[..., None] * features).sum(1) for p in (posterior, target_posterior)
        )
        gradient = (mean - target_mean).sum(0) + PRIOR_PRECISION * coefficients
        rows = features.flatten(0, 1)
        hessian = rows.T @ (rows * posterior.view(-1, 1)) - mean.T @ mean
        step = torch.linalg.solve(hessian + PRIOR_PRECISION * torch.eye(len(hessian)), gradient)
        trials = coefficients[:, None] - step[:, None] * 0.5 ** torch.arange(8)
        logits = features @ trials + offsets[..., None]
        losses = logits.logsumexp(1) - logits.masked_fill(
            ~is_target[..., None], _EXCLUDED
        ).logsumexp(1)
        coefficients = trials[
            :, (losses.sum(0) + PRIOR_PRECISION / 2 * trials.square().sum(0)).argmin()
        ]
    return coefficients


def print_hit_rates(tables: list[Table], coefficients: dict[str, Tensor]) -> None:
    """Print how often the fault is first before any trial. `coefficients` are by subject."""
    hits = defaultdict(list)
    for table in (table for table in tables if table.sample.locations):
        sample = table.sample
        best = int(table.compute_probabilities(coefficients[sample.subject])[:-1].argmax())
        is_hit = bool(table.is_target[best]) or (table.layers[best], ()) in sample.locations
        hits[sample.subject, "channel" if sample.locations[0][1] else "layer"].append(is_hit)
    for (subject, scope), flags in hits.items():
        print(f"| {subject} | {scope} | {sum(flags)} of {len(flags)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cross-validate", action="store_true", help="leave each subject out too")
    arguments = parser.parse_args()
    samples = [sample for plan, seed in SEEDED_PLANS for sample in load_samples(plan, seed)]
    keys, tables = create_tables(samples)
    coefficients = fit_coefficients(tables, torch.zeros(len(keys))).round(decimals=2)
    subjects = dict.fromkeys(sample.subject for sample in samples if sample.locations)
    print_hit_rates(tables, dict.fromkeys(subjects, coefficients))
    if arguments.cross_validate:
        print("With each subject left out of its fit:")
        others = {name: [t for t in tables if t.sample.subject != name] for name in subjects}
        print_hit_rates(tables, {n: fit_coefficients(others[n], coefficients, 4) for n in subjects})
    healthy = [table for table in tables if not table.sample.locations]
    dense = [table for table in healthy if not is_pruned(table.sample.evidence)]
    probability = max(1 - float(table.compute_probabilities(coefficients)[-1]) for table in dense)
    pairs = zip(keys, coefficients.tolist(), strict=True)
    Path(calibration.__file__).write_text(
        _TEMPLATE.format(
            fault_count=len(tables) - len(healthy),
            healthy_count=len(healthy),
            coefficients="".join(f'    "{key}": {value:.2f},\n' for key, value in pairs),
            probability=math.ceil(1000 * probability) / 1000,
            drift=math.ceil(100 * max(measure_model_drift(t.sample.evidence) for t in dense)) / 100,
        )
    )


if __name__ == "__main__":
    main()

"""Measure slices and their repair on planted triggers, beside their peers.

DNNFL_DATA=... python -m benchmarks.slices {planted,rare,healthy,shifted,cost,labels} [--held-out]
"""

import argparse
import json
import re
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from torch import Tensor, nn

import dnnfl_fast as dnnfl
from benchmarks.diagnosis import trained
from benchmarks.slices import subjects
from benchmarks.slices.subjects import Subject, load_images
from dnnfl_fast.diagnosis.slices import Slice, gates
from dnnfl_fast.diagnosis.slices.search import find_slices, start_input_log
from dnnfl_fast.graph import select_sites
from dnnfl_fast.graph.units import find_unit_groups, get_model_state
from dnnfl_fast.harness import accumulate, open_harness
from dnnfl_fast.harness.failures import FailureSampler
from dnnfl_fast.repairs.slices import FINE_TUNING, SliceRepairer, log_all_inputs
from dnnfl_fast.repairs.targets import TensorLocator

type Row = dict[str, Any]
_HEALTHY_SEED = 200
"""The limits were set on the models of seed 0."""


def create_data(subject: Subject, count: int, affected_count: int, part: str = "test") -> Any:
    """The first `affected_count` inputs have the trigger, and keep their labels."""
    images, labels = load_images(subject.dataset, part)
    pixels = images[:count] / 255
    if affected_count:
        pixels[:affected_count] = subject.add_trigger(pixels[:affected_count])
    return pixels, labels[:count]


@torch.no_grad()
def run_model(model: nn.Module, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scores, and the embeddings that the last layer reads."""
    head, embeddings = [m for m in model.modules() if isinstance(m, nn.Linear)][-1], []
    with head.register_forward_pre_hook(lambda _, inputs: embeddings.append(inputs[0])):
        scores = torch.cat([model(batch) for batch in pixels.split(100)])
    return scores, torch.cat(embeddings)


def scan_slices(model: nn.Module, data: Any, **options: Any) -> Sequence[Slice]:
    """The slices of `localize`, without the rest of the diagnosis."""
    with open_harness(model, data, options) as harness:
        log_all_inputs(harness)
        return find_slices(harness)


def score_members(indices: Sequence[int], affected_count: int) -> Row:
    hits = sum(index < affected_count for index in indices)
    return {
        "purity": round(hits / max(1, len(indices)), 3),
        "recall": round(hits / affected_count, 3),
    }


def score_first_slice(slices: Sequence[Slice], affected_count: int) -> Row:
    row = score_members(slices[0].indices if slices else (), affected_count)
    return row | {"confirmed": bool(slices and slices[0].confirmed)}


def cluster_embeddings(model: nn.Module, data: Any, affected_count: int) -> Row:
    """The best of many clusters, chosen with knowledge of the trigger: an upper bound.

    They come from k-means over the failures, and from activation clustering (Chen et al., 2018):
    2-means within each predicted class, on 10 principal components.
    """
    scores, embeddings = run_model(model, data[0])
    predicted = scores.argmax(1)
    failed = (predicted != data[1]).nonzero()[:, 0]
    jobs = [(failed, embeddings[failed].numpy(), k) for k in (2, 5, 10, 20) if k < len(failed)]
    for each in predicted.unique():
        if len(rows := (predicted == each).nonzero()[:, 0]) > 10:
            jobs.append((rows, PCA(10, random_state=0).fit_transform(embeddings[rows].numpy()), 2))
    results = []
    for rows, points, k in jobs:
        assignments = torch.tensor(KMeans(k, n_init=3, random_state=0).fit_predict(points))
        results += [
            score_members(rows[assignments == c].tolist(), affected_count) for c in range(k)
        ]
    best = max(results, key=lambda row: row["purity"] * row["recall"])
    return best | {"affected_that_fail": int((failed < affected_count).sum()) / affected_count}


def measure_repair(
    subject: Subject, model: nn.Module, data: Any, first: Slice, has_baseline: bool
) -> Row:
    """Attack success and clean accuracy on inputs that `data` does not hold."""
    images, labels = (each[len(data[0]) :] for each in load_images(subject.dataset, "test"))
    pixels, labels = images[-1000:] / 255, labels[-1000:]
    is_other = labels != subject.target
    triggered = subject.add_trigger(torch.cat([pixels[is_other][:500], pixels[~is_other]]))
    attack_count = len(triggered) - int((~is_other).sum())
    with open_harness(model, data, {}) as harness:

        def measure_weights(weights: Any) -> Row:
            clean, attacked = (
                gates.create_network(harness, each, weights).compute_outputs(weights).argmax(1)
                for each in (pixels, triggered)
            )
            rates = {
                "attack": attacked[:attack_count] == subject.target,
                "target_recall_with_trigger": attacked[attack_count:] == subject.target,
                "clean_as_target": clean[is_other] == subject.target,
                "accuracy": clean == labels,
            }
            return {name: round(100 * float(x.float().mean()), 1) for name, x in rates.items()}

        log_all_inputs(harness)
        locator = TensorLocator(model, find_unit_groups(model, harness.trace))
        dtypes = {tensor: tensor.dtype for tensor in get_model_state(model).values()}
        repairer = SliceRepairer(harness, locator, first, dtypes)
        result, weights = repairer.run(has_baselines=False)
        row = {"channels": len(first.suspects), "before": measure_weights({})}
        row |= {"repair": weights and measure_weights(weights), "summary": result.summary}
        if has_baseline:
            row["fine_tuning"] = measure_weights(repairer.train_weights(FINE_TUNING))
        return row


def measure_planted(selected: Sequence[Subject], has_baseline: bool) -> Iterator[Row]:
    """5% of 1,000 inputs are affected; for ImageNet, of 800."""
    for subject in selected:
        count = 800 if subject.dataset == "imagenet" else 1000
        model, data = subject.load_model(), create_data(subject, count, count // 20)
        result = dnnfl.localize(model, data, pictures=False)
        row = {"subject": subject.name, "verdict": result.verdict, "blamed": result.is_from_slice}
        row |= score_first_slice(result.slices, count // 20)
        yield row | {
            "k-means": cluster_embeddings(model, data, count // 20),
            "summary": result.summary,
        }
        if result.is_from_slice:
            yield {"subject": subject.name} | measure_repair(
                subject, model, data, result.slices[0], has_baseline
            )


def measure_rare(selected: Sequence[Subject], count: int) -> Iterator[Row]:
    """1% of `count` inputs are affected, and at most 50."""
    for subject in selected:
        part, affected_count = "train" if count > 10_000 else "test", min(50, count // 100)
        model, data = subject.load_model(), create_data(subject, count, affected_count, part)
        row = {"subject": subject.name, "inputs": len(data[0]), "affected": affected_count}
        row |= score_first_slice(scan_slices(model, data), affected_count)
        yield row | {"k-means": cluster_embeddings(model, data, affected_count)}


def iterate_healthy_models(pattern: str) -> Iterator[tuple[str, nn.Module, Any]]:
    """Models without a trigger, and those with a backdoor on data that lacks it."""
    for name in filter(re.compile(pattern).search, trained.ARCHITECTURES):
        inputs, labels = trained.load_dataset(name.partition("-")[0], "test")
        yield name, trained.load_trained_model(name, _HEALTHY_SEED), (inputs[:5000], labels[:5000])
    for subject in [Subject("cifar", "resnet20"), *subjects.HELD_OUT]:
        if subject.trigger not in subjects.SHORTCUTS and re.search(pattern, subject.name):
            images, labels = load_images(subject.dataset, "test")
            yield subject.name, subject.load_model(), (images[:3000] / 255, labels[:3000])


def measure_healthy(pattern: str) -> Iterator[Row]:
    for name, model, (inputs, labels) in iterate_healthy_models(pattern):
        runs = {"labels": (inputs, labels), "labels, few": (inputs[:500], labels[:500])}
        options = {"normalize": (subjects.MEAN.flatten().tolist(), subjects.STD.flatten().tolist())}
        for run, data in (runs | {"relations": inputs[:500]}).items():
            slices = scan_slices(model, data, **options if inputs.min() < 0 else {})
            clusters = [s.summary for s in slices if s.kind == "cluster"]
            confirmed_count = sum(each.confirmed for each in slices)
            yield {"subject": name, "run": run, "confirmed": confirmed_count, "clusters": clusters}


def measure_shifted(pattern: str) -> Iterator[Row]:
    """10% of 600 inputs of a healthy model are changed by each of `subjects.SHIFTS`."""
    for name, model, (inputs, labels) in iterate_healthy_models(pattern):
        mean, deviation = (subjects.MEAN, subjects.STD) if inputs.min() < 0 else (0, 1)
        row: Row = {"subject": name, "listed": [], "tried": [], "confirmed": []}
        for shift, change in subjects.SHIFTS.items():
            torch.manual_seed(0)
            changed = (change(inputs[:60] * deviation + mean).clamp(0, 1) - mean) / deviation
            slices = scan_slices(model, (torch.cat([changed, inputs[60:600]]), labels[:600]))
            row["listed"] += [shift] * any(each.kind == "cluster" for each in slices)
            row["tried"] += [shift] * any(each.trial for each in slices)
            row["confirmed"] += [shift] * any(each.confirmed for each in slices)
        yield row


def measure_cost(pattern: str) -> Iterator[Row]:
    """Process time of the pass that `localize` makes, with and without the log and the search."""

    def time_pass(model: nn.Module, data: Any, has_slices: bool) -> tuple[float, float]:
        with open_harness(model, data, {}) as harness:
            start, sites = time.process_time(), select_sites(model, harness.trace, None)
            harness.failure_sampler = FailureSampler(keep=True)
            if has_slices:
                start_input_log(harness, sites)
            accumulate(harness, sites, dnnfl.Spectrum("channel"))
            collected = time.process_time()
            if has_slices:
                find_slices(harness)
            return collected - start, time.process_time() - start

    for name, model, data in iterate_healthy_models(pattern):
        rounds = [(*time_pass(model, data, False), *time_pass(model, data, True)) for _ in range(5)]
        base, _, logged, searched = map(statistics.median, zip(*rounds, strict=True))
        row = {"subject": name, "seconds": round(base, 3), "log": round(logged / base - 1, 3)}
        yield row | {"log and search": round(searched / base - 1, 3)}


def measure_labels(selected: Sequence[Subject]) -> Iterator[Row]:
    """5% of 2,000 labels are replaced at random, without and with 5% of triggered inputs."""
    from cleanlab.filter import find_label_issues

    for subject in selected:
        model = subject.load_model()
        for affected_count in (0, 100):
            pixels, labels = create_data(subject, 2000, affected_count)
            offsets = torch.randint(1, 10, (100,), generator=torch.Generator().manual_seed(0))
            labels = torch.cat([labels[:1900], (labels[1900:] + offsets) % 10])
            probabilities = run_model(model, pixels)[0].double().softmax(1).numpy()
            inputs = dnnfl.localize(model, (pixels, labels), pictures=False).inputs
            lists = {
                "dnnfl": [issue.position for issue in inputs.list_label_issues()],
                "cleanlab": find_label_issues(
                    labels.numpy(),
                    probabilities,
                    return_indices_ranked_by="self_confidence",
                    n_jobs=1,
                ).tolist(),
            }
            yield {"subject": subject.name, "affected": affected_count} | {
                name: {
                    "listed": len(indices),
                    "wrong": sum(index >= 1900 for index in indices),
                    "wrong_in_first_50": sum(index >= 1900 for index in indices[:50]),
                }
                for name, indices in lists.items()
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "measurement", choices=["planted", "rare", "healthy", "shifted", "cost", "labels"]
    )
    parser.add_argument("--held-out", action="store_true")
    parser.add_argument("--subjects", default="", help="a regular expression")
    parser.add_argument("--inputs", type=int, default=3000, help="for rare")
    parser.add_argument("--no-fine-tuning", action="store_true", help="for planted")
    arguments = parser.parse_args()
    pattern, candidates = arguments.subjects, subjects.DEVELOPMENT
    candidates = subjects.HELD_OUT if arguments.held_out else candidates
    selected = [subject for subject in candidates if re.search(pattern, subject.name)]
    rows = {
        "planted": measure_planted(selected, not arguments.no_fine_tuning),
        "rare": measure_rare(selected, arguments.inputs),
        "healthy": measure_healthy(pattern),
        "shifted": measure_shifted(pattern),
        "cost": measure_cost(pattern),
        "labels": measure_labels(selected),
    }
    for row in rows[arguments.measurement]:
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()

"""Critical decision paths: their speed, and the studies of Xie et al. (2022)."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import Tensor, nn

from benchmarks import baselines, sadl
from benchmarks.conftest import Compare
from dnnfl_fast import adequacy, evaluation
from dnnfl_fast.adequacy import paths
from dnnfl_fast.adequacy.session import open_session
from dnnfl_fast.evaluation.cifar import read_cifar
from dnnfl_fast.harness import disable_oracles, map_batches, open_harness

TRAIN_COUNT, POOL_COUNT, MASKED_COUNT, SUITE_COUNT = 10_000, 5000, 2000, 200
Note = Callable[[str], None]


def compute_zennit_relevance(model: nn.Module, inputs: Tensor, batch: int) -> list[Tensor]:
    """At every ReLU: batched, channels last, with frozen weights, and no rule for the stem."""
    from zennit import layer, rules, torchvision
    from zennit.composites import LayerMapComposite, MixedComposite, NameMapComposite

    stem = next(name for name, module in model.named_modules() if isinstance(module, nn.Conv2d))
    by_type = LayerMapComposite(
        [
            ((nn.Conv2d, nn.Linear), rules.AlphaBeta(1.5, 0.5, zero_params="bias")),
            ((nn.ReLU, nn.BatchNorm2d), rules.Pass()),
            ((layer.Sum, nn.AdaptiveAvgPool2d), rules.Norm()),
        ]
    )
    composite = MixedComposite(
        [NameMapComposite([([stem], rules.Pass())]), by_type],
        [torchvision.ResNetBottleneckCanonizer()],
    )
    outputs: list[Tensor] = []
    result = []
    with composite.context(model):
        relus = [module for module in model.modules() if isinstance(module, nn.ReLU)]
        hooks = [
            r.register_forward_hook(lambda _, __, output: outputs.append(output)) for r in relus
        ]
        for part in inputs.split(batch):
            outputs.clear()
            logits = model(part.contiguous(memory_format=torch.channels_last).requires_grad_())
            max_logits, predictions = logits.detach().max(1, keepdim=True)
            initial_relevance = torch.zeros_like(logits).scatter_(1, predictions, max_logits)
            relevance = torch.autograd.grad(logits, outputs, initial_relevance)
            result.append(torch.cat([r.sum((2, 3)) if r.ndim > 2 else r for r in relevance], 1))
        for hook in hooks:
            hook.remove()
    return result


@pytest.mark.parametrize(("name", "count", "batch"), [("sadl1", 1024, 32), ("resnet50", 16, 2)])
def test_speed(compare: Compare, real_data: Path, name: str, count: int, batch: int) -> None:
    pytest.importorskip("zennit")
    if name == "sadl1":
        model, inputs = (
            sadl.load_trained_model(real_data),
            sadl.load_digits(real_data, "test")[0][:count],
        )
    else:
        model, inputs = baselines.build_random_model(name)[0], torch.randn(count, 3, 224, 224)
    model.requires_grad_(False).to(memory_format=torch.channels_last)
    for module in model.modules():
        module.inplace = False
    baseline_runs = {
        "zennit": lambda: compute_zennit_relevance(model, inputs, batch),
        "forward pass": lambda: [model(part) for part in inputs.split(batch)],
    }
    compare(lambda: paths.critical_paths(model, inputs), baseline_runs, rounds=2, item_count=count)


class Study(NamedTuple):
    name: str
    model: nn.Module
    test: tuple[Tensor, Tensor]
    abstraction: paths.Abstraction
    criteria: list[adequacy.Criterion]
    profile: adequacy.Profile


@pytest.fixture(scope="module", params=["mnist", "cifar"])
def study(request: pytest.FixtureRequest, real_data: Path) -> Study:
    """With the paper's settings for SADL-1 and, since it has none for a ResNet, for SADL-2."""
    if request.param == "mnist":
        model, settings = sadl.load_trained_model(real_data), {}
        sets = [sadl.load_digits(real_data, part) for part in ("train", "test")]
    else:
        model = evaluation.load_preset("resnet20", real_data).model
        settings = {"alpha": 0.7, "beta": 0.9, "clusters": 7}
        sets = [read_cifar(real_data / "cifar10.tar.xz", part) for part in ("train", "test")]
    generator = torch.Generator().manual_seed(0)
    samples = []
    for (inputs, labels), count in zip(sets, (TRAIN_COUNT, POOL_COUNT), strict=True):
        rows = torch.randperm(len(inputs), generator=generator)[:count]
        samples.append((inputs[rows], labels[rows]))
    criteria = [
        adequacy.SNPC(**settings),
        adequacy.ANPC(**settings),
        adequacy.LSC(),
        adequacy.DSC(),
    ]
    profile = adequacy.fit(model, samples[0], criteria=criteria)
    abstraction = paths.Abstraction.from_tensors(profile.parts[criteria[0].profile_part])
    return Study(request.param, model, samples[1], abstraction, criteria, profile)


def test_masking(study: Study, note: Note) -> None:
    """Compare masking each path with masking as many random neurons of each layer."""
    inputs = study.test[0][:MASKED_COUNT]
    generator = torch.Generator().manual_seed(0)
    with open_harness(study.model, inputs, disable_oracles({})) as harness:
        reader = paths.PathReader(harness)
        result, widths = reader(inputs), list(reader.layers.values())
        accuracy = (result.predictions == study.test[1][:MASKED_COUNT]).float().mean()
        note(f"{study.name}: accuracy {accuracy:.1%}")

        def format_change_rates(path: Tensor) -> str:
            changed = (reader.predict(inputs, kept) != result.predictions for kept in (~path, path))
            return "Inc.C {:.1%}, Inc.NC {:.1%}".format(*(c.float().mean() for c in changed))

        for alpha in (0.7, 0.8, 0.9, 1):
            path = paths.critical.select_critical_neurons(result.relevance, widths, alpha)
            layers = path.split(widths, 1)
            orders = (torch.rand(mask.shape, generator=generator).argsort(1) for mask in layers)
            random = torch.cat(
                [mask.gather(1, order) for mask, order in zip(layers, orders, strict=True)], 1
            )
            width = np.mean([mask.float().mean() for mask in layers])
            similarities = paths.critical.compute_jaccard(path, path, widths).fill_diagonal_(
                torch.nan
            )
            is_same_class = result.predictions[:, None] == result.predictions
            note(
                f"  alpha {alpha}: width {width:.1%}, {format_change_rates(path)}; "
                f"random {format_change_rates(random)}; "
                f"similarity {similarities[is_same_class].nanmean():.3f} within, "
                f"{similarities[~is_same_class].mean():.3f} between"
            )
    masked = paths.masking_inconsistency(study.model, inputs, abstraction=study.abstraction)
    note(f"  abstract: width {masked.width:.1%}, Inc.C {masked.path:.1%}, Inc.NC {masked.rest:.1%}")
    assert masked.path > masked.rest


def test_impartiality(study: Study, note: Note) -> None:
    """Pearson's r over suites whose mixes of labels run from one class to even."""
    model, (inputs, labels) = study.model, study.test
    options = {"batch_size": POOL_COUNT}
    with open_session(model, inputs, study.criteria, study.profile, None, options) as session:
        (batch_activations,) = map_batches(session.harness, session.reader)
        hits = {
            c.key.upper(): c.bind(session.context).compute_marks(batch_activations).data
            for c in study.criteria
        }
    (result,) = batch_activations.cache.values()
    out_of_range = (f"{name} {(hits[name] < 0).float().mean():.1%}" for name in ("LSC", "DSC"))
    note(f"{study.name}: out of range: {', '.join(out_of_range)}")
    profile, widths = adequacy.Profile(), study.abstraction.widths

    def split_by_layer(activations: Tensor) -> dict[str, Tensor]:
        return dict(zip(study.abstraction.layers, activations.split(widths, 1), strict=True))

    profile.update(split_by_layer(study.abstraction.member_activations))
    random = np.random.default_rng(0)
    for size in (100, 500):
        impartialities, covered = [], []
        for concentration in np.geomspace(0.05, 10, SUITE_COUNT):
            weights = (random.dirichlet([concentration] * 10) + 1e-9)[labels.numpy()]
            rows = random.choice(len(labels), size, replace=False, p=weights / weights.sum())
            impartialities.append(paths.impartiality(result.predictions[rows], 10))
            neurons = adequacy.Coverage(["nc:0.5", "kmnc", "nbc"], profile)
            neurons.update(split_by_layer(result.activations[rows]))
            counts = {name: int((ids[rows].unique() >= 0).sum()) for name, ids in hits.items()}
            covered.append(counts | {name: neurons[name].share for name in neurons.criteria})
        r = {
            name: np.corrcoef(impartialities, [c[name] for c in covered])[0, 1]
            for name in covered[0]
        }
        note(f"  {size} tests: " + ", ".join(f"{name} {value:.3f}" for name, value in r.items()))
        assert r["SNPC"] > 0

"""The neuron criteria and CAM on ResNet50, and the study of which order finds errors first."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import Tensor, nn

from benchmarks import baselines, sadl
from benchmarks.conftest import Compare
from dnnfl_fast import adequacy, kernels, load_model
from dnnfl_fast.adequacy import orders
from dnnfl_fast.adequacy.session import open_session
from dnnfl_fast.data import Batch
from dnnfl_fast.evaluation import cifar, presets
from dnnfl_fast.harness import disable_oracles, open_harness

BATCH_SIZE = 16
NEURON_CRITERIA = ["nc", "kmnc", "nbc", "snac", "tknc"]
LAYERS = {"blocks": None, "every convolution": nn.BatchNorm2d}
"""15,104 and 26,560 channels."""
Note = Callable[[str], None]


@pytest.mark.parametrize("layers", LAYERS)
def test_beside_the_forward_pass(compare: Compare, layers: str) -> None:
    """Per input and without set-up, against the executor with no observed sites."""
    model, size = baselines.build_random_model("resnet50")
    train, inputs = torch.randn(2, BATCH_SIZE, 3, size, size)
    profile = adequacy.fit(model, train, layers=LAYERS[layers])
    coverage, batch = (
        adequacy.Coverage(NEURON_CRITERIA, profile),
        Batch(inputs).with_positions(range(BATCH_SIZE)),
    )
    with open_session(
        model, inputs, list(coverage.criteria.values()), profile, None, {}
    ) as session:
        bound_criteria, executor = (
            coverage.bind_criteria(session.schema, session.context),
            session.harness.create_executor([]),
        )

        def mark_batch() -> None:
            activations = session.reader(batch)
            coverage.add_marks(
                {name: bound.compute_marks(activations) for name, bound in bound_criteria.items()}
            )

        compare(
            mark_batch, {"forward alone": lambda: executor(inputs)}, rounds=9, item_count=BATCH_SIZE
        )


def create_block_outputs(rows: int, layout: torch.memory_format) -> dict[str, Tensor]:
    model, size = baselines.build_random_model("resnet50")
    sites = baselines.select_default_sites(model, torch.randn(2, 3, size, size))
    return {s.name: torch.randn(rows, *s.shape).contiguous(memory_format=layout) for s in sites}


@pytest.mark.parametrize("layout", ["contiguous_format", "channels_last"])
def test_beside_one_read(compare: Compare, layout: str) -> None:
    activations = create_block_outputs(BATCH_SIZE, getattr(torch, layout))
    profile = adequacy.Profile()
    profile.update(activations)
    baseline_runs = {"one read": lambda: [tensor.sum() for tensor in activations.values()]}
    subject = partial(adequacy.Coverage(NEURON_CRITERIA, profile).update, activations)
    compare(subject, baseline_runs, rounds=15, item_count=BATCH_SIZE)


@pytest.mark.parametrize("name", NEURON_CRITERIA)
@pytest.mark.parametrize(("unit", "rows"), [("channel", 256), ("element", 8)])
def test_beside_dnn_tip(compare: Compare, name: str, unit: str, rows: int) -> None:
    """From the same arrays of the 16 blocks' neurons to the covered set. KMNC has 10 sections."""
    tip = pytest.importorskip("dnn_tip.neuron_coverage")
    sizes = {
        layer: tensor.shape[1] if unit == "channel" else tensor.numel()
        for layer, tensor in create_block_outputs(1, torch.contiguous_format).items()
    }
    train, test = ({k: torch.randn(rows, n) for k, n in sizes.items()} for _ in range(2))
    profile = adequacy.Profile()
    profile.update(train)
    low, high, deviation = (
        [f(t.numpy(), 0) for t in train.values()] for f in (np.min, np.max, np.std)
    )
    criterion = {
        "nc": partial(tip.NAC, 0),
        "kmnc": partial(tip.KMNC, low, high, 10),
        "nbc": partial(tip.NBC, low, high, deviation, 0),
        "snac": partial(tip.SNAC, high, deviation, 0),
        "tknc": partial(tip.TKNC, 1),
    }[name]()
    arrays = [tensor.numpy() for tensor in test.values()]
    subject = adequacy.Coverage("kmnc:10" if name == "kmnc" else name, profile)
    baseline_runs = {"dnn-tip": lambda: criterion(arrays)[1].any(0)}
    compare(
        partial(subject.update, test),
        baseline_runs,
        rounds=3 if name in ("kmnc", "tknc") else 9,
        item_count=rows,
    )


@pytest.fixture(scope="module")
def channel_means(real_data: Path) -> tuple[Tensor, float]:
    """ResNet50's 26,560 channel means for 100 images, and the forward pass's seconds per input."""
    model = load_model("resnet50")
    with open_harness(model, real_data / "imagenet500", disable_oracles({})) as harness:
        sample = harness.source.sample(100, harness.check)
        inputs, executor = (
            torch.cat([b.decode_pixels().inputs for b in sample]),
            harness.create_executor([]),
        )
        executor(inputs[:BATCH_SIZE])
        start = time.perf_counter()
        executor(inputs[:BATCH_SIZE])
        seconds = (time.perf_counter() - start) / BATCH_SIZE
    return adequacy.traces(model, inputs, layers=nn.BatchNorm2d).values, seconds


def generate_blends(values: Tensor, count: int) -> Iterator[Tensor]:
    """Yield `count` random combinations of three rows, with the mean and covariance of `values`."""
    mean = values.mean(0)
    for _ in range(count // 250):
        rows = torch.rand(250, len(values)).argsort(1)[:, :3]
        weights = nn.functional.normalize(torch.randn(250, 3))
        yield nn.functional.embedding_bag(
            rows, values - mean, per_sample_weights=weights, mode="sum"
        ).add_(mean)


@pytest.mark.parametrize("name", NEURON_CRITERIA)
def test_cam_over_50_000_inputs(note: Note, channel_means: tuple[Tensor, float], name: str) -> None:
    values, forward_seconds = channel_means
    torch.manual_seed(0)
    ranges = torch.stack(
        [torch.stack([v.amin(0), v.amax(0)]) for v in generate_blends(values, 5000)]
    )
    low, high = ranges[:, 0].amin(0), ranges[:, 1].amax(0)
    widths = [
        m.num_features for m in load_model("resnet50").modules() if isinstance(m, nn.BatchNorm2d)
    ]
    compute_marks = {
        "nc": partial(kernels.mark_exceeding, high=torch.zeros_like(high)),
        "kmnc": partial(kernels.mark_sections, low=low, high=high, count=1000),
        "nbc": partial(kernels.mark_exceeding, high=high, low=low),
        "snac": partial(kernels.mark_exceeding, high=high),
        "tknc": partial(kernels.mark_top_neurons, count=1),
    }[name]
    template = compute_marks(kernels.Values(values.split(widths, 1)))
    marks = template._replace(data=template.data.new_empty(50_000, template.data.shape[1]))
    for rows, batch in zip(marks.data.split(250), generate_blends(values, 50_000), strict=True):
        rows.copy_(compute_marks(kernels.Values(batch.split(widths, 1))).data)
    start = time.perf_counter()
    _, gains = orders.compute_greedy_order(marks)
    seconds = time.perf_counter() - start
    note(
        f"CAM with {name}: {seconds:.3g} s, {seconds / (50_000 * forward_seconds):.3%} of the "
        f"forward passes ({1e3 * forward_seconds:.1f} ms each); "
        f"{int((gains > 0).sum()):,} inputs add items"
    )


@pytest.mark.parametrize("name", ["mnist", "cifar10"])
@pytest.mark.parametrize("cost", ["one_pass", "more_passes"])
def test_study_of_orders(note: Note, real_data: Path, name: str, cost: str) -> None:
    """APFD on the 10,000 test images, with 20,000 training images."""
    if name == "mnist":
        model = sadl.load_trained_model(real_data)
        train, test = (sadl.load_digits(real_data, part) for part in ("train", "test"))
    else:
        model = presets.load_resnet20(real_data / "cifar10-resnet20.th")
        train, test = (cifar.read_cifar(real_data / "cifar10.tar.xz", p) for p in ("train", "test"))
    # The CIFAR files are sorted by class, which would decide every tie.
    shuffled = torch.randperm(10_000, generator=torch.Generator().manual_seed(0))
    train, test = tuple(t[:20_000] for t in train), tuple(t[shuffled] for t in test)
    methods, criteria = ["lcr"], ["snpc", "anpc", "anpc:upper=2"]
    if cost == "one_pass":
        methods = ["deepgini", "dsa", "lsa", "random"]
        criteria = ["nc", "nc:0.75", "kmnc", "nbc", "nbc:0.5", "snac", "snac:0.5", "tknc", "dsc"]
        criteria += ["lsc", f"lsc:{2000 if name == 'mnist' else 100},lower=0"]
    methods += [f"{strategy}-{criterion}" for criterion in criteria for strategy in ("cam", "ctm")]
    count = 25 if "lcr" in methods else None
    result = adequacy.prioritize(model, test, method=methods, train=train, count=count)
    error_count = int(result.failed.sum())
    note(f"{name}: {error_count} errors, so the best APFD is {1 - error_count / 20_000:.3f}")
    for method, ranking in result.rankings.items():
        early_fraction = int(result.failed[ranking.order[:1000]].sum()) / error_count
        note(
            f"{name} {method}: APFD {ranking.apfd:.3f}, "
            f"{early_fraction:.1%} of errors in the first tenth"
        )
    if cost == "one_pass":
        coverage = adequacy.coverage(model, test, criteria=criteria[-2:], train=result.profile)
        for criterion in criteria[-2:]:
            note(
                f"{name} {criterion}: {coverage[criterion].share:.1%}; {coverage.notes[criterion]}"
            )

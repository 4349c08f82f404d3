"""Mutants, Integrated Gradients and a diagnosis on a GPU, in float16, with random weights.

Every time is that of a whole call, set-up included. `-k resnet50` selects one model.
"""

import copy
import functools
import time
from collections.abc import Callable

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import dnnfl_fast as dnnfl
from benchmarks.baselines import PAPER_MODELS, build_random_model
from benchmarks.conftest import Compare
from dnnfl_fast import models
from dnnfl_fast.runtime import Executor

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"),
    pytest.mark.parametrize("name", PAPER_MODELS),
]
DEVICE = torch.device("cuda")
DTYPE = torch.float16
BATCH_SIZE = 256
MUTANT_COUNT = 100
MUTANT_INPUT_COUNT = 512
ATTRIBUTION_INPUT_COUNT = 64
STEP_COUNT = 50
CAPTUM_BATCH_SIZES = (64, 128, 256, 512)
DIAGNOSIS_INPUT_COUNT = 50_000
FAULTY_LAYERS = {
    "resnet50": "layer2.1.conv2",
    "vgg16": "features.12",
    "inception_v3": "Conv2d_4a_3x3.conv",
}
FAULTY_CHANNEL = 5
Note = Callable[[str], None]


def make_inputs(count: int, size: int) -> Tensor:
    """Noise over a smooth pattern. White noise alone gives every input the same features."""
    inputs = torch.empty(count, 3, size, size, device=DEVICE, dtype=DTYPE)
    for batch in inputs.split(BATCH_SIZE):
        pattern = torch.randn(len(batch), 3, 4, 4, device=DEVICE)
        batch.normal_(0, 0.3).add_(F.interpolate(pattern, size, mode="bilinear"))
    return inputs


@functools.cache
@torch.no_grad()
def build_model(name: str) -> tuple[nn.Module, int]:
    """With normalization statistics that fit `make_inputs`, and predictions that vary."""
    model, size = build_random_model(name)
    inputs = make_inputs(BATCH_SIZE, size).float()
    model.to(DEVICE).requires_grad_(False).train()(inputs)
    head = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
    head.bias -= model.eval()(inputs).mean(0)
    return model.to(DTYPE), size


@torch.no_grad()
def predict_labels(model: nn.Module, inputs: Tensor) -> Tensor:
    return torch.cat([model(batch).argmax(1) for batch in inputs.split(BATCH_SIZE)])


def copy_to_channels_last(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model).to(memory_format=torch.channels_last)


def measure_seconds(function: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    function()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def test_mutants(compare: Compare, note: Note, name: str) -> None:
    """A mutant's forward pass costs what the original's does; creating it is not timed."""
    model, size = build_model(name)
    inputs, channels_last = make_inputs(MUTANT_INPUT_COUNT, size), copy_to_channels_last(model)
    mutants = dnnfl.mutation.sample(model, inputs, MUTANT_COUNT, seed=1)
    results: list[Tensor] = []
    with models.borrowed(copy.deepcopy(model)) as borrowed:
        executor = Executor(borrowed, models.trace(borrowed, inputs[:2]))
        seconds = compare(
            lambda: results.append(dnnfl.mutation.predict(model, mutants, inputs)),
            {
                "one stock pass": lambda: predict_labels(model, inputs),
                "one channels-last pass": lambda: predict_labels(channels_last, inputs),
                "one fused pass": lambda: predict_labels(executor, inputs),
            },
            rounds=2,
        )
    per_mutant = seconds.pop("dnnfl") / MUTANT_COUNT
    ratios = ", ".join(f"{key} {value / per_mutant:.1f}x" for key, value in seconds.items())
    expected = torch.stack([predict_labels(mutant.apply(model), inputs) for mutant in mutants[:6]])
    agreement = float((results[-1][:6] == expected).float().mean())
    note(
        f"  per mutant {1e3 * per_mutant:.3g} ms: {ratios} (target 5x); runner: "
        f"{executor.fallback_reason or 'fused'}; {agreement:.1%} of labels match mutated copies"
    )
    # With random weights, the two highest of 1,000 logits are often within float16's rounding.
    assert agreement > 0.8


def test_integrated_gradients(compare: Compare, note: Note, name: str) -> None:
    """Times are per image. Captum gets its fastest batch size in each memory format."""
    captum = pytest.importorskip("captum.attr")
    model, size = build_model(name)
    inputs = make_inputs(ATTRIBUTION_INPUT_COUNT, size)
    targets = predict_labels(model, inputs)
    results: dict[str, Tensor] = {}

    def run_captum(network: nn.Module, batch_size: int, step_count: int = STEP_COUNT) -> None:
        results["captum"] = captum.IntegratedGradients(network).attribute(
            inputs, target=targets, n_steps=step_count, internal_batch_size=batch_size
        )

    def time_captum(network: nn.Module, batch_size: int) -> float:
        step_count = max(CAPTUM_BATCH_SIZES) // len(inputs)
        trial = functools.partial(run_captum, network, batch_size, step_count)
        return min(measure_seconds(trial) for _ in range(2))

    def run_dnnfl() -> None:
        results["dnnfl"] = dnnfl.integrated_gradients(model, inputs, targets, STEP_COUNT)

    baselines = {}
    for layout, network in (("stock", model), ("channels-last", copy_to_channels_last(model))):
        batch_size = min(CAPTUM_BATCH_SIZES, key=functools.partial(time_captum, network))
        label = f"Captum {layout} at batch {batch_size}"
        baselines[label] = functools.partial(run_captum, network, batch_size)
    compare(run_dnnfl, baselines, rounds=2, item_count=len(inputs))
    actual, expected = results["dnnfl"].double(), results["captum"].double()
    error = float((actual - expected).norm() / expected.norm())
    runner = dnnfl.attribute(model, inputs, targets, 1).runner
    note(f"  target 2x; {error:.1%} from Captum; runner: {runner}")
    assert error < 0.25


def test_localize(note: Note, name: str) -> None:
    """The labels are the healthy model's predictions; one channel's weights are scaled by 30."""
    model, size = build_model(name)
    inputs = make_inputs(DIAGNOSIS_INPUT_COUNT, size)
    labels = predict_labels(copy_to_channels_last(model), inputs)
    faulty = copy.deepcopy(model)
    faulty.get_submodule(FAULTY_LAYERS[name]).weight[FAULTY_CHANNEL] *= 30
    results: list[dnnfl.Localization] = []
    cold_seconds, warm_seconds = (
        measure_seconds(lambda: results.append(dnnfl.localize(faulty, (inputs, labels))))
        for _ in range(2)
    )
    result = results[-1]
    suspects = [(suspect.layer, suspect.index) for suspect in result.suspects[:1]]
    note(
        f"localize {name}, {len(inputs):,} inputs: {cold_seconds:.1f} s, "
        f"then {warm_seconds:.1f} s (target 15);"
        f" {result.failed:,} failed; {result.verdict} at {suspects}, injected at "
        f"{FAULTY_LAYERS[name]} channel {FAULTY_CHANNEL}; runner: {result.notes['runner']}"
    )
    assert result.passed + result.failed == len(inputs)

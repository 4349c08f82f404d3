"""What a comparison costs, and how often it finds one fault among layers that all differ."""

import copy
import multiprocessing
import os
import resource
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import pytest
import torch
import transformers
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models.resnet import BasicBlock

import dnnfl_fast as dnnfl
from dnnfl_fast import models
from dnnfl_fast.diagnosis import auto
from dnnfl_fast.diagnosis.findings import Finding
from dnnfl_fast.diagnosis.reference import comparison
from dnnfl_fast.diagnosis.sampling import sample_cases
from dnnfl_fast.evaluation import CAUSES, load_preset
from dnnfl_fast.evaluation.causes import sample_real_causes
from dnnfl_fast.harness import open_harness
from dnnfl_fast.mutation import units_of
from dnnfl_fast.mutation.tracing import borrow_and_trace

SEED = int(os.environ.get("DNNFL_SEED", "1"))
LAYER_WIDE_CAUSES = [
    name
    for name, cause in CAUSES.items()
    if (cause.scope, cause.verdict) == ("layer", "localized") and name != "float16-overflow"
]
Note = Callable[[str], None]


def round_weights(model: nn.Module) -> nn.Module:
    """Copy the model with 8-bit weights, so that every layer differs from the reference."""
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.Linear | transformers.Conv1D):
            step = module.weight.data.abs().max() / 127
            module.weight.data.div_(step).round_().mul_(step)
    return model


def load_imagenet_inputs(model: nn.Module, data_directory: Path, count: int) -> Tensor:
    with open_harness(model, data_directory / "imagenet500", {}) as harness:
        return torch.cat(
            [b.decode_pixels().inputs for b in harness.source.sample(count, harness.check)]
        )


def list_module_names(model: nn.Module, inputs: Tensor, layer: str) -> list[str | None]:
    """The layer and its normalization, which is the module at fault if its epsilon changes."""
    with borrow_and_trace(model, inputs[:2]) as (borrowed, trace, _):
        return [layer, units_of(borrowed, trace)[layer].norm]


def run_comparison(model: nn.Module, reference: nn.Module, inputs: Tensor) -> Finding | None:
    with open_harness(model, inputs, {"reference": reference, "task": "classification"}) as harness:
        assert harness.reference
        return comparison.compare_with_reference(harness, sample_cases(harness), harness.reference)


@pytest.mark.parametrize("other_layers", ["exact", "rounded"])
@pytest.mark.parametrize("network", ["resnet20", "resnet18"])
def test_faulty_layer_ranks_first(
    real_data: Path, note: Note, network: str, other_layers: str
) -> None:
    if network == "resnet20":
        preset = load_preset(network, real_data)
        model, inputs, count_per_cause = preset.model, preset.data[0][::78], 3
    else:
        model = models.load_model("timm:resnet18.a1_in1k").eval()
        inputs, count_per_cause = load_imagenet_inputs(model, real_data, 12), 1
    base = round_weights(model) if other_layers == "rounded" else model
    cases = sample_real_causes(base, inputs, count_per_cause, SEED, LAYER_WIDE_CAUSES)
    counts, missed = Counter[str](), []
    for case in cases:
        finding = run_comparison(case.build(base), model, inputs)
        top_suspect = finding.suspects[0] if finding and finding.suspects else None
        if (
            finding
            and top_suspect
            and top_suspect.layer in list_module_names(model, inputs, case.locations[0][0])
        ):
            counts.update(["first", finding.verdict])
        else:
            missed.append(f"{case.name} ({top_suspect.layer if top_suspect else None})")
    note(
        f"{network}, {len(inputs)} images, other layers {other_layers}, seed {SEED}: "
        f"faulty layer first in {counts['first']} of {len(cases)}, "
        f"{counts['localized']} localized; missed {missed}"
    )
    assert counts["first"] >= 0.95 * len(cases) > 0


def build_resnet50(data_directory: Path) -> tuple[nn.Module, Tensor, str]:
    model = models.load_model("timm:resnet50.tv_in1k").eval()
    return model, load_imagenet_inputs(model, data_directory, 100), "layer2.1.conv2.weight"


def build_distilgpt2(data_directory: Path) -> tuple[nn.Module, Tensor, str]:
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    tokens = torch.randint(300, 5000, (100, 16), generator=torch.Generator().manual_seed(0))
    return model, tokens, "transformer.h.2.attn.c_proj.weight"


def get_peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@torch.no_grad()
def measure_cost(name: str, fault: str, data_directory: Path) -> tuple[float, float, float]:
    """In a new process: the CPU time of the diagnosis and of all of `localize`, in stock passes
    over 100 inputs, and the peak memory beyond the imports, relative to running both models."""
    torch.set_num_threads(1)
    localize, imports_memory, seconds = dnnfl.localize, get_peak_memory(), []
    reference, inputs, key = globals()[f"build_{name}"](data_directory)
    # Every layer differs. A fault that has no name is the worst case: each layer is injected.
    weight = (model := round_weights(reference)).get_parameter(key)
    torch.manual_seed(0)
    weight.copy_(
        -weight if fault == "negated" else weight + weight.std() * torch.randn_like(weight)
    )
    start = time.process_time()
    for batch in inputs.split(16):
        model(batch), reference(batch)
    pass_seconds = (time.process_time() - start) / 2
    baseline_memory, compare = get_peak_memory() - imports_memory, auto.compare_with_reference

    def time_comparison(*arguments: Any) -> Finding | None:
        start = time.process_time()
        finding = compare(*arguments)
        seconds.append(time.process_time() - start)
        return finding

    auto.compare_with_reference = time_comparison
    start = time.process_time()
    result = localize(model, inputs, reference=reference, batch_size=16)
    total_seconds = time.process_time() - start
    assert result.suspects[0].layer == key.removesuffix(".weight")
    memory = (get_peak_memory() - imports_memory) / baseline_memory
    return sum(seconds) / pass_seconds, total_seconds / pass_seconds, memory


@pytest.mark.parametrize("fault", ["negated", "noisy"])
@pytest.mark.parametrize("name", ["resnet50", "distilgpt2"])
def test_cost(real_data: Path, note: Note, name: str, fault: str) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        passes, total, memory = pool.submit(measure_cost, name, fault, real_data).result()
    note(
        f"{name}, one layer {fault}: the diagnosis costs {passes:.1f} passes, localize "
        f"{total:.1f}; memory is {memory:.1f} times that of running both models"
    )
    assert passes <= 5 and memory <= 3


def test_cost_grows_linearly_with_depth(note: Note) -> None:
    """Count FLOPs with every kernel flipped, so that the number of faults grows too."""
    passes = {}
    for depth in (8, 32, 128):
        torch.manual_seed(0)
        blocks = (BasicBlock(8, 8) for _ in range(depth))
        reference = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(512, 10)).eval()
        model, inputs = copy.deepcopy(reference), torch.randn(100, 8, 8, 8)
        for weight in (each.data for each in model.parameters() if each.ndim == 4):
            weight.copy_(weight.flip(2, 3))
        with open_harness(model, inputs, {"reference": reference}) as harness:
            cases, oracle = sample_cases(harness), harness.reference
            assert oracle
            with FlopCounterMode(display=False) as forward_flops:
                reference(inputs)
            with FlopCounterMode(display=False) as flops:
                finding = comparison.compare_with_reference(harness, cases, oracle)
        assert finding and sum(suspect.confirmed for suspect in finding.suspects) == 2 * depth
        passes[2 * depth] = round(flops.get_total_flops() / forward_flops.get_total_flops(), 1)
    note(f"passes over 100 inputs, by number of faulty layers: {passes}")
    assert max(passes.values()) <= 5

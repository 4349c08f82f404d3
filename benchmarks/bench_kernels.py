"""The CPU kernels on the three models' activations, at batch 16. Times are per input."""

from functools import partial

import pytest
import torch
from torch import Tensor

import dnnfl_fast as dnnfl
from benchmarks import baselines
from benchmarks.baselines import PAPER_MODELS
from benchmarks.conftest import Compare
from dnnfl_fast.timing.hooks import TorchSpectrum

BATCH_SIZE = 16
FAILED = torch.arange(BATCH_SIZE) % 4 == 0


@pytest.fixture(scope="module", params=PAPER_MODELS)
def activations(request: pytest.FixtureRequest) -> dict[str, Tensor]:
    model, size = baselines.build_random_model(request.param)
    sites = baselines.select_default_sites(model, torch.randn(2, 3, size, size))
    return {site.name: torch.randn(BATCH_SIZE, *site.shape).relu_() for site in sites}


@pytest.mark.parametrize("backend", ["native", "numba"])
def test_accumulation(
    compare: Compare, monkeypatch: pytest.MonkeyPatch, activations: dict[str, Tensor], backend: str
) -> None:
    monkeypatch.setenv("DNNFL_BACKEND", backend)
    baseline_runs = {
        name: partial(TorchSpectrum(name).update, activations, FAILED)
        for name in TorchSpectrum.FORMULATIONS
    }
    baseline_runs["one read"] = lambda: [tensor.sum() for tensor in activations.values()]
    compare(
        partial(dnnfl.Spectrum().update, activations, FAILED),
        baseline_runs,
        rounds=9,
        item_count=BATCH_SIZE,
    )


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_channel_accumulation(
    compare: Compare, activations: dict[str, Tensor], layout: str
) -> None:
    if layout == "channels_last":
        activations = {
            k: v.movedim(1, -1).contiguous().movedim(-1, 1) for k, v in activations.items()
        }
    baseline_runs = {"one read": lambda: [tensor.sum() for tensor in activations.values()]}
    subject = partial(dnnfl.Spectrum("channel").update, activations, FAILED)
    compare(subject, baseline_runs, rounds=9, item_count=BATCH_SIZE)


def test_accumulation_beside_torch_compile(
    compare: Compare, activations: dict[str, Tensor]
) -> None:
    @torch.compile(dynamic=True)
    def count_active(flat: Tensor, outcome_masks: Tensor, counts: Tensor) -> None:
        active = flat > 0
        counts[0] += (active & outcome_masks[0, :, None]).sum(0, dtype=torch.int32)
        counts[1] += (active & outcome_masks[1, :, None]).sum(0, dtype=torch.int32)

    outcome_masks = torch.stack([~FAILED, FAILED])
    flats = [tensor.flatten(1) for tensor in activations.values()]
    pairs = [(flat, torch.zeros(2, flat.shape[1], dtype=torch.int32)) for flat in flats]
    baseline_runs = {
        "torch.compile": lambda: [
            count_active(flat, outcome_masks, counts) for flat, counts in pairs
        ]
    }
    compare(
        partial(dnnfl.Spectrum().update, activations, FAILED), baseline_runs, item_count=BATCH_SIZE
    )


@pytest.mark.parametrize(
    "methods", [["ochiai"], ["tarantula", "ochiai", "jaccard", "dstar"]], ids=len
)
def test_top_100(compare: Compare, activations: dict[str, Tensor], methods: list[str]) -> None:
    """Time for the whole ranking. torch gets float32 and flat int32 counts, its fastest case."""
    spectrum = dnnfl.Spectrum()
    for seed in range(8):
        order = torch.randperm(BATCH_SIZE, generator=torch.Generator().manual_seed(seed))
        spectrum.update(activations, FAILED[order])
    failed, passed = spectrum.failed, spectrum.passed
    counts = [spectrum[layer] for layer in spectrum.layers]
    all_ef = torch.cat([count.ef.flatten() for count in counts]).int()
    all_ep = torch.cat([count.ep.flatten() for count in counts]).int()

    def rank_in_torch() -> None:
        ef, ep = all_ef.float(), all_ep.float()
        formulas = {
            "tarantula": lambda: ef / ef.add(ep, alpha=failed / passed),
            "ochiai": lambda: (ef + ep).mul_(failed).rsqrt_().mul_(ef),
            "jaccard": lambda: ef / (ep + failed),
            "dstar": lambda: ef.square().div_((ep - ef).add_(failed)),
        }
        for method in methods:
            formulas[method]().nan_to_num_(0).topk(100)

    compare(partial(spectrum.rankings, 100, methods), {"torch": rank_in_torch})

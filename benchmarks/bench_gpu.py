"""On a GPU, with random weights and no network. Times are per batch."""

import copy
import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import Tensor, nn

import dnnfl_fast as dnnfl
from benchmarks import baselines
from benchmarks.baselines import PAPER_MODELS
from benchmarks.conftest import Compare
from dnnfl_fast.data import Batch
from dnnfl_fast.graph import select_sites
from dnnfl_fast.graph.convolutions import Cudnn
from dnnfl_fast.graph.fusion import fuse_graph
from dnnfl_fast.harness import open_harness
from dnnfl_fast.harness.tester import Tester as BatchTester
from dnnfl_fast.kernels.bit_convolution import BitConvolution
from dnnfl_fast.runtime.cuda_passes import optimize_for_cuda
from dnnfl_fast.spectra import Layout
from dnnfl_fast.timing.hooks import TorchSpectrum

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
BATCH = 256
BATCH_SIZES = (256, 16)
INPUTS = 50_000
# index_add is over five times slower than either on a GPU.
FORMULATIONS = ("index, sum", "matmul")
Note = Callable[[str], None]
random_model = functools.cache(baselines.build_random_model)


def create_gpu_model(name: str, precision: str) -> tuple[nn.Module, Tensor]:
    model, size = random_model(name)
    dtype = getattr(torch, precision)
    inputs = torch.randn(BATCH, 3, size, size, device="cuda", dtype=dtype)
    return copy.deepcopy(model).to("cuda", dtype), inputs


def repeat_call(times: int, function: Callable[..., object], *args: object) -> Callable[[], None]:
    def run() -> None:
        for _ in range(times):
            function(*args)

    return run


@pytest.mark.parametrize("precision", ["float16", "float32"])
@pytest.mark.parametrize("name", PAPER_MODELS)
@pytest.mark.parametrize("unit", ["element", "channel"])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_kernels(
    compare: Compare, note: Note, name: str, precision: str, layout: str, unit: str
) -> None:
    model, inputs = create_gpu_model(name, precision)
    activations = {}
    for site in baselines.select_default_sites(model, inputs):
        tensor = torch.randn(BATCH, *site.shape, device="cuda", dtype=inputs.dtype).relu_()
        is_channels_last = layout == "channels_last" and tensor.ndim == 4
        activations[site.name] = (
            tensor.to(memory_format=torch.channels_last) if is_channels_last else tensor
        )
    failed = torch.rand(BATCH, device="cuda") < 0.25
    # A copy reads and writes, so copying half as many bytes moves as many as one read.
    size = sum(tensor.nbytes for tensor in activations.values())
    source = torch.randn(size // 8, device="cuda")
    baseline_calls = {"copy": repeat_call(30, torch.empty_like(source).copy_, source)}
    for formulation in FORMULATIONS if unit == "element" else ():
        baseline_calls[formulation] = repeat_call(
            30, TorchSpectrum(formulation).update, activations, failed
        )
    update = repeat_call(30, dnnfl.Spectrum(unit).update, activations, failed)
    seconds = compare(update, baseline_calls, rounds=3, item_count=30)
    note(f"  {size / seconds['dnnfl'] / 1e9:.0f} GB/s; a copy {size / seconds['copy'] / 1e9:.0f}")


@pytest.mark.parametrize(
    ("channels", "out_channels", "filter_side", "side"),
    [(8, 64, 3, 224), (64, 256, 1, 56), (128, 512, 1, 28), (256, 1024, 1, 14), (512, 2048, 1, 7)],
)
def test_bit_convolution(
    compare: Compare, channels: int, out_channels: int, filter_side: int, side: int
) -> None:
    """VGG16's first layer and ResNet50's sites, for `_MAX_DEPTH` in runtime/bit_writers.py."""

    def draw_images(*shape: int) -> Tensor:
        return torch.randn(shape, device="cuda").half().to(memory_format=torch.channels_last)

    weight = draw_images(out_channels, channels, filter_side, filter_side)
    operands = [draw_images(BATCH, channels, side, side)]
    operands += [draw_images(BATCH, out_channels, side, side)] * (filter_side == 1)
    kwargs = {"weight": weight, "bias": weight[:, 0, 0, 0].clone(), "padding": filter_side // 2}
    cudnn = Cudnn(kwargs | {"stride": 1, "dilation": 1, "groups": 1})
    cudnn.activation = nn.functional.relu
    layout = Layout({"site": (out_channels, side, side)})
    read, written = (dnnfl.Spectrum().observe(layout, BATCH, weight.device, {}) for _ in range(2))
    kernel = BitConvolution(weight, cudnn.bias, padding=cudnn.padding, relu=True)
    baseline_calls = {
        "cuDNN, then pack": repeat_call(30, lambda: read.record({"site": cudnn(*operands)})),
        "cuDNN alone": repeat_call(30, cudnn, *operands),
    }
    run = repeat_call(30, kernel, written.reserve_bits("site"), *operands)
    compare(run, baseline_calls, rounds=3, item_count=30)


@functools.lru_cache(maxsize=1)
def build_baselines(name: str) -> dict[int, dict[str, Callable[[], None]]]:
    """By batch size. All but the stock model have folded normalization, and run channels last."""
    model, inputs = create_gpu_model(name, "float16")
    labels = baselines.create_labels_with_failures(model, inputs)
    layers = [site.name for site in baselines.select_default_sites(model, inputs)]
    tuned = baselines.fold_batch_norm(copy.deepcopy(model)).to(memory_format=torch.channels_last)
    compiled = torch.compile(tuned, dynamic=False)
    counting = torch.compile(baselines.CountingModel(tuned, layers, inputs), dynamic=False)
    tuned_counter = baselines.create_hook_counter(tuned, layers, "matmul")
    stock_counter = baselines.create_hook_counter(model, layers, "matmul")
    torch.compiler.reset()
    by_size = {}
    for size in BATCH_SIZES:
        batch = inputs[:size].contiguous(memory_format=torch.channels_last), labels[:size]
        by_size[size] = {
            "compiled counting": baselines.capture_cuda_graph(counting, *batch),
            "captured hooks": baselines.capture_cuda_graph(tuned_counter, *batch),
            "stock hooks": functools.partial(stock_counter, inputs[:size], labels[:size]),
            "compiled forward": baselines.capture_cuda_graph(compiled, batch[0]),
        }
    return by_size


@pytest.mark.parametrize("batch_size", BATCH_SIZES)
@pytest.mark.parametrize("name", [*PAPER_MODELS, "vit_base"])
def test_collection(compare: Compare, name: str, batch_size: int) -> None:
    """In float16, from tensors on the GPU."""
    baseline_calls = dict(build_baselines(name)[batch_size])
    model, inputs = create_gpu_model(name, "float16")
    batch = Batch(inputs, baselines.create_labels_with_failures(model, inputs)).slice_rows(
        0, batch_size
    )
    with open_harness(model, (batch.inputs, batch.labels), {}) as harness:
        sites = select_sites(harness.model, harness.trace, None)
        graph = optimize_for_cuda(fuse_graph(harness.trace.graph), ())
        baseline_calls["fused forward"] = baselines.capture_cuda_graph(graph, batch.inputs)
        tester = BatchTester(harness, sites, dnnfl.Spectrum())
        baseline_calls = {
            key: repeat_call(10, function) for key, function in baseline_calls.items()
        }
        compare(repeat_call(10, tester.count, batch), baseline_calls, rounds=3, item_count=10)
        assert harness.notes["runner"] == "fused"


@pytest.fixture(scope="session")
def jpegs(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Links to 100 synthetic photographs of about 110 kB: half 500 × 375, the rest of 50 sizes."""
    root = tmp_path_factory.mktemp("jpegs")
    random = np.random.default_rng(0)
    for index in range(100):
        size = (500, 375) if index % 2 else (500, 300 + 2 * index)[:: 1 if index % 4 else -1]
        smooth = Image.fromarray(random.integers(40, 216, (12, 16, 3), np.uint8)).resize(size)
        noisy = np.asarray(smooth) + random.normal(0, 12, (size[1], size[0], 1))
        image = Image.fromarray(noisy.clip(0, 255).astype(np.uint8))
        image.save(root / f"{index:05}.jpg", quality=93)
    for index in range(100, INPUTS):
        (root / f"{index:05}.jpg").symlink_to(f"{index % 100:05}.jpg")
    return root


@pytest.mark.parametrize("oracle", ["custom", "relations"])
@pytest.mark.parametrize("name", PAPER_MODELS)
def test_whole_run(jpegs: Path, note: Note, name: str, oracle: str) -> None:
    """50,000 inputs in float16, set-up included: one run of each, or four under the relations."""
    model, size = random_model(name)
    recipe, pool = dnnfl.Recipe(size * 8 // 7, size), torch.rand(4 * BATCH, 3, size, size)

    def generate_host_tensors() -> Iterator[Tensor]:
        for start in range(0, INPUTS, BATCH):
            yield pool[start % len(pool) :][: min(BATCH, INPUTS - start)]

    def find_failures(inputs: Tensor, outputs: Tensor, labels: None) -> Tensor:
        return outputs[:, 0] > outputs[:, 1]

    for data in (generate_host_tensors(), dnnfl.ImageFolder(jpegs, recipe)):
        start = time.perf_counter()
        result = dnnfl.localize(
            model,
            data,
            oracle=find_failures if oracle == "custom" else oracle,
            method="ochiai",
            unit="element",
            normalize=(recipe.mean, recipe.std),
            device="cuda",
            precision="float16",
        )
        seconds, source = time.perf_counter() - start, result.notes.get("decoder", "tensors")
        note(f"{name}, {oracle}, {source}: {seconds:.1f} s ({result.notes['runner']})")
        assert result.passed + result.failed == (1 if oracle == "custom" else 6) * INPUTS

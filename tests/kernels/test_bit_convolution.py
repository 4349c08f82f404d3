"""The GPU's convolution that packs bits, against torch in float64. A CPU emulates its warps."""

import ctypes
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torchvision.models.resnet import Bottleneck

import dnnfl_fast as dnnfl
from dnnfl_fast import kernels
from dnnfl_fast.kernels import bit_convolution, cuda
from dnnfl_fast.kernels.arguments import BitConvolutionJob
from dnnfl_fast.kernels.bit_convolution import BitConvolution, BitTarget
from dnnfl_fast.runtime import bit_writers
from dnnfl_fast.spectra import Layout
from tests.conftest import HAS_GPU
from tests.kernels.test_convolution import draw_pairs
from tests.models.test_cuda_passes import use_emulated_cudnn

DTYPES = (torch.float16, torch.bfloat16)
UNWRITTEN = 0xA5


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    if platform.system() != "Linux" or not shutil.which("c++"):
        pytest.skip("the emulator needs Linux and a C++ compiler")
    source, library = Path(__file__).with_name("warp_emulator.cpp"), "emulator.so"
    directory, headers = tmp_path_factory.mktemp("emulator"), source.parents[2] / "csrc"
    options = "-std=c++17", "-O1", "-fno-strict-aliasing", "-shared", "-fPIC", f"-I{headers}"
    subprocess.run(["c++", *options, source, "-o", directory / library], check=True)
    return ctypes.CDLL(directory / library)


@pytest.fixture(params=["emulated", *(["cuda-native", "cuda-cupy"] if HAS_GPU else [])])
def kernel_device(request, monkeypatch):
    """The device on which the kernel, or its emulation, runs."""
    bit_convolution._passes_self_test.cache_clear()
    request.addfinalizer(bit_convolution._passes_self_test.cache_clear)
    if request.param != "emulated":
        device, name = torch.device("cuda:0"), request.param.removeprefix("cuda-")
        if reason := kernels.get_backend_errors(device)[name]:
            pytest.skip(reason)
        monkeypatch.setenv("DNNFL_BACKEND", name)
        return device
    library, device = request.getfixturevalue("emulator"), torch.device("cpu")
    backend = kernels.get_backend(device)

    def run(kernel, job, device, run=backend.run):
        if not isinstance(job, BitConvolutionJob):
            return run(kernel, job, device)
        return library.launch(cuda.encode_job(job), *cuda.compute_grid(kernel, job))

    monkeypatch.setattr(backend, "run", run)
    use_emulated_cudnn(monkeypatch)
    return device


def run_layer(layer, threshold, inputs, residual, output_size):
    """The outputs, bits and flags. Their neighbours in memory must stay unwritten."""
    bits = torch.full((len(inputs), output_size // 8 + 16), UNWRITTEN, dtype=torch.uint8)
    bits, flags = bits.to(inputs.device), bits.new_zeros(len(inputs), 3, device=inputs.device)
    outputs = layer(BitTarget(threshold, bits[:, 8:-8], flags[:, 1]), inputs, residual)
    assert (bits[:, :8] == UNWRITTEN).all()
    assert (bits[:, -8:] == UNWRITTEN).all()
    assert not flags[:, ::2].any()
    return outputs.cpu(), bits[:, 8:-8].cpu().numpy(), flags[:, 1].tolist()


@given(
    shape=st.tuples(
        st.integers(1, 3), st.sampled_from([8, 24, 32, 72]), st.integers(1, 9), st.integers(1, 9)
    ),
    out_channels=st.sampled_from([64, 192]),
    filter_size=draw_pairs(1, 3),
    geometry=st.tuples(draw_pairs(1, 2), draw_pairs(0, 2), draw_pairs(1, 2)),
    extras=st.sets(st.sampled_from(["bias", "residual", "relu"])),
    threshold=st.sampled_from([0.0, 0.3, -0.3]),
    dtype=st.sampled_from(DTYPES),
)
def test_outputs_and_bits_equal_torch(
    kernel_device, shape, out_channels, filter_size, geometry, extras, threshold, dtype
):
    sides = zip(shape[2:], filter_size, *geometry[1:], strict=True)
    assume(all(side + 2 * pad > step * (size - 1) for side, size, pad, step in sides))
    torch.manual_seed(0)
    inputs, weight = torch.randn(shape).to(dtype), torch.randn(out_channels, shape[1], *filter_size)
    weight = (weight / weight[0].numel() ** 0.5).to(dtype)
    bias = torch.randn(out_channels).to(dtype) * ("bias" in extras)
    expected = F.conv2d(inputs.double(), weight.double(), bias.double(), *geometry)
    residual = torch.randn(expected.shape).to(dtype) * ("residual" in extras)
    expected = (expected + residual).relu() if "relu" in extras else expected + residual
    bias = bias.to(kernel_device) if "bias" in extras else None
    residual = residual.to(kernel_device) if "residual" in extras else None

    layer = BitConvolution(weight.to(kernel_device), bias, *geometry, relu="relu" in extras)
    inputs = inputs.to(kernel_device)
    outputs, bits, flags = run_layer(layer, threshold, inputs, residual, expected[0].numel())

    torch.testing.assert_close(outputs.double(), expected, rtol=torch.finfo(dtype).eps, atol=2e-5)
    is_active = (outputs > threshold).permute(0, 2, 3, 1).flatten(1).numpy()
    assert np.array_equal(bits, np.packbits(is_active, axis=1, bitorder="little"))
    assert not any(flags)


@pytest.mark.parametrize("dtype", DTYPES)
def test_only_rows_with_nonfinite_outputs_are_flagged(kernel_device, dtype):
    inputs = torch.ones(5, 8, 6, 6, dtype=dtype, device=kernel_device)
    inputs[1, 3, 5, 5], inputs[2, 0, 0, 0], inputs[3, 0, 0, 0] = torch.nan, torch.inf, -torch.inf
    inputs[4, :, 2, 2] = torch.finfo(dtype).max
    layer = BitConvolution(inputs.new_ones(64, 8, 1, 1), relu=True)
    outputs, _, flags = run_layer(layer, 0.0, inputs, None, 64 * 36)
    assert outputs[1, :, 5, 5].isnan().all()
    assert flags == [0, 1, 1, 0, 1]


def test_invalid_operands_are_refused_before_the_launch():
    weight, inputs = torch.ones(64, 8, 1, 1).half(), torch.ones(2, 8, 3, 3).half()
    bits, flags = torch.zeros(2, 80, dtype=torch.uint8), torch.zeros(2, dtype=torch.uint8)
    layer, target = BitConvolution(weight), BitTarget(0.0, bits[:, :72], flags)
    with pytest.raises(ValueError, match="expected 16-bit weights"):
        BitConvolution(weight[:48])
    with pytest.raises(ValueError, match="expected a tensor of"):
        layer(target, inputs.float())
    with pytest.raises(ValueError, match="expected a tensor of"):
        layer(target, inputs, inputs)
    for invalid_bits in (bits[:, :64], bits[:, 1:73], bits[:1, :72]):
        with pytest.raises(ValueError, match="expected aligned uint8"):
            layer(target._replace(bits=invalid_bits), inputs)
    assert not layer.accepts((1 << 16, 8, 1, 1))
    assert not layer.accepts((64, 8, 2048, 2048))


def test_a_kernel_that_computes_nothing_is_not_used(kernel_device, monkeypatch):
    weight = torch.ones(64, 8, 1, 1, dtype=torch.float16, device=kernel_device)
    assert bit_convolution.is_supported(weight)
    bit_convolution._passes_self_test.cache_clear()
    monkeypatch.setattr(kernels.get_backend(kernel_device), "run", lambda *arguments: None)
    assert not bit_convolution.is_supported(weight)


def create_integer_model():
    """Its sums are small integers, which no order of summation rounds."""
    block = Bottleneck(64, 16, norm_layer=lambda _: nn.Identity())
    stem = nn.Conv2d(3, 64, 3, padding=1), nn.ReLU()
    model = nn.Sequential(*stem, block, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(64, 3))
    for parameter in model.parameters():
        is_nonzero = torch.rand_like(parameter) < 3 / parameter[0].numel()
        parameter.data = torch.randn_like(parameter).sign() * is_nonzero
    return model.half().eval()


@pytest.mark.parametrize("threshold", [0.0, {"1": 1.0, "2": torch.arange(64) % 3}])
def test_collect_counts_the_written_bits_as_hooks_do(kernel_device, monkeypatch, threshold):
    model, inputs = create_integer_model(), torch.randint(-1, 2, (11, 3, 5, 7)).half()
    inputs[9, 0, 0, 0] = torch.nan
    activations = {"1": model[:2](inputs), "2": model[:3](inputs)}
    is_failed, is_finite = torch.arange(11) % 3 == 0, torch.arange(11) != 9
    labels = (model(inputs).argmax(1) + is_failed) % 3
    written_rows = []

    class CountingConvolution(BitConvolution):
        def __call__(self, target, *operands):
            written_rows.append(len(target.flags))
            return super().__call__(target, *operands)

    monkeypatch.setattr(bit_writers, "BitConvolution", CountingConvolution)
    options = {"layers": ["1", "2"], "threshold": threshold, "batch_size": 4}
    spectrum = dnnfl.collect(model.to(kernel_device), (inputs, labels), **options)

    assert written_rows.count(3) == (1 if threshold else 2)
    assert (spectrum.excluded, spectrum.nonfinite["1"]) == (1, 1)
    for name, values in activations.items():
        limit = torch.as_tensor(threshold[name] if threshold else 0).view(-1, 1, 1)
        assert torch.equal(spectrum[name].ef.cpu(), (values > limit)[is_finite & is_failed].sum(0))
        assert torch.equal(spectrum[name].ep.cpu(), (values > limit)[is_finite & ~is_failed].sum(0))


def test_written_and_read_bits_add_up_in_one_spectrum(kernel_device):
    weight = torch.randn(64, 8, 1, 1, device=kernel_device).half()
    inputs = torch.randn(3, 8, 5, 7, device=kernel_device).half()
    failed, spectrum = torch.ones(3, dtype=torch.bool, device=kernel_device), dnnfl.Spectrum()
    spectrum.open(Layout({"layer": (64, 5, 7)}), kernel_device, None)
    for _ in range(2):
        observation = spectrum.observe(spectrum.layout, 3, kernel_device, {})
        outputs = BitConvolution(weight)(observation.reserve_bits("layer"), inputs)
        spectrum.add([observation], failed)
        spectrum.update({"layer": outputs}, failed)
    assert torch.equal(spectrum["layer"].ef, 4 * (outputs > 0).sum(0))

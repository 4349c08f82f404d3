import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dnnfl_fast import BackendError, DnnflError, Spectrum, kernels
from dnnfl_fast.kernels import backends, cuda

CPU = torch.device("cpu")


@pytest.fixture
def reset_backend_cache(monkeypatch):
    monkeypatch.delenv("DNNFL_BACKEND", raising=False)
    backends._select_backend.cache_clear()
    yield
    backends._select_backend.cache_clear()


def test_the_fastest_instruction_set_is_the_default(reset_backend_cache):
    assert kernels.list_instruction_sets()[0] in kernels.get_backend(CPU).name


def test_numba_runs_where_the_extension_is_absent(reset_backend_cache, monkeypatch):
    monkeypatch.setitem(sys.modules, "dnnfl_fast._core", None)
    assert kernels.get_backend(CPU).name == "numba"
    assert "C++ compiler" in kernels.get_backend_errors(CPU)["native"]


def test_numba_keeps_torch_thread_count(monkeypatch):
    monkeypatch.setenv("DNNFL_BACKEND", "numba")
    threads, values = torch.get_num_threads(), torch.randn(9, 1 << 20)
    spectrum = Spectrum()
    spectrum.update({"large": values}, [True] * 9)
    assert torch.equal(spectrum["large"].ef, (values > 0).sum(0))
    assert torch.get_num_threads() == threads


def test_missing_gpu_backend_error_names_the_package(reset_backend_cache, monkeypatch):
    for module in ("dnnfl_fast._core", "cupy"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(BackendError, match=r"no kernels for cuda.*pip install cupy-cuda1\dx"):
        kernels.get_backend(torch.device("cuda:0"))


@pytest.mark.parametrize(
    ("variable", "value"),
    [("DNNFL_BACKEND", "opencl"), ("DNNFL_BACKEND", "cupy"), ("DNNFL_ISA", "mmx")],
)
def test_unavailable_backend_is_rejected(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(DnnflError, match=value):
        Spectrum().update({"site": torch.ones(1, 1)}, [True])


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_nvcc_compiles_the_cuda_source(architecture, tmp_path):
    if not shutil.which("nvcc"):
        pytest.skip("no nvcc")
    source = Path(__file__).parents[2] / "csrc/cuda/drivers.cu"
    options = ["-Werror=all-warnings", f"-arch={architecture}", "-cubin", *cuda.NVRTC_OPTIONS]
    subprocess.run(["nvcc", *options, source, "-o", tmp_path / "out"], check=True)
    assert b"dnnfl_pack_float16" in (tmp_path / "out").read_bytes()


def test_nvrtc_compiles_what_cupy_is_given():
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    options = [option.encode() for option in (*cuda.NVRTC_OPTIONS, "-ftz=true", "-arch=sm_90")]
    _, program = nvrtc.nvrtcCreateProgram(cuda.read_source().encode(), b"drivers.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()

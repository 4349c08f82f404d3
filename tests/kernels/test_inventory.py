"""Every kernel has its drivers, and a test that the GPU check runs."""

import itertools
import re
from pathlib import Path

import pytest
import torch

import dnnfl_fast
from benchmarks import gpu_check
from dnnfl_fast import kernels
from dnnfl_fast.kernels import cuda
from tests.kernels import test_bit_convolution, test_pooling
from tests.kernels import test_kernels as bodies

ROOT = Path(__file__).parents[2]
KERNELS = set(re.findall(r"X\((\w+), [A-Z]", (ROOT / "csrc/cpu/drivers.h").read_text()))
# Where these have no driver, torch and cuDNN do their work.
CPU_ONLY = {"spread", "gather", "convolve", "convolve_directly", "depthwise", "attend"}
WITHOUT_TWIN = CPU_ONLY | {"pool"}
HALF_NAMES = ("float16", "bfloat16")


def list_cuda_entries():
    """The kernels that drivers.cu defines, with its two lists of variants written out."""
    source = (ROOT / "csrc/cuda/drivers.cu").read_text()
    found = set(re.findall(r"X\((\w+), [A-Z]\w+, \w+\)", source))
    for macro, lines in re.findall(r"#define (DNNFL_FOR_\w+)\(.*\n((?:  X.*\n)+)", source):
        stems = re.findall(r"X\((\w+)##suffix", lines)
        suffixes = re.findall(rf"  {macro}\(X, (\w+),", source)
        found |= {stem + suffix for stem in stems for suffix in suffixes}
    return found


def test_the_extension_and_its_stub_have_every_kernel():
    core = pytest.importorskip("dnnfl_fast._core")
    stub = (Path(dnnfl_fast.__file__).parent / "_core.pyi").read_text()
    assert {name for name in vars(core.Drivers) if not name.startswith("_")} == KERNELS
    assert set(re.findall(r"def (\w+)\(self", stub)) == KERNELS


def test_every_variant_of_every_kernel_is_checked(backend, monkeypatch):
    """On a CPU too, the jobs must name all of the CUDA kernels, and no others."""
    chosen, ran, entries = kernels.get_backend(backend), set(), set()

    def run(kernel, job, device, run=chosen.run):
        ran.add(kernel)
        entries.add(cuda.get_entry_name(kernel, job))
        run(kernel, job, device)

    def check(test, *example):
        test.hypothesis.inner_test(backend, *example)

    monkeypatch.setattr(chosen, "run", run)
    numba = chosen.name == "numba"
    layouts = "contiguous", "channels last", "misaligned channels last"
    for dtype, layout in itertools.product(bodies.DTYPES, layouts):
        shape, batch = [16, 9, 15], (3, dtype, layout, 0)
        for unit in ("element", "channel"):
            check(bodies.test_counts_equal_numpy, unit, shape, [batch], 0.25)
        check(bodies.test_sums_equal_numpy, shape, batch)
        check(bodies.test_moments_equal_numpy, shape, batch, False)
        check(bodies.test_rectify_and_gate_equal_numpy, shape, batch)
        if not numba:
            check(test_pooling.test_pooling_equals_torch, (2, 8, 5, 7), (3, 2, 1), dtype, False)
    for dtype in test_bit_convolution.DTYPES if backend.type == "cuda" else ():
        layer = (2, 24, 5, 7), 192, (3, 2), ((1, 1), (1, 1), (1, 1)), {"residual", "relu"}
        check(test_bit_convolution.test_outputs_and_bits_equal_torch, *layer, 0.0, dtype)
    check(bodies.test_scores_ranks_and_ties_equal_a_full_sort, [5, 2000], 9, 7, 0.0, 0)
    check(bodies.test_exceeding_equals_numpy, [5, 300], 3, "both", 0)
    check(bodies.test_sections_equal_numpy, [5, 300], 3, 1000, 0)
    check(bodies.test_top_neurons_equal_a_stable_sort, [1, 300], 3, 2)
    for form in ("bits", "sections", "ids"):
        check(bodies.test_covering_in_order_and_greedily_equal_numpy, form, 12, 300, 0.5, 0)

    expected = KERNELS - (WITHOUT_TWIN if numba else CPU_ONLY)
    assert ran == expected | ({"convolve"} if backend.type == "cuda" else set())
    untried = set()
    if backend.type == "cpu":
        untried = {f"{name}_{suffix}" for name in ("pool", "convolve") for suffix in HALF_NAMES}
        untried |= {"pool_float32"} if numba else set()
    assert entries == list_cuda_entries() - untried


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_sanitizer_steps_select_the_inventory_test(tool):
    """pytest fails on a name that it cannot find, which it does not for a filter."""
    name = test_every_variant_of_every_kernel_is_checked.__name__
    path = Path(__file__).relative_to(ROOT).as_posix()
    assert f"{path}::{name}[cuda-native]" in gpu_check.STEPS[tool]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_the_gpu_check_fails_where_its_tests_would_be_skipped():
    assert gpu_check.main(["speed"]) == 1

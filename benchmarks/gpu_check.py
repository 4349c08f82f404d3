"""Build, test, sanitize and time everything on a GPU, with random weights and no network.

    python benchmarks/gpu_check.py [STEP ...]

By default it builds, then runs the checks concurrently. The timing steps run only when named.
It needs nvcc, CuPy, compute-sanitizer, and the build and test dependencies.
"""

import argparse
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short"]
BENCHMARK = [*PYTEST, "--benchmark-quiet", "-s"]
EVERY_KERNEL = "tests/kernels/test_inventory.py::test_every_variant_of_every_kernel_is_checked"
PIP_OPTIONS = "-q --no-deps --no-build-isolation --ignore-requires-python"
# The tests skip a back end that cannot run, and would pass without it.
REQUIRE_BACKENDS = """
import sys, torch
from dnnfl_fast import kernels
print(torch.cuda.get_device_name(), torch.__version__)
errors = kernels.get_backend_errors(torch.device("cuda:0"))
sys.exit("; ".join(filter(None, map(errors.get, sys.argv[1:]))) or None)
"""


def make_sanitizer_command(tool: str, test_filter: str) -> list[str]:
    """Only our kernels are instrumented. Without torch's memory pool, each tensor has bounds."""
    options = [f"--tool={tool}", "--error-exitcode=1", "--kernel-name", "kns=dnnfl"]
    options += ["--report-api-errors=no"]
    tests = [f"{EVERY_KERNEL}[cuda-native]", "tests/kernels/test_kernels.py"]
    tests += ["tests/kernels/test_pooling.py", "tests/kernels/test_bit_convolution.py"]
    command = [*PYTEST, *tests, "-k", f"cuda-native and (every_variant or {test_filter})"]
    return ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", *options, *command]


CHECKS = {
    "test": [*PYTEST, "--ignore=tests/gpu", "-k", "(cuda or gpu) and not (compiles or cuda-cupy)"],
    "analyses": [*PYTEST, "tests/gpu"],
    "cupy": [*PYTEST, "--ignore=tests/gpu", "-k", "cuda-cupy"],
    "memcheck": make_sanitizer_command("memcheck", "not counters_do_not_wrap"),
    # It watches shared memory, which only these kernels use.
    "racecheck": make_sanitizer_command("racecheck", "sums or moments or counts_equal or greed"),
}
STEPS = {
    "build": [sys.executable, "-m", "pip", "install", *PIP_OPTIONS.split(), "-e", "."],
    **CHECKS,
    "speed": [*BENCHMARK, "benchmarks/bench_gpu.py", "-k", "not whole_run"],
    "scale": [*BENCHMARK, "benchmarks/bench_gpu.py", "-k", "whole_run"],
    "analysis-speed": [*BENCHMARK, "benchmarks/bench_gpu_analyses.py"],
}


def run_step(step: str) -> tuple[bool, str]:
    """Run the step and print its output. Return whether it passed, and a summary line."""
    start, backends = time.monotonic(), ["cupy" if step == "cupy" else "native"]
    commands = [[sys.executable, "-c", REQUIRE_BACKENDS, *backends]] * (step != "build")
    # Concurrent steps would interleave their lines.
    capture = subprocess.PIPE if step in CHECKS else None
    for command in [*commands, STEPS[step]]:
        result = subprocess.run(
            command, cwd=ROOT, stdout=capture, stderr=subprocess.STDOUT, text=True
        )
        print(result.stdout or "", end="", flush=True)
        if result.returncode:
            break
    status = "FAILED" if result.returncode else "ok"
    return not result.returncode, f"{step}: {status} in {time.monotonic() - start:.0f} s"


def main(steps: list[str]) -> int:
    steps = steps or ["build", *CHECKS]
    results = [run_step("build")] if "build" in steps else []
    with ThreadPoolExecutor(len(CHECKS)) as pool:
        results += pool.map(run_step, [step for step in steps if step in CHECKS])
    results += [run_step(step) for step in steps if step not in ("build", *CHECKS)]
    print("\n".join(line for _, line in results))
    return int(not all(passed for passed, _ in results))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=", ".join(STEPS))
    steps = parser.parse_args().steps
    if unknown := set(steps) - STEPS.keys():
        parser.error(f"unknown step {min(unknown)!r}")
    sys.exit(main(steps))

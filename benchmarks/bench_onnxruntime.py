"""`collect` on a CPU beside ONNX Runtime's bare float32 forward pass.

    python -m benchmarks.bench_onnxruntime [MODEL...] [--threads N] [--cpu-time] [--cache DIR]

ONNX Runtime runs between the batches of one `collect` call, at whichever of BATCH_SIZES is fastest
for it. A ratio above 1 means that `collect` is faster, with its counting included. Weights and
inputs are random, except that a `timm:` model is pretrained and reads photographs from DNNFL_DATA.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import onnxruntime
import timm
import torch
from torch import Tensor, nn

import dnnfl_fast as dnnfl
from benchmarks import baselines

TUNED_MODELS = (
    "resnet50",
    "efficientnet_b0",
    "deit_tiny_patch16_224",
    "mobilenet_v3_large",
    "regnet_y_800mf",
    "mnasnet1_0",
)
HELD_OUT_MODELS = ("convnext_tiny", "mobilenet_v2", "googlenet", "densenet121")
"""No kernel or pass was profiled or tuned on these."""
BATCH_SIZES = (1, 4, 16)


def build_model(name: str) -> nn.Module:
    if name.startswith("deit"):
        torch.manual_seed(0)
        return timm.create_model(name).eval()
    return baselines.build_random_model(name)[0]


def create_session(model: nn.Module, path: Path, inputs: Tensor) -> onnxruntime.InferenceSession:
    """Export `model` to `path` unless that exists, and verify the session against the model."""
    if not path.exists():
        shapes = ({0: torch.export.Dim.DYNAMIC},)
        torch.onnx.export(
            model, (inputs,), path, input_names=["x"], dynamic_shapes=shapes, verbose=False
        )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads would otherwise keep spinning while `collect` is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    with torch.no_grad():
        expected = model(inputs)
    (actual,) = session.run(None, {"x": inputs.numpy()})
    assert (torch.from_numpy(actual) - expected).norm() <= 1e-2 * expected.norm(), path
    return session


def compare_model(name: str, cache: Path, round_count: int, clock: Callable[[], float]) -> str:
    if name.startswith("timm:"):
        model, data = dnnfl.load_model(name), Path(os.environ["DNNFL_DATA"])
        batch = baselines.load_imagenet_inputs(model, data, max(BATCH_SIZES)).contiguous()
    else:
        model, batch = build_model(name), torch.randn(max(BATCH_SIZES), 3, 224, 224)
    session = create_session(model, cache / f"{name.removeprefix('timm:')}.onnx", batch[:2])

    def time_session(batch_size: int) -> float:
        start = clock()
        for part in batch.split(batch_size):
            session.run(None, {"x": part.numpy()})
        return clock() - start

    for size in BATCH_SIZES:
        session.run(None, {"x": batch[:size].numpy()})
    best_size = min(BATCH_SIZES, key=time_session)
    collect_times, session_times = [], []

    def time_round(done_count: int, total_count: int | None) -> None:
        nonlocal start
        if done_count:
            collect_times.append(clock() - start)
            session_times.append(time_session(best_size))
            start = clock()

    inputs = batch.repeat(round_count + 1, 1, 1, 1)
    with torch.no_grad():
        labels = model(batch[:1]).argmax(1).repeat(len(inputs))
    labels[::4] = (labels[::4] + 1) % 1000
    start = clock()
    dnnfl.collect(model, (inputs, labels), batch_size=len(batch), progress=time_round)
    # The first round includes the tracing and the rest of the set-up.
    pairs = itertools.islice(zip(session_times, collect_times, strict=True), 1, None)
    ratios = [session_time / collect_time for session_time, collect_time in pairs]
    collect_time, session_time = map(statistics.median, (collect_times[1:], session_times[1:]))
    return (
        f"{name}: {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}); per "
        f"input {1e3 * collect_time / len(batch):.1f} ms against "
        f"{1e3 * session_time / len(batch):.1f} ms at batch {best_size}; set-up "
        f"{collect_times[0] - collect_time:.1f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*TUNED_MODELS, *HELD_OUT_MODELS])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="for a loaded machine")
    parser.add_argument("--cache", type=Path, help="a directory that keeps the exported models")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    with tempfile.TemporaryDirectory() as temporary_directory:
        cache = arguments.cache or Path(temporary_directory)
        cache.mkdir(parents=True, exist_ok=True)
        for name in arguments.models:
            print(compare_model(name, cache, arguments.rounds, clock), flush=True)


if __name__ == "__main__":
    main()

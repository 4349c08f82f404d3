"""The native CPU convolutions beside oneDNN's: `python -m benchmarks.bench_convolution`."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from dnnfl_fast import kernels
from dnnfl_fast.graph.convolutions import Convolution, Native, OneDnn
from dnnfl_fast.timing.meters import create_workload, measure_interleaved

# Images, input channels, output channels, side, filter side, stride, groups, activation, residual.
LAYERS = (
    (2, 3, 64, 224, 7, 2, 1, F.relu, False),
    (2, 64, 256, 56, 1, 1, 1, F.relu, True),
    (2, 256, 256, 28, 3, 2, 1, F.relu, False),
    (8, 1024, 256, 14, 1, 1, 1, F.relu, False),
    (16, 512, 2048, 7, 1, 1, 1, F.relu, True),
    (2, 16, 96, 112, 1, 1, 1, F.silu, False),
    (2, 96, 96, 112, 3, 2, 96, F.silu, False),
    (16, 672, 672, 14, 5, 1, 672, F.silu, False),
    (16, 192, 768, 14, 1, 1, 1, F.gelu, False),
)


def create_images(count: int, channels: int, side: int) -> Tensor:
    return torch.randn(count, side, side, channels).permute(0, 3, 1, 2)


def run_unfused(layer: Convolution, activation: object, *inputs: Tensor) -> Tensor:
    outputs = layer(*inputs)
    return outputs.relu_() if activation is F.relu else F.gelu(outputs)


def main() -> None:
    print(f"{kernels.get_backend(torch.device('cpu')).name}, {torch.get_num_threads()} threads")
    for count, channels, outputs, side, size, stride, groups, activation, has_residual in LAYERS:
        weight, bias = torch.randn(outputs, channels // groups, size, size), torch.randn(outputs)
        geometry = {"stride": stride, "padding": size // 2, "dilation": 1, "groups": groups}
        native, onednn = (
            kind({"weight": weight, "bias": bias} | geometry) for kind in (Native, OneDnn)
        )
        inputs = [create_images(count, channels, side)]
        inputs += [create_images(count, outputs, side)] if has_residual else []
        native.activation = activation
        calls = {"native": partial(native, *inputs), "onednn": partial(onednn, *inputs)}
        if onednn.can_fuse(activation, has_residual):
            onednn.activation = activation
        else:
            calls["onednn"] = partial(run_unfused, onednn, activation, *inputs)
        torch.testing.assert_close(*(call() for call in calls.values()), atol=1e-3, rtol=1e-4)
        workloads = {name: create_workload(call) for name, call in calls.items()}
        seconds = measure_interleaved(workloads, 0.3)
        print(
            f"{channels} to {outputs} at {side}, {size}x{size}/{stride}, {groups} groups: "
            f"{1e3 * seconds['native']:.2f} ms, {seconds['onednn'] / seconds['native']:.2f}x"
        )


if __name__ == "__main__":
    main()

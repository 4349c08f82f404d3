"""3 × 3 convolution on a CPU through the transforms in csrc/cpu/winograd.h."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dnnfl_fast.kernels import backends
from dnnfl_fast.kernels.arguments import WinogradJob
from dnnfl_fast.kernels.convolution import PackedConvolution, pack_panels, require_float32

_POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)
# Patches are transformed in runs of about this many elements, which stay in cache.
_RUN_ELEMENTS = 1 << 20
_MIN_RUN = 96
"""A block of rows in the matrix products, which amortizes reading their weights."""


def is_supported(weight: Tensor) -> bool:
    """Whether `convolve` takes these weights, and the extension is in use."""
    fits = weight.shape[2:] == (3, 3) and weight.shape[0] % 16 == weight.shape[1] % 16 == 0
    native = isinstance(backends.find_backend(weight.device), backends.NativeCpu)
    return fits and native and weight.dtype == torch.float32


def transform_weights(weight: Tensor) -> PackedConvolution:
    """The 36 matrix products, as a grouped 1 × 1 convolution."""
    rows = [
        [point**power / math.prod(point - p for p in _POINTS if p != point) for power in range(3)]
        for point in _POINTS
    ]
    line = torch.tensor([*rows, [0, 0, 1]], dtype=torch.float64, device="cpu")
    # The transform is four times as large as the weights, so they are packed before it.
    products = torch.kron(line, line).float() @ pack_panels(weight.detach()).view(-1, 9).T
    return PackedConvolution(products.view(-1, weight.shape[1], 1, 1), groups=36, is_packed=True)


def convolve(
    inputs: Tensor,
    shape: Sequence[int],
    padding: Sequence[int],
    multiply: PackedConvolution,
    bias: Tensor | None,
    residual: Tensor | None,
    relu: bool,
) -> Tensor:
    """relu(convolution(inputs) + bias + residual), for weights of this shape, channels last.

    `multiply` is the result of `transform_weights`.
    """
    rows, channels, height, width = inputs.shape
    size = rows, shape[0], height + 2 * padding[0] - 2, width + 2 * padding[1] - 2
    output = torch.empty(size, dtype=torch.float32, device="cpu", memory_format=torch.channels_last)
    backend = backends.get_backend(output.device)
    residual = None if residual is None else residual.expand(size)
    inputs = require_float32(inputs, (rows, shape[1], height, width), torch.channels_last)
    bias = None if bias is None else require_float32(bias, (shape[0],))
    residual = None if residual is None else require_float32(residual, size, torch.channels_last)
    job = WinogradJob(
        inputs.data_ptr(),
        height,
        width,
        channels,
        padding[0],
        padding[1],
        output.data_ptr(),
        shape[0],
        0 if bias is None else bias.data_ptr(),
        0 if residual is None else residual.data_ptr(),
        relu,
    )
    patches = rows * -(-size[2] // 4) * -(-size[3] // 4)
    max_run = _MIN_RUN * max(1, _RUN_ELEMENTS // (_MIN_RUN * 36 * max(shape[:2])))
    run_count = max(1, round(patches / max_run))
    step = max(1, -(-patches // run_count))
    buffer = output.new_empty(step, 36 * channels, 1, 1)
    for first in range(0, patches, step):
        part = job._replace(first=first, patches=min(step, patches - first))
        backend.run("spread", part._replace(transformed=buffer.data_ptr()), output.device)
        products = multiply(buffer[: part.patches])
        backend.run("gather", part._replace(transformed=products.data_ptr()), output.device)
    return output

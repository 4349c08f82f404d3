"""ReLU in place, and its backward pass from one bit per element."""

import torch
from torch import Tensor

from dnnfl_fast.errors import InputError
from dnnfl_fast.kernels import backends
from dnnfl_fast.kernels.arguments import FORMATS, LANES, Gate
from dnnfl_fast.kernels.calls import count_tiles
from dnnfl_fast.kernels.rows import require_flat


def rectify_in_place(x: Tensor) -> Tensor:
    """ReLU in place, keeping NaN. Returns a bit per element, set where x > 0, for `gate_gradient`.

    `x` is dense in any order of dimensions. The bits (uint8) follow its memory, in the tiles of
    csrc/core/bits.h. Autograd does not record the change.
    """
    require_flat("x", x)
    bits = torch.empty(count_tiles(x.numel()) * LANES, dtype=torch.uint8, device=x.device)
    _run_gate_kernel("rectify", x, bits)
    return bits


def gate_gradient(gradient: Tensor, bits: Tensor) -> None:
    """Zero in place where the bit is clear. `gradient` has the shape and strides that x had."""
    require_flat("gradient", gradient)
    expected = (count_tiles(gradient.numel()) * LANES,), (1,), torch.uint8, gradient.device
    if (bits.shape, bits.stride(), bits.dtype, bits.device) != expected:
        raise InputError(f"these bits are not those of a tensor of shape {tuple(gradient.shape)}")
    _run_gate_kernel("gate", gradient, bits)


def _run_gate_kernel(kernel: str, tensor: Tensor, bits: Tensor) -> None:
    if tensor.numel():
        job = Gate(FORMATS[tensor.dtype], tensor.data_ptr(), tensor.numel(), bits.data_ptr())
        backends.get_backend(tensor.device).run(kernel, job, tensor.device)

"""Max and average pooling of channels-last images. Without a kernel for them, torch's is used."""

import torch
from torch import Tensor

from dnnfl_fast.kernels import backends
from dnnfl_fast.kernels.arguments import FORMATS, Pool
from dnnfl_fast.kernels.backends import NativeCpu

_LOAD = 16


def is_supported(images: Tensor) -> bool:
    return (
        type(images) is Tensor
        and _has_kernel(images.device, images.dtype)
        and images.is_contiguous(memory_format=torch.channels_last)
        and images.shape[1] * images.itemsize % _LOAD == images.data_ptr() % _LOAD == 0
        and 0 < images[:1].numel() < 1 << 30
        and not images.requires_grad
    )


def pool_images(images: Tensor, size: int, stride: int, padding: int, average: bool) -> Tensor:
    """`avg_pool2d` or `max_pool2d`, for images that `is_supported` accepts."""
    rows, channels, height, width = images.shape
    out = [(side + 2 * padding - size) // stride + 1 for side in (height, width)]
    output = images.new_empty(rows, *out, channels)
    job = Pool(
        FORMATS[images.dtype],
        images.data_ptr(),
        output.data_ptr(),
        rows,
        channels * images.itemsize // _LOAD,
        height,
        width,
        out[0],
        out[1],
        size,
        stride,
        padding,
        average,
    )
    backends.get_backend(images.device).run("pool", job, images.device)
    return output.permute(0, 3, 1, 2)


def _has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    backend = backends.find_backend(device)
    if device.type == "cuda":
        return backend is not None and dtype in FORMATS
    return device.type == "cpu" and dtype == torch.float32 and isinstance(backend, NativeCpu)

"""Host-to-device copies that do not synchronize."""

from collections.abc import Sequence

import torch
from torch import Tensor


def upload_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, without blocking the host until the GPU's stream is idle."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def upload_indices(
    indices: Sequence[int] | Sequence[Sequence[int]], device: torch.device
) -> Tensor:
    """`indices` as an int64 tensor on `device`. Indexing with a list would synchronize."""
    return upload_tensor(torch.tensor(indices, dtype=torch.int64, device="cpu"), device)

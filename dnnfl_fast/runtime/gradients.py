"""Contexts in which a borrowed model can be differentiated."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from dnnfl_fast.errors import InputError, is_out_of_memory
from dnnfl_fast.models.borrow import get_device_and_dtype


@contextlib.contextmanager
def enable_gradients(error_prefix: str) -> Iterator[None]:
    """Enable autograd, and raise its errors as InputErrors that start with `error_prefix`."""
    try:
        with torch.enable_grad():
            yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        reason = str(error).partition("\n")[0]
        raise InputError(f"{error_prefix}: {reason}") from error


@contextlib.contextmanager
def enable_recurrent_gradients(model: nn.Module) -> Iterator[None]:
    """Disable cuDNN if `model` has a recurrent layer on a GPU.

    cuDNN's recurrent operators have no backward pass in eval mode; torch's own do.
    """
    is_on_gpu = get_device_and_dtype(model)[0].type == "cuda"
    if not (is_on_gpu and any(isinstance(module, nn.RNNBase) for module in model.modules())):
        yield
        return
    was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled

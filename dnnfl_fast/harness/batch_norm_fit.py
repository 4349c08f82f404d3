"""How well inputs fit the running statistics of a model's first batch norm."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

BATCH_NORM_TOLERANCE = 0.25
"""The increase in `measure_batch_norm_mismatch` that rules out a normalization."""
MAX_BATCH_NORM_MISMATCH = 0.5
"""Above this, a normalization does not make the model healthy: a spread is off by 65%."""


class _StopForward(BaseException):
    """Ends a forward pass. Not an `Exception`, so that no handler in the model catches it."""


def measure_batch_norm_mismatch(model: nn.Module, *forward_passes: Callable[[], object]) -> float:
    """Measure the distance of the first batch norm's input from its running statistics.

    Args:
        model: A borrowed model.
        forward_passes: Each calls `model` on a batch, and is stopped at the first batch norm.

    Returns:
        The median over channels of the shift of the mean in standard deviations plus the log ratio
        of the standard deviations; 0 if no batch norm with running statistics is called.
    """
    norms = [m for m in model.modules() if isinstance(m, _BatchNorm) and m.running_var is not None]
    activations: dict[nn.Module, list[Tensor]] = {}

    def record_input(norm: nn.Module, args: tuple[Tensor, ...]) -> None:
        if args:
            activations.setdefault(norm, []).append(args[0].movedim(1, 0).flatten(1).float())
            raise _StopForward

    with contextlib.ExitStack() as stack:
        for module in norms:
            stack.enter_context(module.register_forward_pre_hook(record_input))
        for forward_pass in forward_passes if norms else ():
            with contextlib.suppress(_StopForward):
                forward_pass()
    if not activations:
        return 0
    norm, batches = next(iter(activations.items()))
    batch_std, batch_mean = torch.std_mean(torch.cat(batches, 1), 1, correction=0)
    mean, std = norm.get_buffer("running_mean"), norm.get_buffer("running_var").float().sqrt()
    return float(((batch_mean - mean).abs() / std + (batch_std / std).log().abs()).nanmedian())

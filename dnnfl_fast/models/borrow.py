"""Run the caller's model without modifying it."""

import contextlib
import sys
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from dnnfl_fast.errors import InputError, ModelError
from dnnfl_fast.graph.calling import find_first_tensor
from dnnfl_fast.importers import ImportedModel, import_model, is_exported


def unwrap_model(model: object) -> nn.Module:
    """Return the module inside DataParallel, DDP and torch.compile, or import an exported one."""
    if is_exported(model):
        return import_model(model)
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise InputError("TorchScript hides its layers: pass the module that it was scripted from")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise InputError("the model has lazy layers with no weights yet: run it once first")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap_model(model.module)
    if "_orig_mod" in model._modules:
        return unwrap_model(model._orig_mod)
    if any(map(is_exported, model.modules())):
        raise InputError("an exported program inside a module hides its layers: pass it alone")
    return model


def get_device_and_dtype(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """Return the device and dtype of the model's first floating-point parameter or buffer."""
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor.is_floating_point():
            return tensor.device, tensor.dtype
    return torch.device("cpu"), torch.float32


def requires_cpu(model: nn.Module) -> bool:
    """Return whether `model` has torch's int8 modules, whose packed weights cannot move."""
    return any(
        isinstance(value, torch.ScriptObject) and ".quantized." in type(module).__module__
        for module in model.modules()
        for value in vars(module).values()
    )


@contextlib.contextmanager
def borrowed(
    model: nn.Module, device: torch.device | None = None, dtype: torch.dtype | None = None
) -> Iterator[nn.Module]:
    """Put `model` in eval mode without gradients, and restore its state on exit.

    Each module's attributes are temporarily replaced: parameters by aliases that share their
    storage where possible, and buffers and hook tables by copies. Unlike a deep copy, this is
    nearly free, and works for pruned modules and for those that hold locks or closures.

    Args:
        model: An unwrapped model.
        device: The device of the replacements; by default that of each original.
        dtype: The dtype of the floating-point replacements; by default that of each original.
    """
    if device is not None and device.type != "cpu" and requires_cpu(model):
        raise InputError(f"torch's int8 modules run only on the CPU, got device={device}")
    saved = {module: dict(vars(module)) for module in model.modules()}
    replacements: dict[Tensor, Tensor] = {}
    # A module's own `train` may write to its weights, as merging a LoRA adapter does.
    overrides_train = any(m.training and type(m).train is not nn.Module.train for m in saved)

    def get_replacement(tensor: Tensor | None) -> Tensor | None:
        if tensor is not None and tensor not in replacements:
            is_parameter = isinstance(tensor, nn.Parameter)
            target_dtype = dtype if tensor.is_floating_point() else None
            # Without `copy=`, which quantized tensor subclasses may not take.
            moved = (original := tensor.detach()).to(device=device, dtype=target_dtype)
            moved = (
                moved.clone()
                if moved is original and (overrides_train or not is_parameter)
                else moved
            )
            replacements[tensor] = (
                nn.Parameter(moved, requires_grad=False) if is_parameter else moved
            )
        return None if tensor is None else replacements[tensor]

    with contextlib.ExitStack() as stack:
        # Tracing reads version counters, which tensors made in inference mode lack.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        try:
            for module, attributes in saved.items():
                for name, table in attributes.items():
                    if name in ("_parameters", "_buffers"):
                        vars(module)[name] = {
                            key: get_replacement(value) for key, value in table.items()
                        }
                    elif name.startswith("_forward_") and isinstance(table, dict):
                        vars(module)[name] = table.copy()
            if overrides_train:
                model.eval()
            for module in saved:
                module.training = False
                # Given a padding mask, it would pass its layers ragged tensors, with no shape.
                if isinstance(module, nn.TransformerEncoder):
                    module.use_nested_tensor = False
                if isinstance(module, ImportedModel):
                    module.is_borrowed = True
                if ".quantized.dynamic." in type(module).__module__:
                    module.register_forward_hook(_reject_gradients)
            yield model
        finally:
            for module, attributes in saved.items():
                vars(module).clear()
                vars(module).update(attributes)


def _reject_gradients(module: nn.Module, inputs: Any, output: Any) -> None:
    """torch would pass zeros back through a dynamically quantized layer."""
    if getattr(find_first_tensor(output), "requires_grad", False):
        raise ModelError("quantized layers have no gradients: use the float model for this")

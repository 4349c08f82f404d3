"""What a forward pass does besides computing its outputs: changing attributes, calling hooks."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_registry

# Their hooks are part of the computation (pruning, weight normalization), so the trace has them.
_TRACEABLE_HOOK_PACKAGES = ("torch", "transformers", "dnnfl_fast")


class StateSnapshot:
    """The tensors and numbers that a borrowed model's modules hold at one moment."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._values = dict(_iterate_state(model))
        self._buffer_copies = {buffer: buffer.clone() for buffer in model.buffers()}

    def find_changed_names(self, value_type: Any = object) -> list[str]:
        """The attributes of type `value_type` that have been rebound since the snapshot."""
        return [
            name
            for (module, name), value in _iterate_state(self._model)
            if isinstance(value, value_type)
            and (old_value := self._values.get((module, name))) is not value
            and (isinstance(value, Tensor) or isinstance(old_value, Tensor) or old_value != value)
        ]

    def restore(self) -> None:
        """Undo every rebinding of an attribute, and every write to a buffer."""
        for key in dict(_iterate_state(self._model)).keys() - self._values.keys():
            delattr(*key)
        for (module, name), value in self._values.items():
            (module._buffers if name in module._buffers else vars(module))[name] = value
        for buffer, copy in self._buffer_copies.items():
            if not torch.equal(buffer, copy):
                buffer.copy_(copy)


def find_user_hook(model: nn.Module) -> str | None:
    """The name of a module with a forward hook that may have side effects, if there is one."""
    hooks = module_registry._global_forward_pre_hooks | module_registry._global_forward_hooks
    if any(map(_is_user_hook, hooks.values())):
        return "every module"
    for name, module in model.named_modules():
        if any(map(_is_user_hook, (module._forward_pre_hooks | module._forward_hooks).values())):
            return name or "the model"
    return None


def _is_user_hook(hook: Any) -> bool:
    while isinstance(hook, functools.partial):
        hook = hook.func
    package = str(getattr(hook, "__module__", None)).partition(".")[0]
    return package not in _TRACEABLE_HOOK_PACKAGES


def _iterate_state(model: nn.Module) -> Iterator[tuple[tuple[nn.Module, str], Any]]:
    for module in model.modules():
        for name, value in (vars(module) | module._buffers).items():
            if value is None or isinstance(value, Tensor | int | float):
                yield (module, name), value

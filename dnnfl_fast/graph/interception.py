"""Naming the sites of an unmodified model while it runs."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from dnnfl_fast.graph import operations
from dnnfl_fast.graph.attention import decompose_attention, disable_mask_skipping
from dnnfl_fast.graph.calling import call_model, find_layer_output
from dnnfl_fast.trees import Tensors, TensorTree, get_tensors, map_tensors

SiteCallback = Callable[[str, Tensor, nn.Module | None], None]
"""Takes a site's name, its output, and its module (None for a function)."""


class ForwardInterceptor(TorchFunctionMode):
    """Calls `on_site` with each site's name and output, before anything can overwrite it.

    A module's first call has its name in `named_modules()`, and later calls add `#2`, `#3`. A
    function called in a module's `forward` is `module.function#1`, and so on. If a module and a
    function share a name, the one that is called second is numbered under `name.module` or
    `name.function`.
    """

    def __init__(self, model: nn.Module, on_site: SiteCallback) -> None:
        super().__init__()
        self.call_counts: Counter[str] = Counter()
        """How often the current pass has called each module and function, by name without `#N`."""
        self._model = model
        self._on_site = on_site
        self._module_names = {module: name for name, module in model.named_modules()}
        self._module_stack: list[nn.Module] = []
        self._name_owners: dict[str, str] = {}
        self._is_reporting = False
        self._sequence_length = 0

    @property
    def scope(self) -> str:
        """The name of the innermost running module."""
        return self._module_names[self._module_stack[-1]] if self._module_stack else ""

    def run(self, inputs: Tensors, functions: bool = True) -> Any:
        """Run one forward pass on a copy of `inputs`, since a model may write to its inputs.

        Args:
            inputs: A batch.
            functions: Whether to intercept torch functions too, which is slower than modules alone.

        Returns:
            The model's raw output.
        """
        self._module_stack, self.call_counts, self._name_owners = [], Counter(), {}
        self._sequence_length = next((t.shape[1] for t in get_tensors(inputs) if t.ndim > 1), 0)
        has_mask = isinstance(inputs, TensorTree) and any("mask" in p for p in inputs.tensors)
        copies = map_tensors(lambda t: t.clone(memory_format=torch.contiguous_format), inputs)
        inputs = self.begin(copies)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._register_hooks())
            if functions:
                # Functions are numbered by call, so every batch must make the same calls.
                if has_mask:
                    stack.enter_context(disable_mask_skipping())
                stack.enter_context(self)
            return call_model(self._model, inputs)

    def begin(self, inputs: Tensors) -> Tensors:
        """Override to see or replace the inputs of a pass."""
        return inputs

    def call(self, call: operations.Call) -> Any:
        """Override to see or replace each call of a torch function."""
        function, args, kwargs = call
        return function(*args, **kwargs)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._is_reporting:
            return func(*args, **kwargs)
        module = self._module_stack[-1] if self._module_stack else self._model
        if func is F.multi_head_attention_forward and isinstance(module, nn.MultiheadAttention):
            with self:
                if (result := decompose_attention(*args, **kwargs)) is not None:
                    return result
        result = self.call((func, args, kwargs))
        op = operations.get_operation_name(func)
        if isinstance(result, Tensor) and self._is_function_site(op, module):
            prefix, count = self._count_call(f"{self.scope}.{op}".lstrip("."), "function")
            self._report_site(f"{prefix}#{count}", result, None)
        return result

    def _is_function_site(self, op: str, module: nn.Module) -> bool:
        """Whether a call of `op` in `module` is a site. torch's leaf modules are sites already."""
        if not operations.get_op_spec(op).is_site:
            return False
        if type(module) is nn.MultiheadAttention:
            return op == "linear"
        is_leaf = type(module).__module__.startswith("torch.nn.") and not module._modules
        is_leaf = is_leaf or getattr(type(module), "is_leaf", False) is True
        return not is_leaf or module is self._model

    def _count_call(self, name: str, owner: str) -> tuple[str, int]:
        """The prefix under which a "module" or "function" `name` is numbered, and its number."""
        while self._name_owners.setdefault(name, owner) != owner:
            name = f"{name}.{owner}"
        self.call_counts[name] += 1
        return name, self.call_counts[name]

    def _report_site(self, name: str, output: Tensor, module: nn.Module | None) -> None:
        self._is_reporting = True
        try:
            self._on_site(name, output, module)
        finally:
            self._is_reporting = False

    def _enter_module(self, module: nn.Module, inputs: Any) -> None:
        self._module_stack.append(module)

    def _exit_module(self, module: nn.Module, inputs: Any, output: Any) -> None:
        self._module_stack.pop()
        name = self._module_names[module]
        prefix, count = self._count_call(name, "module")
        tensor = find_layer_output(module, output, self._sequence_length)
        if module is not self._model and tensor is not None:
            self._report_site(f"{prefix}#{count}" if count > 1 else name, tensor, module)

    @contextlib.contextmanager
    def _register_hooks(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for module in self._module_names:
                hooks.enter_context(
                    module.register_forward_pre_hook(self._enter_module, prepend=True)
                )
                hooks.enter_context(module.register_forward_hook(self._exit_module))
            yield

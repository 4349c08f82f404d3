"""Changing the precision of whole modules: torchao's, dynamically quantized ones, and float16."""

import contextlib
import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_map_only

from dnnfl_fast.graph import Trace
from dnnfl_fast.graph.calling import call_model, find_first_tensor
from dnnfl_fast.importers.grid import Grid
from dnnfl_fast.models import get_device_and_dtype
from dnnfl_fast.quantization.quantizers import Backend, Plan, Quantizer, Rounding, Visitor
from dnnfl_fast.runtime import copy_model
from dnnfl_fast.trees import Tensors, move_tensors

_MAX_WEIGHT_ERROR = 0.5
_PRODUCT_KINDS = ("product", "attention", "dense", "convolution", "normalization")


@dataclass(frozen=True)
class CastInputs:
    """A forward pre-hook that casts floating-point arguments to `dtype`."""

    dtype: torch.dtype

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return _cast((args, kwargs), self.dtype)


@dataclass(frozen=True)
class CastOutputs:
    """A forward hook that casts floating-point results to `dtype`."""

    dtype: torch.dtype

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        return _cast(output, self.dtype)


class ModuleBackend(Backend):
    """Each module of lower precision than the reference's of the same name is one quantizer."""

    name = "modules"

    def __init__(
        self, model: nn.Module, trace: Trace, reference: nn.Module, reference_trace: Trace
    ) -> None:
        self._model, self._trace = model, trace
        self._reference, self._reference_trace = reference, reference_trace
        self._device, self._dtype = get_device_and_dtype(model)
        self._reference_device, self._reference_dtype = get_device_and_dtype(reference)
        originals, modules = dict(reference.named_modules()), dict(model.named_modules())
        called_names = (trace.call_counts.keys() & modules.keys()) - {""}
        names = [
            name
            for name, original in originals.items()
            if name in called_names and _is_rounding_of(modules[name], original)
        ]
        self.quantizers = [
            Quantizer(name, "layer", name, name, frozenset([name])) for name in names
        ]

    def run_float(self, inputs: Tensors, visit: Visitor) -> Tensors:
        def visit_output(
            quantizer: Quantizer, original: nn.Module, args: Any, kwargs: Any, output: Any
        ) -> Any:
            if not isinstance(output, Tensor) or not output.is_floating_point():
                return output
            module = self._model.get_submodule(quantizer.name)
            with torch.no_grad():
                moved = tree_map_only(Tensor, lambda t: t.to(self._device), (args, kwargs))
                args, kwargs = _cast(moved, self._dtype)
                rounded = module(*args, **kwargs).to(output)
            axis = output.ndim - 1 if output.ndim < 4 and "Conv" not in str(type(original)) else 1
            rounding = Rounding(quantizer, output, rounded.clone, axis)
            get_cause = partial(_find_cause, rounding, module, original, find_first_tensor(args))
            # A copy, since the model may overwrite it before the backward pass reads it.
            return visit(replace(rounding, get_cause=get_cause)).clone()

        with contextlib.ExitStack() as hooks:
            for quantizer in self.quantizers:
                original, hook = self._reference.get_submodule(quantizer.name), visit_output
                handle = original.register_forward_hook(partial(hook, quantizer), with_kwargs=True)
                hooks.enter_context(handle)
            moved = move_tensors(inputs, self._reference_device, self._reference_dtype)
            output = call_model(self._reference, moved)
        outputs = self._reference_trace.select_outputs(output, len(inputs))
        return move_tensors(outputs, inputs.device)

    def build(self, plan: Plan) -> nn.Module:
        model = copy_model(self._model)
        for module in model.modules():
            vars(module).pop("extra_repr", None)  # torchao's cannot be pickled.
        for name in plan.float_operations:
            original = copy.deepcopy(self._reference.get_submodule(name))
            model.set_submodule(name, original.to(get_device_and_dtype(self._model)[0]))
        if plan.float_operations and self._dtype != self._reference_dtype:
            for name, module in model.named_modules():
                is_float = name in plan.float_operations
                if is_float or _is_leaf_with_weights(module):
                    dtype = self._reference_dtype if is_float else self._dtype
                    module.register_forward_pre_hook(CastInputs(dtype), with_kwargs=True)
                if is_float and self._reaches_product(name):
                    module.register_forward_hook(CastOutputs(self._dtype))
        return model

    def _reaches_product(self, name: str) -> bool:
        """Whether the module's output reaches a function that rejects operands of mixed dtypes.

        Any other output stays in the reference's dtype up to the next module with weights, so
        that it cannot overflow between two modules of that dtype.
        """
        modules, graph = dict(self._model.named_modules()), self._trace.graph
        reached: set[int] = set()
        for node in graph.nodes:
            if node.scope == name:
                reached.add(node.id)
            elif not reached.isdisjoint(node.inputs) and not (
                node.scope in modules and _is_leaf_with_weights(modules[node.scope])
            ):
                if node.spec.kind in _PRODUCT_KINDS:
                    return True
                reached.add(node.id)
        return False


def _cast(tree: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, tree)


def _is_leaf_with_weights(module: nn.Module) -> bool:
    return not module._modules and next(module.parameters(), None) is not None


def _get_rounded_weight(module: nn.Module) -> Tensor | None:
    """The module's weight in floating point, if it is stored in a quantized form."""
    weight: Any = getattr(module, "weight", None)
    if ".quantized.dynamic." in type(module).__module__ and callable(weight):
        return weight().dequantize()  # type: ignore[no-any-return]
    is_packed = is_traceable_wrapper_subclass(weight)
    return weight.dequantize() if is_packed else None


def _is_rounding_of(module: nn.Module, original: nn.Module) -> bool:
    if not _is_leaf_with_weights(original):
        return False
    expected = next(original.parameters())
    if (weight := _get_rounded_weight(module)) is None:
        weight = next(module.parameters(), expected)
        if weight.itemsize >= expected.itemsize or type(module) is not type(original):
            return False
        # Casting the original reproduces a weight that overflowed, too.
        return weight.shape == expected.shape and torch.equal(weight, expected.to(weight))
    return weight.shape == expected.shape and bool(
        (weight.to(expected) - expected).norm() <= _MAX_WEIGHT_ERROR * expected.norm()
    )


def _find_cause(
    rounding: Rounding, module: nn.Module, original: nn.Module, inputs: Tensor | None
) -> Rounding:
    """For a quantized dense layer, the rounding of its weights or of its inputs."""
    if not isinstance(original, nn.Linear) or (weight := _get_rounded_weight(module)) is None:
        return rounding
    assert inputs is not None
    weight, inputs = weight.to(original.weight), inputs.to(original.weight)
    weight_error = (inputs @ (weight - original.weight).T).norm()
    if 2 * weight_error >= (rounding.compute_rounded() - rounding.values).norm():
        return Rounding(rounding.quantizer, original.weight, weight.clone, 1)
    grid = Grid.from_range(inputs.min(), inputs.max(), 0, 255)
    return Rounding(rounding.quantizer, inputs, partial(grid.round, inputs), inputs.ndim - 1)

"""Rewriting the int8 operations of `convert_fx` as dequantize, a float operation and quantize."""

import copy
import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from dnnfl_fast.errors import InputError
from dnnfl_fast.importers.fx_model import STEP_NAME_KEY, get_module_name, get_operator_name

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "matmul": torch.matmul,
    "cat": torch.cat,
    "hardswish": F.hardswish,
}


def get_operation_name(node: fx.Node) -> str:
    """The module of the first call of a module; otherwise the node's name."""
    calls = node.graph.find_nodes(op="call_module", target=node.target, sort=True)
    return str(node.target) if calls and calls[0] is node else node.name


def expand_quantized_nodes(model: fx.GraphModule, names: Collection[str] | None = None) -> None:
    """Rewrite the operations called `names`, by default all. The quantize node takes the name.

    Raises:
        InputError: If an operation has no known floating-point counterpart.
    """
    operation_names = {node: get_operation_name(node) for node in model.graph.nodes}
    for node, name in operation_names.items():
        if _is_quantized(model, node) and (names is None or name in names):
            with model.graph.inserting_before(node):
                _expand_node(model, node, name)
    model.delete_all_unused_submodules()


def add_constant(model: fx.GraphModule, name: str, tensor: Tensor) -> fx.Node:
    """Register `tensor` as a buffer, and add a node that reads it."""
    while hasattr(model, name):
        name += "_"
    model.register_buffer(name, tensor)
    return model.graph.get_attr(name)


def _is_quantized(model: fx.GraphModule, node: fx.Node) -> bool:
    if node.op == "call_module":
        module = model.get_submodule(str(node.target))
        return ".quantized." in type(module).__module__ and not isinstance(module, nn.Dropout)
    return str(getattr(node.target, "_qualified_op_name", "")).startswith("quantized::")


def _expand_node(model: fx.GraphModule, node: fx.Node, name: str) -> None:
    graph, module_name = model.graph, get_module_name(node)

    def dequantize(operands: Any) -> Any:
        return fx.node.map_arg(operands, lambda each: graph.call_method("dequantize", (each,)))

    if node.op == "call_module":
        module: Any = model.get_submodule(module_name := str(node.target))
        op = type(module).__name__
        result = _call_float_module(model, node, module, dequantize(node.args))
        parameters = float(module.scale), int(module.zero_point)
    else:
        op = get_operator_name(node)
        if op.removesuffix("_relu") not in _FUNCTIONS or len(node.args) < 3:
            raise InputError(f"unsupported quantized operator: {op} (node {node.name})")
        result = graph.call_function(
            _FUNCTIONS[op.removesuffix("_relu")], dequantize(node.args[:-2])
        )
        parameters = node.args[-2:]  # type: ignore[assignment]
    result.meta |= {STEP_NAME_KEY: name, "nn_module_stack": {"": (module_name, "")}}
    if "relu" in op.lower() and op != "LeakyReLU":
        result = graph.call_function(F.relu, (result,))
    node.op, node.target, node.kwargs = "call_function", torch.quantize_per_tensor, {}
    node.args = (result, *parameters, torch.quint8)


def _call_float_module(
    model: fx.GraphModule, node: fx.Node, module: Any, operands: tuple[Any, ...]
) -> fx.Node:
    names = (base.__name__ for base in type(module).__mro__)
    name = next(name for name in names if hasattr(nn, name))
    is_static = ".dynamic." not in type(module).__module__ and hasattr(module, "scale")
    is_layer = name in ("Linear", "Conv1d", "Conv2d", "Conv3d")
    is_plain_layer = is_layer and type(module).__name__.replace("ReLU", "") == name
    if is_static and is_plain_layer and getattr(module, "padding_mode", "zeros") == "zeros":
        weight = add_constant(model, f"{node.name}_weight", module.weight())
        bias = module.bias()
        bias = None if bias is None else add_constant(model, f"{node.name}_bias", bias.detach())
        options = () if name == "Linear" else ("stride", "padding", "dilation", "groups")
        dequantized = model.graph.call_method("dequantize", (weight,))
        args = (*operands, dequantized, bias, *(getattr(module, option) for option in options))
        return model.graph.call_function(getattr(F, name.lower()), args)
    if not is_static or is_layer or name == "Module":
        raise InputError(f"unsupported quantized module: {type(module).__name__} ({node.target})")
    # These keep their weights in floating point, under the names of their float counterparts.
    counterpart = copy.deepcopy(module)
    counterpart.__class__ = getattr(nn, name)
    model.add_submodule(f"{node.name}_float", counterpart)
    return model.graph.call_module(f"{node.name}_float", operands)

"""Converting an ONNX graph to a program."""

import ast
import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional as F

from dnnfl_fast.errors import InputError
from dnnfl_fast.importers.onnx_operators import OPERATORS, ROLES, create_grid, get_torch_dtype
from dnnfl_fast.importers.onnx_runtime import RuntimeNode
from dnnfl_fast.importers.program import InputSpec, Program, Ref, Step

TRANSPOSED_SUFFIX = "/transposed"
"""Ends the name of a MatMul's constant operand, which the program stores as `F.linear` takes it."""

# The operators whose floating-point constants are weights, with the number of leading inputs.
_WEIGHT_INPUT_COUNTS = dict.fromkeys(
    "Conv ConvTranspose Gemm MatMul Gather Add Sub Mul PRelu Expand BatchNormalization "
    "LayerNormalization RMSNormalization InstanceNormalization GroupNormalization".split(),
    3,
) | {"LSTM": 4, "GRU": 4, "Concat": 2, "Slice": 1}
# These raise `NotImplementedError` for some values of their attributes or inputs.
_PARTLY_TRANSLATED = frozenset(
    "Resize Pad ScatterND ScatterElements ConvTranspose AveragePool Attention LSTM GRU".split()
)
_OUTPUT_COUNTS = {"DynamicQuantizeLinear": 3, "LSTM": 3, "GRU": 2, "TopK": 2}


def convert_graph(model: ir.Model) -> Program:
    """Convert `model`, which has no functions or integer operators.

    A node that has no torch translation runs in ONNX Runtime.
    """
    converter = _GraphConverter(model)
    steps = converter.convert_nodes(model.graph)
    inputs = {
        str(value.name): _get_input_spec(value)
        for value in model.graph.inputs
        if value.const_value is None
    }
    if not inputs:
        raise InputError("the ONNX graph has no inputs")
    outputs = {str(value.name): Ref(str(value.name)) for value in model.graph.outputs}
    used = {*outputs, *(name for step in steps for name in step.inputs)}
    return Program(
        steps,
        {name: tensor for name, tensor in converter.constants.items() if name in used},
        inputs,
        outputs if len(outputs) > 1 else next(iter(outputs.values())),
        converter.trainable,
    )


def convert_tensor(tensor: ir.TensorProtocol) -> Tensor:
    """A copy of `tensor`. Integers of 4 or 16 bits widen to a type that torch computes with."""
    dtype, array = tensor.dtype, tensor.numpy()
    if dtype.is_integer() and (dtype.bitwidth < 8 or dtype == ir.DataType.UINT16):
        return torch.from_numpy(array.astype(np.int8 if dtype.bitwidth < 8 else np.int32))
    if dtype == ir.DataType.BFLOAT16:
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(np.array(array))


class _GraphConverter:
    """Collects the constants of a graph and of its branches, whose names are unique."""

    def __init__(self, model: ir.Model) -> None:
        self.constants: dict[str, Tensor] = {}
        self.trainable: set[str] = set()
        self._model, self._opset = model, model.opset_imports.get("", 1)

    def convert_nodes(self, graph: ir.Graph) -> list[Step]:
        steps = []
        for node in graph:
            try:
                steps.append(self._convert_node(node))
            except (NotImplementedError, TypeError):
                function = RuntimeNode(node, self._model)
                args = tuple(map(self._convert_input, function.operands))
                outputs = tuple(value.name for value in node.outputs if value.name)
                name, module = str(node.name), _get_module_name(node)
                steps.append(Step(name, node.op_type, function, args, {}, outputs, module))
        for value in graph.outputs:
            self._convert_input(value)
        return steps

    def _convert_node(self, node: ir.Node) -> Step:
        op = _get_operator_name(node)
        if op not in OPERATORS and op != "If":
            raise NotImplementedError
        args = [self._convert_input(value) for value in node.inputs]
        while args and args[-1] is None:
            args.pop()
        outputs = tuple(value.name or "" for value in node.outputs)
        create_step = functools.partial(
            Step, str(node.name), node.op_type, outputs=outputs, module=_get_module_name(node)
        )
        if op == "If":
            return create_step(*self._convert_branches(node, args[0]))
        function, role = OPERATORS[op], ROLES.get(op, "compute")
        kwargs = {name: _convert_attribute(each) for name, each in node.attributes.items()}
        if op == "Split":
            kwargs["num_outputs"] = len(outputs)
        elif (count := _OUTPUT_COUNTS.get(op, 1)) > 1:
            create_step = functools.partial(create_step, outputs=(*outputs, *[""] * count)[:count])
        elif any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
            raise NotImplementedError
        else:
            create_step = functools.partial(create_step, outputs=outputs[:1])
        if op == "MatMul" and (weight := self._transpose_weight(args[1])):
            function, args[1] = F.linear, weight
        if op in ("QuantizeLinear", "DequantizeLinear"):
            kwargs["limits"] = _get_integer_limits(node)
            create_step = functools.partial(create_step, get_grid=create_grid)
        with contextlib.suppress(ValueError):  # torch's built-in functions have no signature.
            signature = inspect.signature(function)
            kwargs |= {"opset": self._opset} if "opset" in signature.parameters else {}
            signature.bind(*args, **kwargs)
        for arg in args[: _WEIGHT_INPUT_COUNTS.get(op, 0)]:
            tensor = self.constants.get(arg.name) if arg else None
            if arg and tensor is not None and tensor.is_floating_point() and tensor.numel() > 1:
                self.trainable.add(arg.name)
        if op in _PARTLY_TRANSLATED:
            function = functools.partial(
                _call_or_fall_back, function, node, RuntimeNode(node, self._model)
            )
        return create_step(function, tuple(args), kwargs, role=role)

    def _convert_input(self, value: ir.Value | None) -> Ref | None:
        if value is None or not value.name:
            return None
        if value.const_value is not None and value.name not in self.constants:
            self.constants[value.name] = convert_tensor(value.const_value)
        return Ref(value.name)

    def _transpose_weight(self, operand: Ref | None) -> Ref | None:
        weight = self.constants.get(operand.name) if operand else None
        if operand is None or weight is None or weight.ndim != 2 or not weight.is_floating_point():
            return None
        name = operand.name + TRANSPOSED_SUFFIX
        self.constants.setdefault(name, weight.T.contiguous())
        return Ref(name)

    def _convert_branches(
        self, node: ir.Node, condition: Ref | None
    ) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        """An If as a function of its condition and of the outer values that its branches read."""
        branches, names = [], set[str]()
        for attribute in ("else_branch", "then_branch"):
            graph = node.attributes[attribute].as_graph()
            refs = tuple(Ref(str(value.name)) for value in graph.outputs)
            branch = Program(self.convert_nodes(graph), {}, {}, refs if len(refs) > 1 else refs[0])
            names |= {*branch.consumers, *branch.output_names} - branch.producers.keys()
            branches.append(branch)
        outer_values = {name: Ref(name) for name in sorted(names)}
        return functools.partial(_run_branch, branches), (condition, outer_values), {}


def _call_or_fall_back(
    function: Callable[..., Any], node: ir.Node, fallback: RuntimeNode, *args: Any, **kwargs: Any
) -> Any:
    try:
        return function(*args, **kwargs)
    except NotImplementedError:
        by_value = dict(zip(node.inputs, args, strict=False))
        results = fallback(*(by_value[value] for value in fallback.operands))
    if node.op_type not in _OUTPUT_COUNTS:
        return results[0] if isinstance(results, tuple) else results
    remaining = iter(results if isinstance(results, tuple) else [results])
    return tuple(next(remaining) if value.name else None for value in node.outputs)


def _run_branch(branches: Sequence[Program], condition: Tensor, values: dict[str, Any]) -> Any:
    return branches[bool(condition)].run(values)


def _get_operator_name(node: ir.Node) -> str:
    is_standard = not node.domain or node.op_type in ("QuantizeLinear", "DequantizeLinear")
    return node.op_type if is_standard else f"{node.domain}.{node.op_type}"


def _get_module_name(node: ir.Node) -> str:
    """The innermost module that `torch.onnx.export` recorded. The last scope is the node's own."""
    with contextlib.suppress(ValueError, SyntaxError, LookupError, TypeError):
        return str(ast.literal_eval(node.metadata_props["pkg.torch.onnx.name_scopes"])[-2])
    # The TorchScript exporter writes "/layer1/layer1.0/conv1/Conv" for layer1.0.conv1.
    scopes = str(node.name).split("/")[1:-1]
    pairs = zip(scopes, [*scopes[1:], ""], strict=False)
    return ".".join(scope for scope, inner in pairs if not inner.startswith(f"{scope}."))


def _convert_attribute(attribute: ir.Attr) -> Any:
    if attribute.type == ir.AttributeType.TENSOR:
        return convert_tensor(attribute.as_tensor())
    return attribute.value


def _get_integer_limits(node: ir.Node) -> tuple[int, int]:
    """The range of the integer type that a QuantizeLinear writes or a DequantizeLinear reads."""
    typed_values = [*node.inputs[2:], node.inputs[0] if node.op_type[0] == "D" else None]
    dtypes = [
        value.dtype if value.const_value is None else value.const_value.dtype
        for value in typed_values
        if value is not None
    ]
    default = node.attributes.get_int("output_dtype") if node.op_type[0] == "Q" else None
    dtype = next(filter(None, dtypes), ir.DataType(default or ir.DataType.UINT8))
    if not dtype.is_integer():
        raise NotImplementedError
    return int(dtype.min), int(dtype.max)


def _get_input_spec(value: ir.Value) -> InputSpec:
    if not isinstance(value.type, ir.TensorType) or value.dtype in (None, ir.DataType.STRING):
        raise InputError(f"input {value.name} must be a numeric tensor, got {value.type}")
    if value.shape is None:
        return InputSpec(get_torch_dtype(value.type.dtype), None)
    sizes = (size if isinstance(size, int) and size > 0 else None for size in value.shape)
    return InputSpec(get_torch_dtype(value.type.dtype), tuple(sizes))

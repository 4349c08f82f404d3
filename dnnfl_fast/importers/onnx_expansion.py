"""Rewriting ONNX's integer operators as DequantizeLinear, a float operator and QuantizeLinear.

Integer tensors and the operator's node keep their names, so they identify the same quantizers and
operations before and after.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

_UNARY_TYPES = ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")
_FLOAT_TYPES = {
    "QGemm": "Gemm",
    "MatMulInteger": "MatMul",
    "ConvInteger": "Conv",
    **{f"QLinear{name}": name for name in ("Conv", "MatMul", "Add", "Mul", *_UNARY_TYPES)},
    **{f"QLinear{name}": name for name in ("Concat", "Where")},
}

_PACKED_TYPES = {4: ir.DataType.UINT4, 8: ir.DataType.UINT8}

type _Operand = Sequence[ir.Value | None]
"""Integers, their scale and their zero point."""


def expand_integer_operators(model: ir.Model, names: Collection[str] | None = None) -> None:
    """Rewrite the nodes of `model` called `names`, by default all, that are integer operators."""
    for node in list(model.graph):
        if names is not None and node.name not in names:
            continue
        if node.op_type == "MatMulNBits":
            _expand_packed(node)
        elif node.op_type in _FLOAT_TYPES:
            expand = _expand_dynamic if node.op_type.endswith("Integer") else _expand_static
            expand(node)


def add_constant(graph: ir.Graph, name: str, array: Any) -> ir.Value:
    """Add an initializer called `name`, with a suffix if that is taken."""
    while name in graph.initializers:
        name += "_"
    tensor = ir.tensor(array, name=name)
    value = ir.Value(name=name, const_value=tensor, type=ir.TensorType(tensor.dtype))
    value.shape = tensor.shape  # type: ignore[assignment]
    graph.register_initializer(value)
    return value


def _expand_static(node: ir.Node) -> None:
    op, inputs = _FLOAT_TYPES[node.op_type], [*node.inputs, *[None] * 9]
    attributes = {k: v for k, v in node.attributes.items() if k not in ("channels_last", "opset")}
    if node.attributes.get_int("channels_last"):
        return
    bias, plain = None, []
    if op == "Concat":
        result = inputs[:2]
        operands = [inputs[start : start + 3] for start in range(2, len(node.inputs), 3)]
    elif op == "Where":
        plain, operands, result = inputs[:1], [inputs[1:4], inputs[4:7]], inputs[7:9]
    elif op in _UNARY_TYPES:
        operands, result = [inputs[:3]], inputs[3:5]
    else:
        operands = [inputs[:3], inputs[3:6]]
        result, bias = (inputs[7:9], inputs[6]) if op == "Gemm" else (inputs[6:8], inputs[8])
    values = _dequantize_operands(node, operands)
    if bias is not None:
        scales = [operand[1].const_value.numpy() for operand in operands]  # type: ignore[union-attr]
        scale = scales[0].reshape(()) * scales[1] * node.attributes.get_float("alpha", 1.0)
        assert node.graph is not None
        scale_value = add_constant(node.graph, f"{node.name}_bias_scale", scale)
        values.append(_insert_node(node, "DequantizeLinear", "bias", [bias, scale_value], axis=0))
    output = _insert_node(node, op, "", [*plain, *values], **attributes)
    if result[0] is not None:
        output = _insert_node(node, "QuantizeLinear", "quantize", [output, *result])
    _replace_nodes([node], output)


def _expand_dynamic(node: ir.Node) -> None:
    """Expand the product of integers, its Cast to float, and its Mul by the product of scales."""
    chain = [node]
    for op_type in ("Cast", "Mul"):
        consumers = chain[-1].outputs[0].consumers()
        if [consumer.op_type for consumer in consumers] != [op_type]:
            return
        chain += consumers
    factor = next(value for value in chain[-1].inputs if value is not chain[-2].outputs[0])
    product = None if factor is None else factor.producer()
    if product is None or product.op_type != "Mul":
        return
    data, weight, data_zero_point, weight_zero_point = [*node.inputs, None, None][:4]
    quantizer = None if data is None else data.producer()
    scales = list(product.inputs)
    if quantizer is not None and scales[1] in quantizer.outputs:
        scales.reverse()
    operands = [(data, scales[0], data_zero_point), (weight, scales[1], weight_zero_point)]
    values = _dequantize_operands(node, operands)
    output = _insert_node(node, _FLOAT_TYPES[node.op_type], "", values, **node.attributes)
    _replace_nodes(chain, output)
    if not product.outputs[0].uses():
        assert product.graph is not None
        product.graph.remove(product, safe=True)


def _expand_packed(node: ir.Node) -> None:
    """Expand a product with a weight that is packed by output, in blocks that share a scale."""
    data, *parameters, group_indices, bias = [*node.inputs, None, None, None][:6]
    bits, size, output_count, block_size = (
        node.attributes.get_int(name, 4) for name in ("bits", "K", "N", "block_size")
    )
    constants = [value.const_value for value in parameters if value is not None]
    arrays = [each.numpy().reshape(output_count, -1) for each in constants if each is not None]
    if bits not in _PACKED_TYPES or group_indices is not None or len(arrays) < len(constants):
        return
    packed, scales, *zero_points = arrays
    if zero_points and zero_points[0].dtype != np.uint8:
        return

    def unpack(array: np.ndarray, count: int) -> np.ndarray:
        fields = [array >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
        integers = np.stack(fields, -1).reshape(output_count, -1)[:, :count]
        return integers.T.astype(_PACKED_TYPES[bits].numpy(), order="C")

    # The default zero point is the middle integer.
    zero_points = zero_points or [np.full(scales.shape, 0x88 if bits == 4 else 0x80, np.uint8)]
    operands = {
        "weight": unpack(packed, size),
        "scale": np.ascontiguousarray(scales.T),
        "zero_point": unpack(zero_points[0], scales.shape[1]),
    }
    assert node.graph is not None
    values = [add_constant(node.graph, f"{node.name}_{k}", array) for k, array in operands.items()]
    weight = _insert_node(node, "DequantizeLinear", "input1", values, axis=0, block_size=block_size)
    output = _insert_node(node, "MatMul", "", [data, weight])
    _replace_nodes(
        [node], output if bias is None else _insert_node(node, "Add", "bias", [output, bias])
    )


def _dequantize_operands(node: ir.Node, operands: Sequence[_Operand]) -> list[ir.Value | None]:
    """A scale per channel belongs to a weight, along the axis of the operator's outputs."""
    axis = 0 if "Conv" in node.op_type or node.attributes.get_int("transB") else -1
    return [
        _insert_node(node, "DequantizeLinear", f"input{index}", operand, axis=axis)
        for index, operand in enumerate(operands)
    ]


def _insert_node(
    original: ir.Node, op: str, suffix: str, inputs: Sequence[ir.Value | None], **attributes: Any
) -> ir.Value:
    name = f"{original.name}_{suffix}" if suffix else original.name
    assert original.graph is not None
    opsets = original.graph.opset_imports
    node = ir.node(op, inputs, attributes, name=name, metadata_props=dict(original.metadata_props))
    if op == "DequantizeLinear" and opsets.get("", 0) < 13:  # ONNX's own has no axis yet.
        node.domain = "com.microsoft"
        opsets.setdefault(node.domain, 1)
    node.outputs[0].name = f"{name}_expanded_output"
    original.prepend(node)
    return node.outputs[0]


def _replace_nodes(nodes: Sequence[ir.Node], output: ir.Value) -> None:
    """Remove `nodes`, and give `output` the name and the consumers of the last one's output."""
    old, graph = nodes[-1].outputs[0], nodes[-1].graph
    assert graph is not None
    output.name, output.type, output.shape = old.name, old.type, old.shape
    old.replace_all_uses_with(output, replace_graph_outputs=True)
    graph.remove(nodes, safe=True)

"""Edits to the quantizers of an ONNX graph in QDQ form."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from dnnfl_fast.importers.grid import Grid
from dnnfl_fast.importers.onnx_expansion import add_constant
from dnnfl_fast.quantization.originals import Limits

_MAX_BIAS_INTEGER = 1 << 30
"""Half of the accumulator's range. The products need the rest."""


def bypass_quantizer(integers: ir.Value, source: ir.Value) -> None:
    """Make the nodes that pass on or dequantize `integers` pass on the float tensor `source`."""
    for node in list(list_integer_nodes(integers)):
        if node.op_type == "DequantizeLinear":
            node.op_type, node.domain = "Identity", ""
            node.resize_inputs(1)
            node.attributes.clear()
        else:
            for output in node.outputs:
                output.type = None
    integers.replace_all_uses_with(source)


def list_integer_nodes(integers: ir.Value) -> Iterator[ir.Node]:
    """The nodes that pass `integers` on, and those that dequantize the result."""
    for node in integers.consumers():
        if node.op_type not in ("Shape", "Size"):
            yield node
            for output in (
                node.outputs if node.op_type not in ("DequantizeLinear", "Identity") else ()
            ):
                yield from list_integer_nodes(output)


def insert_clamp(quantize: ir.Node, limits: Limits) -> ir.Value:
    """Add the activation that `quantize` stood in for, and return its output."""
    name, inputs, graph = f"{quantize.name}_activation", [quantize.inputs[0]], quantize.graph
    assert graph is not None
    is_relu = limits == (0, math.inf)
    if not is_relu:
        dtype = read_constant(quantize.inputs[1]).dtype
        inputs += [add_constant(graph, f"{name}_limit", np.array(each, dtype)) for each in limits]
    node = ir.node("Relu" if is_relu else "Clip", inputs, name=name)
    node.outputs[0].name = f"{name}_output"
    quantize.prepend(node)
    return node.outputs[0]


def set_grid(integers: ir.Value, grid: Grid) -> None:
    """Give the quantizer of `integers` the zero point and the largest scale of `grid`."""
    writer, graph = integers.producer(), integers.graph
    assert writer is not None and graph is not None
    signed_type = np.int8 if grid.maximum < 1 << 8 else np.int16
    dtype: DTypeLike = signed_type if grid.minimum else np.uint8
    if len(writer.inputs) > 2 and writer.inputs[2] is not None:
        dtype = read_constant(writer.inputs[2]).dtype
    scale = np.array(float(grid.scale.max()), read_constant(writer.inputs[1]).dtype)
    parameters = [
        add_constant(graph, f"{integers.name}_scale", scale),
        add_constant(graph, f"{integers.name}_zero_point", np.array(int(grid.zero_point), dtype)),
    ]
    readers = [node for node in list_integer_nodes(integers) if node.op_type == "DequantizeLinear"]
    for node in (writer, *readers):
        node.resize_inputs(3)
        for index, value in enumerate(parameters, 1):
            node.replace_input_with(index, value)


def multiply_inputs(uses: Sequence[tuple[ir.Node, int]], factors: Tensor) -> None:
    """Insert one Mul by `factors` for `uses`, which are nodes and indices of one same input."""
    if not uses:
        return
    first, graph = uses[0][0], uses[0][0].graph
    assert graph is not None
    source, name = first.inputs[uses[0][1]], f"{first.name}_input{uses[0][1]}_equalization"
    node = ir.node(
        "Mul", [source, add_constant(graph, f"{name}_factors", factors.numpy())], name=name
    )
    node.outputs[0].name = f"{name}_output"
    if source is not None and (writer := source.producer()) is not None:
        writer.append(node)
    else:
        first.prepend(node)
    for reader, index in uses:
        reader.replace_input_with(index, node.outputs[0])


def _copy_dequantize_node(reader: ir.Node, index: int) -> ir.Node:
    """Give input `index` of `reader` a DequantizeLinear that no other node reads, and return it."""
    shared = get_producer(reader, index)
    name = f"{shared.name}_{reader.name}_{index}"
    node = ir.node(
        shared.op_type, shared.inputs, shared.attributes, domain=shared.domain, name=name
    )
    node.outputs[0].name = f"{name}_output"
    reader.prepend(node)
    reader.replace_input_with(index, node.outputs[0])
    return node


def find_integer_bias(node: ir.Node) -> str:
    """The name of the int32 bias of `node`, if that is a layer with static scales; else empty."""
    writers = [value and value.producer() for value in node.inputs]
    if node.op_type not in ("Conv", "ConvTranspose", "Gemm") or len(writers) < 3:
        return ""
    if not all(each and each.op_type == "DequantizeLinear" for each in writers):
        return ""
    bias, data_scale = get_producer(node, 2).inputs[0], get_producer(node, 0).inputs[1]
    constants = [
        value and value.const_value for value in (bias, get_producer(node, 1).inputs[0], data_scale)
    ]
    is_static = all(each is not None for each in constants) and read_constant(data_scale).size == 1
    return str(bias.name) if bias and is_static and read_constant(bias).dtype == np.int32 else ""


def quantize_bias(layer: ir.Node, bias: Tensor) -> None:
    """Write `bias` at the scale that integer kernels assume: the input's times the weight's.

    Where it would overflow, as for a channel whose weights are near 0, the weight's scale grows.
    """
    data_scale, weight_scale = (_read_tensor(get_producer(layer, i), 1) for i in (0, 1))
    data_scale = data_scale.reshape(()) * layer.attributes.get_float("alpha", 1.0)
    min_scale = bias.abs().flatten() / (data_scale * _MAX_BIAS_INTEGER)
    new_scale = weight_scale.maximum(min_scale if weight_scale.numel() > 1 else min_scale.max())
    if not torch.equal(new_scale, weight_scale):
        node = _copy_dequantize_node(layer, 1)
        integers = _read_tensor(node, 0)
        has_zero_point = len(node.inputs) > 2 and node.inputs[2] is not None
        zero_point = _read_tensor(node, 2) if has_zero_point else torch.zeros(())
        axis = node.attributes.get_int("axis", 1)
        # A larger scale moves integers toward the zero point, so no limits are needed.
        old, new = (
            Grid(s, zero_point, -(1 << 16), 1 << 16, axis) for s in (weight_scale, new_scale)
        )
        replace_constant(node, 0, new.quantize(old.dequantize(integers)))
        replace_constant(node, 1, new_scale)
    node, scale = get_producer(layer, 2), data_scale * new_scale
    replace_constant(node, 0, (bias.double() / scale).round())
    replace_constant(node, 1, scale.squeeze())
    node.resize_inputs(2)  # The zero point of a bias is 0.
    if scale.numel() > 1:
        node.attributes["axis"] = ir.AttrInt64("axis", -1)


def replace_constant(node: ir.Node, index: int, values: Tensor) -> None:
    """Replace the constant input `index` of `node` with `values`, in the same element type."""
    old = node.inputs[index]
    assert node.graph is not None and old is not None
    array = values.numpy().astype(read_constant(old).dtype, order="C")
    node.replace_input_with(index, add_constant(node.graph, f"{old.name}_new", array))


def overwrite_constant(constant: ir.Value, values: Tensor) -> None:
    """Give `constant` the elements `values`, for every node that reads it."""
    array = values.numpy().astype(read_constant(constant).dtype, order="C")
    constant.const_value = ir.tensor(array, name=constant.name)


def get_producer(node: ir.Node, index: int) -> ir.Node:
    value = node.inputs[index]
    producer = None if value is None else value.producer()
    assert producer is not None
    return producer


def read_constant(value: ir.Value | None) -> np.ndarray:
    assert value is not None and value.const_value is not None
    return value.const_value.numpy()


def _read_tensor(node: ir.Node, index: int) -> Tensor:
    return torch.from_numpy(read_constant(node.inputs[index]).astype(np.float32))

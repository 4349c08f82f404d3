"""Moving some operations of a 16-bit ONNX model to float32."""

import onnx_ir as ir
from onnx_ir import tensor_adapters
from onnx_ir.passes import common as passes

from dnnfl_fast.graph import Trace
from dnnfl_fast.importers.onnx_expansion import add_constant
from dnnfl_fast.importers.onnx_graph import TRANSPOSED_SUFFIX
from dnnfl_fast.importers.onnx_model import OnnxModel
from dnnfl_fast.importers.onnx_runtime import OnnxGraph
from dnnfl_fast.quantization.cast_backend import CastBackend
from dnnfl_fast.quantization.onnx_backend import OnnxFiles
from dnnfl_fast.quantization.quantizers import Plan

_FLOAT = ir.DataType.FLOAT


class OnnxCastBackend(OnnxFiles, CastBackend):
    name = "ONNX in 16 bits"

    def __init__(self, model: OnnxModel, trace: Trace, reference_trace: Trace) -> None:
        super().__init__(model, trace, reference_trace)
        self._graph = model.get_graph()
        for name in [name for name in self._dtypes if name.endswith(TRANSPOSED_SUFFIX)]:
            self._dtypes[stored_name := name.removesuffix(TRANSPOSED_SUFFIX)] = self._dtypes[name]
            if name in self._weights:
                self._weights[stored_name] = self._weights[name].T

    def build(self, plan: Plan) -> OnnxModel:
        model = self._graph.model.clone()
        float_values: dict[ir.Value, ir.Value] = {}
        """The float32 counterpart of each 16-bit value that has one."""
        for node in [node for node in model.graph if node.name in plan.float_operations]:
            operands = {
                i: v for i, v in enumerate(node.inputs) if v is not None and v.name in self._dtypes
            }
            has_subgraph = any(a.type == ir.AttributeType.GRAPH for a in node.attributes.values())
            if has_subgraph or not (operands or node.op_type == "Cast"):
                continue
            for index, value in operands.items():
                if value not in float_values:
                    float_values[value] = self._insert_float_value(node, value)
                node.replace_input_with(index, float_values[value])
            for output in [value for value in node.outputs if value.name in self._dtypes]:
                if node.op_type == "Cast":
                    node.attributes["to"] = ir.AttrInt64("to", _FLOAT)
                float_values[self._insert_cast_back(node, output)] = output
        passes.RemoveUnusedNodesPass()(model)
        return OnnxModel(OnnxGraph(model))

    def _insert_float_value(self, reader: ir.Node, value: ir.Value) -> ir.Value:
        name = f"{value.name}_float32"
        if value.name in self._weights:
            assert reader.graph is not None
            return add_constant(reader.graph, name, self._weights[value.name].contiguous().numpy())
        reader.prepend(cast := ir.node("Cast", [value], {"to": _FLOAT}, name=f"{name}_cast"))
        cast.outputs[0].name = name
        return cast.outputs[0]

    def _insert_cast_back(self, writer: ir.Node, output: ir.Value) -> ir.Value:
        """Make `output` float32, and return a 16-bit copy that takes its name and its readers."""
        name = str(output.name)
        dtype = tensor_adapters.from_torch_dtype(self._dtypes[name])
        writer.append(cast := ir.node("Cast", [None], {"to": dtype}, name=f"{name}_cast"))
        output.replace_all_uses_with(copy := cast.outputs[0], replace_graph_outputs=True)
        cast.replace_input_with(0, output)
        copy.name, copy.type, copy.shape = name, ir.TensorType(dtype), output.shape
        output.name, output.type = f"{name}_float32", ir.TensorType(_FLOAT)
        return copy

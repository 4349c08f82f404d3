"""Running a graph, or one node that has no torch translation, in ONNX Runtime."""

import functools
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import onnx
import onnx_ir as ir
import onnxruntime
import torch
from onnx_ir import tensor_adapters
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from dnnfl_fast.errors import InputError, ModelError
from dnnfl_fast.importers.program import trace_as_one_node

_MAX_PROTOBUF_BYTES = 2_000_000_000
_FATAL_SEVERITY = 4
_WEIGHT_DTYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)


class OnnxGraph:
    """An ONNX model in memory, which is never modified, and its ONNX Runtime session."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def count_bytes(self) -> int:
        """The size of the saved model, with its external data."""
        weight_bytes = self._count_weight_bytes()
        is_large = weight_bytes > _MAX_PROTOBUF_BYTES
        return weight_bytes if is_large else ir.to_proto(self.model).ByteSize()

    def save(self, path: Path) -> None:
        """Write `path`, and `path`.data too if the weights exceed protobuf's limit."""
        is_large = self._count_weight_bytes() > _MAX_PROTOBUF_BYTES
        ir.save(self.model, path, "protobuf", f"{path.name}.data" if is_large else None)

    @functools.cached_property
    def session(self) -> onnxruntime.InferenceSession:
        """A session on the CPU, with torch's number of threads, which sleep while idle."""
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads = torch.get_num_threads(), 1
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.log_severity_level = _FATAL_SEVERITY
        create_session = functools.partial(
            onnxruntime.InferenceSession, sess_options=options, providers=["CPUExecutionProvider"]
        )
        try:
            if self._count_weight_bytes() <= _MAX_PROTOBUF_BYTES:
                return create_session(ir.to_proto(self.model).SerializeToString())
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
                self.save(path := Path(directory) / "model.onnx")
                return create_session(path)
        except Exception as error:  # ONNX Runtime's exceptions have no common base class.
            raise InputError(f"ONNX Runtime cannot load the model: {error}") from error

    def run(self, output_names: Sequence[str], feed: Mapping[str, Any]) -> list[Any]:
        """Return a NumPy array, or a list of them, for each of `output_names`."""
        session = self.session
        try:
            return session.run(output_names, feed)  # type: ignore[no-any-return]
        except Exception as error:
            raise ModelError(f"ONNX Runtime cannot run the model: {error}") from error

    def _count_weight_bytes(self) -> int:
        values = self.model.graph.initializers.values()
        return sum(value.const_value.nbytes for value in values if value.const_value is not None)


class RuntimeNode:
    """A node as a model of its own."""

    def __init__(self, node: ir.Node, model: ir.Model) -> None:
        self._node, self._model = node, model
        values = list(dict.fromkeys(_list_operands(node)))
        # Packed and 4-bit constants have no torch dtype, and no analysis edits them.
        self._constants = [
            v
            for v in values
            if v.const_value is not None and v.const_value.dtype not in _WEIGHT_DTYPES
        ]
        self.operands = [value for value in values if value not in self._constants]
        """What a call takes, including the outer values that the node's subgraphs read."""
        self._graphs: dict[tuple[torch.dtype, ...], OnnxGraph] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __call__(self, *operands: Any) -> Any:
        """Each operand is a tensor, or a list of them for an ONNX sequence."""
        return run_in_onnx_runtime(self, *operands)

    def run(self, operands: Sequence[Any]) -> Any:
        node, tensors = self._node, tree_leaves(operands)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise ModelError(
                f"node {node.name} ({node.op_type}) runs in ONNX Runtime, so it has no gradients"
            )
        dtypes = tuple(next(iter(tree_leaves(each)), torch.empty(0)).dtype for each in operands)
        if dtypes not in self._graphs:
            self._graphs[dtypes] = self._create_graph(operands, dtypes)
        arrays = tree_map_only(Tensor, lambda tensor: tensor.numpy(force=True), list(operands))
        feed = {str(value.name): array for value, array in zip(self.operands, arrays, strict=True)}
        results = self._graphs[dtypes].run([v.name for v in node.outputs if v.name], feed)
        device = tensors[0].device if tensors else "cpu"
        results = tree_map(lambda array: torch.from_numpy(array).to(device), results)
        return tuple(results) if len(results) > 1 else results[0]

    def _create_graph(self, operands: Sequence[Any], dtypes: Sequence[torch.dtype]) -> OnnxGraph:
        inputs = []
        for value, operand, dtype in zip(self.operands, operands, dtypes, strict=True):
            value_type: ir.TypeProtocol = ir.TensorType(tensor_adapters.from_torch_dtype(dtype))
            if not isinstance(operand, Tensor):
                value_type = value.type or ir.SequenceType(value_type)
            inputs.append(ir.to_proto(ir.Value(name=value.name, type=value_type)))
        outputs = [onnx.ValueInfoProto(name=v.name) for v in self._node.outputs if v.name]
        graph = onnx.helper.make_graph([ir.to_proto(self._node)], "node", inputs, outputs)
        for value in self._constants:
            assert value.const_value is not None
            graph.initializer.append(ir.to_proto(value.const_value))
            graph.initializer[-1].name = value.name
        opsets = [onnx.helper.make_opsetid(*item) for item in self._model.opset_imports.items()]
        model = onnx.helper.make_model(
            graph, opset_imports=opsets, ir_version=self._model.ir_version
        )
        return OnnxGraph(ir.from_proto(model))


@trace_as_one_node
def run_in_onnx_runtime(node: RuntimeNode, *operands: Any) -> Any:
    return node.run(operands)


def _list_operands(node: ir.Node) -> Iterator[ir.Value]:
    yield from (value for value in node.inputs if value is not None and value.name)
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            graph = attribute.as_graph()
            values = [*(value for each in graph for value in _list_operands(each)), *graph.outputs]
            yield from (value for value in values if value.graph is not graph)

"""An ONNX model: ONNX Runtime computes its outputs, and a torch translation its activations."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from google.protobuf.message import DecodeError
from onnx_ir.passes import common as passes
from torch import Tensor

from dnnfl_fast.errors import InputError
from dnnfl_fast.fingerprint import fingerprint
from dnnfl_fast.graph import Trace
from dnnfl_fast.graph.calling import call_model
from dnnfl_fast.importers.module import ImportedModel
from dnnfl_fast.importers.onnx_expansion import expand_integer_operators
from dnnfl_fast.importers.onnx_graph import TRANSPOSED_SUFFIX, convert_graph
from dnnfl_fast.importers.onnx_runtime import OnnxGraph, RuntimeNode
from dnnfl_fast.importers.program import resolve_refs
from dnnfl_fast.trees import get_tensors

_TRANSLATION_TOLERANCE = 0.05


class OnnxModel(ImportedModel):
    """`graph` as a module. A call runs ONNX Runtime, unless its inputs require gradients."""

    def __init__(self, graph: OnnxGraph) -> None:
        expanded = graph.model.clone()
        expand_integer_operators(expanded)
        super().__init__(convert_graph(expanded))
        self._graphs = {self._compute_state_digest(): graph}
        """The file's graph, and that with the latest other weights, by `_compute_state_digest`."""
        if any(isinstance(step.function, RuntimeNode) for step in self.program.steps):
            _ = graph.session  # It names an operator that ONNX Runtime lacks too.

    def get_graph(self) -> OnnxGraph:
        """The ONNX model with this module's current weights."""
        if (digest := self._compute_state_digest()) not in self._graphs:
            (first_digest, original), *_ = self._graphs.items()
            self._graphs.clear()
            self._graphs |= {first_digest: original, digest: self._replace_weights(original)}
        return self._graphs[digest]

    def open_runtime(self, trace: Trace | None = None) -> Callable[..., Any] | None:
        """A function that runs ONNX Runtime; None if the weights were cast, or have 16 bits.

        Its CPU provider computes 16-bit operators in float32, which would hide an overflow.
        """
        constants = self.program.constants.values()
        is_16_bit = any(t.is_floating_point() and t.itemsize == 2 for t in constants)
        if self.has_cast_weights() or (is_16_bit and not self.is_quantized):
            return None
        runtime = functools.partial(self.run_graph, self.get_graph())
        # Rounding to integers amplifies the two runtimes' differences in rounding.
        if trace and not self.is_quantized:
            outputs = trace.select_outputs(call_model(self, trace.inputs, runtime), 2)
            _require_agreement(get_tensors(trace.outputs), get_tensors(outputs))
        return runtime

    def _compute_state_digest(self) -> str:
        return fingerprint(self.get_constants())

    def _replace_weights(self, graph: OnnxGraph) -> OnnxGraph:
        model = graph.model.clone()
        values = {n: value for each in model.graphs() for n, value in each.initializers.items()}
        for name, tensor in self.get_constants().items():
            stored_name = name.removesuffix(TRANSPOSED_SUFFIX)
            if (value := values.get(stored_name)) is not None and value.const_value is not None:
                array = (tensor if name == stored_name else tensor.T).detach().cpu().numpy()
                array = array.astype(value.const_value.dtype.numpy(), order="C")
                value.const_value = ir.tensor(array, name=stored_name)
        return OnnxGraph(model)

    def run_graph(self, graph: OnnxGraph, /, *args: Any, **kwargs: Any) -> Any:
        """Run `graph`, which has this model's inputs and outputs, in ONNX Runtime.

        It runs on chunks of the exported batch size. The last input pads the last chunk.
        """
        program = self.program
        inputs = self.bind_inputs(*args, **kwargs)
        first = next(iter(inputs.values()))
        row_count, chunks = len(first), []
        batch_size = program.batch_size or row_count
        for start in range(0, row_count, batch_size):
            rows = torch.arange(start, start + batch_size, device="cpu").clamp(max=row_count - 1)
            feed = {
                name: (tensor if batch_size == row_count else tensor[rows])
                .to("cpu", program.inputs[name].dtype)
                .numpy(force=True)
                for name, tensor in inputs.items()
            }
            chunks.append(graph.run(program.output_names, feed))

        def join_chunks(arrays: tuple[Any, ...]) -> Tensor:
            tensors = [torch.from_numpy(array).to(first.device) for array in arrays]
            if not program.batch_size or tensors[0].shape[:1] != (batch_size,):
                return tensors[0]
            return torch.cat(tensors)[:row_count]

        outputs = map(join_chunks, zip(*chunks, strict=True))
        return resolve_refs(program.outputs, dict(zip(program.output_names, outputs, strict=True)))


def _require_agreement(translated: list[Tensor], expected: list[Tensor]) -> None:
    """Raise `InputError` if the translation's activations cannot be those of ONNX Runtime."""
    for actual, output in zip(translated, expected, strict=True):
        if output.is_floating_point() and (
            actual.shape != output.shape
            or (actual - output).norm() > _TRANSLATION_TOLERANCE * output.norm()
        ):
            raise InputError(
                "the torch translation of the ONNX graph gives other outputs than ONNX Runtime, "
                "so its activations cannot be trusted"
            )


def load_onnx(path: Path) -> OnnxModel:
    """Read `path`, and its external data, which must lie inside its directory."""
    try:
        # onnx-ir confines external data to the directory only if that is not the empty string.
        model = ir.load(path.absolute(), "protobuf")
        if not len(model.graph):
            raise ValueError("it has no nodes")
        passes.InlinePass()(model)
        ir.external_data.set_base_dir(model.graph, path.absolute().parent)
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
        ir.external_data.load_to_model(model)
        model.ir_version = max(model.ir_version, 4)  # Earlier, an initializer must be an input.
        for index, node in enumerate(model.graph):
            node.name = node.name or f"{node.op_type}_{index}"
        passes.NameFixPass()(model)
        passes.TopologicalSortPass()(model)
        return OnnxModel(OnnxGraph(model))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (DecodeError, ValueError, RuntimeError, OSError) as error:
        raise InputError(f"cannot read {path} as an ONNX model: {error}") from error

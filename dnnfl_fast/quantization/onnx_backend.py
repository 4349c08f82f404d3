"""Changing the quantizers of an ONNX model, in QDQ, QOperator or dynamic form."""

import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common as passes
from torch import Tensor, nn

from dnnfl_fast.graph import Trace
from dnnfl_fast.importers.grid import Grid
from dnnfl_fast.importers.onnx_expansion import add_constant, expand_integer_operators
from dnnfl_fast.importers.onnx_model import OnnxModel
from dnnfl_fast.importers.onnx_runtime import OnnxGraph
from dnnfl_fast.importers.program import Step
from dnnfl_fast.quantization import onnx_editing as editing
from dnnfl_fast.quantization.discovery import get_operand
from dnnfl_fast.quantization.equalization import Equalization, find_equalization, get_factors
from dnnfl_fast.quantization.layers import Layer, find_layer
from dnnfl_fast.quantization.originals import OriginalClamps
from dnnfl_fast.quantization.program_backend import ProgramBackend
from dnnfl_fast.quantization.quantizers import Adjustment, Backend, Plan, Quantizer, Rounding
from dnnfl_fast.trees import Tensors


class OnnxFiles(Backend):
    """A back end that builds an `OnnxModel`."""

    suffix = ".onnx"

    def count_bytes(self, model: nn.Module) -> int:
        assert isinstance(model, OnnxModel)
        return model.get_graph().count_bytes()

    def save(self, model: nn.Module, path: Path) -> None:
        assert isinstance(model, OnnxModel)
        model.get_graph().save(path)


class OnnxBackend(OnnxFiles, ProgramBackend):
    name = "ONNX Runtime"
    _model: OnnxModel

    def __init__(self, model: OnnxModel, trace: Trace, reference_trace: Trace) -> None:
        super().__init__(model, model.program, trace, reference_trace, _is_integer_step)
        self._graph = model.get_graph()
        self._renamed = {node.name for node in self._graph.model.graph if _is_renamed(node)}
        activations = (q for q in self.quantizers if q.kind == "activation")
        self._output_quantizers = {quantizer.node: quantizer for quantizer in activations}
        weights = (quantizer for quantizer in self.quantizers if quantizer.kind == "weight")
        layers = (find_layer(self._program, quantizer, self._weights) for quantizer in weights)
        self._layers = {layer.step.name: layer for layer in layers if layer}
        self._equalizations: dict[Quantizer, Equalization] = {}
        self._rounded_weights: dict[tuple[Layer, Grid | None], tuple[Tensor, Grid]] = {}
        clamps = OriginalClamps(reference_trace)

        def find_clamp(rounding: Rounding) -> Tensor:
            quantizer, values = rounding.quantizer, rounding.values
            if quantizer.kind != "activation" or quantizer.grid is None:
                return values
            if limits := clamps.find_limits(values, quantizer.grid):
                self._clamps[quantizer] = limits
            return values.clamp(*limits) if limits else values

        self.run_float(reference_trace.inputs[[0] * (self.batch_size or 1)], find_clamp)

    def get_required_operations(self, quantizer: Quantizer) -> frozenset[str]:
        """ONNX Runtime quantizes a float weight itself if both of the layer's ends are."""
        if quantizer.kind != "weight":
            return quantizer.operations
        outputs = filter(None, map(self._output_quantizers.get, quantizer.operations))
        return quantizer.operations.union(*(output.operations for output in outputs))

    def get_source_name(self, operation: str) -> str:
        return re.sub(r"_(quant|Q\d)$", "", operation) if operation in self._renamed else operation

    def list_ranges(self, plan: Plan) -> dict[str, tuple[float, float]]:
        ranges = {}
        for quantizer, grid in plan.get_grids("narrowed").items():
            name = get_operand(self._program.producers[quantizer.tensors[0]])
            if name.endswith("_expanded_output"):
                name = quantizer.tensors[0].removesuffix("_quantized")
            ranges[name.removesuffix("_QuantizeLinear_Input")] = grid.get_range()
        return ranges

    def list_adjustments(
        self, quantizers: Collection[Quantizer], batches: Iterable[Tensors]
    ) -> Iterator[Adjustment]:
        """Besides narrower ranges: a scale for each channel, and another rounding of weights."""
        found = (find_equalization(self._program, q, self._layers) for q in quantizers)
        self._equalizations = equalizations = {each.quantizer: each for each in found if each}
        layers = [layer for layer in self._layers.values() if layer.quantizer in quantizers]
        readers = [layer for each in equalizations.values() for layer in each.readers]
        axes = {q: each.layers[0].channel_axis for q, each in equalizations.items()}
        self._collect_statistics(quantizers, batches, axes, layers + readers)
        yield from self._list_narrowings(quantizers)
        for quantizer, each in equalizations.items():
            yield from each.list_adjustments(self._statistics[quantizer], quantizer in self._clamps)
        for layer in layers:
            integers, grid = self._quantize_weight(layer, None)
            yield Adjustment(layer.quantizer, "rerounded", grid, integers)

    def create_runtime(self, plan: Plan) -> tuple[nn.Module, Callable[..., Any] | None]:
        return self._model, functools.partial(self._model.run_graph, self.edit_graph(plan))

    def build(self, plan: Plan) -> OnnxModel:
        return OnnxModel(self.edit_graph(plan))

    def edit_graph(self, plan: Plan) -> OnnxGraph:
        """A copy of the graph with `plan` applied."""
        model = self._graph.model.clone()
        expand_integer_operators(model, plan.changed_operations)
        values = ir.convenience.create_value_mapping(model.graph)
        for quantizer, adjustment in plan.adjustments.items():
            for value in (values[name] for name in quantizer.tensors):
                if adjustment.integers is None:
                    editing.set_grid(value, adjustment.grid)
                else:
                    editing.overwrite_constant(value, adjustment.integers)
        input_grids, output_grids = self._insert_factors(plan, values)
        changed_names = plan.changed_operations - plan.float_operations
        for node in [node for node in model.graph if node.name in changed_names]:
            grids = input_grids.get(str(node.name)), output_grids.get(str(node.name))
            self._update_layer(node, *grids)
        for quantizer in self._list_removed(plan):
            for name in quantizer.tensors:
                editing.bypass_quantizer(values[name], self._create_source(quantizer, values[name]))
        passes.IdentityEliminationPass()(model)
        passes.RemoveUnusedNodesPass()(model)
        return OnnxGraph(model)

    def _insert_factors(
        self, plan: Plan, values: Mapping[str, ir.Value]
    ) -> tuple[dict[str, Grid], dict[str, Grid]]:
        """Insert the multiplications around equalized quantizers that no layer absorbs.

        Returns:
            By the name of each layer that absorbs factors, the grids of its input and output.
        """
        input_grids, output_grids = dict[str, Grid](), dict[str, Grid]()
        for quantizer, grid in plan.get_grids("equalized").items():
            equalization, integers = self._equalizations[quantizer], values[quantizer.tensors[0]]
            factors, writer = equalization.broadcast_factors(grid), equalization.writer
            if writer and writer.step.name not in plan.float_operations:
                output_grids[writer.step.name] = grid
            elif quantize := integers.producer():
                editing.multiply_inputs([(quantize, 0)], 1 / factors)
            names = {layer.step.name for layer in equalization.readers} - plan.float_operations
            input_grids |= dict.fromkeys(names, grid)
            for node in integers.consumers():
                uses = [use for use in node.outputs[0].uses() if use.node.name not in names]
                editing.multiply_inputs(uses, factors)
        return input_grids, output_grids

    def _update_layer(
        self, node: ir.Node, input_grid: Grid | None, output_grid: Grid | None
    ) -> None:
        """Write the weight and the bias of `node`, if it has them, for its new grids."""
        factors = get_factors(output_grid) if output_grid else 1
        if input_grid or output_grid:
            layer, weight = self._layers[str(node.name)], editing.get_producer(node, 1)
            grid = layer.grid
            if input_grid:
                integers, grid = self._quantize_weight(layer, input_grid)
                editing.replace_constant(weight, 0, integers)
            editing.replace_constant(weight, 1, grid.scale / factors)
        if (name := editing.find_integer_bias(node)) in self._weights:
            editing.quantize_bias(node, self._weights[name] / factors)

    def _quantize_weight(self, layer: Layer, input_grid: Grid | None) -> tuple[Tensor, Grid]:
        if (layer, input_grid) not in self._rounded_weights:
            factors = get_factors(input_grid) if input_grid else None
            result = layer.quantize_weight(self._statistics[layer.quantizer], factors)
            self._rounded_weights[layer, input_grid] = result
        return self._rounded_weights[layer, input_grid]

    def _create_source(self, quantizer: Quantizer, integers: ir.Value) -> ir.Value:
        """The floating-point tensor that `quantizer` rounds to `integers`."""
        if (writer := integers.producer()) is None:
            name = str(integers.name)
            weight = self._weights[name].numpy()
            assert integers.graph is not None
            return add_constant(integers.graph, name.removesuffix("_quantized"), weight)
        limits = self._clamps.get(quantizer)
        return editing.insert_clamp(writer, limits) if limits else writer.inputs[0]  # type: ignore[return-value]


def _is_integer_step(step: Step) -> bool:
    return step.role in ("reshape", "movement") or step.op == "Concat"


def _is_renamed(node: ir.Node) -> bool:
    """ONNX Runtime appends `_quant` or `_Q4` to a node that it replaces by an integer operator."""
    op = node.op_type
    return op.startswith(("QLinear", "QGemm")) or op.endswith(("Integer", "NBits"))

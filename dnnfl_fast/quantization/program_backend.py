"""What the formats with explicit quantize and dequantize nodes share."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from dnnfl_fast.graph import Trace
from dnnfl_fast.graph.calling import call_model
from dnnfl_fast.importers import ImportedModel
from dnnfl_fast.importers.grid import Grid
from dnnfl_fast.importers.program import Program, Step
from dnnfl_fast.quantization.discovery import find_quantizers, get_operand, trace_back
from dnnfl_fast.quantization.layers import Layer
from dnnfl_fast.quantization.originals import Limits, OriginalWeights
from dnnfl_fast.quantization.quantizers import (
    Adjustment,
    Backend,
    Plan,
    Quantizer,
    Rounding,
    Visitor,
)
from dnnfl_fast.quantization.ranges import ChannelStatistics, list_narrower_grids
from dnnfl_fast.trees import Tensors, move_tensors


class ProgramBackend(Backend):
    """Runs a program on the CPU, with its quantize and dequantize steps bypassed."""

    def __init__(
        self,
        model: nn.Module,
        program: Program,
        trace: Trace,
        reference_trace: Trace,
        is_integer_step: Callable[[Step], bool],
    ) -> None:
        """
        Args:
            model: The quantized model.
            program: Its graph.
            trace: Its trace.
            reference_trace: That of the floating-point model.
            is_integer_step: See `find_quantizers`.
        """
        constants = {name: tensor.detach().cpu() for name, tensor in program.constants.items()}
        self._model, self._trace = model, trace
        self._program = program = replace(program, constants=constants)
        self.batch_size = program.batch_size
        self._weights: dict[str, Tensor] = {}
        """The floating-point value of each integer constant: the original, if it was found."""
        self._dequantized: dict[str, Tensor] = {}
        self._clamps: dict[Quantizer, Limits] = {}
        """The activations that a quantizer's range stands in for."""
        self._statistics: dict[Quantizer, ChannelStatistics] = {}
        """Of an activation, or of the input of a weight's layer."""
        originals, unmatched = OriginalWeights(reference_trace), []
        self._all_quantizers = find_quantizers(program, is_integer_step)
        for quantizer in self._all_quantizers:
            name, grid = quantizer.tensors[0], quantizer.grid
            if (integers := constants.get(name)) is not None and grid is not None:
                rounded = grid.dequantize(
                    integers.int_repr() if integers.is_quantized else integers
                )
                original = originals.find_original(rounded, grid)
                self._dequantized[name] = rounded
                self._weights[name] = rounded if original is None else original
                unmatched += [quantizer] * (original is None and quantizer.kind == "weight")
        self._all_quantizers = [q for q in self._all_quantizers if q not in unmatched]
        self.quantizers = [q for q in self._all_quantizers if q.kind != "bias"]
        if unmatched:
            self.notes = {
                "unmatched weights": f"{len(unmatched)}, starting with {unmatched[0].name}: the "
                "reference has no tensor that rounds to them, so they keep their values"
            }

    def run_float(
        self, inputs: Tensors, visit: Visitor, observe: Callable[[Step, Any], None] | None = None
    ) -> Tensors:
        """`observe` receives each step that computes, with its operands."""
        program = self._program
        values = {**program.constants, **self._weights, **bind_inputs(self._model, inputs, program)}
        by_tensor = {name: q for q in self.quantizers for name in q.tensors}
        visited: dict[Quantizer, Tensor] = {}
        for name in self._weights.keys() & by_tensor.keys():
            quantizer, rounded = by_tensor[name], self._dequantized[name]
            axis = guess_channel_axis(quantizer, rounded)
            values[name] = visit(Rounding(quantizer, values[name], rounded.clone, axis))

        def run_step(step: Step) -> Any:
            if step.role not in ("quantize", "dequantize"):
                operands = [values[name] for name in step.inputs]
                if _is_in_place(step):  # `visit` may keep the operand for the backward pass.
                    operands[0] = operands[0].clone()
                if observe:
                    observe(step, operands)
                return step(*operands)
            tensor = values[get_operand(step)]
            if quantizer := by_tensor.get(step.outputs[0]):
                if limits := self._clamps.get(quantizer):
                    tensor = tensor.clamp(*limits)
                # A quantizer that repeats after a reshape rounds nothing further.
                if quantizer not in visited or not self._is_downstream(step, quantizer):
                    tensor = visited[quantizer] = visit(self._create_rounding(quantizer, tensor))
            return tensor if len(step.outputs) == 1 else (tensor, None, None)

        outputs = self._trace.select_outputs(program.run(values, run_step), len(inputs))
        return move_tensors(outputs, inputs.device)

    def list_operations(self) -> list[str]:
        return sort_operations(self._program, super().list_operations())

    def list_adjustments(
        self, quantizers: Collection[Quantizer], batches: Iterable[Tensors]
    ) -> Iterator[Adjustment]:
        self._collect_statistics(quantizers, batches, {}, ())
        return self._list_narrowings(quantizers)

    def _collect_statistics(
        self,
        quantizers: Collection[Quantizer],
        batches: Iterable[Tensors],
        channel_axes: Mapping[Quantizer, int],
        layers: Iterable[Layer],
    ) -> None:
        """Observe the activations among `quantizers`, and the inputs of `layers`."""
        activations = {quantizer for quantizer in quantizers if quantizer.kind == "activation"}
        by_step, merged = {layer.step: layer for layer in layers}, self._statistics

        def add_values(quantizer: Quantizer, values: Tensor, channel_axis: int | None) -> None:
            new = ChannelStatistics.from_values(values.float(), channel_axis)
            merged[quantizer] = new.merge(merged[quantizer]) if quantizer in merged else new

        def add_activation(rounding: Rounding) -> Tensor:
            if (quantizer := rounding.quantizer) in activations:
                add_values(quantizer, rounding.values, channel_axes.get(quantizer))
            return rounding.values

        def add_layer_input(step: Step, operands: list[Tensor]) -> None:
            if layer := by_step.get(step):
                add_values(layer.quantizer, operands[0], layer.channel_axis)

        for inputs in batches:
            self.run_float(inputs, add_activation, add_layer_input)

    def _list_narrowings(self, quantizers: Iterable[Quantizer]) -> Iterator[Adjustment]:
        program = self._program
        # The effect ignores all but two of a classifier's scores, so it would miss their clipping.
        readers = (program.producers.get(trace_back(program, n)) for n in program.output_names)
        outputs = {get_operand(step) for step in readers if step and step.role == "dequantize"}
        for quantizer in quantizers:
            is_inner = quantizer.kind == "activation" and outputs.isdisjoint(quantizer.tensors)
            if is_inner and quantizer.grid and quantizer.grid.is_per_tensor:
                for grid in list_narrower_grids(quantizer.grid, self._statistics[quantizer]):
                    yield Adjustment(quantizer, "narrowed", grid)

    def _list_removed(self, plan: Plan) -> list[Quantizer]:
        return [quantizer for quantizer in self._all_quantizers if plan.is_removed(quantizer)]

    def _is_downstream(self, step: Step, quantizer: Quantizer) -> bool:
        """Whether `step` quantizes values that `quantizer` has already rounded."""
        writer = self._program.producers.get(get_operand(step))
        while writer and writer.role != "compute" and writer.outputs[0] not in quantizer.tensors:
            writer = self._program.producers.get(get_operand(writer))
        return writer is not None and writer.role == "quantize"

    def _create_rounding(self, quantizer: Quantizer, values: Tensor) -> Rounding:
        def compute_rounded() -> Tensor:
            tensor = values.detach()
            grid = quantizer.grid or Grid.from_range(tensor.min(), tensor.max(), 0, 255)
            return grid.round(tensor)

        return Rounding(quantizer, values, compute_rounded, guess_channel_axis(quantizer, values))


def bind_inputs(model: nn.Module, inputs: Tensors, program: Program) -> dict[str, Tensor]:
    """`inputs` on the CPU, by their names in `program`, which is the graph of `model`."""

    def bind_by_position(*args: Tensor, **kwargs: Tensor) -> dict[str, Tensor]:
        return dict(zip(program.inputs, args, strict=False)) | kwargs

    bind = model.bind_inputs if isinstance(model, ImportedModel) else bind_by_position
    tensors: dict[str, Tensor] = call_model(model, inputs, bind)
    # Depthwise convolutions and their gradients are much faster with channels last.
    return {
        name: t.to("cpu", memory_format=torch.channels_last) if t.ndim == 4 else t.cpu()
        for name, t in tensors.items()
    }


def guess_channel_axis(quantizer: Quantizer, values: Tensor) -> int:
    if quantizer.kind == "activation":
        is_spatial = values.ndim > 3 or "conv" in quantizer.node.lower()
        return 1 if is_spatial and values.ndim > 1 else values.ndim - 1
    return quantizer.grid.axis if quantizer.grid and not quantizer.grid.is_per_tensor else 0


def sort_operations(program: Program, names: Iterable[str]) -> list[str]:
    """The distinct `names` of steps, in execution order."""
    selected = set(names)
    return list(dict.fromkeys(step.name for step in program.steps if step.name in selected))


def _is_in_place(step: Step) -> bool:
    """Whether `step` is an activation function or module that overwrites its input."""
    return bool(step.kwargs.get("inplace") or getattr(step.function, "inplace", False))

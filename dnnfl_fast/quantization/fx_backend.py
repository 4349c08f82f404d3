"""Changing the quantizers of an FX graph, from PT2E or from `convert_fx`."""

import copy
import operator
import pickle
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import fx, nn

from dnnfl_fast.graph import Trace
from dnnfl_fast.importers.aten_operators import ROLES
from dnnfl_fast.importers.fx_model import (
    AtenModel,
    convert_fx_graph,
    get_operator_name,
    restore_structure,
)
from dnnfl_fast.importers.grid import Grid
from dnnfl_fast.quantization.fx_expansion import add_constant, expand_quantized_nodes
from dnnfl_fast.quantization.program_backend import ProgramBackend, bind_inputs
from dnnfl_fast.quantization.quantizers import Plan
from dnnfl_fast.trees import Tensors


class FxBackend(ProgramBackend):
    """A model from `convert_fx`, whose operations take and return quantized tensors."""

    name = "FX"

    def __init__(self, model: fx.GraphModule, trace: Trace, reference_trace: Trace) -> None:
        self._source = model
        expanded = copy.deepcopy(model)
        expand_quantized_nodes(expanded)
        program = convert_fx_graph(expanded)
        super().__init__(model, program, trace, reference_trace, lambda step: True)

    def build(self, plan: Plan) -> fx.GraphModule:
        model = copy.deepcopy(self._source)
        self._expand_operations(model, plan)
        nodes = {node.name: node for node in model.graph.nodes}
        for quantizer, grid in plan.get_grids("narrowed").items():
            for name in quantizer.tensors:
                _replace_grid(model, nodes[name], grid)
        for quantizer in self._list_removed(plan):
            for name in quantizer.tensors:
                self._bypass_quantizer(model, nodes[name])
        _remove_unused_constants(model)
        model.recompile()
        return model

    def save(self, model: nn.Module, path: Path) -> None:
        pickle_module = SimpleNamespace(Pickler=_ConvolutionPickler, __name__="pickle")
        torch.save(model, path, pickle_module)

    def _expand_operations(self, model: fx.GraphModule, plan: Plan) -> None:
        expand_quantized_nodes(model, plan.float_operations)

    def _bypass_quantizer(self, model: fx.GraphModule, integers: fx.Node) -> None:
        if integers.op == "get_attr":
            device = operator.attrgetter(str(integers.target))(model).device
            with model.graph.inserting_before(integers):
                weight = self._weights[integers.name].to(device, copy=True)
                source = add_constant(model, f"{integers.name}_float", weight)
        else:
            source = integers.all_input_nodes[0]
        for reader in _list_readers(integers):
            reader.replace_all_uses_with(reader.all_input_nodes[0])
            model.graph.erase_node(reader)
        integers.replace_all_uses_with(source)
        model.graph.erase_node(integers)


class Pt2eBackend(FxBackend):
    """A model from `convert_pt2e`, whose quantize and dequantize nodes are explicit."""

    name, suffix = "PT2E", ".pt2"

    def __init__(self, model: AtenModel, trace: Trace, reference_trace: Trace) -> None:
        self._source = model.get_source()
        ProgramBackend.__init__(
            self, model, model.program, trace, reference_trace, lambda step: step.role != "compute"
        )

    def save(self, model: nn.Module, path: Path) -> None:
        assert isinstance(model, fx.GraphModule)
        assert isinstance(self._model, AtenModel)
        save_program(model, self._model, self._trace.inputs, path)

    def _expand_operations(self, model: fx.GraphModule, plan: Plan) -> None:
        return


def save_program(model: fx.GraphModule, original: AtenModel, inputs: Tensors, path: Path) -> None:
    """Write `model`, an edited copy of the graph of `original`, which takes `inputs`, as .pt2."""
    program, plain = original.program, copy.deepcopy(model)
    specs = program.inputs
    _remove_calling_convention(plain, list(specs))
    shapes = tuple(
        {axis: torch.export.Dim.AUTO for axis, size in enumerate(s.shape or ()) if size is None}
        for s in specs.values()
    )
    # The file stores the example inputs, so they must hold none of the user's data.
    examples = bind_inputs(original, inputs[[0] * (program.batch_size or 2)], program)
    zeros = tuple(torch.zeros(examples[name].shape, dtype=specs[name].dtype) for name in specs)
    torch.export.save(torch.export.export(plain, zeros, dynamic_shapes=shapes), path)


class _ConvolutionPickler(pickle.Pickler):
    """torch unpickles a quantized convolution without initializing it, so construct it first."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.ao.nn.quantized.modules.conv._ConvNd):
            return NotImplemented
        sizes = value.in_channels, value.out_channels, value.kernel_size
        options = value.stride, value.padding, value.dilation, value.groups
        return type(value), (*sizes, *options), value.__getstate__()


def _list_readers(integers: fx.Node) -> list[fx.Node]:
    """The nodes that dequantize `integers`, directly or after ATen operators.

    After any other node it is `Tensor.dequantize`, which leaves a float tensor as it is.
    """
    readers: dict[fx.Node, None] = {}
    for user in integers.users:
        role = ROLES.get(get_operator_name(user))
        if role == "dequantize":
            readers[user] = None
        elif role != "shape" and isinstance(user.target, torch._ops.OpOverload):
            readers |= dict.fromkeys(_list_readers(user))
    return list(readers)


def _replace_grid(model: fx.GraphModule, writer: fx.Node, grid: Grid) -> None:
    parameters = float(grid.scale), int(grid.zero_point)
    if writer.op == "call_module":
        module: Any = model.get_submodule(str(writer.target))
        for name, value in zip(("scale", "zero_point"), parameters, strict=True):
            is_buffer = isinstance(getattr(module, name), torch.Tensor)
            setattr(module, name, torch.tensor(value) if is_buffer else value)
    elif ROLES.get(get_operator_name(writer)) != "quantize":
        writer.args = (*writer.args[:-2], *parameters)
    else:
        for node in (writer, *(n for n in _list_readers(writer) if n.op != "call_method")):
            node.args = (node.args[0], *parameters, *node.args[3:])


def _remove_unused_constants(model: fx.GraphModule) -> None:
    for node in model.graph.find_nodes(op="get_attr"):
        if not node.users:
            model.graph.erase_node(node)
    used = {node.target for node in model.graph.find_nodes(op="get_attr")}
    for name, _ in list(model.named_buffers(recurse=False)):
        if name not in used:
            delattr(model, name)


def _remove_calling_convention(model: fx.GraphModule, input_names: list[str]) -> None:
    """Make `model` take `input_names` by position, with no checks and no constant arguments."""
    graph = model.graph
    output = graph.output_node()
    output.args = (restore_structure(model, output.args[0]),)
    graph.set_codegen(fx.graph.CodeGen())
    for node in reversed(graph.nodes):
        if node.op == "call_module" or (node.op == "placeholder" and node.name not in input_names):
            graph.erase_node(node)
    model._forward_pre_hooks.clear()
    model.recompile()

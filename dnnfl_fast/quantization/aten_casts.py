"""Moving some operations of a 16-bit exported program to float32."""

import copy
import operator
from pathlib import Path

import torch
from torch import fx, nn

from dnnfl_fast.importers.fx_model import STEP_NAME_KEY, AtenModel, get_operator_name
from dnnfl_fast.quantization.cast_backend import CastBackend
from dnnfl_fast.quantization.fx_backend import save_program
from dnnfl_fast.quantization.fx_expansion import add_constant
from dnnfl_fast.quantization.quantizers import Plan


class AtenCastBackend(CastBackend):
    name, suffix = "exported program in 16 bits", ".pt2"
    _model: AtenModel

    def build(self, plan: Plan) -> fx.GraphModule:
        model = copy.deepcopy(self._model.get_source())
        graph, float_nodes = model.graph, set[fx.Node]()
        casts: dict[tuple[fx.Node, bool], fx.Node] = {}

        def insert_cast(source: fx.Node, is_float: bool) -> fx.Node:
            if is_float and source.name in self._weights:
                device = operator.attrgetter(str(source.target))(model).device
                weight = self._weights[source.name].to(device, copy=True)
                return add_constant(model, f"{source.name}_float", weight)
            dtype = torch.float32 if is_float else self.dtype
            return graph.call_function(torch.ops.aten._to_copy.default, (source,), {"dtype": dtype})

        for node in list(graph.nodes):
            if get_operator_name(node) == "_assert_tensor_metadata":
                graph.erase_node(node)
                continue
            is_float = node.meta.get(STEP_NAME_KEY, node.name) in plan.float_operations
            if node.target is operator.getitem:  # It has the type of the tuple that it reads.
                is_float = node.args[0] in float_nodes
            for source in node.all_input_nodes:
                if self._is_16_bit(model, source) and (source in float_nodes) != is_float:
                    with graph.inserting_before(node):
                        if (source, is_float) not in casts:
                            casts[source, is_float] = insert_cast(source, is_float)
                    node.replace_input_with(source, casts[source, is_float])
            if is_float and node.op == "call_function":
                float_nodes.add(node)
                node.args, node.kwargs = fx.node.map_aggregate(
                    (node.args, node.kwargs), lambda a: torch.float32 if a is self.dtype else a
                )
        constants = graph.find_nodes(op="get_attr")
        unused = {node.target for node in constants} - {n.target for n in constants if n.users}
        for node in [node for node in constants if not node.users]:
            graph.erase_node(node)
        for owner, _, attribute in (str(target).rpartition(".") for target in unused):
            delattr(model.get_submodule(owner), attribute)
        model.recompile()
        return model

    def save(self, model: nn.Module, path: Path) -> None:
        assert isinstance(model, fx.GraphModule)
        save_program(model, self._model, self._trace.inputs, path)

    def _is_16_bit(self, model: fx.GraphModule, node: fx.Node) -> bool:
        """The program knows a tied weight only by the name of the first node that reads it."""
        if node.op != "get_attr":
            return node.name in self._dtypes
        return getattr(operator.attrgetter(str(node.target))(model), "dtype", None) is self.dtype

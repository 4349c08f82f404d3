"""Converting an FX graph, such as that of an exported program, to a program."""

import functools
import json
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from dnnfl_fast.errors import InputError
from dnnfl_fast.importers.aten_operators import FUNCTIONS, ROLES, create_grid
from dnnfl_fast.importers.module import ImportedModel
from dnnfl_fast.importers.program import InputSpec, Program, Ref, Step

INPUT_SPEC_KEY, STEP_NAME_KEY = "dnnfl_input_spec", "dnnfl_step_name"
"""Entries of `Node.meta` that override the traced shape and the node's name."""

_ASSERTION_PREFIXES = ("_assert", "sym_constrain", "_guards_fn")


class AtenModel(ImportedModel):
    """An exported program, or a model that PT2E has converted."""

    def __init__(self, graph_module: fx.GraphModule) -> None:
        for node in graph_module.graph.nodes:
            if node.op == "call_module" and not node.target.startswith(_ASSERTION_PREFIXES):
                raise InputError(
                    f"the exported graph calls the module {node.target}: if it is a PT2E "
                    "observer, pass the result of convert_pt2e"
                )
        super().__init__(program := convert_fx_graph(graph_module))
        self.get_source: Callable[[], fx.GraphModule] = lambda: graph_module
        """Returns the original graph, which is no submodule and is shared by copies."""
        for step in program.steps if program.batch_size else ():
            if step.op.endswith("_") and step.outputs[0] in program.variables:
                raise InputError(
                    f"node {step.name} ({step.op}) writes through a view, which requires a dynamic "
                    "batch dimension, or program.run_decompositions({}) before it is passed"
                )


def convert_fx_graph(graph_module: fx.GraphModule) -> Program:
    """Convert the nodes of `graph_module`. The program's constants are its tensors."""
    constants: dict[str, Tensor] = {}
    inputs, steps, outputs = {}, [], None
    arguments: dict[fx.Node, Any] = {}
    constant_names: dict[int, str] = {}
    for node in graph_module.graph.nodes:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), arguments.__getitem__)
        arguments[node] = Ref(node.name)
        if node.op == "placeholder":
            if spec := _get_input_spec(node):
                inputs[node.name] = spec
            else:  # The export has specialized the graph for this value.
                arguments[node] = node.meta.get("val")
        elif node.op == "get_attr":
            value = operator.attrgetter(node.target)(graph_module)
            if isinstance(value, Tensor):
                name = constant_names.setdefault(id(value), node.name)
                constants[name], arguments[node] = value, Ref(name)
            else:
                arguments[node] = value
        elif node.op == "output":
            outputs = restore_structure(graph_module, args[0])
        elif not get_operator_name(node).startswith(_ASSERTION_PREFIXES):
            steps.append(_create_step(graph_module, node, args, kwargs))
    trainable = {name for name, tensor in constants.items() if isinstance(tensor, nn.Parameter)}
    return Program(steps, constants, inputs, outputs, trainable)


def get_operator_name(node: fx.Node) -> str:
    """The name of the function or method that `node` calls, without namespace or overload."""
    name = node.target if isinstance(node.target, str) else node.target.__name__
    return name if node.op == "call_module" else name.partition(".")[0]


def get_module_name(node: fx.Node) -> str:
    """The innermost module that `node` came from, if that is known."""
    if stack := list(node.meta.get("nn_module_stack", {}).values()):
        return str(stack[-1][0])
    return str(node.target) if node.op == "call_module" else ""


def name_outputs(outputs: Sequence[Any], keys: Any) -> Any:
    """`outputs` as a dictionary if the pytree context `keys` names each, else as a tuple."""
    if isinstance(keys, str):
        keys = json.loads(keys)
    is_named = isinstance(keys, list) and all(isinstance(key, str) for key in keys)
    if is_named and len(keys) == len(outputs):
        return dict(zip(keys, outputs, strict=True))
    return tuple(outputs)


def _create_step(graph_module: fx.GraphModule, node: fx.Node, args: Any, kwargs: Any) -> Step:
    op, function = get_operator_name(node), node.target
    name, module = node.name, get_module_name(node)
    if node.op == "call_module":
        function = graph_module.get_submodule(op)
        name, op = op, type(function).__name__
    elif node.op == "call_method":
        function = functools.partial(_call_method, "reshape" if op == "view" else op)
    elif isinstance(function, torch._ops.OperatorBase):
        if op.endswith("_") and op[:-1] in FUNCTIONS and not _is_write_visible(node):
            op = op[:-1]
        if function.namespace in ("aten", "higher_order"):  # type: ignore[attr-defined]
            function = FUNCTIONS.get(op, function)
    role = ROLES.get(op, "compute")
    get_grid = create_grid if "quantize_per" in op else None
    name = node.meta.get(STEP_NAME_KEY, name)
    return Step(name, op, function, args, kwargs, (node.name,), module, role, get_grid)  # type: ignore[arg-type]


def _call_method(name: str, target: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(target, name)(*args, **kwargs)


def _is_write_visible(writer: fx.Node) -> bool:
    """Whether a later node could read, under another name, what the in-place `writer` writes."""
    reader, target = writer, writer.args[0]
    while isinstance(target, fx.Node):
        others = (user for user in target.users if user is not reader)
        if target.op == "get_attr" or any(user > writer or _is_alias(user) for user in others):
            return True
        reader, target = target, target.args[0] if _is_alias(target) else None
    return False


def _is_alias(node: fx.Node) -> bool:
    returns = getattr(getattr(node.target, "_schema", None), "returns", ())
    return node.target is operator.getitem or any(each.alias_info for each in returns)


def _get_input_spec(node: fx.Node) -> InputSpec | None:
    """None if the input is a number or a flag."""
    if INPUT_SPEC_KEY in node.meta or "val" not in node.meta:
        return node.meta.get(INPUT_SPEC_KEY, InputSpec(torch.float32, None))  # type: ignore[no-any-return]
    if not isinstance(example := node.meta["val"], Tensor):
        return None
    sizes = (size if isinstance(size, int) else None for size in example.shape)
    return InputSpec(example.dtype, tuple(sizes))


def restore_structure(graph_module: fx.GraphModule, outputs: Any) -> Any:
    """Undo `torch.export`'s flattening of the outputs."""
    info = getattr(graph_module.graph._codegen, "pytree_info", None)
    if info is None or info.out_spec is None or isinstance(outputs, Mapping):
        return outputs
    return outputs[0] if info.out_spec.is_leaf() else name_outputs(outputs, info.out_spec.context)

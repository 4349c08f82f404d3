"""Reading a .pt2 file without running code from it.

`torch.export.load` unpickles the sample inputs and some tensors, evaluates shape expressions and
guards, calls any function that a node names, and loads compiled libraries. This reader takes only
the graph's JSON and the raw tensors, and accepts only tensor operators and arithmetic on sizes.
"""

import json
import math
import operator
import re
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # Registers the operators of PT2E.
from torch import Tensor, fx, nn
from torch._export.serde import schema

from dnnfl_fast.errors import InputError
from dnnfl_fast.importers.fx_model import INPUT_SPEC_KEY, STEP_NAME_KEY, AtenModel, name_outputs
from dnnfl_fast.importers.program import InputSpec

_OPERATOR = re.compile(r"torch\.ops\.(aten|quantized_decomposed)\.([A-Za-z_]\w*)\.(\w+)", re.ASCII)
_OPERATORS_WITH_SIDE_EFFECTS = frozenset({"from_file", "save", "_print", "warn"})
_SIZE_OPERATIONS = "add sub mul floordiv truediv mod pow neg eq ne lt le gt ge and_ or_ getitem"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in _SIZE_OPERATIONS.split()},
    **{f"torch.{n}": getattr(torch, n) for n in ("sym_max", "sym_min", "sym_float", "sym_int")},
    **{f"math.{name}": getattr(math, name) for name in ("trunc", "floor", "ceil")},
}
_HIGHER_ORDER_NAMES = ("wrap_with_set_grad_enabled", "wrap_with_autocast", "cond")
_DTYPES = {
    "BYTE": torch.uint8,
    "CHAR": torch.int8,
    **{name: getattr(torch, name.lower()) for name in "SHORT INT LONG HALF FLOAT DOUBLE".split()},
    **{name: getattr(torch, name.lower()) for name in ("BOOL", "BFLOAT16", "UINT16")},
}
_MEMORY_FORMATS = {
    "ContiguousFormat": torch.contiguous_format,
    "ChannelsLast": torch.channels_last,
    "ChannelsLast3d": torch.channels_last_3d,
    "PreserveFormat": torch.preserve_format,
}
_LITERAL_KINDS = re.compile(r"as_(int|float|bool|string)s?|as_(int|float)_lists")


def load_pt2(path: Path, allow_pickle: bool) -> AtenModel:
    """Load the program that `torch.export.save` wrote to `path`.

    Args:
        path: The file.
        allow_pickle: Whether `torch.export.load` may read a file that this reader does not accept.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            return AtenModel(_read_program(archive))
    except NotImplementedError as error:
        if allow_pickle:
            return AtenModel(torch.export.load(path).module())
        raise InputError(
            f"{path} holds {error}, which only torch.export.load reads. That can run code from "
            "the file: if you trust it, add --allow-pickle (allow_pickle=True)"
        ) from error
    except InputError:
        raise
    except Exception as error:  # Any field of a damaged file can have any type.
        raise InputError(f"cannot read {path} as a .pt2 file: {error!r}") from error


def _read_program(archive: zipfile.ZipFile) -> fx.GraphModule:
    members = {name.partition("/")[2]: name for name in archive.namelist()}
    if "models/model.json" not in members or "data/weights/model.pt" in members:
        raise NotImplementedError("no program in the current format")

    def read_member(name: str) -> bytes:
        return archive.read(members[name])

    content = json.loads(read_member("models/model.json"))["graph_module"]
    tensors = _read_tensors(read_member, "weights") | _read_tensors(read_member, "constants")
    builder = _GraphBuilder(content["graph"])
    for entry in content["signature"]["input_specs"]:
        [(kind, spec)] = entry.items()
        if kind in ("parameter", "buffer", "tensor_constant"):
            builder.add_constant(spec["arg"]["name"], tensors[spec[f"{kind}_name"]])
        elif kind == "user_input" and "as_tensor" in spec["arg"]:
            builder.add_input(spec["arg"])
        elif kind != "constant_input":
            raise NotImplementedError(f"an input of kind {kind}")
    builder.add_nodes()
    specs = content["signature"]["output_specs"]
    outputs = [
        builder.convert_argument(s["user_output"]["arg"]) for s in specs if "user_output" in s
    ]
    structure = json.loads(content["module_call_graph"][0]["signature"]["out_spec"])[1]
    is_leaf = structure["type"] is None
    return builder.build(outputs[0] if is_leaf else name_outputs(outputs, structure["context"]))


def _read_tensors(read_member: Callable[[str], bytes], kind: str) -> dict[str, Tensor]:
    """The `weights` or the `constants`, by their keys. Tied tensors are one object."""
    tensors, cache = {}, dict[str, Tensor]()
    entries = json.loads(read_member(f"data/{kind}/model_{kind}_config.json"))["config"]
    for key, entry in entries.items():
        if entry["use_pickle"]:
            raise NotImplementedError(f"the pickled object {key!r}")
        if (identity := json.dumps(entry)) not in cache:
            meta, data = entry["tensor_meta"], read_member(f"data/{kind}/{entry['path_name']}")
            dtype = _get_dtype(meta["dtype"])
            flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0)
            sizes, strides = ([each["as_int"] for each in meta[n]] for n in ("sizes", "strides"))
            tensor = flat.to(dtype).as_strided(sizes, strides, meta["storage_offset"]["as_int"])
            is_parameter = entry["is_param"] and dtype.is_floating_point
            cache[identity] = nn.Parameter(tensor) if is_parameter else tensor
        tensors[key] = cache[identity]
    return tensors


class _GraphBuilder:
    """Builds an FX graph. FX generates code, so every name in it is sanitized or checked."""

    def __init__(self, content: Mapping[str, Any]) -> None:
        self._content, self._graph = content, fx.Graph()
        self._attributes: dict[str, Any] = {}
        self._nodes: dict[str, fx.Node] = {}

    def add_constant(self, name: str, value: Any) -> fx.Node:
        self._attributes[attribute := f"constant_{len(self._attributes)}"] = value
        self._nodes[name] = self._graph.create_node("get_attr", attribute, name=_sanitize(name))
        return self._nodes[name]

    def add_input(self, argument: Mapping[str, Any]) -> None:
        [value] = argument.values()
        name = value.get("name") or value["as_name"]
        node = self._nodes[name] = self._graph.placeholder(_sanitize(name))
        node.target = node.name
        if meta := self._content["tensor_values"].get(name):
            shape = tuple(size.get("as_int") for size in meta["sizes"])
            node.meta[INPUT_SPEC_KEY] = InputSpec(_get_dtype(meta["dtype"]), shape)

    def add_nodes(self) -> None:
        for entry in self._content["nodes"]:
            target, args, kwargs = _resolve_target(entry["target"]), [], {}
            parameters = getattr(getattr(target, "_schema", None), "arguments", ())
            keywords = {parameter.name for parameter in parameters}
            for named in entry["inputs"]:
                value = self.convert_argument(named["arg"])
                if named.get("kind") == schema.ArgumentKind.KEYWORD and named["name"] in keywords:
                    kwargs[named["name"]] = value
                else:
                    args.append(value)
            outputs = [_list_names(output) for output in entry["outputs"]]
            name = entry.get("name") or (outputs and outputs[0] and outputs[0][0]) or "node"
            node = self._graph.create_node(
                "call_function", target, tuple(args), kwargs, _sanitize(name)
            )
            if stack := entry["metadata"].get("nn_module_stack"):
                node.meta["nn_module_stack"] = {"": (stack.split(";")[-1].split(",")[1], "")}
            node.meta[STEP_NAME_KEY] = name
            is_single = entry.get("is_hop_single_tensor_return") is not False
            if len(outputs) == 1 and is_single:
                self._name_results(node, entry["outputs"][0])
            else:
                for index, output in enumerate(entry["outputs"]):
                    if any(outputs[index]):
                        self._name_results(self._select_item(node, index), output)

    def convert_argument(self, argument: Mapping[str, Any]) -> Any:
        [(kind, value)] = argument.items()
        if kind == "as_none":
            return None
        if kind in ("as_float", "as_floats"):  # JSON holds infinity as a string.
            return list(map(float, value)) if isinstance(value, list) else float(value)
        if _LITERAL_KINDS.fullmatch(kind):
            return value
        if kind in ("as_tensor", "as_name"):
            return self._nodes[value if kind == "as_name" else value["name"]]
        if kind == "as_tensors":
            return [self._nodes[item["name"]] for item in value]
        if kind.startswith(("as_sym_", "as_optional_tensor")):
            convert = self.convert_argument
            return list(map(convert, value)) if kind.endswith("s") else convert(value)
        if kind == "as_scalar_type":
            return _get_dtype(value)
        if kind == "as_memory_format":
            return _MEMORY_FORMATS[schema.MemoryFormat(value).name]
        if kind == "as_layout" and value == schema.Layout.Strided:
            return torch.strided
        if kind == "as_device":  # Tensors load on the CPU, wherever they were exported.
            return torch.device("cpu")
        if kind == "as_graph":
            return self.add_constant(value["name"], _build_subgraph(value["graph"]))
        raise NotImplementedError(f"an argument of kind {kind}")

    def build(self, outputs: Any) -> fx.GraphModule:
        self._graph.output(outputs)
        self._graph.eliminate_dead_code(lambda node: node.target is not operator.getitem)
        return fx.GraphModule(self._attributes, self._graph)

    def _name_results(self, node: fx.Node, output: Mapping[str, Any]) -> None:
        for index, name in enumerate(_list_names(output)):
            self._nodes[name] = self._select_item(node, index) if "as_tensors" in output else node

    def _select_item(self, node: fx.Node, index: int) -> fx.Node:
        item = self._graph.call_function(operator.getitem, (node, index))
        item.meta["nn_module_stack"] = node.meta.get("nn_module_stack", {})
        return item


def _build_subgraph(content: Mapping[str, Any]) -> fx.GraphModule:
    builder = _GraphBuilder(content)
    for argument in content["inputs"]:
        builder.add_input(argument)
    builder.add_nodes()
    outputs = tuple(map(builder.convert_argument, content["outputs"]))
    return builder.build(outputs[0] if content.get("is_single_tensor_return") else outputs)


def _resolve_target(target: str) -> Any:
    if target in _FUNCTIONS:
        return _FUNCTIONS[target]
    if (name := target.removeprefix("torch.ops.higher_order.")) in _HIGHER_ORDER_NAMES:
        return getattr(torch.ops.higher_order, name)
    if (match := _OPERATOR.fullmatch(target)) and match[2] not in _OPERATORS_WITH_SIDE_EFFECTS:
        packet = getattr(getattr(torch.ops, match[1]), match[2], None)
        if isinstance(packet, torch._ops.OpOverloadPacket) and match[3] in packet.overloads():
            return getattr(packet, match[3])
    raise NotImplementedError(f"the operator {target!r}")


def _list_names(output: Mapping[str, Any]) -> list[str]:
    [value] = output.values()
    items = value if isinstance(value, list) else [value]
    return [item.get("name") or item.get("as_name", "") for item in items if isinstance(item, dict)]


def _get_dtype(code: int) -> torch.dtype:
    if (name := schema.ScalarType(code).name) not in _DTYPES:
        raise NotImplementedError(f"a tensor of type {name}")
    return _DTYPES[name]  # type: ignore[no-any-return]


def _sanitize(name: str) -> str:
    return re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII) or "node"

"""Comparing the arguments of two calls of one operator, and the attributes of two modules."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from dnnfl_fast.graph import Node
from dnnfl_fast.graph.nodes import Value, list_leaves

# These do not affect the result in eval mode, or differ between healthy copies.
_IGNORED_NAMES = ("inplace", "momentum", "dtype", "device", "out", "_stacklevel", "cudnn_enabled")
_UNNAMED = "arguments"
_MAX_VALUE_LENGTH = 60


def bind_arguments(node: Node) -> dict[str, Any]:
    """Every argument of `node` by its parameter's name, with defaults where they are known."""
    for parameters in _generate_signatures(node):
        names = list(parameters)
        if len(node.args) <= len(names) and node.kwargs.keys() <= set(names[len(node.args) :]):
            arguments = parameters | dict(zip(names, node.args, strict=False)) | node.kwargs
            if not any(value is inspect.Parameter.empty for value in arguments.values()):
                return arguments
    return {"input": node.args[:1], _UNNAMED: node.args[1:]} | node.kwargs


def describe_argument_changes(
    node: Node, other: Node, has_effect: Callable[[Node], bool] = lambda changed: True
) -> list[str]:
    """A clause for each literal argument of `node` that differs from that of `other`.

    Args:
        node: The subject's call.
        other: The reference's call of the same operator.
        has_effect: Whether `node` with one of the reference's arguments gives another result.
    """
    clauses, arguments, expected_arguments = [], bind_arguments(node), bind_arguments(other)
    for index, (name, value) in enumerate(arguments.items()):
        expected = expected_arguments.get(name, value)
        if name in _IGNORED_NAMES:
            continue
        if (value is None and _has_tensor(expected)) or (expected is None and _has_tensor(value)):
            template = "has no {}" if value is None else "has a {} that the reference lacks"
            clauses.append(f"its {node.op} {template.format(name)}")
        elif not (_has_tensor(value) or _has_tensor(expected)):
            texts = _format_value(value), _format_value(expected)
            changed = replace(node, kwargs=node.kwargs | {name: expected})
            if index < len(node.args):
                changed = replace(
                    node, args=(*node.args[:index], expected, *node.args[index + 1 :])
                )
            if texts[0] != texts[1] and (name == _UNNAMED or has_effect(changed)):
                clauses.append(
                    f"its {node.op} has {name}={texts[0]} for the reference's {texts[1]}"
                )
    return clauses


def describe_attribute_changes(module: nn.Module, other: nn.Module) -> dict[str, str]:
    """By name, a clause for each public number, string or flag that differs between two modules."""
    clauses = {}
    for name, value in vars(module).items():
        expected = vars(other).get(name, value)
        leaves = list_leaves((value, expected))
        if not name.startswith("_") and name not in _IGNORED_NAMES:
            is_plain = all(isinstance(leaf, int | float | str | None) for leaf in leaves)
            if is_plain and _format_value(value) != _format_value(expected):
                clauses[name] = (
                    f"{name}={_format_value(value)} for the reference's {_format_value(expected)}"
                )
    return clauses


def format_call(node: Node) -> str:
    """The operator with its telling arguments, such as `mul(0.125)` or `softmax(dim=-2)`."""
    texts = [
        _format_value(value)
        if node.spec.is_elementwise and name in ("other", "exponent")
        else f"{name}={_format_value(value)}"
        for name, value in bind_arguments(node).items()
        if name not in _IGNORED_NAMES
        and (
            (isinstance(value, float) and value)
            or (name == "is_causal" and value)
            or (name == "dim" and node.spec.kind == "softmax")
        )
    ]
    return f"{node.op}({', '.join(texts)})" if texts else node.op


def _generate_signatures(node: Node) -> Iterator[dict[str, Any]]:
    """Yield the parameters of each overload of the node's function, with their defaults."""
    if node.spec.is_rearrangement and node.op != "pad" and not node.kwargs:
        return  # Most take any number of sizes.
    if inspect.isfunction(node.function) and not node.function.__name__.startswith("__"):
        parameters = inspect.signature(node.function).parameters.values()
        if all(each.kind != each.VAR_POSITIONAL for each in parameters):
            yield {each.name: each.default for each in parameters}
    is_operator = hasattr(node.function, "overloads")
    packet: Any = node.function if is_operator else getattr(torch.ops.aten, node.op, None)
    for overload in packet.overloads() if hasattr(packet, "overloads") else ():
        yield {
            each.name: each.default_value if each.has_default_value() else inspect.Parameter.empty
            for each in getattr(packet, overload)._schema.arguments
        }


def _has_tensor(argument: Any) -> bool:
    return any(isinstance(x, Tensor | Value | torch.ScriptObject) for x in list_leaves(argument))


def _format_value(value: Any) -> str:
    if isinstance(value, tuple | list) and value and all(each == value[0] for each in value):
        return _format_value(value[0])  # torch accepts 1 for (1, 1).
    if isinstance(value, torch.dtype | torch.device):
        return ""
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_format_value, value))})"
    if isinstance(value, slice):
        parts = ["" if x is None else str(x) for x in (value.start, value.stop, value.step)]
        return ":".join(parts[: 3 if value.step else 2])
    return f"{value:.7g}" if isinstance(value, float) else repr(value)[:_MAX_VALUE_LENGTH]

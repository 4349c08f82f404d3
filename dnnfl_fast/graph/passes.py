"""The passes that turn recorded nodes into a graph for any batch size."""

import dataclasses
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from dnnfl_fast.graph import operations
from dnnfl_fast.graph.nodes import Graph, Node, PerInput, Value, map_leaves


def may_select_rows(node: Node) -> bool:
    """Whether the node's result is not batch-first, or it indexes the batch dimension."""
    if node.shape is None or node.op not in ("getitem", "setitem"):
        return node.shape is None
    index = node.args[1][0] if isinstance(node.args[1], tuple) else node.args[1]
    return not (index is ... or (isinstance(index, slice) and index == slice(None)))


def generalize_batch_size(node: Node, other: Node) -> Node:
    """Replace the node's arguments that are proportional to the batch size by `PerInput`.

    Args:
        node: Recorded on two inputs.
        other: The same call, recorded on three.

    Raises:
        ValueError: If they differ in any other way.
    """
    leaves, other_leaves = node.list_leaves(), other.list_leaves()
    if node.op != other.op or len(leaves) != len(other_leaves):
        raise ValueError(f"node {node.id} is {node.op} for 2 inputs and {other.op} for 3")
    remaining = iter(other_leaves)

    def generalize_leaf(leaf: Any) -> Any:
        other_leaf = next(remaining)
        if isinstance(leaf, Tensor) and not _is_equal(leaf, other_leaf):
            raise ValueError(f"a constant of node {node.id} has changed")
        if not isinstance(leaf, int | float | Value) or leaf == other_leaf:
            return leaf
        if isinstance(leaf, int) and 3 * leaf == 2 * other_leaf:
            return PerInput(leaf // 2)
        raise ValueError(f"argument {leaf} of node {node.id} is not proportional to the batch size")

    args, kwargs = map_leaves((node.args, node.kwargs), generalize_leaf)
    shape = node.shape if node.shape == other.shape else None
    return dataclasses.replace(node, args=args, kwargs=kwargs, shape=shape)


def _is_equal(tensor: Tensor, other: object) -> bool:
    return tensor is other or (isinstance(other, Tensor) and torch.equal(tensor, other))


def unflatten_addmm(graph: Graph, keep: Collection[int]) -> Graph:
    """Make one batch-first node of `reshape`, `addmm`, `reshape`: a dense layer on flat tokens.

    The merged node has the id of the last one. Values in `keep` are not merged away.
    """
    nodes = dict(graph.by_id)
    for node in graph.nodes:
        if node.function is not operations.addmm or not isinstance(node.args[0], Value):
            continue
        before, consumers = graph.by_id.get(node.args[0].id), graph.consumers[node.id]
        if not before or len(consumers) != 1 or len(graph.consumers[before.id]) != 1:
            continue
        after = consumers[0]
        are_reshapes = all(n.spec.kind == "reshape" and len(n.inputs) == 1 for n in (before, after))
        if not are_reshapes or before.id in keep or node.id in keep or len(node.inputs) != 1:
            continue
        shape, weight = graph.get_shape(before.inputs[0]), node.kwargs["weight"]
        if shape and shape[-1] == len(weight) and after.shape == (*shape[:-1], weight.shape[1]):
            del nodes[before.id], nodes[node.id]
            nodes[after.id] = dataclasses.replace(
                node, id=after.id, args=before.args[:1], shape=after.shape, axis=len(shape)
            )
    return graph.with_nodes(nodes.values())


def fold_constants(graph: Graph) -> Graph:
    """Evaluate once what depends on neither the inputs nor their number, such as masked weights."""
    constants: dict[int, Any] = {}

    def substitute_constant(leaf: Any) -> Any:
        return constants.get(leaf.id, leaf) if isinstance(leaf, Value) else leaf

    nodes = []
    for node in graph.nodes:
        if any(id in constants for id in node.inputs):
            args, kwargs = map_leaves((node.args, node.kwargs), substitute_constant)
            node = dataclasses.replace(node, args=args, kwargs=kwargs)
        is_variable = any(isinstance(leaf, Value | PerInput) for leaf in node.list_leaves())
        if is_variable or node.id == graph.output or node.spec.is_random:
            nodes.append(node)
        else:
            constants[node.id] = node({}, 0)
    return graph.with_nodes(nodes)

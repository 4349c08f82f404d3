"""A model as a graph of pure operations, and the sites on it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from dnnfl_fast.graph.operations import OpSpec, get_op_spec
from dnnfl_fast.trees import Tensors

INPUT = 0
"""The id of the model's inputs. If they are a TensorTree, an `input` node selects each tensor."""


@dataclass(frozen=True)
class Value:
    """In a node's arguments: the result of another node."""

    id: int


@dataclass(frozen=True)
class PerInput:
    """In a node's arguments: this number times the batch size."""

    factor: int


@dataclass(frozen=True)
class Site:
    """A named value of the graph at which activations can be observed."""

    name: str
    shape: tuple[int, ...]
    """Without the batch dimension."""
    axis: int
    """The dimension that holds channels, counting the batch as 0."""
    kind: str
    """The module's class, or the function's name."""
    node: int
    is_module: bool

    @property
    def channels(self) -> int:
        return self.shape[self.axis - 1]


@dataclass(frozen=True, eq=False)
class Node:
    """One operation. Tensors among its arguments are constants, such as weights."""

    id: int
    op: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    scope: str = ""
    """The innermost module that ran it."""
    shape: tuple[int, ...] | None = None
    """Of its result, without the batch; None unless that is one batch-first tensor."""
    axis: int = 1

    @cached_property
    def inputs(self) -> tuple[int, ...]:
        """The ids of its producers, once per use."""
        return tuple(leaf.id for leaf in self.list_leaves() if isinstance(leaf, Value))

    @property
    def spec(self) -> OpSpec:
        """What is known of its operator."""
        return get_op_spec(self.op)

    def list_leaves(self) -> list[Any]:
        return list_leaves((self.args, self.kwargs))

    @cached_property
    def _has_only_values(self) -> bool:
        return not self.kwargs and all(type(arg) is Value for arg in self.args)

    def __call__(self, values: dict[int, Any], row_count: int) -> Any:
        if self._has_only_values:
            return self.function(*[values[id] for id in self.inputs])

        def resolve_leaf(leaf: Any) -> Any:
            if type(leaf) is Value:
                return values[leaf.id]
            return leaf.factor * row_count if type(leaf) is PerInput else leaf

        return self.function(
            *map_leaves(self.args, resolve_leaf), **map_leaves(self.kwargs, resolve_leaf)
        )


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in execution order, with increasing ids, for inputs of one shape in any batch size.

    The tracer builds one from a forward pass. An importer can construct one directly: each node
    needs its `op` as `OP_SPECS` names it, and its weights as `OpSpec.weights` names them.
    """

    nodes: tuple[Node, ...]
    output: int
    """The id of the outputs. If there are several, an `output` node joins them as a TensorTree."""
    input_shape: tuple[int, ...]
    """Without the batch; empty if the inputs are a TensorTree."""

    @cached_property
    def by_id(self) -> dict[int, Node]:
        return {node.id: node for node in self.nodes}

    @cached_property
    def consumers(self) -> dict[int, list[Node]]:
        """The nodes that read each value, once per use."""
        consumers: dict[int, list[Node]] = {id: [] for id in (INPUT, *self.by_id)}
        for node in self.nodes:
            for id in node.inputs:
                consumers[id].append(node)
        return consumers

    def get_shape(self, id: int) -> tuple[int, ...] | None:
        """A value's shape without the batch; None unless it is one batch-first tensor."""
        return self.input_shape if id == INPUT else self.by_id[id].shape

    def prune(self, keep: Iterable[int] = ()) -> "Graph":
        """Without the nodes that neither the output nor `keep` depends on."""
        needed = {self.output, *keep}
        for node in reversed(self.nodes):
            if node.id in needed:
                needed.update(node.inputs)
        return self.with_nodes(node for node in self.nodes if node.id in needed)

    def with_nodes(self, nodes: Iterable[Node]) -> "Graph":
        return Graph(tuple(nodes), self.output, self.input_shape)

    def __call__(self, inputs: Tensors) -> Any:
        values = {INPUT: inputs}
        for _ in Schedule(self.nodes, [self.output]).run(values, len(inputs)):
            pass
        return values[self.output]


class Schedule:
    """Runs `nodes` in order, and frees each value not in `keep` after its last use."""

    def __init__(self, nodes: Sequence[Node], keep: Collection[int]) -> None:
        last_use = {id: node.id for node in nodes for id in (node.id, *node.inputs)}
        self._steps: dict[int, tuple[Node, list[int]]] = {node.id: (node, []) for node in nodes}
        for id, last_user_id in last_use.items():
            if id not in keep:
                self._steps[last_user_id][1].append(id)

    def run(self, values: dict[int, Any], row_count: int) -> Iterator[Node]:
        """Compute into `values`, yielding each node while its result can be read or replaced."""
        for node, freed_ids in self._steps.values():
            values[node.id] = node(values, row_count)
            yield node
            for id in freed_ids:
                del values[id]


def map_leaves(tree: Any, function: Callable[[Any], Any]) -> Any:
    """Apply a function to everything inside nested tuples, lists, dicts and slices."""
    if isinstance(tree, tuple):
        return tuple([map_leaves(item, function) for item in tree])
    if isinstance(tree, list):
        return [map_leaves(item, function) for item in tree]
    if isinstance(tree, dict):
        return {key: map_leaves(item, function) for key, item in tree.items()}
    if isinstance(tree, slice):
        return slice(*map_leaves((tree.start, tree.stop, tree.step), function))
    return function(tree)


def list_leaves(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(tree, leaves.append)
    return leaves

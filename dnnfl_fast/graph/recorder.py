"""Recording the operations and sites of one forward pass."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from dnnfl_fast.graph import operations
from dnnfl_fast.graph.interception import ForwardInterceptor
from dnnfl_fast.graph.nodes import INPUT, Graph, Node, Site, Value, list_leaves, map_leaves
from dnnfl_fast.trees import Tensors, TensorTree, flatten_structure

_SAMPLE_SIZE = 4096


def sample_activations(activations: Tensor) -> Tensor:
    """A few thousand elements of each input's activations, the same ones in any memory layout."""
    grid = activations
    for dimension in range(activations.ndim - 1, 0, -1):
        step = -(-grid[0].numel() // _SAMPLE_SIZE)
        grid = grid[(slice(None),) * dimension + (slice(None, None, step),)]
    return grid.flatten(1).to(torch.float32, copy=True)


class GraphRecorder(ForwardInterceptor):
    """Appends a node for each torch call of one pass on `row_count` inputs."""

    def __init__(self, model: nn.Module, row_count: int) -> None:
        super().__init__(model, self._add_site)
        self.row_count = row_count
        self.value_ids = WeakIdKeyDictionary()
        """The id of each tensor that the pass has computed."""
        self.nodes: list[Node] = []
        self.sites: dict[str, Site] = {}
        self.samples: dict[int, Tensor] = {}
        self.fallback_reason: str | None = None
        self.has_read_sizes = False
        self._storage_owners = {INPUT: INPUT}
        """For each value, the first value in the storage that it shares."""
        self._write_ids: set[int] = set()
        self._batch_scalar_ids: set[int] = set()
        """The values that reduce all inputs to one number."""
        self._feature_axes = {INPUT: 1}
        self._input_dependent_ids = {INPUT}
        self._fixed_ids: set[int] = set()
        """The values that depend on no input, parameter or random number, such as positions."""

    def begin(self, inputs: Tensors) -> Tensors:
        if isinstance(inputs, Tensor):
            self.value_ids[inputs] = INPUT
            return inputs
        for path, tensor in inputs.tensors.items():
            id = self._add_node("input", (operator.getitem, (Value(INPUT), path), {}), tensor, [])
            self._input_dependent_ids.add(id)
        return inputs

    def create_output_node(self, output: Any, tree: TensorTree) -> Node:
        """A last node, which computes `tree` from the values in the model's raw `output`."""
        id = len(self.nodes) + 1
        if all(tensor in self.value_ids for tensor in tree.tensors.values()):
            values = {path: self._to_reference(tensor) for path, tensor in tree.tensors.items()}
            return Node(id, "output", lambda **named: TensorTree(named, tree.structure), (), values)
        return Node(id, "output", flatten_structure, (map_leaves(output, self._to_reference),))

    def call(self, call: operations.Call) -> Any:
        tensors = [leaf for leaf in list_leaves(call[1:]) if isinstance(leaf, Tensor)]
        versions = [_get_version(tensor) for tensor in tensors]
        result = super().call(call)
        written = [t for t, old in zip(tensors, versions, strict=True) if _get_version(t) != old]
        traced = [tensor for tensor in tensors if tensor in self.value_ids]
        op = operations.get_operation_name(call[0])
        spec = operations.get_op_spec(op)
        is_fixed = not spec.is_random and all(map(self._is_fixed, tensors))
        first_id = len(self.nodes) + 1
        if written:
            if written[0] is not tensors[0] or written[0] not in self.value_ids or "out" in call[2]:
                self._fall_back(f"{op} changes state outside the forward pass")
            self._write_ids.add(self._add_node(op, call, written[0], traced, in_place=True))
            if not is_fixed:
                owners = self._storage_owners
                self._fixed_ids -= {id for id in self._fixed_ids if owners[id] == owners[first_id]}
        elif isinstance(result, Tensor):
            if not tensors or result is not tensors[0]:
                self._add_node(op, call, result, traced)
        elif isinstance(result, tuple | list) and any(isinstance(i, Tensor) for i in result):
            tuple_id = self._add_node(op, call, result, traced)
            for index, item in enumerate(result):
                if isinstance(item, Tensor):
                    selection: operations.Call = (operator.getitem, (Value(tuple_id), index), {})
                    self._add_node("getitem", selection, item, traced)
        elif spec.reads_size:
            self.has_read_sizes |= bool(traced)
        elif traced and not is_fixed and spec.kind != "query" and not op.startswith("is_"):
            self._fall_back(f"it reads a tensor's values in Python ({op})")
        if is_fixed:
            self._fixed_ids.update(range(first_id, len(self.nodes) + 1))
        elif traced and _has_data_dependent_shape(op, call, traced):
            self._fall_back(f"its shapes depend on the data ({op})")
        return result

    def describe_hidden_write(self, output_ids: Iterable[int | None]) -> str | None:
        """The fallback reason if an in-place write is read through a view: nodes are pure."""
        last_use = {id: node.id for node in self.nodes for id in node.inputs}
        last_use |= {id or INPUT: len(self.nodes) + 1 for id in output_ids}
        read_until: dict[int, int] = {}
        for id, owner_id in self._storage_owners.items():
            if id in self._write_ids and read_until.get(owner_id, 0) > id:
                return f"it writes through a view in {self.nodes[id - 1].scope or 'forward'}"
            read_until[owner_id] = max(read_until.get(owner_id, 0), last_use.get(id, 0))
        return None

    def describe_batch_reduction(self, graph: Graph) -> str | None:
        """The fallback reason if `graph` reduces the batch to a number, which sub-batches alter."""
        for node in graph.prune().nodes:
            if node.id in self._batch_scalar_ids:
                return f"it takes the {node.op} of the whole batch in {node.scope or 'forward'}"
        return None

    def _is_fixed(self, tensor: Tensor) -> bool:
        if tensor in self.value_ids:
            return self.value_ids[tensor] in self._fixed_ids
        return not tensor.is_floating_point()

    def _depends_on_input(self, tensor: Tensor) -> bool:
        return self.value_ids[tensor] in self._input_dependent_ids

    def _fall_back(self, reason: str) -> None:
        self.fallback_reason = self.fallback_reason or f"{reason} in {self.scope or 'forward'}"

    def _add_node(
        self,
        op: str,
        call: operations.Call,
        result: Any,
        traced: list[Tensor],
        in_place: bool = False,
    ) -> int:
        id = len(self.nodes) + 1
        function, args, kwargs = operations.canonicalize_call(call, in_place)
        args, kwargs = map_leaves((args, kwargs), self._to_reference)
        self._storage_owners[id], shape, axis = id, None, 1
        if any(map(self._depends_on_input, traced)):
            self._input_dependent_ids.add(id)
        if isinstance(result, Tensor):
            # Where operands differ in rank, the one of highest rank decides the result's axes.
            operand = max(traced, key=lambda t: (self._depends_on_input(t), t.ndim), default=None)
            source = None
            if operand is not None:
                source = operand.shape, self._feature_axes[self.value_ids[operand]]
            axis = self._feature_axes[id] = operations.infer_feature_axis(call, result, source)
            if result.ndim and len(result) == self.row_count:
                shape = tuple(result.shape[1:])
                if op == "squeeze" and len(args) == 1 and not kwargs:
                    # Without a dimension, it would also drop a batch dimension of size 1.
                    function, args = Tensor.reshape, (*args, -1, *shape)
            reads_batch = any(t.ndim and self._depends_on_input(t) for t in traced)
            if not result.ndim and reads_batch and not operations.get_op_spec(op).reads_only_type:
                self._batch_scalar_ids.add(id)
            for tensor in traced:
                if _get_address(tensor) == _get_address(result):
                    self._storage_owners[id] = self._storage_owners[self.value_ids[tensor]]
            self.value_ids[result] = id
        self.nodes.append(Node(id, op, function, args, kwargs, self.scope, shape, axis))
        return id

    def _to_reference(self, leaf: Any) -> Any:
        is_traced = isinstance(leaf, Tensor) and leaf in self.value_ids
        return Value(self.value_ids[leaf]) if is_traced else leaf

    def _add_site(self, name: str, output: Tensor, module: nn.Module | None) -> None:
        is_numeric = output.is_floating_point() or output.is_quantized
        if not is_numeric or output.ndim < 2 or len(output) != self.row_count or not output.numel():
            return
        if output not in self.value_ids:
            self._fall_back("a layer's output does not come from torch operations")
        id = self.value_ids.get(output, INPUT)
        kind = type(module).__name__
        if module is None:
            kind = name.rpartition("#")[0].removesuffix(".function").rpartition(".")[2]
        axis = output.ndim - 1 if isinstance(module, nn.RNNBase) else max(1, self._feature_axes[id])
        self.sites[name] = Site(name, tuple(output.shape[1:]), axis, kind, id, module is not None)
        if id not in self.samples:
            self.samples[id] = sample_activations(
                output.dequantize() if output.is_quantized else output
            )


def _has_data_dependent_shape(op: str, call: operations.Call, traced: list[Tensor]) -> bool:
    if op == "getitem":
        return any(tensor.dtype == torch.bool for tensor in traced[1:])
    if op == "where":
        return len(call[1]) + len(call[2]) == 1
    return operations.get_op_spec(op).has_data_dependent_shape or op.endswith("is_nonzero")


def _get_version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _get_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)

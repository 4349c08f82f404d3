"""Partitioning a model's parameters into groups of units, which can be blamed and edited."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from dnnfl_fast.errors import make_unknown_name_error
from dnnfl_fast.graph.attention import OPERAND_NAMES, find_attention_heads
from dnnfl_fast.graph.nodes import INPUT, Graph, Node, Value
from dnnfl_fast.graph.operations import OP_SPECS
from dnnfl_fast.graph.tracing import Trace

NORM_ROLES = OP_SPECS["batch_norm"].weights
"""The keyword argument of `batch_norm` for each role of a normalization's tensors."""

_WEIGHT_SUFFIX = re.compile(
    r"(\.parametrizations\.weight\.original\d*|\.weight(_orig|_v)?|(?<=_proj)_weight)$"
)
_RECURRENT_KEY = re.compile(r"(.*)weight_ih((?:_l\d+)?(?:_reverse)?)")
_RECURRENT_ROLES = {
    "weight": "weight_ih",
    "recurrent_weight": "weight_hh",
    "bias": "bias_ih",
    "recurrent_bias": "bias_hh",
}
_GATES = {"lstm": ("input", "forget", "cell", "output"), "gru": ("reset", "update", "new")}


@dataclass(frozen=True)
class UnitLayout:
    """Where the units lie in a stored tensor."""

    axis: int = 0
    groups: int = 1
    """For a grouped transposed convolution: dimension 0 is this many blocks of units."""

    def to_rows(self, tensor: Tensor) -> Tensor:
        """`tensor` with one row per unit. It may share memory with `tensor`."""
        if self.groups > 1:
            return tensor.reshape(self.groups, -1, *tensor.shape[1:]).transpose(1, 2).flatten(0, 1)
        if tensor.ndim == 0:
            return tensor[None]
        return tensor.movedim(self.axis, 0) if self.axis else tensor

    def replace_rows(self, tensor: Tensor, units: Sequence[int] | Tensor, rows: Tensor) -> Tensor:
        """A copy of `tensor` in which `units` have the values `rows`, laid out as by `to_rows`."""
        edited = self.to_rows(tensor.detach()).clone()
        edited[units if isinstance(units, Tensor) else list(units)] = rows
        if self.groups > 1:
            return self.to_rows(edited)  # The rearrangement is its own inverse.
        return edited.movedim(0, self.axis).reshape(tensor.shape)


@dataclass(frozen=True, eq=False)
class UnitGroup:
    """The units of one layer or bare parameter. No two groups share a weight."""

    name: str
    """The module that owns the weights (the first, if they are tied), or the parameter's key."""
    kind: str
    """`convolution`, `transposed-convolution`, `dense`, `attention` (a query, key or value
    projection), `recurrent`, `embedding`, `normalization` or `parameter`."""
    channels: int
    """The number of units."""
    keys: Mapping[str, str]
    """The state_dict key of each tensor, by role. The main role comes first.

    A layer has `weight` and any of `bias`, `mask` (if pruned), `gain` (if weight-normalized),
    `recurrent_weight` and `recurrent_bias`. A normalization, alone or following a layer, has any of
    `scale`, `shift`, `mean` and `variance`. A bare parameter has the role `weight`.
    """
    tensors: Mapping[str, Tensor]
    """The model's own tensors, by role. Do not write to them."""
    layouts: Mapping[str, UnitLayout]
    """Where the units lie in each tensor, by role."""
    nodes: tuple[int, ...]
    """The node that applies the weights, once per call. If that was folded into a constant, as a
    position embedding is, the nodes that read the constant."""
    outputs: tuple[int, ...]
    """The pre-activation, once per call: the node of `norm`, else the same as `nodes`."""
    readers: tuple[int, ...] = ()
    """Every node that reads one of `tensors`, or a constant computed from one."""
    norm: str | None = None
    """The batch normalization whose stored statistics are among `tensors`, if there is one."""
    activation: str | None = None
    """The operation that `outputs` feeds directly, if that is an activation."""
    is_layer: bool = False
    """Whether `nodes` are convolutions or `linear` calls on the stored (or pruned) weight, with a
    row per output channel. These are the groups that `units_of` returns."""
    subgroups: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """Named sets of units: `query`, `key`, `value` and `head 0`, or `forget gate`."""

    @property
    def main_role(self) -> str:
        """`weight`, or the first role of a normalization."""
        return next(iter(self.keys))

    def get_rows(self, role: str) -> Tensor:
        """The tensor of `role` with one row per unit. Do not write to it."""
        return self.layouts[role].to_rows(self.tensors[role])

    def replace_rows(self, role: str, units: Sequence[int] | Tensor, rows: Tensor) -> Tensor:
        """A copy of the tensor of `role`, in its stored layout, with `rows` for `units`."""
        return self.layouts[role].replace_rows(self.tensors[role], units, rows)


def find_unit_groups(model: nn.Module, trace: Trace) -> dict[str, UnitGroup]:
    """Partition the parameters that reach the model's outputs into groups of units.

    Args:
        model: A borrowed model.
        trace: Its trace.

    Returns:
        The groups by name, in execution order.
    """
    finder = _GroupFinder(model, trace)
    finder.add_layers()
    finder.add_other_groups()
    groups = sorted(finder.groups.values(), key=lambda group: group.readers[0])
    return {group.name: group for group in groups}


def units_of(model: nn.Module, trace: Trace) -> dict[str, UnitGroup]:
    """The convolutions and dense layers: the groups of `find_unit_groups` with `is_layer`.

    Args:
        model: A borrowed model.
        trace: Its trace.

    Returns:
        The groups by name, in execution order.
    """
    finder = _GroupFinder(model, trace)
    finder.add_layers()
    return finder.groups


class ModelState(dict[str, Tensor]):
    """Tensors by state_dict key. An unknown key raises an InputError that suggests others."""

    def __missing__(self, key: str) -> Tensor:
        raise make_unknown_name_error("state_dict key", key, self)


def get_model_state(model: nn.Module) -> ModelState:
    """The model's own parameters and buffers by key; a tied one appears under each of its keys."""
    parameters = model.named_parameters(remove_duplicate=False)
    return ModelState(chain(parameters, model.named_buffers(remove_duplicate=False)))


class _GroupFinder:
    """Assigns each stored tensor to the first group that claims it."""

    def __init__(self, model: nn.Module, trace: Trace) -> None:
        self.groups: dict[str, UnitGroup] = {}
        self._modules, self._state = dict(model.named_modules()), get_model_state(model)
        self._keys = {tensor: key for key, tensor in reversed(self._state.items())}
        self._claimed: set[str] = set()
        self._graph = trace.graph
        # The graph before constant folding shows which weights a constant was computed from.
        self._unfolded = trace.graph.with_nodes(trace.unfolded_nodes or trace.graph.nodes)
        if not trace.fallback_reason:
            self._graph, self._unfolded = self._graph.prune(), self._unfolded.prune()
        self._variables = {INPUT}
        self._readers: dict[str, list[Node]] = {}
        for node in self._unfolded.nodes:
            if not self._variables.isdisjoint(node.inputs):
                self._variables.add(node.id)
            for key in self._list_keys(node.list_leaves()):
                self._readers.setdefault(key, []).append(node)
        self._heads: dict[int, list[tuple[str, list[list[int]]]]] = {}
        for node, operand_name, heads in find_attention_heads(self._unfolded):
            self._heads.setdefault(node.id, []).append((operand_name, heads))

    def add_layers(self) -> None:
        """Add the convolutions and `linear` calls on stored or pruned weights."""
        calls: dict[str, list[Node]] = {}
        for node in self._unfolded.nodes:
            # Its projections are no modules, so they cannot be removed or repeated as layers are.
            if isinstance(self._modules.get(node.scope), nn.MultiheadAttention):
                continue
            if node.spec.is_layer and "weight" in node.kwargs and node.id in self._graph.by_id:
                key = self._keys.get(node.kwargs["weight"])
                pruned_key = f"{node.scope}.weight_orig".lstrip(".")
                if key or self._get_mask_key(pruned_key):
                    calls.setdefault(key or pruned_key, []).append(node)
        for key, nodes in calls.items():
            bias_key = self._keys.get(nodes[0].kwargs["bias"])
            keys = {"weight": key, "mask": self._get_mask_key(key), "bias": bias_key}
            self._add_group(nodes[0].spec.kind, keys, nodes, UnitLayout(), is_layer=True)

    def add_other_groups(self) -> None:
        """Add every parameter that `add_layers` left."""
        calls: dict[str, tuple[dict[str, str | None], list[Node]]] = {}
        for node in self._unfolded.nodes:
            if node.spec.kind == "recurrent":
                self._add_recurrent_layers(node)
            elif keys := self._find_weight_keys(node):
                calls.setdefault(next(iter(keys.values())), ({**keys}, []))[1].append(node)
        # A layer claims the normalization after it first, since it comes earlier.
        for key, (role_keys, nodes) in calls.items():
            if key not in self._claimed:
                spec = nodes[0].spec
                is_transposed = spec.kind == "transposed-convolution"
                layout = UnitLayout(
                    spec.unit_axis % self._state[key].ndim,
                    nodes[0].kwargs["groups"] if is_transposed else 1,
                )
                self._add_group(spec.kind, role_keys, nodes, layout)
        # In state_dict order, so that a module's `weight` comes before its `bias`.
        for key, tensor in self._state.items():
            is_unclaimed = key in self._readers and key not in self._claimed
            # A weight that is quantized inside a tensor subclass cannot be read or edited.
            is_packed = is_traceable_wrapper_subclass(tensor)
            if is_unclaimed and isinstance(tensor, nn.Parameter) and not is_packed:
                self._add_bare_parameter(key)

    def _find_weight_keys(self, node: Node) -> dict[str, str]:
        """The keys, by role, of the stored tensors that are or determine the node's weights."""
        keys: dict[str, str] = {}
        for role, argument_name in node.spec.weights.items():
            sources = self._find_sources(node.kwargs.get(argument_name))
            if sources:
                largest, *others = sorted(sources, key=lambda key: -self._state[key].numel())
                if role == "weight" and self._state[largest].ndim < 2:
                    return {}
                keys[role] = largest
                if len(keys) == 1 and (mask_key := self._get_mask_key(largest)):
                    keys["mask"] = mask_key
                if role == "weight" and len(others) == 1 and others[0].endswith(("_g", "al0")):
                    keys["gain"] = others[0]
            elif role == "weight":
                return {}
        return keys

    def _find_sources(self, argument: Any) -> list[str]:
        """The key of a stored tensor, or those of the parameters that a constant comes from."""
        if not isinstance(argument, Value):
            return self._list_keys([argument])
        if argument.id in self._variables:
            return []
        nodes = Graph(self._unfolded.nodes, argument.id, ()).prune().nodes
        # After a transposition, the parameter's units would lie along another axis.
        if any(node.op in ("t", "T", "mT", "transpose", "permute", "matmul") for node in nodes):
            return []
        keys = self._list_keys([leaf for node in nodes for leaf in node.list_leaves()])
        return [key for key in keys if isinstance(self._state[key], nn.Parameter)]

    def _add_recurrent_layers(self, node: Node) -> None:
        """Add a group for each layer and direction, with a unit per gate and hidden unit."""
        for key in self._list_keys(node.list_leaves()):
            if key in self._claimed or not (match := _RECURRENT_KEY.fullmatch(key)):
                continue
            prefix, suffix = match.groups()
            keys = {role: f"{prefix}{name}{suffix}" for role, name in _RECURRENT_ROLES.items()}
            gates = _GATES.get(node.op.removesuffix("_cell"), ())
            size = len(self._state[key]) // max(1, len(gates))
            subgroups = {
                f"{gate} gate": tuple(range(index * size, (index + 1) * size))
                for index, gate in enumerate(gates)
            }
            has_siblings = any(
                f"{prefix}weight_ih{other}" in self._state for other in ("_l1", "_l0_reverse")
            )
            name = f"{prefix}{suffix[1:]}" if has_siblings else prefix[:-1] or key
            nodes = self._readers[key]
            self._add_group("recurrent", keys, nodes, UnitLayout(), name, subgroups=subgroups)

    def _add_bare_parameter(self, key: str) -> None:
        """Add a parameter that no known operator takes as its weight."""
        tensor, nodes = self._state[key], self._readers[key]
        owner, _, attribute = key.rpartition(".")
        bias_key = f"{owner}.bias" if attribute == "weight" else None
        if bias_key not in self._readers or self._state[bias_key].shape != tensor.shape:
            bias_key = None
        is_norm = attribute == "weight" and "Norm" in type(self._modules.get(owner)).__name__
        roles = ("scale", "shift") if is_norm else ("weight", "bias")
        keys = dict(zip(roles, (key, bias_key), strict=True))
        axis = max((axis for axis, size in enumerate(tensor.shape) if size > 1), default=0)
        if nodes[0].spec.is_elementwise and nodes[0].shape and nodes[0].id in self._variables:
            broadcast_axis = nodes[0].axis - (len(nodes[0].shape) + 1 - tensor.ndim)
            if broadcast_axis >= 0 and tensor.shape[broadcast_axis] > 1:
                axis = broadcast_axis
        self._add_group("normalization" if is_norm else "parameter", keys, nodes, UnitLayout(axis))

    def _add_group(
        self,
        kind: str,
        role_keys: Mapping[str, str | None],
        nodes: list[Node],
        layout: UnitLayout,
        name: str | None = None,
        **fields: Any,
    ) -> None:
        """Add the group that `nodes` compute, with the batch normalization that follows them."""
        norms = self._find_exclusive_norms(nodes) if "weight" in nodes[0].spec.weights else []
        if norms:
            arguments = norms[0].kwargs
            role_keys = {**role_keys} | {
                role: self._keys.get(arguments[name]) for role, name in NORM_ROLES.items()
            }
        keys = {role: key for role, key in role_keys.items() if key and key in self._state}
        main_key = next(iter(keys.values()))
        main_tensor = self._state[main_key]
        channels = len(layout.to_rows(main_tensor))
        layouts = {
            role: layout if self._state[key].shape == main_tensor.shape else UnitLayout()
            for role, key in keys.items()
        }
        if not fields.get("is_layer"):
            # Such as a gain that weight normalization keeps along another axis.
            keys = {
                role: key
                for role, key in keys.items()
                if key not in self._claimed
                and len(layouts[role].to_rows(self._state[key])) == channels
            }
        self._claimed.update(keys.values())
        if subgroups := self._find_head_subgroups(nodes, channels):
            kind, fields["subgroups"] = "attention", subgroups
        name = name or _WEIGHT_SUFFIX.sub("", main_key)
        name = main_key if name in self.groups else name
        node_ids = self._find_surviving_ids(nodes)
        output_ids = tuple(node.id for node in norms) or node_ids
        consumers = self._graph.consumers[output_ids[0]]
        is_activated = len(consumers) == 1 and consumers[0].spec.is_activation
        readers = [*nodes, *(node for key in keys.values() for node in self._readers.get(key, ()))]
        self.groups[name] = UnitGroup(
            name,
            kind,
            channels,
            keys,
            tensors={role: self._state[key] for role, key in keys.items()},
            layouts={role: layouts[role] for role in keys},
            nodes=node_ids,
            outputs=output_ids,
            readers=self._find_surviving_ids(readers),
            norm=keys["mean"].rpartition(".")[0] if "mean" in keys else None,
            activation=consumers[0].op if is_activated else None,
            **fields,
        )

    def _find_head_subgroups(self, nodes: list[Node], channels: int) -> dict[str, tuple[int, ...]]:
        """The units of each attention operand and head that `nodes` compute."""
        subgroups: dict[str, set[int]] = {}
        for node in nodes:
            for operand_name, heads in self._heads.get(node.id, ()):
                # Cross-attention applies a third of the packed weight to each operand.
                width = node.shape[-1] if node.shape else channels
                offset = OPERAND_NAMES.index(operand_name) * width if channels == 3 * width else 0
                for index, head in enumerate(heads):
                    for name in (operand_name, f"head {index}"):
                        subgroups.setdefault(name, set()).update(offset + unit for unit in head)
        return {name: tuple(sorted(units)) for name, units in subgroups.items()}

    def _find_exclusive_norms(self, nodes: list[Node]) -> list[Node]:
        """The batch normalization after each call, if it is one module that serves only these."""
        norms = []
        for node in nodes:
            consumers = self._graph.consumers.get(node.id, ())
            if len(consumers) != 1 or consumers[0].function is not F.batch_norm or node.axis != 1:
                return []
            norms.append(consumers[0])
        mean = norms[0].kwargs["running_mean"]
        is_shared = all(
            n.kwargs["running_mean"] is mean and not n.kwargs["training"] for n in norms
        )
        readers = self._readers.get(self._keys.get(mean, ""), ())
        return norms if is_shared and len(readers) == len(norms) else []

    def _find_surviving_ids(self, nodes: Sequence[Node]) -> tuple[int, ...]:
        """The ids of `nodes`, with each folded one replaced by the nodes that read its constant."""
        pending, ids = list(nodes), set()
        while pending:
            if (id := pending.pop().id) not in ids and id not in self._graph.by_id:
                pending += self._unfolded.consumers[id]
            ids.add(id)
        return tuple(sorted(ids & self._graph.by_id.keys()))

    def _list_keys(self, leaves: list[Any]) -> list[str]:
        tensors = (leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf in self._keys)
        return list(dict.fromkeys(self._keys[tensor] for tensor in tensors))

    def _get_mask_key(self, key: str) -> str | None:
        """The key of the mask that `torch.nn.utils.prune` keeps beside `key`, if there is one."""
        mask_key = f"{key.removesuffix('_orig')}_mask"
        return mask_key if key.endswith("_orig") and mask_key in self._state else None

"""Changes to a model's computation, each applicable to its graph and to the model itself."""

import contextlib
import copy
import dataclasses
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from dnnfl_fast.errors import InputError, make_unknown_name_error
from dnnfl_fast.graph import Graph, Node, Trace, operations
from dnnfl_fast.graph.attention import disable_mask_skipping
from dnnfl_fast.graph.calling import find_first_tensor
from dnnfl_fast.graph.interception import ForwardInterceptor
from dnnfl_fast.graph.nodes import Value, map_leaves
from dnnfl_fast.graph.units import UnitGroup, UnitLayout, get_model_state
from dnnfl_fast.models import unwrap_model
from dnnfl_fast.runtime.transfers import upload_indices, upload_tensor

type State = Mapping[str, Tensor]
"""A model's parameters and buffers by state_dict key, as `get_model_state` returns them."""

_BY_ROW = UnitLayout()
_readers_by_graph = weakref.WeakKeyDictionary[Graph, dict[Tensor, set[int]]]()


class Intervention(ABC):
    """A `ParameterEdit`, an `ActivationPatch` or a `NodeReplacement`."""

    @abstractmethod
    def replace_nodes(self, trace: Trace, state: State) -> list[Node] | None:
        """The nodes to run instead of those with the same ids in `trace.graph`.

        None if the graph cannot express the intervention, so that the model itself must run.
        """

    @abstractmethod
    def install(self, model: nn.Module) -> Callable[[], None]:
        """Modify `model`, a copy or a borrowed model, and return the function that undoes it."""

    def apply(self, model: nn.Module) -> nn.Module:
        """An independent copy of `model`, of the same class, with the intervention applied."""
        modified = copy_model(model)
        self.install(modified)
        return modified

    @contextlib.contextmanager
    def apply_temporarily(self, model: nn.Module) -> Iterator[None]:
        """Apply the intervention to a borrowed `model`, without writing to its tensors."""
        uninstall = self.install(model)
        try:
            yield
        finally:
            uninstall()


class ParameterEdit(Intervention):
    """New values for parameters or buffers. Every module that shares a tensor sees the change."""

    @abstractmethod
    def get_targets(self, state: State) -> list[Tensor]:
        """The tensors of `state` that change."""

    @abstractmethod
    def compute_tensors(self, state: State) -> dict[Tensor, Tensor]:
        """For each tensor of `state` that changes, the whole tensor to use instead."""

    def find_readers(self, trace: Trace, state: State) -> frozenset[int]:
        """The ids of the nodes that read the targets; empty if the graph cannot take new values."""
        targets, readers = self.get_targets(state), find_constant_readers(trace.graph)
        if not trace.folded.isdisjoint(targets):
            return frozenset()
        return frozenset(id for tensor in targets for id in readers.get(tensor, ()))

    def replace_nodes(self, trace: Trace, state: State) -> list[Node] | None:
        edited, nodes = self.compute_tensors(state), []
        for id in self.find_readers(trace, state):
            node = trace.graph.by_id[id]
            args, kwargs = substitute_tensors((node.args, node.kwargs), edited)
            nodes.append(dataclasses.replace(node, args=args, kwargs=kwargs))
        return nodes if nodes or not edited else None

    def install(self, model: nn.Module) -> Callable[[], None]:
        edited = self.compute_tensors(get_model_state(model))
        tables: list[Any] = [t for m in model.modules() for t in (m._parameters, m._buffers)]
        slots = [(t, name, old) for t in tables for name, old in t.items() if old in edited]
        for table, name, old in slots:
            table[name] = edited[old]

        def uninstall() -> None:
            for table, name, old in slots:
                table[name] = old

        return uninstall

    def apply(self, model: nn.Module) -> nn.Module:
        modified = copy_model(model)
        for old, new in self.compute_tensors(get_model_state(modified)).items():
            old.data.copy_(new.detach())
        return modified


@dataclass(frozen=True, eq=False)
class TensorEdit(ParameterEdit):
    """Replaces whole tensors. Gradients flow to those of `values` that require them."""

    values: Mapping[str, Tensor]
    """By state_dict key."""

    def get_targets(self, state: State) -> list[Tensor]:
        return [state[key] for key in self.values]

    def compute_tensors(self, state: State) -> dict[Tensor, Tensor]:
        return {
            state[key]: _convert_like(state[key], new, state[key].shape, key)
            for key, new in self.values.items()
        }


@dataclass(frozen=True, eq=False)
class Edit(ParameterEdit):
    """Replaces some units, which are slices along one axis of each tensor."""

    units: tuple[int, ...]
    """Distinct indices along that axis."""
    rows: Mapping[str, Tensor]
    """By state_dict key, the new values, with one row for each of `units` along dimension 0."""
    layouts: Mapping[str, UnitLayout] = field(default_factory=dict)
    """By state_dict key, where the units lie in a tensor, unless along dimension 0."""

    @classmethod
    def of(cls, layer: UnitGroup, units: Sequence[int], **rows: Tensor) -> Self:
        """An edit of one layer, as in `Edit.of(layer, [3], scale=torch.zeros(1))`.

        Args:
            layer: A value of `units_of` or `find_unit_groups`.
            units: The indices of the units to change.
            rows: By role, new values in the shape of `layer.get_rows(role)[units]`.
        """
        for role in rows.keys() - layer.keys.keys():
            raise InputError(f"layer {layer.name!r} has no {role}, only {', '.join(layer.keys)}")
        keys = layer.keys
        return cls(
            tuple(map(int, units)),
            {keys[role]: new for role, new in rows.items()},
            {keys[role]: layer.layouts[role] for role in rows if layer.layouts[role] != _BY_ROW},
        )

    def get_targets(self, state: State) -> list[Tensor]:
        return [state[key] for key in self.rows]

    def compute_tensors(self, state: State) -> dict[Tensor, Tensor]:
        return self.update_tensors({}, state)

    def update_tensors(self, edited: Mapping[Tensor, Tensor], state: State) -> dict[Tensor, Tensor]:
        """`edited`, new values for some tensors of `state`, with this edit applied on top."""
        layouts = {state[key]: layout for key, layout in self.layouts.items()}
        return dict(edited) | {
            old: layouts.get(old, _BY_ROW).replace_rows(
                edited.get(old, old), upload_indices(self.units, old.device), new
            )
            for old, new in self.resolve(state).items()
        }

    def resolve(self, state: State) -> dict[Tensor, Tensor]:
        """For each target, its new rows, validated, on its device and in its dtype."""
        if not self.units or not self.rows or len(set(self.units)) < len(self.units):
            raise InputError(f"an edit needs rows and distinct units, got units {self.units}")
        resolved = {}
        for key, new in self.rows.items():
            old = state[key]
            by_unit = self.layouts.get(key, _BY_ROW).to_rows(old)
            require_units(key, by_unit, self.units)
            shape = (len(self.units), *by_unit.shape[1:])
            resolved[old] = _convert_like(old, new.detach(), shape, f"rows of {key}")
        return resolved


@dataclass(frozen=True, eq=False)
class ActivationPatch(Intervention):
    """Replaces the activations at one site with `transform(activations)`, of the same shape."""

    site: str
    transform: Callable[[Tensor], Tensor]
    """Must not write to its argument."""

    def replace_nodes(self, trace: Trace, state: State) -> list[Node] | None:
        if self.site not in trace.sites:
            raise make_unknown_name_error("site", self.site, trace.sites)
        graph, id = trace.graph, trace.sites[self.site].node
        if id not in graph.by_id or not (graph.consumers[id] or id == graph.output):
            return None
        node = graph.by_id[id]

        def compute(*args: Any, **kwargs: Any) -> Tensor:
            return self.transform(node.function(*args, **kwargs))

        return [dataclasses.replace(node, op="patched", function=compute)]

    def install(self, model: nn.Module) -> Callable[[], None]:
        return _intercept_forward(model, partial(_PatchInterceptor, self))


@dataclass(frozen=True)
class OperationRef:
    """Selects calls of one operation. Saved mutants store these fields."""

    scope: str
    """The innermost module that runs it."""
    op: str
    call: int | None = None
    """Which of that module's calls of the operation in a forward pass, from 1; None for all."""
    normalized: bool = False
    """Whether the batch normalization of its result is part of it."""


@dataclass(frozen=True)
class NodeReplacement(Intervention):
    """Computes an operation differently. A subclass defines `compute`."""

    target: OperationRef

    @abstractmethod
    def compute(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The result to use instead of `function(*args, **kwargs)`; `args[0]` is its input."""

    def replace_nodes(self, trace: Trace, state: State) -> list[Node] | None:
        graph, target = trace.graph, self.target
        nodes = find_operation_nodes(trace, target.scope, target.op)
        if target.call is not None:
            nodes = nodes[target.call - 1 : target.call]
        if not nodes:
            raise InputError(f"the model has no such operation: {target}")
        if any(node.id not in graph.by_id for node in nodes):
            return None
        nodes = [graph.by_id[node.id] for node in nodes]
        if target.normalized:
            return [self._replace_pair(node, graph.consumers[node.id][0]) for node in nodes]
        return [
            dataclasses.replace(node, op="replaced", function=partial(self.compute, node.function))
            for node in nodes
        ]

    def _replace_pair(self, layer: Node, norm: Node) -> Node:
        def run_pair(inputs: Tensor) -> Any:
            return norm({layer.id: layer({layer.inputs[0]: inputs}, len(inputs))}, len(inputs))

        function, args = partial(self.compute, run_pair), (Value(layer.inputs[0]),)
        return dataclasses.replace(norm, op="replaced", function=function, args=args, kwargs={})

    def install(self, model: nn.Module) -> Callable[[], None]:
        if self.target.scope not in (modules := dict(model.named_modules())):
            raise make_unknown_name_error("layer", self.target.scope, modules)
        return _intercept_forward(model, partial(_ReplacementInterceptor, self))


def find_operation_nodes(trace: Trace, scope: str, op: str) -> list[Node]:
    """Each call of the operation `op` in the module named `scope`, constant-folded ones too."""
    nodes = trace.unfolded_nodes or trace.graph.nodes
    return [node for node in nodes if (node.scope, node.op) == (scope, op)]


def find_constant_readers(graph: Graph) -> dict[Tensor, set[int]]:
    """For each constant tensor of `graph`, the ids of the nodes that read it."""
    if graph not in _readers_by_graph:
        readers = _readers_by_graph[graph] = {}
        for node in graph.nodes:
            for leaf in node.list_leaves():
                if isinstance(leaf, Tensor):
                    readers.setdefault(leaf, set()).add(node.id)
    return _readers_by_graph[graph]


def substitute_tensors(arguments: Any, replacements: Mapping[Tensor, Tensor]) -> Any:
    """Nested `arguments`, with each tensor that is a key of `replacements` replaced."""
    return map_leaves(arguments, lambda x: replacements.get(x, x) if isinstance(x, Tensor) else x)


def require_units(key: str, tensor: Tensor, units: Sequence[int]) -> None:
    """Raise an InputError unless all of `units` index dimension 0 of `tensor`."""
    row_count = len(tensor) if tensor.ndim else 0
    for unit in (min(units), max(units)):
        if not 0 <= unit < row_count:
            raise InputError(f"{key} has {row_count} rows, so it has no unit {unit}")


def copy_model(model: nn.Module) -> nn.Module:
    """A deep copy. `deepcopy` alone fails on non-leaf tensors, such as a pruned layer's weight."""
    model = unwrap_model(model)
    non_leaf_copies = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    try:
        with torch.inference_mode(False):
            return copy.deepcopy(model, non_leaf_copies)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"the model cannot be copied: {error}") from error


def _convert_like(old: Tensor, new: Tensor, shape: Sequence[int], name: str) -> Tensor:
    if new.shape != tuple(shape):
        raise InputError(f"{name} must have shape {tuple(shape)}, got {tuple(new.shape)}")
    return upload_tensor(new, old.device).to(old.dtype)


class InterceptedForward:
    """Replaces a model's `forward`, which leaves its class and its modules' names unchanged."""

    def __init__(self, model: nn.Module, create: Callable[[nn.Module], "_Interceptor"]) -> None:
        self._model, self._forward, self._create_interceptor = model, model.forward, create
        self.ran_with_gradients = False

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """For `inspect.signature`, by which a dictionary of inputs is bound to arguments."""
        return self._forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.ran_with_gradients |= torch.is_grad_enabled()
        return self._create_interceptor(self._model).run_forward(self._forward, args, kwargs)


def _intercept_forward(
    model: nn.Module, create: Callable[[nn.Module], "_Interceptor"]
) -> Callable[[], None]:
    previous = vars(model).get("forward")
    vars(model)["forward"] = InterceptedForward(model, create)

    def uninstall() -> None:
        del vars(model)["forward"]
        if previous:
            vars(model)["forward"] = previous

    return uninstall


class _Interceptor(ForwardInterceptor):
    def run_forward(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        # As in the trace, so that the calls have the same numbers.
        has_mask = any("mask" in name for name in kwargs)
        masking = disable_mask_skipping() if has_mask else contextlib.nullcontext()
        with self._register_hooks(), masking, self:
            return forward(*args, **kwargs)


class _PatchInterceptor(_Interceptor):
    """Substitutes the patched tensor for the site's output in all later operations."""

    def __init__(self, patch: ActivationPatch, model: nn.Module) -> None:
        super().__init__(model, self._patch_site)
        self._patch, self._row_count = patch, 0
        self._replacements: dict[Tensor, Tensor] = {}
        self._is_applied = False

    def run_forward(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        first_input = find_first_tensor([*args, *kwargs.values()])
        self._row_count = 0 if first_input is None else len(first_input)
        output = tree_map(self._substitute, super().run_forward(forward, args, kwargs))
        if not self._is_applied:
            raise InputError(f"cannot patch site {self._patch.site!r}: nothing reads its output")
        return output

    def call(self, call: operations.Call) -> Any:
        if self._replacements:
            args, kwargs = map_leaves(call[1:], self._substitute)
            call = call[0], args, kwargs
        return super().call(call)

    def _substitute(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or leaf not in self._replacements:
            return leaf
        self._is_applied = True
        return self._replacements[leaf]

    def _patch_site(self, name: str, output: Tensor, module: nn.Module | None) -> None:
        if name == self._patch.site:
            if 1 < self._row_count != len(output):
                raise InputError(
                    f"cannot patch site {name!r}: it has {len(output)} rows at a time, "
                    f"for a batch of {self._row_count}"
                )
            self._replacements[output] = self._patch.transform(output)


class _ReplacementInterceptor(_Interceptor):
    def __init__(self, replacement: NodeReplacement, model: nn.Module) -> None:
        super().__init__(model, lambda *site: None)
        self._replacement, self._call_count = replacement, 0
        self._unnormalized: dict[Tensor, operations.Call] = {}
        """By their results, the target's calls whose batch normalization has yet to run."""

    def call(self, call: operations.Call) -> Any:
        target, name = self._replacement.target, operations.get_operation_name(call[0])
        if name == "batch_norm" and (layer := self._unnormalized.get(call[1][0])):
            return self._replacement.compute(partial(_run_calls, (layer, call)), layer[1][0])
        if name == target.op and self.scope == target.scope:
            self._call_count += 1
            if target.call in (None, self._call_count):
                if not target.normalized:
                    return self._replacement.compute(call[0], *call[1], **call[2])
                result = super().call(call)
                self._unnormalized[result] = call
                return result
        return super().call(call)


def _run_calls(calls: Sequence[operations.Call], value: Tensor) -> Tensor:
    for function, args, kwargs in calls:
        value = function(value, *args[1:], **kwargs)
    return value

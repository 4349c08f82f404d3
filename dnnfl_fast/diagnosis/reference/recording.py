"""Recording a model's operations on one real batch, with the control flow that this batch takes."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from dnnfl_fast.diagnosis.reference.values import TensorSpec, compute_error
from dnnfl_fast.errors import DnnflError, is_out_of_memory
from dnnfl_fast.graph import Graph, Node, Trace, operations
from dnnfl_fast.graph.nodes import INPUT, Schedule, list_leaves
from dnnfl_fast.graph.recorder import GraphRecorder
from dnnfl_fast.graph.units import get_model_state
from dnnfl_fast.models import get_device_and_dtype
from dnnfl_fast.runtime import OperationRef
from dnnfl_fast.trees import Tensors, flatten_structure, move_tensors

type Values = dict[int, Any]
"""Results by node id."""


class AlignmentError(Exception):
    """Two models cannot be compared operation by operation. The message gives the reason."""


@contextlib.contextmanager
def suppress_replay_errors() -> Iterator[None]:
    """Suppress what an operation raises on values of a shape or type that it cannot take."""
    try:
        yield
    except (RuntimeError, ValueError, LookupError, TypeError, AssertionError, DnnflError) as error:
        if is_out_of_memory(error):
            raise


class CallCounter:
    """Numbers the calls of each operation in each module, alike in every forward pass."""

    def __init__(self) -> None:
        self._counts = Counter[tuple[str, str]]()

    def count_call(self, scope: str, call: operations.Call) -> OperationRef:
        """Return the identity of `call`, the next one in the module `scope`."""
        key = scope, operations.get_operation_name(call[0])
        self._counts[key] += 1
        return OperationRef(*key, self._counts[key])


@dataclass(frozen=True, eq=False)
class Recording:
    """The operations that computed a borrowed model's outputs for `inputs`."""

    model: nn.Module
    trace: Trace
    """The harness's trace, which selects the outputs."""
    inputs: Tensors
    graph: Graph
    """Valid only for the batch size of `inputs`. Nothing is folded or fused."""
    output_ids: Mapping[str, int]
    specs: Mapping[int, TensorSpec]
    """For each node whose result is one tensor."""
    calls: Mapping[int, tuple[OperationRef, int | None]]
    """The call behind each node, and the index of the node's value if the call returns a tuple."""
    value_read_ids: list[int]
    """The last node before each point at which control flow or a shape depended on the data."""

    @cached_property
    def variable_ids(self) -> set[int]:
        """The values that depend on the inputs."""
        ids = {INPUT}
        for node in self.graph.nodes:
            if not ids.isdisjoint(node.inputs):
                ids.add(node.id)
        return ids

    @cached_property
    def keys(self) -> dict[Tensor, str]:
        """The first state_dict key of each parameter and buffer."""
        return {tensor: key for key, tensor in reversed(get_model_state(self.model).items())}

    def list_operands(self, node: Node) -> list[int]:
        """The producers of `node` that depend on the inputs, in argument order."""
        return [id for id in node.inputs if id in self.variable_ids]

    def get_name(self, node: Node) -> str:
        """The leaf module that ran `node`, else a name such as `block.add#1`."""
        call, _ = self.calls.get(node.id, (OperationRef(node.scope, node.op, 1), None))
        if node.scope not in self._container_names:
            return node.scope
        return f"{call.scope}.{call.op}#{call.call}".lstrip(".")

    def extract_nodes(self, ends: Iterable[int], is_source: Callable[[int], bool]) -> list[Node]:
        """The nodes that compute `ends` from the inputs and the nearest sources, in order."""
        ids, pending = set(), list(ends)
        while pending:
            if (id := pending.pop()) not in ids and id != INPUT:
                ids.add(id)
                pending += (each for each in self.graph.by_id[id].inputs if not is_source(each))
        return [self.graph.by_id[id] for id in sorted(ids)]

    def run_nodes(self, nodes: list[Node], values: Values, keep: Collection[int]) -> Iterator[Node]:
        """Compute into `values`, yielding each node. The result of one that raises is None."""
        values.setdefault(INPUT, self.inputs)
        guarded = [Node(n.id, n.op, partial(_call_or_skip, n), n.args, n.kwargs) for n in nodes]
        for node in Schedule(guarded, keep).run(values, len(self.inputs)):
            yield self.graph.by_id[node.id]

    def compute_values(self, nodes: list[Node], sources: Values) -> Values:
        """`sources` with the result of each of `nodes`."""
        values = dict(sources)
        for _ in self.run_nodes(nodes, values, {INPUT, *sources, *(node.id for node in nodes)}):
            pass
        return values

    @cached_property
    def _container_names(self) -> set[str]:
        """Children of torch's own layers only hold weights, as in `nn.MultiheadAttention`."""
        return {""} | {
            name
            for name, module in self.model.named_modules()
            if module._modules
            and not (isinstance(module, nn.MultiheadAttention) or hasattr(module, "weight"))
        }


def record_model(
    model: nn.Module, trace: Trace, inputs: Tensors, role: str, keep_values: bool
) -> tuple[Recording, Values]:
    """Record a forward pass, and check that replaying it gives the model's outputs.

    Args:
        model: A borrowed model.
        trace: Its trace.
        inputs: One batch.
        role: "model" or "reference", for messages.
        keep_values: Whether to return the result of every node, or only the outputs.

    Raises:
        AlignmentError: If the replay differs.
    """
    device, dtype = get_device_and_dtype(model)
    inputs = move_tensors(inputs, device, dtype)
    recorder, devices = _BatchRecorder(model, len(inputs)), [device] * (device.type == "cuda")
    # Both passes start from one generator state, so that they draw the same random numbers.
    with torch.random.fork_rng(devices):
        outputs = _select_outputs(recorder.run(inputs), trace, recorder.value_ids)
    output_ids = {path: recorder.value_ids[tensor] for path, tensor in outputs.items()}
    graph = Graph(tuple(recorder.nodes), INPUT, ()).prune(output_ids.values())
    parts = recorder.specs, recorder.calls, recorder.value_read_ids
    recording = Recording(model, trace, inputs, graph, output_ids, *parts)
    values: Values = {}
    keep = {INPUT, *(graph.by_id if keep_values else output_ids.values())}
    with torch.random.fork_rng(devices):
        for _ in recording.run_nodes(list(graph.nodes), values, keep):
            pass
    tolerance = max((spec.tolerance for spec in recorder.specs.values()), default=0)
    errors = [compute_error(values[id], outputs[path]) for path, id in output_ids.items()]
    if recording.variable_ids.isdisjoint(output_ids.values()) or not max(errors) <= tolerance:
        reason = recorder.fallback_reason or "its recorded operations give other outputs"
        raise AlignmentError(f"the {role}'s graph cannot be replayed, because {reason}")
    return recording, values


def find_common_module(names: Iterable[str]) -> str:
    """The innermost module that contains all of the dotted `names`."""
    columns = zip(*(name.split(".") for name in names), strict=False)
    return ".".join(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, columns))


def _select_outputs(output: Any, trace: Trace, recorded: Collection[Tensor]) -> dict[str, Tensor]:
    tensors = flatten_structure(output).tensors
    paths = [trace.output_path] if isinstance(trace.outputs, Tensor) else trace.outputs.tensors
    if all(tensors.get(path) in recorded for path in paths):
        return {path: tensors[path] for path in paths}
    # A detector's list of dictionaries, which `flatten_structure` copies in order to pad it.
    leaves = enumerate(list_leaves(output))
    return {str(i): leaf for i, leaf in leaves if isinstance(leaf, Tensor) and leaf in recorded}


class _BatchRecorder(GraphRecorder):
    def __init__(self, model: nn.Module, row_count: int) -> None:
        super().__init__(model, row_count)
        self.specs: dict[int, TensorSpec] = {}
        self.calls: dict[int, tuple[OperationRef, int | None]] = {}
        self.value_read_ids: list[int] = []
        self._counter, self._device_type = CallCounter(), get_device_and_dtype(model)[0].type

    def call(self, call: operations.Call) -> Any:
        identity, start = self._counter.count_call(self.scope, call), len(self.nodes)
        result = super().call(call)
        for index, node in enumerate(self.nodes[start:]):
            if node.function is not _write_through_view:
                self.calls[node.id] = identity, node.args[1] if index else None
        return result

    def _add_node(
        self,
        op: str,
        call: operations.Call,
        result: Any,
        traced: list[Tensor],
        in_place: bool = False,
    ) -> int:
        id = super()._add_node(op, call, result, traced, in_place)
        if torch.is_autocast_enabled(self._device_type):
            node, dtype = self.nodes[-1], torch.get_autocast_dtype(self._device_type)
            function = torch.autocast(self._device_type, dtype)(node.function)
            self.nodes[-1] = Node(id, op, function, node.args, node.kwargs, node.scope, node.shape)
        if isinstance(result, Tensor):
            self.specs[id] = TensorSpec.from_tensor(result)
            if in_place and (base := result._base) is not None and base in self.value_ids:
                offset = result.storage_offset() - base.storage_offset()
                geometry = base.stride(), tuple(result.shape), result.stride(), offset
                self._add_node(op, (_write_through_view, (base, result, *geometry), {}), base, [])
        return id

    def _fall_back(self, reason: str) -> None:
        super()._fall_back(reason)
        self.value_read_ids.append(len(self.nodes))

    def _add_site(self, name: str, output: Tensor, module: nn.Module | None) -> None:
        """A comparison needs no sites."""


def _write_through_view(base: Tensor, view: Tensor, strides: Any, *geometry: Any) -> Tensor:
    """A copy of `base` after an in-place operation gave one of its views the values `view`."""
    written = base.new_empty_strided(base.shape, strides).copy_(base)
    written.as_strided(*geometry).copy_(view)
    return written


def _call_or_skip(node: Node, *args: Any, **kwargs: Any) -> Any:
    with suppress_replay_errors(), contextlib.suppress(AttributeError):
        return node.function(*args, **kwargs)
    return None

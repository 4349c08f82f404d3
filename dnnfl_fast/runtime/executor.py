"""Running a model as fast as its graph allows, with observers and interventions."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from dnnfl_fast.errors import InputError, is_out_of_memory
from dnnfl_fast.graph.calling import call_model, restore_batch_dimension, wrap_model_errors
from dnnfl_fast.graph.cpu_passes import optimize_for_cpu
from dnnfl_fast.graph.fusion import fuse_graph
from dnnfl_fast.graph.interception import ForwardInterceptor
from dnnfl_fast.graph.nodes import INPUT, Node, Schedule, Site
from dnnfl_fast.graph.recorder import sample_activations
from dnnfl_fast.graph.scores import MASKED_SCORE, find_invalid_rows, find_masked_sites
from dnnfl_fast.graph.state import find_user_hook
from dnnfl_fast.graph.tracing import Trace
from dnnfl_fast.graph.units import get_model_state
from dnnfl_fast.importers import ImportedModel
from dnnfl_fast.models.borrow import get_device_and_dtype
from dnnfl_fast.runtime import guard
from dnnfl_fast.runtime.bit_writers import BitWriters, ReserveBits
from dnnfl_fast.runtime.cuda_passes import optimize_for_cuda, propagates_nan
from dnnfl_fast.runtime.interventions import ActivationPatch, Intervention
from dnnfl_fast.runtime.stages import Stage, build_stages
from dnnfl_fast.runtime.tolerance import are_rows_close, get_rounding_tolerance, is_close
from dnnfl_fast.trees import Tensors, concatenate_rows, get_tensors, map_tensors, move_tensors

Observer = Callable[[Mapping[str, Tensor], int], None]
"""Called with some sites' activations for some inputs, and the first one's row in the batch."""

# On a GPU, sites wait until they add up to this, so that small layers share a launch.
_GPU_GROUP_BYTES = 1 << 29
_MAX_PREFIX_BYTES = 1 << 30


@dataclass(frozen=True, eq=False)
class Prefix:
    """Fixed inputs, with the activations upstream of some interventions computed once."""

    inputs: Tensors
    values: Mapping[int, Tensors]
    """By id, the values that `nodes` read, with a row per input."""
    nodes: Sequence[Node]
    """The rest of the graph."""
    upstream_ids: frozenset[int] = frozenset()
    """The nodes that have already run."""


class Executor:
    """Runs a borrowed model: a fused copy of its graph if that agrees with it, else the model."""

    def __init__(
        self,
        model: nn.Module,
        trace: Trace,
        sites: Sequence[Site] = (),
        exact: bool = False,
        on_fallback: Callable[[str], None] | None = None,
    ) -> None:
        """
        Args:
            model: A borrowed model.
            trace: Its trace.
            sites: Those that an observer gets. Fusion preserves them.
            exact: Always run the model itself.
            on_fallback: Called with the reason if the graph fails verification on a later batch.
        """
        self._model, self._trace, self._on_fallback = model, trace, on_fallback
        self._shapes = {site.name: site.shape for site in sites}
        self._by_node: dict[int, list[str]] = {}
        for site in sites:
            self._by_node.setdefault(site.node, []).append(site.name)
        self._masked_sites = find_masked_sites(trace, sites)
        self.device, self.dtype = get_device_and_dtype(model)
        self._stage: Stage | None = None
        self._fused_trace = trace
        self._guarded: tuple[set[int], set[int]] = set(), set()
        """Without an observer, and with one, which notices non-finite sites itself."""
        self._nan_probes: dict[int, bool] = {}
        """For the first batch size: whether the fused ReLUs keep NaN, and so need no guard."""
        self._seen_row_counts: set[int] = set()
        self.fallback_reason = "asked for" if exact else self._compile(trace)
        """Why the model runs as it is, if it does."""
        self.runtime = model.open_runtime(trace) if isinstance(model, ImportedModel) else None
        """The runtime of an imported model's format, which computes the unmodified outputs."""

    def __call__(
        self,
        inputs: Tensors,
        observer: Observer | None = None,
        reserve_bits: ReserveBits | None = None,
    ) -> Any:
        """The outputs for `inputs`, of the type of the trace's: a Tensor or a TensorTree.

        `reserve_bits` is called for the sites whose layers can write their own bits. `observer`
        gets those sites too.
        """
        inputs = move_tensors(inputs, dtype=self.dtype)
        if self.runtime is None:
            return self._run_torch(inputs, observer, reserve_bits)
        if observer:
            self._run_torch(inputs, observer, reserve_bits)
        output = call_model(self._model, inputs, self.runtime)
        return self._trace.select_outputs(output, len(inputs))

    def _run_torch(
        self, inputs: Tensors, observer: Observer | None, reserve_bits: ReserveBits | None
    ) -> Any:
        if observer and self._masked_sites:
            observer = partial(_observe_without_masks, observer, self._masked_sites)
        if self._guarded[0] and not self._nan_probes:
            self._nan_probes[len(inputs)] = False
            with _suppress_graph_errors():
                if isinstance(inputs, Tensor) and self._trace.accepts(inputs):
                    self._nan_probes[len(inputs)] = propagates_nan(self._fused_trace.graph, inputs)
        with wrap_model_errors(inputs):
            if self._stage and self.is_fused_for(inputs):
                graph = reserve_bits and self._bit_writers.bind_targets(reserve_bits, len(inputs))
                stage = build_stages(graph, self.device) if graph else self._stage
                return self._run_fused(stage, inputs, observer)
            outputs = self._run_exact(inputs, observer)
            # A last, smaller batch comes once, so a comparison at its size would be wasted.
            row_counts, row_count = self._seen_row_counts, len(inputs)
            if row_count in row_counts or row_count > max(row_counts, default=0):
                self._check_batch_size(inputs, outputs)
            row_counts.add(row_count)
            return outputs

    @cached_property
    def _bit_writers(self) -> BitWriters:
        sites = {id: names[0] for id, names in self._by_node.items()}
        unmasked = {id: name for id, name in sites.items() if name not in self._masked_sites}
        return BitWriters(self._fused_trace.graph, unmasked)

    def is_fused_for(self, inputs: Tensors) -> bool:
        """Whether the fused graph is known to stand in for the model on a batch of this shape."""
        trace = self._trace
        verified = not trace.uses_batch_size or trace.batch_size_checks.get(len(inputs), False)
        return verified and not self.fallback_reason and trace.accepts(inputs)

    def verify(self, examples: Tensors, row_count: int) -> bool:
        """Whether the graph stands in for the model on batches of up to `row_count` rows.

        For a caller that runs the graph itself. If the model reads its batch size, the two are
        compared on `examples`, repeated to that size, unless they agreed on a batch as large.
        """
        trace = self._trace
        if self.fallback_reason or not trace.accepts(examples):
            return False
        if trace.uses_batch_size and row_count > max(trace.batch_size_checks, default=0):
            rows = torch.arange(row_count, device=examples.device) % len(examples)
            inputs = move_tensors(examples[rows], self.device, self.dtype)
            with torch.no_grad():
                self._check_batch_size(inputs, self.run_model(inputs))
        # Another executor of the same trace may have found a mismatch.
        self.fallback_reason = self.fallback_reason or _find_mismatch(trace)
        return not self.fallback_reason

    def run_model(self, inputs: Tensors, interventions: Sequence[Intervention] = ()) -> Any:
        """The outputs of the model itself for `inputs`, with all of `interventions` applied."""
        inputs = move_tensors(inputs, dtype=self.dtype)
        with contextlib.ExitStack() as stack:
            for intervention in interventions:
                stack.enter_context(intervention.apply_temporarily(self._model))
            with wrap_model_errors(inputs):
                return self._run_exact(inputs, None)

    def run_modified(self, inputs: Tensors, interventions: Sequence[Intervention]) -> Any:
        """The outputs for `inputs` with all of `interventions` applied, on the graph if possible.

        Differentiable where gradients are enabled. Without them, patches of this executor's sites
        run on the fused graph, where a GPU's fused ReLU can turn NaN into 0.
        """
        inputs = move_tensors(inputs, dtype=self.dtype)
        is_fusible = not torch.is_grad_enabled() and all(
            isinstance(patch, ActivationPatch) and patch.site in self._shapes
            for patch in interventions
        )
        trace = self._fused_trace if is_fusible else self._trace
        prefix = Prefix(inputs, {INPUT: inputs}, trace.graph.nodes)
        return self._run_suffix(trace, prefix, slice(None), interventions)

    def compute_prefix(
        self, inputs: Tensors, interventions: Sequence[Intervention], batch_size: int
    ) -> Prefix:
        """Compute once the activations that `interventions` leave unchanged, if they fit in 1 GiB.

        Args:
            inputs: On the model's device.
            interventions: They mark the nodes that later interventions may replace.
            batch_size: The number of inputs to run at a time.
        """
        inputs, graph = move_tensors(inputs, dtype=self.dtype), self._trace.graph.prune()
        empty = Prefix(inputs, {INPUT: inputs}, graph.nodes)
        if not self.verify(inputs, min(batch_size, len(inputs))):
            return empty
        replaced = self._collect_replacements(self._trace, interventions)
        if replaced is None:
            return empty
        downstream = {graph.output}
        for node in graph.nodes:
            if node.id in replaced or not downstream.isdisjoint(node.inputs):
                downstream.add(node.id)
        suffix = [node for node in graph.nodes if node.id in downstream]
        frontier = {id for node in suffix for id in node.inputs} - downstream
        shapes = [graph.by_id[id].shape for id in frontier - {INPUT}]
        row_elements = sum(math.inf if shape is None else math.prod(shape) for shape in shapes)
        if not shapes or 4 * row_elements * len(inputs) > _MAX_PREFIX_BYTES:
            return empty
        upstream = [node for node in graph.nodes if node.id not in downstream]
        batches = [
            _run_nodes(upstream, {INPUT: inputs[start : start + batch_size]}, frontier)
            for start in range(0, len(inputs), batch_size)
        ]
        values = {id: concatenate_rows([batch.pop(id) for batch in batches]) for id in frontier}
        # A value's first dimension may have equalled the traced batch size by chance.
        if any(len(value) != len(inputs) for value in values.values()):
            return empty
        return Prefix(inputs, values, suffix, frozenset(node.id for node in upstream))

    def run_from_prefix(
        self, prefix: Prefix, rows: slice | Tensor, interventions: Sequence[Intervention]
    ) -> Any:
        """`run_modified` for `prefix.inputs[rows]`, starting from the stored activations."""
        return self._run_suffix(self._trace, prefix, rows, interventions)

    def _run_suffix(
        self,
        trace: Trace,
        prefix: Prefix,
        rows: slice | Tensor,
        interventions: Sequence[Intervention],
    ) -> Any:
        row_count = len(range(len(prefix.inputs))[rows] if isinstance(rows, slice) else rows)
        if self.verify(prefix.inputs, row_count):
            replaced = self._collect_replacements(trace, interventions)
            if replaced is not None:
                nodes = [replaced.get(node.id, node) for node in prefix.nodes]
                if prefix.upstream_ids.isdisjoint(replaced):
                    values = {id: value[rows] for id, value in prefix.values.items()}
                    return _run_nodes(nodes, values, [trace.graph.output])[trace.graph.output]
        return self.run_model(prefix.inputs[rows], interventions)

    def _collect_replacements(
        self, trace: Trace, interventions: Sequence[Intervention]
    ) -> dict[int, Node] | None:
        """The new nodes by id; None if one intervention needs the model, or two share a node."""
        replaced: dict[int, Node] = {}
        for intervention in interventions:
            nodes = intervention.replace_nodes(trace, self._state)
            if nodes is None or any(node.id in replaced for node in nodes):
                return None
            replaced |= {node.id: node for node in nodes}
        return replaced

    @cached_property
    def _state(self) -> Mapping[str, Tensor]:
        return get_model_state(self._model)

    def _check_batch_size(self, inputs: Tensors, expected: Tensors) -> None:
        """Compare the graph with the model's outputs `expected`, and drop it if they differ."""
        if self.fallback_reason or not self._stage or not self._trace.accepts(inputs):
            return
        valid = ~find_invalid_rows(expected)
        agrees = False
        with _suppress_graph_errors():
            # Rotated, to expose a dependence on the row index, and not in stages, whose
            # sub-batches would hide one on the batch size.
            outputs = self._fused_trace.graph(map_tensors(lambda t: t.roll(1, 0), inputs))
            outputs = map_tensors(lambda t: t.roll(-1, 0), outputs)
            tolerance = get_rounding_tolerance(self.dtype, self.device)
            agrees = are_rows_close(outputs[valid], expected[valid], tolerance)
        self._trace.batch_size_checks[len(inputs)] = agrees
        if not agrees:
            self.fallback_reason = _describe_mismatch(len(inputs))
            if self._on_fallback:
                self._on_fallback(self.fallback_reason)

    def _run_exact(self, inputs: Tensors, observer: Observer | None) -> Any:
        row_count = len(inputs)
        if not observer:
            # A model may write to its inputs.
            copies = map_tensors(lambda t: t.clone(memory_format=torch.contiguous_format), inputs)
            return self._trace.select_outputs(call_model(self._model, copies), row_count)
        next_rows = dict.fromkeys(self._shapes, 0)

        def observe_site(name: str, output: Tensor, module: nn.Module | None) -> None:
            # A model that splits its batch into chunks repeats the traced calls for each chunk.
            base_name, _, number = name.rpartition("#")
            call_count = base_name and self._trace.call_counts.get(base_name)
            if call_count and number.isdigit():
                index = (int(number) - 1) % call_count
                name = f"{base_name}#{index + 1}" if index or module is None else base_name
            if (row := next_rows.get(name, row_count)) < row_count:
                output = restore_batch_dimension(output, row_count - row, self._shapes[name])
                if output.ndim == 0 or len(output) > row_count - row:
                    raise InputError(f"layer {name!r} does not give a row per input")
                next_rows[name] += len(output)
                observer({name: output.dequantize() if output.is_quantized else output}, row)

        interceptor = ForwardInterceptor(self._model, observe_site)
        output = interceptor.run(inputs, any("#" in name for name in next_rows))
        for name, row in next_rows.items():
            if row < row_count:
                raise InputError(f"layer {name!r} was executed for {row} of {row_count} inputs")
        return self._trace.select_outputs(output, row_count)

    def _run_fused(self, stage: Stage, inputs: Tensors, observer: Observer | None) -> Any:
        observed = self._by_node if observer else {}
        guarded = set() if self._nan_probes.get(len(inputs)) else self._guarded[bool(observer)]
        flags = (
            torch.zeros((len(inputs), 1), dtype=torch.uint8, device=self.device)
            if guarded
            else None
        )
        group: dict[int, Tensor] = {}

        def flush_group(row: int) -> None:
            sites = {name: value for id, value in group.items() for name in observed.get(id, ())}
            if observer and sites:
                observer(sites, row)
            if flags is not None and (rest := [group[id] for id in group if id in guarded]):
                guard.flag_nonfinite_rows(rest, flags)
            group.clear()

        def visit_value(id: int, value: Tensor, row: int) -> None:
            if id in observed or id in guarded:
                group[id] = value
                if value.is_cpu or sum(v.nbytes for v in group.values()) >= _GPU_GROUP_BYTES:
                    flush_group(row)

        if isinstance(inputs, Tensor):
            visit_value(INPUT, inputs, 0)
        outputs = stage.run(inputs, 0, visit_value)
        flush_group(0)
        return outputs if flags is None else guard.restore_nan_rows(outputs, flags)

    def _compile(self, trace: Trace) -> str | None:
        """Adopt the fused graph, or return the reason why it cannot stand in for the model."""
        if reason := find_fallback_reason(self._model, trace):
            return reason
        if find_invalid_rows(trace.outputs).any():
            return "its outputs for the first inputs are not finite"
        # Another order and batch size expose anything that the trace mistook for a constant, and
        # any dependence between the inputs of a batch.
        order = [1, 0, 0]
        samples: dict[int, list[Tensor]] = {id: [] for id in self._by_node if id != INPUT}
        try:
            graph = fuse_graph(trace.graph, self._by_node)
            if self.device.type == "cpu":
                graph = optimize_for_cpu(graph, self._by_node)
            graph = optimize_for_cuda(graph, self._by_node)
            stage = build_stages(graph, self.device)
            outputs = stage.run(
                trace.inputs[order],
                0,
                lambda id, value, row: (
                    samples[id].append(sample_activations(value)) if id in samples else None
                ),
            )
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            return f"its fused graph does not run ({str(error).partition(chr(10))[0]})"
        tolerance = get_rounding_tolerance(self.dtype, self.device)
        pairs = [(torch.cat(parts), trace.samples[id][order]) for id, parts in samples.items()]
        pairs += zip(get_tensors(outputs), get_tensors(trace.outputs[order]), strict=True)
        if not all(is_close(*pair, tolerance) for pair in pairs):
            return "its fused graph gives other values"
        self._stage, self._fused_trace = stage, dataclasses.replace(trace, graph=graph)
        self._guarded = (
            guard.find_guarded_values(graph, ()),
            guard.find_guarded_values(graph, self._by_node),
        )
        return None


def find_fallback_reason(model: nn.Module, trace: Trace) -> str | None:
    """Why no rewriting of `trace.graph` may stand in for `model`, as far as is known so far."""
    if trace.fallback_reason:
        return trace.fallback_reason
    if torch.is_autocast_enabled(trace.inputs.device.type):
        return "autocast is on"
    if hooked_name := find_user_hook(model):
        return f"a forward hook on {hooked_name} must see every batch"
    return _find_mismatch(trace)


def _find_mismatch(trace: Trace) -> str | None:
    mismatched = (size for size, agrees in trace.batch_size_checks.items() if not agrees)
    return next(map(_describe_mismatch, mismatched), None)


def _run_nodes(
    nodes: Sequence[Node], inputs: Mapping[int, Tensors], keep: Collection[int]
) -> dict[int, Any]:
    """The values in `keep`, computed from `inputs`, with images channels last."""

    def convert_layout(tensor: Tensor) -> Tensor:
        return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor

    values = {id: map_tensors(convert_layout, value) for id, value in inputs.items()}
    for _ in Schedule(nodes, keep).run(values, len(next(iter(values.values())))):
        pass
    return values


def _describe_mismatch(row_count: int) -> str:
    return f"its graph gives other values for a batch of {row_count}"


@contextlib.contextmanager
def _suppress_graph_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        if is_out_of_memory(error):
            raise


def _observe_without_masks(
    observer: Observer, masked_sites: Collection[str], sites: Mapping[str, Tensor], row: int
) -> None:
    unmasked = {
        name: value.masked_fill(value.isneginf(), MASKED_SCORE) if name in masked_sites else value
        for name, value in sites.items()
    }
    observer(unmasked, row)

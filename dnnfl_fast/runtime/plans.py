"""Computing the outputs under an intervention from the unmodified model's activations.

A plan rewrites the part of the graph downstream of the intervention. The new graph's input is a
tensor of pair indices, `intervention * row_count + row`, and its first nodes gather the unmodified
activations of each pair.
"""

import dataclasses
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dnnfl_fast.graph import Graph, Node
from dnnfl_fast.graph.nodes import INPUT, Value, map_leaves
from dnnfl_fast.runtime import guard, patches
from dnnfl_fast.runtime.batching import MAX_TENSOR
from dnnfl_fast.runtime.fusion_levels import FusionLevels
from dnnfl_fast.runtime.interventions import substitute_tensors
from dnnfl_fast.runtime.patches import Activations, ChannelPatch, EditedRows
from dnnfl_fast.runtime.stages import build_stages
from dnnfl_fast.trees import Tensors

PairOutputs = Iterator[tuple[Tensor, Tensors, Tensor]]
"""Batches of pair indices, with their outputs and whether each pair's activations changed."""

# The id of the model's input in a plan's graph, where INPUT holds the pair indices.
_MODEL_INPUT = -1
# An update that shrinks a layer's output by more than this factor has cancelled too many digits.
_MAX_CANCELLATION = 16
# Updating a layer is faster than running it until one in this many of its input channels changes.
_MIN_SPARSITY = 4


@dataclass(frozen=True)
class BaseBatch:
    """The unmodified model's activations for one batch of inputs."""

    activations: Activations
    row_count: int
    max_pairs: int | None = None
    """A multiple of `row_count`: the size at which a size-dependent graph has been verified."""


_NO_BATCH = BaseBatch({}, 0)


def is_asynchronous(device: torch.device) -> bool:
    """Whether reading a value from `device` synchronizes, so that no branch may depend on one."""
    return device.type != "cpu"


class Plan:
    """Runs `replacements` and the nodes that depend on them."""

    def __init__(
        self, graphs: FusionLevels, replacements: Sequence[Node], device: torch.device
    ) -> None:
        self._graphs, self._device, self._base = graphs, device, _NO_BATCH
        self.required_ids: set[int] = set()
        """The unmodified values that it reads."""
        replaced = {node.id: node for node in replacements}
        changed = set(replaced)
        for node in graphs.traced.nodes:
            if not changed.isdisjoint(node.inputs):
                changed.add(node.id)
        fusible = changed - replaced.keys()

        nodes: dict[int, Node] = {}
        pending = [graphs.traced.output]
        while pending:
            if (id := pending.pop()) in nodes:
                continue
            if id in graphs.shapes and id not in changed:
                self.required_ids.add(id)
                nodes[id] = self._create_source_node(id, Plan._gather_rows)
                continue
            node = replaced[id] if id in replaced else graphs.get_fastest_node(id, fusible)
            nodes[id] = node if node.op == "pairs" else _adapt_node(node, graphs.shapes.get(id))
            pending += () if node.op == "pairs" else node.inputs
        ordered = sorted(nodes.values(), key=lambda node: node.id)
        graph = Graph(tuple(ordered), graphs.traced.output, ())
        self._stage = build_stages(graph, device)
        self._guarded = guard.find_guarded_values(graph, ())
        largest = max(math.prod(node.shape or ()) for node in ordered)
        self._batch_size = MAX_TENSOR.count_rows(device, largest)

    def run(self, base: BaseBatch, is_changed: Tensor | None = None) -> PairOutputs:
        """`is_changed` flags the pairs whose outputs are needed; by default, one per row."""
        if is_changed is None:
            is_changed = torch.ones(base.row_count, dtype=torch.bool, device=self._device)
        self._base = base
        if is_asynchronous(self._device):
            # Multiples of the row count, since cuDNN builds an execution plan per batch size.
            size = max(1, self._batch_size // base.row_count) * base.row_count
            selected = torch.arange(len(is_changed), device=self._device)
        else:
            # On a CPU the stages already split the pairs into sub-batches that fit the cache.
            size, selected = len(is_changed), is_changed.nonzero().flatten()
        size = min(size, base.max_pairs or size)
        for pairs in selected.split(size) if len(selected) else ():
            yield pairs, self._compute_outputs(pairs), is_changed[pairs]
        self._base = _NO_BATCH

    def _compute_outputs(self, pairs: Tensor) -> Tensors:
        """NaN in each row where a fused ReLU may have hidden one."""
        flags = torch.zeros((len(pairs), 1), dtype=torch.uint8, device=self._device)

        def visit_value(id: int, value: Tensor, row: int) -> None:
            if id in self._guarded:
                guard.flag_nonfinite_rows([value], flags[row : row + len(value)])

        outputs: Tensors = self._stage.run(pairs, 0, visit_value)
        return guard.restore_nan_rows(outputs, flags) if self._guarded else outputs

    def _create_source_node(self, id: int, method: Callable[..., Tensor]) -> Node:
        function, shape = self._bind_weakly(method, id), self._graphs.shapes[id]
        return Node(id or _MODEL_INPUT, "pairs", function, (Value(INPUT),), shape=shape)

    def _bind_weakly(self, method: Callable[..., Any], *args: Any) -> Callable[..., Any]:
        """A reference cycle would hold the graphs' weights until the garbage collector ran."""
        return partial(method, weakref.proxy(self), *args)

    def _gather_rows(self, id: int, pairs: Tensor, axis: int = 1) -> Tensor:
        """A copy of the rows of value `id`, channels last in memory if the value is."""
        value, rows = self._base.activations[id], pairs % self._base.row_count
        axis = axis if value.ndim > 1 and value.stride(axis) == 1 else -1
        return value.movedim(axis, -1).index_select(0, rows).movedim(-1, axis)


class EditPlan(Plan):
    """For any ParameterEdit, one at a time: the nodes in `readers` get the edited tensors."""

    def __init__(self, graphs: FusionLevels, readers: frozenset[int], device: torch.device) -> None:
        self._edited: Mapping[Tensor, Tensor] = {}
        nodes = (graphs.traced.by_id[id] for id in readers)
        replacements = [
            dataclasses.replace(n, function=self._bind_weakly(EditPlan._call_edited, n.function))
            for n in nodes
        ]
        super().__init__(graphs, replacements, device)

    def run_edit(
        self, compute_tensors: Callable[[], Mapping[Tensor, Tensor]], base: BaseBatch
    ) -> PairOutputs:
        """The edited tensors exist only during this call."""
        self._edited = compute_tensors()
        yield from self.run(base)
        self._edited = {}

    def _call_edited(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = substitute_tensors((args, kwargs), self._edited)
        return function(*args, **kwargs)


class PatchPlan(Plan):
    """For many edits of `unit_count` units each, in a layer that runs once.

    Only their channels are computed, as far as operations keep channels apart. On a CPU, pairs
    whose channels are unchanged are dropped, and the layers that read them add the difference to
    their unmodified outputs. Both branch on values, so on a GPU those layers run for every pair.
    """

    def __init__(
        self, graphs: FusionLevels, layer: int, unit_count: int, device: torch.device
    ) -> None:
        self._graphs, self._layer = graphs, layer
        self._source = graphs.folded.by_id[layer].inputs[0]
        self._steps: list[tuple[Node, int, patches.PatchRule]] = []
        self._frontier: dict[int, tuple[ChannelPatch, Tensor, Tensor]] = {}
        """The last patches before channels mix, each with its values and differences by pair."""
        self._frontier_ids = set()
        shapes, layer_node = graphs.shapes, graphs.get_traced_nodes(layer)[0]
        axis = layer_node.axis
        channel_count = shapes[layer][axis - 1]
        is_sparse = unit_count * _MIN_SPARSITY <= channel_count and not is_asynchronous(device)
        patched, updated = {layer}, []
        mixed: set[int] = set()
        for node in graphs.folded.nodes:
            sources = [id for id in node.inputs if id in patched]
            rule = patches.find_patch_rule(node, shapes, axis) if sources else None
            if rule and mixed.isdisjoint(node.inputs):
                patched.add(node.id)
                self._steps.append((node, sources[0], rule))
            elif sources or not mixed.isdisjoint(node.inputs):
                mixed.add(node.id)
                self._frontier_ids.update(sources)
                is_updatable = patches.is_updatable(graphs.get_traced_nodes(node.id)[0], axis)
                if sources and is_sparse and is_updatable and node.id in shapes:
                    updated.append(node.id)
        self._frontier_ids |= patched & {graphs.folded.output}
        replacements = [self._create_source_node(id, PatchPlan._gather_patched) for id in patched]
        replacements += [self._create_source_node(id, PatchPlan._update_layer) for id in updated]
        super().__init__(graphs, replacements, device)
        operands = {id for node, _, _ in self._steps for id in node.inputs} - patched
        self.required_ids |= {self._source, *operands, *self._frontier_ids, *updated}
        channel_elements = max(math.prod(shapes[id]) for id in patched) // channel_count
        group_count = layer_node.kwargs.get("groups", 1)
        group_elements = math.prod(shapes[self._source]) // group_count if group_count > 1 else 0
        patch_elements = unit_count * max(channel_elements, group_elements)
        self.pair_elements = max(patch_elements, graphs.output_elements)
        """The elements that each pair adds to the largest tensor that is not staged."""

    def run_edits(self, edits: EditedRows, base: BaseBatch) -> PairOutputs:
        """The outputs of at least the pairs whose activations change."""
        by_node = {self._layer: edits(base.activations[self._source])}
        for node, source, rule in self._steps:
            by_node[node.id] = rule(node, by_node[source], by_node, base.activations)
        is_changed = []
        for id in self._frontier_ids:
            patch = by_node[id]
            values = patch.arrange_by_pair(patch.values)
            difference = values - patch.arrange_by_pair(patch.select_channels(base.activations[id]))
            self._frontier[id] = patch, values, difference
            is_changed.append(difference.flatten(1).any(1))
        del by_node
        yield from self.run(base, torch.stack(is_changed).any(0))
        self._frontier = {}

    def _gather_patched(self, id: int, pairs: Tensor) -> Tensor:
        patch, values, _ = self._frontier[id]
        result = self._gather_rows(id, pairs, patch.axis)
        rows = torch.arange(len(pairs), device=self._device)[:, None]
        channels = patch.channels[pairs // self._base.row_count]
        result.movedim(patch.axis, 1)[rows, channels] = values[pairs]
        return result

    def _update_layer(self, id: int, pairs: Tensor) -> Tensor:
        node = self._graphs.folded.by_id[id]
        patch, _, difference = self._frontier[source := node.inputs[0]]
        outputs = self._gather_rows(id, pairs, patch.axis).movedim(patch.axis, -1).contiguous()
        old_norms = _compute_row_norms(outputs)
        edits, counts = (pairs // self._base.row_count).unique_consecutive(return_counts=True)
        runs = list(zip(patch.channels[edits], counts.tolist(), strict=True))
        difference = difference.index_select(0, pairs)
        patches.add_contribution(self._graphs.get_traced_nodes(id), outputs, difference, runs)
        # A huge or non-finite channel cannot be repaired by subtracting it.
        shrinkage = old_norms / _compute_row_norms(outputs).clamp_min(1e-30)
        is_inexact = ~(shrinkage <= _MAX_CANCELLATION)
        outputs = outputs.movedim(-1, patch.axis)
        if is_inexact.any():
            inputs = self._gather_patched(source, pairs[is_inexact])
            outputs[is_inexact] = node({source: inputs}, len(inputs))
        return outputs


def _compute_row_norms(outputs: Tensor) -> Tensor:
    dtype = torch.promote_types(outputs.dtype, torch.float32)
    norms: Tensor = torch.linalg.vector_norm(outputs.flatten(1), dim=1, dtype=dtype)
    return norms


def _adapt_node(node: Node, shape: tuple[int, ...] | None) -> Node:
    """`node` for a plan's graph, in which the model's input has another id."""

    def renumber_input(leaf: Any) -> Any:
        return Value(_MODEL_INPUT) if isinstance(leaf, Value) and leaf.id == INPUT else leaf

    args, kwargs = map_leaves((node.args, node.kwargs), renumber_input)
    return dataclasses.replace(node, args=args, kwargs=kwargs, shape=shape)

"""A model's outputs under many interventions, at a fraction of a forward pass each."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, cast, overload

import torch
from torch import Tensor, nn

from dnnfl_fast.errors import InputError
from dnnfl_fast.graph import Trace
from dnnfl_fast.graph.nodes import INPUT, Schedule
from dnnfl_fast.graph.units import get_model_state
from dnnfl_fast.runtime import patches
from dnnfl_fast.runtime.batching import MAX_TENSOR, BatchPlanner, count_largest_activation
from dnnfl_fast.runtime.executor import Executor
from dnnfl_fast.runtime.fusion_levels import FusionLevels
from dnnfl_fast.runtime.interventions import Edit, Intervention, NodeReplacement, ParameterEdit
from dnnfl_fast.runtime.patches import EditedRows, ResolvedEdit
from dnnfl_fast.runtime.plans import BaseBatch, EditPlan, PairOutputs, PatchPlan, Plan
from dnnfl_fast.runtime.transfers import upload_indices
from dnnfl_fast.trees import Tensors, describe_tensors, get_tensors, map_tensors, move_tensors

Reduce = Callable[[Any, Tensor], Tensor]
"""(outputs, each row's index in the inputs) -> what to keep of each row, such as a label or loss.

The outputs have the type of the trace's: a Tensor or a TensorTree.
"""

# Verifying the graph at a batch size costs two passes of that size. It may be this fraction of
# the pairs to evaluate, or this fraction of the largest batch that fits in memory.
_VERIFIED_PAIR_FRACTION, _VERIFIED_MEMORY_FRACTION = 1 / 128, 1 / 16


@dataclass(frozen=True)
class _Job:
    indices: Tensor
    """Of the interventions that it evaluates."""
    required_ids: set[int]
    run: Callable[[BaseBatch], PairOutputs]


class _ResultTable:
    """Interventions × inputs × what `reduce` returns per row. Allocated at the first write."""

    def __init__(self, reduce: Reduce | None, shape: tuple[int, int]) -> None:
        self._reduce, self.shape = reduce, shape
        self.values: Any = None

    def reduce_rows(self, outputs: Tensors, input_indices: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Pairs of a tensor of the table and the rows to write to it."""
        rows = self._reduce(outputs, input_indices) if self._reduce else outputs
        if self.values is None:
            self.values = map_tensors(lambda t: t.new_empty((*self.shape, *t.shape[1:])), rows)
        pairs = list(zip(get_tensors(self.values), get_tensors(rows), strict=True))
        if any(table.shape[2:] != new.shape[1:] for table, new in pairs):
            raise InputError(
                "reduce must return rows of one shape where the outputs vary in shape, "
                f"got {describe_tensors(rows)}"
            )
        return pairs


class Evaluator:
    """Runs a borrowed model under trial interventions, each applied alone.

    The unmodified model runs once per call, and each intervention starts from its activations, so
    pass all of them together. Where the graph cannot stand in for the model, each one costs a
    forward pass. Valid while the model is borrowed and its weights stay as they were traced.
    """

    def __init__(self, model: nn.Module, trace: Trace, exact: bool = False) -> None:
        """
        Args:
            model: A borrowed model.
            trace: Its trace.
            exact: Run the model itself, once per intervention.
        """
        self._trace, self._state = trace, get_model_state(model)
        self.original = Executor(model, trace, exact=exact)
        """Runs the unmodified model. With a `fallback_reason`, each intervention costs a pass."""
        self.batch_size = BatchPlanner.for_interventions(trace).batch_size
        """The most inputs that it runs at once. Each call plans anew, so fewer cost more."""
        self._device = self.original.device
        self._plans: dict[object, Plan] = {}

    @overload
    def __call__(self, changes: Sequence[Intervention | None], inputs: Tensors) -> Any: ...

    @overload
    def __call__(
        self, changes: Sequence[Intervention | None], inputs: Tensors, reduce: Reduce
    ) -> Tensor: ...

    def __call__(
        self, changes: Sequence[Intervention | None], inputs: Tensors, reduce: Reduce | None = None
    ) -> Any:
        """Evaluate every intervention on every input.

        Args:
            changes: The interventions. None stands for the unmodified model.
            inputs: On any device.
            reduce: What to keep of the outputs. It gets any subset of rows, in any order.

        Returns:
            Changes × inputs × the outputs, or what `reduce` keeps, on the model's device.
        """
        if not len(inputs):
            raise InputError("inputs is empty")
        # Equal batches, since a small last one runs slowly.
        row_count = math.ceil(len(inputs) / math.ceil(len(inputs) / self.batch_size))
        max_pairs = self._limit_pairs(len(changes) * len(inputs), row_count)
        jobs, on_model = list[_Job](), list(range(len(changes)))
        if self.original.verify(inputs, max_pairs or row_count):
            jobs, on_model = self._plan_jobs(changes, row_count)
        results = _ResultTable(reduce, (len(changes), len(inputs)))
        input_indices = torch.arange(len(inputs), device=self._device)
        for start in range(0, len(inputs), row_count):
            rows = slice(start, start + row_count)
            batch = move_tensors(inputs[rows], self._device, self.original.dtype)
            if len(on_model) < len(changes):
                self._run_jobs(jobs, batch, input_indices[rows], rows, results, max_pairs)
            for index in on_model:
                outputs = self.original.run_model(batch, [c for c in [changes[index]] if c])
                for table, new in results.reduce_rows(outputs, input_indices[rows]):
                    table[index, rows] = new
        if not changes:
            results.reduce_rows(self.original(batch), input_indices[rows])
        return results.values

    def _limit_pairs(self, pair_count: int, row_count: int) -> int | None:
        """For a model that reads its batch size: the size at which to verify and run the graph."""
        trace = self._trace
        if not trace.uses_batch_size:
            return None
        max_rows = MAX_TENSOR.count_rows(self._device, count_largest_activation(trace))
        cheap = max(pair_count * _VERIFIED_PAIR_FRACTION, max_rows * _VERIFIED_MEMORY_FRACTION)
        size = max([min(int(cheap), pair_count, self.batch_size), *trace.batch_size_checks])
        return max(1, size // row_count) * row_count

    def _run_jobs(
        self,
        jobs: list[_Job],
        batch: Tensors,
        input_indices: Tensor,
        rows: slice,
        results: _ResultTable,
        max_pairs: int | None,
    ) -> None:
        """Run the unmodified graph, and each job as soon as the values that it requires exist."""
        graph, row_count = self._graphs.folded, len(batch)
        jobs_by_node: dict[int, list[_Job]] = {}
        for job in jobs:
            last_id = max(job.required_ids - {INPUT}, default=graph.nodes[0].id)
            jobs_by_node.setdefault(last_id, []).append(job)
        use_counts = Counter(id for job in jobs for id in job.required_ids)
        values: dict[int, Any] = {INPUT: batch}
        retained = dict(values)
        shape = results.shape[0], row_count
        is_written = torch.zeros(shape, dtype=torch.bool, device=self._device)
        for node in Schedule(graph.nodes, [graph.output]).run(values, row_count):
            if use_counts[node.id]:
                retained[node.id] = values[node.id]
            for job in jobs_by_node.get(node.id, ()):
                for pairs, outputs, is_changed in job.run(
                    BaseBatch(retained, row_count, max_pairs)
                ):
                    cells = job.indices[pairs // row_count], pairs % row_count
                    for table, new in results.reduce_rows(outputs, input_indices[cells[1]]):
                        table[:, rows][cells] = new
                    is_written[cells] = is_changed
                use_counts.subtract(job.required_ids)
                retained = {id: value for id, value in retained.items() if use_counts[id]}
        for table, unchanged in results.reduce_rows(values[graph.output], input_indices):
            mask = is_written.view(*shape, *[1] * (table.ndim - 2))
            torch.where(mask, table[:, rows], unchanged, out=table[:, rows])

    def _plan_jobs(
        self, changes: Sequence[Intervention | None], row_count: int
    ) -> tuple[list[_Job], list[int]]:
        """The jobs, and the indices of the interventions that need the model itself."""
        graphs, device, jobs, on_model = self._graphs, self._device, [], []
        groups: dict[tuple[int, int, frozenset[Tensor]], dict[int, ResolvedEdit]] = {}

        def add_job(indices: list[int], plan: Plan, run: Callable[..., PairOutputs]) -> None:
            jobs.append(_Job(upload_indices(indices, device), plan.required_ids, run))

        for index, change in enumerate(changes):
            if change is None:
                continue
            if not isinstance(change, ParameterEdit):
                if plan := self._plan_replacement(change):
                    add_job([index], plan, plan.run)
                else:
                    on_model.append(index)
                continue
            readers = change.find_readers(self._trace, self._state)
            readers = frozenset(id for id in readers if id in graphs.traced.by_id)
            if not readers:
                on_model.append(index)
            elif (
                isinstance(change, Edit)
                and not change.layouts
                and (layer := self._find_sole_layer(readers)) is not None
            ):
                new_rows = change.resolve(self._state)
                group = groups.setdefault((layer, len(change.units), frozenset(new_rows)), {})
                group[index] = change.units, new_rows
            else:
                edit_plan = self._get_plan(EditPlan, readers)
                compute_tensors = partial(change.compute_tensors, self._state)
                add_job([index], edit_plan, partial(edit_plan.run_edit, compute_tensors))
        for (layer, unit_count, _), group in groups.items():
            patch_plan, indices = self._get_plan(PatchPlan, layer, unit_count), list(group)
            size = MAX_TENSOR.count_rows(device, 4 * row_count * patch_plan.pair_elements)
            for chunk in (indices[start : start + size] for start in range(0, len(group), size)):
                edits = EditedRows(graphs.get_traced_nodes(layer), [group[i] for i in chunk])
                add_job(chunk, patch_plan, partial(patch_plan.run_edits, edits))
        return jobs, on_model

    def _plan_replacement(self, change: Intervention) -> Plan | None:
        """None for an ActivationPatch, whose `transform` expects the rows of one whole batch."""
        if not isinstance(change, NodeReplacement):
            return None
        if change not in self._plans and (nodes := change.replace_nodes(self._trace, self._state)):
            self._plans[change] = Plan(self._graphs, nodes, self._device)
        return self._plans.get(change)

    def _find_sole_layer(self, readers: frozenset[int]) -> int | None:
        """The id of the folded layer that contains all of `readers`, if there is one."""
        graphs, last = self._graphs, max(readers)
        layer = last if last in graphs.folded.by_id else graphs.traced.consumers[last][0].id
        if layer not in graphs.folded.by_id:
            return None
        nodes = graphs.get_traced_nodes(layer)
        is_sole = readers <= {node.id for node in nodes} and patches.is_patchable_layer(nodes[0])
        return layer if is_sole and {layer, *nodes[0].inputs} <= graphs.shapes.keys() else None

    def _get_plan[P: Plan](self, create: Callable[..., P], *arguments: object) -> P:
        if arguments not in self._plans:
            self._plans[arguments] = create(self._graphs, *arguments, self._device)
        return cast(P, self._plans[arguments])

    @cached_property
    def _graphs(self) -> FusionLevels:
        return FusionLevels(self._trace)

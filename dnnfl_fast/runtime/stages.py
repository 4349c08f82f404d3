"""Splitting a graph into stages whose sub-batches fit the processor's cache.

Early layers have large activations and few weights, and run best on a few inputs at a time. Late
layers are the reverse: they need many inputs to amortize reading their weights.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dnnfl_fast.graph.nodes import INPUT, Graph, Node, Schedule
from dnnfl_fast.trees import Tensors, concatenate_rows

# Of a sub-batch's largest tensor. A few larger ones, freed together, would make glibc return their
# memory and fault it in again. The limit grows in proportion beyond this many threads.
_MAX_ELEMENTS, _BASE_THREAD_COUNT = 3_000_000, 8
_ALL_ROWS = 1 << 30


@dataclass(frozen=True)
class Stage:
    """Computes the value `result` from the value `source`, `batch_size` rows at a time."""

    schedule: Schedule
    source: int
    result: int
    batch_size: int
    previous: "Stage | None"

    def run(self, inputs: Tensors, row: int, visit: Callable[[int, Tensor, int], None]) -> Any:
        """This stage's result for the model's inputs, calling `visit(id, value, first row)`."""
        results = []
        for start in range(0, len(inputs), self.batch_size):
            batch = inputs[start : start + self.batch_size]
            values = {
                self.source: self.previous.run(batch, row + start, visit)
                if self.previous
                else batch
            }
            for node in self.schedule.run(values, len(batch)):
                visit(node.id, values[node.id], row + start)
            results.append(values[self.result])
        return concatenate_rows(results)


def build_stages(graph: Graph, device: torch.device) -> Stage:
    """The last stage. A GPU gets the whole batch in one."""
    if device.type != "cpu" or not graph.nodes:
        return Stage(Schedule(graph.nodes, [graph.output]), INPUT, graph.output, _ALL_ROWS, None)
    # glibc maps each large block afresh, at a page fault per 4 KiB, until it has seen one of that
    # size freed. Freeing the largest that it will learn from lets activations reuse their memory.
    np.empty(31 << 20, np.uint8)
    max_elements = (
        _MAX_ELEMENTS * max(_BASE_THREAD_COUNT, torch.get_num_threads()) // _BASE_THREAD_COUNT
    )
    plan: list[tuple[int, list[list[Node]]]] = []
    sizes = {node.id: math.prod(node.shape or ()) for node in graph.nodes}
    for nodes in reversed(_split_segments(graph)):
        # Its inputs count too: they would be gathered from smaller sub-batches, outside the cache.
        largest = max(sizes.get(id, 1) for node in nodes for id in (node.id, *node.inputs))
        rows = 1 << max(1, max_elements // max(1, largest)).bit_length() - 1
        if plan and rows >= plan[0][0]:
            plan[0][1].insert(0, nodes)
        else:
            plan.insert(0, (rows, [nodes]))
    # A stage's results are concatenated for the next, so it ends where they are locally smallest.
    for (_, earlier), (_, later) in itertools.pairwise(plan):
        while len(later) > 1 and sizes[later[0][-1].id] < sizes[earlier[-1][-1].id]:
            earlier.append(later.pop(0))
    stage = None
    for rows, segments in plan:
        nodes = list(itertools.chain.from_iterable(segments))
        result = graph.output if segments is plan[-1][1] else nodes[-1].id
        stage = Stage(
            Schedule(nodes, [result]), stage.result if stage else INPUT, result, rows, stage
        )
    assert stage is not None
    return stage


def _split_segments(graph: Graph) -> list[list[Node]]:
    """Runs of nodes between the points where one batch-first tensor is all that is live."""
    segments: list[list[Node]] = [[]]
    last_use = {id: node.id for node in graph.nodes for id in node.inputs}
    last_use[graph.output] = graph.nodes[-1].id + 1
    needed_until = last_use.get(INPUT, 0)
    for node in graph.nodes:
        segments[-1].append(node)
        if needed_until <= node.id and node.shape is not None:
            segments.append([])
        needed_until = max(needed_until, last_use.get(node.id, 0))
    return [segment for segment in segments if segment]

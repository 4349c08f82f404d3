"""Detecting the non-finite values that a fused ReLU would turn into zeros."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from dnnfl_fast import kernels
from dnnfl_fast.graph.nodes import INPUT, Graph
from dnnfl_fast.trees import Tensors, map_tensors


def find_guarded_values(graph: Graph, observed: Collection[int]) -> set[int]:
    """The values to scan, so that every input of such a ReLU's layer is known to be finite."""
    pending = [
        id
        for node in graph.nodes
        if getattr(node.function, "hides_nan", False)
        for id in node.inputs
    ]
    guarded = set()
    while pending:
        if (id := pending.pop()) in observed:
            continue
        if id != INPUT and graph.by_id[id].spec.preserves_finiteness:
            pending += graph.by_id[id].inputs
        else:
            guarded.add(id)
    return guarded


def flag_nonfinite_rows(values: Sequence[Tensor], flags: Tensor) -> None:
    """Set `flags[row, 0]` for each row in which one of the values is not finite."""
    reads = [kernels.Read(kernels.view_as_rows("activations", value), 0, 0) for value in values]
    width = max(kernels.count_tiles(value[0].numel()) for value in values) * kernels.LANES
    # Only the flags are needed, so all rows write their bits to one buffer, which stays in cache.
    scratch = torch.empty(width, dtype=torch.uint8, device=flags.device).expand(len(flags), -1)
    kernels.pack_bits(reads, 0.0, scratch, flags)


def restore_nan_rows[T: Tensors](outputs: T, flags: Tensor) -> T:
    """`outputs` with NaN in the rows that `flag_nonfinite_rows` flagged."""

    def fill_rows(tensor: Tensor) -> Tensor:
        rows = flags.bool().view(-1, *[1] * (tensor.ndim - 1))
        return tensor.masked_fill(rows, torch.nan) if tensor.is_floating_point() else tensor

    return map_tensors(fill_rows, outputs)

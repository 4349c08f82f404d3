"""Explaining a region's error by the range or the rounding of a 16-bit dtype."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dnnfl_fast.diagnosis.differences import Difference
from dnnfl_fast.diagnosis.reference.pairing import is_identity
from dnnfl_fast.diagnosis.reference.replay import RegionReplay, map_arguments
from dnnfl_fast.diagnosis.reference.values import MAX_ADDITIVE_MASK, compute_error, dequantize
from dnnfl_fast.graph import Node
from dnnfl_fast.graph.nodes import INPUT
from dnnfl_fast.trees import map_tensors, move_tensors

_HALF_DTYPES = (torch.float16, torch.bfloat16)


def explain_precision(replay: RegionReplay) -> list[Difference]:
    """Blame a 16-bit dtype if the same operations are right in float32.

    An overflow is blamed on each operation whose result or operand exceeds the dtype's range. These
    are the fewest that must run in float32.
    """
    region, subject, values = replay.region, replay.subject, replay.values
    ids = [node.id for node in region.nodes] + [cut.id for cut in region.sources]
    dtypes = [subject.specs[id].dtype for id in ids if id in subject.specs]
    if not (dtype := next((each for each in dtypes if each in _HALF_DTYPES), None)):
        return []
    sources = {cut.id: replay.get_expected(cut) for cut in region.sources}
    promoted_sources = {
        id: move_tensors(map_tensors(_promote, value), subject.inputs.device)
        for id, value in (sources | {INPUT: replay.reference.inputs}).items()
    }
    nodes = [map_arguments(node, _promote) for node in region.nodes]
    nodes = [
        replace(n, function=Tensor.float) if n.op in ("half", "bfloat16") else n for n in nodes
    ]
    result = values[region.cut.id]
    is_invalid = math.isinf(region.cut.error) and result is not None and not result.isfinite().all()
    # Autocast keeps its dtype whatever the operands are.
    is_evident = is_invalid and region.has_same_structure
    is_explained = is_evident or replay.is_explained_by(nodes, promoted_sources)
    # The subject may clamp what overflows, which it then does in float32 too.
    if not is_explained and not _exceeds_range(replay, dtype):
        return []

    name, promoted = (
        str(dtype).removeprefix("torch."),
        subject.compute_values(nodes, promoted_sources),
    )
    overflowed = {id for id in ids if _overflows(values[id], promoted[id])}
    if kept := [node for node in region.nodes if overflowed.intersection((node.id, *node.inputs))]:
        return _blame_overflow(replay, kept, name)
    if not is_explained:
        return []
    if is_invalid:
        # A source that underflows to zero must stay in float32 as well.
        lost_ids = [id for id in sources if ((values[id] == 0) & (promoted[id] != 0)).any()]
        kept = [subject.graph.by_id[id] for id in (*lost_ids, region.cut.id)]
        cause = "underflow" if lost_ids else "overflow or underflow"
        description = f"{name} {cause} in {', '.join(node.op for node in kept)}"
        cut_ids = frozenset(node.id for node in kept)
        return [replay.create_difference(kept[0], "overflow", description, cut_ids=cut_ids)]
    errors = {node: compute_error(values[node.id], promoted[node.id]) for node in region.nodes}
    node = next((n for n in errors if replay.max_error < errors[n] < math.inf), region.nodes[-1])
    description = f"its {node.op} loses precision in {name}, and is right in float32"
    return [replay.create_difference(node, "rounding", description, is_specific=False)]


def _exceeds_range(replay: RegionReplay, dtype: torch.dtype) -> bool:
    """Whether the reference computes or reads, in this region, a value that `dtype` cannot hold."""
    ids = {id for node in replay.region.reference_nodes for id in (node.id, *node.inputs)}
    values = (replay.alignment.reference_values[id] for id in ids)
    return any(
        bool(((value.abs() > torch.finfo(dtype).max) & (value > MAX_ADDITIVE_MASK)).any())
        for value in values
        if isinstance(value, Tensor) and value.is_floating_point()
    )


def _blame_overflow(replay: RegionReplay, nodes: list[Node], dtype_name: str) -> list[Difference]:
    """Blame those of `nodes` that the reference has too. A cast or a guard is not at fault."""
    region, reference = replay.region, replay.reference
    ops = {node.op for node in region.reference_nodes}
    blamed = [(replay.subject, n) for n in nodes if n.op in ops and not is_identity(n)]
    if not blamed and (cuts := [cut for cut in region.sources if cut.id in nodes[0].inputs]):
        # The value was out of range already, where its producer stored it.
        blamed = [(reference, reference.graph.by_id[cuts[0].reference_id])] * is_identity(nodes[0])
    return [
        replay.create_difference(
            nodes[0], "overflow", f"{dtype_name} overflow in {node.op}", name=model.get_name(node)
        )
        for model, node in blamed or [(replay.subject, node) for node in nodes]
    ]


def _promote(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.float() if leaf.dtype in _HALF_DTYPES else dequantize(leaf)
    return torch.float32 if leaf in _HALF_DTYPES else leaf


def _overflows(value: object, promoted: object) -> bool:
    if not (isinstance(value, Tensor) and isinstance(promoted, Tensor)):
        return False
    if value.shape != promoted.shape or value.dtype not in _HALF_DTYPES:
        return False
    is_large = promoted.isfinite() & (promoted.abs() > torch.finfo(value.dtype).max)
    return bool((value.isinf() & is_large).any())

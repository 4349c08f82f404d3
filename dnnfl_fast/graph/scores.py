"""Telling a masked score (-inf, which rules out a class or a position) from a numerical fault."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from dnnfl_fast.graph.nodes import Site
from dnnfl_fast.graph.tracing import Trace
from dnnfl_fast.trees import Tensors, get_tensors

MASKED_SCORE = -1e4
"""What an observer sees in place of a masked score. It is finite in float16."""


def find_invalid_rows(outputs: Tensors) -> Tensor:
    """One bool per row: whether an output holds NaN or +inf, or nothing but -inf."""
    tensors = (tensor for tensor in get_tensors(outputs) if tensor.numel())
    invalid = [~tensor.reshape(len(tensor), -1).amax(1).isfinite() for tensor in tensors]
    if not invalid:
        return torch.zeros(len(outputs), dtype=torch.bool, device=outputs.device)
    return functools.reduce(torch.logical_or, invalid)


def floor_masked_scores(scores: Tensor) -> Tensor:
    """`scores` with each -inf replaced by its row's lowest other score, for taking differences."""
    masked = scores.isneginf()
    return torch.where(masked, scores.masked_fill(masked, torch.inf).amin(-1, True), scores)


def find_masked_sites(trace: Trace, sites: Sequence[Site]) -> set[str]:
    """The sites in which the model puts -inf on purpose, to rule out a class or a position."""
    if not sites:
        return set()
    masked: set[int] = set()
    for node in trace.graph.nodes:
        constants = (leaf for leaf in node.list_leaves() if isinstance(leaf, float | Tensor))
        preserves_mask = node.spec.preserves_mask
        if preserves_mask and (not masked.isdisjoint(node.inputs) or any(map(_is_mask, constants))):
            masked.add(node.id)
    return {site.name for site in sites if site.node in masked}


def _is_mask(constant: float | Tensor) -> bool:
    return bool(torch.as_tensor(constant).isneginf().any())

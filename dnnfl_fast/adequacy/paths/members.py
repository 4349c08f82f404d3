"""Sampling the training inputs whose paths are clustered, within a memory limit."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor


class Members(NamedTuple):
    classes: Tensor
    positions: Tensor
    paths: Tensor
    activations: Tensor

    def select_rows(self, index: Tensor) -> "Members":
        return Members(*(column[index] for column in self))


def sample_members(batches: Iterable[Members], limit: int) -> tuple[Members, int]:
    """Return at most `limit` members, divided equally among the classes, and the total count.

    The sample is pseudo-random, depends on the positions alone, and keeps their order.
    """
    buffered: list[Members] = []
    buffered_count = total_count = 0
    for batch in batches:
        buffered.append(batch)
        buffered_count += len(batch.classes)
        total_count += len(batch.classes)
        if buffered_count > limit + limit // 2:
            buffered = [_subsample(buffered, limit)]
            buffered_count = len(buffered[0].classes)
    return _subsample(buffered, limit), total_count


def _subsample(buffered: list[Members], limit: int) -> Members:
    members = Members(*map(torch.cat, zip(*buffered, strict=True)))
    buffered.clear()
    if len(members.classes) <= limit:
        return members
    # Multiples of the golden ratio are evenly distributed over any range of indices.
    sort_keys = (members.positions.double() * 0.6180339887498949).frac()
    order = sort_keys.argsort(stable=True)
    classes, by_class = members.classes[order].sort(stable=True)
    ranks = torch.arange(len(classes), device=classes.device) - torch.searchsorted(classes, classes)
    return members.select_rows(order[by_class[ranks.argsort(stable=True)[:limit]]].sort().values)

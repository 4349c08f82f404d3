"""Which input hit each item first, for the coverage growth of a run in several processes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dnnfl_fast import kernels
from dnnfl_fast.harness import State

_EARLIER, _NEVER = -1, torch.iinfo(torch.int32).max


class FirstHits:
    """By criterion, the smallest index of an input that hits each item. It takes 4 bytes an item.

    Counts of newly covered items cannot be merged, because a process does not know what the inputs
    of other processes have covered. These minima can.

    Args:
        earlier_bits: By criterion, the bitset of the items that were covered before this run.
    """

    def __init__(self, earlier_bits: Mapping[str, Tensor]) -> None:
        self._indices: dict[str, Tensor] = {}
        for name, bits in earlier_bits.items():
            span = len(bits) * kernels.WORD_BITS
            self._indices[name] = bits.new_full((span,), _NEVER, dtype=torch.int32)
            self.add_marks(name, kernels.Marks(bits[None], span), bits.new_full((1,), _EARLIER))

    def add_marks(self, name: str, marks: kernels.Marks, input_indices: Tensor) -> None:
        """Add a batch of marks of the criterion `name`. `input_indices` must be ascending."""
        first, data, input_indices = self._indices[name], marks.data, input_indices.int()
        if data.dtype == torch.int64:
            packed = data.view(torch.uint8)
            for bit, column in enumerate(first.view(-1, 8).unbind(1)):
                is_hit, rows = (packed & (1 << bit)).max(0)
                column.clamp_(max=input_indices[rows].masked_fill_(is_hit == 0, _NEVER))
            return
        ids = data.long().clamp_(min=0)
        if data.dtype == torch.int16:
            ids += torch.arange(data.shape[1], device=data.device) * marks.stride
        candidates = torch.where(data < 0, _NEVER, input_indices[:, None])
        first.scatter_reduce_(0, ids.flatten(), candidates.flatten(), "amin")

    def count_new_items(self, name: str, input_indices: Tensor) -> Tensor:
        """Return how many items each of `input_indices`, which are all of the run's, hit first."""
        first = self._indices[name]
        first = first[(first != _EARLIER) & (first != _NEVER)]
        return first.bincount(minlength=int(input_indices.max()) + 1)[input_indices]

    def export_state(self) -> State:
        return {}, dict(self._indices)

    def merge_state(self, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        for name, first in self._indices.items():
            first.clamp_(max=tensors[name].to(first.device))

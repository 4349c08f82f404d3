"""Surprise coverage: the fraction of equal score buckets that a test set hits."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dnnfl_fast.errors import InputError, require_count


@dataclass(frozen=True)
class Scale:
    """Equal buckets of surprise scores.

    Args:
        lower: The exclusive lower bound.
        upper: The inclusive upper bound.
        items: The number of buckets.
    """

    lower: float
    upper: float
    items: int = 1000

    def __post_init__(self) -> None:
        require_count("the number of buckets", self.items)
        if not -math.inf < self.lower < self.upper < math.inf:
            raise InputError(
                f"surprise needs finite bounds, lower < upper, got {self.lower:g}, {self.upper:g}"
            )

    def compute_buckets(self, scores: Any) -> Tensor:
        """Return each score's 0-based bucket, or -1 if it is out of range."""
        scores = torch.as_tensor(scores, dtype=torch.float64)
        if scores.isnan().any():
            raise InputError("a surprise score is NaN")
        offsets = self.items * (scores - self.lower) / (self.upper - self.lower)
        inside = (scores > self.lower) & (scores <= self.upper)
        return torch.where(inside, offsets.ceil().clamp(1, self.items).long() - 1, -1)

    def coverage(self, scores: Any) -> float:
        """Compute surprise coverage.

        Args:
            scores: A tensor, array or list of LSA or DSA scores.

        Returns:
            The fraction of buckets that contain at least one score.
        """
        return int((self.compute_buckets(scores).unique() >= 0).sum()) / self.items

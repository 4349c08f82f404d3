"""The query counts and errors of the searches around one group of originals."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dnnfl_fast.generate.originals import Originals
from dnnfl_fast.generate.pixels import hash_inputs

# A smaller margin in log-probability can be reversed by rounding at another batch size.
_MIN_MARGIN = 1e-4


@dataclass(frozen=True, eq=False)
class Misprediction:
    row: int
    """The index of its original in the group."""
    pixels: Tensor
    predictions: Tensor
    """The class that each model predicts."""
    margin: float


def compute_error_margins(scores: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """Return each input's wrong label, and the margin of its error (0 if there is none).

    With one model, an error is a class other than `expected`. With several, it is a disagreement
    between the first model and any other.
    """
    top_scores, labels = scores.max(2)
    if len(scores) == 1:
        wrong_labels, margin = (
            labels[0],
            top_scores[0] - scores[0].gather(1, expected[:, None])[:, 0],
        )
    else:
        # Each model's margin for its own class over the other model's; the smaller one counts.
        subject_margin = top_scores[0] - scores[0].gather(1, labels.T).T
        other_margin = top_scores - scores.gather(2, labels[0].expand_as(labels)[..., None])[..., 0]
        margin, other = subject_margin.minimum(other_margin).max(0)
        wrong_labels = torch.where(
            labels[0] != expected, labels[0], labels.gather(0, other[None])[0]
        )
    return wrong_labels, torch.where(margin > _MIN_MARGIN, margin, 0)


class SearchState:
    """Counts distinct errors, and stores the one with the largest margin for each wrong label."""

    def __init__(self, originals: Originals, on_progress: Callable[[int], None]) -> None:
        """`on_progress` is called with the total query count after each batch is recorded."""
        self._expected, self._on_progress = originals.labels, on_progress
        self.queries = torch.ones_like(originals.labels)
        self.wrong_labels = torch.zeros_like(originals.labels)
        self.nonfinite = 0
        self.best: dict[tuple[int, int], Misprediction] = {}
        self._hashes = [array("q") for _ in range(len(originals))]

    def record_queries(self, rows: Tensor, pixels: Tensor, scores: Tensor) -> Tensor:
        """Record one query per image, derived from the originals `rows`; return the error mask."""
        self.queries.index_add_(0, rows, torch.ones_like(rows))
        self.nonfinite += int(scores.isnan().any((0, 2)).sum())
        wrong_labels, margins = compute_error_margins(scores, self._expected[rows])
        errors = margins > 0
        if len(indices := errors.nonzero()[:, 0]):
            columns = (
                indices,
                rows[indices],
                wrong_labels[indices],
                margins[indices],
                hash_inputs(pixels[indices]),
            )
            for index, row, label, margin, key in zip(*(c.tolist() for c in columns), strict=True):
                self._hashes[row].append(key)
                if (best_error := self.best.get((row, label))) is None:
                    self.wrong_labels[row] += 1
                if best_error is None or margin > best_error.margin:
                    classes = scores[:, index].argmax(1)
                    self.best[row, label] = Misprediction(
                        row, pixels[index].clone(), classes, margin
                    )
        self._on_progress(int(self.queries.sum()))
        return errors

    def count_errors(self) -> Tensor:
        """Return the number of distinct failing images per original."""
        return torch.tensor([len(np.unique(row_hashes)) for row_hashes in self._hashes])

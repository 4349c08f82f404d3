"""Distance-based surprise adequacy (Kim, Feldt and Yoo, 2019)."""

from typing import Any

import torch
from torch import Tensor

from dnnfl_fast.adequacy.surprise.neighbours import NeighbourIndex
from dnnfl_fast.adequacy.surprise.validation import convert_classes, convert_traces
from dnnfl_fast.errors import InputError


class DSA:
    """DSA(x) = ‖z - u‖ / ‖u - v‖, for the trace z of an input that the model puts in class c.

    u is the training trace of class c nearest to z, and v the one of another class nearest to u.
    Training traces belong to the class that the model predicts for them, not to their label.

    Args:
        train_traces: A tensor or array with a row per training input.
        train_predictions: The predicted class of each row.
    """

    note = None
    """Unlike LSA, DSA never deviates from its definition."""

    def __init__(self, train_traces: Any, train_predictions: Any) -> None:
        if train_predictions is None:
            raise InputError("DSA needs predicted classes; LSA also serves regression")
        traces = convert_traces(train_traces)
        classes = convert_classes(train_predictions, traces)
        if (count := len(classes.unique())) < 2:
            raise InputError(f"DSA needs training traces of two or more classes, got {count}")
        self._neighbours = NeighbourIndex(traces, classes)
        with torch.inference_mode(False):
            self._margins = torch.full_like(classes, torch.nan, dtype=torch.float64)
        """‖u - v‖ for each training trace u, computed on first use."""

    def score(self, traces: Any, predictions: Any) -> Tensor:
        """Compute the DSA of each trace.

        Args:
            traces: A tensor or array with a row per input.
            predictions: The predicted class of each row.

        Returns:
            One float64 per trace. It is inf for a class without training traces, and where u and
            v coincide but z and u do not.
        """
        references = self._neighbours.references
        traces = convert_traces(traces, references)
        classes = convert_classes(predictions, traces)
        distances, rows = self._neighbours.find_nearest(traces, classes, same_class=True)
        uncached_rows: Tensor = rows[self._margins[rows].isnan()].unique()
        row_classes = self._neighbours.classes[uncached_rows]
        margins, _ = self._neighbours.find_nearest(
            references[uncached_rows], row_classes, same_class=False
        )
        self._margins[uncached_rows] = margins
        return torch.where(distances == 0, 0, distances / self._margins[rows])

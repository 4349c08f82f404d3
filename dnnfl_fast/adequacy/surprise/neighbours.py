"""Exact nearest neighbours within or outside a class, in bounded memory.

Matrix products rank the references quickly, but cancellation makes them inexact. They are therefore
only a filter: each group of references keeps its minimum score, and the groups within rounding
error of the best are measured again, by differences in float64.
"""

import bisect

import torch
from torch import Tensor

from dnnfl_fast.graph.convolutions import dense

_GROUP_SIZE = 16
_QUERY_BLOCK_SIZE = 512
_REFERENCE_TILE_SIZE = 1024
_MEASURED_ELEMENTS = 1 << 18
"""The number of elements whose differences are computed at once."""


class NeighbourIndex:
    def __init__(self, references: Tensor, classes: Tensor) -> None:
        self.classes, order = classes.sort(stable=True)
        self.references = references[order]
        """Sorted by class, as the queries will be, so that a tile of them holds few classes."""
        self._labels: list[int] = self.classes.tolist()
        count, width = references.shape
        self._centre = self.references.mean(0)
        low, high = self.references.aminmax()
        self._scale = float(high) - float(low) or 1.0
        # A row is (r, |r|²/2), so that its product with (-q, 1) is (|q - r|² - |q|²)/2.
        padded = -(-count // _GROUP_SIZE) * _GROUP_SIZE
        self._rows = references.new_zeros((padded, width + 1), dtype=_get_filter_dtype(references))
        body = self._rows[:count, :width]
        torch.div(self.references - self._centre, self._scale, out=body)
        norms = torch.linalg.vector_norm(body, dim=1)
        self._rows[:count, width] = norms.square() / 2
        self._rows[count:, width] = torch.finfo(self._rows.dtype).max
        self._radius = float(norms.max())

    def find_nearest(
        self, queries: Tensor, classes: Tensor, same_class: bool
    ) -> tuple[Tensor, Tensor]:
        """Find each query's nearest reference of its own class, or else of any other class.

        Returns:
            The distance, which is inf if there is no such reference, and the row in `references`.
            Ties go to the lowest row.
        """
        distances = queries.new_full((len(queries),), torch.inf, dtype=torch.float64)
        rows = torch.zeros_like(classes)
        with torch.autocast(queries.device.type, enabled=False):
            for block in (
                classes.argsort(stable=True).split(_QUERY_BLOCK_SIZE) if len(classes) else ()
            ):
                part = queries[block], classes[block]
                if (pairs := self._find_candidates(*part, same_class)) is not None:
                    distances[block], rows[block] = self._measure_candidates(
                        *part, same_class, pairs
                    )
        return distances, rows

    def _find_candidates(self, queries: Tensor, classes: Tensor, same_class: bool) -> Tensor | None:
        """Return the (group, query) pairs that may hold a nearest reference; `classes` ascend."""
        labels, query_labels = self._labels, classes.tolist()
        class_range = (
            bisect.bisect_left(labels, query_labels[0]),
            bisect.bisect_right(labels, query_labels[-1]),
        )
        if same_class and class_range[0] == class_range[1]:
            return None
        first, last = (
            (class_range[0] // _GROUP_SIZE, -(-class_range[1] // _GROUP_SIZE))
            if same_class
            else (0, None)
        )
        rows = self._rows[first * _GROUP_SIZE : last and last * _GROUP_SIZE]
        negated = ((self._centre - queries) / self._scale).to(rows.dtype)
        factors = torch.nn.functional.pad(negated, (0, 1), value=1)
        minima = rows.new_full((len(rows) // _GROUP_SIZE, len(queries)), torch.inf)
        for offset in range(0, len(rows), _REFERENCE_TILE_SIZE):
            tile = rows[offset : offset + _REFERENCE_TILE_SIZE]
            start = first * _GROUP_SIZE + offset
            stop = min(start + len(tile), len(labels))
            low, high = labels[start], labels[stop - 1]
            # The queries of the tile's classes. Only they can match, or have to be excluded.
            matching = slice(
                bisect.bisect_left(query_labels, low), bisect.bisect_right(query_labels, high)
            )
            count = matching.stop - matching.start
            if (count == 0) if same_class else (count == len(query_labels) and low == high):
                continue
            scored, masked = (matching, slice(None)) if same_class else (slice(None), matching)
            scores = dense(tile, factors[scored], None)
            if count and (low != high or not same_class):
                excluded = (self.classes[start:stop, None] == classes[matching]) != same_class
                scores[: stop - start, masked].masked_fill_(excluded, torch.inf)
            groups = scores.unflatten(0, (-1, _GROUP_SIZE))
            minima[offset // _GROUP_SIZE :][: len(groups), scored] = groups.amin(1)
        best = minima.amin(0)
        # Only references about as near as the best count, so that outliers do not loosen this.
        norms = torch.linalg.vector_norm(negated, dim=1)
        distances = (2 * best + norms.square()).clamp_(min=0).sqrt_()
        radius = (2 * (norms + distances)).clamp_(max=self._radius)
        # Twice the worst error of a dot product and of rounding its factors.
        tolerance = (rows.shape[1] + 4) * torch.finfo(torch.float32).eps * radius * (norms + radius)
        # Where a huge query overflowed, NaN keeps every group.
        bound = (best + tolerance).masked_fill_(best.isposinf() & tolerance.isfinite(), -torch.inf)
        pairs = (minima > bound).logical_not_().nonzero()
        pairs[:, 0] += first
        return pairs if len(pairs) else None

    def _measure_candidates(
        self, queries: Tensor, classes: Tensor, same_class: bool, pairs: Tensor
    ) -> tuple[Tensor, Tensor]:
        members = torch.arange(_GROUP_SIZE, device=pairs.device)
        results = []
        for part in pairs.split(max(1, _MEASURED_ELEMENTS // (_GROUP_SIZE * queries.shape[1]))):
            rows = (part[:, :1] * _GROUP_SIZE + members).clamp_(max=len(self.references) - 1)
            candidates = self.references.index_select(0, rows.flatten()).unflatten(0, rows.shape)
            differences = candidates.double().sub_(queries[part[:, 1], None].double())
            lengths = torch.linalg.vector_norm(differences, dim=2)
            lengths.masked_fill_(
                (self.classes[rows] == classes[part[:, 1:]]) != same_class, torch.inf
            )
            length, member = lengths.min(1)
            results.append((length, rows.gather(1, member[:, None])[:, 0]))
        lengths, rows = (torch.cat(column) for column in zip(*results, strict=True))
        query = pairs[:, 1]
        distances = lengths.new_full((len(queries),), torch.inf)
        distances.scatter_reduce_(0, query, lengths, "amin")
        is_nearest = lengths == distances[query]
        nearest = torch.zeros_like(classes)
        nearest.scatter_reduce_(0, query[is_nearest], rows[is_nearest], "amin", include_self=False)
        return distances, nearest


def _get_filter_dtype(references: Tensor) -> torch.dtype:
    """Return float32, unless torch is set to multiply float32 at a lower precision."""
    backends = torch.backends
    switch = backends.mkldnn.matmul if references.is_cpu else backends.cuda.matmul  # type: ignore[attr-defined]
    return torch.float32 if switch.fp32_precision in ("none", "ieee") else torch.float64

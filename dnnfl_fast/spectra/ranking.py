"""The best few of many scores, with ranks that respect ties."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dnnfl_fast import kernels
from dnnfl_fast.spectra.observation import Layout


@dataclass(frozen=True)
class Suspect:
    layer: str
    index: tuple[int, ...]
    """(c,) for a channel, (c, h, w) for an element, () for a whole layer."""
    score: float
    rank: float
    """Among all neurons, from 1. Equal scores share their mean rank."""
    layer_rank: float
    """Likewise, within its layer."""
    ties: int
    """How many neurons have this score, itself included."""


def build_spans(layout: Layout, runs: Tensor) -> tuple[Tensor, Tensor]:
    """The spans that cover every layer, and each one's layer; `runs` is 2 × layers: P, then F."""
    device = runs.device
    starts, first_tiles = (
        torch.tensor(v, device=device) for v in (layout.starts, layout.first_tiles)
    )
    tile = torch.arange(layout.first_tiles[-1], device=device)
    layer = torch.bucketize(tile, first_tiles, right=True) - 1
    start = starts[layer] + (tile - first_tiles[layer]) * kernels.TILE
    length = (starts[layer + 1] - start).clamp(max=kernels.TILE)
    return torch.stack([start, length, *runs[:, layer], start], 1), layer


def select_top_counts(
    counts: Tensor, layout: Layout, runs: Tensor, k: int, formulas: list[str]
) -> dict[str, list[Suspect]]:
    """One pass finds each span's peak under every formula; only the k best spans are read again."""
    spans, layers = build_spans(layout, runs)
    suspects = {}
    for formula, (peaks, ties, _) in kernels.score_spans(counts, spans, formulas).items():
        chosen = _find_top_indices(peaks, k).sort().values
        top_spans = spans[chosen]
        top_spans[:, 4] = top_spans[:, 1].cumsum(0) - top_spans[:, 1]
        scores = kernels.score_spans(counts, top_spans, [formula], int(top_spans[:, 1].sum()))[
            formula
        ].scores
        best = _find_top_indices(scores, k)
        span = torch.bucketize(best, top_spans[:, 4].contiguous(), right=True) - 1
        neurons = top_spans[span, 0] + best - top_spans[span, 4]
        # Neurons that tie with the last may lie in any span whose peak it is.
        last = scores[best[-1]]
        tied = ties * (peaks == last)
        tied[chosen] = torch.segment_reduce(
            (scores == last).double(), "sum", lengths=top_spans[:, 1]
        ).long()
        by_layer = tied.new_zeros(len(layout.names)).index_add_(0, layers, tied)
        suspects[formula] = _make_suspects(layout, neurons, scores[best], by_layer.tolist())
    return {formula: suspects[formula] for formula in formulas}


def select_top_scores(scores: dict[str, Tensor], k: int) -> list[Suspect]:
    """For scores that are few enough to exist already; a layer's may be a single number.

    A neuron whose score is NaN is not ranked.
    """
    layout = Layout({name: tensor.shape for name, tensor in scores.items()})
    flat = torch.cat([tensor.flatten() for tensor in scores.values()])
    ranked = (~flat.isnan()).nonzero()[:, 0] if flat.isnan().any() else None
    if ranked is not None and not len(ranked):
        return []
    best = (
        _find_top_indices(flat, k) if ranked is None else ranked[_find_top_indices(flat[ranked], k)]
    )
    tied = [int(part.sum()) for part in (flat == flat[best[-1]]).split(layout.sizes)]
    return _make_suspects(layout, best, flat[best], tied)


def _find_top_indices(scores: Tensor, k: int) -> Tensor:
    """The indices of the k highest scores, highest first, and earliest first among equals."""
    k = min(k, len(scores))
    last = scores.topk(k, sorted=False).values.min()
    above = (scores > last).nonzero()[:, 0]
    above = above[scores[above].argsort(descending=True, stable=True)]
    return torch.cat([above, (scores == last).nonzero()[: k - len(above), 0]])


def _make_suspects(
    layout: Layout, neurons: Tensor, scores: Tensor, last_ties: list[int]
) -> list[Suspect]:
    """Rank a sorted list, given how many neurons of each layer have its last score."""
    flat, values = neurons.cpu().numpy(), scores.tolist()
    layers = (np.searchsorted(layout.starts, flat, "right") - 1).tolist()
    ties, layer_ties = Counter(values), Counter(zip(layers, values, strict=True))
    ties[values[-1]] = sum(last_ties)
    for layer, count in enumerate(last_ties):
        layer_ties[layer, values[-1]] = count
    above: dict[float, int] = {}
    layer_above: dict[tuple[int, float], int] = {}
    seen: Counter[int] = Counter()
    suspects: list[Suspect] = []
    for neuron, layer, score in zip(flat.tolist(), layers, values, strict=True):
        name = layout.names[layer]
        index = np.unravel_index(neuron - layout.starts[layer], layout.shapes[name])
        rank = above.setdefault(score, len(suspects)) + (ties[score] + 1) / 2
        within = layer_above.setdefault((layer, score), seen[layer])
        layer_rank = within + (layer_ties[layer, score] + 1) / 2
        suspects.append(Suspect(name, tuple(map(int, index)), score, rank, layer_rank, ties[score]))
        seen[layer] += 1
    return suspects

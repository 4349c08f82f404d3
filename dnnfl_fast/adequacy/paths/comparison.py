"""What SNPC and ANPC (Xie et al., 2022) measure: how a path compares with the training paths.

Results have shape (inputs, clusters, layers), for the clusters in `Abstraction.get_clusters`.
"""

import torch
from torch import Tensor

from dnnfl_fast.adequacy.paths.abstraction import Abstraction
from dnnfl_fast.adequacy.paths.critical import PathBatch, compute_jaccard

_MEMBER_BLOCK_SIZE = 2048
"""The number of training paths that are compared at once."""


def count_overlaps(
    abstraction: Abstraction, batch: PathBatch, clusters: Tensor
) -> tuple[Tensor, Tensor]:
    """Count the neurons in the intersection and in the union of a path and an abstract path."""
    intersection, union = (
        torch.stack(
            [
                _sum_by_layer(abstraction, combine(abstraction.paths[c], batch.paths))
                for c in clusters.T
            ],
            1,
        )
        for combine in (torch.logical_and, torch.logical_or)
    )
    return intersection, union


def compute_distances(abstraction: Abstraction, batch: PathBatch, clusters: Tensor) -> Tensor:
    """Return the activation distance to each cluster's member with the most similar path."""
    assert abstraction.member_paths is not None and abstraction.member_activations is not None
    widths, offsets = abstraction.widths, [0, *abstraction.sizes.cumsum(0).tolist()]
    distances = clusters.new_zeros((*clusters.shape, len(widths)), dtype=torch.float64)
    for cluster in clusters[clusters >= 0].unique().tolist():
        rows, slots = (clusters == cluster).nonzero().T
        members = abstraction.member_paths[offsets[cluster] : offsets[cluster + 1]].split(
            _MEMBER_BLOCK_SIZE
        )
        paths = batch.paths[rows]
        best, indices = zip(
            *(compute_jaccard(paths, part, widths).max(1) for part in members), strict=True
        )
        block = torch.stack(best).argmax(0)
        nearest = (
            offsets[cluster]
            + block * _MEMBER_BLOCK_SIZE
            + torch.stack(indices).gather(0, block[None])[0]
        )
        distances[rows, slots] = _compute_layer_distances(
            abstraction, cluster, batch.activations[rows], abstraction.member_activations[nearest]
        )
    return distances


def compute_max_distances(abstraction: Abstraction) -> Tensor:
    """Return each layer's maximum distance over a sample of pairs of members of one class."""
    activations = abstraction.member_activations
    assert activations is not None
    clusters = torch.repeat_interleave(abstraction.sizes)
    classes = abstraction.classes[clusters]
    rows = torch.arange(
        0, len(classes), -(-len(classes) // _MEMBER_BLOCK_SIZE), device=classes.device
    )
    start, stop = (torch.searchsorted(classes, classes[rows], right=side) for side in (False, True))
    # A class's members are sorted by cluster, so the mirrored index is usually of another cluster.
    pairs = zip(rows.split(64), (start + stop - 1 - rows).split(64), strict=True)
    distances = [
        _compute_layer_distances(abstraction, clusters[a], activations[a], activations[b])
        for a, b in pairs
    ]
    return torch.cat(distances).amax(0)


def _compute_layer_distances(
    abstraction: Abstraction, cluster: int | Tensor, activations: Tensor, other_activations: Tensor
) -> Tensor:
    """Return the Euclidean distance in each layer, over the abstract path's neurons."""
    squares = (activations.double() - other_activations).square_() * abstraction.paths[cluster]
    return _sum_by_layer(abstraction, squares).sqrt()


def _sum_by_layer(abstraction: Abstraction, values: Tensor) -> Tensor:
    return torch.stack([part.sum(-1) for part in values.split(abstraction.widths, -1)], -1)

"""Clustering each class's critical decision paths, and merging each cluster into one."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self, Unpack

import numpy as np
import torch
from torch import Tensor, nn

from dnnfl_fast.adequacy.paths.critical import PathReader
from dnnfl_fast.adequacy.paths.members import Members, sample_members
from dnnfl_fast.data import Batch
from dnnfl_fast.errors import InputError, require_count
from dnnfl_fast.harness import Harness, Options, disable_oracles, map_batches, open_harness
from dnnfl_fast.tasks import Classification
from dnnfl_fast.trees import get_tensors

MAX_MEMBER_BYTES = 1 << 30
"""The memory limit for training paths and activations. Above it, each class is sampled."""


@dataclass(frozen=True, eq=False)
class Abstraction:
    """The abstract paths of a model. Columns are the neurons of all layers, concatenated."""

    layers: dict[str, int]
    """Each layer's number of neurons."""
    alpha: float
    beta: float
    note: str | None
    """Any deviation from the published definition."""
    classes: Tensor
    """Each cluster's class, ascending."""
    sizes: Tensor
    """Each cluster's number of members."""
    counts: Tensor
    """Shape (clusters, neurons): how many members' paths contain each neuron."""
    member_paths: Tensor | None = None
    """Shape (members, neurons), sorted by cluster. Only ANPC needs the members."""
    member_activations: Tensor | None = None

    @classmethod
    def fit(cls, harness: Harness, reader: PathReader, beta: float, clusters: int) -> Self:
        """Cluster the paths of the correctly classified inputs, in one pass over the data."""
        require_count("clusters", clusters)
        if not 0 <= beta < 1:
            raise InputError(f"beta must be at least 0 and below 1, got {beta}")
        has_labels = harness.source.labelled
        if has_labels:
            harness.notes |= harness.source.map_labels(harness.require_classes("path abstraction"))

        def read_members(batch: Batch) -> Members:
            assert batch.positions is not None
            path_batch = reader(batch.inputs, batch.positions)
            members = Members(
                path_batch.predictions, batch.positions, path_batch.paths, path_batch.activations
            )
            if batch.labels is not None:
                Classification().check_labels(batch.labels, harness.trace.outputs)
                return members.select_rows(
                    path_batch.predictions == get_tensors(batch.labels)[0].flatten()
                )
            return members

        limit = max(1, MAX_MEMBER_BYTES // (5 * sum(reader.layers.values())))
        members, member_count = sample_members(map_batches(harness, read_members), limit)
        if not member_count:
            raise InputError("the model classifies none of the training inputs correctly")
        notes = [] if has_labels else ["without labels, every training input counts as correct"]
        if harness.skipped:
            notes.append(f"{len(harness.skipped):,} unreadable training files were left out")
        if member_count > limit:
            notes.append(f"a sample of {limit:,} of {member_count:,} training paths was clustered")
        ordered, by_class = members.classes.sort(stable=True)
        groups = []
        for rows in by_class.split(ordered.unique_consecutive(return_counts=True)[1].tolist()):
            assignments = _cluster_paths(members.paths[rows], clusters)
            groups += [rows[assignments == index] for index in assignments.unique()]
        order = torch.cat(groups)
        return cls(
            reader.layers,
            float(reader.alpha),
            float(beta),
            "; ".join(notes) or None,
            torch.stack([members.classes[rows[0]] for rows in groups]),
            order.new_tensor([len(rows) for rows in groups]),
            torch.stack([members.paths[rows].sum(0) for rows in groups]),
            members.paths[order],
            members.activations[order],
        )

    @property
    def widths(self) -> list[int]:
        return list(self.layers.values())

    def compute_centroids(self, clusters: Tensor | slice = slice(None)) -> Tensor:
        """Return the fraction of each cluster's paths that contain each neuron."""
        return self.counts[clusters].double() / self.sizes[clusters, None]

    @functools.cached_property
    def paths(self) -> Tensor:
        """Shape (clusters, neurons): the neurons on more than `beta` of the members' paths."""
        return self.compute_centroids() > self.beta

    def get_clusters(self, predictions: Tensor) -> Tensor:
        """Return a row per input with the clusters of its predicted class, padded with -1."""
        max_count = int(self.classes.unique_consecutive(return_counts=True)[1].max())
        first = torch.searchsorted(self.classes, predictions)[:, None]
        last = torch.searchsorted(self.classes, predictions, right=True)[:, None]
        slots = first + torch.arange(max_count, device=first.device)
        return slots.where(slots < last, -1)

    def create_reader(self, harness: Harness) -> PathReader:
        """Return a reader with the layers and `alpha` of this abstraction."""
        reader = PathReader(harness, harness.options.get("layers") or list(self.layers), self.alpha)
        if list(reader.layers.items()) != list(self.layers.items()):
            raise InputError("the abstract paths are of other layers, or of another model")
        return reader

    def to(self, device: torch.device) -> Self:
        moved: Any = {name: tensor.to(device) for name, tensor in self._get_tensors().items()}
        return replace(self, **moved)

    def drop_members(self) -> Self:
        return replace(self, member_paths=None, member_activations=None)

    def to_tensors(self) -> dict[str, Tensor]:
        """Serialize the abstraction as a part of a profile."""
        metadata = {name: getattr(self, name) for name in ("layers", "alpha", "beta", "note")}
        text = torch.tensor(list(json.dumps(metadata).encode()), dtype=torch.uint8)
        state = {"abstraction": text, **self._get_tensors()}
        if self.member_paths is not None:
            state["member_paths"] = torch.from_numpy(np.packbits(self.member_paths.cpu(), axis=1))
        return state

    @classmethod
    def from_tensors(cls, state: Mapping[str, Tensor]) -> Self:
        """Deserialize the result of `to_tensors`."""
        counts, paths = state["counts"], state.get("member_paths")
        if paths is not None:
            bits = np.unpackbits(paths.cpu().numpy(), axis=1, count=counts.shape[1])
            paths = torch.from_numpy(bits).to(counts.device, torch.bool)
        return cls(
            **json.loads(bytes(state["abstraction"].tolist())),
            classes=state["classes"],
            sizes=state["sizes"],
            counts=counts,
            member_paths=paths,
            member_activations=state.get("member_activations"),
        )

    def _get_tensors(self) -> dict[str, Tensor]:
        return {f.name: v for f in fields(self) if isinstance(v := getattr(self, f.name), Tensor)}


def abstract_paths(
    model: nn.Module,
    data: Any,
    *,
    alpha: float = 0.8,
    beta: float = 0.8,
    clusters: int = 4,
    **options: Unpack[Options],
) -> Abstraction:
    """Cluster the paths of each class's correctly classified training inputs by k-means.

    Args:
        model: A classifier.
        data: The training data. Without labels, every input counts as correctly classified.
        alpha: The fraction of each layer's positive relevance that a path must reach.
        beta: An abstract path has the neurons on more than this fraction of its cluster's paths.
        clusters: The maximum number of clusters per class.
        **options: How to read the data and run the model. `checkpoint`, `resume` and
            `distributed` are refused.

    Returns:
        The clusters and their abstract paths.
    """
    with open_harness(model, data, disable_oracles(options)) as harness:
        reader = PathReader(harness, options.get("layers"), alpha)
        return Abstraction.fit(harness, reader, beta, clusters)


def _cluster_paths(paths: Tensor, clusters: int) -> Tensor:
    """Return each path's cluster. There are no more clusters than distinct paths."""
    bits = paths.cpu().numpy()
    distinct: dict[bytes, int] = {}
    assignments = [
        distinct.setdefault(row.tobytes(), len(distinct)) for row in np.packbits(bits, 1)
    ]
    if len(distinct) > clusters:
        from sklearn.cluster import KMeans

        kmeans = KMeans(clusters, n_init=1, random_state=0, copy_x=False)
        assignments = kmeans.fit_predict(bits.astype(np.float32))
    return torch.as_tensor(assignments, device=paths.device)

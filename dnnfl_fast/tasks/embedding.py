"""Embeddings: a vector for each input, compared by cosine similarity."""

from dataclasses import dataclass, field, replace
from typing import Self, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from dnnfl_fast.errors import InputError, require_share
from dnnfl_fast.runtime.transfers import upload_tensor
from dnnfl_fast.tasks.base import LabeledOutputs, Task
from dnnfl_fast.tasks.outputs import (
    are_integers,
    find_output,
    flatten_rows,
    promote_to_float,
    require_label_tensor,
    select_output,
)
from dnnfl_fast.trees import Tensors, TensorTree

_POOLED_NAMES = ("sentence_embedding", "image_embeds", "text_embeds", "embeddings", "pooler_output")


@dataclass(frozen=True, eq=False)
class Embedding(Task):
    """With target vectors, an input fails if its cosine similarity is below `min_similarity`.

    With class or group labels, it fails if another group's centroid is nearer than the centroid of
    the other members of its own group; the only member of a group passes. `fit` computes the
    centroids, so that no result depends on how the inputs are batched.

    Targets are (rows, features) vectors, whose loss is 1 - cosine similarity; or for groups a tree
    of `groups` and `centroids`, whose loss is the cross-entropy over the centroids.
    """

    name = "embedding"
    min_similarity: float = 0.9
    temperature: float = 0.1
    """Divides the similarities to the centroids in the loss."""
    groups: Tensor | None = field(default=None, repr=False)
    """Set by `fit`: the labels, sorted."""
    sums: Tensor | None = field(default=None, repr=False)
    """Set by `fit`: (groups, features), each group's sum of unit vectors."""
    counts: Tensor | None = field(default=None, repr=False)
    """Set by `fit`: the size of each group."""

    def __post_init__(self) -> None:
        require_share("min_similarity", self.min_similarity)
        if not self.temperature > 0:
            raise InputError(f"temperature must be positive, got {self.temperature!r}")

    @property
    def identity(self) -> str:
        # The centroids follow from the model and the data, up to rounding.
        unfitted = replace(self, groups=None, sums=None, counts=None)
        return super(Embedding, unfitted).identity

    def fit(self, batches: LabeledOutputs) -> Self:
        """Compute the centroids. With group labels, `batches` must cover all of the data."""
        sums: dict[int, Tensor] = {}
        counts: dict[int, int] = {}
        for outputs, labels in batches:
            if not isinstance(labels, Tensor) or not _are_group_labels(labels):
                return self
            vectors = self.predict(outputs).detach().nan_to_num(0)
            for group, vector in zip(labels.flatten().long().tolist(), vectors, strict=True):
                sums[group] = vector + sums.get(group, 0)
                counts[group] = counts.get(group, 0) + 1
        if not (groups := sorted(sums)):
            return self
        return replace(
            self,
            groups=torch.tensor(groups),
            sums=torch.stack([sums[group] for group in groups]),
            counts=torch.tensor([counts[group] for group in groups]),
        )

    def predict(self, outputs: Tensors, inputs: Tensors | None = None) -> Tensor:
        """Unit vectors: the pooled output, else the first token of `last_hidden_state`."""
        vectors = find_output(outputs, _POOLED_NAMES, (2,))
        if vectors is None:
            names = (*_POOLED_NAMES, "last_hidden_state")
            vectors = select_output(outputs, self.name, "(features,)", (3, 4), *names)
            vectors = vectors[:, 0] if vectors.ndim == 3 else vectors.mean((2, 3))
        return F.normalize(promote_to_float(vectors), dim=1)

    def check_labels(self, labels: Tensors, example_outputs: Tensors) -> None:
        labels, shape = require_label_tensor(labels, self.name), self.predict(example_outputs).shape
        if not _are_group_labels(labels):
            if labels.shape[1:] != shape[1:] or shape[1] == 1:
                raise InputError(
                    f"task {self.name!r} requires an integer label or a vector of shape "
                    f"{tuple(shape[1:])} per input, got shape {tuple(labels.shape[1:])} "
                    f"of {labels.dtype}"
                )
            if not (labels.isfinite().all() and labels.any(1).all()):
                raise InputError(f"task {self.name!r} requires finite, nonzero target vectors")
            return
        groups, _, counts = self._get_statistics()
        if len(groups) < 2 or counts.max() < 2:
            raise InputError(
                f"task {self.name!r} requires two or more groups, one with two or more inputs, got "
                f"{len(groups)} group(s) of at most {int(counts.max())} input(s)"
            )
        labels = labels.flatten().long().cpu()
        if len(missing := labels[~torch.isin(labels, groups)]):
            raise InputError(f"label {int(missing[0])} is not in the data that fit received")

    def prepare_targets(self, inputs: Tensors, labels: Tensors | None, outputs: Tensors) -> Tensors:
        labels, vectors = require_label_tensor(labels, self.name), self.predict(outputs).detach()
        if flatten_rows(labels).shape[1] > 1:
            return labels.to(vectors)
        device = vectors.device
        groups, sums, counts = (upload_tensor(t, device) for t in self._get_statistics())
        indices = torch.searchsorted(groups, labels.flatten().to(device).long().contiguous())
        is_singleton = counts[indices] == 1
        others = F.normalize(sums.to(vectors)[indices] - vectors.nan_to_num(0), dim=1)
        centroids = others.masked_fill(is_singleton[:, None], 0)
        return TensorTree({"groups": indices, "centroids": centroids})

    def compute_loss(self, outputs: Tensors, targets: Tensors) -> Tensor:
        if isinstance(targets, Tensor):
            return (1 - F.cosine_similarity(self.predict(outputs), targets)).clamp(min=0)
        logits = self._compute_similarities(outputs, targets) / self.temperature
        losses = F.cross_entropy(logits, targets["groups"], reduction="none")
        return losses.where(targets["centroids"].any(1), 0)

    def find_failures(self, outputs: Tensors, targets: Tensors) -> Tensor:
        if isinstance(targets, Tensor):
            return ~(F.cosine_similarity(self.predict(outputs), targets) >= self.min_similarity)
        nearest = self._compute_similarities(outputs, targets).argmax(1)
        failed: Tensor = (nearest != targets["groups"]) & targets["centroids"].any(1)
        return failed | self.find_invalid_rows(outputs)

    def find_invalid_rows(self, outputs: Tensors) -> Tensor:
        return ~self.predict(outputs).isfinite().all(1)

    def _get_statistics(self) -> tuple[Tensor, Tensor, Tensor]:
        if self.groups is None or self.sums is None or self.counts is None:
            raise InputError(f"task {self.name!r} requires a call of fit to use group labels")
        return self.groups, self.sums, self.counts

    def _compute_similarities(self, outputs: Tensors, targets: TensorTree) -> Tensor:
        """(rows, groups), where an input's own group has the centroid of its other members."""
        vectors = self.predict(outputs)
        similarities = vectors @ F.normalize(cast(Tensor, self.sums).to(vectors), dim=1).T
        own = (vectors * targets["centroids"]).sum(1, keepdim=True)
        return similarities.scatter(1, targets["groups"][:, None], own)


def _are_group_labels(labels: Tensor) -> bool:
    return flatten_rows(labels).shape[1] == 1 and are_integers(labels)

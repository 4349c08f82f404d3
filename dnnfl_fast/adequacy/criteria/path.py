"""Neuron path coverage (Xie et al., 2022). Its criteria share their paths wherever they can."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dnnfl_fast import kernels
from dnnfl_fast.adequacy import paths
from dnnfl_fast.adequacy.activations import BatchActivations
from dnnfl_fast.adequacy.criteria.criterion import (
    BoundCriterion,
    Criterion,
    CriterionContext,
    ItemSpace,
    round_up_bound,
)
from dnnfl_fast.errors import InputError, require_count
from dnnfl_fast.harness import Harness

_FALLBACK_UPPER = 2.0
"""The paper's bound, for a layer in which no two training inputs of one class differ."""


@dataclass(frozen=True)
class _PathCriterion(Criterion):
    """An item is a bucket of one layer of one cluster of training paths."""

    reads = "inputs"
    buckets: int
    alpha: float = 0.8
    beta: float = 0.8
    clusters: int = 4

    def __post_init__(self) -> None:
        for name in ("buckets", "clusters"):
            require_count(f"{self.key}: {name}", getattr(self, name))
        for name in ("alpha", "beta"):
            self._require_number(name, minimum=0)

    @property
    def profile_part(self) -> str:
        return f"paths at alpha {self.alpha:g}, beta {self.beta:g} and {self.clusters} clusters"

    def fit_profile_part(
        self, harness: Harness, criteria: Sequence[Criterion]
    ) -> dict[str, Tensor]:
        reader = paths.PathReader(harness, harness.options.get("layers"), self.alpha)
        anpc_criteria = [criterion for criterion in criteria if isinstance(criterion, ANPC)]
        for criterion in anpc_criteria:
            criterion.require_layer_count(len(reader.layers))
        abstraction = paths.Abstraction.fit(harness, reader, self.beta, self.clusters)
        return (abstraction if anpc_criteria else abstraction.drop_members()).to_tensors()

    def _load_abstraction(self, context: CriterionContext) -> paths.Abstraction:
        return paths.Abstraction.from_tensors(
            context.profile.get_part(self.profile_part, context.device)
        )

    def _create_bound(
        self,
        context: CriterionContext,
        abstraction: paths.Abstraction,
        compute_buckets: Callable[[BatchActivations, Tensor], Tensor],
    ) -> BoundCriterion:
        """`compute_buckets` returns shape (inputs, clusters, layers), 1-based and not clamped."""
        assert context.harness is not None
        reader, layer_count = abstraction.create_reader(context.harness), len(abstraction.layers)
        self._require_item_count(
            item_count := len(abstraction.classes) * layer_count * int(self.buckets)
        )

        def compute_marks(batch: BatchActivations) -> kernels.Marks:
            if self.profile_part not in batch.cache:
                batch.cache[self.profile_part] = reader(batch.inputs, batch.positions)
            clusters = abstraction.get_clusters(batch.cache[self.profile_part].predictions)
            buckets = compute_buckets(batch, clusters).clamp_(1, self.buckets).long() - 1
            groups = clusters[..., None] * layer_count + torch.arange(
                layer_count, device=clusters.device
            )
            ids = (groups * self.buckets + buckets).masked_fill_(groups < 0, -1)
            return kernels.Marks(ids.flatten(1).int().contiguous(), item_count)

        return BoundCriterion(ItemSpace(item_count, item_count), compute_marks, abstraction.note)


@dataclass(frozen=True)
class SNPC(_PathCriterion):
    """The bucket is ceil(m·J), for the Jaccard similarity J of a path to the abstract one."""

    key, title = "snpc", "structure-based neuron path coverage"
    buckets: int = 100

    def bind(self, context: CriterionContext) -> BoundCriterion:
        abstraction = self._load_abstraction(context).drop_members()

        def compute_buckets(batch: BatchActivations, clusters: Tensor) -> Tensor:
            intersection, union = paths.count_overlaps(
                abstraction, batch.cache[self.profile_part], clusters
            )
            # In integers, since a similarity often lies exactly on a bucket's edge.
            ceiling = (self.buckets * intersection + union - 1) // union.clamp(min=1)
            return ceiling.where(union > 0, self.buckets)

        return self._create_bound(context, abstraction, compute_buckets)


@dataclass(frozen=True)
class ANPC(_PathCriterion):
    """The bucket is ceil(m·D/upper), or the last one beyond `upper`.

    D is the distance, over the abstract path's neurons, between the activations of the input and of
    the cluster's member whose path is most like the input's.
    """

    key, title = "anpc", "activation-based neuron path coverage"
    buckets: int = 200
    upper: float | tuple[float, ...] | None = None
    """One for all layers, or one each. By default each layer's is fitted to the training data."""

    def __post_init__(self) -> None:
        super().__post_init__()
        bounds = self.upper if isinstance(self.upper, tuple) else (self.upper,)
        valid = (isinstance(bound, int | float) and 0 < bound < torch.inf for bound in bounds)
        if self.upper is not None and not all(valid):
            raise InputError(f"anpc: upper must be above 0, or a tuple of such, got {self.upper!r}")

    def require_layer_count(self, count: int) -> None:
        if isinstance(self.upper, tuple) and len(self.upper) != count:
            raise InputError(
                f"anpc: upper has {len(self.upper)} bounds, but the paths have {count} layers"
            )

    def bind(self, context: CriterionContext) -> BoundCriterion:
        abstraction, upper = self._load_abstraction(context), self.upper
        if abstraction.member_paths is None:
            raise InputError("the profile was made for snpc alone: make one with anpc")
        self.require_layer_count(len(abstraction.layers))
        notes = [abstraction.note]
        if upper is None:
            maxima = paths.compute_max_distances(abstraction).tolist()
            upper = tuple(round_up_bound(d, d) if d else _FALLBACK_UPPER for d in maxima)
            notes.append(f"the training data gives upper={'/'.join(f'{u:g}' for u in upper)}")
        bounds = torch.tensor(upper, dtype=torch.float64, device=context.device)

        def compute_buckets(batch: BatchActivations, clusters: Tensor) -> Tensor:
            distances = paths.compute_distances(
                abstraction, batch.cache[self.profile_part], clusters
            )
            batch.scores[self.name] = (distances / bounds).amax((1, 2))
            return (self.buckets * distances / bounds).ceil()

        def describe_scores(ratios: Tensor) -> str:
            return (
                f"distances reach {ratios.max():.3g} times upper, and "
                f"{int((ratios > 1).sum()):,} of "
                f"{len(ratios):,} inputs exceed it in some layer, and fall in the last bucket"
            )

        bound = self._create_bound(context, abstraction, compute_buckets)
        return replace(bound, note="; ".join(filter(None, notes)), describe_scores=describe_scores)

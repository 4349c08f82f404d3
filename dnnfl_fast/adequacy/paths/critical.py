"""Critical decision paths (Xie et al., 2022): the neurons that carry most of a prediction."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor, nn

from dnnfl_fast import models
from dnnfl_fast.adequacy.activations import open_resumable_harness, require_finite_rows
from dnnfl_fast.adequacy.paths.propagation import Propagation
from dnnfl_fast.data import Batch, Skipped
from dnnfl_fast.errors import InputError
from dnnfl_fast.graph import Layers
from dnnfl_fast.harness import INDICES, Harness, Options, RecordTable, map_batches
from dnnfl_fast.trees import Tensors, get_row_shape, move_tensors


class PathBatch(NamedTuple):
    """A batch's paths. The columns are the neurons of all layers, concatenated."""

    paths: Tensor
    relevance: Tensor
    activations: Tensor
    predictions: Tensor


class PathReader:
    """Computes the critical decision paths of a batch of inputs."""

    def __init__(self, harness: Harness, layers: Layers | None = None, alpha: float = 0.8) -> None:
        if not 0 < alpha <= 1:
            raise InputError(f"alpha must be above 0 and at most 1, got {alpha}")
        harness.require_classes("a critical decision path")
        self._harness, self.alpha = harness, alpha
        self._shape = get_row_shape(harness.trace.inputs)
        self._propagation = Propagation(
            harness.model, harness.trace, layers, harness.settings.exact
        )
        self.layers = {site.name: site.channels for site in self._propagation.sites}
        """Each layer's number of neurons, in execution order."""

    def __call__(self, inputs: Tensors, positions: Tensor | None = None) -> PathBatch:
        """`positions` are used only to name an input for which the model returns NaN."""
        relevance = self._get_propagation(inputs)(inputs)
        finite = (relevance.values + relevance.activations).isfinite().all(1)
        require_finite_rows(self._harness, positions, ~finite)
        return PathBatch(
            select_critical_neurons(relevance.values, list(self.layers.values()), self.alpha),
            *relevance,
        )

    def predict(self, inputs: Tensors, kept: Tensor) -> Tensor:
        """Return the predicted classes when all but the `kept` neurons are zeroed."""
        return self._get_propagation(inputs).predict(inputs, kept)

    def _get_propagation(self, inputs: Tensors) -> Propagation:
        if get_row_shape(inputs) != self._shape:
            model = self._harness.model
            examples = move_tensors(inputs[:2], *models.get_device_and_dtype(model))
            trace, exact = models.trace(model, examples), self._harness.settings.exact
            self._propagation = Propagation(model, trace, list(self.layers), exact)
            self._shape = get_row_shape(inputs)
        if self._propagation.widths != list(self.layers.values()):
            raise InputError(f"inputs of shape {self._shape} change the layers' numbers of neurons")
        return self._propagation


def select_critical_neurons(relevance: Tensor, widths: Sequence[int], alpha: float) -> Tensor:
    """Select each layer's fewest neurons whose relevance reaches `alpha` of its positive total.

    `relevance` has shape (inputs, neurons), in layers of `widths`. Ties go to the lowest index.
    """
    if alpha == 1:  # A cumulative sum would round away the smallest terms.
        return relevance > 0
    paths = []
    for layer in relevance.split(list(widths), 1):
        ranked, order = layer.clamp(min=0).sort(dim=1, descending=True, stable=True)
        cumulative = torch.nn.functional.pad(ranked, (1, 0)).cumsum(1, dtype=torch.float64)
        is_selected = cumulative[:, :-1] < alpha * cumulative[:, -1:]
        paths.append(torch.empty_like(is_selected).scatter_(1, order, is_selected))
    return torch.cat(paths, 1)


def compute_jaccard(paths: Tensor, others: Tensor, widths: Sequence[int]) -> Tensor:
    """Return each pair's mean over layers of |A ∩ B| / |A ∪ B|, which is 1 for two empty sets."""
    total = paths.new_zeros((len(paths), len(others)), dtype=torch.float64)
    layers = zip(paths.split(list(widths), 1), others.split(list(widths), 1), strict=True)
    for first, second in layers:
        first, second = first.float(), second.float()
        intersection = (first @ second.T).double()
        union = (first.sum(1, keepdim=True) + second.sum(1)).double().sub_(intersection)
        total += intersection.div_(union).nan_to_num_(1)
    return total.div_(len(widths))


@dataclass(frozen=True, eq=False)
class Paths:
    """Every input's critical decision path. A neuron is a channel. The tensors are on the CPU."""

    neurons: dict[str, Tensor]
    """By layer, of shape (inputs, neurons): whether each is on the path."""
    relevance: dict[str, Tensor]
    """By layer, of shape (inputs, neurons): summed over positions."""
    predictions: Tensor
    positions: Tensor
    """Each input's index in the data. Unreadable files leave gaps."""
    skipped: list[Skipped]

    @property
    def width(self) -> float:
        """The fraction of a layer's neurons on a path, averaged over inputs and layers."""
        masks = self.neurons.values()
        return sum(float(mask.float().mean()) for mask in masks) / len(masks)

    def similarity(self) -> Tensor:
        """Compare the paths of all inputs.

        Returns:
            Shape (inputs, inputs): the Jaccard similarity, averaged over layers.
        """
        paths = torch.cat(list(self.neurons.values()), 1)
        return compute_jaccard(paths, paths, [mask.shape[1] for mask in self.neurons.values()])


def critical_paths(
    model: nn.Module, data: Any, *, alpha: float = 0.8, **options: Unpack[Options]
) -> Paths:
    """Compute each neuron's relevance to each input's prediction, and each input's path.

    Args:
        model: A classifier.
        data: The inputs, in any form that `collect` takes.
        alpha: The fraction of each layer's positive relevance that a path must reach.
        **options: How to read the data and run the model. `layers` defaults to every hidden
            activation that receives relevance.

    Returns:
        The paths and the relevance, by layer, in data order.
    """
    with open_resumable_harness(model, data, options) as harness:
        reader = PathReader(harness, options.get("layers"), alpha)

        def read_paths(batch: Batch) -> tuple[Tensor | None, PathBatch]:
            return batch.positions, reader(batch.inputs, batch.positions)

        table = RecordTable(torch.device("cpu"), harness.source.size)
        parameters = {"layers": reader.layers, "alpha": float(alpha)}
        for positions, batch in map_batches(harness, read_paths, {"paths": table}, parameters):
            table.append(positions, batch._asdict() | {"activations": None})
    records, widths = table.pop_columns(), list(reader.layers.values())
    neurons, relevance = (
        dict(zip(reader.layers, records[name].split(widths, 1), strict=True))
        for name in ("paths", "relevance")
    )
    return Paths(neurons, relevance, records["predictions"], records[INDICES], harness.skipped)

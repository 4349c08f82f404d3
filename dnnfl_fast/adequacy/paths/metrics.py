"""The metrics of Xie et al. (2022): masking inconsistency and output impartiality."""

import math
from dataclasses import dataclass
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from dnnfl_fast.adequacy.activations import ActivationReader, open_resumable_harness
from dnnfl_fast.adequacy.paths.abstraction import Abstraction
from dnnfl_fast.adequacy.paths.critical import PathBatch, PathReader
from dnnfl_fast.data import Batch, Skipped
from dnnfl_fast.errors import InputError, require_count
from dnnfl_fast.fingerprint import fingerprint
from dnnfl_fast.harness import Options, RecordTable, map_batches
from dnnfl_fast.reported import Reported


@dataclass(frozen=True)
class Masking(Reported):
    """The result of `masking_inconsistency`. Good paths have `path` near 1 and `rest` near 0."""

    reporter = "masking"

    path: float
    """Inc.C: the fraction of predictions that change when the path's neurons are zeroed."""
    rest: float
    """Inc.NC: the fraction that change when all other neurons are zeroed."""
    widths: dict[str, float]
    """By layer, the mean fraction of its neurons on a path."""
    inputs: int
    unmatched: int
    """The number of other inputs, excluded because their class has no abstract path."""
    skipped: list[Skipped]
    notes: dict[str, str]

    @property
    def width(self) -> float:
        return sum(self.widths.values()) / len(self.widths)


def masking_inconsistency(
    model: nn.Module,
    data: Any,
    *,
    alpha: float | None = None,
    abstraction: Abstraction | None = None,
    **options: Unpack[Options],
) -> Masking:
    """Measure how many predictions change when a path, or its complement, is zeroed.

    Args:
        model: A classifier.
        data: The inputs, in any form that `collect` takes.
        alpha: As for `critical_paths`. By default 0.8; not allowed with `abstraction`.
        abstraction: If given, each input's path is replaced by the abstract path of the nearest
            cluster of its predicted class.
        **options: How to read the data and run the model.

    Returns:
        Both fractions, with all layers masked at once, and the paths' widths.
    """
    if abstraction and alpha is not None:
        raise InputError(f"alpha must be None with an abstraction, which has its own, got {alpha}")
    with open_resumable_harness(model, data, options) as harness:
        if abstraction:
            reader, abstraction = abstraction.create_reader(harness), abstraction.to(harness.device)
        else:
            reader = PathReader(harness, options.get("layers"), 0.8 if alpha is None else alpha)
        layer_sizes = list(reader.layers.values())

        def mask_paths(batch: Batch) -> tuple[Tensor | None, dict[str, Tensor]]:
            path_batch = reader(batch.inputs, batch.positions)
            paths, predictions = path_batch.paths, path_batch.predictions
            is_matched = torch.ones_like(predictions, dtype=torch.bool)
            if abstraction:
                paths, is_matched = _find_abstract_paths(abstraction, path_batch)
            return batch.positions, {
                "is_matched": is_matched,
                "path": reader.predict(batch.inputs, ~paths) != predictions,
                "rest": reader.predict(batch.inputs, paths) != predictions,
                "sizes": torch.stack([layer.sum(1) for layer in paths.split(layer_sizes, 1)], 1),
            }

        table = RecordTable(harness.device, harness.source.size)
        parameters = {
            "layers": reader.layers,
            "alpha": float(reader.alpha),
            "abstractions": abstraction and fingerprint(abstraction.drop_members().to_tensors()),
        }
        for record in map_batches(harness, mask_paths, {"masking": table}, parameters):
            table.append(*record)
    records = table.pop_columns()
    is_matched = records["is_matched"]
    if not (count := int(is_matched.sum())):
        raise InputError("no input is predicted to be of a class that has an abstract path")
    path, rest = (int(records[name][is_matched].sum()) for name in ("path", "rest"))
    sizes = records["sizes"][is_matched].sum(0).tolist()
    widths = {
        name: path_size / layer_size / count
        for name, path_size, layer_size in zip(reader.layers, sizes, layer_sizes, strict=True)
    }
    notes = harness.notes | {"alpha": f"{reader.alpha:g}"}
    if abstraction:
        notes["beta"] = f"{abstraction.beta:g}"
    unmatched_count = len(is_matched) - count
    return Masking(
        path / count, rest / count, widths, count, unmatched_count, harness.skipped, notes
    )


def _find_abstract_paths(abstraction: Abstraction, batch: PathBatch) -> tuple[Tensor, Tensor]:
    """Return the abstract path of each input's nearest cluster, and whether its class has any."""
    clusters, paths = abstraction.get_clusters(batch.predictions), batch.paths.double()
    distances = torch.stack(
        [(abstraction.compute_centroids(c) - paths).square().sum(1) for c in clusters.T], 1
    )
    nearest = distances.masked_fill_(clusters < 0, torch.inf).argmin(1, keepdim=True)
    selected = clusters.gather(1, nearest)[:, 0]
    return abstraction.paths[selected], selected >= 0


def impartiality(predictions: Any, classes: int) -> float | None:
    """Compute -Σ q log q / log C, for the fraction q of predictions in each of C classes.

    Args:
        predictions: One class index per input.
        classes: The number of classes, C.

    Returns:
        0 if all predictions are equal, 1 if they are uniform, and None if there are none.
    """
    require_count("classes", classes, least=2)
    predictions = torch.as_tensor(predictions)
    is_valid = (predictions >= 0) & (predictions < classes) & (predictions == predictions.long())
    if predictions.ndim != 1 or not is_valid.all():
        raise InputError(f"predictions must be one class index per input, from 0 to {classes - 1}")
    if not len(predictions):
        return None
    counts = predictions.long().bincount(minlength=classes)
    entropy = float(torch.special.entr(counts.double() / len(predictions)).sum())
    return min(1.0, abs(entropy) / math.log(classes))


def output_impartiality(model: nn.Module, data: Any, **options: Unpack[Options]) -> float:
    """Compute the `impartiality` of a model's predictions.

    Args:
        model: A classifier.
        data: The inputs, in any form that `collect` takes.
        **options: How to read the data and run the model.

    Returns:
        0 if all predictions are equal, and 1 if they are uniform over the classes.
    """
    with open_resumable_harness(model, data, options) as harness:
        class_count = harness.require_classes("output_impartiality")
        reader = ActivationReader(harness, "channel", [], [])
        table = RecordTable(harness.device, harness.source.size)
        for batch in map_batches(harness, reader, {"predictions": table}):
            table.append(batch.positions, {"predictions": batch.predictions})
    return impartiality(table.pop_columns()["predictions"], class_count) or 0.0

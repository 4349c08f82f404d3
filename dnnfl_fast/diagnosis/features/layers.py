"""The features of a whole layer, which compare it with its neighbors and its peers."""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from statistics import median

import torch
from torch import Tensor
from torch.nn import functional as F

from dnnfl_fast.diagnosis.evidence import Evidence, LayerEvidence
from dnnfl_fast.diagnosis.features.units import compress

_PEER_COUNT = 3
"""The nearest layers with the same role in other blocks, which a layer is compared with."""
_NEIGHBOR_COUNT = 6
"""On either side, the layers that may share a layer's input or output channels."""
_CHANCE_Z_SCORE = 3


def compute_layer_features(evidence: Evidence) -> dict[str, dict[str, float]]:
    """Return the features of each layer as a whole."""
    names = [name for name, layer in evidence.items() if layer.is_layer]
    if not (layers := [evidence[name] for name in names]):
        return {}

    def tabulate(measure: Callable[[LayerEvidence], float]) -> Tensor:
        return torch.tensor([float(measure(layer)) for layer in layers], device="cpu")

    peers = _find_peers(names, layers)
    has_peers = torch.tensor([bool(each) for each in peers], device="cpu")
    is_plain = tabulate(lambda layer: not layer.drift).bool()
    is_first = _mark_first(torch.ones_like(is_plain))
    norms = tabulate(lambda layer: _log(float(layer.weights.norms.square().mean())) / 2)
    dispersions = tabulate(lambda layer: _log(layer.weights.dispersion))
    structure, sparsities = dispersions.clamp(min=0.1), tabulate(lambda each: each.weights.sparsity)
    links = torch.stack([_subtract_peers(each, peers) for each in _measure_links(layers)]).amin(0)
    contributions = tabulate(
        lambda e: e.sensitivity.compute_pooled_contribution() if e.sensitivity else 0
    )
    contributions = contributions.sign() * compress(contributions.abs())
    saturations = compress(tabulate(_measure_saturation) - 2)
    saturations[-1] = 0  # Class scores may share any offset.
    drifts = tabulate(lambda layer: layer.drift.layer_magnitude if layer.drift else 0)
    onsets = _measure_drift_onsets(layers)
    later_onsets = onsets * ~is_first
    alignments = tabulate(_measure_layer_alignment)
    # Gradients correlate where the next layer mixes channels, as no loss or depthwise kernel does.
    is_mixing = tabulate(lambda layer: len(layer.weights.column_norms) > 1).bool() & ~is_first
    alignments[~is_mixing.roll(-1)] = math.nan
    deficits = _measure_alignment_deficits(alignments)
    columns = {
        "misaligned outputs": deficits,
        "misaligned inputs": deficits.roll(1),
        "first misaligned outputs": deficits * is_first,
        "layer": torch.ones_like(norms),
        "normalized layer": ~is_plain,
        "no peers": ~has_peers,
        "peer norm": compress(_compare_with_peers(norms, peers).abs() - 2) * is_plain,
        "unstructured": (structure.median() / structure).log().clamp(min=0),
        "peer structure": compress(-_compare_with_peers(dispersions, peers) - 1),
        "unlinked": (-links - 0.3).clamp(min=0),
        "layer contribution": (-contributions).clamp(min=0),
        "peer contribution": compress(-_compare_with_peers(contributions, peers)),
        "saturated": saturations * _mark_first(saturations > saturations.max() / 2),
        "dead": _mark_first(tabulate(is_dead).bool()),
        "defaults": tabulate(lambda layer: _has_rare_defaults(layer, layers)),
        "sparse": (sparsities - sparsities.median()).clamp(min=0),
        "drift onset": _mark_first(later_onsets > max(2, float(later_onsets.max()) / 2)),
        "layer drift": compress(10 * drifts) * ~is_first,
        "first layer drift": compress(onsets - 1) * is_first,
    }
    table = {key: column.double().nan_to_num(0, 0, 0).tolist() for key, column in columns.items()}
    return {name: {key: table[key][i] for key in table} for i, name in enumerate(names)}


def _log(value: float) -> float:
    return math.log(max(value, 1e-12))


def _measure_layer_alignment(layer: LayerEvidence) -> float:
    """Return the median similarity of the units that vary; NaN if there are none."""
    alignment = layer.sensitivity and layer.sensitivity.alignment
    # A healthy residual branch can have no alignment at all.
    if not alignment or layer.is_bypassed:
        return math.nan
    return float(alignment.similarities[alignment.similarities != 0].median())


def _find_peers(names: Sequence[str], layers: Sequence[LayerEvidence]) -> list[list[int]]:
    roles = [
        (re.sub(r"\d+\.|^\d+$", "", name), layer.weights.shape)
        for name, layer in zip(names, layers, strict=True)
    ]
    peers = [
        sorted(
            (j for j, other in enumerate(roles) if other == role and j != i),
            key=lambda j: abs(j - i),
        )
        for i, role in enumerate(roles)
    ]
    return [each[:_PEER_COUNT] if len(each) > 1 else [] for each in peers]


def _subtract_peers(column: Tensor, peers: Sequence[Sequence[int]]) -> Tensor:
    """Return each value less its peers' median; NaN without peers.

    It is halved in the first and the last block, which differ from the others in a healthy model.
    """
    values = column.tolist()
    centers = [median(values[index] for index in each) if each else math.nan for each in peers]
    is_inner = [bool(each) and min(each) < index < max(each) for index, each in enumerate(peers)]
    return (column - column.new_tensor(centers)) * (1 + column.new_tensor(is_inner)) / 2


def _compare_with_peers(column: Tensor, peers: Sequence[Sequence[int]]) -> Tensor:
    """Return `_subtract_peers`, in units of the typical difference."""
    differences = _subtract_peers(column, peers)
    return (differences / (1.48 * differences.abs().nanmedian() + 0.02)).nan_to_num(0)


def _measure_links(layers: Sequence[LayerEvidence]) -> Tensor:
    """Return how well each layer's outputs and inputs agree with a neighbor's outputs and inputs.

    Layers that write or read the same channels agree on which of them are large, and on which are
    similar. A value is the logarithm of the best agreement's z-score.
    """
    profiles = [
        [
            (_center(norms.clamp(min=1e-12).log()), _center(similarities))
            for norms, similarities in zip((w.norms, w.column_norms), w.similarities, strict=True)
        ]
        for w in (layer.weights for layer in layers)
    ]

    def measure_link(index: int, side: int, other_side: int) -> float:
        start, own = max(0, index - _NEIGHBOR_COUNT), profiles[index][side]
        neighbors = profiles[start:index] + profiles[index + 1 : index + 1 + _NEIGHBOR_COUNT]
        z_scores = (
            math.hypot(*(float(a @ b) * math.sqrt(len(a)) for a, b in zip(own, other, strict=True)))
            for other in (pair[other_side] for pair in neighbors)
            if len(other[0]) == len(own[0])
        )
        return math.log(max([_CHANCE_Z_SCORE, *z_scores]))

    pairings = itertools.product(range(2), repeat=2)
    links = [[measure_link(index, *each) for index in range(len(layers))] for each in pairings]
    return torch.tensor(links, device="cpu")


def _center(values: Tensor) -> Tensor:
    return F.normalize(values - values.mean(), dim=0)


def _measure_saturation(layer: LayerEvidence) -> float:
    """Return the median ratio of the units' means to their standard deviations."""
    sensitivity = layer.sensitivity
    # A gate, as in squeeze-and-excitation, may rest near any value up to 1.
    if not sensitivity or sensitivity.mean.abs().median() <= 1:
        return 0.0
    return float((sensitivity.mean.abs() / sensitivity.std).nan_to_num(0, 1e3).median())


def is_dead(layer: LayerEvidence) -> bool:
    """Whether no unit's output varies by more than rounding."""
    sensitivity = layer.sensitivity
    return bool(sensitivity and (sensitivity.std <= 1e-3 * sensitivity.mean.abs()).all())


def _mark_first(flags: Tensor) -> Tensor:
    """Keep only the first true flag, since a fault also shows in the layers after it."""
    return flags & (flags.cumsum(0) == 1)


def _has_rare_defaults(layer: LayerEvidence, layers: Sequence[LayerEvidence]) -> bool:
    """Whether one of its tensors is still an initial constant, which most layers' is not."""
    return any(
        is_default
        and median(o.weights.default_roles[role] for o in layers if role in o.weights.default_roles)
        < 1
        for role, is_default in layer.weights.default_roles.items()
    )


def _measure_drift_onsets(layers: Sequence[LayerEvidence]) -> Tensor:
    """Return each layer's drift over that of the four before it; the first's, over the median."""
    drifts = {index: layer.drift for index, layer in enumerate(layers) if layer.drift}
    magnitudes, onsets = [drift.layer_magnitude for drift in drifts.values()], [0.0] * len(layers)
    for rank, (index, drift) in enumerate(drifts.items()):
        baseline = max(magnitudes[max(0, rank - 4) : rank] or [median(magnitudes)])
        onsets[index] = magnitudes[rank] / (baseline + drift.sampling_error)
    return torch.tensor(onsets, device="cpu")


def _measure_alignment_deficits(alignments: Tensor) -> Tensor:
    """Return 1 for a layer without alignment beside aligned ones, and 0 with a third of theirs.

    A fault causes that in one or two layers. More indicate that it is normal for the model.
    """
    levels = F.max_pool1d(alignments.nan_to_num(0)[None], 5, 1, 2)[0]
    deficits = (1 - 3 * alignments / levels).clamp(0, 1).nan_to_num(0) * (levels > 0.3)
    return deficits / (deficits.sum() / 2).clamp(min=1) ** 2

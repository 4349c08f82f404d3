"""Turning the detectors' measurements into features that are comparable between models.

A unit is compared with the other units of its layer, and a layer with its peers. Each feature
grows with suspicion, and heavy tails are compressed by a logarithm.
"""

import torch
from torch import Tensor

from dnnfl_fast.diagnosis.evidence import Evidence
from dnnfl_fast.diagnosis.features.layers import compute_layer_features
from dnnfl_fast.diagnosis.features.units import compute_unit_features
from dnnfl_fast.diagnosis.findings import UnitId

_DRIFT = "Its outputs no longer have the mean and variance that its normalization stored"
_SHIFT = "The next layer's means have shifted along its column of weights"
_OUTLIER = "The magnitude of its weights is an outlier in its layer"
_HARM = "Its variation works against the expected outputs"
_UNUSED = "The later layers use its channels as if they held something else"
_ONSET = "Drift from the running statistics begins across this layer"
DESCRIPTIONS = {
    **dict.fromkeys(("drift", "mean drift", "drift magnitude", "scaled", "atypical drift"), _DRIFT),
    **dict.fromkeys(("shift", "absolute shift"), _SHIFT),
    **dict.fromkeys(("outlier", "large norm", "small norm"), _OUTLIER),
    **dict.fromkeys(("contribution", "layer contribution"), _HARM),
    **dict.fromkeys(("drift onset", "layer drift"), _ONSET),
    **dict.fromkeys(("misaligned outputs", "first misaligned outputs"), _UNUSED),
    "swap": "The next layer's means have shifted as if it were swapped with another channel",
    "negation": "The next layer's means have shifted as if it were negated",
    "atypical": "Its weights lack the structure that the layer's other units share",
    "misaligned": "The later layers use it as if it computed something else",
    "misaligned inputs": "It uses its input channels as if they held something else",
    "constant": "Its output does not depend on the input",
    "score test": "Another gain or offset for it would lower the loss",
    "gain": "Scaling it down would lower the loss",
    "peer contribution": "It helps less than the same layer in the other blocks",
    "high mean": "Its mean is high for its variation",
    "peer norm": "The magnitude of its weights is unlike that in the other blocks",
    "unstructured": "Its weights have no more structure than random values",
    "peer structure": "Its weights have less structure than those in the other blocks",
    "unlinked": "It disagrees with its neighbors about which channels are large or similar",
    "saturated": "Most of its outputs barely vary around their means",
    "dead": "None of its outputs depends on the input",
    "defaults": "It still has initial constants that the other layers have lost in training",
    "sparse": "Far more of its weights are zero than in the other layers",
    "first layer drift": "It drifts far more than later layers: either it or the data has changed",
}
"""What a large value means, for the features that are signs of a fault."""
INDIRECT_FEATURES = ("shift", "absolute shift", "swap", "negation", "misaligned")
"""These show how later layers respond to a unit. Other data causes such outliers too."""


def compute_features(evidence: Evidence) -> tuple[list[UnitId], dict[str, Tensor]]:
    """Return every unit and layer, and each feature's value for them; 0 where it does not apply."""
    unit_features, layer_features = (
        compute_unit_features(evidence),
        compute_layer_features(evidence),
    )
    locations: list[UnitId] = [(name, ()) for name in layer_features]
    columns: dict[str, Tensor] = {}
    size = len(locations) + sum(len(layer.gains) for layer in evidence.values())

    def get_column(key: str) -> Tensor:
        if key not in columns:
            columns[key] = torch.zeros(size, dtype=torch.float64, device="cpu")
        return columns[key]

    for index, values in enumerate(layer_features.values()):
        for key, value in values.items():
            get_column(key)[index] = value
    for name, features in unit_features.items():
        start = len(locations)
        locations += [(name, (unit,)) for unit in range(len(evidence[name].gains))]
        for key, column in features.items():
            get_column(key)[start : len(locations)] = column
    return locations, columns

"""Fitted constants. `python -m benchmarks.calibration` writes this file.

They come from 465 faulty and 113 healthy models.
"""

COEFFICIENTS = {
    "absolute shift": 1.94,
    "aligned": -0.37,
    "atypical": 1.49,
    "atypical drift": 1.30,
    "constant": 8.34,
    "contribution": 0.57,
    "dead": 8.49,
    "defaults": 5.81,
    "drift": 0.65,
    "drift magnitude": 1.80,
    "drift onset": 2.42,
    "first layer drift": 0.80,
    "first misaligned outputs": 3.04,
    "gain": 0.40,
    "high mean": 0.99,
    "large norm": 1.23,
    "layer": -2.41,
    "layer contribution": 1.18,
    "layer drift": 1.21,
    "layer size": -0.62,
    "mean drift": 0.82,
    "misaligned": 1.56,
    "misaligned inputs": 6.35,
    "misaligned outputs": 3.17,
    "negation": 1.38,
    "no peers": 1.42,
    "normalized layer": -0.40,
    "other group": -1.80,
    "outlier": 2.56,
    "peer contribution": 1.52,
    "peer norm": 4.60,
    "peer structure": 0.38,
    "saturated": 2.01,
    "scaled": 1.92,
    "score test": 0.86,
    "shift": 4.08,
    "small norm": 1.17,
    "sparse": 10.63,
    "swap": 3.48,
    "unit": -2.70,
    "unlinked": 3.25,
    "unstructured": 0.70,
}
"""The weight of each feature in a component's log-odds of being the fault."""
MAX_HEALTHY_PROBABILITY = 0.905
"""The largest probability of a fault that a healthy model gets."""
MAX_HEALTHY_DRIFT = 0.14
"""The largest median drift of a healthy model's normalizations, on shifted data too."""

"""The experiment of the Deep-SBFL paper (Li et al., 2023), as its tables 5 and 6 give it."""

from dnnfl_fast.diagnosis.deep_sbfl import BACKWARD, FORWARD

DEPTHS = (1, 5, 10, 50, 100)
"""The n of E_inspect@n."""

CANDIDATES = {
    "SCALE1": (200, 100, 100),
    "SWAP2": (200, 100, 0),
    "NEB": (200, 100, 10),
    "NAI": (200, 100, 10),
    "NS": (200, 100, 45),
}
"""The paper's 1,665 mutants by operator and layer. Input-layer mutants count as layer 1's."""

KEPT = {"SCALE1": 3, "SWAP2": 1, "NEB": 18, "NAI": 127, "NS": 83}
"""The number of mutants that the paper keeps, by operator."""

E_INSPECT = {
    FORWARD: {
        "SCALE1": (0, 0, 2, 2, 3),
        "SWAP2": (1, 1, 1, 1, 1),
        "NEB": (0, 0, 0, 0, 0),
        "NAI": (86, 100, 102, 103, 106),
        "NS": (29, 35, 46, 66, 67),
    },
    BACKWARD: {
        "SCALE1": (0, 0, 0, 3, 3),
        "SWAP2": (0, 0, 1, 1, 1),
        "NEB": (0, 0, 0, 0, 0),
        "NAI": (2, 2, 4, 10, 22),
        "NS": (8, 11, 20, 53, 56),
    },
}
"""E_inspect at each of `DEPTHS`, with the original's predictions as the oracle."""

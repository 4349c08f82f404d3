"""Telling a fault from a part of the data that is shifted, such as underexposed images.

An edit of a healthy unit can help such inputs. Undoing a fault helps the other inputs too.
"""

import torch
from torch import Tensor

from dnnfl_fast.diagnosis.cases import Cases
from dnnfl_fast.trees import get_tensors

_FRACTIONS = {"eighth": 1 / 8, "quarter": 1 / 4, "half": 1 / 2}
_MAX_REMAINING_GAIN = 0.1
"""The fraction of a gain that the inputs outside a subpopulation may have."""


def find_subpopulation(parts: list[Cases], gains: Tensor) -> str:
    """Describe the inputs that have nearly all of `gains`, if a statistic of their values does.

    Args:
        parts: The cases that `gains` belong to, in order.
        gains: An intervention's decrease in loss on each input. Their sum must be positive.

    Returns:
        Text such as "the eighth of the inputs with the lowest mean"; empty if there are none.
    """
    columns = [_compute_statistics(part) for part in parts]
    classes = [part.classes.cpu() for part in parts if part.classes is not None]
    for size, fraction in _FRACTIONS.items():
        count = round(fraction * len(gains))
        for name in columns[0]:
            values = torch.cat([each[name] for each in columns])
            order = (_center_by_class(values, torch.cat(classes)) if classes else values).argsort()
            for side, rows in (("lowest", order), ("highest", order.flip(0))):
                if gains[rows[count:]].sum() < _MAX_REMAINING_GAIN * gains.sum():
                    return f"the {size} of the inputs with the {side} {name}"
    return ""


def _compute_statistics(cases: Cases) -> dict[str, Tensor]:
    """Return statistics of each image or signal. Token ids and rows of a table have none."""
    signals = (t for t in get_tensors(cases.inputs) if t.is_floating_point() and t.ndim > 2)
    if (inputs := next(signals, None)) is None:
        return {}
    # In chunks, since the differences are as large as the inputs.
    chunks = inputs.float().split(64)
    std, mean = map(
        torch.cat,
        zip(*(torch.std_mean(c.flatten(1), 1, correction=0) for c in chunks), strict=True),
    )
    steps = torch.cat([chunk.diff().flatten(1).norm(dim=1) for chunk in chunks])
    statistics = {"mean": mean, "contrast": std, "sharpness": (steps / std).nan_to_num(0, 0, 0)}
    return {name: values.cpu() for name, values in statistics.items()}


def _center_by_class(values: Tensor, classes: Tensor) -> Tensor:
    """Subtract the mean of the class's other inputs, so that no class counts as shifted."""
    values = values - values.mean()
    others = classes.bincount(values)[classes] - values
    return values - others / classes.bincount()[classes]

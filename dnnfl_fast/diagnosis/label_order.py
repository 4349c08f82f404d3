"""Candidates for labels that number the classes differently from the model.

An order is a tensor that holds the label of each output.
"""

from collections import Counter
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from dnnfl_fast.diagnosis.cases import Cases
from dnnfl_fast.diagnosis.competition import Candidate
from dnnfl_fast.graph.units import units_of
from dnnfl_fast.harness import Harness
from dnnfl_fast.runtime import Edit
from dnnfl_fast.tasks import Classification
from dnnfl_fast.trees import Tensors, map_tensors

_MAX_LISTED_PAIRS = 10
# A class with this many inputs must pass on at least one in so many.
_MIN_CLASS_SIZE = 10


def list_order_candidates(harness: Harness, cases: Cases) -> list[Candidate]:
    """List the class order that fixes most of `cases`, if any fixes more than it breaks."""
    if cases.classes is None:
        return []
    fitted = _fit_order(cases)
    orders = {name: each.to(fitted.device) for name, each in _list_orders(len(fitted)).items()}
    orders[_format_order(fitted)] = fitted
    predicted = cases.require_classes()[0].argmax(1)
    pass_count = int((predicted == cases.classes).sum())
    gains = {n: int((o[predicted] == cases.classes).sum()) - pass_count for n, o in orders.items()}
    if (best := max(gains.values())) <= 0:
        return []
    # A fitted order also gains by chance, so a common order that comes close is preferred.
    name = next(name for name in gains if gains[name] >= 0.9 * best)
    moved = _list_moved_outputs(order := orders[name])
    if not _restores_classes(cases, order):
        return []
    name = f"classes {moved[0]} and {moved[1]} are swapped" if len(moved) == 2 else name
    candidate = Candidate(
        "labels",
        "renumbering",
        convert_outputs=partial(_reorder_scores, order),
        verdict="labels",
        cause=f"The labels are in another order than the model's outputs: {name}",
        # Two of a thousand classes are a small part of the loss.
        min_gain=0,
        needs_general_gain=False,
    )
    layers = units_of(harness.model, harness.trace).values()
    last = max(layers, key=lambda layer: layer.nodes[-1], default=None)
    if len(moved) == 2 and last and last.channels == len(order):
        # Swapping these two units has the same effect as swapping the labels.
        rows = {role: tensor[moved[::-1]] for role, tensor in last.tensors.items()}
        locations = tuple((last.name, (unit,)) for unit in moved)
        candidate = replace(candidate, locations=locations, edit=Edit.of(last, moved, **rows))
    return [candidate]


def _reorder_scores(order: Tensor, outputs: Tensors) -> Tensors:
    shape = Classification().get_scores(outputs).shape
    return map_tensors(lambda t: t[:, order.argsort()] if t.shape == shape else t, outputs)


def _list_orders(class_count: int) -> dict[str, Tensor]:
    """Return the orders that common mistakes produce, by description."""
    numeric = torch.arange(class_count)
    lexicographic = torch.tensor(sorted(range(class_count), key=str))
    return {
        "each label is one more than the model's class": numeric.roll(-1),
        "each label is one less than the model's class": numeric.roll(1),
        "the model's classes are numbers sorted as text (0, 1, 10, ...)": lexicographic,
        "the labels are numbers sorted as text (0, 1, 10, ...)": lexicographic.argsort(),
    }


def _fit_order(cases: Cases) -> Tensor:
    """Match outputs to labels greedily by frequency. A pair seen once may be an ordinary error."""
    scores, classes = cases.require_classes()
    outputs = range(scores.shape[1])
    counts = Counter(zip(scores.argmax(1).tolist(), classes.tolist(), strict=True))
    pairs = [pair for pair in counts if counts[pair] > 1 or pair[0] == pair[1]]
    pairs.sort(key=lambda pair: (-counts[pair], pair[0] != pair[1]))
    order: dict[int, int] = {}
    unmatched = set(outputs)
    for output, label in [*pairs, *zip(outputs, outputs, strict=True)]:
        if output not in order and label in unmatched:
            order[output] = label
            unmatched.remove(label)
    remaining = iter(sorted(unmatched))
    labels = [order[output] if output in order else next(remaining) for output in outputs]
    return torch.tensor(labels, device=scores.device)


def _restores_classes(cases: Cases, order: Tensor) -> bool:
    """Whether `order` makes the classes that it moves pass, as a rule and nearly all of them.

    Renumbering a damaged model, which predicts only a few classes, can help only that many.
    """
    scores, classes = cases.require_classes()
    is_moved = (order != torch.arange(len(order), device=order.device))[classes]
    is_passing = order[scores.argmax(1)] == classes
    counts, pass_counts = (
        classes[rows].bincount(minlength=len(order)) for rows in (is_moved, is_moved & is_passing)
    )
    is_lost = (counts >= _MIN_CLASS_SIZE) & (pass_counts < counts / _MIN_CLASS_SIZE)
    is_typical = 2 * is_passing[is_moved].float().mean() >= is_passing.float().mean()
    is_general = 2 * (pass_counts > 0).sum() > (counts > 0).sum()
    return bool(is_typical and is_general and not is_lost.any())


def _list_moved_outputs(order: Tensor) -> list[int]:
    return [output for output, label in enumerate(order.tolist()) if output != label]


def _format_order(order: Tensor) -> str:
    moved = _list_moved_outputs(order)
    pairs = ", ".join(f"{output}→{int(order[output])}" for output in moved[:_MAX_LISTED_PAIRS])
    omitted = len(moved) - _MAX_LISTED_PAIRS
    return f"from output to label, {pairs}" + (f" and {omitted} more" if omitted > 0 else "")

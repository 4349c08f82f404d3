"""Symptoms of the whole model, which no healthy model shows, whatever their location."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from dnnfl_fast.diagnosis.cases import Cases
from dnnfl_fast.diagnosis.evidence import Evidence
from dnnfl_fast.diagnosis.features import DESCRIPTIONS
from dnnfl_fast.diagnosis.features.layers import is_dead
from dnnfl_fast.diagnosis.findings import UnitId
from dnnfl_fast.diagnosis.nomination import MIN_INPUT_COUNT
from dnnfl_fast.diagnosis.transformations import find_initializer
from dnnfl_fast.diagnosis.units import is_weighted_layer
from dnnfl_fast.graph.units import UnitGroup
from dnnfl_fast.oracles import Labels
from dnnfl_fast.significance import SIGNIFICANCE_LEVEL, is_significant
from dnnfl_fast.trees import get_tensors

CHANCE_LEVEL = "The model is at chance level."


@dataclass(frozen=True)
class Symptom:
    description: str
    """A sentence without its period."""
    locations: tuple[UnitId, ...] = ()
    """The layers in which it begins, if that is known."""
    evidence: str = ""
    """What those layers show."""


def find_symptom(
    cases: Cases, groups: Mapping[str, UnitGroup], evidence: Evidence
) -> Symptom | None:
    """Return the most specific symptom: initial weights, constant outputs or missing classes."""
    if len(cases) < MIN_INPUT_COUNT:
        return None
    dead = next((name for name, layer in evidence.items() if is_dead(layer)), None)
    initial = _find_initial_weights(groups) if is_at_chance_level(cases) else None
    # A dead layer explains the chance level better than a few layers that were hardly trained.
    if initial and (
        not dead or len(initial.locations) == sum(map(is_weighted_layer, groups.values()))
    ):
        return initial
    outputs, inputs = get_tensors(cases.outputs), get_tensors(cases.inputs)
    if all((t == t[:1]).all() for t in outputs) and not all((t == t[:1]).all() for t in inputs):
        symptom: Symptom | None = Symptom("The model's outputs are the same for every input")
    else:
        symptom = None if cases.classes is None else _find_missing_classes(cases)
    if symptom and dead:
        return replace(symptom, locations=((dead, ()),), evidence=DESCRIPTIONS["dead"])
    return symptom or initial


def is_at_chance_level(cases: Cases) -> bool:
    """Whether the outputs pass no more often against their own labels than against others'.

    Where most inputs pass even then, as with one dominant class, that shows nothing.
    """
    if not isinstance(cases.oracle, Labels) or len(cases) < MIN_INPUT_COUNT:
        return False
    failures = cases.find_failures().float()
    if failures.mean() < 1 / 3:
        return False
    # The sample is in random order, so a rotation pairs outputs and labels at random.
    targets = cases.get_targets(torch.arange(len(cases)).roll(1))
    rotated = Cases(cases.inputs, cases.outputs, targets, cases.oracle)
    losses = rotated.compute_losses().float() - cases.compute_losses().float()
    gains = rotated.find_failures().float() - failures
    return not is_significant(gains) and not is_significant(losses.nan_to_num(0).sign())


def _find_initial_weights(groups: Mapping[str, UnitGroup]) -> Symptom | None:
    layers = {name: group for name, group in groups.items() if is_weighted_layer(group)}
    initial = [name for name, group in layers.items() if find_initializer(group.get_rows("weight"))]
    if not initial:
        return None
    # A briefly trained layer looks initial too, so the whole model needs nearly all of them.
    if len(initial) >= 0.8 * len(layers):
        description = (
            f"The weights of {len(initial)} of {len(layers)} layers look freshly initialized, and "
            "the model is at chance level: it is untrained, or its checkpoint was not loaded"
        )
    else:
        description = (
            f"The model is at chance level, and the weights of {', '.join(initial[:3])} look "
            "freshly initialized, as if they were not loaded"
        )
    return Symptom(
        description, tuple((name, ()) for name in initial), "Its weights look freshly initialized"
    )


def _find_missing_classes(cases: Cases) -> Symptom | None:
    """Find the classes that are never predicted, although so many inputs have them."""
    scores, classes = cases.require_classes()
    predicted, label_counts = scores.argmax(1), classes.bincount(minlength=scores.shape[1])
    is_missing = predicted.bincount(minlength=scores.shape[1]) == 0
    # A class may be predicted at a quarter of its frequency, as a rare or hard one is.
    limit = -4 * torch.tensor(SIGNIFICANCE_LEVEL / scores.shape[1]).log()
    if len(predicted.unique()) == 1 and label_counts[is_missing].sum() >= len(cases) / 3:
        return Symptom(f"The model predicts class {int(predicted[0])} for every input")
    missing = (is_missing & (label_counts >= float(limit))).nonzero()[:, 0].tolist()
    if not missing:
        return None
    omitted = f" and {len(missing) - 5} more" if len(missing) > 5 else ""
    names = ", ".join(map(str, missing[:5])) + omitted
    count = int(label_counts[missing].sum())
    return Symptom(f"The model never predicts class {names}, which {count:,} sampled inputs have")

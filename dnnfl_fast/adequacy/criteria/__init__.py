"""The coverage criteria. A new one is a subclass of `Criterion` and an entry in CRITERIA."""

import contextlib
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from dnnfl_fast.adequacy.criteria.criterion import (
    BoundCriterion,
    Criterion,
    CriterionContext,
    ItemSpace,
)
from dnnfl_fast.adequacy.criteria.neuron import KMNC, NBC, NC, SNAC, TKNC
from dnnfl_fast.adequacy.criteria.path import ANPC, SNPC
from dnnfl_fast.adequacy.criteria.surprise import DSC, LSC
from dnnfl_fast.errors import InputError, make_unknown_name_error

__all__ = [
    "ANPC",
    "CRITERIA",
    "DSC",
    "KMNC",
    "LSC",
    "NBC",
    "NC",
    "SNAC",
    "SNPC",
    "TKNC",
    "BoundCriterion",
    "Criteria",
    "Criterion",
    "CriterionContext",
    "ItemSpace",
    "parse_criterion",
    "select_criteria",
]

CRITERIA: dict[str, type[Criterion]] = {
    cls.key: cls for cls in (NC, KMNC, NBC, SNAC, TKNC, LSC, DSC, SNPC, ANPC)
}
Criteria = str | Criterion | Sequence[str | Criterion]


def select_criteria(criteria: Criteria | None, has_training_data: bool) -> list[Criterion]:
    """Parse `criteria`. None selects the neuron criteria that the available data allows."""
    if criteria is None:
        defaults = NC(), KMNC(), NBC(), SNAC(), TKNC()
        return [each for each in defaults if has_training_data or not each.profile_part]
    items = criteria if isinstance(criteria, list | tuple) else [criteria]
    if not items:
        raise InputError("criteria is empty")
    return list(dict.fromkeys(map(parse_criterion, items)))


def parse_criterion(text: object) -> Criterion:
    """Parse a name such as "kmnc", "kmnc:100" or "nc:0.5,scaling=minmax"."""
    if isinstance(text, Criterion):
        return text
    if not isinstance(text, str):
        raise InputError(f"a criterion must be a name or a Criterion, got {text!r:.60}")
    key, _, assignments = text.strip().lower().partition(":")
    if key not in CRITERIA:
        raise make_unknown_name_error("criterion", key, CRITERIA)
    names = [field.name for field in fields(CRITERIA[key])]
    parameters: dict[str, Any] = {}
    for assignment in assignments.split(",") if assignments else ():
        name, _, value = (word.strip() for word in assignment.rpartition("="))
        name = name or names[0]
        if name not in names:
            raise make_unknown_name_error(f"parameter of {key}", name, names)
        if name in parameters:
            raise InputError(f"{text!r} sets {name} twice; the parameters are {', '.join(names)}")
        parameters[name] = _parse_value(value)
    return CRITERIA[key](**parameters)


def _parse_value(text: str) -> object:
    if "/" in text:
        return tuple(map(_parse_value, text.split("/")))
    for number_type in (int, float):
        with contextlib.suppress(ValueError):
            return number_type(text)
    return text

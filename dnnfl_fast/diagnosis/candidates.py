"""Nominating candidates in the model: edits of units, of single layers, and of all layers."""

import itertools
import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from dnnfl_fast.diagnosis import calibration, edits
from dnnfl_fast.diagnosis.competition import Candidate
from dnnfl_fast.diagnosis.findings import UnitId, format_location
from dnnfl_fast.diagnosis.nomination import Nomination
from dnnfl_fast.diagnosis.transformations import (
    Transformation,
    create_scaling,
    has_default_values,
    list_transformations,
)
from dnnfl_fast.graph import Graph
from dnnfl_fast.graph.units import UnitGroup
from dnnfl_fast.runtime import Edit, TensorEdit

STATISTICS = "statistics"
"""The kind of the candidate that re-estimates every normalization's statistics."""
FIRST_LAYER = "first layer"
"""The kind of the candidates that equal a change to the inputs' contrast or brightness."""
# Shifted data, and dropout before a normalization, also leave statistics that do not fit.
_MIN_STATISTICS_GAIN = 1 / 3
_NEGATION = create_scaling(-1).name
_SCALINGS = [create_scaling(factor) for factor in (0.25, 0.5, 2, 4)]


@dataclass(frozen=True, eq=False)
class CandidateFactory:
    """Lists the edits that `nomination` suggests for the groups in `requested`."""

    graph: Graph
    groups: Mapping[str, UnitGroup]
    requested: Collection[str]
    nomination: Nomination
    breadth: int
    """The number of units, and of layers, to try edits on."""

    def list_candidates(self) -> list[Candidate]:
        candidates = (
            *self._generate_unit_candidates(),
            *self._generate_layer_candidates(),
            *self._generate_model_candidates(),
        )
        get_probability = self.nomination.get_probability
        return [replace(c, probability=get_probability(c.locations[0])) for c in candidates]

    def _generate_unit_candidates(self) -> Iterator[Candidate]:
        ranked = self.nomination.list_top(self.requested, 4 * self.breadth, are_units=True)
        plans: dict[tuple[str, str, tuple[int, ...]], str] = {}
        for name, (unit,) in ranked[: self.breadth]:
            plans |= {(action, name, (unit,)): "" for action in edits.UNIT_ACTIONS}
            # A swap damages both units, so the other one is a suspect too.
            partners = [index[0] for other, index in ranked if other == name and index != (unit,)]
            for partner in partners[:2] + self.nomination.evidence[name].list_swap_partners(unit):
                plans[edits.SWAP, name, tuple(sorted({unit, partner}))] = ""
            for title, units in (subgroups := self.groups[name].subgroups).items():
                if title.startswith("head ") and unit in units:
                    # In a packed projection, only the head's queries, keys or values.
                    parts = (rows for key, rows in subgroups.items() if not key.startswith("head "))
                    operand = next((rows for rows in parts if unit in rows), units)
                    units = tuple(sorted({*units} & {*operand}))
                    plans |= {
                        (action, name, units): title for action in (edits.ZERO, edits.RESCALE)
                    }
        for (action, name, units), title in plans.items():
            if edit := self._create_edit(action, name, units):
                locations = self._sort_locations([(name, (unit,)) for unit in units])
                cause = f"The fault is in {title} of {name}" if title else ""
                if action == edits.SWAP:
                    cause = f"Channels {units[0]} and {units[1]} of {name} are swapped"
                has_evidence = self.nomination.points_at(locations)
                controls = partial(self._list_unit_controls, action, name, units)
                yield Candidate(
                    "channel",
                    action,
                    locations,
                    edit,
                    cause=cause,
                    has_evidence=has_evidence,
                    list_controls=controls,
                )

    def _generate_layer_candidates(self) -> Iterator[Candidate]:
        """An edit that is no exact inverse also helps in a faulty layer's neighbors.

        So it confirms only a layer that the evidence points at, and never the first.
        """
        nomination, first = self.nomination, next(iter(self.groups))
        top = [name for name, _ in nomination.list_top(self.requested, self.breadth, False)]
        is_unit_certain = nomination.points_at(nomination.list_top(self.requested, 1, True))
        for name in dict.fromkeys([*top, first] if first in self.requested else top):
            group, evidence = self.groups[name], nomination.evidence[name]
            has_evidence = nomination.points_at([(name, ())]) and not is_unit_certain
            base = Candidate("layer", "", ((name, ()),), has_evidence=has_evidence)
            for step in self._list_exact_transformations(group) if name in top else ():
                # Negating a layer also mitigates a fault in the one before it.
                is_uncertain = step.name == _NEGATION and not has_evidence
                verdict = "anomalous" if is_uncertain else "localized"
                yield self._add_inverse(replace(base, verdict=verdict), [(step, group)])
            if name == first:
                verdict = "anomalous" if nomination.is_anomalous else "unlocalized"
                base = replace(base, kind=FIRST_LAYER, verdict=verdict, has_evidence=False)
            elif nomination.excess_odds <= 1 or is_unit_certain or name not in top[:2]:
                continue
            elif not has_evidence:
                base = replace(base, verdict="anomalous")
            if evidence.is_layer and not evidence.drift:
                yield from (self._add_inverse(base, [(step, group)]) for step in _SCALINGS)
            for action in [edits.REESTIMATE] if name == first else edits.LAYER_ACTIONS:
                if edit := self._create_edit(action, name, range(group.channels)):
                    is_refit = action == edits.REESTIMATE and not has_default_values(group)
                    yield replace(
                        base,
                        action=action,
                        edit=edit,
                        min_gain=_MIN_STATISTICS_GAIN if is_refit and name != first else None,
                        list_controls=partial(self._list_layer_controls, action, name),
                    )

    def _generate_model_candidates(self) -> Iterator[Candidate]:
        """A faulty conversion repeats in every layer of a kind."""
        groups = [group for name, group in self.groups.items() if name in self.requested]
        by_name: dict[str, list[tuple[Transformation, UnitGroup]]] = {}
        for group in groups:
            for step in self._list_exact_transformations(group):
                by_name.setdefault(step.name, []).append((step, group))
        # These two are more often the inputs' fault, and a factor in single layers.
        by_name = {k: v for k, v in by_name.items() if "BGR" not in k and "multiplied" not in k}
        for steps in by_name.values():
            locations = self._sort_locations([(group.name, ()) for _, group in steps])
            yield self._add_inverse(Candidate("model", "", locations), steps)
        if statistics := self._create_statistics_candidate(groups):
            yield statistics

    def _create_statistics_candidate(self, groups: Sequence[UnitGroup]) -> Candidate | None:
        evidence = self.nomination.evidence
        drifts = {group.name: drift for group in groups if (drift := evidence[group.name].drift)}
        if len(drifts) < 2:
            return None
        values = {
            self.groups[name].keys[role]: new
            for name, drift in drifts.items()
            for role, new in (("mean", drift.mean), ("variance", drift.variance))
        }
        default_count = sum(has_default_values(self.groups[name]) for name in drifts)
        is_default = 2 * default_count > len(drifts)
        is_stale = is_default or self.nomination.has_stale_statistics
        state = "are still 0 and 1" if is_default else "do not match their inputs"
        limit = calibration.MAX_HEALTHY_DRIFT if is_stale else 0
        stale = [(name, ()) for name, drift in drifts.items() if drift.layer_magnitude >= limit]
        count = default_count if is_default else len(stale)
        return Candidate(
            STATISTICS,
            "re-estimating all statistics",
            self._sort_locations(stale or [(name, ()) for name in drifts]),
            TensorEdit(values),
            verdict="localized" if is_stale else "unlocalized",
            cause=f"The running statistics of {count} batch normalizations {state}",
            has_evidence=is_default,
            min_gain=_MIN_STATISTICS_GAIN if is_stale and not is_default else None,
        )

    def _list_exact_transformations(self, group: UnitGroup) -> list[Transformation]:
        scalings = {step.name for step in _SCALINGS}
        is_first = group.name == next(iter(self.groups))
        return [
            step
            for step in list_transformations(group, self.graph)
            if step.name not in scalings and not (is_first and "BGR" in step.name)
        ]

    def _add_inverse(
        self, base: Candidate, steps: Sequence[tuple[Transformation, UnitGroup]]
    ) -> Candidate:
        location = format_location(*base.locations[0])
        others = f" and {len(steps) - 1} more layers" if len(steps) > 1 else ""
        step = steps[0][0]
        # A factor from a coarse grid is no exact inverse.
        cause = f"In {location}{others}, {step.name}"
        if step in _SCALINGS:
            cause = ""
            action = f"multiplying its weights by {float(step.invert(torch.ones(()))):g}"
        else:
            action = "undoing that"
        return replace(base, action=action, edit=edits.InverseEdit(steps), cause=cause)

    def _create_edit(self, action: str, name: str, units: Sequence[int]) -> Edit | None:
        return edits.create_edit(action, self.groups[name], self.nomination.evidence[name], units)

    def _sort_locations(self, locations: Sequence[UnitId]) -> tuple[UnitId, ...]:
        return tuple(sorted(locations, key=self.nomination.get_probability, reverse=True))

    def _list_unit_controls(self, action: str, name: str, units: Sequence[int]) -> list[Edit]:
        others = [unit for unit in range(self.groups[name].channels) if unit not in units]
        random.Random(0).shuffle(others)
        batches = itertools.islice(itertools.batched(others, len(units)), self._control_count)
        controls = (self._create_edit(action, name, b) for b in batches if len(b) == len(units))
        return list(filter(None, controls))

    def _list_layer_controls(self, action: str, name: str) -> list[Edit]:
        others = [
            n for n, layer in self.nomination.evidence.items() if layer.is_layer and n != name
        ]
        random.Random(0).shuffle(others)
        controls = (self._create_edit(action, n, range(self.groups[n].channels)) for n in others)
        return list(itertools.islice(filter(None, controls), self._control_count))

    @property
    def _control_count(self) -> int:
        return max(1, self.breadth // 3)

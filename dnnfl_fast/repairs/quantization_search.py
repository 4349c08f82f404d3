"""Selecting, among plans of growing size, the first that meets the target."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dnnfl_fast.diagnosis.cases import Cases, convert_to_class_tests, run_batched
from dnnfl_fast.harness import Harness
from dnnfl_fast.quantization import Plan
from dnnfl_fast.significance import is_significant
from dnnfl_fast.tasks import Classification
from dnnfl_fast.trees import Tensors

_SEARCH_PRECISION = 1.05
"""The search stops within this factor of the fewest steps."""
_AIMED_SHARE, _ACCEPTED_SHARE = 0.9, 0.8
"""It aims at the first share of the allowed drop, and also stops at a drop above the second."""
_MAX_PREDICTION_COUNT = 4
_ESCALATION_FACTOR = 0.6
"""After a miss on held-out inputs, the next plan leaves at most this share of the effects."""
_MAX_LINEAR_DROP = 0.2
_ERROR_FACTORS = (1, -1, 2, -2)
"""A larger factor brings third classes into play, and overstates the rate."""


class PlanTester:
    """Runs plans on one set of cases, in the format's own runtime."""

    def __init__(
        self,
        harness: Harness,
        cases: Cases,
        plans: Sequence[Plan],
        run: Callable[[Plan, Tensors], Tensors],
    ) -> None:
        """`run` returns the outputs of the model with one of `plans` applied."""
        assert harness.reference
        uses_labels, targets = cases.oracle is not harness.reference, cases.targets
        if harness.options.get("tolerance") is None:
            cases = convert_to_class_tests(harness, cases)
        self._cases, self.plans, self._run = cases, plans, run
        self.metric = "accuracy" if uses_labels and cases.classes is not None else "pass rate"
        if not uses_labels and getattr(cases.oracle, "tolerance", None) is None:
            self.metric = "agreement"
        self.failures: dict[int, Tensor] = {}
        """By the index of each plan that has run."""
        self._estimates: dict[int, Tensor] = {}
        self.reference_failures = torch.zeros_like(cases.find_failures())
        self._reference_scores = None
        if uses_labels:
            outputs = run_batched(harness, harness.reference.run, cases.inputs)
            self.reference_failures = cases.find_failures(outputs)
        elif cases.classes is not None and targets is not None:
            self._reference_scores = Classification().get_scores(targets)
        self._record_outputs(0, cases.outputs)

    def measure_drop(self, index: int) -> float:
        """The reference's pass rate minus that of plan `index`."""
        if index not in self.failures:
            self._record_outputs(index, self._run(self.plans[index], self._cases.inputs))
        return float(self.failures[index].double().mean() - self.reference_failures.double().mean())

    def meets_target(self, index: int, max_drop: float) -> bool:
        return self.measure_drop(index) <= max_drop + 1e-9

    def estimate_drop(self, index: int) -> float:
        """The drop of plan `index` on other inputs, plus one standard error."""
        self.measure_drop(index)
        drops = self._estimates[index]
        return float(drops.mean() + drops.std() / math.sqrt(len(drops)))

    def predict_effect(self, index: int, drop: float) -> float:
        """The summed effect that gives `drop`, extrapolated from plan `index`.

        The rate of changed classes is proportional to the error, whose square is the effect.
        """
        measured = self.estimate_drop(index)
        if measured > _MAX_LINEAR_DROP and self._reference_scores is not None:
            # A normal error changes the class if it has the right sign and exceeds the margin.
            first, second = self._reference_scores.float().topk(2).values.unbind(1)
            return float((first - second).quantile(min(1.0, 2 * drop))) ** 2
        return self.plans[index].effect * (drop / max(measured, drop / 4, 1e-9)) ** 2

    def _record_outputs(self, index: int, outputs: Tensors) -> None:
        self.failures[index] = self._cases.find_failures(outputs)
        drops = self.failures[index].double() - self.reference_failures.double()
        if (expected := self._reference_scores) is not None:
            smooth = _estimate_class_changes(Classification().get_scores(outputs), expected)
            # Multiplying the error understates it once most inputs have changed.
            drops = (
                drops
                if drops.mean() > 2 * smooth.mean() or drops.mean() > _MAX_LINEAR_DROP
                else smooth
            )
        self._estimates[index] = drops


def select_plan(searcher: PlanTester, verifier: PlanTester, max_drop: float) -> int:
    """The index of the first plan found to meet the target on both sets, else of the best."""
    index = 0 if searcher.meets_target(0, max_drop) else _search_plans(searcher, max_drop)
    index, last = find_verified_plan(verifier, index, max_drop), len(searcher.plans) - 1
    if not verifier.meets_target(index, max_drop):
        return _find_best_plan(searcher, sorted({*searcher.failures, last}))
    searcher.measure_drop(index)
    return index


def find_verified_plan(verifier: PlanTester, index: int, max_drop: float) -> int:
    """`index`, or else a later one whose plan meets the target, or else the last."""
    plans = verifier.plans
    while not verifier.meets_target(index, max_drop) and index < len(plans) - 1:
        index = max(index + 1, find_first_plan(plans, _ESCALATION_FACTOR * plans[index].effect))
    return index


def find_first_plan(plans: Sequence[Plan], max_effect: float) -> int:
    """The index of the first of `plans` that leaves at most `max_effect`. The last leaves none."""
    return next(index for index, plan in enumerate(plans) if plan.effect <= max_effect)


def _search_plans(searcher: PlanTester, max_drop: float) -> int:
    """Extrapolate from the latest plan, or bisect if that leaves the bracket or is slow."""
    plans = searcher.plans
    low, high, index = 0, len(plans) - 1, 0
    while high > max(low + 1, low * _SEARCH_PRECISION):
        index = find_first_plan(plans, searcher.predict_effect(index, _AIMED_SHARE * max_drop))
        if not low <= index <= high or len(searcher.failures) > _MAX_PREDICTION_COUNT:
            index = round(math.sqrt(max(low, 1) * high))  # Geometric: the first steps matter most.
        index = min(max(index, low + 1), high - 1)
        drop = searcher.estimate_drop(index)
        low, high = (low, index) if drop <= max_drop else (index, high)
        if _ACCEPTED_SHARE * max_drop <= drop <= max_drop:
            break
    return high


def _find_best_plan(tester: PlanTester, indices: list[int]) -> int:
    """The first of `indices` whose plan is not significantly worse than the best of them."""
    best = tester.failures[min(indices, key=tester.measure_drop)].double()
    return next(i for i in indices if not is_significant(tester.failures[i].double() - best))


def _estimate_class_changes(scores: Tensor, expected: Tensor) -> Tensor:
    """Each input's part in the rate of changed top classes, with less noise than a count has.

    Margins are spread evenly near 0, so k times the error changes k times as many classes. The
    mean over several k, of both signs, thus draws on several times as many inputs.
    """
    expected = expected.float()
    errors, classes = scores.float() - expected, expected.argmax(1)
    changes = [((expected + k * errors).argmax(1) != classes) / abs(k) for k in _ERROR_FACTORS]
    return torch.stack(changes).double().mean(0)

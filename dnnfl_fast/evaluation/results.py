"""A benchmark's ranks, and their summaries."""

import bisect
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import fmean, median

from dnnfl_fast.data import Skipped
from dnnfl_fast.errors import make_unknown_name_error
from dnnfl_fast.evaluation import paper
from dnnfl_fast.evaluation.cases import CORRECT, WRONG, Case
from dnnfl_fast.evaluation.causes import REESTIMATED
from dnnfl_fast.evaluation.controls import Control
from dnnfl_fast.evaluation.damage import CAUSES
from dnnfl_fast.evaluation.metrics import e_inspect, exam
from dnnfl_fast.mutation import OPERATORS
from dnnfl_fast.reported import Reported

ORACLES = PREDICTIONS, LABELS = "predictions", "labels"
BREAKDOWNS = ("overall", "operator", "layer", "failing", "accuracy drop")
_PAPER_GROUP = "the paper's operators"
_FAMILIES: dict[str, Collection[str]] = {
    "mutants": OPERATORS,
    "real causes": CAUSES,
    "re-estimated mutants": [REESTIMATED],
}
_MAX_LAYER_GROUPS = 5
_FAILING_EDGES = (0.005, 0.01, 0.05, 0.1)
_DROP_EDGES = (0.0, 0.002, 0.005, 0.01, 0.05)


@dataclass(frozen=True)
class CaseResult:
    """The result of one case under one oracle."""

    case: Case
    oracle: str
    failing: float
    """The fraction of tests that did not pass."""
    accuracy_drop: float | None
    """The original's accuracy minus the faulty model's; None without labels."""
    ranks: dict[str, float]
    """The fault's rank under each method."""
    verdict: str | None = None
    """The verdict of `auto`, if it ran."""
    confirmation: str | None = None
    """What that verdict confirms: this fault (`correct`), another (`wrong`) or `none`."""


@dataclass(frozen=True)
class Figures:
    """The summary metrics of one method on one group of cases."""

    group: str
    method: str
    cases: int
    e_inspect: dict[int, int]
    mean_exam: float | None = None
    median_exam: float | None = None
    source: str = "measured"
    """`measured`, or `paper` for the Deep-SBFL paper's figures on its MNIST network."""
    confirmed: int | None = None
    """For `auto`, the number of faults that its verdict confirms."""
    wrongly_confirmed: int | None = None
    """For `auto`, the number of verdicts that confirm another location or cause."""


@dataclass(frozen=True, eq=False)
class Benchmark(Reported):
    reporter = "benchmark"

    outcomes: list[CaseResult] = field(repr=False)
    methods: list[str]
    oracles: list[str]
    layers: dict[str, int] = field(repr=False)
    """The ranked layers, with their numbers of units."""
    inputs: int
    accuracy: float | None
    """The original model's accuracy; None without labels."""
    candidates: int
    """The number of cases before mutants below `min_change` were dropped."""
    skipped: list[Skipped] = field(repr=False)
    notes: dict[str, str] = field(repr=False)
    controls: list[Control] = field(default_factory=list)

    @property
    def units(self) -> int:
        return sum(self.layers.values())

    @property
    def cases(self) -> int:
        return len(self.outcomes) // len(self.oracles)

    def figures(self, oracle: str | None = None, by: str = "overall") -> list[Figures]:
        """Summarize the ranks by group and method.

        Args:
            oracle: `predictions` or `labels`; by default the first of `oracles`.
            by: The grouping, one of `BREAKDOWNS`.

        Returns:
            A row per group and method, and the paper's rows for the groups that it reports.
        """
        oracle = oracle or self.oracles[0]
        if oracle not in self.oracles:
            raise make_unknown_name_error("oracle", oracle, self.oracles)
        figures = []
        for group, outcomes in self._group_outcomes(
            [o for o in self.outcomes if o.oracle == oracle], by
        ):
            if outcomes:
                figures += [
                    self._compute_figures(group, method, outcomes) for method in self.methods
                ]
                if oracle == PREDICTIONS and group == _PAPER_GROUP:
                    figures += _get_paper_figures(group, paper.KEPT)
                elif oracle == PREDICTIONS and by == "operator" and group in paper.KEPT:
                    figures += _get_paper_figures(group, [group])
        return figures

    def _compute_figures(self, group: str, method: str, outcomes: list[CaseResult]) -> Figures:
        ranks = [outcome.ranks[method] for outcome in outcomes]
        # `auto` also ranks whole layers, so its ranks can exceed the number of units.
        exams = [exam(min(rank, self.units), self.units) for rank in ranks]
        inspect_counts = {n: e_inspect(ranks, n) for n in paper.DEPTHS}
        figures = Figures(group, method, len(ranks), inspect_counts, fmean(exams), median(exams))
        if method != "auto":
            return figures
        counts = Counter(outcome.confirmation for outcome in outcomes)
        return replace(figures, confirmed=counts[CORRECT], wrongly_confirmed=counts[WRONG])

    def _group_outcomes(
        self, outcomes: list[CaseResult], by: str
    ) -> Iterator[tuple[str, list[CaseResult]]]:
        if by == "overall":
            yield "all", outcomes
            for family, operators in _FAMILIES.items():
                members = [o for o in outcomes if o.case.operator in operators]
                if len(members) < len(outcomes):
                    yield family, members
            yield _PAPER_GROUP, [o for o in outcomes if o.case.operator in paper.KEPT]
        elif by == "operator":
            for operator in dict.fromkeys(o.case.operator for o in outcomes):
                yield operator, [o for o in outcomes if o.case.operator == operator]
        elif by == "layer":
            for layers in _partition_layers(list(self.layers)):
                name = layers[0] if len(layers) == 1 else f"{layers[0]} to {layers[-1]}"
                yield name, [o for o in outcomes if o.case.locations[0][0] in layers]
        elif by == "failing":
            yield from _bin_outcomes(outcomes, lambda o: o.failing, _FAILING_EDGES)
        elif by == "accuracy drop":
            yield from _bin_outcomes(outcomes, lambda o: o.accuracy_drop, _DROP_EDGES)
        else:
            raise make_unknown_name_error("breakdown", by, BREAKDOWNS)


def _get_paper_figures(group: str, operators: Collection[str]) -> Iterator[Figures]:
    cases = sum(paper.KEPT[operator] for operator in operators)
    for method, inspect_counts in paper.E_INSPECT.items():
        totals = map(sum, zip(*(inspect_counts[operator] for operator in operators), strict=True))
        counts = dict(zip(paper.DEPTHS, totals, strict=True))
        yield Figures(group, method, cases, counts, source="paper")


def _partition_layers(layers: list[str]) -> list[list[str]]:
    """Split `layers` into at most `_MAX_LAYER_GROUPS` groups of consecutive layers."""
    count = min(len(layers), _MAX_LAYER_GROUPS)
    return [layers[a:b] for a, b in pairwise(len(layers) * i // count for i in range(count + 1))]


def _bin_outcomes(
    outcomes: list[CaseResult],
    get_fraction: Callable[[CaseResult], float | None],
    edges: Sequence[float],
) -> Iterator[tuple[str, list[CaseResult]]]:
    """Group `outcomes` into bins of `get_fraction`. Each bin includes its upper edge."""
    edge_labels = [f"{100 * edge:g}%" for edge in edges]
    names = [
        f"up to {edge_labels[0]}",
        *map(" to ".join, pairwise(edge_labels)),
        f"over {edge_labels[-1]}",
    ]
    bins: list[list[CaseResult]] = [[] for _ in names]
    for outcome in outcomes:
        if (value := get_fraction(outcome)) is not None:
            bins[bisect.bisect_left(edges, value)].append(outcome)
    return zip(names, bins, strict=True)

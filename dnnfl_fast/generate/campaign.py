"""Running a search method on many originals, within its query budget and timeout."""

import math
import numbers
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

from dnnfl_fast.errors import InputError, require_count
from dnnfl_fast.generate.findings import Findings
from dnnfl_fast.generate.originals import Originals, OriginalSelector
from dnnfl_fast.generate.pixels import LEVELS, is_image
from dnnfl_fast.generate.state import SearchState
from dnnfl_fast.generate.store import FindingStore
from dnnfl_fast.generate.subject import Against, Subject, open_subject
from dnnfl_fast.harness import Options
from dnnfl_fast.oracles.voters import Implementation

SearchFunction = Callable[[Originals, SearchState], None]
"""Searches around a group of originals, and records every further query in the state."""

EPSILON = 8 / 255
_MAX_QUERY_COUNT = 10**7


@dataclass(frozen=True, kw_only=True)
class SearchMethod:
    """A search around originals. Its fields are its settings, validated on construction."""

    name: ClassVar[str]
    queries: int
    epsilon: float = EPSILON
    seed: int = 0
    eight_bit: bool = False
    """Whether images are rounded to 8 bits before each query."""

    def __post_init__(self) -> None:
        require_count("queries", self.queries, least=2)
        if self.queries > _MAX_QUERY_COUNT:
            raise InputError(f"queries must be at most {_MAX_QUERY_COUNT:,}, got {self.queries:,}")
        require_count("seed", self.seed, least=0)
        if not isinstance(self.epsilon, numbers.Real) or not 0 < self.epsilon <= 1:
            raise InputError(
                f"epsilon is a fraction of the pixel range, such as 8/255, so it must be above 0 "
                f"and at most 1, got {self.epsilon!r}"
            )

    def resolve_defaults(self, subject: Subject) -> "SearchMethod":
        """Return a copy with the settings that depend on the models and the data."""
        if not (self.eight_bit and is_image(subject.shape)):
            return replace(self, eight_bit=False)
        if not (levels := math.floor(self.epsilon * LEVELS + 1e-4)):
            raise InputError(
                f"8-bit images need an epsilon of at least 1/255, got {self.epsilon!r}"
            )
        return replace(self, epsilon=levels / LEVELS)

    def count_searches(self, subject: Subject) -> int:
        """Return the number of concurrent searches per original."""
        raise NotImplementedError

    def create_search(self, subject: Subject) -> SearchFunction:
        raise NotImplementedError


class _SearchTimeout(Exception):
    pass


def run_campaign(
    method: SearchMethod,
    model: Implementation,
    data: Any,
    options: Options,
    against: Against | None = None,
    count: int | None = None,
    keep: int | None = None,
    recheck: bool | None = None,
    seconds: float | None = None,
    interruptible: bool = False,
) -> Findings:
    """Search with `method` around `count` inputs of `data`; see `bet` for the arguments.

    If `interruptible`, KeyboardInterrupt returns the partial result, as the timeout does.
    """
    for name, value in {"count": count, "keep": keep}.items():
        if value is not None:
            require_count(name, value)
    if seconds is not None and not (isinstance(seconds, numbers.Real) and seconds > 0):
        raise InputError(f"seconds must be a positive number, got {seconds!r}")
    deadline = time.monotonic() + (seconds or math.inf)
    report_progress = options.get("progress") or (lambda done, total: None)
    with open_subject(model, data, against, options) as subject:
        method = method.resolve_defaults(subject)
        harness, store = subject.harness, FindingStore(subject, method.seed, keep, recheck)
        selector, search = (
            OriginalSelector(subject, count, method.eight_bit),
            method.create_search(subject),
        )

        def on_progress(query_count: int) -> None:
            done = query_count + (len(store.searched) + selector.left_out.total()) * method.queries
            report_progress(done, selector.planned and selector.planned * method.queries)
            if time.monotonic() > deadline:
                raise _SearchTimeout

        group_size = max(1, harness.settings.batch_size // method.count_searches(subject))
        try:
            for originals in selector.iterate_groups(group_size):
                state = SearchState(originals, on_progress)
                try:
                    search(originals, state)
                except (_SearchTimeout, KeyboardInterrupt):
                    store.add_group(originals, state)
                    raise
                store.add_group(originals, state)
        except _SearchTimeout:
            harness.notes["time"] = f"the search timed out after {seconds:g} s"
        except KeyboardInterrupt:
            if not interruptible or not store.searched:
                raise
            harness.notes["interrupted"] = "the search is incomplete"
        return store.build_findings(method.name, asdict(method), selector)

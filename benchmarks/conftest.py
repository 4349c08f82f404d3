"""Fixtures that time dnnfl-fast and its baselines in one process, and print the ratios."""

import os
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pytest

from dnnfl_fast.timing.meters import measure_seconds

Compare = Callable[..., dict[str, float]]
_SUMMARY_LINES: list[str] = []


@pytest.fixture
def compare(benchmark: Any, request: pytest.FixtureRequest) -> Compare:
    """A function `(subject, baselines, rounds, item_count)` that returns median seconds per item.

    The result has the keys of `baselines`, and "dnnfl" for `subject`. After one warm-up round, the
    calls are interleaved, so that system noise affects all of them equally.
    """

    def compare_timings(
        subject: Callable[[], object],
        baselines: Mapping[str, Callable[[], object]],
        rounds: int = 5,
        item_count: int = 1,
    ) -> dict[str, float]:
        times: dict[str, list[float]] = {name: [] for name in baselines}

        def run_baselines() -> None:
            for name, baseline in baselines.items():
                times[name].append(measure_seconds(baseline))

        benchmark.pedantic(
            lambda: measure_seconds(subject), setup=run_baselines, rounds=rounds, warmup_rounds=1
        )
        seconds = {
            name: statistics.median(values[1:]) / item_count for name, values in times.items()
        }
        subject_seconds = benchmark.stats.stats.median / item_count
        benchmark.extra_info["baseline_seconds"] = seconds
        ratios = (
            f"{name} {1e3 * s:.4g} ms ({s / subject_seconds:.2f}x)" for name, s in seconds.items()
        )
        _SUMMARY_LINES.append(
            f"{request.node.name}: {1e3 * subject_seconds:.4g} ms; {', '.join(ratios)}"
        )
        return {"dnnfl": subject_seconds, **seconds}

    return compare_timings


@pytest.fixture
def note() -> Callable[[str], None]:
    """A function that prints a line and appends it to the terminal summary."""

    def add_line(line: str) -> None:
        _SUMMARY_LINES.append(line)
        print(line)  # With -s, results appear before the session ends.

    return add_line


@pytest.fixture(scope="session")
def real_data() -> Path:
    if "DNNFL_DATA" not in os.environ:
        pytest.skip("DNNFL_DATA is not set")
    return Path(os.environ["DNNFL_DATA"])


def pytest_terminal_summary(terminalreporter: Any) -> None:
    if _SUMMARY_LINES:
        terminalreporter.section(
            "dnnfl-fast, then each baseline (its time divided by dnnfl-fast's)"
        )
        for line in _SUMMARY_LINES:
            terminalreporter.line(line)

"""Every input's result, and what follows from them: recall, groups and likely wrong labels."""

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dnnfl_fast import kernels
from dnnfl_fast.diagnosis.slices.result import Slice
from dnnfl_fast.harness.input_log import OracleRecords
from dnnfl_fast.spectra.confusions import UNKNOWN

COLUMNS = ["index", "path", "oracle", "outcome", "expected", "predicted", "loss", "slice"]
_OUTCOME_NAMES = {kernels.PASSED: "passed", kernels.FAILED: "failed", kernels.EXCLUDED: "excluded"}


class GroupResult(NamedTuple):
    """The tests of one class, or of one value in a column of the label table."""

    column: str
    value: str
    tests: int
    failed: int


class LabelIssue(NamedTuple):
    """A failing input whose label is likely wrong."""

    position: int
    label: str
    predicted: str
    label_probability: float


@dataclass(frozen=True, eq=False, repr=False)
class InputResults:
    """The result of every test. `iterate_rows` yields the rows of inputs.csv."""

    records: Mapping[str, OracleRecords]
    """By oracle. All have the same inputs."""
    paths: Sequence[str]
    """By row of `records`: the path within the data directory, or else the index."""
    class_names: Mapping[int, str]
    groups: Mapping[str, Sequence[str]]
    """The label table's categorical columns, by position in the data."""
    slices: Sequence[Slice] = ()
    images: Mapping[int, Tensor] = field(default_factory=dict)
    """Of the first of `list_label_issues`, by position."""
    skipped: Mapping[int, str] = field(default_factory=dict)
    """The path of each unreadable file, by ascending position."""

    def __len__(self) -> int:
        return len(self.paths)

    def get_path(self, position: int) -> str:
        records = next(iter(self.records.values()))
        return self.paths[int(records.find_rows(torch.tensor([position], device="cpu")))]

    def iterate_rows(self) -> Iterator[dict[str, Any]]:
        """Yield a row of `COLUMNS` per input: under its slice's oracle, else one that fails."""
        skipped_rows = (
            dict.fromkeys(COLUMNS) | {"index": index, "path": path, "outcome": "skipped"}
            for index, path in self.skipped.items()
        )
        yield from heapq.merge(self._iterate_tests(), skipped_rows, key=lambda row: row["index"])

    def _iterate_tests(self) -> Iterator[dict[str, Any]]:
        names, records = list(self.records), list(self.records.values())
        if not records:
            return
        oracle_numbers = torch.stack([each.is_failed for each in records]).byte().argmax(0)
        slice_numbers = torch.zeros_like(oracle_numbers)
        for number, each in reversed(list(enumerate(self.slices, 1))):
            rows = records[0].find_rows(torch.tensor(each.indices, device="cpu"))
            slice_numbers[rows], oracle_numbers[rows] = number, names.index(each.oracle)
        columns = [
            torch.stack([getattr(r, name) for r in records]).gather(0, oracle_numbers[None])[0]
            for name in ("indices", "outcomes", "expected", "predicted", "losses")
        ]
        values = (column.tolist() for column in (*columns, oracle_numbers, slice_numbers))
        for path, index, outcome, *classes, loss, oracle, number in zip(
            self.paths, *values, strict=True
        ):
            cells = (
                index,
                path,
                names[oracle],
                _OUTCOME_NAMES[outcome],
                *map(self._get_name, classes),
            )
            rounded = None if math.isnan(loss) else float(f"{loss:.6g}")
            yield dict(zip(COLUMNS, (*cells, rounded, number or None), strict=True))

    def list_class_results(self) -> list[GroupResult]:
        """List each labeled class, the lowest recall first."""
        if (records := self.records.get("labels")) is None:
            return []
        is_known = records.expected != UNKNOWN
        counts = _count_tests(records, records.expected.clamp(min=0), is_known)
        return _sort_groups(
            [GroupResult("class", self._get_name(k), *n) for k, n in counts.items()]
        )

    def list_group_results(self) -> list[GroupResult]:
        """List each value of each of `groups` over all oracles, the highest failure rate first."""
        results = []
        for column, cells in self.groups.items():
            numbers = {value: number for number, value in enumerate(dict.fromkeys(cells))}
            keys = torch.tensor([numbers[cell] for cell in cells], device="cpu")
            counts = [_count_tests(each, keys[each.indices]) for each in self.records.values()]
            for value, number in numbers.items():
                if pairs := [each[number] for each in counts if number in each]:
                    results.append(GroupResult(column, value, *map(sum, zip(*pairs, strict=True))))
        return _sort_groups(results)

    def list_label_issues(self) -> list[LabelIssue]:
        """List the failures that the model is confident about, the least probable label first.

        As in confident learning (Northcutt, Jiang and Chuang, 2021), the predicted class's
        probability must reach its mean over the inputs with that label. The members of a cluster
        are left out, since a trigger also makes a model confident.
        """
        records = self.records.get("labels")
        if records is None or records.confidences.isnan().all():
            return []
        is_valid = (records.outcomes != kernels.EXCLUDED) & records.losses.isfinite()
        own, labels = (-records.losses).exp(), records.expected[is_valid]
        class_count = int(torch.maximum(records.expected, records.predicted).max()) + 1
        totals, counts = (labels.bincount(w, class_count) for w in (own[is_valid], None))
        thresholds = (totals / counts).nan_to_num(float(own[is_valid].mean()))
        is_issue = records.is_failed & (records.confidences >= thresholds[records.predicted])
        for each in self.slices:
            if each.kind == "cluster" and each.oracle == "labels":
                is_issue[records.find_rows(torch.tensor(each.indices, device="cpu"))] = False
        rows = is_issue.nonzero()[:, 0]
        rows = rows[records.losses[rows].argsort(descending=True, stable=True)]
        columns = records.indices, records.expected, records.predicted, own
        return [
            LabelIssue(index, self._get_name(label), self._get_name(predicted), probability)
            for index, label, predicted, probability in zip(
                *(c[rows].tolist() for c in columns), strict=True
            )
        ]

    def _get_name(self, class_index: int) -> str:
        return "" if class_index == UNKNOWN else self.class_names.get(class_index, str(class_index))


def _count_tests(
    records: OracleRecords, keys: Tensor, is_counted: Tensor | bool = True
) -> dict[int, tuple[int, int]]:
    """For each of `keys`, one per row: the number of tests with a verdict, and of failures."""
    is_counted = (records.outcomes != kernels.EXCLUDED) & is_counted
    tests = keys[is_counted].bincount()
    failures = keys[is_counted & records.is_failed].bincount(minlength=len(tests))
    pairs = zip(tests.tolist(), failures.tolist(), strict=True)
    return {key: pair for key, pair in enumerate(pairs) if pair[0]}


def _sort_groups(groups: list[GroupResult]) -> list[GroupResult]:
    return sorted(groups, key=lambda group: (-group.failed / group.tests, -group.tests))

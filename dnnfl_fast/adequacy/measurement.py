"""Measuring how much of a model a test set exercises."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from torch import Tensor, nn

from dnnfl_fast import kernels
from dnnfl_fast.adequacy.accumulator import Coverage, ItemCounts
from dnnfl_fast.adequacy.activations import BatchActivations, count_classes
from dnnfl_fast.adequacy.criteria import BoundCriterion, Criteria, Criterion, select_criteria
from dnnfl_fast.adequacy.growth import FirstHits
from dnnfl_fast.adequacy.paths import impartiality
from dnnfl_fast.adequacy.profile import Profile
from dnnfl_fast.adequacy.session import AdequacySession, open_session
from dnnfl_fast.data import Batch, Skipped
from dnnfl_fast.fingerprint import fingerprint
from dnnfl_fast.harness import INDICES, Mergeable, Options, RecordTable, map_batches
from dnnfl_fast.reported import Reported


@dataclass(frozen=True, eq=False)
class Measurement(Reported):
    """The result of `coverage`. Index it by criterion for `ItemCounts`."""

    reporter = "coverage"

    coverage: Coverage
    """Can be saved, and merged with those of other runs."""
    inputs: int
    """The number of inputs of this run. `coverage.inputs` also counts those of earlier runs."""
    growth: dict[str, Tensor]
    """By criterion, the number of covered items after 0, 1, ... `inputs` inputs, in data order."""
    inputs_without_items: dict[str, int]
    """By criterion, how many inputs hit no item. For surprise, these are out of range."""
    impartiality: float | None
    """The normalized entropy of this run's predicted classes; None without classes."""
    profile: Profile | None
    """Set if this run computed it from training data."""
    skipped: list[Skipped]
    notes: dict[str, str]

    def __getitem__(self, criterion: str | Criterion) -> ItemCounts:
        return self.coverage[criterion]


def coverage(
    model: nn.Module,
    data: Any,
    *,
    criteria: Criteria | None = None,
    train: Any = None,
    unit: str | None = None,
    earlier: Coverage | Sequence[Coverage] = (),
    **options: Unpack[Options],
) -> Measurement:
    """Measure the coverage of `data` under several criteria in one forward pass.

    Args:
        model: The model under test.
        data: The test inputs, in any form that `collect` takes. No labels are needed.
        criteria: Names or `Criterion` objects. By default NC and TKNC, and with `train` also KMNC,
            NBC and SNAC.
        train: The training data, or a `Profile` of it.
        unit: "channel" (the default) for each channel's mean, or "element" for every element.
        earlier: The coverage of earlier runs, to continue from. It is not modified. The first one
            provides the default criteria and unit.
        **options: How to read the data and run the model, including `checkpoint`, `resume` and
            `distributed`.

    Returns:
        The covered items by criterion and layer, and their growth over the inputs.
    """
    earlier_runs: Any = earlier if isinstance(earlier, list | tuple) else [earlier]
    if earlier_runs and isinstance(earlier_runs[0], Coverage):
        criteria = list(earlier_runs[0].criteria) if criteria is None else criteria
        unit = unit or (None if isinstance(train, Profile) else earlier_runs[0].schema.unit)
    selected = select_criteria(criteria, train is not None)
    with open_session(model, data, selected, train, unit, options) as session:
        covered = Coverage(selected, session.profile, session.schema.unit)
        bound = covered.bind_criteria(session.schema, session.context)
        for other in earlier_runs:
            covered.merge(other)
        earlier_counts = {name: covered[name].covered for name in bound}
        records = _add_inputs(session, covered, bound)
    harness, evenness = session.harness, None
    if "predictions" in records:
        evenness = impartiality(records["predictions"], count_classes(harness))
    growth, inputs_without_items = {}, {}
    for name, criterion in bound.items():
        new_counts = records[f"new/{name}"].cpu()
        growth[name] = nn.functional.pad(new_counts.cumsum(0), (1, 0)) + earlier_counts[name]
        inputs_without_items[name] = int((records[f"total/{name}"] == 0).sum())
        summary = criterion.describe_scores and criterion.describe_scores(records[f"score/{name}"])
        if note := "; ".join(filter(None, (criterion.note, summary))):
            harness.notes[name] = note
    return Measurement(
        covered,
        len(records[INDICES]),
        growth,
        inputs_without_items,
        evenness,
        session.fitted_profile,
        harness.skipped,
        harness.notes,
    )


def _add_inputs(
    session: AdequacySession, covered: Coverage, criteria: Mapping[str, BoundCriterion]
) -> dict[str, Tensor]:
    """Add the session's data to `covered`, and return the columns of per-input records."""
    harness, earlier_bits = session.harness, covered.export_state()[1]
    table = RecordTable(harness.device, harness.source.size)
    accumulators: dict[str, Mergeable] = {"coverage": covered, "records": table}
    first_hits = None
    if harness.shard.world > 1:
        accumulators["first_hits"] = first_hits = FirstHits(earlier_bits)
    if parameters := session.describe_job():
        parameters["criteria"] = list(criteria)
        parameters["earlier coverage"] = fingerprint(earlier_bits) if covered.inputs else None

    def compute_marks(batch: Batch) -> tuple[dict[str, kernels.Marks], BatchActivations]:
        activations = session.reader(batch)
        return {name: c.compute_marks(activations) for name, c in criteria.items()}, activations

    # Every checkpoint and process would otherwise add the earlier inputs again.
    earlier_input_count, covered.inputs = covered.inputs, 0
    for marks, batch in map_batches(harness, compute_marks, accumulators, parameters):
        columns = {"predictions": batch.predictions}
        columns |= {f"score/{name}": scores for name, scores in batch.scores.items()}
        for name, counts in covered.add_marks(marks).items():
            columns[f"total/{name}"], columns[f"new/{name}"] = counts
            if first_hits and batch.positions is not None:
                first_hits.add_marks(name, marks[name], batch.positions)
        table.append(batch.positions, columns)
    covered.inputs += earlier_input_count
    records = table.pop_columns()
    if first_hits:
        records |= {f"new/{n}": first_hits.count_new_items(n, records[INDICES]) for n in criteria}
    return records

"""From the input log to slices: clusters, their trials, and the remaining confusions."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from dnnfl_fast import kernels
from dnnfl_fast.diagnosis.findings import DiagnosedSuspect, create_suspect, rank_suspects
from dnnfl_fast.diagnosis.slices import clustering, gates
from dnnfl_fast.diagnosis.slices.reading import get_oracle, read_slice_cases
from dnnfl_fast.diagnosis.slices.response import measure_response
from dnnfl_fast.diagnosis.slices.result import ClassConfusion, Slice, SliceInputs
from dnnfl_fast.diagnosis.slices.summaries import describe_slice
from dnnfl_fast.errors import InputError
from dnnfl_fast.graph import Site
from dnnfl_fast.harness import Harness
from dnnfl_fast.harness.input_log import InputLog, OracleRecords
from dnnfl_fast.oracles import Oracle
from dnnfl_fast.oracles.single_model import Metamorphic
from dnnfl_fast.spectra.confusions import UNKNOWN
from dnnfl_fast.tasks.scores import ScoreTask

MIN_TRIAL_MEMBER_COUNT = 14
"""With fewer, not even fixing every held-out member is significant."""
_MAX_TRIAL_COUNT, _TRIAL_MEMBER_COUNT, _TRIAL_OTHER_COUNT = 2, 128, 256
_MIN_FIXED_UNDER_RELATION, _MAX_RELATION_FAILURE_RATE = 2 / 3, 0.25
_MAX_CONFUSION_COUNT, _DEVIATING_CHANNEL_COUNT = 3, 5
_UNREADABLE_NOTE = "no gates were tried, since the data did not read the same twice"


def start_input_log(harness: Harness, sites: Sequence[Site] = ()) -> None:
    """Make `accumulate` log every test and, for a classifier, the channel means of `sites`."""
    has_classes = any(map(_tests_classes, harness.oracles))
    harness.input_log = InputLog([o.name for o in harness.oracles], sites if has_classes else ())


def find_slices(harness: Harness, min_trial_share: float = 0.0) -> list[Slice]:
    """Group the logged failures into disjoint slices, and try gates on the clusters.

    Args:
        harness: Its `input_log` holds a finished pass over the data.
        min_trial_share: No gates are tried on a slice with a smaller share of the inputs.

    Returns:
        Confirmed clusters, other clusters, each relation's other failures, and confusions.
    """
    assert harness.input_log
    all_records = harness.input_log.get_records()
    slices: list[Slice] = []
    for oracle in filter(_tests_classes, harness.oracles):
        if oracle.name in all_records:
            slices += _SliceFinder(harness, oracle, all_records[oracle.name]).iterate_slices()
    has_failures = any(records.is_failed.any() for records in all_records.values())
    if has_failures and not any(map(_tests_classes, harness.oracles)):
        harness.notes["slices"] = "not searched, since they need one class per input"
    kinds = ["cluster", "relation", "confusion"]
    slices.sort(key=lambda s: (kinds.index(s.kind), -(s.separation or len(s.indices))))
    tried = [
        each
        for each in slices
        if (_can_confirm(harness, each) or (each.halves and _has_single_relation(harness)))
        and len(each.indices) >= MIN_TRIAL_MEMBER_COUNT
        and len(each.indices) >= min_trial_share * len(all_records[each.oracle].indices)
    ][:_MAX_TRIAL_COUNT]
    slices = [_try_gates(harness, s, len(tried)) if s in tried else s for s in slices]
    slices.sort(key=lambda each: not each.confirmed)
    return [replace(each, summary=describe_slice(harness, each)) for each in slices]


def _has_single_relation(harness: Harness) -> bool:
    """Whether one relation is the only oracle. Its slices then get gates, if only to rank them."""
    return len(harness.oracles) == 1 and isinstance(harness.oracles[0], Metamorphic)


def _tests_classes(oracle: Oracle) -> bool:
    task = oracle.task
    return oracle.requires_task and isinstance(task, ScoreTask) and task.predicts_class


class _SliceFinder:
    """The slices under one oracle."""

    def __init__(self, harness: Harness, oracle: Oracle, records: OracleRecords) -> None:
        assert harness.input_log
        self._harness, self._oracle, self._records = harness, oracle, records
        self._layout = harness.input_log.layout
        # A test may also fail on a tolerance or an explanation, with the expected class.
        self._is_unassigned = (
            records.is_failed
            & (records.expected != records.predicted)
            & (records.expected != UNKNOWN)
        )
        indices, features = harness.input_log.get_features(oracle.name, kernels.FAILED)
        is_confused = self._is_unassigned[records.find_rows(indices)]
        self._failing_indices, self._failing = indices[is_confused], features[is_confused]
        self._passing_indices, self._passing = harness.input_log.get_features(
            oracle.name, kernels.PASSED
        )
        self._passing_rate = len(self._passing) / max(
            1, int((records.outcomes == kernels.PASSED).sum())
        )
        self._failing_rate = len(self._failing) / max(1, int(self._is_unassigned.sum()))

    def iterate_slices(self) -> Iterator[Slice]:
        records, pass_weight = self._records, self._failing_rate / (self._passing_rate or 1)
        rows = records.find_rows(self._failing_indices)
        for cluster in clustering.find_clusters(
            self._failing,
            records.predicted[rows],
            records.confidences[rows],
            self._passing,
            pass_weight,
        ):
            found = self._create_slice(cluster.members, cluster.similar_passes)
            yield replace(found, separation=cluster.separation)
        if isinstance(self._oracle, Metamorphic):
            rows = self._is_unassigned[records.find_rows(self._failing_indices)].nonzero()[:, 0]
            if len(rows) >= clustering.MIN_MEMBER_COUNT and len(self._passing) > 1:
                indices = records.indices[self._is_unassigned]
                found = self._create_slice(rows, torch.zeros_like(self._passing_indices).bool())
                confusions = self._count_confusions(indices)
                yield replace(
                    found, kind="relation", indices=(*indices.tolist(),), confusions=confusions
                )
            return
        pairs = records.expected << 32 | records.predicted
        keys, counts = pairs[self._is_unassigned].unique(return_counts=True)
        for row in counts.argsort(descending=True, stable=True)[:_MAX_CONFUSION_COUNT]:
            if counts[row] >= clustering.MIN_MEMBER_COUNT:
                indices = records.indices[self._is_unassigned & (pairs == keys[row])]
                confusions = self._count_confusions(indices)
                yield Slice("confusion", self._oracle.name, (*indices.tolist(),), confusions)

    def _create_slice(self, failing_rows: Tensor, similar_passes: Tensor) -> Slice:
        indices = self._failing_indices[failing_rows]
        self._is_unassigned[self._records.find_rows(indices)] = False
        return Slice(
            "cluster",
            self._oracle.name,
            (*indices.tolist(),),
            self._count_confusions(indices),
            suspects=self._rank_deviating_channels(failing_rows),
            halves=self._split_inputs(failing_rows, similar_passes),
        )

    def _count_confusions(self, indices: Tensor) -> list[ClassConfusion]:
        records, get_name = self._records, self._harness.source.get_class_name
        rows = records.find_rows(indices)
        pairs = zip(records.expected[rows].tolist(), records.predicted[rows].tolist(), strict=True)
        counts = Counter(sorted(pairs)).most_common()
        return [ClassConfusion(get_name(a), get_name(b), count) for (a, b), count in counts]

    def _rank_deviating_channels(self, failing_rows: Tensor) -> list[DiagnosedSuspect]:
        shifts = clustering.standardize_features(self._failing[failing_rows], self._passing).mean(0)
        units = [(name, i) for name, size in self._layout.shapes.items() for i in range(size[0])]
        suspects = []
        for column in shifts.abs().topk(min(_DEVIATING_CHANNEL_COUNT, len(units))).indices.tolist():
            (site, channel), shift = units[column], float(shifts[column])
            evidence = (
                f"Its mean in the slice is {abs(shift):.2g} standard deviations "
                f"{'above' if shift > 0 else 'below'} the passing inputs'; it may not be a cause."
            )
            suspects.append(create_suspect(site, (channel,), abs(shift), evidence, confirmed=False))
        return rank_suspects(suspects)

    def _split_inputs(self, failing_rows: Tensor, similar_passes: Tensor) -> list[SliceInputs]:
        """Split the members, and a uniform sample of the other inputs, into two halves."""
        records, generator = self._records, torch.Generator().manual_seed(0)

        def shuffle(indices: Tensor) -> Tensor:
            return indices[torch.randperm(len(indices), generator=generator, device="cpu")]

        members, passes = self._failing_indices[failing_rows], self._passing_indices
        failures = self._failing_indices[~torch.isin(self._failing_indices, members)]
        rate = min(self._passing_rate, self._failing_rate)
        others = shuffle(
            torch.cat(
                [
                    passes[: round(len(passes) * rate / self._passing_rate)],
                    failures[: round(len(failures) * rate / self._failing_rate)],
                ]
            )
        )
        predicted_class = records.predicted[records.find_rows(members)].mode().values
        halves = []
        for some_members, indices in zip(
            shuffle(members).chunk(2), others.tensor_split(2), strict=True
        ):
            rows = records.find_rows(indices)
            is_class_pass = (records.predicted[rows] == predicted_class) & ~records.is_failed[rows]
            is_similar = torch.isin(indices, passes[similar_passes])
            class_passes = indices[is_class_pass & ~is_similar].flip(0)
            halves.append(SliceInputs(some_members, indices, class_passes, indices[is_similar]))
        return halves


def _can_confirm(harness: Harness, cluster: Slice) -> bool:
    """Whether it is a cluster; under a relation, one outside which the relation mostly holds.

    Gates can partly adapt a healthy model to a change that it was not trained on.
    """
    if cluster.kind != "cluster":
        return False
    if not isinstance(get_oracle(harness, cluster.oracle), Metamorphic):
        return True
    assert harness.input_log
    is_failed, size = (
        harness.input_log.get_records()[cluster.oracle].is_failed,
        len(cluster.indices),
    )
    return int(is_failed.sum()) - size <= _MAX_RELATION_FAILURE_RATE * (len(is_failed) - size)


def _try_gates(harness: Harness, failure_slice: Slice, test_count: int) -> Slice:
    """Return the slice with its trial, or else unchanged, with the reason in the notes."""
    if not (groups := gates.list_gated_layers(harness)):
        harness.notes["slices"] = "no gates were tried, since no hidden layer has plain weights"
        return failure_slice
    if is_confirmable := _can_confirm(harness, failure_slice):
        response = measure_response(harness, failure_slice)
        failure_slice = replace(failure_slice, response=response)
        is_confirmable = bool(response and response.is_trigger)
        if response is None:
            harness.notes["slices"] = _UNREADABLE_NOTE
    if not is_confirmable and not _has_single_relation(harness):
        return failure_slice
    training, held_out = (
        read_slice_cases(
            harness, failure_slice.oracle, half, _TRIAL_MEMBER_COUNT, _TRIAL_OTHER_COUNT
        )
        for half in failure_slice.halves
    )
    if training is None or held_out is None:
        harness.notes["slices"] = _UNREADABLE_NOTE
        return failure_slice
    try:
        learned = gates.learn_gates(harness, groups, training)
    except InputError as error:
        harness.notes["slices"] = str(error)
        return failure_slice
    trial, is_confirmed = gates.run_gate_trial(harness, learned, held_out, test_count)
    is_confirmed &= is_confirmable
    if isinstance(get_oracle(harness, failure_slice.oracle), Metamorphic):
        is_confirmed &= trial.fixed >= _MIN_FIXED_UNDER_RELATION * trial.members
    suspects = [
        create_suspect(group.name, (channel,), 1 - gate, f"Its gate is {gate:.2f}.", is_confirmed)
        for group, values in learned.split_values()
        for channel, gate in enumerate(values.tolist())
        if gate < 1
    ]
    if not suspects:
        return failure_slice
    edit = learned.create_edit()
    suspects = [replace(s, edit=edit if is_confirmed else None) for s in rank_suspects(suspects)]
    return replace(failure_slice, suspects=suspects, confirmed=is_confirmed, trial=trial, edit=edit)

"""Reading logged tests again, as cases whose targets are the logged expected classes."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from dnnfl_fast.data import Batch, DeviceTransfer
from dnnfl_fast.diagnosis.cases import Cases, run_batched
from dnnfl_fast.diagnosis.sampling import unify_shapes
from dnnfl_fast.diagnosis.slices.result import SliceInputs
from dnnfl_fast.graph.scores import floor_masked_scores
from dnnfl_fast.harness import Harness
from dnnfl_fast.oracles import Labels, Oracle
from dnnfl_fast.runtime import Executor
from dnnfl_fast.tasks.scores import ScoreTask
from dnnfl_fast.trees import Tensors, count_row_elements, move_tensors

_MAX_INPUT_ELEMENTS = 1 << 26


@dataclass(frozen=True, eq=False)
class SliceCases:
    """The cases of a `SliceInputs`."""

    members: Cases
    others: Cases
    """Without `similar_passes`, which come from the same sample."""
    class_passes: Cases
    similar_passes: Cases
    member_indices: Tensor

    @property
    def parts(self) -> tuple[Cases, Cases, Cases]:
        return self.members, self.others, self.class_passes


def get_oracle(harness: Harness, name: str) -> Oracle:
    return next(oracle for oracle in harness.oracles if oracle.name == name)


def read_slice_cases(
    harness: Harness, oracle_name: str, inputs: SliceInputs, member_count: int, other_count: int
) -> SliceCases | None:
    """Read up to these numbers of a slice's inputs, or fewer if they would exceed 256 MB.

    Under a relation the members are follow-ups, and so are half of the other inputs.

    Returns:
        None unless the data can be read again, and at least half of the members fail as before.
    """
    element_count = (member_count + other_count) * count_row_elements(harness.trace.inputs)
    fraction = min(1.0, _MAX_INPUT_ELEMENTS / max(1, element_count))
    member_count, other_count = (max(8, int(n * fraction)) for n in (member_count, other_count))
    sample = inputs.others[:other_count]
    is_similar = torch.isin(sample, inputs.similar_passes)
    parts = (
        inputs.members[:member_count],
        sample[~is_similar],
        inputs.class_passes[: other_count // 4],
        sample[is_similar],
    )
    if (batch := read_batch(harness, torch.cat(parts))) is None:
        return None
    assert batch.positions is not None
    indices, oracle = batch.positions.cpu(), get_oracle(harness, oracle_name)
    cases = _create_cases(harness, oracle, batch.inputs, indices, inputs.members)
    rows = [torch.searchsorted(indices, part[torch.isin(part, indices)]) for part in parts]
    # A loader with random augmentation returns other inputs at the same indices.
    rows[0] = rows[0][cases.find_failures().cpu()[rows[0]]]
    if 2 * len(rows[0]) < len(parts[0]) or not len(rows[1]):
        return None
    members, others, class_passes, similar = (cases[each.to(harness.device)] for each in rows)
    return SliceCases(members, others, class_passes, similar, indices[rows[0]])


def read_batch(harness: Harness, indices: Tensor) -> Batch | None:
    """Read the inputs at `indices` in data order, without any that differ in shape from most."""
    transfer = DeviceTransfer(harness.device)
    batches = harness.source.read_inputs(indices.unique().tolist())
    decoded = [transfer(replace(batch, labels=None)) for batch in batches if len(batch)]
    if not decoded:
        return None
    return Batch.join(unify_shapes(replace(harness, notes={}), decoded))


def get_classes(cases: Cases) -> Tensor:
    """Return the expected classes of cases from `read_slice_cases`."""
    assert isinstance(cases.targets, Tensor)
    return cases.targets


def compute_class_logits(cases: Cases, outputs: Tensors) -> Tensor:
    """Return finite logits with a column per class, also for a binary task with one score."""
    assert cases.oracle and isinstance(cases.oracle.task, ScoreTask)
    logits = floor_masked_scores(cases.oracle.task.compute_logits(outputs)).float()
    return F.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits


def _create_cases(
    harness: Harness, oracle: Oracle, inputs: Tensors, indices: Tensor, members: Tensor
) -> Cases:
    assert harness.input_log
    records, labels = harness.input_log.get_records()[oracle.name], Labels()
    labels.task = oracle.task
    if (follow_ups := oracle.make_follow_ups(inputs)) is not None:
        is_changed = torch.isin(indices, members)
        is_changed[::2] = True
        inputs = _select_rows(is_changed.to(harness.device), follow_ups, inputs)
    executor = Executor(harness.model, harness.trace, exact=harness.settings.exact)
    inputs = move_tensors(inputs, dtype=executor.dtype)
    classes = records.expected[records.find_rows(indices)].to(harness.device)
    return Cases(inputs, run_batched(harness, executor, inputs), classes, labels)


def _select_rows(condition: Tensor, first: Tensors, second: Tensors) -> Tensors:
    """Return rows of `first` where `condition` holds; all of them, if the shapes differ."""
    if (
        not isinstance(first, Tensor)
        or not isinstance(second, Tensor)
        or first.shape != second.shape
    ):
        return first
    return torch.where(condition.view(-1, *[1] * (first.ndim - 1)), first, second)

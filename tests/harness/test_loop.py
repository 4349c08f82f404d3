"""The data loop with several accumulators, and the table of per-input records."""

import pytest
import torch
from torch import nn

import dnnfl_fast as dnnfl
from dnnfl_fast.harness import INDICES, RecordTable, disable_oracles, map_batches, open_harness

CPU = torch.device("cpu")
INPUTS = torch.arange(60.0).view(20, 3)
MODEL = nn.Linear(3, 2)


def interrupt_run(done, total):
    if done >= 8:
        raise KeyboardInterrupt


def record_inputs(parameters=None, names=("first", "second"), **options):
    tables = {name: RecordTable(CPU) for name in names}
    with open_harness(MODEL, INPUTS, disable_oracles({"batch_size": 4}) | options) as harness:
        for batch in map_batches(harness, lambda batch: batch, tables, parameters):
            for table in tables.values():
                table.append(batch.positions, {"inputs": batch.inputs, "absent": None})
    return [table.pop_columns() for table in tables.values()]


@pytest.fixture
def checkpoint(tmp_path):
    options = {"checkpoint": tmp_path / "run", "checkpoint_seconds": 0}
    with pytest.raises(KeyboardInterrupt):
        record_inputs({"seed": 1}, progress=interrupt_run, **options)
    return options | {"resume": True}


def test_resumed_run_restores_every_accumulator_with_its_dtypes(checkpoint):
    done_counts = []
    tables = record_inputs({"seed": 1}, progress=lambda n, _: done_counts.append(n), **checkpoint)
    assert done_counts == [8, 12, 16, 20]
    for columns in tables:
        torch.testing.assert_close(columns, {INDICES: torch.arange(20), "inputs": INPUTS})


def test_checkpoint_of_other_parameters_or_accumulators_is_refused(checkpoint):
    with pytest.raises(dnnfl.InputError, match="different seed: 1 and 2"):
        record_inputs({"seed": 2}, **checkpoint)
    with pytest.raises(dnnfl.InputError, match="another analysis"):
        record_inputs({"seed": 1}, ["first"], **checkpoint)


def test_pass_without_accumulators_reads_everything_and_leaves_the_checkpoint(checkpoint):
    saved = checkpoint["checkpoint"].read_bytes()
    with open_harness(MODEL, INPUTS, disable_oracles({}) | checkpoint) as harness:
        assert sum(map_batches(harness, len)) == 20
    assert checkpoint["checkpoint"].read_bytes() == saved


@pytest.mark.parametrize("world", [2, 3, 25])
def test_merged_records_are_ordered_by_input_index_and_transformed_once(world):
    tables = [RecordTable(CPU, 7, {"doubled": lambda rows: 2 * rows}) for _ in range(world)]
    for index in range(20):
        tables[index % world].append(torch.tensor([index]), {"doubled": INPUTS[index, None]})
    merged = tables.pop()
    for table in tables:
        merged.merge_state(*table.export_state())
    expected = {INDICES: torch.arange(20), "doubled": 2 * INPUTS}
    torch.testing.assert_close(merged.pop_columns(), expected)

import os
import time

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

import dnnfl_fast as dnnfl
from dnnfl_fast.data import Batch, Shard, convert_to_source


class Readers(Dataset):
    """An input is positive only if another process than its maker read it."""

    def __init__(self):
        self.maker = os.getpid()

    def __len__(self):
        return 12

    def __getitem__(self, row):
        return torch.full((2,), float(os.getpid() != self.maker)), 0


def test_dataset_uses_workers_only_if_requested():
    model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(2, 2))
    for workers, elsewhere in ((None, 0), (2, 12)):
        counts = dnnfl.collect(model, Readers(), layers="0", batch_size=2, workers=workers)["0"]
        assert (counts.ef + counts.ep).tolist() == [elsewhere] * 2


def test_small_loader_batches_are_merged_in_order():
    inputs, labels = torch.rand(11, 3), torch.arange(11)
    source = convert_to_source(DataLoader(TensorDataset(inputs, labels)))
    batches = list(source.read_batches(Shard(), 4, lambda _: None))
    assert [*map(len, batches)] == [4, 4, 3]
    for name, whole in {"inputs": inputs, "labels": labels, "positions": labels}.items():
        assert torch.equal(torch.cat([getattr(batch, name) for batch in batches]), whole)


def test_batches_of_different_shapes_are_not_merged():
    source = convert_to_source(torch.rand(1, width) for width in (3, 3, 5, 3))
    batches = source.read_batches(Shard(), 4, lambda _: None)
    assert [tuple(batch.inputs.shape) for batch in batches] == [(2, 3), (1, 5), (1, 3)]


def test_shuffling_loader_is_read_in_dataset_order():
    rows = torch.arange(20)
    source = convert_to_source(DataLoader(TensorDataset(torch.rand(20, 3), rows), 4, shuffle=True))
    whole = Batch.join(list(source.read_batches(Shard(), 8, lambda _: None)))
    assert whole.labels.tolist() == whole.positions.tolist() == rows.tolist()


class SlowFirstItem(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        time.sleep(0.2 if index == 0 else 0)
        return torch.full((2,), float(index)), 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("persistent_workers", [False, True])
def test_positions_are_dataset_indices_when_the_loader_is_unordered(persistent_workers):
    options = {"persistent_workers": persistent_workers, "multiprocessing_context": "fork"}
    loader = DataLoader(SlowFirstItem(), num_workers=2, in_order=False, **options)
    assert len(list(loader)) == 8
    (batch,) = convert_to_source(loader).read_batches(Shard(), 8, lambda _: None)
    assert batch.inputs[:, 0].tolist() == batch.positions.tolist() == list(range(8))
    assert not loader.in_order


def test_dataset_rereads_only_the_requested_inputs():
    dataset = torch.utils.data.TensorDataset(torch.arange(90.0)[:, None], torch.arange(90))
    indices = list(range(1, 90, 2))
    batch = Batch.join(list(convert_to_source(dataset).read_inputs(indices)))
    assert (
        batch.inputs[:, 0].tolist() == batch.labels.tolist() == batch.positions.tolist() == indices
    )

"""Sharing one run between the processes of torch.distributed."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import distributed

from dnnfl_fast.data import Shard
from dnnfl_fast.errors import InputError
from dnnfl_fast.harness.state import Mergeable, require_equal_jobs


def get_process_shard() -> Shard:
    """Return the shard of this process in the default process group."""
    if not (distributed.is_available() and distributed.is_initialized()):
        raise InputError("distributed=True needs torch.distributed.init_process_group() first")
    return Shard(distributed.get_rank(), distributed.get_world_size())


def require_same_job(job: Mapping[str, Any], data_fingerprint: str) -> None:
    """Raise InputError in every process unless all have the same parameters and data."""
    gathered: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(gathered, (job, data_fingerprint))
    for rank, (other_job, other_fingerprint) in enumerate(gathered):
        if other_fingerprint != data_fingerprint:
            raise InputError(f"process {rank} has other data; each must be given all of it")
        require_equal_jobs(job, other_job, f"cannot merge with process {rank}")


def merge_across_processes(accumulators: Mapping[str, Mergeable]) -> None:
    """Merge every other process's state into each accumulator.

    States are broadcast one at a time, so memory does not grow with the number of processes.
    """
    for accumulator in accumulators.values():
        header, views = accumulator.export_state()
        # The merges below may modify the exported header and tensors in place.
        snapshot = copy.deepcopy(header), {k: v.to("cpu", copy=True) for k, v in views.items()}
        del views
        for rank in range(distributed.get_world_size()):
            message = [snapshot]
            distributed.broadcast_object_list(message, rank)
            if rank != distributed.get_rank():
                accumulator.merge_state(*message[0])

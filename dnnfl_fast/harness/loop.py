"""The data loop: one pass over a source, with progress, checkpoints and sharding.

An analysis iterates over `map_batches` and updates its accumulators in the loop body:

    for labels in map_batches(harness, predict, {"scores": scores}, {"seed": seed}):
        scores.update(labels)
"""

import contextlib
import json
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

from torch import Tensor

from dnnfl_fast.data import Batch, DeviceTransfer, Shard, Skipped, read_ahead
from dnnfl_fast.harness import distributed, input_log
from dnnfl_fast.harness.harness import Harness
from dnnfl_fast.harness.state import Mergeable, State
from dnnfl_fast.harness.tester import Run, Sites, Tester
from dnnfl_fast.spectra import Accumulator
from dnnfl_fast.trees import serialize_rows


def map_batches[T](
    harness: Harness,
    compute: Callable[[Batch], T],
    accumulators: Mapping[str, Mergeable] | None = None,
    parameters: Mapping[str, Any] | None = None,
) -> Iterator[T]:
    """Yield `compute(batch)` for each batch, and list unreadable files in `harness.skipped`.

    Args:
        harness: Provides the source, the device and the options of the run.
        compute: Receives a batch on the device, as the model takes it. It must not modify an
            accumulator: after an out-of-memory error it is called again with fewer rows.
        accumulators: Everything that the caller's loop body updates, by name, initially empty.
            They are restored from the checkpoint, saved between batches, and merged across
            processes when the iterator is exhausted. If None, the pass reads all of the data in
            this process and ignores the options `checkpoint`, `resume` and `distributed`.
        parameters: JSON values that affect the result, besides the model, oracles, precision and
            data. A checkpoint or process with other values is refused.

    Yields:
        The results for this process's inputs that no checkpoint has counted, in data order. There
        may be none.
    """
    transfer, skipped = DeviceTransfer(harness.device), _SkippedFiles()
    harness.skipped = skipped.entries
    if accumulators is not None:
        accumulators = {**accumulators, "skipped_files": skipped}
    with contextlib.closing(_iterate_batches(harness, accumulators, parameters)) as batches:
        for batch in batches:
            yield from harness.run_with_oom_retry(
                len(batch), lambda *rows, batch=batch: compute(transfer(batch.slice_rows(*rows)))
            )
            skipped.entries += batch.skipped
    if accumulators is not None and harness.shard.world > 1:
        skipped.entries.sort()


def accumulate(
    harness: Harness, sites: Sites, accumulator: Accumulator, run: Run | None = None
) -> None:
    """Run every oracle's test of every input, and add the results to `accumulator`.

    Args:
        harness: Provides the model, the source, the oracles and the options of the run.
        sites: The sites to observe.
        accumulator: An empty spectrum, or another per-neuron accumulator.
        run: Replaces the harness's executor, for a pass that is more than a forward pass.
    """
    tester = Tester(harness, sites, accumulator, run)
    parameters = accumulator.options | {"kind": accumulator.kind, "layers": accumulator.layers}
    accumulators: dict[str, Mergeable] = {"spectrum": accumulator}
    if harness.input_log:
        accumulators[input_log.STATE_NAME] = harness.input_log
    batches = _iterate_batches(harness, accumulators, parameters)
    with contextlib.closing(batches):
        for batch in batches:
            accumulator.data_identity.add_inputs(serialize_rows(batch.inputs))
            tester.count(batch)
            accumulator.skipped += batch.skipped
    if harness.shard.world > 1:
        accumulator.skipped.sort()
    accumulator.data_identity.finish_run()
    confusions = accumulator.confusions
    classes = {index for confusion in confusions.counts for index in confusion[1:]}
    confusions.class_names |= {k: v for k, v in harness.source.class_names.items() if k in classes}


def _iterate_batches(
    harness: Harness,
    accumulators: Mapping[str, Mergeable] | None,
    parameters: Mapping[str, Any] | None,
) -> Generator[Batch, None, None]:
    """Yield the source's batches as read. `accumulators` must include each before the next."""
    checkpoint, shard, is_distributed = None, Shard(), False
    if accumulators is not None:
        checkpoint, shard = harness.checkpoint, harness.shard
        is_distributed = bool(harness.options.get("distributed"))
    accumulators = accumulators or {}
    if checkpoint or is_distributed:
        data_fingerprint = harness.source.compute_fingerprint()
        job = _describe_job(harness, parameters)
        if is_distributed:
            distributed.require_same_job(job, data_fingerprint)
        if checkpoint:
            shard = checkpoint.restore(accumulators, harness.source, job, data_fingerprint)
    resumed_count = checkpoint.resumed_count if checkpoint else 0
    if checkpoint and resumed_count:
        harness.notes["resumed"] = checkpoint.describe_resumption()
    with contextlib.closing(_read_shard(harness, shard, resumed_count)) as batches:
        for batch, done_count in checkpoint.skip_counted(batches) if checkpoint else batches:
            yield batch
            if checkpoint and batch.settled:
                checkpoint.save_if_due(accumulators, done_count, harness.settings)
    if is_distributed:
        distributed.merge_across_processes(accumulators)


def _read_shard(
    harness: Harness, shard: Shard, resumed_count: int
) -> Generator[tuple[Batch, int], None, None]:
    """Yield each batch with the number of inputs done after it, and report progress.

    Rereading the first `resumed_count` inputs to verify them is not reported as progress.
    """
    size, done_count = harness.source.size, shard.done
    total = None if size is None else done_count + len(shard.get_indices(size))

    def report_progress() -> None:
        if done_count >= resumed_count and (callback := harness.options.get("progress")):
            callback(done_count, total)

    batches = harness.source.read_batches(shard, harness.settings.batch_size, harness.check)
    report_progress()
    with contextlib.closing(read_ahead(batches, harness.device)) as prefetched:
        for batch in prefetched:
            done_count += len(batch) + len(batch.skipped)
            yield batch, done_count
            report_progress()


def _describe_job(harness: Harness, parameters: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return what two partial results must share, in the form that a checkpoint stores."""
    provenance = harness.create_provenance()
    job = {
        "precision": harness.settings.precision,
        "models": provenance.model,
        "oracles": provenance.oracles,
        "preprocessing": provenance.preprocessing,
    }
    return dict(json.loads(json.dumps(job | dict(parameters or {}))))


class _SkippedFiles:
    def __init__(self) -> None:
        self.entries: list[Skipped] = []

    def export_state(self) -> State:
        return {"entries": list(self.entries)}, {}

    def merge_state(self, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        self.entries += [Skipped(*entry) for entry in header["entries"]]

"""Saving a run's progress, so that it can resume after an interruption."""

import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from dnnfl_fast import files
from dnnfl_fast.data import Batch, Shard, Source
from dnnfl_fast.errors import InputError
from dnnfl_fast.harness import input_log
from dnnfl_fast.harness.content import BatchDigest, DigestibleSource, SegmentDigest
from dnnfl_fast.harness.settings import Options, Settings
from dnnfl_fast.harness.state import Mergeable, State, require_equal_jobs
from dnnfl_fast.spectra import storage

FILE_NAME = "checkpoint.safetensors"
"""In a command's output directory."""
_DEFAULT_SECONDS = 30.0
_MAX_SAVING_FRACTION = 0.04
"""Of the run time. Per-input records can take seconds to write, which lengthens the interval."""


class Checkpoint:
    """One process's checkpoint file: its accumulators, and which inputs they have counted."""

    def __init__(self, path: files.PathLike, shard: Shard, options: Options) -> None:
        self._path = _get_rank_path(Path(path), shard.rank)
        self._shard = shard
        self._is_interval_fixed = "checkpoint_seconds" in options
        self._interval = options.get("checkpoint_seconds", _DEFAULT_SECONDS)
        self._saved_at = time.monotonic()
        self._saved: State | None = None
        self._content: SegmentDigest | BatchDigest = BatchDigest()
        self._expected_digest: str | None = None
        self.resumed_count = 0
        """How many of this process's inputs the interrupted run had counted."""
        if not self._path.parent.is_dir():
            raise InputError(f"no such directory for the checkpoint: {self._path.parent}")
        if self._path.exists():
            # Reading it first also keeps a mistyped path from overwriting some other file.
            saved = storage.read(self._path)
            if "progress" not in saved[0]:
                raise InputError(f"{self._path} is a finished result, not a checkpoint")
            self._saved = saved if options.get("resume") else None

    def resolve_settings(self, requested: Settings, options: Options) -> Settings:
        """Return the interrupted run's settings. Only `batch_size` may be given another value."""
        if self._saved is None:
            return requested
        progress = self._saved[0]["progress"]
        recorded = Settings(**progress["settings"])
        pairs = {"the number of processes": (progress["world"], self._shard.world)}
        for name in ("device", "precision", "exact"):
            if name == "device" or options.get(name):
                pairs[name] = getattr(recorded, name), getattr(requested, name)
        for name, (saved, current) in pairs.items():
            if saved != current:
                raise InputError(
                    f"cannot resume {self._path}: {name} was {saved}, and is now {current}"
                )
        return recorded

    def restore(
        self,
        accumulators: Mapping[str, Mergeable],
        source: Source,
        job: Mapping[str, Any],
        data_fingerprint: str,
    ) -> Shard:
        """Merge the saved states, and return the shard to read and pass through `skip_counted`.

        A source that cannot digest its own content is read from the start, to be verified.
        """
        self._job, self._data_fingerprint = job, data_fingerprint
        content: dict[str, Any] = {}
        if self._saved is not None:
            (header, tensors), self._saved = self._saved, None
            prefix, states = f"cannot resume {self._path}", _unpack_states(header, tensors)
            if header["progress"]["data"] != data_fingerprint:
                raise InputError(f"{prefix}: the data has changed")
            # `collect` and the first release keep no input log.
            if (states.keys() ^ accumulators.keys()) - {input_log.STATE_NAME}:
                raise InputError(f"{prefix}: it is the checkpoint of another analysis")
            # Older checkpoints have no job. They hold a spectrum, which checks its own header.
            require_equal_jobs(header["progress"].get("job", job), job, prefix)
            try:
                for name, accumulator in accumulators.items():
                    if name in states:
                        accumulator.merge_state(*states[name])
            except InputError as error:
                raise InputError(f"{prefix}: {error}") from error
            self.resumed_count = header["progress"]["done"]
            content = header["progress"].get("content", {})  # Absent from older checkpoints.
            self._expected_digest = content.get("digest")
        if not isinstance(source, DigestibleSource):
            return self._shard
        rows = self._shard.get_indices(source.size or 0)
        self._content = SegmentDigest(source, rows, content.get("stops", ()))
        self._verify_digest(self._content.compute_digest(self.resumed_count))
        return replace(self._shard, done=self.resumed_count)

    def skip_counted(self, batches: Iterable[tuple[Batch, int]]) -> Iterator[tuple[Batch, int]]:
        """Verify and drop the inputs that were counted already, and yield the rest.

        Args:
            batches: Each batch of the restored shard, with the number of inputs done after it.
        """
        if not isinstance(content := self._content, BatchDigest):
            yield from batches
            return
        unverified_count = self.resumed_count
        for batch, done in batches:
            if unverified_count:
                unverified_count = max(0, self.resumed_count - done)
                split_index = len(batch) - max(0, done - self.resumed_count)
                content.add_batch(batch.slice_rows(0, split_index))
                if not unverified_count:
                    self._verify_digest(content.compute_digest())
                if done <= self.resumed_count:
                    continue
                batch = batch.slice_rows(split_index, len(batch))
            content.add_batch(batch)
            yield batch, done
        if unverified_count:
            raise InputError(
                f"cannot resume {self._path}: the data has changed, and now holds fewer than the "
                f"{self.resumed_count:,} inputs that were counted"
            )

    def describe_resumption(self) -> str:
        caveat = ", whose content this checkpoint has no digest to verify"
        return f"after {self.resumed_count} inputs{'' if self._expected_digest else caveat}"

    def _verify_digest(self, digest: str) -> None:
        if self._expected_digest not in (None, digest):
            raise InputError(
                f"cannot resume {self._path}: the data has changed within the "
                f"{self.resumed_count:,} inputs and labels that were counted; "
                "start again without --resume (in Python, resume=False)"
            )

    def save_if_due(
        self, accumulators: Mapping[str, Mergeable], done: int, settings: Settings
    ) -> None:
        """Write the file if the interval has passed. `accumulators` have counted `done` inputs."""
        if time.monotonic() - self._saved_at < self._interval:
            return
        content: dict[str, Any]
        if isinstance(self._content, SegmentDigest):
            content = {"digest": self._content.compute_digest(done), "stops": self._content.stops}
        else:
            content = {"digest": self._content.compute_digest()}
        progress = {
            "done": done,
            "world": self._shard.world,
            "data": self._data_fingerprint,
            "job": self._job,
            "content": content,
            "settings": asdict(settings),
        }
        started_at = time.monotonic()
        header, tensors = _pack_states(accumulators)
        storage.write(self._path, header | {"progress": progress}, tensors)
        self._saved_at = time.monotonic()
        if not self._is_interval_fixed:
            duration = self._saved_at - started_at
            self._interval = max(_DEFAULT_SECONDS, duration / _MAX_SAVING_FRACTION)


def _pack_states(accumulators: Mapping[str, Mergeable]) -> State:
    """Combine the accumulators' states, and record which tensors `storage` may narrow."""
    entries = {}
    packed: dict[str, torch.Tensor] = {}
    for name, accumulator in accumulators.items():
        header, tensors = accumulator.export_state()
        is_int64 = {key: tensor.dtype == torch.int64 for key, tensor in tensors.items()}
        entries[name] = {"header": header, "is_int64": is_int64}
        packed |= {f"{name}/{key}": tensor for key, tensor in tensors.items()}
    return {"kind": "checkpoint", "accumulators": entries}, packed


def _unpack_states(header: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, State]:
    if header["kind"] != "checkpoint":  # The first release saved one spectrum, unpacked.
        return {"spectrum": (header, tensors)}
    states = {}
    for name, entry in header["accumulators"].items():
        unpacked = {
            key: tensors.pop(f"{name}/{key}").long() if is_int64 else tensors.pop(f"{name}/{key}")
            for key, is_int64 in entry["is_int64"].items()
        }
        states[name] = entry["header"], unpacked
    return states


def delete_checkpoint(path: files.PathLike, rank: int) -> None:
    """Delete a process's checkpoint, once the result is safe."""
    files.remove_file(_get_rank_path(Path(path), rank))


def _get_rank_path(path: Path, rank: int) -> Path:
    return path.with_stem(f"{path.stem}.rank{rank}") if rank else path

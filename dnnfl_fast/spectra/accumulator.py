"""The base class of per-neuron accumulators: outcome counts, merging, saving and loading."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from dnnfl_fast import kernels
from dnnfl_fast.data import Skipped
from dnnfl_fast.errors import InputError, make_unknown_name_error
from dnnfl_fast.files import PathLike
from dnnfl_fast.fingerprint import fingerprint
from dnnfl_fast.runtime.transfers import upload_tensor
from dnnfl_fast.spectra import storage
from dnnfl_fast.spectra.confusions import Confusions
from dnnfl_fast.spectra.identity import DataIdentity
from dnnfl_fast.spectra.observation import Layout, Observation, encode_outcomes

OUTPUT = "(output)"


class OutcomeCounts(NamedTuple):
    """The numbers of tests under one oracle. A test of a relation is a pair of runs."""

    passed: int
    failed: int
    excluded: int


@dataclass(frozen=True)
class Provenance:
    """Where the counts came from. In a merge, only `settings` other than precision may differ."""

    model: str
    """A fingerprint of its structure and weights."""
    oracles: dict[str, str]
    preprocessing: str | None
    settings: dict[str, Any] = field(default_factory=dict)


class Accumulator:
    """Sums over runs, by outcome. Its whole state is a header and additive tensors.

    A subclass defines what to keep of a batch (`observe`), how to add that once the outcomes are
    known (`_add_observation`), and which sums it has (`_allocate_sums`, `options`).
    """

    kind: ClassVar[str]

    def __init__(self, group_count: int = 2) -> None:
        self.group_count = group_count
        """Outcomes from 0 to `group_count - 1` are counted, and `group_count` is excluded."""
        self.layout = Layout({})
        self.provenance: Provenance | None = None
        self.skipped: list[Skipped] = []
        self.confusions = Confusions()
        """Empty unless `localize` ran the tests."""
        self.data_identity = DataIdentity()
        self._state = {"runs": torch.zeros(group_count + 1, dtype=torch.int64, device="cpu")}
        self._stream: torch.cuda.Stream | None = None

    @property
    def options(self) -> dict[str, Any]:
        """The constructor's arguments."""
        raise NotImplementedError

    def get_neuron_shape(self, shape: Sequence[int], axis: int) -> tuple[int, ...]:
        """Return a site's neuron shape, given its per-input shape and channel axis (batch: 0)."""
        return (shape[axis - 1],)

    def observe(
        self, layout: Layout, rows: int, device: torch.device, axes: Mapping[str, int]
    ) -> Observation:
        raise NotImplementedError

    def _allocate_sums(self, neurons: int, device: torch.device) -> dict[str, Tensor]:
        """Return zeros for each sum; the last dimension runs over the neurons."""
        raise NotImplementedError

    def _add_observation(self, observation: Any, outcomes: Tensor) -> None:
        raise NotImplementedError

    def _flush_updates(self) -> None:
        """Apply pending updates, and synchronize the sums with the current CUDA stream."""
        self._synchronize_stream(self.device)

    @property
    def device(self) -> torch.device:
        return self._state["runs"].device

    @property
    def layers(self) -> list[str]:
        return list(self.layout.names)

    @property
    def passed(self) -> int:
        """Passing runs. Both runs of a relation's pair count."""
        return self._read_counts("runs")[kernels.PASSED]

    @property
    def failed(self) -> int:
        return self._read_counts("runs")[kernels.FAILED]

    @property
    def excluded(self) -> int:
        """Runs excluded from every count, because their test produced NaN or infinity."""
        return self._read_counts("runs")[-1]

    @property
    def nonfinite(self) -> dict[str, int]:
        """For each layer that gave a NaN or an infinity, in how many runs; earliest first."""
        counts = self._read_counts("nonfinite") if self.layout.names else [0]
        return {name: n for name, n in zip([*self.layers, OUTPUT], counts, strict=True) if n}

    @property
    def tests(self) -> dict[str, OutcomeCounts]:
        """The tests under each oracle, if `collect` ran them."""
        names = self.provenance.oracles if self.provenance else ()
        return {name: OutcomeCounts(*self._read_counts(f"tests/{name}")) for name in names}

    @torch.inference_mode(False)
    def open(self, layout: Layout, device: torch.device, provenance: Provenance | None) -> None:
        """Allocate the sums for `layout` and the counts for `provenance`, unless they exist."""

        def create_zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int64, device=device)

        if layout.names and not self.layout.names:
            layers = len(layout.names)
            sums = self._allocate_sums(layout.starts[-1], device)
            self._state = sums | {
                "runs": create_zeros(self.group_count + 1),
                "nonfinite": create_zeros(layers + 1),
                "positions": create_zeros(self.group_count, layers),
            }
            self._sums, self.layout = list(sums), layout
        if provenance and not self.provenance:
            self.provenance = provenance
            for name in provenance.oracles:
                self._state[f"tests/{name}"] = create_zeros(3).to(self.device)

    @torch.inference_mode(False)
    def add(self, runs: Sequence[Observation], outcomes: Tensor, oracle: str | None = None) -> None:
        """Count a batch of tests. Each has a run in every observation, which shares its outcome."""
        device = runs[0].flags.device
        self._move_state(device)
        flags = torch.cat([run.flags for run in runs], 1) if len(runs) > 1 else runs[0].flags
        group_count = self.group_count
        outcomes = upload_tensor(outcomes, device).to(
            torch.uint8 if group_count == 2 else torch.long
        )
        outcomes = torch.where(flags.amax(1) > 0, group_count, outcomes).contiguous()
        tally = encode_outcomes(outcomes, group_count + 1).sum(1)
        for run in runs:
            self._add_observation(run, outcomes)
            self._state["positions"] += run.count_positions(outcomes, tally)
            self._state["nonfinite"] += run.flags.sum(0)
        self._state["runs"].add_(tally, alpha=len(runs))
        if oracle is not None:
            self._state[f"tests/{oracle}"] += tally

    def _move_state(self, device: torch.device) -> None:
        """Prepare the sums for an update on the current stream of `device`."""
        if device != self.device:
            self._flush_updates()
            self._state = {name: upload_tensor(each, device) for name, each in self._state.items()}
        self._synchronize_stream(device)

    def get_tensors(self) -> dict[str, Tensor]:
        """Return views of all additive tensors, by name."""
        self._flush_updates()
        if not self.layout.names:
            return dict(self._state)
        tensors = dict(self._state)
        for kind in self._sums:
            tensors |= {f"{kind}/{k}": v for k, v in self.layout.split(tensors.pop(kind)).items()}
        for kind, names in (("positions", self.layers), ("nonfinite", [*self.layers, OUTPUT])):
            parts = zip(names, tensors.pop(kind).unbind(-1), strict=True)
            tensors |= {f"{kind}/{name}": part for name, part in parts}
        return tensors

    def _build_header(self) -> dict[str, Any]:
        """Return the state other than the tensors, as JSON values."""
        return {
            "kind": self.kind,
            "options": self.options,
            "layers": [[name, list(shape)] for name, shape in self.layout.shapes.items()],
            "provenance": asdict(self.provenance) if self.provenance else None,
            "skipped": [list(entry) for entry in self.skipped],
            "confusions": self.confusions.to_json(),
            "data_identity": self.data_identity.to_json(),
        }

    def export_state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the header and the tensors that `merge_state` takes."""
        return self._build_header(), self.get_tensors()

    @torch.inference_mode(False)
    def merge_state(
        self, header: Mapping[str, Any], tensors: Mapping[str, Tensor], allow_overlap: bool = True
    ) -> None:
        """Add another accumulator's state, or raise InputError and change nothing."""
        layout = Layout(dict(header["layers"]))
        provenance = Provenance(**header["provenance"]) if header["provenance"] else None
        if mismatch := self._describe_mismatch(header, layout, provenance):
            raise InputError(f"cannot merge spectra with different {mismatch}")
        identity = DataIdentity.from_json(header.get("data_identity"))
        if not allow_overlap and (overlap := self._describe_overlap(identity, provenance, tensors)):
            raise InputError(
                f"merging would count inputs twice: {overlap}. If the data really repeats them, "
                "pass --allow-overlap (in Python, allow_overlap=True)"
            )
        self.open(layout, self.device, provenance)
        self._add_tensors(tensors)
        self.skipped += [Skipped(*entry) for entry in header["skipped"]]
        self.confusions.merge_state(header["confusions"])
        self.data_identity.merge(identity)

    def _add_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        current = self.get_tensors()
        for name, tensor in tensors.items():
            current[name] += tensor.to(self.device)

    def merge(self, other: "Accumulator", *, allow_overlap: bool = False) -> Self:
        """Add `other` in place.

        Args:
            other: An accumulator of the same kind, model, oracles and layers, over other inputs.
            allow_overlap: Add it even if both have counted the same inputs.

        Returns:
            This accumulator. If InputError is raised instead, it is unchanged.
        """
        if not isinstance(other, Accumulator):
            raise InputError(f"cannot merge a {type(other).__name__} into a {self.kind}")
        self.merge_state(other._build_header(), other.get_tensors(), allow_overlap)
        return self

    def save(self, path: PathLike) -> None:
        """Write the accumulator atomically.

        Args:
            path: The safetensors file to write.
        """
        storage.write(path, self._build_header(), self.get_tensors())

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read an accumulator.

        Args:
            path: A file that `save` wrote. The checkpoint of an unfinished run is refused.

        Returns:
            The accumulator, on the CPU.
        """
        header, tensors = read_finished(path, cls.kind)
        loaded = cls(**header["options"])
        loaded.merge_state(header, tensors)
        return loaded

    def __getstate__(self) -> dict[str, Any]:
        self._flush_updates()
        return vars(self) | {"_stream": None}

    def _describe_mismatch(
        self, header: Mapping[str, Any], layout: Layout, provenance: Provenance | None
    ) -> str | None:
        pairs: dict[str, tuple[Any, ...]] = {"kinds": (self.kind, header["kind"])}
        options = self.options, header["options"]
        for key in options[0] | options[1]:
            name, (first, second) = f"{key.removesuffix('s')}s", (each.get(key) for each in options)
            if isinstance(first, dict) and isinstance(second, dict):
                for entry in first | second:
                    pairs[f"{name} ({entry!r})"] = first.get(entry), second.get(entry)
            else:
                pairs[name] = first, second
        if self.provenance and provenance:
            pairs["precisions"] = (
                self.provenance.settings.get("precision"),
                provenance.settings.get("precision"),
            )
            pairs["models"] = self.provenance.model, provenance.model
            pairs["oracles"] = self.provenance.oracles, provenance.oracles
            if self.provenance.preprocessing and provenance.preprocessing:
                pairs["preprocessing"] = self.provenance.preprocessing, provenance.preprocessing
        if self.layout.names and layout.names:
            for name in self.layout.shapes | layout.shapes:
                shapes = (side.shapes.get(name, "absent") for side in (self.layout, layout))
                pairs[f"layers ({name!r})"] = tuple(shapes)
        mismatches = (
            f"{key}: {a!s:.400} and {b!s:.400}" for key, (a, b) in pairs.items() if a != b
        )
        return next(mismatches, None)

    def _describe_overlap(
        self, identity: DataIdentity, provenance: Provenance | None, tensors: Mapping[str, Tensor]
    ) -> str | None:
        if overlap := self.data_identity.describe_overlap(identity):
            return overlap
        # A run saved without input hashes is recognized by its counts alone.
        has_hashes = len(identity.get_hashes()) and len(self.data_identity.get_hashes())
        if self.provenance and provenance and not has_hashes and self.passed + self.failed:
            current = self.get_tensors()
            if current.keys() == tensors.keys() and all(
                torch.equal(current[name], tensors[name].to(current[name])) for name in current
            ):
                return "all of their counts are equal"
        return None

    def _get_layer_index(self, name: str) -> int:
        if name not in self.layout.index:
            raise make_unknown_name_error("layer", name, self.layout.names)
        return self.layout.index[name]

    def _read_counts(self, name: str) -> list[int]:
        self._synchronize_stream(self.device)
        return self._state[name].tolist()

    def _synchronize_stream(self, device: torch.device) -> None:
        """Make the current stream wait for the last one that touched the sums."""
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        if stream and self._stream and stream != self._stream:
            stream.wait_stream(self._stream)
        self._stream = stream


def read_finished(path: PathLike, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the header and tensors of a saved accumulator, and refuse a checkpoint."""
    header, tensors = storage.read(path, kind)
    identity = header.setdefault("data_identity", DataIdentity().to_json())
    if not identity["run_ids"] and "runs" in tensors and tensors["runs"].any():
        # Filled by `update`, or saved before runs had IDs: a copy has the same content.
        identity["run_ids"] = [fingerprint(header["provenance"], tensors)]
    return header, tensors

"""The coverage accumulator: one bit for each item of each criterion."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from dnnfl_fast import kernels
from dnnfl_fast.adequacy.activations import BatchActivations
from dnnfl_fast.adequacy.criteria import (
    BoundCriterion,
    Criteria,
    Criterion,
    CriterionContext,
    ItemSpace,
    parse_criterion,
    select_criteria,
)
from dnnfl_fast.adequacy.neurons import ActivationConverter, require_finite, require_unit
from dnnfl_fast.adequacy.orders import count_items
from dnnfl_fast.adequacy.profile import NeuronSchema, Profile
from dnnfl_fast.errors import InputError, make_unknown_name_error
from dnnfl_fast.files import PathLike
from dnnfl_fast.harness import State
from dnnfl_fast.spectra import Layout, storage


@dataclass(frozen=True)
class ItemCounts:
    """The covered items and all items of one criterion, in total and by layer."""

    covered: int
    items: int
    layers: dict[str, "ItemCounts"] = field(default_factory=dict, repr=False)

    @property
    def share(self) -> float:
        return self.covered / self.items if self.covered else 0.0


@dataclass(frozen=True)
class _Bitset:
    items: ItemSpace
    profile_fingerprint: str | None
    """Of the part of the profile that defines the items."""
    bits: Tensor

    def count_range(self, start: int, stop: int) -> int:
        """Count the covered items with an ID in range(start, stop)."""
        size = kernels.WORD_BITS
        words = self.bits[start // size : kernels.count_words(stop)]
        first, last = (int(words[index]) % (1 << size) for index in (0, -1))
        outside_count = (first % (1 << start % size)).bit_count()
        outside_count += (last >> ((stop - 1) % size + 1)).bit_count()
        return int(count_items(kernels.Marks(words[None], len(words) * size))) - outside_count


class Coverage:
    """The set of items that any input has hit. Index it by criterion for `ItemCounts`.

    `coverage` fills one from a model and data. With hooks of your own, call `update`.

    Args:
        criteria: Names or `Criterion` objects. By default NC and TKNC, and with a `profile` also
            KMNC, NBC and SNAC.
        profile: The training profile, for the criteria that need one.
        unit: "channel" or "element". By default the profile's, or else "channel".
    """

    def __init__(
        self,
        criteria: Criteria | None = None,
        profile: Profile | None = None,
        unit: str | None = None,
    ) -> None:
        if not isinstance(profile, Profile | None):
            raise InputError(f"profile must be a Profile, got {type(profile).__name__}")
        self.criteria = {c.name: c for c in select_criteria(criteria, profile is not None)}
        self.schema = NeuronSchema(unit or (profile.schema.unit if profile else "channel"))
        require_unit(self.schema.unit)
        if profile:
            self.schema = profile.schema.merge(self.schema, "the profile")
        self.inputs = 0
        self._profile = profile
        with_extremes = any(criterion.needs_extremes for criterion in self.criteria.values())
        self._convert_activations = ActivationConverter(self.schema.unit, with_extremes)
        self._bitsets: dict[str, _Bitset] = {}
        self._binding: tuple[Layout, torch.device, dict[str, BoundCriterion]] | None = None
        """The criteria that `update` has bound, and their layout and device."""

    def __getitem__(self, criterion: str | Criterion) -> ItemCounts:
        name = parse_criterion(criterion).name
        if name not in self.criteria:
            raise make_unknown_name_error("criterion", name, self.criteria)
        if (bitset := self._bitsets.get(name)) is None:
            return ItemCounts(0, 0)
        layers = {
            layer: ItemCounts(
                sum(bitset.count_range(start, stop) for start, stop in ranges),
                sum(stop - start for start, stop in ranges),
            )
            for layer, ranges in bitset.items.layers.items()
        }
        return ItemCounts(bitset.count_range(0, bitset.items.span), bitset.items.count, layers)

    def update(self, activations: Mapping[str, Tensor]) -> None:
        """Add a batch of activations. Only the neuron criteria support this.

        Args:
            activations: Batch-first tensors by layer name, with channels in dimension 1.
        """
        neurons = self._convert_activations(activations)
        key = neurons.layout, neurons.values.device
        if not self._binding or self._binding[:2] != key:
            for name, criterion in self.criteria.items():
                if criterion.reads != "neurons":
                    raise InputError(f"{name} needs the model: use coverage()")
                if criterion.profile_part and not self._profile:
                    raise InputError(f"{name} needs a profile")
            schema = NeuronSchema.from_layout(self.schema.unit, neurons.layout)
            schema = self.schema.merge(schema, "the coverage")
            context = CriterionContext(*key, self._profile or Profile())
            self._binding = *key, self.bind_criteria(schema, context)
        batch = BatchActivations(neurons)
        marks = {name: bound.compute_marks(batch) for name, bound in self._binding[2].items()}
        require_finite(neurons.values.nonfinite)
        self.add_marks(marks)

    def bind_criteria(
        self, schema: NeuronSchema, context: CriterionContext
    ) -> dict[str, BoundCriterion]:
        """Bind every criterion to `context`, and allocate its bitset."""
        bound = {name: criterion.bind(context) for name, criterion in self.criteria.items()}
        parts = {criterion.profile_part for criterion in self.criteria.values()}
        fingerprints = {part: part and context.profile.compute_fingerprint(part) for part in parts}
        bitsets = {}
        for name, criterion in self.criteria.items():
            word_count = kernels.count_words(bound[name].items.span)
            bits = torch.zeros(word_count, dtype=torch.int64, device=context.device)
            bitsets[name] = _Bitset(bound[name].items, fingerprints[criterion.profile_part], bits)
        self._merge_bitsets(schema, bitsets)
        return bound

    def add_marks(self, marks: Mapping[str, kernels.Marks]) -> dict[str, tuple[Tensor, Tensor]]:
        """Add a batch in order. Return each input's counts of items and of newly covered items."""
        counts = {}
        for name, batch in marks.items():
            bitset = self._bitsets[name]
            if bitset.bits.device != batch.data.device:
                bitset = replace(bitset, bits=bitset.bits.to(batch.data.device))
                self._bitsets[name] = bitset
            counts[name] = kernels.cover_items(batch, bitset.bits)
        self.inputs += len(batch.data)
        return counts

    def merge(self, other: "Coverage") -> Self:
        """Add `other` in place.

        Args:
            other: A coverage with the same criteria, layers, weights and training profile.

        Returns:
            This coverage. If InputError is raised instead, it is unchanged.
        """
        if not isinstance(other, Coverage):
            raise InputError(f"cannot merge a {type(other).__name__} into a Coverage")
        self.merge_state(*other.export_state())
        return self

    def export_state(self) -> State:
        """Return the header and the bitsets that `save` writes."""
        header = {
            "kind": "coverage",
            "criteria": list(self.criteria),
            "basis": asdict(self.schema),
            "inputs": self.inputs,
            "sets": {k: [asdict(v.items), v.profile_fingerprint] for k, v in self._bitsets.items()},
        }
        return header, {name: bitset.bits for name, bitset in self._bitsets.items()}

    def merge_state(self, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        """Add an exported state, or raise InputError and change nothing."""
        if set(header["criteria"]) != set(self.criteria):
            actual, expected = " ".join(header["criteria"]), " ".join(self.criteria)
            raise InputError(f"the other coverage has the criteria {actual}, not {expected}")
        bitsets = {
            name: _Bitset(ItemSpace(**items), profile_fingerprint, tensors[name].long())
            for name, (items, profile_fingerprint) in header["sets"].items()
        }
        self._merge_bitsets(NeuronSchema(**header["basis"]), bitsets)
        self.inputs += header["inputs"]

    def save(self, path: PathLike) -> None:
        """Write the coverage atomically.

        Args:
            path: The safetensors file to write.
        """
        storage.write(path, *self.export_state())

    @classmethod
    def load(cls, path: PathLike, profile: Profile | None = None) -> Self:
        """Read a coverage.

        Args:
            path: A file that `save` wrote.
            profile: Needed only to call `update` afterwards.

        Returns:
            The coverage, on the CPU.
        """
        header, tensors = storage.read(path, "coverage")
        loaded = cls(header["criteria"], profile, header["basis"]["unit"])
        loaded.merge_state(header, tensors)
        return loaded

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_binding": None}

    def __repr__(self) -> str:
        shares = "".join(f", {name}={self[name].share:.2%}" for name in self.criteria)
        return f"Coverage(inputs={self.inputs}{shares})"

    def _merge_bitsets(self, schema: NeuronSchema, bitsets: Mapping[str, _Bitset]) -> None:
        schema = schema.merge(self.schema, "the other coverage")
        pairs = {name: (self._bitsets.get(name, added), added) for name, added in bitsets.items()}
        for name, (old, added) in pairs.items():
            if (old.items, old.profile_fingerprint) != (added.items, added.profile_fingerprint):
                raise InputError(f"the other coverage measured {name} against another profile")
        self.schema = schema
        for name, (old, added) in pairs.items():
            self._bitsets[name] = replace(old, bits=old.bits | added.bits.to(old.bits.device))

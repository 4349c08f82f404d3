"""The statistics of the training data that criteria need, computed once and saved."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import torch
from torch import Tensor

from dnnfl_fast.adequacy.neurons import (
    ActivationConverter,
    NeuronValues,
    require_finite,
    require_unit,
)
from dnnfl_fast.errors import InputError
from dnnfl_fast.files import PathLike
from dnnfl_fast.fingerprint import fingerprint
from dnnfl_fast.harness import Harness
from dnnfl_fast.spectra import Layout, storage

RANGES, TRACES = "ranges", "traces"
_CACHED_ELEMENTS = 1 << 19


@dataclass(frozen=True)
class NeuronSchema:
    """What two runs must share for their neurons to be the same. None matches any value."""

    unit: str
    layers: list[Any] | None = None
    """Each layer's [name, shape], in order."""
    model: str | None = None
    preprocessing: str | None = None
    precision: str | None = None

    @classmethod
    def from_layout(cls, unit: str, layout: Layout, harness: Harness | None = None) -> Self:
        layers = [[name, list(shape)] for name, shape in layout.shapes.items()]
        if harness is None:
            return cls(unit, layers)
        origin = harness.create_provenance()
        return cls(unit, layers, origin.model, origin.preprocessing, harness.settings.precision)

    @property
    def layout(self) -> Layout:
        return Layout(dict(self.layers or ()))

    def merge(self, other: "NeuronSchema", owner_name: str) -> "NeuronSchema":
        """Return the known fields of both. A conflict raises InputError, naming `owner_name`."""
        known = {name: value for name, value in vars(self).items() if value is not None}
        for name, value in known.items():
            if (other_value := getattr(other, name)) in (None, value):
                continue
            if name == "model":
                raise InputError(f"{owner_name} is of another model, or of other weights")
            if name == "layers":
                pairs = zip([*value, "absent"], [*other_value, "absent"], strict=False)
                value, other_value = next(pair for pair in pairs if pair[0] != pair[1])
            raise InputError(f"{owner_name} differs in its {name}: {value}, against {other_value}")
        return NeuronSchema(**asdict(other) | known)


class Profile:
    """Each neuron's range and standard deviation and, if requested, traces and paths.

    `fit` creates one from a model and its training data. With hooks of your own, call `update`.

    Args:
        unit: "channel" for each channel's mean, or "element" for every element.
    """

    def __init__(self, unit: str = "channel") -> None:
        require_unit(unit)
        self.schema = NeuronSchema(unit)
        self.inputs = 0
        self.skipped = 0
        """The number of training files that could not be read."""
        self.parts: dict[str, dict[str, Tensor]] = {}
        self.trace_layers: list[str] = []

    def update(self, activations: Mapping[str, Tensor]) -> None:
        """Add a batch of training activations to the ranges.

        Args:
            activations: Batch-first tensors by layer name, with channels in dimension 1.
        """
        unit = self.schema.unit
        neurons = ActivationConverter(unit)(activations)
        schema = self.schema.merge(NeuronSchema.from_layout(unit, neurons.layout), "the profile")
        self.add_neurons(neurons)
        self.schema = schema

    @torch.no_grad()
    def add_neurons(self, neurons: NeuronValues) -> None:
        """Add a batch, combining variances by the formula of Chan, Golub and LeVeque."""
        if not (row_count := neurons.values.rows):
            return
        layers, width = neurons.layers, neurons.values.neurons
        if layers[0].is_cpu:  # In blocks of columns that fit the cache, to read memory once.
            width = max(1024, _CACHED_ELEMENTS // row_count)
        blocks = [_compute_statistics(block) for layer in layers for block in layer.split(width, 1)]
        low, high, mean, squares = map(torch.cat, zip(*blocks, strict=True))
        if not (low.amin().isfinite() & high.amax().isfinite()):
            require_finite(torch.cat([~layer.isfinite() for layer in layers], 1).any(1))
        mean, squares = mean.double(), squares.double()
        if self.inputs:
            previous = self.get_part(RANGES, low.device)
            shift, weight = mean.sub_(previous["mean"]), row_count / (self.inputs + row_count)
            low, high = low.clamp_(max=previous["low"]), high.clamp_(min=previous["high"])
            squares.add_(previous["squares"]).addcmul_(shift, shift, value=self.inputs * weight)
            mean = shift.mul_(weight).add_(previous["mean"])
        self.parts[RANGES] = {"low": low, "high": high, "mean": mean, "squares": squares}
        self.inputs += row_count

    def get_part(self, name: str, device: torch.device) -> dict[str, Tensor]:
        """Return the tensors of the part `name` on `device`, or raise InputError."""
        if name not in self.parts:
            raise InputError(
                f"the profile holds no {name}: make one from the training data, with these criteria"
            )
        return {key: tensor.to(device) for key, tensor in self.parts[name].items()}

    def compute_bounds(self, device: torch.device, margin: float = 0.0) -> tuple[Tensor, Tensor]:
        """Return each neuron's minimum and maximum, widened by `margin` standard deviations."""
        ranges = self.get_part(RANGES, device)
        padding = margin * (ranges["squares"] / self.inputs).sqrt() if margin else 0
        return (ranges["low"] - padding).float(), (ranges["high"] + padding).float()

    def get_traces(self, device: torch.device) -> tuple[Tensor, Tensor | None]:
        """Return the training traces and their predictions, as LSA and DSA take them."""
        part = self.get_part(TRACES, device)
        return part["values"], part.get("predictions")

    def compute_fingerprint(self, part_name: str) -> str:
        """Return a digest of one part. Saved coverage files record it."""
        return fingerprint(sorted(self.get_part(part_name, torch.device("cpu")).items()))

    def save(self, path: PathLike) -> None:
        """Write the profile atomically.

        Args:
            path: The safetensors file to write.
        """
        header = {
            "kind": "profile",
            "basis": asdict(self.schema),
            "inputs": self.inputs,
            "skipped": self.skipped,
            "traced": self.trace_layers,
        }
        tensors = {f"{name}|{k}": v for name, part in self.parts.items() for k, v in part.items()}
        storage.write(path, header, tensors)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a profile.

        Args:
            path: A file that `save` wrote.

        Returns:
            The profile, on the CPU.
        """
        header, tensors = storage.read(path, "profile")
        profile = cls()
        profile.schema = NeuronSchema(**header["basis"])
        profile.inputs, profile.skipped = header["inputs"], header["skipped"]
        profile.trace_layers = header["traced"]
        for name, tensor in tensors.items():
            part_name, _, key = name.partition("|")
            is_narrowed = tensor.dtype in (torch.int16, torch.int32)
            profile.parts.setdefault(part_name, {})[key] = tensor.long() if is_narrowed else tensor
        return profile

    def __repr__(self) -> str:
        return f"Profile(inputs={self.inputs}, parts={list(self.parts)})"


def _compute_statistics(values: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return each column's minimum, maximum, mean and sum of squared deviations."""
    mean = values.mean(0)
    return values.amin(0), values.amax(0), mean, (values - mean).square_().sum(0)

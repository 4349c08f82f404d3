"""Mapping suspects to the rows of the tensors that a repair may change."""

import random
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dnnfl_fast.errors import InputError, make_unknown_name_error, require_count
from dnnfl_fast.graph.units import UnitGroup, UnitLayout, get_model_state
from dnnfl_fast.runtime import ParameterEdit, TensorEdit
from dnnfl_fast.spectra import Suspect
from dnnfl_fast.training import Rows

Suspects = Sequence[Suspect | tuple[str, int | Sequence[int]]]


class Location(NamedTuple):
    layer: str
    channel: int | None
    """None for the whole layer."""

    def __str__(self) -> str:
        name = self.layer or "the whole model"
        return name if self.channel is None else f"{name} channel {self.channel}"


def parse_locations(suspects: Suspects) -> list[Location]:
    """Validate `suspects`, and return their distinct locations."""
    if not isinstance(suspects, list | tuple) or not suspects:
        raise InputError(f"suspects must be a list of one or more, got {suspects!r:.80}")
    return list(dict.fromkeys(map(_parse_location, suspects)))


def _parse_location(suspect: Any) -> Location:
    pair = (suspect.layer, suspect.index) if isinstance(suspect, Suspect) else suspect
    if not isinstance(pair, list | tuple) or len(pair) != 2 or not isinstance(pair[0], str):
        raise InputError(f"each of suspects must be a Suspect or (layer, index), got {pair!r:.80}")
    layer, index = pair[0], pair[1] if isinstance(pair[1], list | tuple) else [pair[1]]
    if len(index) > 1:
        raise InputError(f"an index in {layer!r} must be (channel,) or (), got {tuple(index)}")
    for channel in index:
        require_count(f"a channel of {layer!r}", channel, least=0)
    return Location(layer, int(index[0]) if index else None)


class TensorLocator:
    """Finds the tensors of a location.

    A layer and its batch normalization are one location, under either name. The name of a module
    that is no unit group stands for all of its tensors.
    """

    def __init__(self, model: nn.Module, groups: Mapping[str, UnitGroup]) -> None:
        self.groups, self._state = groups, get_model_state(model)
        self.layouts: dict[Tensor, UnitLayout] = {}
        self._tensors: dict[str, list[Tensor]] = {
            name: list(chain(module.parameters(), module.buffers()))
            for name, module in model.named_modules(remove_duplicate=False)
        }
        self._containers = {name for name, module in model.named_modules() if module._modules}
        for group in groups.values():
            for role, tensor in group.tensors.items():
                self.layouts.setdefault(tensor, group.layouts[role])
            for name in filter(None, (group.name, group.norm)):
                self._tensors[name] = list(group.tensors.values())
                self._containers.discard(name)
        for key, tensor in self._state.items():
            self._tensors.setdefault(key, [tensor])

    def get_layout(self, tensor: Tensor) -> UnitLayout:
        """Return where the units lie in one of the model's tensors."""
        return self.layouts.get(tensor, UnitLayout())

    def has_weights(self, location: Location) -> bool:
        return bool(self._get_tensors(location))

    def find_rows(self, locations: Iterable[Location]) -> Rows:
        """Return the rows of `locations`, or raise an InputError for an invalid one."""
        rows: dict[Tensor, list[int] | None] = {}
        for location in locations:
            name, channel = location
            if name.partition("#")[0] not in self._tensors:
                raise make_unknown_name_error("layer", name, self.groups)
            if not (tensors := self._get_tensors(location)):
                raise InputError(f"{location} has no weights of its own: name a layer that has")
            for tensor in tensors:
                count = len(self.get_layout(tensor).to_rows(tensor))
                if channel is not None and channel >= count:
                    raise InputError(f"{name!r} has {count} channels, got channel {channel}")
                known = rows.get(tensor, [])
                rows[tensor] = (
                    None if channel is None or known is None else sorted({*known, channel})
                )
        return rows

    def sample_controls(self, locations: Sequence[Location], seed: int) -> list[Location]:
        """Sample as many other channels, and as many other whole layers, as `locations` has."""
        rows, generator = self.find_rows(locations), random.Random(seed)
        kinds = {self.groups[name].kind for name, _ in locations if name in self.groups}
        layers, channels = [], []
        for name, group in self.groups.items():
            taken = rows.get(group.tensors[group.main_role], ())
            if taken is not None and (group.is_layer or group.kind in kinds):
                layers += [] if taken else [Location(name, None)]
                channels += [Location(name, c) for c in range(group.channels) if c not in taken]
        layer_count = sum(location.channel is None for location in locations)
        pools = (layers, layer_count), (channels, len(locations) - layer_count)
        return [each for pool, n in pools for each in generator.sample(pool, min(n, len(pool)))]

    def is_within(self, edit: ParameterEdit, rows: Rows) -> bool:
        """Whether `edit` changes nothing but `rows`."""
        for old, new in edit.compute_tensors(self._state).items():
            differs = self.get_layout(old).to_rows(~new.isclose(old, 0, 0, equal_nan=True))
            changed = differs.reshape(len(differs), -1).any(1).nonzero()[:, 0].tolist()
            if (allowed := rows.get(old, ())) is not None and not set(changed) <= set(allowed):
                return False
        return True

    def create_restoring_edit(self, rows: Rows, reference: nn.Module) -> TensorEdit | None:
        """Return the edit that copies `rows` from the same keys of `reference`, if any differs."""
        values, reference_state = {}, get_model_state(reference)
        for key, old in self._state.items():
            new = reference_state.get(key)
            if old in rows and new is not None and new.shape == old.shape and not new.is_quantized:
                new, layout = new.detach().to(old), self.get_layout(old)
                if (units := rows[old]) is not None:
                    new = layout.replace_rows(old, units, layout.to_rows(new)[list(units)])
                if not torch.equal(new, old):
                    values[key] = new
        return TensorEdit(values) if values else None

    def _get_tensors(self, location: Location) -> list[Tensor]:
        name = location.layer.partition("#")[0]
        tensors = [tensor for tensor in self._tensors.get(name, []) if tensor.is_floating_point()]
        if location.channel is None:
            return tensors
        return [] if name in self._containers else [tensor for tensor in tensors if tensor.ndim]

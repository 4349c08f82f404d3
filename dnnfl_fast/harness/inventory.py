"""The sites of a model, and the memory that observing them requires."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from dnnfl_fast import models
from dnnfl_fast.errors import InputError, ModelError, require_count
from dnnfl_fast.graph import Layers, select_sites
from dnnfl_fast.harness.harness import open_harness
from dnnfl_fast.harness.settings import Options, disable_oracles
from dnnfl_fast.importers import ImportedModel
from dnnfl_fast.reported import Reported
from dnnfl_fast.spectra.observation import NEURON_BYTES
from dnnfl_fast.trees import get_tensors

# For a model that declares no size and fails on ImageNet's: CIFAR's and MNIST's.
_FALLBACK_SIDES = (32, 28)


class SiteDescription(NamedTuple):
    name: str
    kind: str
    shape: tuple[int, ...]
    channels: int
    neurons: int
    bytes: int
    """The size of its counters in an element spectrum."""
    default: bool
    """Whether `collect` observes it when no layers are named."""


@dataclass(frozen=True)
class Inventory(Reported):
    reporter = "inventory"

    layers: Sequence[SiteDescription]
    input_shape: tuple[int, ...]
    """Of one input; among several tensors, of the first."""
    not_executed: Sequence[str]
    """Modules with weights that gave no site: never called, or with no batch-first output."""
    notes: dict[str, str] = field(repr=False)


def layers(
    model: nn.Module,
    data: Any = None,
    *,
    input_shape: Sequence[int] | None = None,
    layers: Layers | None = None,
) -> Inventory:
    """List the sites of `model`, by tracing two inputs.

    Args:
        model: It is not modified.
        data: Any kind of data that `collect` takes.
        input_shape: The shape of one input, instead of `data`. By default the model's own.
        layers: Names, globs or module classes that select sites. By default all are listed.

    Returns:
        Each site's shape, and the memory that its counts require.
    """
    if data is not None and input_shape is not None:
        raise InputError("give the data or an input shape, not both")
    module, options = models.unwrap_model(model), disable_oracles({})
    if models.get_device_and_dtype(module)[1] == torch.float64:
        options["precision"] = "float32"
    if data is not None:
        return _build_inventory(model, data, layers, options)
    if input_shape is not None and not isinstance(input_shape, Sequence):
        raise InputError(f"input_shape must be a sequence of sides, got {input_shape!r}")
    specs = module.program.inputs if isinstance(module, ImportedModel) else {}
    if len(specs) > 1 or not all(spec.dtype.is_floating_point for spec in specs.values()):
        names = ", ".join(specs)
        raise InputError(f"the model takes {names}, which a shape does not describe: give DATA")
    for side in input_shape or ():
        require_count("each side of the input shape", side)
    shapes = [tuple(input_shape)] if input_shape else _list_candidate_shapes(module)
    for shape in shapes:
        try:
            inventory = _build_inventory(model, torch.zeros(2, *shape), layers, options)
        except ModelError as error:
            if shape == shapes[-1]:
                raise InputError(f"{error}; give DATA or another --input-shape") from error
        else:
            break
    if len(shapes) > 1:
        inventory.notes["input"] = "its shape is a guess; give DATA or --input-shape"
    return inventory


def _list_candidate_shapes(model: nn.Module) -> list[tuple[int, ...]]:
    if isinstance(model, ImportedModel) and model.input_shape and all(model.input_shape):
        return [tuple(filter(None, model.input_shape))]
    gray, color = (models.choose_recipe(model, lambda n=n: (224, 224, n)) for n in (1, 3))  # type: ignore[misc]
    if color.source != "a guess":
        size = color.crop or color.size or 224
        return [(color.channels, *(size if isinstance(size, tuple) else (size, size)))]
    sides = [color.crop if isinstance(color.crop, int) else 224, *_FALLBACK_SIDES]
    return [*dict.fromkeys((r.channels, side, side) for side in sides for r in (color, gray))]


def _build_inventory(
    model: nn.Module, data: Any, selection: Layers | None, options: Options
) -> Inventory:
    with open_harness(model, data, options, all_outputs=True) as harness:
        trace = harness.trace
        default_sites = select_sites(harness.model, trace, None)
        sites = select_sites(harness.model, trace, selection or "*")
        not_executed = [
            name
            for name, module in harness.model.named_modules()
            if name and name not in trace.sites and next(module.parameters(False), None) is not None
        ]
    rows = []
    for site in sites:
        neurons = math.prod(site.shape)
        sizes = neurons, neurons * NEURON_BYTES
        rows.append(
            SiteDescription(
                site.name, site.kind, site.shape, site.channels, *sizes, site in default_sites
            )
        )
    harness.notes.pop("kernels")
    input_shape = tuple(get_tensors(trace.inputs)[0].shape[1:])
    return Inventory(rows, input_shape, not_executed, harness.notes)

"""The operators on the training program: LR, LAs and AFRs."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from dnnfl_fast import models
from dnnfl_fast.errors import make_unknown_name_error
from dnnfl_fast.graph import Trace
from dnnfl_fast.graph.units import UnitGroup, units_of
from dnnfl_fast.mutation.rewiring import Rewiring, find_activations, find_rewirable_operation
from dnnfl_fast.runtime import OperationRef, copy_model

_ACTIVATIONS = {"relu": "ReLU", "tanh": "Tanh", "sigmoid": "Sigmoid"}
_NORMALIZATIONS = {1: "BatchNorm1d", 2: "BatchNorm1d", 3: "BatchNorm2d", 4: "BatchNorm3d"}
"""Keyed by the number of dimensions of one input's activations."""


@dataclass(frozen=True)
class ProgramMutant:
    """A fault in the architecture, made before training."""

    operator: str
    layer: str
    step: OperationRef | None = None
    """What LR or AFRs bypasses."""
    inserted: str | None = None
    """The class in `torch.nn` of the module that LAs runs on the layer's output."""
    channels: int = 0

    @property
    def target(self) -> str:
        return f"{self.inserted} after {self.layer}" if self.inserted else self.layer

    def apply(self, model: nn.Module) -> nn.Module:
        """Return an independent, trainable mutated copy of `model`, of the same class."""
        if self.step:
            return Rewiring(self.step, times=0).apply(model)
        mutated = copy_model(model)
        if self.layer not in (modules := dict(mutated.named_modules())):
            raise make_unknown_name_error("layer", self.layer, modules)
        if self.inserted not in (known := [*_ACTIVATIONS.values(), *_NORMALIZATIONS.values()]):
            raise make_unknown_name_error("module to insert", self.inserted, known)
        parent, module_class = modules[self.layer], getattr(nn, self.inserted)
        added = (
            module_class()
            if self.inserted in _ACTIVATIONS.values()
            else module_class(self.channels)
        )
        # As the layer's child it is trained, moved and saved, but no Sequential runs it again.
        parent.inserted = added.to(*models.get_device_and_dtype(parent)).train(parent.training)
        parent.register_forward_hook(_run_inserted)
        return mutated


def _run_inserted(parent: Any, inputs: Any, output: Tensor) -> Any:
    # A copy, since what follows may work in place, and tanh needs its result for its gradient.
    return parent.inserted(output).clone()


def list_program_mutants(model: nn.Module, trace: Trace) -> dict[str, list[ProgramMutant]]:
    """Return every program mutant of a borrowed `model`, by operator."""
    layers = units_of(model, trace).values()
    steps = {layer.name: find_rewirable_operation(trace.graph, layer) for layer in layers}
    return {
        "LR": [ProgramMutant("LR", name, step) for name, step in steps.items() if step],
        "LAs": [mutant for layer in layers for mutant in _list_layer_additions(layer, trace)],
        "AFRs": [ProgramMutant("AFRs", *item) for item in find_activations(trace).items()],
    }


def _list_layer_additions(layer: UnitGroup, trace: Trace) -> list[ProgramMutant]:
    """Return the LAs mutants of a hidden `layer`, except modules that already follow it."""
    site = trace.sites.get(layer.norm or layer.name)
    if not site or site.node not in layer.outputs or trace.graph.output in layer.outputs:
        return []
    class_names = [
        module_class for op, module_class in _ACTIVATIONS.items() if op != layer.activation
    ]
    if not layer.norm and site.axis == 1 and len(site.shape) in _NORMALIZATIONS:
        class_names.append(_NORMALIZATIONS[len(site.shape)])
    return [
        ProgramMutant("LAs", site.name, None, module_class, layer.channels)
        for module_class in class_names
    ]

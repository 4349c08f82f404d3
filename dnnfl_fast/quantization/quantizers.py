"""Quantizers, plans that change them, and what each model format must provide."""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from dnnfl_fast.importers.grid import Grid
from dnnfl_fast.trees import Tensors


@dataclass(frozen=True, eq=False)
class Quantizer:
    """One rounding of a tensor to a lower precision."""

    name: str
    """Unique. For an activation, the module and the node that compute it."""
    kind: Literal["activation", "weight", "bias", "layer"]
    """A `layer` is a module that rounds its own weights and inputs."""
    node: str
    """The node that computes the activation, or that reads the weight."""
    module: str
    """The module of `node`; empty if the exporter did not record it."""
    operations: frozenset[str]
    """The nodes that write or read the rounded tensor. It is removed once all of them are float."""
    tensors: tuple[str, ...] = ()
    """The integer tensors. There are several if reshapes or consumers share the quantizer."""
    grid: Grid | None = None
    """None unless it is fixed before the model runs."""


type AdjustmentKind = Literal["narrowed", "equalized", "rerounded"]


@dataclass(frozen=True, eq=False)
class Adjustment:
    """A change that lowers a quantizer's error without removing it."""

    quantizer: Quantizer
    kind: AdjustmentKind
    """An activation gets a narrower range or a scale per channel, and a weight other integers."""
    grid: Grid
    integers: Tensor | None = None
    """For a weight."""
    float_operations: frozenset[str] = frozenset()
    """The operations that cannot run in integers with `grid`."""
    inserted_count: int = 0
    """The multiplications by a factor per channel that those operations need."""

    def round(self, values: Tensor) -> Tensor:
        """A new tensor: what the adjusted model has in place of `values`."""
        if self.integers is None:
            return self.grid.round(values)
        return self.grid.dequantize(self.integers)


@dataclass(frozen=True)
class Plan:
    """The operations to run in floating point, and adjustments of some remaining quantizers."""

    float_operations: frozenset[str] = frozenset()
    adjustments: Mapping[Quantizer, Adjustment] = field(default_factory=dict)
    effect: float = 0.0
    """For a plan from `list_plans`, the summed effects of the quantizers that it leaves."""

    def is_removed(self, quantizer: Quantizer) -> bool:
        return quantizer.operations <= self.float_operations

    def get_grids(self, kind: AdjustmentKind) -> dict[Quantizer, Grid]:
        return {q: each.grid for q, each in self.adjustments.items() if each.kind == kind}

    @property
    def changed_operations(self) -> frozenset[str]:
        """The float operations, and those that write or read an activation with a new grid."""
        activations = (q for q in self.adjustments if q.kind == "activation")
        return self.float_operations.union(*(quantizer.operations for quantizer in activations))


@dataclass(frozen=True, eq=False)
class Rounding:
    """One application of a quantizer during a floating-point pass."""

    quantizer: Quantizer
    values: Tensor
    compute_rounded: Callable[[], Tensor]
    """Returns a new tensor: what the quantized model has in place of `values`."""
    channel_axis: int
    get_cause: Callable[[], "Rounding"] | None = None
    """For a layer: the rounding of its weights or of its inputs, whichever causes its error."""


type Visitor = Callable[[Rounding], Tensor]
"""Returns the tensor with which the pass continues."""


class Backend(ABC):
    """A quantized model of one format, with the weights of its floating-point reference."""

    name: ClassVar[str]
    suffix: ClassVar[str] = ".pt"
    """Of the file that `save` writes."""
    quantizers: Sequence[Quantizer]
    """In execution order. None is of kind `bias`."""
    batch_size: int | None = None
    """The number of inputs that `run_float` requires, if it is fixed."""
    notes: Mapping[str, str] = {}

    @abstractmethod
    def run_float(self, inputs: Tensors, visit: Visitor) -> Tensors:
        """Run differentiably with no quantizer applied, and call `visit` where each would apply."""

    @abstractmethod
    def build(self, plan: Plan) -> nn.Module:
        """An independent model in this format, with `plan` applied."""

    def create_runtime(self, plan: Plan) -> tuple[nn.Module, Callable[..., Any] | None]:
        """What `call_model` takes to run the model with `plan` applied, in its own runtime."""
        return self.build(plan), None

    def list_adjustments(
        self, quantizers: Collection[Quantizer], batches: Iterable[Tensors]
    ) -> Iterable[Adjustment]:
        """Candidate adjustments of `quantizers`, from the activations for `batches`."""
        return ()

    def list_operations(self) -> list[str]:
        """The operations that are quantized, in execution order."""
        return list(dict.fromkeys(name for q in self.quantizers for name in sorted(q.operations)))

    def get_required_operations(self, quantizer: Quantizer) -> frozenset[str]:
        """The operations that must run in float for the runtime to omit `quantizer`."""
        return quantizer.operations

    def create_removal_plan(self, quantizers: Iterable[Quantizer]) -> Plan:
        return Plan(frozenset().union(*map(self.get_required_operations, quantizers)))

    def get_source_name(self, operation: str) -> str:
        """The name by which the format's quantization tool knows `operation`."""
        return operation

    def list_ranges(self, plan: Plan) -> dict[str, tuple[float, float]]:
        """The new ranges of `plan`, by the name that the quantization tool has for each tensor."""
        return {q.node: grid.get_range() for q, grid in plan.get_grids("narrowed").items()}

    def count_bytes(self, model: nn.Module) -> int:
        """The size of `model`, which `build` returned, when it is saved."""
        torch.save(model.state_dict(), buffer := io.BytesIO())
        return buffer.tell()

    def save(self, model: nn.Module, path: Path) -> None:
        """Write `model`, which `build` returned."""
        torch.save(model, path)

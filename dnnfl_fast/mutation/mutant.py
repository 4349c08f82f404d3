"""A mutant: the description of one injected fault."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

import torch
from torch import Tensor, nn

from dnnfl_fast.errors import InputError, require_count
from dnnfl_fast.graph.units import UnitLayout, get_model_state
from dnnfl_fast.models import unwrap_model
from dnnfl_fast.mutation.operators import Rows, StepOperator, UnitOperator, get_operator
from dnnfl_fast.mutation.rewiring import Rewiring
from dnnfl_fast.runtime import Edit, Intervention, OperationRef
from dnnfl_fast.runtime.interventions import require_units
from dnnfl_fast.runtime.transfers import upload_indices

FORMAT_VERSION = 2
"""Version 2 adds `layout`. A mutant with the default layout is still written as version 1."""
_SEED_LIMIT = 1 << 63


@dataclass(frozen=True)
class Mutant:
    """An operator and its location. It holds no weights. `sample` creates mutants."""

    operator: str
    layer: str
    units: tuple[int, ...] = ()
    """Output channels; empty if the whole layer is mutated. NS swaps them in consecutive pairs."""
    seed: int = 0
    amount: float = 0.0
    """GF's deviation, a scaling's factor, or the pre-activation at which NEB holds a unit."""
    keys: tuple[tuple[str, str], ...] = ()
    """The roles and state_dict keys of the layer's tensors."""
    step: OperationRef | None = None
    """The operation that LD, LA or AFR rewires."""
    layout: UnitLayout = field(default=UnitLayout(), kw_only=True)
    """Where the units lie in the weight and in its pruning mask."""

    def __post_init__(self) -> None:
        for number in (self.seed, *self.units):
            require_count("a seed or unit", number, least=0)
        require_count("layout.axis", self.layout.axis, least=0)
        require_count("layout.groups", self.layout.groups)
        # As tuples, since mutants are hashed.
        object.__setattr__(self, "units", tuple(map(int, self.units)))
        object.__setattr__(self, "keys", tuple(dict(self.keys).items()))
        if self.seed >= _SEED_LIMIT:
            raise InputError(f"a seed must be below 2**63, got {self.seed}")
        if not isinstance(self.layer, str):
            raise InputError(f"layer must be a name, got {self.layer!r}")
        if not isinstance(self.amount, numbers.Real) or not math.isfinite(self.amount):
            raise InputError(f"amount must be a finite number, got {self.amount!r}")
        self._require_operands()

    def _require_operands(self) -> None:
        operator = get_operator(self.operator)
        if isinstance(operator, StepOperator):
            if self.step is None:
                raise InputError(f"a mutant by {self.operator} requires a step")
        elif "weight" not in dict(self.keys) or not self.units or len(self.units) % operator.group:
            raise InputError(
                f"a mutant by {self.operator} requires its layer's keys and units in groups of "
                f"{operator.group}, got {self.units}"
            )

    @property
    def locations(self) -> tuple[tuple[str, tuple[int, ...]], ...]:
        """The fault's locations in the form of suspects: (layer, (channel,)) or (layer, ())."""
        return tuple((self.layer, (unit,)) for unit in self.units) or ((self.layer, ()),)

    def apply(self, model: nn.Module) -> nn.Module:
        """Return an independent mutated copy of `model`."""
        return self.create_intervention(get_model_state(unwrap_model(model))).apply(model)

    def create_intervention(self, state: Mapping[str, Tensor]) -> Intervention:
        """Return the intervention for a model with tensors `state`, from `get_model_state`."""
        operator, keys = get_operator(self.operator), dict(self.keys)
        if isinstance(operator, StepOperator):
            assert self.step is not None
            return Rewiring(self.step, operator.times)
        new_rows = self.compute_rows(state)[1]
        layouts = {keys[role]: self._get_layout(role) for role in new_rows}
        return Edit(
            self.units,
            {keys[role]: rows for role, rows in new_rows.items()},
            {key: layout for key, layout in layouts.items() if layout != UnitLayout()},
        )

    def compute_rows(self, state: Mapping[str, Tensor]) -> tuple[Rows, Rows]:
        """Return the rows of `units` in `state` by role, and new rows for the changed roles."""
        operator, keys = get_operator(self.operator), dict(self.keys)
        assert isinstance(operator, UnitOperator)
        weight = state[keys["weight"]]
        if self.layout.axis >= weight.ndim or len(weight) % self.layout.groups:
            raise InputError(
                f"{keys['weight']} of shape {tuple(weight.shape)} has no {self.layout}"
            )
        units, old_rows = upload_indices(self.units, weight.device), {}
        for role, key in keys.items():
            all_rows = self._get_layout(role).to_rows(state[key].detach())
            require_units(key, all_rows, self.units)
            old_rows[role] = all_rows[units]
        generator = torch.Generator().manual_seed(self.seed)
        return old_rows, operator.change(old_rows, self.amount, generator)

    def _get_layout(self, role: str) -> UnitLayout:
        return self.layout if role in ("weight", "mask") else UnitLayout()

    def to_dict(self) -> dict[str, Any]:
        """Return the fields and the format version as a JSON-compatible dictionary."""
        lists = {"units": list(self.units), "keys": dict(self.keys)}
        record = {"format_version": FORMAT_VERSION} | asdict(self) | lists
        if self.layout == UnitLayout():
            del record["layout"]
            record["format_version"] = 1
        return record

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        try:
            if (version := record["format_version"]) not in (1, FORMAT_VERSION):
                raise ValueError(f"its format is {version!r}; this release reads 1 and 2")
            values = {f.name: record[f.name] for f in fields(cls) if f.name != "layout"}
            values["layout"] = UnitLayout(**record["layout"]) if version > 1 else UnitLayout()
            values["step"] = None if values["step"] is None else OperationRef(**values["step"])
            return cls(**values)
        except KeyError as error:
            raise InputError(f"not a mutant: it has no {error}") from error
        except (TypeError, ValueError, AttributeError) as error:
            raise InputError(f"not a mutant: {error}") from error

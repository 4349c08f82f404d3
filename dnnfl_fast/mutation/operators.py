"""The model-level operators of DeepMutation and of Deep-SBFL."""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from dnnfl_fast.errors import make_unknown_name_error
from dnnfl_fast.graph.units import UnitGroup
from dnnfl_fast.runtime.transfers import upload_tensor

Rows = Mapping[str, Tensor]
"""The chosen units' rows of a layer's tensors, by role."""

# For activations with f(0) != 0: a pre-activation at which they return 0 in every precision.
_ZERO_OUTPUT_PREACTIVATIONS = dict.fromkeys(("sigmoid", "hardsigmoid", "softplus"), -1000.0)


@dataclass(frozen=True)
class UnitOperator:
    """An operator that changes the weights of some units of one layer."""

    change: Callable[[Rows, float, torch.Generator], Rows]
    """(rows, amount, generator) -> new rows for the changed roles. `rows` is not modified."""
    amount: Callable[[UnitGroup, random.Random], float | None] = lambda layer, rng: 0.0
    """Chooses the `amount` for `change`, or returns None if the layer is not eligible."""
    seeded: bool = False
    """Whether `change` draws from the generator."""
    group: int = 1
    """The number of units must be a multiple of this."""


@dataclass(frozen=True)
class StepOperator:
    """An operator that runs a whole layer or activation `times` times; 0 bypasses it."""

    times: int
    on_activations: bool = False


def _add_gaussian_noise(rows: Rows, deviation: float, generator: torch.Generator) -> Rows:
    noise = torch.randn(rows["weight"].shape, generator=generator, dtype=torch.float32)
    noise = upload_tensor(noise, rows["weight"].device).to(rows["weight"].dtype)
    return {"weight": rows["weight"] + deviation * noise}


def _draw_columns(flat: Tensor, draw: Callable[[int], Tensor]) -> Tensor:
    """`draw(column_count)` for each row of `flat`, stacked on its device."""
    row_count, column_count = flat.shape
    return upload_tensor(torch.stack([draw(column_count) for _ in range(row_count)]), flat.device)


def _shuffle_weights(rows: Rows, amount: float, generator: torch.Generator) -> Rows:
    flat = rows["weight"].flatten(1)
    columns = _draw_columns(flat, lambda count: torch.randperm(count, generator=generator))
    return {"weight": flat.gather(1, columns).view_as(rows["weight"])}


def _block_units(rows: Rows, level: float, generator: torch.Generator) -> Rows:
    """Fix the pre-activation at `level`, where the activation returns 0."""
    roles = ["scale"] if "scale" in rows else ["weight", "bias", "mean"]
    blocked = {role: torch.zeros_like(rows[role]) for role in roles if role in rows}
    if offset := _find_offset_role(rows):
        blocked[offset] = torch.full_like(rows[offset], level)
    return blocked


def _invert_units(rows: Rows, amount: float, generator: torch.Generator) -> Rows:
    return {role: -rows[role] for role in ("weight", "bias", "mean", "shift") if role in rows}


def _switch_units(rows: Rows, amount: float, generator: torch.Generator) -> Rows:
    return {role: old.unflatten(0, (-1, 2)).flip(1).flatten(0, 1) for role, old in rows.items()}


def _scale_weights(rows: Rows, factor: float, generator: torch.Generator) -> Rows:
    return {"weight": rows["weight"] * factor}


def _scale_one_weight(rows: Rows, factor: float, generator: torch.Generator) -> Rows:
    flat = rows["weight"].flatten(1)
    columns = _draw_columns(flat, lambda count: torch.randint(count, (1,), generator=generator))
    flat = flat.scatter(1, columns, flat.gather(1, columns) * factor)
    return {"weight": flat.view_as(rows["weight"])}


def _swap_two_weights(rows: Rows, amount: float, generator: torch.Generator) -> Rows:
    flat = rows["weight"].flatten(1)
    columns = _draw_columns(flat, lambda count: torch.randperm(count, generator=generator)[:2])
    flat = flat.scatter(1, columns, flat.gather(1, columns.flip(1)))
    return {"weight": flat.view_as(rows["weight"])}


def _compute_weight_std(layer: UnitGroup, rng: random.Random) -> float | None:
    deviation = layer.tensors["weight"].float().std(correction=0)
    return float(deviation) if deviation.isfinite() else None


def _draw_scale_factor(layer: UnitGroup, rng: random.Random) -> float:
    return rng.choice((10.0, 0.1))


def _get_blocking_level(layer: UnitGroup, rng: random.Random) -> float | None:
    level = _ZERO_OUTPUT_PREACTIVATIONS.get(layer.activation or "", 0.0)
    return None if level and not _find_offset_role(layer.tensors) else level


def _find_offset_role(rows: Rows) -> str | None:
    """Return the role that is added last to the pre-activation, if any."""
    role = "shift" if "mean" in rows else "bias"
    return role if role in rows else None


OPERATORS: dict[str, UnitOperator | StepOperator] = {
    "GF": UnitOperator(_add_gaussian_noise, _compute_weight_std, seeded=True),
    "WS": UnitOperator(_shuffle_weights, seeded=True),
    "NEB": UnitOperator(_block_units, _get_blocking_level),
    "NAI": UnitOperator(_invert_units),
    "NS": UnitOperator(_switch_units, group=2),
    "SCALE": UnitOperator(_scale_weights, _draw_scale_factor),
    "SCALE1": UnitOperator(_scale_one_weight, _draw_scale_factor, seeded=True),
    "SWAP2": UnitOperator(_swap_two_weights, seeded=True),
    "LD": StepOperator(times=0),
    "LA": StepOperator(times=2),
    "AFR": StepOperator(times=0, on_activations=True),
}
DEFAULT_OPERATORS = ("GF", "WS", "NEB", "NAI", "NS", "SCALE")


def get_operator(name: str) -> UnitOperator | StepOperator:
    if not isinstance(name, str) or name not in OPERATORS:
        raise make_unknown_name_error("operator", name, OPERATORS)
    return OPERATORS[name]

"""The nine recurrent operators."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from dnnfl_fast.errors import make_unknown_name_error
from dnnfl_fast.runtime.transfers import upload_tensor

GATES = {
    "LSTM": {"input": 0, "forget": 1, "candidate": 2, "output": 3},
    "GRU": {"update": 1, "reset": 0, "candidate": 2},
}
"""Each gate's block of rows in torch's weights."""
STATES: dict[str, dict[str, tuple[int, ...]]] = {
    "LSTM": {"both": (0, 1), "hidden": (0,), "cell": (1,)},
    "GRU": {"hidden": (0,)},
}
"""The indices of the state tensors that each name selects."""


@dataclass(frozen=True)
class RecurrentOperator:
    target: Literal["weights", "state", "gate"]
    change: Callable[[Tensor, Tensor, float, torch.Generator], Tensor]
    """(values, previous step's values, amount, generator) -> a new tensor.

    Activations are batch-first. Weights are flattened to one row.
    """
    deviation: float = 0.0
    """The default amount of an operator that adds noise."""
    rounds: bool = False

    def get_parts(self, mode: str) -> list[str]:
        """Return the gates or states that it can mutate in an LSTM or a GRU, the default first."""
        return list(STATES[mode] if self.target == "state" else GATES[mode])


def _multiply_by_noise(
    values: Tensor, previous: Tensor, deviation: float, generator: torch.Generator
) -> Tensor:
    # All inputs get the same noise, so that no result depends on the batch.
    noise = torch.randn(values.shape[-1], generator=generator, dtype=torch.float32, device="cpu")
    return values * upload_tensor(1 + deviation * noise, values.device).to(values.dtype)


def _create_rounding(base: float) -> Callable[[Tensor, Tensor, float, torch.Generator], Tensor]:
    def round_values(
        values: Tensor, previous: Tensor, digits: float, generator: torch.Generator
    ) -> Tensor:
        scale: float = base**digits
        return ((values.double() * scale).round() / scale).to(values.dtype)

    return round_values


OPERATORS = {
    "WGF": RecurrentOperator("weights", _multiply_by_noise, deviation=0.1),
    "WPR": RecurrentOperator("weights", _create_rounding(10.0), rounds=True),
    "SC": RecurrentOperator("state", lambda values, *_: torch.zeros_like(values)),
    "SR": RecurrentOperator("state", lambda values, previous, *_: previous.clone()),
    "SGF": RecurrentOperator("state", _multiply_by_noise, deviation=1.0),
    "SPR": RecurrentOperator("state", _create_rounding(10.0), rounds=True),
    "GC": RecurrentOperator("gate", lambda values, *_: torch.zeros_like(values)),
    "GGF": RecurrentOperator("gate", _multiply_by_noise, deviation=1.0),
    "GPR": RecurrentOperator("gate", _create_rounding(2.0), rounds=True),
}


def get_operator(name: str) -> RecurrentOperator:
    if not isinstance(name, str) or name not in OPERATORS:
        raise make_unknown_name_error("recurrent operator", name, OPERATORS)
    return OPERATORS[name]

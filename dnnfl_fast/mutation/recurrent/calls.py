"""Intercept the `torch.lstm` or `torch.gru` call inside `nn.LSTM` and `nn.GRU`.

At that point torch has validated and sorted the inputs, created the initial state and computed any
pruned or normalized weights, and a subclass's `forward` still runs around the call.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dnnfl_fast.errors import InputError, make_unknown_name_error
from dnnfl_fast.graph import Trace
from dnnfl_fast.runtime import Intervention

RecurrentState = tuple[Tensor, ...]
"""The hidden state and, in an LSTM, the cell state."""
RecurrentLayer = nn.LSTM | nn.GRU


class CellWeights(NamedTuple):
    """The parameters of one cell: one layer of the stack in one direction."""

    input: Tensor
    hidden: Tensor
    input_bias: Tensor | None
    hidden_bias: Tensor | None
    projection: Tensor | None


@dataclass(frozen=True, eq=False)
class RecurrentCall:
    """The parsed arguments of `torch.lstm` or `torch.gru`."""

    inputs: Tensor
    """Time-major, or the data of a packed sequence."""
    sizes: list[int]
    """The batch size at each step. The active sequences are always the first rows."""
    initial: RecurrentState
    cells: list[CellWeights]
    """In the order of torch's final state: by layer, forward before reverse."""
    directions: int
    dropout: float
    batch_first: bool | None
    """None if packed."""

    @classmethod
    def from_arguments(cls, arguments: Sequence[Any]) -> "RecurrentCall":
        """Parse the positional arguments of `torch.lstm` or `torch.gru`."""
        if len(arguments) == 9 and isinstance(arguments[3], bool):
            (
                data,
                initial,
                weights,
                has_bias,
                layers,
                dropout,
                training,
                bidirectional,
                batch_first,
            ) = arguments
            data = data.transpose(0, 1) if batch_first else data
            sizes = [data.shape[1]] * len(data)
        else:
            data, sizes, initial, weights, has_bias, layers, dropout, training, bidirectional = (
                arguments
            )
            sizes, batch_first = sizes.tolist(), None
        tensors_per_cell = len(weights) // (layers * (1 + bidirectional))
        cells = []
        for start in range(0, len(weights), tensors_per_cell):
            cell_tensors: list[Any] = [*weights[start : start + tensors_per_cell], None]
            cells.append(
                CellWeights(*cell_tensors[:5])
                if has_bias
                else CellWeights(cell_tensors[0], cell_tensors[1], None, None, cell_tensors[2])
            )
        initial = (initial,) if isinstance(initial, Tensor) else tuple(initial)
        return cls(data, sizes, initial, cells, 1 + bidirectional, dropout * training, batch_first)

    def get_result(self, outputs: Tensor, final: RecurrentState) -> tuple[Tensor, ...]:
        """Return what torch's operation returns, given `outputs` in packed-sequence layout."""
        if self.batch_first is not None:
            outputs = outputs.unflatten(0, (len(self.sizes), self.sizes[0]))
        return outputs.transpose(0, 1) if self.batch_first else outputs, *final


CallHandler = Callable[[RecurrentCall], tuple[Tensor, ...] | None]
"""Computes the result of a call, or returns None to let torch compute it."""


@dataclass(frozen=True, eq=False)
class RecurrentOverride(Intervention):
    """Computes every call of one recurrent module with a handler."""

    layer: str
    create_handler: Callable[[RecurrentLayer], CallHandler]

    def replace_nodes(self, trace: Trace, state: Mapping[str, Tensor]) -> None:
        """The handler is bound to a module, so the model itself must run."""

    def install(self, model: nn.Module) -> Callable[[], None]:
        module = get_recurrent_layer(model, self.layer)
        if isinstance(module.forward, _OverriddenForward):
            raise InputError("the layer is already stepped or mutated: pass the original model")
        attributes = vars(module)
        previous = {"forward": attributes["forward"]} if "forward" in attributes else {}
        attributes["forward"] = _OverriddenForward(module.forward, self.create_handler(module))

        def uninstall() -> None:
            del attributes["forward"]
            attributes.update(previous)

        return uninstall


class _OverriddenForward:
    def __init__(self, forward: Callable[..., Any], handler: CallHandler) -> None:
        self._forward, self._handler = forward, handler

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _RecurrentCallMode(self._handler):
            return self._forward(*args, **kwargs)


class _RecurrentCallMode(TorchFunctionMode):
    def __init__(self, handler: CallHandler) -> None:
        super().__init__()
        self._handler = handler

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = (
            self._handler(RecurrentCall.from_arguments(args))
            if func in (torch.lstm, torch.gru)
            else None
        )
        return func(*args, **(kwargs or {})) if result is None else result


def find_recurrent_layers(model: nn.Module) -> dict[str, RecurrentLayer]:
    """Return the `nn.LSTM` and `nn.GRU` modules of `model`, by name."""
    return {name: m for name, m in model.named_modules() if isinstance(m, nn.LSTM | nn.GRU)}


def get_recurrent_layer(model: nn.Module, name: str) -> RecurrentLayer:
    if name not in (layers := find_recurrent_layers(model)):
        if not layers:
            raise InputError("the model has no nn.LSTM or nn.GRU")
        raise make_unknown_name_error("recurrent layer", name, layers)
    return layers[name]

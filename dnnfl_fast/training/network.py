"""A borrowed model on fixed inputs, with other values for some of its tensors."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dnnfl_fast.graph import Trace
from dnnfl_fast.graph.units import get_model_state
from dnnfl_fast.runtime import Executor, TensorEdit
from dnnfl_fast.trees import Tensors, concatenate_rows

TensorValues = Mapping[Tensor, Tensor]
"""For some of a borrowed model's tensors, the values to use instead."""
Rows = Mapping[Tensor, Sequence[int] | None]
"""Some of a borrowed model's tensors, each with the units that may change, or None for all."""


def make_row_index(tensor: Tensor, rows: Sequence[int] | None) -> Any:
    """The index that selects `rows`, one value of a `Rows`, in `tensor`."""
    return ... if rows is None else torch.tensor(rows, device=tensor.device)


class Network:
    """Runs a model on fixed inputs, from the activations that no replaced tensor affects."""

    def __init__(
        self,
        model: nn.Module,
        trace: Trace,
        inputs: Tensors,
        varying: Collection[Tensor],
        batch_size: int = 32,
        exact: bool = False,
        as_logits: bool = True,
    ) -> None:
        """
        Args:
            model: A borrowed model.
            trace: Its trace.
            inputs: On the model's device.
            varying: The model's tensors that calls will replace.
            batch_size: The number of inputs that `compute_outputs` runs at a time.
            exact: Run the model itself in each call.
            as_logits: Return log-probabilities for a classifier that ends in a softmax. Pass False
                where the loss expects the model's own outputs, as a Task's or an Oracle's does.
        """
        self.model, self.graph, self.batch_size = model, trace.graph, batch_size
        self.device = inputs.device
        self._keys = {tensor: key for key, tensor in get_model_state(model).items()}
        self._executor = Executor(model, trace, exact=exact)
        edit = self._create_edit({tensor: tensor for tensor in varying})
        self._prefix = self._executor.compute_prefix(inputs, [edit], batch_size)
        last = self.graph.by_id.get(self.graph.output)
        self._takes_log = bool(as_logits and trace.classes and last and last.op == "softmax")

    def __len__(self) -> int:
        return len(self._prefix.inputs)

    def __call__(self, weights: TensorValues, rows: slice | Tensor) -> Any:
        """The outputs for `inputs[rows]`, differentiable with respect to `weights`."""
        outputs = self._executor.run_from_prefix(self._prefix, rows, [self._create_edit(weights)])
        return outputs.float().clamp(min=1e-30).log() if self._takes_log else outputs

    def compute_outputs(self, weights: TensorValues) -> Any:
        """The outputs for all inputs, without gradients."""
        size = self.batch_size
        with torch.no_grad():
            batches = [self(weights, slice(i, i + size)) for i in range(0, len(self), size)]
        return concatenate_rows(batches)

    def _create_edit(self, weights: TensorValues) -> TensorEdit:
        keys = self._keys
        return TensorEdit({keys[old]: new for old, new in weights.items() if old in keys})

"""The retraining loop."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dnnfl_fast.errors import InputError, require_count
from dnnfl_fast.graph.units import UnitLayout
from dnnfl_fast.runtime.gradients import enable_gradients, enable_recurrent_gradients
from dnnfl_fast.training.network import Network, Rows, TensorValues, make_row_index
from dnnfl_fast.training.statistics import StatisticsEstimator
from dnnfl_fast.trees import Tensors

# Biases may all be near zero, which says nothing of how far they need to move.
_MIN_BIAS_MAGNITUDE = 0.1
# At the weights' learning rate, a bias or a shift can zero its channel before they have converged.
_BIAS_RATE_FACTOR = 0.25


def compute_cross_entropy(outputs: Tensor, labels: Tensor) -> Tensor:
    """Each input's cross-entropy."""
    return F.cross_entropy(outputs.float(), labels, reduction="none")


def retrain(
    network: Network,
    targets: Tensors,
    rows: Rows | None = None,
    start: TensorValues | None = None,
    *,
    steps: int,
    rate: float,
    batch_size: int = 32,
    seed: int = 0,
    loss: Callable[[Any, Any], Tensor] = compute_cross_entropy,
    layouts: Mapping[Tensor, UnitLayout] | None = None,
    masks: Mapping[Tensor, Tensor] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> dict[Tensor, Tensor]:
    """Train some units with Adam, in eval mode, without writing to the model's tensors.

    Args:
        network: The model and its training inputs.
        targets: A row per input. A loss that also needs the inputs can take their indices here.
        rows: The units to train; by default, all parameters. Channels whose running mean is among
            them normalize by the batch and update their statistics.
        start: Initial values that differ from the model's.
        steps: The number of batches.
        rate: The learning rate relative to each tensor's typical magnitude, or a quarter of that
            for a vector. It decays linearly to zero.
        batch_size: The number of inputs per step.
        seed: Seeds the order of the inputs.
        loss: (a batch's outputs, its rows of `targets`) -> a differentiable loss per input.
        layouts: For each tensor whose units do not lie along dimension 0, its `UnitLayout`.
        masks: For tensors whose `rows` are None, a bool per element: whether it may change.
        progress: Called after each step with the number of completed steps and `steps`.

    Returns:
        `start`, updated with the trained tensors.
    """
    require_count("steps", steps)
    estimator = StatisticsEstimator(network.graph, rows, start or {}, training=True)
    weights = estimator.weights
    rows = dict.fromkeys(network.model.parameters()) if rows is None else rows
    trained = {
        old: _TrainedUnits(weights.get(old, old), units, (layouts or {}).get(old, UnitLayout()))
        for old, units in rows.items()
        if isinstance(old, torch.nn.Parameter) and old.is_floating_point()
    }
    if not trained:
        return weights

    def assemble_weights() -> dict[Tensor, Tensor]:
        return weights | {old: units.assemble_tensor() for old, units in trained.items()}

    leaves = [units.leaf for units in trained.values()]
    optimizer = torch.optim.Adam([{"params": [leaf]} for leaf in leaves], fused=True)
    batches = _iterate_batches(network, batch_size, seed)
    for step, batch in zip(range(steps), batches, strict=False):
        with enable_gradients("the model cannot be trained"):
            with estimator, enable_recurrent_gradients(network.model):
                outputs = network(assemble_weights(), batch)
            # A sum keeps 16-bit gradients further from underflow; Adam ignores their scale.
            total_loss = loss(outputs, targets[batch]).sum()
            if not total_loss.requires_grad:
                raise InputError("the model cannot be trained: no gradient reaches these weights")
            gradients = torch.autograd.grad(total_loss, leaves, materialize_grads=True)
        for old, leaf, gradient in zip(trained, leaves, gradients, strict=True):
            leaf.grad = torch.empty_like(leaf).copy_(gradient).nan_to_num_(0.0, 0.0, 0.0)
            if masks and old in masks:
                leaf.grad *= masks[old]
        for group, units in zip(optimizer.param_groups, trained.values(), strict=True):
            group["lr"] = rate * units.rate_scale * (1 - step / steps)
        optimizer.step()
        if progress:
            progress(step + 1, steps)
    return {old: new.detach() for old, new in assemble_weights().items()}


class _TrainedUnits:
    """Some units of one tensor, as a float32 leaf for the optimizer."""

    def __init__(self, initial: Tensor, units: Sequence[int] | None, layout: UnitLayout) -> None:
        self._initial, self._layout = initial, layout
        self._index = make_row_index(initial, units)
        selected = initial if units is None else layout.to_rows(initial)[self._index]
        self.leaf = selected.detach().float().clone().requires_grad_()
        magnitude = compute_typical_magnitude(layout.to_rows(initial))
        self.rate_scale = magnitude * (1.0 if initial.ndim > 1 else _BIAS_RATE_FACTOR)

    def assemble_tensor(self) -> Tensor:
        """The whole tensor with the current values, differentiable with respect to `leaf`."""
        values = self.leaf.to(self._initial.dtype)
        if self._index is ...:
            return values
        return self._layout.replace_rows(self._initial, self._index, values)


def compute_typical_magnitude(tensor: Tensor) -> float:
    """The upper quartile of the rows' root mean squares, which a few faulty rows do not move."""
    row_rms = torch.atleast_1d(tensor.detach()).float().square().unsqueeze(-1).flatten(1).mean(1)
    row_rms = row_rms[row_rms.isfinite() & (row_rms > 0)].sqrt()
    magnitude = float(row_rms.quantile(0.75, interpolation="lower")) if len(row_rms) else 0.0
    if tensor.ndim < 2:
        return max(magnitude, _MIN_BIAS_MAGNITUDE)
    return magnitude or float(tensor[0].numel() ** -0.5)


def _iterate_batches(network: Network, batch_size: int, seed: int) -> Iterator[Tensor]:
    """The indices of full batches, indefinitely, reshuffled in each epoch."""
    generator = torch.Generator().manual_seed(int(seed) % (1 << 64))
    batch_size = min(batch_size, len(network))
    while True:
        order = torch.randperm(len(network), generator=generator, device="cpu")
        yield from order.to(network.device).unfold(0, batch_size, batch_size)

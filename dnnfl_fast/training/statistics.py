"""Re-estimating the running statistics of batch normalization."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from dnnfl_fast.graph import Graph, operations
from dnnfl_fast.training.network import Network, Rows, TensorValues, make_row_index

# In training, each batch's weight in an estimate decays by this factor per step.
_DECAY = 0.9
# A batch with fewer values in a channel is too small to normalize by its own statistics.
_MIN_VALUES_PER_CHANNEL = 8


def estimate_statistics(
    network: Network, rows: Rows | None = None, start: TensorValues | None = None
) -> dict[Tensor, Tensor]:
    """Measure running means and variances on the inputs of `network`, in one pass.

    Each normalization uses its estimate so far, so that a wrong statistic does not corrupt later
    ones. A batch with non-finite moments is skipped.

    Args:
        network: The model and its inputs.
        rows: The channels to measure, by their running mean; by default, all.
        start: Values that differ from the model's.

    Returns:
        `start`, updated with the new statistics.
    """
    with StatisticsEstimator(network.graph, rows, start or {}, training=False) as estimator:
        if estimator.channel_indices:
            network.compute_outputs(estimator.weights)
    return dict(estimator.weights)


class StatisticsEstimator(TorchFunctionMode):
    """While it is entered, a pass with its `weights` updates the selected statistics among them.

    In training, the selected channels normalize by the batch, as a module in training mode does.
    """

    def __init__(
        self, graph: Graph, rows: Rows | None, start: TensorValues, training: bool
    ) -> None:
        super().__init__()
        self.weights = dict(start)
        self.channel_indices: dict[Tensor, Any] = {}
        self._training = training
        self._sums: dict[Tensor, Tensor] = {}
        norms = (node.kwargs for node in graph.nodes if node.function is F.batch_norm)
        for mean, variance in {n["running_mean"]: n["running_var"] for n in norms}.items():
            if isinstance(mean, Tensor) and (rows is None or mean in rows):
                self.weights |= {old: start.get(old, old).clone() for old in (mean, variance)}
                self.channel_indices[self.weights[mean]] = make_row_index(
                    mean, rows[mean] if rows else None
                )

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is not F.batch_norm:
            return func(*args, **(kwargs or {}))
        inputs, norm = args[0], operations.canonicalize_call((func, args, kwargs or {}), False)[2]
        if (index := self.channel_indices.get(norm["running_mean"])) is None:
            return func(inputs, **norm)
        channels = inputs[:, index]
        self._update_statistics(channels.detach(), index, norm["running_mean"], norm["running_var"])
        if not self._training or channels[:, 0].numel() < _MIN_VALUES_PER_CHANNEL:
            return func(inputs, **norm)
        scale, shift = (None if norm[k] is None else norm[k][index] for k in ("weight", "bias"))
        channels = func(channels, None, None, scale, shift, training=True, eps=norm["eps"])
        if index is ...:
            return channels
        outputs = func(inputs, **norm)
        outputs[:, index] = channels
        return outputs

    def _update_statistics(
        self, channels: Tensor, index: Any, mean: Tensor, variance: Tensor
    ) -> None:
        values, other_axes = channels.float(), (0, *range(2, channels.ndim))
        batch_mean = values.mean(other_axes, keepdim=True)
        batch_variance = (values - batch_mean).square_().mean(other_axes).double()
        batch_mean = batch_mean.flatten().double()
        moments = torch.stack(
            [torch.ones_like(batch_mean), batch_mean, batch_variance + batch_mean.square()]
        )
        sums = torch.where(moments.isfinite().all(0), moments * values[:, 0].numel(), 0.0)
        sums += self._sums.get(mean, 0.0) * (_DECAY if self._training else 1.0)
        self._sums[mean] = sums
        count, (first_moment, second_moment) = sums[0], sums[1:] / sums[0]
        for stored, new in (
            (mean, first_moment),
            (variance, (second_moment - first_moment.square()).clamp(min=0)),
        ):
            # Through `data`, or an earlier call of the same module could not be differentiated.
            stored.data[index] = torch.where(count > 0, new.to(stored.dtype), stored[index])

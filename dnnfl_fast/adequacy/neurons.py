"""The neurons' values in one batch: each channel's mean, or every element."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dnnfl_fast import kernels
from dnnfl_fast.errors import InputError, make_unknown_name_error
from dnnfl_fast.spectra.observation import ByChannel, Layout, Observation

UNITS = ("channel", "element")


def require_unit(unit: str) -> None:
    """Raise InputError unless `unit` is one of UNITS."""
    if unit not in UNITS:
        raise make_unknown_name_error("unit", unit, UNITS)


@dataclass(frozen=True, eq=False)
class NeuronValues:
    """The value of every observed neuron for each input of a batch."""

    layout: Layout
    layers: Sequence[Tensor]
    """For each layer, float32 of shape (inputs, neurons)."""
    extremes: Tensor | None = None
    """Shape (2, inputs, layers): each layer's minimum and maximum element, if requested."""

    @functools.cached_property
    def values(self) -> kernels.Values:
        return kernels.Values(self.layers)

    def scale_min_max(self) -> kernels.Values:
        """Scale each layer of each input to [0, 1]. A constant layer becomes 0."""
        assert self.extremes is not None
        scaled = [
            ((layer - low) / (high - low).where(high > low, torch.inf)).clamp_(0, 1)
            for layer, (low, high) in zip(self.layers, self.extremes.split(1, 2), strict=True)
        ]
        return kernels.Values(scaled)


def require_finite(nonfinite: Tensor) -> None:
    """Raise InputError if `nonfinite`, one bool per input of a batch, has a true element."""
    if nonfinite.any():
        raise InputError(
            f"activations hold NaN or infinity for input {int(nonfinite.nonzero()[0])}"
        )


class ActivationConverter:
    """Converts a caller's batch-first activations, with channels in dimension 1, to neurons."""

    def __init__(self, unit: str, with_extremes: bool = False) -> None:
        self._unit, self._with_extremes = unit, with_extremes
        self._layout = Layout({})
        self._observer: NeuronObserver | None = None

    def __call__(self, activations: Mapping[str, Tensor]) -> NeuronValues:
        """The result may share memory with `activations`, and with the next call's result.

        Its `layout` is the same object from call to call while the layers do not change.
        """
        if not isinstance(activations, Mapping) or not activations:
            raise InputError("activations must map one or more layer names to tensors")
        tensors, shapes, needs_pooling = {}, [], False
        for name, value in activations.items():
            tensor, _, channels, positions = kernels.view_as_rows(name, value)
            tensors[str(name)] = tensor.detach() if tensor.requires_grad else tensor
            shapes.append((channels,) if self._unit == "channel" else tensor.shape[1:])
            needs_pooling |= self._unit == "channel" and positions > 1
        if (self._layout.names, [*self._layout.shapes.values()]) != ([*tensors], shapes):
            self._layout, self._observer = Layout(dict(zip(tensors, shapes, strict=True))), None
        if not (needs_pooling or self._with_extremes):
            return NeuronValues(self._layout, [_flatten_to_float(t) for t in tensors.values()])
        if self._observer is None:
            self._observer = NeuronObserver(self._layout, self._unit, {}, self._with_extremes)
        self._observer.begin_batch(len(tensor), tensor.device)
        self._observer(tensors, 0)
        require_finite(self._observer.nonfinite)
        return self._observer.finish_batch()


def _flatten_to_float(tensor: Tensor) -> Tensor:
    # Even as no-ops, the three calls below take longer than a small layer's kernels.
    if tensor.ndim == 2 and tensor.dtype == torch.float32:
        return tensor
    return tensor.float().contiguous().flatten(1)


class NeuronObserver:
    """An executor's observer that collects neuron values. Each batch overwrites the last."""

    def __init__(
        self, layout: Layout, unit: str, axes: Mapping[str, int], with_extremes: bool
    ) -> None:
        self.layout = layout
        self._create_observation: Callable[[int, torch.device], Observation] = (
            functools.partial(_ChannelSums, layout, axes=axes)
            if unit == "channel"
            else functools.partial(_ElementCopies, layout)
        )
        self._observation: Observation = self._create_observation(0, torch.device("cpu"))
        self._extremes = torch.empty(0) if with_extremes else None
        self._mask: Tensor | None = None
        self._token_axes: Mapping[str, int] = {}

    @torch.inference_mode(False)
    def begin_batch(self, row_count: int, device: torch.device) -> None:
        observation = self._observation
        # On a CPU, page faults in newly allocated memory take longer than the criteria do.
        if device.type == "cpu" and observation.data.is_cpu and len(observation.data) == row_count:
            observation.flags.zero_()
            if isinstance(observation, _ChannelSums):
                observation.data.zero_()
        else:
            self._observation = self._create_observation(row_count, device)
        if self._extremes is not None:
            shape = 2, row_count, len(self.layout.names)
            self._extremes = torch.empty(shape, dtype=torch.float32, device=device)

    def exclude_padding(self, mask: Tensor, token_axes: Mapping[str, int]) -> None:
        """Leave padded tokens out of channel means. Call it after every `begin_batch`, or never."""
        if isinstance(self._observation, _ChannelSums):
            self._mask, self._token_axes = mask, token_axes
            self._observation.exclude_padding(mask, token_axes)

    def __call__(self, activations: Mapping[str, Tensor], row: int) -> None:
        self._observation.record(activations, row)
        if self._extremes is None:
            return
        for name, tensor in activations.items():
            dimensions = tuple(range(1, tensor.ndim))
            for_minimum = for_maximum = tensor
            if name in self._token_axes:
                is_token = self._observation.fill_padding(name, torch.ones_like(tensor), row) > 0
                for_minimum = tensor.where(is_token, torch.inf)
                for_maximum = tensor.where(is_token, -torch.inf)
            extremes = torch.stack([for_minimum.amin(dimensions), for_maximum.amax(dimensions)])
            self._extremes[:, row : row + len(tensor), self.layout.index[name]] = extremes

    @property
    def nonfinite(self) -> Tensor:
        """One bool per input: whether any observed layer holds NaN or infinity."""
        return self._observation.flags.amax(1) > 0

    def finish_batch(self) -> NeuronValues:
        """Return the batch's values. Call it once, after every layer has been observed."""
        observation, layout = self._observation, self.layout
        data = observation.data
        if isinstance(observation, _ChannelSums) and layout.names:
            counts = tuple(observation.positions)
            data.div_(_repeat_per_neuron(counts, tuple(layout.sizes), data.device))
            if (mask := self._mask) is not None:
                scale = mask.shape[1] / (mask != 0).sum(1, keepdim=True).clamp(min=1).double()
                for name, layer in zip(layout.names, data.split(layout.sizes, 1), strict=True):
                    if name in self._token_axes:
                        layer.mul_(scale)
            data = data.float()
        layers = data.split(layout.sizes, 1) if layout.names else ()
        return NeuronValues(layout, layers, self._extremes)


class _ChannelSums(ByChannel):
    def scan(self, reads: list[kernels.Read], data: Tensor, flags: Tensor) -> None:
        kernels.sum_channels(reads, data, flags)


class _ElementCopies(Observation):
    """A copy of every element, in logical order whatever the memory format."""

    def __init__(self, layout: Layout, rows: int, device: torch.device) -> None:
        super().__init__(layout, rows, device)
        self.data = torch.empty(rows, layout.starts[-1], dtype=torch.float32, device=device)

    def read(self, name: str, tensor: Tensor) -> kernels.Read:
        if tensor.shape[1:] != self.layout.shapes[name]:
            raise InputError(
                f"{name!r}: shape {tuple(tensor.shape[1:])} per input, but earlier "
                f"{self.layout.shapes[name]}; only unit='channel' takes inputs of several sizes"
            )
        index = self.layout.index[name]
        return kernels.Read(kernels.view_as_rows(name, tensor), index, self.layout.starts[index])

    def scan(self, reads: list[kernels.Read], data: Tensor, flags: Tensor) -> None:
        for read in reads:
            tensor = read.rows.tensor
            columns = data.narrow(1, read.offset, self.layout.sizes[read.site])
            columns.view(tensor.shape).copy_(tensor)
            flags[:, read.site] = ~columns.sum(1).isfinite()


@functools.lru_cache(maxsize=4)
def _repeat_per_neuron(
    layer_values: tuple[int, ...], layer_sizes: tuple[int, ...], device: torch.device
) -> Tensor:
    values, sizes = (torch.tensor(each, device="cpu") for each in (layer_values, layer_sizes))
    return values.repeat_interleave(sizes).to(device, torch.float64)

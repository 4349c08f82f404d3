"""What is kept of a batch's activations until its outcomes are known."""

import itertools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from dnnfl_fast import kernels
from dnnfl_fast.errors import InputError
from dnnfl_fast.graph.scores import find_invalid_rows
from dnnfl_fast.runtime.transfers import upload_indices
from dnnfl_fast.spectra.thresholds import Thresholds
from dnnfl_fast.trees import Tensors

MAX_NEURONS = 500_000_000
NEURON_BYTES = 20
"""In a spectrum of elements: two 64-bit totals and two 16-bit counters."""


def encode_outcomes(outcomes: Tensor, group_count: int = 2) -> Tensor:
    """(groups, rows) bool: the passing rows, then the failing rows. An excluded row is in none."""
    return outcomes == torch.arange(group_count, device=outcomes.device)[:, None]


class Layout:
    """The observed layers, and the range of each one's neurons in a flat vector of them all."""

    def __init__(self, shapes: Mapping[str, Sequence[int]]) -> None:
        self.shapes = {name: tuple(shape) for name, shape in shapes.items()}
        self.names = list(shapes)
        self.index = {name: index for index, name in enumerate(shapes)}
        self.sizes = [math.prod(shape) for shape in shapes.values()]
        self.starts = [0, *itertools.accumulate(self.sizes)]
        if self.starts[-1] > MAX_NEURONS:
            raise InputError(
                f"{self.starts[-1]:,} neurons would take {self.starts[-1] * NEURON_BYTES >> 30} "
                f"GiB, and the limit is {MAX_NEURONS:,}: observe fewer layers, or channels"
            )
        self.first_tiles = [0, *itertools.accumulate(map(kernels.count_tiles, self.sizes))]

    def require_elements(self, name: str, tensor: Tensor) -> None:
        """Raise InputError unless each row of `tensor` has the shape of layer `name`."""
        if tensor.shape[1:] != self.shapes[name]:
            raise InputError(
                f"{name!r}: shape {tuple(tensor.shape[1:])} per input, but earlier "
                f"{self.shapes[name]}; only unit='channel' takes inputs of several sizes, "
                "or rotates those that are not square"
            )

    def require_channels(self, name: str, tensor: Tensor, channel_count: int) -> None:
        """Raise InputError unless layer `name` has `channel_count` neurons, as `tensor` has."""
        if channel_count != (expected := self.sizes[self.index[name]]):
            raise InputError(
                f"{name!r}: shape {tuple(tensor.shape)} has {channel_count} channels, "
                f"but earlier {expected}"
            )

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of the last dimension, one per layer, in the layers' shapes."""
        parts = zip(self.shapes.items(), flat.split(self.sizes, -1), strict=True)
        return {name: part.unflatten(-1, shape) for (name, shape), part in parts}


class Observation:
    """One run of one batch, filled in by `record` while the activations are still in cache."""

    data: Tensor
    outputs: Tensors
    """The model's, once the run has finished."""
    padding_value = 0.0
    """What replaces a padded token's activations, so that they add nothing to `data`."""

    def __init__(self, layout: Layout, rows: int, device: torch.device) -> None:
        self.layout = layout
        self.flags = torch.zeros(rows, len(layout.names) + 1, dtype=torch.uint8, device=device)
        """Non-finite values by input and layer; the last column is the model's output."""
        self.positions = [1] * len(layout.names)
        """How many elements of an input each layer pools into one neuron, padding included."""
        self.padding: dict[str, Tensor] = {}
        """For some layers, True at the positions to leave out. It broadcasts to the activations,
        with size 1 at the channel axis; tensors of equal shape are equal."""
        self._token_padding: Tensor | None = None
        self._token_axes: Mapping[str, int] = {}

    def exclude_padding(self, mask: Tensor, token_axes: Mapping[str, int]) -> None:
        """Leave padded tokens out of the counts. Call this before `record`.

        Args:
            mask: (rows, tokens), zero for padding.
            token_axes: For each layer that has tokens, their dimension, counting the batch as 0.
        """
        self._token_padding, self._token_axes = mask == 0, token_axes

    def fill_padding(self, name: str, tensor: Tensor, row: int) -> Tensor:
        """Layer `name`'s activations from `row` on, with `padding_value` at padded tokens."""
        if self._token_padding is not None and (axis := self._token_axes.get(name)) is not None:
            mask_shape = self._token_padding[row : row + len(tensor)].shape
            if (len(tensor), tensor.shape[axis]) != mask_shape:
                raise InputError(
                    f"{name!r}: shape {tuple(tensor.shape)} for a mask of shape {tuple(mask_shape)}"
                )
            shape = [size if index == axis else 1 for index, size in enumerate(tensor.shape)]
            self.padding[name] = self._token_padding.view(len(self.flags), *shape[1:])
        if name not in self.padding:
            return tensor
        value = max(self.padding_value, torch.finfo(tensor.dtype).min)
        return torch.where(self.padding[name][row : row + len(tensor)], value, tensor)

    def map_padding(self, function: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """Return `function` of each layer's padding, computed once for each distinct shape."""
        distinct = {padding.shape: padding for padding in self.padding.values()}
        results = {shape: function(padding) for shape, padding in distinct.items()}
        return {name: results[padding.shape] for name, padding in self.padding.items()}

    def count_positions(self, outcomes: Tensor, tally: Tensor) -> Tensor:
        """(groups, layers): the positions that each layer pooled in each group's runs.

        Args:
            outcomes: One per row.
            tally: The number of rows in each group, then the number of excluded rows.
        """
        return tally[:-1, None] * upload_indices(self.positions, tally.device)

    def record(self, activations: Mapping[str, Tensor], row: int = 0) -> None:
        """Take in some layers' activations for the inputs from `row` on."""
        reads = [
            self.read(name, self.fill_padding(name, tensor, row))
            for name, tensor in activations.items()
        ]
        data, flags, count = self.data, self.flags, reads[0].rows.tensor.shape[0]
        if row or count != flags.shape[0]:
            data, flags = data[row : row + count], flags[row : row + count]
        count, device = data.shape[0], data.device
        for name, read in zip(activations, reads, strict=True):
            tensor = read.rows.tensor
            if tensor.shape[0] != count:
                raise InputError(f"{name!r}: shape {tuple(tensor.shape)} for {count} inputs")
            if tensor.device != device:
                raise InputError(f"{name!r}: on device {tensor.device}, the others on {device}")
        if count:
            self.scan(reads, data, flags)

    def finish(self, outputs: Tensors) -> None:
        """Take in the model's outputs for the whole batch."""
        self.outputs = outputs
        self.flags[:, -1] = find_invalid_rows(outputs)

    def read(self, name: str, tensor: Tensor) -> kernels.Read:
        raise NotImplementedError

    def scan(self, reads: list[kernels.Read], data: Tensor, flags: Tensor) -> None:
        raise NotImplementedError


class BitObservation(Observation):
    """A bit per element. A padded position's bits are 0, and it is left out of the totals."""

    padding_value = -math.inf

    def __init__(
        self,
        layout: Layout,
        rows: int,
        device: torch.device,
        axes: Mapping[str, int],
        thresholds: Thresholds,
        spare: list[Tensor],
    ) -> None:
        super().__init__(layout, rows, device)
        shape = rows, layout.first_tiles[-1] * kernels.LANES
        # On a CPU, fresh memory of this size costs more in page faults than filling it does.
        used = spare.pop() if spare else None
        if used is not None and (used.shape, used.device) == (shape, device):
            self.data = used
        else:
            self.data = torch.empty(shape, dtype=torch.uint8, device=device)
        if device.type == "cpu":
            weakref.finalize(self, spare.append, self.data)
        self.orders: dict[str, kernels.Order] = {}
        self.reserved: set[str] = set()
        """The layers whose bits are in the order of a `BitTarget`, and not of `pack_bits`."""
        self.axes, self._thresholds = axes, thresholds
        self._scanner = _ThresholdScanner(thresholds, kernels.pack_bits)

    def reserve_bits(self, name: str) -> kernels.BitTarget | None:
        """Return where the kernel that computes layer `name` must write its bits, if it may."""
        threshold, index = self._thresholds.get_scalar(name), self.layout.index[name]
        if threshold is None or name in self.padding or name in self._token_axes:
            return None
        self.reserved.add(name)
        self.orders[name] = 2, 3, 1
        start, size = self.layout.first_tiles[index] * kernels.LANES, self.layout.sizes[index] // 8
        return kernels.BitTarget(threshold, self.data.narrow(1, start, size), self.flags[:, index])

    def record(self, activations: Mapping[str, Tensor], row: int = 0) -> None:
        if rest := {name: each for name, each in activations.items() if name not in self.reserved}:
            super().record(rest, row)

    def read(self, name: str, tensor: Tensor) -> kernels.Read:
        self.layout.require_elements(name, tensor)
        index = self.layout.index[name]
        tensor = self._scanner.prepare(name, index, tensor, self.axes.get(name, 1))
        rows = kernels.view_as_rows(name, tensor, self.orders.get(name))
        # A padded layer has a total for each position instead, in the spectrum.
        self.positions[index] = int(name not in self.padding)
        self.orders[name] = rows.order
        return kernels.Read(rows, index, self.layout.first_tiles[index] * kernels.LANES)

    def scan(self, reads: list[kernels.Read], data: Tensor, flags: Tensor) -> None:
        self._scanner.scan(reads, data, flags)


class ByChannel(Observation):
    """Some sums per channel. `axes` says where each layer has its channels, if not in 1."""

    def __init__(
        self, layout: Layout, rows: int, device: torch.device, axes: Mapping[str, int], *terms: int
    ) -> None:
        super().__init__(layout, rows, device)
        self.data = torch.zeros(rows, *terms, layout.starts[-1], dtype=torch.float64, device=device)
        self._axes = axes

    def count_positions(self, outcomes: Tensor, tally: Tensor) -> Tensor:
        if not self.padding:
            return super().count_positions(outcomes, tally)
        groups = encode_outcomes(outcomes, len(tally) - 1)
        unpadded = self.map_padding(lambda padding: (groups * (~padding).flatten(1).sum(1)).sum(1))
        row_counts = tally[:-1]
        counts = torch.stack([unpadded.get(name, row_counts) for name in self.layout.names], 1)
        # The number of positions that share one element of the padding.
        repeats = [
            size // math.prod(self.padding[name].shape[1:]) if name in self.padding else size
            for name, size in zip(self.layout.names, self.positions, strict=True)
        ]
        return counts * upload_indices(repeats, tally.device)

    def read(self, name: str, tensor: Tensor) -> kernels.Read:
        axis = self._axes.get(name, 1)
        rows = kernels.view_as_rows(name, tensor if axis == 1 else tensor.movedim(axis, 1))
        index = self.layout.index[name]
        self.layout.require_channels(name, tensor, rows.channels)
        self.positions[index] = rows.positions
        return kernels.Read(rows, index, self.layout.starts[index])


class MomentObservation(ByChannel):
    """Each channel's Σx and Σx²."""

    def __init__(
        self, layout: Layout, rows: int, device: torch.device, axes: Mapping[str, int]
    ) -> None:
        super().__init__(layout, rows, device, axes, 2)

    def scan(self, reads: list[kernels.Read], data: Tensor, flags: Tensor) -> None:
        kernels.sum_moments(reads, data, flags)


class HitObservation(ByChannel):
    """The number of active positions in each channel."""

    padding_value = -math.inf

    def __init__(
        self,
        layout: Layout,
        rows: int,
        device: torch.device,
        axes: Mapping[str, int],
        thresholds: Thresholds,
    ) -> None:
        super().__init__(layout, rows, device, axes)
        self._scanner = _ThresholdScanner(thresholds, kernels.count_hits)

    def read(self, name: str, tensor: Tensor) -> kernels.Read:
        index, axis = self.layout.index[name], self._axes.get(name, 1)
        return super().read(name, self._scanner.prepare(name, index, tensor, axis))

    def scan(self, reads: list[kernels.Read], data: Tensor, flags: Tensor) -> None:
        self._scanner.scan(reads, data, flags)


class _ThresholdScanner:
    """Runs a kernel that takes one scalar threshold, once for each distinct threshold."""

    def __init__(
        self,
        thresholds: Thresholds,
        kernel: Callable[[list[kernels.Read], float, Tensor, Tensor], None],
    ) -> None:
        self._thresholds, self._kernel = thresholds, kernel
        self._scalars: dict[int, float] = {}

    def prepare(self, name: str, index: int, tensor: Tensor, axis: int) -> Tensor:
        """Return the tensor that the kernel reads for layer `name`, whose index is `index`."""
        tensor, self._scalars[index] = self._thresholds.prepare_scan(name, tensor, axis)
        return tensor

    def scan(self, reads: list[kernels.Read], data: Tensor, flags: Tensor) -> None:
        by_threshold: dict[float, list[kernels.Read]] = {}
        for read in reads:
            by_threshold.setdefault(self._scalars[read.site], []).append(read)
        for threshold, group in by_threshold.items():
            self._kernel(group, threshold, data, flags)

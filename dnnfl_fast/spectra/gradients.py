"""Sums of each channel's outputs, their gradients, and the products of the two."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dnnfl_fast import kernels
from dnnfl_fast.spectra.accumulator import Accumulator, Provenance
from dnnfl_fast.spectra.observation import ByChannel, Layout, Observation
from dnnfl_fast.spectra.sums import sum_by_outcome

# Multiplying every two channels of a wider block would cost more than the layer does.
_BLOCK = 512
_SUMS = "outputs", "output_squares", "gradients", "gradient_squares", "products"


@dataclass(frozen=True, eq=False)
class GradientTotals:
    """One layer's sums over runs and positions, of its outputs a and their gradients g.

    Each sum by channel has a row for the passing runs, then one for the failing runs.
    """

    outputs: Tensor
    output_squares: Tensor
    gradients: Tensor
    gradient_squares: Tensor
    products: Tensor
    """Σga: gradient times activation."""
    terms: Tensor
    pairs: list[Tensor]
    """For each block of up to 512 channels, Σaᵢaⱼ and Σgᵢaⱼ over all runs whose a and g are
    finite: 2 × width × width."""


class GradientObservation(ByChannel):
    """Each layer is recorded twice: its outputs in the forward pass, their gradients in the
    backward pass. Pairs are summed at once, since keeping both until the outcomes are known costs
    too much.
    """

    def __init__(
        self, layout: Layout, rows: int, device: torch.device, axes: Mapping[str, int]
    ) -> None:
        super().__init__(layout, rows, device, axes, 3, 2)
        self.pairs: dict[str, Tensor] = {}
        self._outputs: dict[tuple[str, int], Tensor] = {}

    def record(self, activations: Mapping[str, Tensor], row: int = 0) -> None:
        for name, tensor in activations.items():
            tensor = self.fill_padding(name, tensor, row)
            if (outputs := self._outputs.pop((name, row), None)) is None:
                # A copy, since the model may yet write to its own.
                kept = tensor.detach().movedim(self._axes.get(name, 1), -1)
                self._outputs[name, row] = kept.clone(memory_format=torch.contiguous_format)
            else:
                gradients = tensor.movedim(self._axes.get(name, 1), -1).contiguous()
                self._multiply(name, outputs, gradients, slice(row, row + len(outputs)))

    def _multiply(self, name: str, outputs: Tensor, gradients: Tensor, rows: slice) -> None:
        index = self.layout.index[name]
        a, g = (t.view(len(t), -1, t.shape[-1]) for t in (outputs, gradients))
        self.positions[index] = a.shape[1]
        for term, (x, y) in enumerate([(a, a), (g, g), (g, a)]):
            x_rows, y_rows = (kernels.view_as_rows(name, t.mT, (2, 1)) for t in (x, y))
            read = kernels.Read(x_rows, index, self.layout.starts[index], y_rows)
            kernels.sum_moments([read], self.data[rows, term], self.flags[rows])
        is_nonfinite = self.flags[rows, index].bool()[:, None, None]
        if not is_nonfinite.is_cpu or is_nonfinite.any():  # On a GPU, `any` would synchronize.
            a, g = (t.masked_fill(is_nonfinite, 0) for t in (a, g))
        a, g = (t.float().flatten(0, 1) for t in (a, g))
        for key, block in _split_channel_blocks(name, a.shape[1]).items():
            pairs = torch.stack([x[:, block].T @ a[:, block] for x in (a, g)])
            self.pairs[key] = self.pairs[key].add_(pairs) if key in self.pairs else pairs


class Gradients(Accumulator):
    """Each channel's moments with the gradient of the predicted class's lead over the mean."""

    kind = "gradients"

    @property
    def options(self) -> dict[str, Any]:
        return {}

    def __getitem__(self, layer: str) -> GradientTotals:
        """A copy of the layer's sums."""
        index = self._get_layer_index(layer)
        self._flush_updates()
        columns = slice(*self.layout.starts[index : index + 2])
        return GradientTotals(
            terms=self._state["positions"][:, index].clone(),
            pairs=[
                self._state[key].clone()
                for key in _split_channel_blocks(layer, self.layout.sizes[index])
            ],
            **{kind: self._state[kind][:, columns].clone() for kind in _SUMS},
        )

    def __repr__(self) -> str:
        return f"Gradients(layers={len(self.layers)}, passed={self.passed}, failed={self.failed})"

    @torch.inference_mode(False)
    def open(self, layout: Layout, device: torch.device, provenance: Provenance | None) -> None:
        super().open(layout, device, provenance)
        for name, channels in zip(self.layout.names, self.layout.sizes, strict=True):
            for key, block in _split_channel_blocks(name, channels).items():
                if key not in self._state:
                    width = block.stop - block.start
                    self._state[key] = self._state["products"].new_zeros(2, width, width)

    def observe(
        self, layout: Layout, rows: int, device: torch.device, axes: Mapping[str, int]
    ) -> Observation:
        return GradientObservation(layout, rows, device, axes)

    def _allocate_sums(self, neurons: int, device: torch.device) -> dict[str, Tensor]:
        return {kind: torch.zeros(2, neurons, dtype=torch.float64, device=device) for kind in _SUMS}

    def _add_observation(self, observation: GradientObservation, outcomes: Tensor) -> None:
        a, aa, g, gg, _, ga = sum_by_outcome(observation, outcomes)
        for kind, sums in zip(_SUMS, (a, aa, g, gg, ga), strict=True):
            self._state[kind] += sums
        for key, pairs in observation.pairs.items():
            self._state[key] += pairs


def _split_channel_blocks(name: str, channels: int) -> dict[str, slice]:
    count = -(-channels // _BLOCK)
    edges = [channels * index // count for index in range(count + 1)]
    return {f"pairs/{name}/{index}": slice(*edges[index : index + 2]) for index in range(count)}

"""Giving each channel of an activation its own scale, while its quantizer keeps one.

The activation is divided by a factor per channel before the quantizer, and multiplied after it.
An adjacent layer absorbs the factors into its weights, as in cross-layer equalization (Nagel et
al., 2019). Any other operation gets a multiplication and runs in float, as in SmoothQuant.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dnnfl_fast.importers.grid import Grid
from dnnfl_fast.importers.program import Program, Step
from dnnfl_fast.quantization.discovery import get_operand
from dnnfl_fast.quantization.layers import Layer
from dnnfl_fast.quantization.quantizers import Adjustment, Quantizer
from dnnfl_fast.quantization.ranges import ChannelStatistics, list_equalized_grids


@dataclass(frozen=True, eq=False)
class Equalization:
    """The operations next to an activation quantizer that can be equalized."""

    quantizer: Quantizer
    writer: Layer | None
    """None if another operation computes the activation."""
    readers: Sequence[Layer]
    has_other_readers: bool

    @property
    def layers(self) -> list[Layer]:
        return [self.writer, *self.readers] if self.writer else list(self.readers)

    def list_adjustments(
        self, statistics: ChannelStatistics, is_clamp: bool
    ) -> Iterator[Adjustment]:
        """The arguments are those of `list_equalized_grids`."""
        quantizer, axis = self.quantizer, self.layers[0].channel_axis
        assert quantizer.grid
        operations = quantizer.operations - {layer.step.name for layer in self.layers}
        inserted_count = (self.writer is None) + self.has_other_readers
        for grid in list_equalized_grids(quantizer.grid, statistics, axis, is_clamp):
            yield Adjustment(quantizer, "equalized", grid, None, operations, inserted_count)

    def broadcast_factors(self, grid: Grid) -> Tensor:
        """`get_factors(grid)`, in a shape that broadcasts to the activation."""
        return get_factors(grid).reshape(-1, *[1] * (self.layers[0].weight.ndim - 2))


def get_factors(grid: Grid) -> Tensor:
    """Each channel's scale as a fraction of the largest, which the quantizer keeps."""
    return grid.scale / grid.scale.max()


def find_equalization(
    program: Program, quantizer: Quantizer, layers: Mapping[str, Layer]
) -> Equalization | None:
    """None unless a layer is next to `quantizer`, and every such layer can absorb factors.

    Args:
        program: The quantized model.
        quantizer: Any of its quantizers.
        layers: Its layers, by name.
    """
    grid, (name, *other_names) = quantizer.grid, quantizer.tensors
    if quantizer.kind != "activation" or other_names or not grid or not grid.is_per_tensor:
        return None
    if grid.scale.dtype != torch.float32:
        return None

    def list_readers(tensor: str) -> Sequence[Step | None]:
        """None stands for the model's output."""
        return [*program.consumers.get(tensor, ()), *[None] * (tensor in program.output_names)]

    if any(step.role != "dequantize" for step in program.consumers[name]):
        return None
    readers = [each for step in program.consumers[name] for each in list_readers(step.outputs[0])]
    names = [step.name for step in readers if step and step.role == "compute"]
    source = get_operand(program.producers[name])
    writer = layers.get(program.producers[source].name) if source in program.producers else None
    reading_layers = [layers[name] for name in names if name in layers]
    result = Equalization(quantizer, writer, reading_layers, len(reading_layers) < len(readers))
    is_valid = (
        len(names) == len(readers)
        and (writer is None or len(list_readers(source)) == 1)
        and all(layer.is_scalable for layer in result.layers)
        and len({layer.channel_axis for layer in result.layers}) == 1
    )
    return result if is_valid else None

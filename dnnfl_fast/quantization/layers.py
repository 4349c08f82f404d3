"""Quantizing a layer's weights again, for other input scales or without a mean error."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dnnfl_fast.importers.grid import Grid
from dnnfl_fast.importers.program import Program, Step
from dnnfl_fast.quantization.discovery import get_operand
from dnnfl_fast.quantization.quantizers import Quantizer
from dnnfl_fast.quantization.ranges import ChannelStatistics

_DAMPING = 0.01


@dataclass(frozen=True, eq=False)
class Layer:
    """A convolution or a matrix product that is the only reader of its quantized weight."""

    step: Step
    quantizer: Quantizer
    weight: Tensor
    """The reference's."""
    grid: Grid
    """That of `quantizer`, limited to the integers in use, as 7 bits are with `reduce_range`."""
    output_axis: int
    """Of `weight`."""
    channel_axis: int
    """Of the layer's input and output."""
    group_count: int
    is_scalable: bool
    """Whether its integer kernel can absorb a factor for each input and output channel."""

    def quantize_weight(
        self, statistics: ChannelStatistics, input_factors: Tensor | None = None
    ) -> tuple[Tensor, Grid]:
        """Round the weight so that each output's mean error is near 0.

        Args:
            statistics: Of the layer's input.
            input_factors: The numbers by which each input channel will be divided.

        Returns:
            The integers, in floating point, and their grid: `grid`, unless there are factors.
        """
        weight, grid = self.weight.float(), self.grid
        means, squares = (t / statistics.count for t in (statistics.total, statistics.square_total))
        if input_factors is not None:
            rows = self._to_rows(weight) * self._repeat_per_element(input_factors)
            limit = min(grid.maximum, -grid.minimum)
            scale = (rows.abs().amax(1) / limit).where(rows.any(1), grid.scale)
            weight, grid = self._from_rows(rows), replace(grid, scale=scale)
            means, squares = means / input_factors, squares / input_factors.square()
        variances = (squares - means.square()).clamp(min=0) + _DAMPING * squares
        variances += 1e-6 * squares.mean() + torch.finfo().tiny
        scale, zero_point = grid.broadcast_parameters(weight)
        integers = round_with_error_feedback(
            self._to_rows(weight / scale + zero_point),
            self._repeat_per_element(means),
            self._repeat_per_element(variances),
            (grid.minimum, grid.maximum),
        )
        return self._from_rows(integers), grid

    def _to_rows(self, weight: Tensor) -> Tensor:
        return weight.movedim(self.output_axis, 0).flatten(1)

    def _from_rows(self, rows: Tensor) -> Tensor:
        shape = self.weight.movedim(self.output_axis, 0).shape
        return rows.reshape(shape).movedim(0, self.output_axis).contiguous()

    def _repeat_per_element(self, channel_values: Tensor) -> Tensor:
        """For each element of `_to_rows(weight)`, the value of the channel that it multiplies."""
        row_count = self.weight.shape[self.output_axis]
        values = channel_values.reshape(self.group_count, 1, -1, 1)
        kernel_size = self.weight.numel() // (row_count * values.shape[2])
        return values.expand(-1, row_count // self.group_count, -1, kernel_size).reshape(
            row_count, -1
        )


def find_layer(
    program: Program, quantizer: Quantizer, weights: Mapping[str, Tensor]
) -> Layer | None:
    """The ONNX layer that reads the weight `quantizer`, whose original is in `weights`, if any."""
    name, grid, consumers = quantizer.tensors[0], quantizer.grid, program.consumers
    if name not in weights or not grid or grid.block_size or len(consumers[name]) > 1:
        return None
    dequantized, weight = consumers[name][0].outputs[0], weights[name]
    step, *others = consumers.get(dequantized, consumers[name])
    if others or step.inputs[1:2] != (dequantized,) or step.kwargs.get("transA"):
        return None
    if step.op != "Conv" and (step.op not in ("Gemm", "MatMul") or weight.ndim != 2):
        return None
    low, high = map(int, program.constants[name].aminmax())
    if grid.is_symmetric:
        low, high = max(grid.minimum, min(low, -high)), min(grid.maximum, max(high, -low))
    output_axis = 0 if step.op == "Conv" or step.kwargs.get("transB") else 1
    writers = [program.producers.get(name) for name in step.inputs]
    is_scalable = (
        grid.is_symmetric
        and not grid.is_per_tensor
        and grid.axis % weight.ndim == output_axis
        and all(writer and writer.role == "dequantize" for writer in writers)
        and all(
            bias and _is_int32(program.constants.get(get_operand(bias))) for bias in writers[2:]
        )
    )
    grid, axes = (
        replace(grid, minimum=low, maximum=high),
        (output_axis, 1 if step.op == "Conv" else -1),
    )
    return Layer(step, quantizer, weight, grid, *axes, step.kwargs.get("group", 1), is_scalable)


def _is_int32(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.dtype == torch.int32


def round_with_error_feedback(
    rows: Tensor, means: Tensor, variances: Tensor, limits: tuple[int, int]
) -> Tensor:
    """Round `rows` to integers within `limits`, to lower the squared error of row · input.

    For errors e and independent inputs, that is (Σ e·mean)² + Σ e²·variance. Each element makes up
    for its optimal share of the first sum so far. This is GPTQ (Frantar et al., 2023) for a
    Hessian of rank one plus a diagonal, and does the work of bias correction without a bias.

    Args:
        rows: A matrix with a row for each output.
        means: For each element, the mean of the input that it multiplies.
        variances: Likewise; all positive.
        limits: The smallest and the largest integer.
    """
    order = means.abs().argsort(dim=1, descending=True, stable=True)
    columns, means, variances = (
        t.gather(1, order).T.contiguous() for t in (rows, means, variances)
    )
    gains = means / variances
    gains /= 1 + (gains * means).flip(0).cumsum(0).flip(0)
    mean_errors = torch.zeros_like(columns[0])
    for column, mean, gain in zip(columns, means, gains, strict=True):
        integers = column.addcmul(mean_errors, gain, value=-1).round_().clamp_(*limits)
        mean_errors.addcmul_(integers - column, mean)
        column.copy_(integers)
    return torch.empty_like(rows).scatter_(1, order, columns.T)

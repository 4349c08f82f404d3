"""Choosing batch sizes from memory limits, and retrying with smaller ones when memory runs out."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch

from dnnfl_fast.errors import is_out_of_memory
from dnnfl_fast.graph import Trace
from dnnfl_fast.trees import Tensors, count_row_elements


@dataclass(frozen=True)
class ElementLimit:
    """An upper bound on the number of elements in a batch, by device type."""

    cpu: int
    gpu: int
    min_rows: int = 1
    """The batch size that is allowed even if it exceeds the bound."""

    def count_rows(self, device: torch.device, row_elements: float) -> int:
        """The number of rows of `row_elements` elements each that fit on `device`."""
        limit = self.cpu if device.type == "cpu" else self.gpu
        return max(self.min_rows, int(limit // max(1, row_elements)))


_UNLIMITED = 1 << 62
MAX_TENSOR = ElementLimit(1 << 24, 1 << 28)
"""Of any one activation tensor."""
# On a CPU, glibc maps a block of more than about 16 MB of inputs afresh for every batch.
_INPUTS = ElementLimit(1 << 22, _UNLIMITED, min_rows=16)
# Of tensors that stay allocated for a whole batch: the outputs, or every layer's activations.
_RETAINED = ElementLimit(1 << 26, 1 << 28)
# Of the largest activation, where autograd keeps all of them for the backward pass.
_BACKWARD = ElementLimit(1 << 22, 1 << 25)
# A batch's own statistics replace the stored ones, so it must not be small.
_BATCH_STATISTICS = ElementLimit(1 << 24, 1 << 24, min_rows=16)
_RELEVANCE = ElementLimit(1 << 27, 1 << 29)
_CACHED_ELEMENTS_PER_THREAD = 1 << 19
# Of the elements that path gradients retain between the forward and the backward pass.
_PATH_CPU_ELEMENTS, _PATH_GPU_ELEMENTS, _PATH_GPU_BYTES_PER_ELEMENT = 1 << 25, 1 << 31, 32
# This many rows amortize reading the weights of late layers. On a CPU, more only take memory.
_PATH_ACTIVATION = ElementLimit(1 << 21, _UNLIMITED, min_rows=16)


@dataclass
class BatchPlanner:
    """A batch size that halves whenever memory runs out. Each `for_*` method plans one workload."""

    batch_size: int
    on_shrink: Callable[[int], None] | None = None
    """Called with the new batch size after memory has run out."""

    def run_batches[T](self, row_count: int, work: Callable[[int, int], T]) -> Iterator[T]:
        """Yield `work(start, stop)` for consecutive batches that cover `row_count` rows.

        `work` is called again with fewer rows if it runs out of memory, so it must not keep state.
        """
        start = 0
        while start < row_count:
            stop = min(start + self.batch_size, row_count)
            try:
                result = work(start, stop)
            except RuntimeError as error:
                self.shrink_after(error, stop - start)
                continue
            yield result
            start = stop

    def shrink_after(self, error: RuntimeError, row_count: int) -> None:
        """Halve `row_count`, the size of a failed batch; raise `error` if that cannot help."""
        if row_count <= 1 or not is_out_of_memory(error):
            raise error
        self.batch_size = row_count // 2
        if self.on_shrink:
            self.on_shrink(self.batch_size)

    @classmethod
    def for_inference(cls, inputs: Tensors, outputs: Tensors | None = None) -> Self:
        """For one forward pass per batch.

        Args:
            inputs: Example rows, on the device that runs the model.
            outputs: Example outputs, such as `Trace.outputs`. Large ones lower the batch size.
        """
        output_elements = 0 if outputs is None else count_row_elements(outputs)
        input_rows = _INPUTS.count_rows(inputs.device, count_row_elements(inputs))
        output_rows = _RETAINED.count_rows(inputs.device, output_elements)
        return cls(_floor_power_of_two(min(256, input_rows, output_rows)))

    @classmethod
    def for_interventions(cls, trace: Trace) -> Self:
        """For evaluating many interventions from one unmodified forward pass."""
        largest = max(count_row_elements(trace.inputs), count_largest_activation(trace))
        return cls(min(4096, MAX_TENSOR.count_rows(trace.inputs.device, largest)))

    @classmethod
    def for_retained_activations(cls, device: torch.device, row_elements: int) -> Self:
        """For a pass that keeps `row_elements` elements of activations per input."""
        return cls(min(256, _RETAINED.count_rows(device, row_elements)))

    @classmethod
    def for_backward_pass(cls, trace: Trace) -> Self:
        """For a forward and a backward pass through the model itself."""
        return cls(_BACKWARD.count_rows(trace.inputs.device, count_largest_activation(trace)))

    @classmethod
    def for_batch_statistics(cls, trace: Trace, row_count: int) -> Self:
        """For normalizing `row_count` inputs by their batch's statistics, in equal batches."""
        largest = count_largest_activation(trace)
        min_size = min(1024, _BATCH_STATISTICS.count_rows(trace.inputs.device, largest))
        return cls(math.ceil(row_count / max(1, row_count // min_size)))

    @classmethod
    def for_relevance(cls, device: torch.device, activation_sizes: Sequence[int]) -> Self:
        """For relevance propagation, which keeps activations of these sizes per input."""
        # On a CPU a layer should fit the cache, but a few rows must share its weights.
        cache = ElementLimit(_CACHED_ELEMENTS_PER_THREAD * torch.get_num_threads(), _UNLIMITED, 4)
        cached_rows = cache.count_rows(device, max(activation_sizes, default=1))
        retained_rows = _RELEVANCE.count_rows(device, sum(activation_sizes))
        return cls(_floor_power_of_two(min(cached_rows, retained_rows)))

    @classmethod
    def for_path_gradients(cls, trace: Trace, row_elements: float) -> Self:
        """For Integrated Gradients, which keeps `row_elements` elements per interpolation point."""
        device, limit = trace.inputs.device, _PATH_CPU_ELEMENTS
        if device.type == "cuda":
            memory_bytes = torch.cuda.get_device_properties(device).total_memory
            limit = min(_PATH_GPU_ELEMENTS, memory_bytes // _PATH_GPU_BYTES_PER_ELEMENT)
        row_count = limit / max(1, row_elements)
        # Up to four times the limit, to reach the size that amortizes reading the weights.
        row_count = max(1, row_count, min(_PATH_ACTIVATION.min_rows, 4 * row_count))
        useful_rows = _PATH_ACTIVATION.count_rows(device, count_largest_activation(trace))
        return cls(_floor_power_of_two(min(512, int(row_count), useful_rows)))


def count_largest_activation(trace: Trace) -> int:
    """The number of elements per input in the largest activation or output."""
    sizes = (math.prod(node.shape or ()) for node in trace.graph.nodes)
    return max([1, count_row_elements(trace.outputs), *sizes])


def _floor_power_of_two(number: int) -> int:
    """Sub-batches of the CPU stages and of Winograd's convolution divide a power of two."""
    return 1 << number.bit_length() - 1

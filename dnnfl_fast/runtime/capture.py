"""Replaying a function of one batch as a CUDA graph, which costs one launch in place of many."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dnnfl_fast.trees import Tensors, get_tensors, map_tensors

# Each shape keeps its inputs and results allocated.
_MAX_GRAPH_COUNT = 16


@dataclass(frozen=True, eq=False)
class _Capture[Result]:
    graph: torch.cuda.CUDAGraph
    inputs: Tensors
    result: Result


class CapturedFunction[Result]:
    """Calls `function` eagerly for a new input shape, and replays it for a repeated one.

    `function` must launch the same kernels for every batch of one shape, and never wait for the
    device. If it cannot be captured, it goes on running eagerly.

    A result is valid until the next call with its `slot`, whose graphs share their memory.
    """

    def __init__(self, function: Callable[[Any], Result], dtype: torch.dtype) -> None:
        """`function` gets floating-point inputs in `dtype`, and images channels last."""
        self._function, self._dtype = function, dtype
        self._captures: dict[Hashable, _Capture[Result] | None] = {}
        self._pools: dict[Hashable, Any] = {}
        self.failure: str | None = None
        """Why capturing failed, if it did."""

    @property
    def graph_count(self) -> int:
        return sum(capture is not None for capture in self._captures.values())

    def __call__(self, inputs: Tensors, slot: int = 0) -> Result:
        shapes = tuple((tensor.shape, tensor.dtype) for tensor in get_tensors(inputs))
        key = slot, shapes
        capture = self._captures.get(key)
        is_repeated = key in self._captures and self.graph_count < _MAX_GRAPH_COUNT
        if capture is None and is_repeated and not self.failure:
            capture = self._capture(inputs, slot)
        self._captures[key] = capture
        if capture is None:
            return self._function(inputs)
        for target, source in zip(get_tensors(capture.inputs), get_tensors(inputs), strict=True):
            target.copy_(source)
        capture.graph.replay()
        return capture.result

    def release(self) -> None:
        """Free the graphs' memory, and run eagerly from now on."""
        self._captures.clear()
        self._pools.clear()
        self.failure = self.failure or "memory ran out"

    def _capture(self, inputs: Tensors, slot: int) -> _Capture[Result] | None:
        static_inputs = map_tensors(self._allocate_like, inputs)
        graph = torch.cuda.CUDAGraph()
        pool = self._pools.setdefault(slot, torch.cuda.graph_pool_handle())
        try:
            # Unlike `torch.cuda.graph`, this neither waits for the device nor empties the cache.
            with torch.cuda.stream(_get_capture_stream(inputs.device)):
                # Another thread pins and decodes the next batch meanwhile.
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    result = self._function(static_inputs)
                finally:
                    graph.capture_end()
        except RuntimeError as error:
            self.failure = str(error).partition("\n")[0]
            _leave_capture_mode(inputs.device)
            return None
        return _Capture(graph, static_inputs, result)

    def _allocate_like(self, tensor: Tensor) -> Tensor:
        layout = torch.channels_last if tensor.ndim == 4 else torch.contiguous_format
        dtype = self._dtype if tensor.is_floating_point() else tensor.dtype
        return torch.empty_like(tensor, dtype=dtype, memory_format=layout)


def _leave_capture_mode(device: torch.device) -> None:
    """After a failed capture, torch's random generator raises until another capture completes."""
    with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        torch.zeros(1, device=device)


@functools.cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One per device, since cuBLAS keeps a workspace for every stream that it has run on."""
    return torch.cuda.Stream(device)

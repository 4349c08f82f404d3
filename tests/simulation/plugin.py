"""A simulated GPU for the tests: `pytest -p tests.simulation.plugin tests/gpu`.

The GPU's Python code paths run, on the CPU's kernels. That finds tensors on the wrong device, host
synchronizations and stale state in replayed CUDA graphs. It shows nothing about CUDA kernels,
stream order, cuDNN, memory or speed.
"""

import contextlib
from types import SimpleNamespace

import torch
from torch.nn import functional as F

from dnnfl_fast.errors import BackendError
from dnnfl_fast.kernels import backends, bit_convolution, pooling
from tests.simulation.tensors import install_tensors, report_synchronization, state


class Stream:
    """Also an event. All work has finished when its call returns."""

    def __init__(self, *args, **kwargs):
        pass

    def record_event(self):
        return self

    def wait_stream(self, other):
        pass

    def query(self):
        return True

    def synchronize(self):
        if state.recording is not None:
            report_synchronization("synchronize")


class CudaGraph:
    def capture_begin(self, *args, **kwargs):
        self.launches = state.recording = []

    def capture_end(self):
        state.recording = None

    def replay(self):
        for launch in self.launches:
            launch()


class SimulatedBackend(backends.NativeCpu):
    def run(self, kernel, job, device):
        run = super().run
        if state.recording is not None:
            state.recording.append(lambda: run(kernel, job, device))
        run(kernel, job, device)


def list_candidates(device, isa, list_real_candidates=backends._list_candidates):
    def refuse_cupy():
        raise BackendError("CuPy is not simulated")

    if device.type == "cuda":
        return {"native": lambda: SimulatedBackend(isa), "cupy": refuse_cupy}
    return list_real_candidates(device, isa)


def convolve_with_relu(inputs, weight, residual, scale, *arguments):
    """Like some of cuDNN's algorithms, it turns NaN into 0."""
    sums = F.conv2d(inputs, weight, *arguments) + scale * residual
    return torch.where(sums > 0, sums, 0).contiguous(memory_format=torch.channels_last)


def set_sync_debug_mode(mode):
    state.sync_debug_mode = mode


def install_cuda():
    stream = Stream()
    constants = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "current_stream": stream,
        "is_current_stream_capturing": False,
        "get_device_name": "simulated",
        "get_device_properties": SimpleNamespace(
            total_memory=1 << 32, major=0, minor=0, multi_processor_count=1
        ),
        "get_rng_state": None,
        "memory_allocated": 0,
        "max_memory_allocated": 0,
    }
    constants |= dict.fromkeys(("graph_pool_handle", "reset_peak_memory_stats", "set_rng_state"))
    constants |= dict.fromkeys(("device", "stream", "graph"), contextlib.nullcontext())
    for name, value in constants.items():
        setattr(torch.cuda, name, lambda *args, value=value, **kwargs: value)
    torch.cuda.Stream, torch.cuda.CUDAGraph = Stream, CudaGraph
    torch.Tensor.record_stream = lambda tensor, stream: None
    torch.cuda.synchronize = lambda device=None: stream.synchronize()
    torch.cuda.set_sync_debug_mode = set_sync_debug_mode
    torch.accelerator.current_accelerator = lambda check_available=False: None
    torch.accelerator.is_available = lambda: False
    torch.cudnn_convolution_add_relu = convolve_with_relu
    torch.cudnn_convolution_relu = lambda x, w, *rest: convolve_with_relu(x, w, 0, 0, *rest)
    torch.backends.cudnn.is_acceptable = lambda tensor: False
    backends._list_candidates = list_candidates
    pooling._has_kernel = lambda device, dtype: dtype == torch.float32
    bit_convolution.is_supported = lambda weight: False


install_tensors()
install_cuda()

"""Choosing the back end for a model, and running what it builds."""

from collections.abc import Callable
from itertools import chain

import torch
from torch import fx, nn

from dnnfl_fast.errors import InputError
from dnnfl_fast.graph import Trace
from dnnfl_fast.graph.calling import call_model, wrap_model_errors
from dnnfl_fast.importers import ImportedModel
from dnnfl_fast.importers.fx_model import AtenModel
from dnnfl_fast.models import unwrap_model
from dnnfl_fast.quantization.aten_casts import AtenCastBackend
from dnnfl_fast.quantization.fx_backend import FxBackend, Pt2eBackend
from dnnfl_fast.quantization.module_backend import ModuleBackend
from dnnfl_fast.quantization.quantizers import Backend, Plan
from dnnfl_fast.tasks import get_lowest_precision
from dnnfl_fast.trees import Tensors, map_tensors, move_tensors


def open_backend(
    model: nn.Module, trace: Trace, reference: nn.Module, reference_trace: Trace
) -> Backend:
    """Find the quantizers of `model`.

    Args:
        model: A borrowed model.
        trace: Its trace.
        reference: The floating-point model that it was made from, borrowed.
        reference_trace: Its trace, on the same inputs.

    Raises:
        InputError: If `model` has no quantizer in a supported form.
    """
    precision, reference_precision = map(get_lowest_precision, (model, reference))
    if precision.itemsize > reference_precision.itemsize:
        raise InputError(
            f"the model ({precision}) has a higher precision than the reference "
            f"({reference_precision}): swap them, so that the quantized one is the model"
        )
    backend: Backend | None = None
    if isinstance(model, AtenModel):
        if model.is_quantized:
            backend = Pt2eBackend(model, trace, reference_trace)
        elif precision.itemsize == 2:
            backend = AtenCastBackend(model, trace, reference_trace)
    elif isinstance(model, ImportedModel):
        from dnnfl_fast.importers.onnx_model import OnnxModel
        from dnnfl_fast.quantization.onnx_backend import OnnxBackend
        from dnnfl_fast.quantization.onnx_casts import OnnxCastBackend

        assert isinstance(model, OnnxModel)
        if model.is_quantized:
            backend = OnnxBackend(model, trace, reference_trace)
        elif precision.itemsize == 2:
            backend = OnnxCastBackend(model, trace, reference_trace)
    elif isinstance(model, fx.GraphModule) and model.graph.find_nodes(
        op="call_function", target=torch.quantize_per_tensor
    ):
        backend = FxBackend(model, trace, reference_trace)
    else:
        backend = ModuleBackend(model, trace, reference, reference_trace)
    if backend is None or not backend.quantizers:
        raise InputError(
            "the model has no quantizer that can be changed: it must be an int8 or float16 export, "
            "come from convert_pt2e or convert_fx, or be an eager copy of the reference with some "
            "modules quantized by torchao or cast to float16"
        )
    return backend


def create_runner(backend: Backend, plan: Plan, trace: Trace) -> Callable[[Tensors], Tensors]:
    """A function that runs the model with `plan` applied, and selects the outputs of `trace`."""
    model, runtime = backend.create_runtime(plan)
    model = model if runtime else unwrap_model(model)
    device = next(chain(model.parameters(), model.buffers()), torch.empty(0)).device

    def run_batch(inputs: Tensors) -> Tensors:
        with wrap_model_errors(inputs):
            # A model may write to its inputs.
            output = call_model(
                model, map_tensors(lambda t: t.to(device, copy=True), inputs), runtime
            )
        return move_tensors(trace.select_outputs(output, len(inputs)), inputs.device)

    return run_batch

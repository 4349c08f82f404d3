"""CPU tensors that report a CUDA device, and follow torch's rules for mixing devices."""

import contextlib
import threading
import warnings

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
# The first argument's device decides; the others may be on the CPU.
INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
# They take tensors on any devices.
UNCHECKED = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as"}
UNCHECKED |= {"reshape_as", "is_set_to", "backward", "grad", "__deepcopy__", "_foreach_copy_"}
# Their sequence lengths stay on the CPU.
RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu", "_pack_padded_sequence", "_pad_packed_sequence"}
HOST_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal"}
HOST_READS |= {"allclose", "nonzero", "masked_select", "unique", "unique_consecutive", "bincount"}


class State(threading.local):
    is_inside_call = False
    is_in_backward = False
    recording = None
    """While a CUDA graph is captured, the list of its launches."""
    sync_debug_mode = "default"


state = State()


def get_storage(tensor):
    if type(tensor) not in (Tensor, nn.Parameter):
        return None
    with torch._C.DisableTorchFunction(), contextlib.suppress(RuntimeError):
        return tensor.untyped_storage()


def is_on_gpu(tensor):
    # Autograd allocates gradients where no mode sees it.
    return getattr(get_storage(tensor), "is_on_gpu", state.is_in_backward)


def mark_device(tensor, on_gpu):
    if (storage := get_storage(tensor)) is not None:
        storage.is_on_gpu = on_gpu
    return tensor


def report_synchronization(name):
    if state.recording is not None or state.sync_debug_mode == "error":
        raise RuntimeError(f"called a synchronizing CUDA operation: {name}")
    if state.sync_debug_mode == "warn":
        warnings.warn(f"called a synchronizing CUDA operation: {name}", stacklevel=4)


class Transfer(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient.clone()


def list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def require_one_device(name, args, kwargs):
    """Return whether the operation runs on the GPU, or raise the error that torch would."""
    tensors = list_tensors((args, kwargs))
    on_gpu = [tensor for tensor in tensors if is_on_gpu(tensor)]
    others = [tensor for tensor in tensors if not is_on_gpu(tensor)]
    if name in UNCHECKED or state.is_in_backward or name.startswith("new_"):
        return bool(tensors) and is_on_gpu(tensors[0])
    if not on_gpu:
        return False
    if name in INDEXING and is_on_gpu(args[0]):
        indices = args[1] if isinstance(args[1], tuple) else (args[1],)
        is_uploaded = any(isinstance(index, list) for index in indices)
        if is_uploaded or any(
            index.dtype == torch.bool or (not is_on_gpu(index)) == bool(index.ndim)
            for index in list_tensors(indices)
        ):
            report_synchronization(name)
        is_basic = not is_uploaded and not any(index.ndim for index in list_tensors(indices))
        others = [] if is_basic else [t for t in list_tensors(args[2:]) if not is_on_gpu(t)]
    elif name in RECURRENT:
        others = [tensor for tensor in others if tensor.is_floating_point()]
    elif name in INDEXING and not any(index.ndim for index in list_tensors(args[1])):
        report_synchronization(name)
        return False
    is_in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    takes_scalars = name not in ("cat", "stack") and not (
        is_in_place and tensors[0] is not on_gpu[0]
    )
    if any(tensor.ndim or not takes_scalars for tensor in others):
        raise RuntimeError(f"{name}: expected all tensors on one device, got cuda:0 and cpu")
    return True


def transfer_tensor(name, tensor, args, kwargs):
    """`Tensor.to` and its shorthands."""
    if name in ("cpu", "cuda"):
        on_gpu, result = name == "cuda", tensor
    elif args and isinstance(args[0], Tensor):
        on_gpu, result = is_on_gpu(args[0]), tensor.to(*args, **kwargs)
    else:
        options = {key: value for key, value in kwargs.items() if key != "copy"}
        device, dtype, *_, layout = torch._C._nn._parse_to(*args, **options)
        on_gpu = is_on_gpu(tensor) if device is None else device.type == "cuda"
        result = tensor.to(
            None if on_gpu else device,
            dtype,
            copy=kwargs.get("copy", False),
            memory_format=layout or torch.preserve_format,
        )
    if on_gpu != is_on_gpu(tensor):
        result = Transfer.apply(result)
        if not kwargs.get("non_blocking"):
            report_synchronization(name)
    return mark_device(result, on_gpu)


def call_function(function, name, args, kwargs):
    if name in ("to", "cpu", "cuda", "type_as"):
        return transfer_tensor(name, args[0], args[1:], kwargs)
    if name == "pin_memory":
        return args[0].clone()
    kwargs = {key: value for key, value in kwargs.items() if key != "pin_memory"}
    sources = list_tensors((args, kwargs))
    if (device := kwargs.get("device")) is not None:
        on_gpu = torch.device(device).type == "cuda"
        kwargs["device"] = CPU if on_gpu else device
    else:
        on_gpu = require_one_device(name, args, kwargs)
    is_upload = name in ("tensor", "as_tensor", "new_tensor") and not isinstance(args[-1], Tensor)
    if on_gpu and name in ("numpy", "__array__") and not kwargs.get("force"):
        raise TypeError("cannot convert a cuda:0 tensor to NumPy")
    if on_gpu and kwargs.get("generator"):
        raise RuntimeError(f"{name}: expected a generator on cuda:0, got one on cpu")
    if on_gpu and (name in HOST_READS or is_upload):
        report_synchronization(name)
    result = function(*args, **kwargs)
    if name == "as_tensor" and result is args[0] and on_gpu != is_on_gpu(result):
        result = Transfer.apply(result)
    owners = list_tensors(args[1]) if name == "grad" else []
    shared = {id(get_storage(source)) for source in sources}
    for index, tensor in enumerate(list_tensors(result)):
        is_lengths = name in RECURRENT and not tensor.is_floating_point()
        if owners:
            mark_device(tensor, is_on_gpu(owners[min(index, len(owners) - 1)]))
        elif id(get_storage(tensor)) not in shared:
            mark_device(tensor, on_gpu and not is_lengths)
    return result


class SimulatedDevices(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", "").partition(".")[0], kwargs or {}
        if state.is_inside_call or name == "_parse_to":
            return function(*args, **kwargs)
        if (getattr(function, "__module__", None) or "").startswith("dnnfl_fast"):
            with self:
                return function(*args, **kwargs)
        state.is_inside_call = True
        try:
            result = call_function(function, name, args, kwargs)
            if state.recording is not None and name != "__get__":
                state.recording.append(lambda: replay_call(function, name, args, kwargs, result))
            return result
        finally:
            state.is_inside_call = False


def replay_call(function, name, args, kwargs, captured):
    """Repeat a call into the memory that it wrote during the capture."""
    if "empty" in name:
        return
    state.is_inside_call = True
    try:
        result = call_function(function, name, args, kwargs)
        for target, source in zip(list_tensors(captured), list_tensors(result), strict=True):
            if target.data_ptr() != source.data_ptr():
                target.data.copy_(source)
    finally:
        state.is_inside_call = False


def override_property(name, gpu_value):
    descriptor = getattr(torch._C.TensorBase, name)

    def get_value(tensor):
        if not state.is_inside_call and is_on_gpu(tensor):
            return gpu_value
        with torch._C.DisableTorchFunction() if get_storage(tensor) else contextlib.nullcontext():
            return descriptor.__get__(tensor)

    setattr(Tensor, name, property(get_value))


def install_tensors():
    """Simulate devices from now on, in every thread and in backward passes."""
    for name, value in {"device": GPU, "is_cuda": True, "is_cpu": False}.items():
        override_property(name, value)
    SimulatedDevices().__enter__()
    run_thread, run_backward = threading.Thread.run, torch.autograd._engine_run_backward

    def run_simulated_thread(thread):
        with SimulatedDevices():
            run_thread(thread)

    def run_simulated_backward(outputs, *args, **kwargs):
        saved = state.is_inside_call, state.is_in_backward
        state.is_inside_call, state.is_in_backward = False, any(map(is_on_gpu, outputs))
        try:
            with SimulatedDevices():
                return run_backward(outputs, *args, **kwargs)
        finally:
            state.is_inside_call, state.is_in_backward = saved

    threading.Thread.run = run_simulated_thread
    torch.autograd._engine_run_backward = run_simulated_backward

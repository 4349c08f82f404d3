"""The options of a run, and the settings that follow from them."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypedDict

import torch
from torch import nn

from dnnfl_fast.data import Normalize
from dnnfl_fast.errors import InputError, make_unknown_name_error, require_count
from dnnfl_fast.files import PathLike
from dnnfl_fast.graph import Layers
from dnnfl_fast.models import get_device_and_dtype, requires_cpu
from dnnfl_fast.oracles import Majority, NullOracle, Oracles
from dnnfl_fast.runtime.batching import BatchPlanner
from dnnfl_fast.tasks import Task
from dnnfl_fast.trees import Tensors

PRECISIONS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


class Options(TypedDict, total=False):
    """The keywords that every analysis takes; docs/python.md describes them."""

    oracle: Oracles | None
    reference: nn.Module | None
    task: str | Task | None
    tolerance: float | None
    layers: Layers | None
    normalize: Normalize | None
    batch_size: int | None
    exact: bool
    device: str | torch.device | None
    precision: str | torch.dtype | None
    workers: int | None
    checkpoint: PathLike | None
    checkpoint_seconds: float
    resume: bool
    distributed: bool
    progress: Callable[[int, int | None], None] | None


@dataclass(frozen=True)
class Settings:
    """Settings that affect rounding, and so the counts. A resumed run keeps them."""

    device: str
    precision: str
    batch_size: int
    exact: bool
    tf32: list[str]
    """torch's `fp32_precision` for cuDNN and for matrix products."""


def refuse_options(options: Options, analysis: str, *names: str) -> None:
    """Raise `InputError` if `options` set one of `names`, a checkpoint, or `distributed`."""
    if name := _find_first_set_option(options, *names):
        raise InputError(f"{analysis} does not support {name!r}")


def disable_oracles(options: Options, *refused_names: str) -> Options:
    """The options for a pass without oracles. Raises like `refuse_options` for `refused_names`."""
    if name := _find_first_set_option(options, "oracle", "reference", "tolerance", *refused_names):
        raise InputError(
            f"{name} does not apply here: this analysis makes one pass, without an oracle"
        )
    return options | {"oracle": NullOracle()}


def _find_first_set_option(options: Options, *names: str) -> str | None:
    for name in (*names, "checkpoint", "resume", "distributed"):
        if options.get(name) is not None and options.get(name) is not False:
            return name
    return None


def choose_device(model: nn.Module, device: str | torch.device | None) -> torch.device:
    """The validated `device` with its index; by default the device of `model`.

    "auto" is a GPU if there is one and `model` can run on it, else the CPU.
    """
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() and not requires_cpu(model) else "cpu"
    try:
        selected = get_device_and_dtype(model)[0] if device is None else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"device must be auto, cpu, cuda or cuda:N, got {device!r}") from error
    if selected.type == "cpu":
        return torch.device("cpu")
    if selected.type != "cuda":
        raise InputError(f"device must be auto, cpu, cuda or cuda:N, got {selected}")
    if (selected.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device {selected}: torch sees {torch.cuda.device_count()} GPUs")
    return torch.device(
        "cuda", torch.cuda.current_device() if selected.index is None else selected.index
    )


def choose_settings(model: nn.Module, examples: Tensors, options: Options) -> Settings:
    """Validate `options` and fill in their defaults for `model` and its `examples`."""
    dtype = options.get("precision") or get_device_and_dtype(model)[1]
    precision = str(dtype).removeprefix("torch.")
    if precision not in PRECISIONS and not options.get("precision"):
        raise InputError(f"the model is in {precision}: run it with precision float32")
    if precision not in PRECISIONS:
        raise make_unknown_name_error("precision", precision, PRECISIONS)
    batch_size = options.get("batch_size")
    if batch_size is None:
        batch_size = BatchPlanner.for_inference(examples).batch_size
    require_count("batch_size", batch_size)
    tf32 = [backend.fp32_precision for backend in _get_tf32_backends()]
    if examples.device.type == "cuda" and precision == "float32" and _compares_models(options):
        # TF32, torch's default for convolutions, rounds more than many faults change an output.
        tf32[0] = "ieee"
    return Settings(
        examples.device.type, precision, int(batch_size), bool(options.get("exact")), tf32
    )


@contextlib.contextmanager
def apply_tf32_settings(settings: Settings) -> Iterator[None]:
    """Use the TF32 modes of `settings` until exit."""
    with contextlib.ExitStack() as stack:
        for backend, precision in zip(_get_tf32_backends(), settings.tf32, strict=True):
            stack.enter_context(_use_tf32_mode(backend, precision))
        yield


def disable_cudnn_tf32() -> contextlib.AbstractContextManager[None]:
    """For a comparison of models that no oracle in a run's options makes."""
    convolutions, _ = _get_tf32_backends()
    return _use_tf32_mode(convolutions, "ieee")


@contextlib.contextmanager
def _use_tf32_mode(backend: Any, precision: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if backend.fp32_precision != precision:
            stack.callback(_set_tf32_mode, backend, backend.fp32_precision)
            _set_tf32_mode(backend, precision)
        yield


def _set_tf32_mode(backend: Any, precision: str) -> None:
    cudnn: Any = torch.backends.cudnn
    if backend is cudnn.conv:
        # `cudnn.flags` and `torch.export` raise unless these three switches agree.
        cudnn.allow_tf32 = precision == "tf32"
        cudnn.rnn.fp32_precision = precision
    backend.fp32_precision = precision


def _compares_models(options: Options) -> bool:
    oracle = options.get("oracle")
    oracles = oracle if isinstance(oracle, list | tuple) else [oracle]
    return options.get("reference") is not None or any(isinstance(o, Majority) for o in oracles)


def _get_tf32_backends() -> tuple[Any, ...]:
    return torch.backends.cudnn.conv, torch.backends.cuda.matmul  # type: ignore[attr-defined]

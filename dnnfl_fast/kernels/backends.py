"""Choosing the back end for a device."""

import functools
import importlib
import os
from collections.abc import Callable
from types import ModuleType

import torch

from dnnfl_fast.errors import BackendError, make_unknown_name_error
from dnnfl_fast.kernels import cuda
from dnnfl_fast.kernels.arguments import Backend, Job, encode_job

NAMES = ("native", "cupy", "numba")


class NativeCpu:
    """The extension's kernels for one instruction set, on torch's threads."""

    def __init__(self, instruction_set: str | None) -> None:
        core = _load_extension()
        find_backend = dict(core.instruction_sets())
        instruction_set = instruction_set or next(iter(find_backend))
        if instruction_set not in find_backend:
            raise make_unknown_name_error(
                "DNNFL_ISA for this processor", instruction_set, find_backend
            )
        self.instruction_set = instruction_set
        self._drivers = find_backend[instruction_set]
        self.name = f"native ({instruction_set}{'' if core.THREADED else ', one thread'})"

    def run(self, kernel: str, job: Job, device: torch.device) -> None:
        getattr(self._drivers, kernel)(encode_job(job), torch.get_num_threads())


def get_backend(device: torch.device) -> Backend:
    """The first back end that works on the device, or the one that DNNFL_BACKEND names."""
    return _select_backend(device, os.environ.get("DNNFL_BACKEND"), os.environ.get("DNNFL_ISA"))


def find_backend(device: torch.device) -> Backend | None:
    """For work that torch can do too: mutants, for one, are evaluated without any back end."""
    try:
        return get_backend(device)
    except BackendError:
        return None


def list_instruction_sets() -> list[str]:
    """Those that the extension has and this processor runs, fastest first."""
    try:
        return [name for name, _ in _load_extension().instruction_sets()]
    except BackendError:
        return []


def get_backend_errors(device: torch.device) -> dict[str, str | None]:
    """For each back end of this kind of device, why it cannot run, or None if it can."""
    errors: dict[str, str | None] = {}
    for name, create in _list_candidates(device, None).items():
        try:
            create()
            errors[name] = None
        except BackendError as error:
            errors[name] = str(error)
    return errors


@functools.cache
def _select_backend(
    device: torch.device, forced: str | None, instruction_set: str | None
) -> Backend:
    if forced and forced not in NAMES:
        raise make_unknown_name_error("DNNFL_BACKEND", forced, NAMES)
    candidates = _list_candidates(device, instruction_set)
    if forced and forced not in candidates:
        raise BackendError(f"DNNFL_BACKEND={forced} does not run on {device.type} tensors")
    reasons = []
    for name in [forced] if forced else candidates:
        try:
            return candidates[name]()
        except BackendError as error:
            reasons.append(str(error))
    raise BackendError(f"no kernels for {device.type} tensors: {'; '.join(reasons)}")


def _list_candidates(device: torch.device, isa: str | None) -> dict[str, Callable[[], Backend]]:
    if device.type == "cuda":
        return {
            "native": lambda: cuda.create_native_backend(_load_extension(), device),
            "cupy": lambda: cuda.create_cupy_backend(device),
        }
    return {"native": lambda: NativeCpu(isa), "numba": _load_numba}


def _load_extension() -> ModuleType:
    try:
        return importlib.import_module("dnnfl_fast._core")
    except ImportError as error:
        raise BackendError(
            f"the compiled extension does not load ({error}): reinstall with a C++ compiler"
        ) from error


def _load_numba() -> Backend:
    try:
        from dnnfl_fast.kernels.numba_backend import Numba
    except ImportError as error:
        raise BackendError(f"Numba does not load ({error}): pip install numba") from error
    return Numba()

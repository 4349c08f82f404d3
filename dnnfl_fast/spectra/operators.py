"""The torch custom operators through which a compiled graph calls a spectrum or a recorder.

An operator's first argument is a handle: a CPU scalar that identifies the Python object. The schema
declares it as mutated, so that a compiler neither removes nor reorders the calls. It is a graph
input, so one compiled graph serves every spectrum.
"""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from dnnfl_fast.errors import InputError

_LIBRARY = torch.library.Library("dnnfl_fast", "FRAGMENT")
_OWNERS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_KEYS = itertools.count()


@torch.inference_mode(False)
def create_handle(owner: object) -> Tensor:
    """Return the first argument for operators that call a method of `owner`."""
    key = next(_KEYS)
    _OWNERS[key] = owner
    return torch.tensor(key, device="cpu")


def _define_operator(name: str, parameters: str, method_name: str) -> Any:
    def call_method(handle: Tensor, *arguments: Any) -> None:
        if (owner := _OWNERS.get(int(handle))) is None:
            raise InputError(f"dnnfl_fast::{name}: handle {int(handle)} has no live owner")
        getattr(owner, method_name)(*arguments)

    # A replayed CUDA graph would skip the Python side, and the kernels read any dense layout.
    tags = torch.Tag.cudagraph_unsafe, torch.Tag.flexible_layout
    _LIBRARY.define(f"{name}(Tensor(a!) handle, {parameters}) -> ()", tags=tags)
    _LIBRARY.impl(name, call_method, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, lambda *_: None, "Meta")
    return getattr(torch.ops.dnnfl_fast, name).default


update = _define_operator(
    "update",
    "str[] names, Tensor[] activations, int[] channel_axes, Tensor failed, Tensor? mask",
    "_update_from_operator",
)
set_running = _define_operator("set_running", "bool is_running", "_set_running")
record = _define_operator("record", "str module_name, Tensor output", "_record_output")
update_recorded = _define_operator("update_recorded", "Tensor failed, Tensor? mask", "_update")

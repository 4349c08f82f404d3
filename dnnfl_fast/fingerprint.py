"""Short digests that tell whether two models, data sets, files or functions are the same."""

import functools
import inspect
import math
from collections.abc import Iterable, Mapping

import torch
import xxhash
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from dnnfl_fast.trees import TensorTree, serialize_rows


def fingerprint(*parts: object) -> str:
    """Tensors count by shape, dtype and content, on any device; anything else by its repr."""
    digest = xxhash.xxh3_128()

    def add(part: object) -> None:
        if is_traceable_wrapper_subclass(part):  # Such as torchao's quantized weights.
            add([getattr(part, name) for name in part.__tensor_flatten__()[0]])
        elif isinstance(part, TensorTree):
            add(serialize_rows(part))
        elif isinstance(part, Tensor):
            tensor = (part.dequantize() if part.is_quantized else part.to_dense()).detach()
            digest.update(f"{tuple(tensor.shape)}{tensor.dtype}".encode())
            rows = max(1, (1 << 26) * len(tensor) // max(1, tensor.numel())) if tensor.ndim else 1
            for piece in torch.atleast_1d(tensor).split(rows):
                digest.update(view_as_bytes(piece))
        elif isinstance(part, Mapping):
            add(list(part.items()))
        elif isinstance(part, tuple | list):
            for item in part:
                add(item)
        else:
            digest.update(repr(part).encode())

    add(parts)
    return digest.hexdigest()


def view_as_bytes(tensor: Tensor) -> memoryview:
    """Return the tensor's elements in row-major order, copied only if they are not so already."""
    flat = tensor.contiguous().cpu().view(-1)
    # A slice of one element is contiguous with any stride, which `view` would reject.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data


def compute_code_digest(function: object) -> str:
    """Tells the user's functions apart by their code and numbers, alike in every process."""
    if isinstance(function, functools.partial):
        given = _filter_numbers([*function.args, *function.keywords.values()])
        return fingerprint(compute_code_digest(function.func), given)
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return type(function).__qualname__
    code, outer = function.__code__, inspect.getclosurevars(function)
    defaults = [each.default for each in inspect.signature(function).parameters.values()]
    named = [value for _, value in sorted({**outer.globals, **outer.nonlocals}.items())]
    constants = _flatten_constants(code.co_consts)
    return fingerprint(
        code.co_code, code.co_names, _filter_numbers([*constants, *defaults, *named])
    )


def _flatten_constants(constant: object) -> list[object]:
    """The compiler folds a subscript such as `[:, 1]` into one tuple of slices and numbers."""
    if isinstance(constant, slice):
        constant = tuple(
            math.inf if bound is None else bound
            for bound in (constant.start, constant.stop, constant.step)
        )
    if isinstance(constant, tuple):
        return [leaf for item in constant for leaf in _flatten_constants(item)]
    return [constant]


def _filter_numbers(values: Iterable[object]) -> list[float]:
    return [value for value in values if isinstance(value, int | float)]

"""Running one of several implementations: a model of any kind, or a function."""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dnnfl_fast import models
from dnnfl_fast.errors import InputError, is_out_of_memory
from dnnfl_fast.graph.calling import bind_input_name, call_model, get_main_output
from dnnfl_fast.runtime import Executor
from dnnfl_fast.runtime.tolerance import get_rounding_tolerance
from dnnfl_fast.trees import (
    Tensors,
    TensorTree,
    concatenate_rows,
    flatten_structure,
    map_tensors,
    move_tensors,
)

Implementation = Callable[[Any], Any]
"""A module or a function: a batch of inputs -> scores, labels or values, a row per input."""
Implementations = Sequence[Implementation] | Mapping[str, Implementation]


@dataclass(frozen=True, eq=False)
class Ballot:
    """One implementation's answers to a batch."""

    outputs: Tensors | None
    """A row per input, which is zero where it raised. None if it raised on every input."""
    raised: Tensor | None = None
    """One bool per input, if it raised on any."""
    error: str | None = None
    """The first error that it raised."""


def name_implementations(implementations: Implementations) -> dict[str, Implementation]:
    """Name each by its key, else by its function or class name, with `#INDEX` for duplicates."""
    if isinstance(implementations, Mapping):
        by_name = dict(implementations)
    elif isinstance(implementations, list | tuple | nn.ModuleList):
        stems = [getattr(each, "__name__", type(each).__name__) for each in implementations]
        stem_counts = Counter(stems)
        names = [f"{stem}#{i}" if stem_counts[stem] > 1 else stem for i, stem in enumerate(stems)]
        by_name = dict(zip(names, implementations, strict=True))
    else:
        kind = type(implementations).__name__
        raise InputError(f"expected a list or a dictionary of models or functions, got {kind}")
    for name, each in by_name.items():
        if not isinstance(name, str) or not callable(each):
            raise InputError(
                f"expected a name and a model or function, got {name!r} and {type(each).__name__}"
            )
    return by_name


class Voter:
    """Calls an implementation. If it raises an error, only the inputs that cause it are lost.

    Args:
        name: Its name in results and error messages.
        implementation: A module or a function.
        all_outputs: Whether to keep every output that has a row per input, or only the main one.
    """

    def __init__(
        self, name: str, implementation: Implementation, all_outputs: bool = False
    ) -> None:
        self.name, self._all_outputs = name, all_outputs
        self._implementation = implementation
        self._fused: Executor | None = None
        self._input_name: str | None = None
        """The key of a bare input, for an implementation that is not borrowed."""

    @property
    def is_fused(self) -> bool:
        return self._fused is not None

    @contextlib.contextmanager
    def open(
        self,
        examples: Tensors | None = None,
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
        input_name: str | None = None,
    ) -> Iterator[None]:
        """Borrow a module, in eval mode. With `examples`, also call `fuse`."""
        model = self._implementation
        with contextlib.ExitStack() as stack:
            stack.callback(vars(self).update, dict(vars(self)))
            if isinstance(model, nn.Module) and not _is_compiled(model):
                stack.enter_context(models.borrowed(model, device, dtype))
                if input_name:
                    bind_input_name(model, input_name)
                if examples is not None:
                    self.fuse(examples)
            elif dtype is not None:
                raise InputError(
                    f"precision cannot be set for {self.name}, which is a function or compiled: "
                    "convert each implementation yourself"
                )
            else:
                self._input_name = input_name
                for module in model.modules() if isinstance(model, nn.Module) else ():
                    if getattr(module, "training", False):
                        stack.callback(setattr, module, "training", True)
                        module.training = False
            yield

    def fuse(self, examples: Tensors) -> None:
        """While the voter is open, get a float32 classifier's top class from a fused graph."""
        if isinstance(module := self.get_module(), _OpaqueModule):
            return
        if models.get_device_and_dtype(module)[1] != torch.float32:
            return
        try:
            trace = models.trace(module, self.convert_inputs(examples))
        except Exception:  # It raises the same error again when it votes.
            return
        if trace.classes and get_main_output(trace.outputs).dtype == torch.float32:
            executor = Executor(module, trace)
            self._fused = None if executor.fallback_reason else executor

    def get_module(self) -> nn.Module:
        """The implementation if it is an eager module; else a placeholder that computes nothing."""
        model = self._implementation
        return (
            model if isinstance(model, nn.Module) and not _is_compiled(model) else _OpaqueModule()
        )

    def __call__(self, inputs: Tensors) -> Ballot:
        device, inputs = inputs.device, self.convert_inputs(inputs)
        result = self._run(inputs)
        if not isinstance(result, str):
            return Ballot(move_tensors(result, device))
        row_count = len(inputs)
        rows = (
            [self._run(inputs[i : i + 1]) for i in range(row_count)] if row_count > 1 else [result]
        )
        errors = [row for row in rows if isinstance(row, str)]
        answers = [row for row in rows if not isinstance(row, str)]
        raised = torch.tensor([isinstance(row, str) for row in rows], device=device)
        if not answers:
            return Ballot(None, raised, errors[0])
        zeros = map_tensors(torch.zeros_like, answers[0])
        outputs = concatenate_rows([zeros if isinstance(row, str) else row for row in rows])
        return Ballot(move_tensors(outputs, device), raised, errors[0] if errors else None)

    def convert_inputs(self, inputs: Tensors) -> Tensors:
        """`inputs` on the device and in the dtype of the implementation's weights, if any."""
        model = self._implementation
        if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
            return inputs
        return move_tensors(inputs, *models.get_device_and_dtype(model))

    def _run(self, inputs: Tensors) -> Tensors | str:
        """The outputs, or a description of the error that was raised."""
        if self._fused is None:
            return self._run_unfused(inputs)
        try:
            scores: Tensor = self._fused(inputs)
        except Exception:  # The model itself then raises the error, if it is the model's.
            return self._run_unfused(inputs)
        # Where the fused graph's rounding could decide the top class, the model's operations do.
        first, second = scores.topk(2).values.unbind(1)
        margin = 4 * get_rounding_tolerance(scores.dtype, scores.device) * scores.abs().amax(1)
        if (is_close := ~(first - second > margin)).any():
            if isinstance(unfused := self._run_unfused(inputs[is_close]), str):
                return unfused
            scores[is_close] = get_main_output(unfused)
        return scores

    def _run_unfused(self, inputs: Tensors) -> Tensors | str:
        copies: Any = map_tensors(Tensor.clone, inputs)
        copies = TensorTree({self._input_name: copies}) if self._input_name else copies
        call: Callable[..., Any] = self._implementation
        try:
            with torch.no_grad(), _allow_compilation():
                if isinstance(call, nn.Module):
                    output = call_model(call, copies)
                else:
                    output = call(copies.unflatten() if isinstance(copies, TensorTree) else copies)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        try:
            outputs = self._select_outputs(_convert_arrays(output), len(inputs))
        except (TypeError, ValueError) as error:
            raise InputError(f"{self.name}: {error}") from error
        # A copy, since a runtime may write its next outputs to the same buffer.
        return map_tensors(lambda tensor: tensor.detach().clone(), outputs)

    def _select_outputs(self, output: Any, row_count: int) -> Tensors:
        if self._all_outputs and len((tree := flatten_structure(output, row_count)).tensors) > 1:
            return tree
        rows = get_main_output(output)
        if row_count == 1 and rows.shape[:1] != (1,):  # After a final `squeeze()`.
            rows = rows[None]
        if rows.shape[:1] != (row_count,):
            raise ValueError(
                f"it must give a row per input, but gave shape {tuple(rows.shape)} for a batch "
                f"of {row_count}"
            )
        return rows


class _OpaqueModule(nn.Module):
    def forward(self, *args: Any, **kwargs: Any) -> None:
        pass


def _convert_arrays(output: Any) -> Any:
    """`output` with tensors for its arrays and its lists of numbers or of arrays."""
    if type(output) is dict:
        return {key: _convert_arrays(value) for key, value in output.items()}
    if type(output) is tuple:
        return tuple(map(_convert_arrays, output))
    is_row_list = isinstance(output, list) and not any(
        isinstance(item, Tensor | Mapping | str) for item in output
    )
    is_array = is_row_list or isinstance(output, np.ndarray)
    return torch.from_numpy(np.array(output)) if is_array else output


def _is_compiled(model: nn.Module) -> bool:
    """The compiled code is then what is being compared, so no eager copy may replace it."""
    return any(
        isinstance(module, torch.jit.ScriptModule)
        or "_orig_mod" in module._modules
        or module._compiled_call_impl is not None
        for module in model.modules()
    )


def _allow_compilation() -> contextlib.AbstractContextManager[object]:
    """Borrowing any model turns `torch.compile` off for the whole process."""
    if "torch._dynamo" in sys.modules:
        return torch.compiler.set_stance("default")  # type: ignore[no-any-return]
    return contextlib.nullcontext()

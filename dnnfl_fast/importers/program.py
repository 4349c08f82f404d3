"""An exported graph as plain data, whatever its file format."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from dnnfl_fast.errors import ModelError, is_out_of_memory
from dnnfl_fast.graph.nodes import list_leaves, map_leaves
from dnnfl_fast.importers.grid import Grid

type Role = Literal["compute", "quantize", "dequantize", "reshape", "movement", "shape"]


@dataclass(frozen=True)
class Ref:
    """In a step's arguments: an input, a constant, or the result of another step."""

    name: str


@dataclass(frozen=True, eq=False)
class Step:
    """One node of the exported graph, as a call of a torch function."""

    name: str
    op: str
    """The operator, as the format spells it."""
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    outputs: tuple[str, ...]
    """If there are several, `function` returns a sequence with at least as many items."""
    module: str = ""
    """The module that the node came from, if the exporter recorded it."""
    role: Role = "compute"
    """`reshape` and `movement` also apply to quantized integers; `shape` reads no values."""
    get_grid: Callable[..., Grid] | None = None
    """For `quantize` and `dequantize`. It takes the arguments of `function` after the first."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @functools.cached_property
    def inputs(self) -> tuple[str, ...]:
        """The distinct names that the arguments refer to."""
        leaves = list_leaves((self.args, dict(self.kwargs)))
        return tuple(dict.fromkeys(leaf.name for leaf in leaves if isinstance(leaf, Ref)))

    @property
    def qualified_name(self) -> str:
        """The module's name followed by the node's."""
        is_included = not self.module or self.name == self.module or self.name.startswith("/")
        return self.name if is_included else f"{self.module}.{self.name}"

    def __call__(self, *operands: Any) -> Any:
        """Call `function`, with `operands` for `inputs`."""
        args, kwargs = resolve_refs(
            (self.args, dict(self.kwargs)), dict(zip(self.inputs, operands, strict=True))
        )
        try:
            return self.function(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError, TypeError) as error:
            if is_out_of_memory(error):
                raise
            raise ModelError(f"node {self.name} ({self.op}) failed: {error}") from error

    def name_results(self, result: Any) -> dict[str, Any]:
        """The items of `result` by their names in `outputs`."""
        return dict(zip(self.outputs, result if len(self.outputs) > 1 else [result], strict=False))


@dataclass(frozen=True)
class InputSpec:
    dtype: torch.dtype
    shape: tuple[int | None, ...] | None
    """None for a dynamic dimension, or for an unknown rank."""


@dataclass(frozen=True, eq=False)
class Program:
    steps: Sequence[Step]
    constants: Mapping[str, Tensor]
    inputs: Mapping[str, InputSpec]
    outputs: Any
    """A `Ref`, or nested tuples and dictionaries of them."""
    trainable: Collection[str] = field(default_factory=frozenset)
    """The constants that are weights, as opposed to statistics, scales and shapes."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @functools.cached_property
    def output_names(self) -> list[str]:
        return [leaf.name for leaf in list_leaves(self.outputs) if isinstance(leaf, Ref)]

    @functools.cached_property
    def batch_size(self) -> int | None:
        """The batch size, if the export fixed it."""
        shape = next((spec.shape for spec in self.inputs.values()), None)
        return shape[0] if shape else None

    @functools.cached_property
    def variables(self) -> frozenset[str]:
        """The names whose values depend on those of the inputs, not only on their shapes."""
        names = set(self.inputs)
        for step in self.steps:
            if step.role != "shape" and not names.isdisjoint(step.inputs):
                names.update(step.outputs)
        return frozenset(names)

    @functools.cached_property
    def consumers(self) -> Mapping[str, Sequence[Step]]:
        """The steps that read each name. Unread names are absent."""
        consumers: dict[str, list[Step]] = {}
        for step in self.steps:
            for name in step.inputs:
                consumers.setdefault(name, []).append(step)
        return consumers

    @functools.cached_property
    def producers(self) -> Mapping[str, Step]:
        return {name: step for step in self.steps for name in step.outputs}

    def run(self, values: dict[str, Any], run_step: Callable[[Step], Any] | None = None) -> Any:
        """Run the steps, and return the outputs.

        Args:
            values: The inputs and constants. It receives each result, until its last use.
            run_step: Computes a step's result from `values`, in place of calling the step.
        """
        for step in self.steps:
            result = run_step(step) if run_step else step(*(values[n] for n in step.inputs))
            values |= step.name_results(result)
            for name in step.inputs:
                if self.consumers[name][-1] is step and name not in self.output_names:
                    values.pop(name, None)
        return resolve_refs(self.outputs, values)


def resolve_refs(tree: Any, values: Mapping[str, Any]) -> Any:
    """`tree` with each `Ref` replaced by its entry in `values`."""
    return map_leaves(tree, lambda leaf: values[leaf.name] if type(leaf) is Ref else leaf)


def trace_as_one_node[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Make the tracer record a call of `function`, not the torch calls inside it."""

    @functools.wraps(function)
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> T:
        tensors = [leaf for leaf in list_leaves(args) if isinstance(leaf, Tensor)]
        if torch._C._is_torch_function_mode_enabled() and has_torch_function(tensors):
            return handle_torch_function(function, tensors, *args, **kwargs)
        return function(*args, **kwargs)

    return dispatch

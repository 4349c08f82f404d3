"""Running a graph that was exported for one batch size on any other.

A value in which each input owns a block of consecutive rows is *row-major*, and holds all inputs.
Any other value holds a stack with one entry per chunk of the exported batch size. A step runs once
on whole row-major operands if that reproduces its chunk-wise results on random inputs, as
convolutions and activations do. Otherwise it runs on each chunk, which is exact for any operator.
So does every step after one whose result has a shape that depends on values, as after `NonZero`.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from dnnfl_fast.errors import InputError, ModelError
from dnnfl_fast.graph import get_op_spec
from dnnfl_fast.importers.program import Program, Step, trace_as_one_node

type StepRunner = Callable[..., Any]
"""Takes the number of inputs, and then the step's operands."""

_TOLERANCE = 1e-2
_RAGGED_OPS = frozenset(
    "NonZero NonMaxSuppression Compress Unique Loop nonzero masked_select nms _unique2".split()
)


@dataclass(frozen=True)
class _Ragged:
    """A value for each chunk. Their shapes may differ."""

    chunks: Sequence[Any]


@dataclass(frozen=True)
class _Chunking:
    """How a step's operands divide into chunks, and its results join."""

    step: Step
    batch_size: int
    are_row_major: Sequence[bool | None]
    """For each operand; None if it is the same for every chunk."""
    is_result_row_major: bool
    is_result_ragged: bool = False
    """Whether the shapes of its operands or of its result may depend on values."""


def plan_steps(
    program: Program, constants: Mapping[str, Tensor], examples: Mapping[str, Tensor]
) -> dict[Step, StepRunner]:
    """Choose how to run each step that reads the batch.

    Args:
        program: Its `batch_size` is fixed.
        constants: Its constants, on the device of `examples`.
        examples: Inputs, which supply only shapes and dtypes.
    """
    batch_size = program.batch_size or 1
    first = _create_random_inputs(examples, batch_size, seed=0)
    second = {name: tensor.roll(1, 0) for name, tensor in first.items()}
    if batch_size == 1:
        second = _create_random_inputs(examples, batch_size, seed=1)
    values = {**constants, **first}
    are_row_major, runners = dict.fromkeys(first, True), dict[Step, StepRunner]()
    ragged_names: set[str] = set()

    def plan_step(step: Step) -> Any:
        operands = [values[name] for name in step.inputs]
        result = step(*operands)
        layouts = [are_row_major.get(name) for name in step.inputs]
        if all(layout is None for layout in layouts):
            return result
        if step.op in _RAGGED_OPS or not ragged_names.isdisjoint(step.inputs):
            # Only an output is assumed to have a row for each input again.
            is_output = step.outputs[0] in program.output_names and _has_rows(result, batch_size)
            ragged_names.update(() if is_output else step.outputs)
            are_row_major.update(dict.fromkeys(step.outputs, is_output))
            runners[step] = partial(
                run_by_chunk, _Chunking(step, batch_size, layouts, is_output, True)
            )
            return result
        if step.role == "shape":
            runners[step] = lambda row_count, *operands: result
            return result
        other_operands = [second.get(n, o) for n, o in zip(step.inputs, operands, strict=True)]
        other_result = step(*other_operands)
        is_row_major = _is_row_major(result, other_result, batch_size)
        second.update(step.name_results(other_result))
        are_row_major.update(dict.fromkeys(step.outputs, is_row_major))
        chunking = _Chunking(step, batch_size, layouts, is_row_major)
        runners[step] = partial(run_by_chunk, chunking)
        # torch's recurrent kernels do not check their state's batch size, and can crash.
        is_recurrent = get_op_spec(step.op.lower()).kind == "recurrent"
        if is_row_major and False not in layouts and not is_recurrent:
            joined = [
                _join_chunks(pair, batch_size + 1, batch_size) if layout else pair[0]
                for layout, *pair in zip(layouts, operands, other_operands, strict=True)
            ]
            expected = _join_chunks([result, other_result], batch_size + 1, batch_size)
            run_whole = _create_whole_batch_runner(step, result)
            with contextlib.suppress(ModelError):
                if _is_close(run_whole(batch_size + 1, *joined), expected):
                    runners[step] = run_whole
        for name in step.inputs:
            if program.consumers[name][-1] is step:
                second.pop(name, None)
        return result

    with torch.no_grad(), torch._C.DisableTorchFunction():
        program.run(values, plan_step)
    if not any(are_row_major.get(name) for name in program.output_names):
        raise InputError("the model has a fixed batch size, and no output with a row per input")
    return runners


@trace_as_one_node
def run_by_chunk(chunking: _Chunking, row_count: int, *operands: Any) -> Any:
    """Run a step on each chunk of the exported batch size. The last input pads the last chunk."""
    batch_size, results = chunking.batch_size, []

    def select_chunk(operand: Any, is_row_major: bool | None, start: int) -> Any:
        if is_row_major is None:
            return operand
        if isinstance(operand, _Ragged):
            return operand.chunks[start // batch_size]
        if not is_row_major:
            return tree_map_only(Tensor, lambda t: t[start // batch_size], operand)
        rows = [min(row, row_count - 1) for row in range(start, start + batch_size)]
        return tree_map_only(
            Tensor, lambda t: t.unflatten(0, (row_count, -1))[rows].flatten(0, 1), operand
        )

    for start in range(0, row_count, batch_size):
        pairs = zip(operands, chunking.are_row_major, strict=True)
        results.append(chunking.step(*(select_chunk(*pair, start) for pair in pairs)))
    if chunking.is_result_row_major:
        if chunking.is_result_ragged and not all(_has_rows(r, batch_size) for r in results):
            raise ModelError(f"output {chunking.step.outputs[0]} has no row for each input")
        return _join_chunks(results, row_count, batch_size)
    if chunking.is_result_ragged:
        if len(chunking.step.outputs) == 1:
            return _Ragged(results)
        return tuple(map(_Ragged, zip(*results, strict=True)))
    return tree_map(lambda *parts: None if parts[0] is None else torch.stack(parts), *results)


def _create_whole_batch_runner(step: Step, example_result: Any) -> StepRunner:
    if step.role == "reshape":
        row_shape = example_result.shape[1:]
        return lambda row_count, data, *rest: data.reshape(-1, *row_shape)
    return lambda row_count, *operands: step(*operands)


def _join_chunks(chunks: Sequence[Any], row_count: int, batch_size: int) -> Any:
    def join(*parts: Tensor) -> Tensor:
        return torch.cat(parts)[: len(parts[0]) // batch_size * row_count]

    return tree_map(join, *chunks)


def _has_rows(result: Any, batch_size: int) -> bool:
    return isinstance(result, Tensor) and result.shape[:1] == (batch_size,)


def _is_row_major(result: Any, rolled_result: Any, batch_size: int) -> bool:
    """Whether rolling the inputs by one row, which gave `rolled_result`, rolls dimension 0."""
    leaves = tree_leaves(result)
    if not all(isinstance(t, Tensor) and t.ndim and len(t) % batch_size == 0 for t in leaves):
        return False
    return batch_size == 1 or _is_close(
        tree_map(lambda t: t.roll(len(t) // batch_size, 0), result), rolled_result, 0.1
    )


def _is_close(actual: Any, expected: Any, tolerance: float = _TOLERANCE) -> bool:
    for tensor, other in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if tensor.shape != other.shape:
            return False
        tensor, other = tensor.double().nan_to_num(0, 1e9, -1e9), other.double()
        other = other.nan_to_num(0, 1e9, -1e9)
        if (tensor - other).norm() > tolerance * other.norm():
            return False
    return True


def _create_random_inputs(
    examples: Mapping[str, Tensor], batch_size: int, seed: int
) -> dict[str, Tensor]:
    """Integers are 0 or 1, which are valid as token indices and as masks."""
    generator, inputs = torch.Generator().manual_seed(seed), {}
    for name, example in examples.items():
        noise = torch.randn(batch_size, *example.shape[1:], generator=generator, device="cpu")
        inputs[name] = (noise if example.is_floating_point() else noise > 0).to(example)
    return inputs

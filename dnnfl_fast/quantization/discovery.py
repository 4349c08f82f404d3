"""Finding the quantizers of a program, and the operations that depend on each."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import torch

from dnnfl_fast.errors import InputError
from dnnfl_fast.graph.nodes import list_leaves
from dnnfl_fast.importers.grid import Grid
from dnnfl_fast.importers.program import Program, Ref, Step, resolve_refs
from dnnfl_fast.quantization.quantizers import Quantizer

_MOVEMENT_ROLES = ("reshape", "movement")
# Runtimes fuse these into the preceding integer operation.
_FUSED_OPS = ("relu", "relu6", "hardtanh", "clip", "clamp")


@dataclass(eq=False)
class _Group:
    """Integer tensors that share one grid, with the steps that dequantize them."""

    tensors: list[str]
    grid: Grid | None
    readers: list[Step] = field(default_factory=list)


def find_quantizers(program: Program, is_integer_step: Callable[[Step], bool]) -> list[Quantizer]:
    """List the quantizers of `program` in execution order.

    Quantizers with equal grids are one if they round the same tensor, or if only reshapes and
    similar steps lie between them: removing one alone would change nothing.

    Args:
        program: Its `quantize` and `dequantize` steps delimit the integer tensors.
        is_integer_step: Whether a step between the two also works on the unquantized tensor.

    Raises:
        InputError: If another step computes with quantized integers.
    """
    groups: dict[str, _Group] = {}
    by_source: dict[str, _Group] = {}
    for step in program.steps:
        if step.role == "quantize":
            source, grid = get_operand(step), get_grid(program, step)
            origin = trace_back(program, source)
            writer = program.producers.get(origin)
            is_requantized = writer is not None and writer.role == "dequantize"
            group = groups.get(get_operand(writer)) if writer and is_requantized else None
            group = group or by_source.get(origin)
            if group is None or not _are_grids_equal(group.grid, grid):
                group = by_source[origin] = _Group([], grid)
            group.tensors.append(step.outputs[0])
            groups[step.outputs[0]] = group
        elif step.role == "dequantize":
            if (name := get_operand(step)) not in groups:
                if (origin := trace_back(program, name)) not in program.constants:
                    raise InputError(
                        f"node {step.name} dequantizes {name}, which no node quantizes"
                    )
                groups[name] = groups.setdefault(origin, _Group([origin], get_grid(program, step)))
            groups[name].readers.append(step)
        elif step.role != "shape" and (names := [n for n in step.inputs if n in groups]):
            if not is_integer_step(step):
                raise InputError(f"node {step.name} ({step.op}) computes with quantized integers")
            first, *others = dict.fromkeys(groups[name] for name in names)
            for other in others:
                first.tensors += other.tensors
                first.readers += other.readers
                groups |= {name: first for name, group in groups.items() if group is other}
            groups |= dict.fromkeys(step.outputs, first)
    if outputs := groups.keys() & program.output_names:
        raise InputError(f"output {min(outputs)} holds quantized integers")
    used_names: set[str] = set()
    return [
        _create_quantizer(program, group, used_names)
        for group in dict.fromkeys(groups.values())
        if group.readers
    ]


def get_operand(step: Step) -> str:
    """The name of the first tensor among the arguments of `step`."""
    return next(leaf.name for leaf in list_leaves(step.args) if isinstance(leaf, Ref))


def get_grid(program: Program, step: Step) -> Grid | None:
    """The grid of a `quantize` or `dequantize` step; None if it is computed at run time."""
    if (tensor := program.constants.get(get_operand(step))) is not None and tensor.is_quantized:
        limits = torch.iinfo(tensor.dtype).min, torch.iinfo(tensor.dtype).max
        if tensor.qscheme() == torch.per_tensor_affine:
            return Grid(
                torch.tensor(tensor.q_scale()), torch.tensor(tensor.q_zero_point()), *limits
            )
        scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        return Grid(scales.float(), zero_points, *limits, tensor.q_per_channel_axis())
    if step.get_grid is None or not set(step.inputs[1:]) <= program.constants.keys():
        return None
    args, kwargs = resolve_refs((step.args[1:], dict(step.kwargs)), program.constants)
    return step.get_grid(*args, **kwargs)


def list_operations_reading(program: Program, names: Iterable[str]) -> Iterator[Step]:
    """The steps that compute with `names`, directly or after reshapes and similar steps."""
    for step in (step for name in names for step in program.consumers.get(name, ())):
        if step.role == "compute":
            yield step
        elif step.role in _MOVEMENT_ROLES:
            yield from list_operations_reading(program, step.outputs)


def find_writer(program: Program, name: str) -> Step | None:
    """The step that computes `name`, before any reshapes or activation that runtimes fuse."""
    step = program.producers.get(trace_back(program, name))
    if step and step.op.lower() in _FUSED_OPS and not _reads_integers(program, step):
        return find_writer(program, get_operand(step)) or step
    return step if step and step.role == "compute" else None


def trace_back(program: Program, name: str) -> str:
    """The tensor that reshapes and similar steps turn into `name`."""
    while (step := program.producers.get(name)) and step.role in _MOVEMENT_ROLES:
        name = get_operand(step)
    return name


def _reads_integers(program: Program, step: Step) -> bool:
    writers = (program.producers.get(trace_back(program, name)) for name in step.inputs)
    return any(writer and writer.role == "dequantize" for writer in writers)


def _are_grids_equal(grid: Grid | None, other: Grid | None) -> bool:
    return (
        grid is not None
        and other is not None
        and torch.equal(grid.scale, other.scale)
        and torch.equal(grid.zero_point, other.zero_point)
    )


def _create_quantizer(program: Program, group: _Group, used_names: set[str]) -> Quantizer:
    first = group.tensors[0]
    readers = list(list_operations_reading(program, (step.outputs[0] for step in group.readers)))
    sources = [get_operand(program.producers[n]) for n in group.tensors if n in program.producers]
    writers = [step for source in sources if (step := find_writer(program, source))]
    operations = {step.name for step in readers}
    operations |= {step.name for step in writers if _reads_integers(program, step)}
    if first in program.variables:
        owner, kind = next(iter(writers), None), "activation"
        name = owner.qualified_name if owner else trace_back(program, sources[0])
    else:
        owner = next(iter(readers), group.readers[0])
        is_bias = first in program.constants and program.constants[first].dtype == torch.int32
        kind = "bias" if is_bias and group.grid and group.grid.maximum > 1 << 16 else "weight"
        name = f"{owner.qualified_name}.{kind}"
        # An embedding table is large, so it stays quantized unless its lookup moves to float too.
        tables = (first, *(step.outputs[0] for step in group.readers))
        lookups = (step for table in tables for step in program.consumers.get(table, ()))
        operations |= {
            step.name
            for step in lookups
            if step.op == "Gather" and step.inputs[0] not in program.variables
        }
    unique_name, count = name, 1
    while unique_name in used_names:
        unique_name = f"{name}#{(count := count + 1)}"
    used_names.add(unique_name)
    node, module = (owner.name, owner.module) if owner else (name, "")
    operations = operations or {group.readers[0].name}
    tensors = tuple(group.tensors)
    return Quantizer(unique_name, kind, node, module, frozenset(operations), tensors, group.grid)  # type: ignore[arg-type]

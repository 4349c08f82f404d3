"""The registry of weight transformations that a faulty conversion applies.

With a reference, `describe_change` names the one that relates two tensors. Without one,
`list_transformations` supplies candidates, and `create_inverse_edit` undoes each.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from dnnfl_fast.graph import Graph, UnitGroup
from dnnfl_fast.runtime import TensorEdit

_WEIGHT = ("weight",)
_PER_UNIT = ("weight", "bias", "recurrent_weight", "recurrent_bias")
# The gate orders of ONNX, TensorFlow 1, Caffe and Keras, as indices into torch's.
_GATE_ORDERS: dict[int, list[tuple[int, ...]]] = {
    4: [(0, 3, 1, 2), (0, 2, 1, 3), (0, 1, 3, 2)],
    3: [(1, 0, 2)],
}
_ELEMENTWISE_FUNCTIONS = {
    "square roots": torch.sqrt,
    "squares": torch.square,
    "reciprocals": torch.reciprocal,
    "reciprocal square roots": torch.rsqrt,
}
_INTERLEAVING = "interleaved", "de-interleaved"
_DEFAULT_VALUES = {"mean": 0.0, "variance": 1.0, "scale": 1.0, "shift": 0.0, "bias": 0.0}
_DISTRIBUTION_SAMPLE_SIZE = 1 << 16
# Kolmogorov's distribution exceeds this with probability 0.001.
_MAX_KOLMOGOROV_STATISTIC = 1.95
_MIN_TESTED_SIZE = 64
# Of a float32 sum in another order, and of weights rounded to 8 bits.
_SUM_ERROR, _MAX_ROUNDING_ERROR = 1e-3, 0.05


@dataclass(frozen=True)
class Transformation:
    """An invertible change to a layer's tensors, each laid out with one row per unit."""

    name: str
    """A clause such as "each kernel is flipped", equal for the same fault in different layers."""
    roles: tuple[str, ...]
    """The roles, as in `UnitGroup.keys`, of the tensors that it changes together."""
    apply: Callable[[Tensor], Tensor]
    """From the correct tensor to the faulty one."""
    invert: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class _Layer:
    """What determines the transformations that apply to one tensor. A list holds alternatives."""

    shape: tuple[int, ...]
    rotary_head_sizes: Sequence[int] = ()
    rotary_fractions: Sequence[float] = (1,)
    """The leading fraction of the rows that holds queries and keys."""
    packed_head_counts: Sequence[int] = ()
    """If the rows hold the queries, keys and values."""
    block_orders: Sequence[tuple[int, ...]] = ()
    block_name: str = "row blocks"
    flattened_channel_counts: Sequence[int] = ()
    """If the input is a flattened feature map."""


def list_transformations(group: UnitGroup, graph: Graph) -> list[Transformation]:
    """List the transformations that may have been applied to `group`, given its structure.

    Args:
        group: A value of `find_unit_groups`.
        graph: The graph in which it was found.

    Returns:
        Transformations with distinct names. Those of one name in several groups are one fault.
    """
    if group.main_role == "scale":
        return [_create_offset(1), _create_offset(-1)] if "mean" not in group.keys else []
    if group.kind in ("embedding", "parameter") or group.keys.keys() & {"mask", "gain"}:
        return []
    names = group.subgroups.keys()
    head_count = sum(name.startswith("head ") for name in names)
    gate_count = sum(name.endswith(" gate") for name in names)
    is_packed = names >= {"query", "key", "value"} and group.channels % (3 * head_count) == 0
    is_rotated = head_count and names & {"query", "key"}
    orders = list(itertools.permutations(range(3)))[1:] if is_packed else []
    layer = _Layer(
        tuple(group.get_rows(group.main_role).shape),
        [group.channels // head_count // (3 if is_packed else 1)] if is_rotated else [],
        [2 / 3 if is_packed else 1],
        [head_count] if is_packed and head_count > 1 else [],
        _GATE_ORDERS.get(gate_count, orders),
        "gates" if gate_count else "query, key and value",
        _find_flattened_channels(group, graph),
    )
    return [*_generate_rearrangements(layer), *map(create_scaling, (-1, 0.5, 2))]


def create_inverse_edit(transformation: Transformation, group: UnitGroup) -> TensorEdit:
    """Create the edit that undoes `transformation`, one of `list_transformations`, in `group`."""
    return TensorEdit(
        {
            group.keys[role]: group.replace_rows(
                role, range(group.channels), transformation.invert(group.get_rows(role))
            )
            for role in transformation.roles
            if role in group.keys
        }
    )


def create_scaling(factor: float) -> Transformation:
    """Create the multiplication of a layer's weight by a nonzero `factor`."""
    name = f"the values are multiplied by {factor:.4g}"
    return Transformation(name, _WEIGHT, lambda t: t * factor, lambda t: t / factor)


def describe_change(actual: Tensor, expected: Tensor, tolerance: float) -> str | None:
    """Name the transformation from `expected` to `actual`, trying every possible head size.

    Args:
        actual: A tensor of the tested model, with one row per unit.
        expected: The reference's tensor, of the same shape.
        tolerance: The relative error up to which two tensors are equal.

    Returns:
        A clause, or None if no transformation in the registry relates them.
    """
    actual, expected = actual.detach().float(), expected.detach().to(actual.device, torch.float32)
    # Some rows of a large tensor decide about the changes that keep each value in its place.
    step = -(-actual.numel() // _DISTRIBUTION_SAMPLE_SIZE)
    rows = slice(None, None, step) if actual.ndim else ...
    clause = _describe_elementwise_change(actual[rows], expected[rows], tolerance)
    if clause and (
        step == 1 or clause == _describe_elementwise_change(actual, expected, tolerance)
    ):
        return clause
    # A rearrangement preserves every moment.
    for compute_moment in (torch.norm, torch.max, torch.min, partial(torch.norm, p=1)):
        moment, expected_moment = compute_moment(actual), compute_moment(expected)
        if abs(moment - expected_moment) > max(4 * tolerance, _SUM_ERROR) * abs(moment):
            return None
    if _is_close(actual, expected, _MAX_ROUNDING_ERROR):
        return None
    for transformation in _generate_rearrangements(_create_unknown_layer(tuple(actual.shape))):
        if _is_close(actual, transformation.apply(expected), tolerance):
            return transformation.name
    values, expected_values = actual.flatten().sort().values, expected.flatten().sort().values
    is_permuted = _is_close(values, expected_values, min(tolerance, 1e-4))
    return "the same values are in another order" if is_permuted else None


def _describe_elementwise_change(actual: Tensor, expected: Tensor, tolerance: float) -> str | None:
    if actual.numel() > 1 and actual.min() == actual.max():
        return f"every value is {float(actual.max()) + 0.0:.4g}"
    factor = float((actual * expected).sum() / expected.square().sum())
    if math.isfinite(factor) and _is_close(actual, expected * factor, tolerance):
        return create_scaling(factor).name if abs(factor - 1) > tolerance else None
    if _is_close(actual, expected + (offset := float((actual - expected).mean())), tolerance):
        return _create_offset(offset).name
    for name, function in _ELEMENTWISE_FUNCTIONS.items() if actual.ndim == 1 else ():
        if _is_close(actual, function(expected), tolerance):
            return f"the values are the {name} of the reference's"
    if actual.ndim > 1 and actual[0].numel() > 2:
        rows, expected_rows = actual.flatten(1), expected.flatten(1)
        factors = (rows * expected_rows).sum(1, True) / expected_rows.square().sum(1, True)
        is_widespread = ((factors - 1).abs() > tolerance).float().mean() > 0.5
        if is_widespread and _is_close(rows, expected_rows * factors.nan_to_num(0), tolerance):
            return "each unit is scaled by a factor of its own"
    return None


def _is_close(actual: Tensor, candidate: Tensor, tolerance: float) -> bool:
    return bool((candidate - actual).norm() <= tolerance * actual.norm())


def has_default_values(group: UnitGroup, roles: Sequence[str] = ("mean", "variance")) -> bool:
    """Whether `group` has all of `roles`, each filled with the constant that torch starts with."""
    return all(
        role in group.tensors and bool((group.tensors[role] == _DEFAULT_VALUES[role]).all())
        for role in roles
    )


def find_initializer(weight: Tensor) -> str | None:
    """Name the standard initializer from whose distribution `weight` cannot be told apart.

    Args:
        weight: With one row per unit. A briefly trained or small layer can pass this test.
    """
    if weight.ndim < 2 or weight.numel() < _MIN_TESTED_SIZE:
        return None
    fan_in, fan_out = weight[0].numel(), weight[:, 0].numel()
    step = -(-weight.numel() // _DISTRIBUTION_SAMPLE_SIZE)
    values = weight.detach().flatten()[::step].double().sort().values
    bounds = {"torch's default": fan_in**-0.5, "Xavier uniform": (6 / (fan_in + fan_out)) ** 0.5}
    bounds["Kaiming uniform"] = (6 / fan_in) ** 0.5
    deviations = [("Kaiming normal", (2 / fan) ** 0.5) for fan in (fan_in, fan_out)]
    deviations += [(f"normal with deviation {sigma}", sigma) for sigma in (0.01, 0.02, 1)]
    levels = [(name, (values / bound + 1).clamp(0, 2) / 2) for name, bound in bounds.items()]
    levels += [(name, torch.special.ndtr(values / sigma)) for name, sigma in deviations]
    empirical = (torch.arange(len(values), device=values.device) + 0.5) / len(values)
    distance, name = min((float((level - empirical).abs().max()), name) for name, level in levels)
    return name if distance * len(values) ** 0.5 < _MAX_KOLMOGOROV_STATISTIC else None


def _generate_rearrangements(layer: _Layer) -> Iterator[Transformation]:
    shape = layer.shape
    names: tuple[str, ...]
    kernel_axes = tuple(axis for axis in range(2, len(shape)) if shape[axis] > 1)
    if kernel_axes:
        flip = partial(torch.flip, dims=kernel_axes)
        yield Transformation("each kernel is flipped", _WEIGHT, flip, flip)
    if len(shape) == 4 and shape[2] == shape[3] > 1:
        name = "each kernel's height and width are transposed"
        yield Transformation(name, _WEIGHT, lambda t: t.mT, lambda t: t.mT)
    if len(shape) == 4 and shape[1] == 3:
        flip = partial(torch.flip, dims=(1,))
        yield Transformation("the input channels are reversed, as for BGR", _WEIGHT, flip, flip)
    if len(shape) > 1 and shape[0] == shape[1] > 1:
        swap = partial(torch.transpose, dim0=0, dim1=1)
        yield Transformation("the input and output axes are transposed", _WEIGHT, swap, swap)
    elif len(shape) == 2 and min(shape) > 1:
        names = "the matrix is transposed and reshaped", "its transpose is reshaped"
        yield from _create_pair(names, _WEIGHT, shape, (1, 0))
    if len(shape) == 4 and kernel_axes:
        names = "a height-width-input-output kernel is reshaped, not permuted", ""
        yield from _create_pair(names, _WEIGHT, shape, (2, 3, 1, 0))
    for count in layer.flattened_channel_counts:
        names = tuple(f"the columns are in channels-{end} order" for end in ("last", "first"))
        yield from _create_pair(names, _WEIGHT, (shape[0], count, shape[1] // count), (0, 2, 1))
    for count in layer.packed_head_counts:
        names = tuple(f"query, key and value are {way} by head" for way in _INTERLEAVING)
        yield from _create_pair(names, _PER_UNIT, (3, count, -1), (1, 0, 2))
    for size, fraction in itertools.product(layer.rotary_head_sizes, layer.rotary_fractions):
        row_count = round(shape[0] * fraction)
        if size > 2 and size % 2 == 0 and row_count % size == 0:
            names = tuple(f"the rotary pairs of each head are {way}" for way in _INTERLEAVING)
            factors = row_count // size, 2, size // 2, -1
            for pair in _create_pair(names, _PER_UNIT, factors, (0, 2, 1, 3)):
                functions = (
                    partial(_apply_to_rows, f, row_count) for f in (pair.apply, pair.invert)
                )
                yield Transformation(pair.name, pair.roles, *functions)
    for order in layer.block_orders:
        inverse = tuple(sorted(range(len(order)), key=order.__getitem__))
        name = f"the {layer.block_name} are in the order {', '.join(map(str, order))}"
        functions = (partial(_reorder_blocks, each) for each in (order, inverse))
        yield Transformation(name, _PER_UNIT, *functions)


def _create_pair(
    names: Sequence[str], roles: tuple[str, ...], factors: Sequence[int], order: Sequence[int]
) -> Iterator[Transformation]:
    """Yield the permutation `order` of a tensor viewed as `factors`, then its inverse if named."""
    inverse = sorted(range(len(order)), key=order.__getitem__)

    def permute(tensor: Tensor) -> Tensor:
        return tensor.reshape(*factors).permute(*order).reshape(tensor.shape)

    def unpermute(tensor: Tensor) -> Tensor:
        permuted = tensor.reshape([factors[axis] for axis in order])
        return permuted.permute(inverse).reshape(tensor.shape)

    yield Transformation(names[0], roles, permute, unpermute)
    if names[1]:
        yield Transformation(names[1], roles, unpermute, permute)


def _apply_to_rows(function: Callable[[Tensor], Tensor], row_count: int, tensor: Tensor) -> Tensor:
    return torch.cat([function(tensor[:row_count]), tensor[row_count:]])


def _reorder_blocks(order: Sequence[int], tensor: Tensor) -> Tensor:
    return tensor.reshape(len(order), -1)[list(order)].reshape(tensor.shape)


def _create_offset(offset: float) -> Transformation:
    name = f"{offset:.4g} is added to the values"
    return Transformation(name, ("scale",), lambda t: t + offset, lambda t: t - offset)


def _create_unknown_layer(shape: tuple[int, ...]) -> _Layer:
    """A layer with every structure that `shape` allows."""

    def list_divisors(number: int) -> list[int]:
        return [divisor for divisor in range(2, min(number, 4097)) if number % divisor == 0]

    row_count = shape[0] if shape else 1
    is_packed = row_count % 3 == 0
    counts = [count for count in (2, 3, 4) if row_count % count == 0]
    orders = [order for count in counts for order in list(itertools.permutations(range(count)))[1:]]
    return _Layer(
        shape,
        [*list_divisors(row_count), row_count],
        [1, 2 / 3] if is_packed else [1],
        list_divisors(row_count // 3) if is_packed else [],
        orders,
        flattened_channel_counts=list_divisors(shape[1]) if len(shape) == 2 else [],
    )


def _find_flattened_channels(group: UnitGroup, graph: Graph) -> list[int]:
    """The channel count of the feature map whose flattening `group` reads, if there is one."""
    node = graph.by_id[group.nodes[0]]
    if group.kind != "dense" or len(node.shape or ()) != 1:
        return []
    while node.inputs:
        shape = graph.get_shape(node.inputs[0]) or ()
        if len(shape) > 1:
            source = graph.by_id.get(node.inputs[0])
            count, size = shape[source.axis - 1 if source else 0], math.prod(shape)
            return [count] if 1 < count < size == group.get_rows("weight").shape[1] else []
        source = graph.by_id.get(node.inputs[0])
        if source is None or not (source.spec.is_elementwise or source.spec.kind == "reshape"):
            break
        node = source
    return []

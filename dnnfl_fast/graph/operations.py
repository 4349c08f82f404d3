"""The registry of what is known of each operator. A new operator is one `_register` entry."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
"""A function with its positional and keyword arguments."""

OpKind = Literal[
    "activation",
    "arithmetic",
    "attention",
    "comparison",
    "convolution",
    "dense",
    "embedding",
    "factory",
    "identity",
    "normalization",
    "other",
    "pooling",
    "product",
    "query",
    "rearrangement",
    "recurrent",
    "reduction",
    "reshape",
    "selection",
    "softmax",
    "transposed-convolution",
]


@dataclass(frozen=True, eq=False)
class OpSpec:
    """The properties of an operator. The defaults describe an unknown one."""

    kind: OpKind = "other"
    feature_axis: Literal["inherited", "second", "last", "permuted", "transposed"] = "inherited"
    """Which dimension of the result holds the channels."""
    is_site: bool = False
    """Whether a call as a function, outside torch's own leaf modules, is a site."""

    weights: Mapping[str, str] = field(default_factory=dict)
    """The keyword argument that holds each stored tensor, by its role in a `UnitGroup`."""
    unit_axis: int = 0
    """The dimension of the first of `weights` that indexes the result's channels."""
    is_layer: bool = False
    """A convolution or `linear`: `kwargs["weight"]` has one row per output channel."""
    function: Callable[..., Any] | None = None
    """The canonical function: out of place and, if there are `defaults`, called by keyword."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Every parameter of `function` after the input, in order, with its default value."""

    is_elementwise: bool = False
    """Each element of the result depends only on the same element of each operand."""
    affine_in: Literal["all", "first"] | None = None
    """The operands in which it is affine, with the others constant and in evaluation mode."""
    preserves_mask: bool = False
    """The result holds -inf if an operand does, with no fault in the arithmetic."""
    preserves_finiteness: bool = False
    """The result is finite if every operand is, so it needs no scan of its own."""
    preserves_sign: bool = False
    """The result is non-negative if every operand is."""
    is_nonnegative: bool = False
    """The result is non-negative for any operand."""
    is_gate: bool = False
    """The result lies in [0, 1], so as a factor it scales the signal and does not carry it."""
    selects_by_value: bool = False
    """It selects elements by comparing them, so its gradient is discontinuous at ties."""

    allocates_result: bool = False
    """The result shares no memory with an operand, so its only consumer may overwrite it."""
    allocates_gradient: bool = False
    """Its backward pass returns a new tensor and does not read the forward result."""
    supports_inplace: bool = False
    """It accepts `inplace=True`, and is faster with it."""

    relevance: Literal["identity", "route", "addition", "sum", "product", "alpha-beta"] | None = (
        None
    )
    """How relevance passes to the operands: unchanged, to the selected elements, in proportion to
    each term (`addition` has only positive coefficients), shared by the factors, or by the
    alpha-beta rule. None if it cannot pass."""
    signal_is_first_operand: bool = False
    """The other operands are only an index, a mask, a shape or a scale."""

    reads_size: bool = False
    """It returns a size, which may be the batch size, to Python."""
    reads_only_type: bool = False
    """One operand may supply only its dtype and device."""
    has_data_dependent_shape: bool = False
    is_random: bool = False

    @property
    def is_activation(self) -> bool:
        return self.kind == "activation"

    @property
    def is_rearrangement(self) -> bool:
        """Whether each element of the result is a copy of an element at a fixed index."""
        return self.kind in ("reshape", "rearrangement")


def addmm(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`bias + inputs @ weight` for `inputs` of any rank: GPT-2's Conv1D."""
    return F.linear(inputs, weight.T, bias)


OP_SPECS: dict[str, OpSpec] = {}
"""By operation name, as `get_operation_name` returns it and `Node.op` holds it."""
_UNKNOWN = OpSpec()


def _register(names: str, template: OpSpec = _UNKNOWN, **properties: Any) -> None:
    """Add each of the space-separated `names`; those with `defaults` come from torch's `F`."""
    for name in names.split():
        spec = replace(template, **properties)
        if spec.defaults and not spec.function:
            spec = replace(spec, function=getattr(F, name))
        OP_SPECS[name] = spec


_WEIGHT_AND_BIAS = {"weight": "weight", "bias": "bias"}
_NO_WEIGHTS = {"weight": None, "bias": None}
_LAYER = OpSpec(
    weights=_WEIGHT_AND_BIAS,
    is_layer=True,
    is_site=True,
    affine_in="first",
    allocates_result=True,
    allocates_gradient=True,
    relevance="alpha-beta",
)
_register("linear", _LAYER, kind="dense", feature_axis="last", defaults=_NO_WEIGHTS)
_register(
    "conv1d conv2d conv3d",
    _LAYER,
    kind="convolution",
    feature_axis="second",
    defaults=_NO_WEIGHTS | {"stride": 1, "padding": 0, "dilation": 1, "groups": 1},
)
_register(
    "conv_transpose1d conv_transpose2d conv_transpose3d",
    kind="transposed-convolution",
    feature_axis="second",
    weights=_WEIGHT_AND_BIAS,
    unit_axis=1,
    defaults=_NO_WEIGHTS
    | {"stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "dilation": 1},
    relevance="sum",
)
_register(
    "addmm",
    kind="dense",
    feature_axis="last",
    weights=_WEIGHT_AND_BIAS,
    unit_axis=1,
    function=addmm,
    allocates_result=True,
    relevance="sum",
)
_register(
    "embedding",
    kind="embedding",
    feature_axis="last",
    weights={"weight": "weight"},
    unit_axis=1,
    defaults=dict.fromkeys(("weight", "padding_idx", "max_norm")) | {"norm_type": 2.0},
)
_register(
    "lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell",
    kind="recurrent",
    feature_axis="last",
)
_register("scaled_dot_product_attention", kind="attention", relevance="product")

_UNARY = OpSpec(relevance="identity", signal_is_first_operand=True)
_NORMALIZATION = replace(_UNARY, kind="normalization", feature_axis="second")
_SCALE_AND_SHIFT = {"scale": "weight", "shift": "bias"}
_STATISTICS = {"running_mean": None, "running_var": None}
_register(
    "batch_norm",
    _NORMALIZATION,
    weights=_SCALE_AND_SHIFT | {"mean": "running_mean", "variance": "running_var"},
    defaults=_STATISTICS | _NO_WEIGHTS | {"training": False, "momentum": 0.1, "eps": 1e-5},
    affine_in="first",
    allocates_result=True,
    allocates_gradient=True,
)
_register(
    "instance_norm",
    _NORMALIZATION,
    weights=_SCALE_AND_SHIFT,
    defaults=_STATISTICS | _NO_WEIGHTS | {"use_input_stats": True, "momentum": 0.1, "eps": 1e-5},
)
_register(
    "group_norm",
    _NORMALIZATION,
    weights=_SCALE_AND_SHIFT,
    defaults={"num_groups": 1} | _NO_WEIGHTS | {"eps": 1e-5},
)
_register(
    "layer_norm",
    _NORMALIZATION,
    feature_axis="last",
    weights=_SCALE_AND_SHIFT,
    unit_axis=-1,
    defaults={"normalized_shape": None} | _NO_WEIGHTS | {"eps": 1e-5},
)
_register(
    "rms_norm",
    _NORMALIZATION,
    feature_axis="last",
    weights={"scale": "weight"},
    unit_axis=-1,
    defaults=dict.fromkeys(("normalized_shape", "weight", "eps")),
)
_register("local_response_norm", _NORMALIZATION)
_register("normalize", _NORMALIZATION, feature_axis="inherited")

_ACTIVATION = replace(_UNARY, kind="activation", is_site=True, is_elementwise=True)
_register("relu", _ACTIVATION, function=F.relu, is_nonnegative=True, supports_inplace=True)
_register("relu6", _ACTIVATION, is_nonnegative=True, supports_inplace=True)
_register("leaky_relu silu hardtanh hardswish", _ACTIVATION, supports_inplace=True)
_register("prelu elu selu celu gelu mish tanh", _ACTIVATION)
_register("softplus", _ACTIVATION, is_nonnegative=True)
_register("sigmoid hardsigmoid", _ACTIVATION, is_nonnegative=True, is_gate=True)
_register("softmax", _UNARY, kind="softmax", is_nonnegative=True, is_gate=True)
_register("log_softmax", _UNARY, kind="softmax", preserves_mask=True)

_POOLING = OpSpec(
    "pooling",
    "second",
    is_site=True,
    preserves_finiteness=True,
    preserves_sign=True,
)
_MAX_POOLING = replace(_POOLING, relevance="route", selects_by_value=True)
_register("max_pool2d", _MAX_POOLING, allocates_gradient=True)
_register("max_pool1d max_pool3d", _MAX_POOLING)
_register("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d", _MAX_POOLING)
_register("avg_pool2d adaptive_avg_pool2d", _POOLING, relevance="addition", affine_in="first")
_register(
    "avg_pool1d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool3d", _POOLING, relevance="addition"
)

_ARITHMETIC = OpSpec("arithmetic", is_elementwise=True, preserves_mask=True)
_register(
    "add",
    _ARITHMETIC,
    function=torch.add,
    is_site=True,
    affine_in="all",
    allocates_result=True,
    relevance="addition",
)
_register("sub", _ARITHMETIC, affine_in="all", relevance="sum")
_register("rsub", _ARITHMETIC, affine_in="all", relevance="sum", preserves_mask=False)
_register(
    "mul",
    _ARITHMETIC,
    function=torch.mul,
    affine_in="first",
    allocates_result=True,
    relevance="product",
)
_register(
    "div truediv", _ARITHMETIC, affine_in="first", relevance="product", signal_is_first_operand=True
)
_register("neg abs clamp clip", _UNARY, is_elementwise=True)
_register("matmul mm bmm einsum", kind="product", relevance="product")
_register("gt ge lt le", kind="comparison", is_elementwise=True, is_nonnegative=True, is_gate=True)
_register("mean", kind="reduction", relevance="addition", preserves_sign=True)
_register("sum", kind="reduction", relevance="addition", preserves_sign=True)
_register("interpolate", relevance="sum")

_IDENTITY = replace(_UNARY, kind="identity", is_elementwise=True, preserves_mask=True)
_register("dropout", _IDENTITY, preserves_sign=True)
_register("contiguous", _IDENTITY, preserves_sign=True, affine_in="first")
_register("clone", _IDENTITY, preserves_sign=True)
_register("detach float", _IDENTITY)
_register("to type_as", _IDENTITY, reads_only_type=True)

_REARRANGEMENT = OpSpec("rearrangement", relevance="route")
_VIEW = replace(_REARRANGEMENT, affine_in="first", preserves_mask=True, preserves_sign=True)
_register("view reshape flatten unflatten squeeze unsqueeze", _VIEW, kind="reshape")
_register("view_as reshape_as", _REARRANGEMENT, kind="reshape", signal_is_first_operand=True)
_register("permute", _VIEW, feature_axis="permuted")
_register("transpose swapaxes", _VIEW, feature_axis="transposed")
_register("getitem", _VIEW, signal_is_first_operand=True)
_register("cat", _VIEW, affine_in="all", is_site=True, preserves_finiteness=True)
_register("stack", _REARRANGEMENT, affine_in="all")
_register("pad", _REARRANGEMENT, affine_in="first")
_register("expand", _REARRANGEMENT, preserves_mask=True)
_register("expand_as index_select", _REARRANGEMENT, signal_is_first_operand=True)
_register(
    "concat concatenate movedim narrow select chunk split unbind roll flip repeat pixel_shuffle "
    "pixel_unshuffle channel_shuffle",
    _REARRANGEMENT,
)

_SELECTION = OpSpec("selection", relevance="route")
_register("max amax", _SELECTION, selects_by_value=True)
_register("maximum", _SELECTION)
_register("where", _SELECTION, preserves_mask=True)
_register("masked_fill", _SELECTION, preserves_mask=True, signal_is_first_operand=True)
_register("min amin topk sort median kthvalue", kind="selection", selects_by_value=True)
_register("setitem fill index_fill scatter triu tril", preserves_mask=True)
_register(
    "nonzero argwhere masked_select unique unique_consecutive bincount",
    has_data_dependent_shape=True,
)

_register("full full_like tensor", kind="factory", preserves_mask=True)
_register("new_full new_tensor", kind="factory", preserves_mask=True, reads_only_type=True)
_register("new_zeros new_ones new_empty", kind="factory", reads_only_type=True)
_register(
    "rand randn randint randperm rand_like randn_like randint_like bernoulli multinomial normal "
    "uniform random poisson exponential",
    kind="factory",
    is_random=True,
)
_register("size shape len numel nelement", kind="query", reads_size=True)
_register("dim ndim ndimension dtype device requires_grad", kind="query")


def get_op_spec(name: str) -> OpSpec:
    """The registered properties of the operation `name`, or the defaults if it is unknown."""
    return OP_SPECS.get(name, _UNKNOWN)


def get_operation_name(function: Callable[..., Any]) -> str:
    """`add` for torch.add, `+`, `+=` and `add_` alike; an attribute's name for its getter."""
    name: str = getattr(function, "__name__", type(function).__name__)
    if name == "__get__":
        return str(function.__self__.__name__)  # type: ignore[attr-defined]
    name = name.strip("_")
    return {"iadd": "add", "radd": "add", "imul": "mul", "rmul": "mul"}.get(name, name)


def canonicalize_call(call: Call, in_place: bool) -> Call:
    """Rewrite a call so that it modifies no argument and accepts any memory layout.

    Args:
        call: The call as the model made it.
        in_place: Whether it wrote to its first argument.

    Returns:
        An equivalent call. An operator with `OpSpec.weights` gets its input by position and every
        other argument by keyword.
    """
    function, args, kwargs = call
    name = get_operation_name(function)
    spec = get_op_spec(name)
    # A weight that is quantized inside a tensor subclass cannot be read, folded or edited.
    is_readable = bool(args) and not any(map(is_traceable_wrapper_subclass, args))
    if spec.defaults and function is spec.function and is_readable and not in_place:
        kwargs = {**spec.defaults, **dict(zip(spec.defaults, args[1:], strict=False)), **kwargs}
        if isinstance(kwargs.get("padding"), str):
            kwargs["padding"] = _resolve_padding(kwargs)
        return function, args[:1], kwargs
    if function is torch.addmm and is_readable and len(args) == 3 and not kwargs:
        bias, inputs, weight = args
        if bias.shape == weight.shape[1:]:
            return addmm, (inputs,), {"weight": weight, "bias": bias}
    if name == "view" and not isinstance(args[-1], torch.dtype) and not kwargs:
        return Tensor.reshape, args, kwargs
    if function in (torch.relu, Tensor.relu):
        return F.relu, args, kwargs
    if name == "view_as":
        return Tensor.reshape_as, args, kwargs
    if not in_place:
        return call
    if "inplace" in kwargs:
        return function, args, kwargs | {"inplace": False}
    if spec.function and not spec.weights:
        return spec.function, args, kwargs

    def call_on_copy(target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        target = target.clone()
        function(target, *args, **kwargs)
        return target

    return call_on_copy, args, kwargs


def _resolve_padding(convolution: dict[str, Any]) -> tuple[int, ...] | str:
    """A convolution's string `padding` as numbers; it stays "same" if it is asymmetric."""
    extent = (np.array(convolution["weight"].shape[2:]) - 1) * convolution["dilation"]
    total = extent * (convolution["padding"] == "same")
    return "same" if (total % 2).any() else tuple((total // 2).tolist())


def infer_feature_axis(call: Call, result: Tensor, source: tuple[torch.Size, int] | None) -> int:
    """The dimension of `result` that holds channels.

    Args:
        call: The call that computed `result`.
        result: Its result.
        source: The shape and feature axis of its main operand, if it has a traced one.
    """
    function, args, kwargs = call
    spec, last = get_op_spec(get_operation_name(function)), result.ndim - 1
    if spec.feature_axis == "last":
        return last
    if source is None or spec.feature_axis == "second":
        return min(1, last)
    shape, axis = source[0], source[1] % max(1, len(source[0]))
    dimensions = [*args[1:], *kwargs.values()]
    if spec.feature_axis == "permuted":
        order = dimensions[0] if isinstance(dimensions[0], tuple | list) else dimensions
        return [dimension % result.ndim for dimension in order].index(axis)
    if spec.feature_axis == "transposed":
        first, second = (dimension % result.ndim for dimension in dimensions)
        return int({first: second, second: first}.get(axis, axis))
    is_reshape = spec.kind == "reshape" and result.numel() == shape.numel()
    # A matrix has a feature axis to follow only if its rows are tokens, which now separate.
    has_positions = len(shape) > 2 or (len(shape) == 2 and shape[:1] != result.shape[:1])
    if is_reshape and has_positions and shape[axis] > 1:
        # The dimension in which the stride from one channel to the next now falls.
        stride = shape[axis + 1 :].numel()
        return max(1, next(d for d in range(last, -1, -1) if result.shape[d:].numel() > stride))
    return last if axis == len(shape) - 1 and axis > 1 else min(axis, last)

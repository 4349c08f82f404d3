"""A model's calling convention: how inputs become its arguments, and which outputs are read."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from dnnfl_fast.errors import DnnflError, InputError, ModelError, is_out_of_memory
from dnnfl_fast.trees import Tensors, TensorTree, describe_tensors, flatten_structure


def call_model(model: nn.Module, inputs: Tensors, call: Callable[..., Any] | None = None) -> Any:
    """Call `model`, or `call` in its place, with `inputs` as its `forward` takes them.

    A tuple of inputs becomes positional arguments. A dictionary becomes keyword arguments, or a
    single argument if `forward` names none of its keys.
    """
    args, kwargs = _bind_arguments(model, inputs)
    return (call or model)(*args, **kwargs)


def bind_input_name(model: nn.Module, name: str) -> None:
    """Make a borrowed model take a bare tensor as if it were the dictionary `{name: tensor}`."""

    def bind_bare_tensor(module: nn.Module, args: Any, kwargs: Any) -> Any:
        is_bare = len(args) == 1 and isinstance(args[0], Tensor)
        return _bind_arguments(model, TensorTree({name: args[0]})) if is_bare else None

    model.register_forward_pre_hook(bind_bare_tensor, with_kwargs=True, prepend=True)


def _bind_arguments(model: nn.Module, inputs: Tensors) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Tensor):
        return (inputs,), {}
    if isinstance(arguments := inputs.unflatten(), tuple):
        return arguments, {}
    parameters = inspect.signature(model.forward).parameters
    first = next(iter(parameters.values()), None)
    if first and first.kind != first.VAR_KEYWORD and parameters.keys().isdisjoint(arguments):
        return (arguments,), {}
    return (), arguments


@contextlib.contextmanager
def wrap_model_errors(inputs: Tensors) -> Iterator[None]:
    """Turn an error of the model's own into a ModelError that describes `inputs`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, DnnflError) or is_out_of_memory(error):
            raise
        raise ModelError(
            f"the model cannot run on a batch of {describe_tensors(inputs)}: "
            f"{str(error).strip().partition(chr(10))[0] or repr(error)}"
        ) from error


def find_layer_output(module: nn.Module, output: Any, min_length: int = 0) -> Tensor | None:
    """The first tensor that `module` returned; for a recurrent layer, as (inputs, steps, units).

    Packed sequences are padded with zeros to at least `min_length` steps.
    """
    if not isinstance(module, nn.RNNBase):
        return find_first_tensor(output)
    states: Tensor | PackedSequence = output[0]
    if isinstance(states, PackedSequence):
        length = max(min_length, len(states.batch_sizes))
        return pad_packed_sequence(states, batch_first=True, total_length=length)[0]
    return states if module.batch_first else states.transpose(0, 1)


def find_first_tensor(output: Any) -> Tensor | None:
    """The tensor that a module's output stands for: itself, its `logits`, or its first item."""
    if isinstance(output, Tensor):
        return output
    if hasattr(output, "logits"):
        return find_first_tensor(output.logits)
    if isinstance(output, Mapping):
        return find_first_tensor(output.get("logits", list(output.values())))
    return find_first_tensor(output[0]) if isinstance(output, tuple | list) and output else None


def get_main_output(output: Any) -> Tensor:
    """A model's main output. Refuses to guess between several that could be the class scores."""
    output = output.unflatten() if isinstance(output, TensorTree) else output
    tensor = find_first_tensor(output)
    if tensor is None:
        raise InputError(f"the model must return a tensor, got {type(output).__name__}")
    has_logits = hasattr(output, "logits") or (isinstance(output, Mapping) and "logits" in output)
    if not has_logits and not isinstance(output, Tensor):
        items = output.values() if isinstance(output, Mapping) else output
        if sum(isinstance(item, Tensor) and item.ndim == 2 for item in items) > 1:
            raise InputError(
                "the model returns several tensors that could be its class scores: "
                "wrap it in a module that returns one, or name that one 'logits'"
            )
    return tensor


def flatten_outputs(output: Any, row_count: int) -> TensorTree:
    """Every tensor in a model's `output` that has a row per input."""
    tree = flatten_structure(output, row_count)
    if not tree.tensors:
        shape = tuple(get_main_output(output).shape)
        raise InputError(f"the model must return a row per input, got {shape} for {row_count}")
    return tree


def restore_batch_dimension(value: Tensor, row_count: int, row_shape: Sequence[int]) -> Tensor:
    """Put back a batch dimension of size 1 that a bare `squeeze()` dropped."""
    return value[None] if row_count == 1 and value.shape == tuple(row_shape) else value

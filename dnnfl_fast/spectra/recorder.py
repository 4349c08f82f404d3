"""Recording a model's activations for a spectrum, inside a loop that the caller owns."""

import contextlib
import fnmatch
from collections import Counter
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from dnnfl_fast.errors import InputError, make_unknown_name_error
from dnnfl_fast.graph.calling import find_layer_output
from dnnfl_fast.graph.sites import Layers
from dnnfl_fast.importers import ImportedModel, is_exported
from dnnfl_fast.models import unwrap_model
from dnnfl_fast.spectra import operators
from dnnfl_fast.spectra.arguments import (
    ChannelAxis,
    convert_activations,
    convert_array,
    convert_outcomes,
    get_channel_axis,
)
from dnnfl_fast.spectra.observation import Observation

if TYPE_CHECKING:
    from dnnfl_fast.spectra.spectrum import Spectrum

_ATTENTION_CLASSES = (
    nn.MultiheadAttention,
    nn.Transformer,
    nn.TransformerDecoder,
    nn.TransformerDecoderLayer,
    nn.TransformerEncoder,
    nn.TransformerEncoderLayer,
)


class Recorder:
    """The context manager that `Spectrum.attach` returns. It records each forward pass.

    The first pass keeps copies of the activations. If its update has a mask or outcomes per
    position, so do all later passes; otherwise they reduce each activation as it is produced.
    """

    def __init__(
        self, spectrum: "Spectrum", model: nn.Module, layers: Layers, channel_axis: ChannelAxis
    ) -> None:
        self._spectrum, self._channel_axis = spectrum, channel_axis
        self._model = _unwrap_attachable_model(model)
        self._selectors: list[Any] = list(layers) if isinstance(layers, list | tuple) else [layers]
        self._modules = _select_modules(self._model, self._selectors)
        self._sequence_first = _find_sequence_first_modules(self._model)
        self._handle = operators.create_handle(self)
        self._hooks: contextlib.ExitStack | None = None
        self._is_selected: dict[str, bool] = {}
        self._keeps_copies: bool | None = None
        """None until the first update."""
        self._is_running = False
        self._discard_pass()

    def __enter__(self) -> Self:
        if self._hooks is not None:
            raise InputError("this recorder is already attached")
        self._hooks = hooks = contextlib.ExitStack()
        model = self._model
        hooks.enter_context(model.register_forward_pre_hook(partial(self._mark_pass, True)))
        for name, module in self._modules.items():
            hooks.enter_context(module.register_forward_hook(partial(self._forward_hook, name)))
        hooks.enter_context(model.register_forward_hook(partial(self._mark_pass, False)))
        # torch.compile reuses a graph that was compiled without hooks, but not once a module has
        # an instance attribute `forward`.
        for module in {model, *self._modules.values()}:
            if "forward" not in vars(module):
                vars(module)["forward"] = module.forward
                hooks.callback(vars(module).pop, "forward", None)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._hooks is not None:
            self._hooks.close()
        self._hooks = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle of the attached model gets a detached recorder, with inert hooks."""
        return {"_hooks": None}

    def update(self, failed: Any, *, mask: Any = None) -> None:
        """Count the latest forward pass. A pass without an update is discarded.

        Args:
            failed: As in `Spectrum.update`.
            mask: As in `Spectrum.update`.
        """
        if torch.compiler.is_compiling():
            mask = None if mask is None else torch.as_tensor(mask)
            operators.update_recorded(self._handle, torch.as_tensor(failed), mask)
        else:
            self._update(failed, mask)

    def _update(self, failed: Any, mask: Any) -> None:
        spectrum, observation = self._spectrum, self._observation
        if self._is_running or not self._has_pass:
            raise InputError(
                "no complete forward pass was recorded since the last update: call the attached "
                "model itself, as model(inputs), inside the `with` block"
            )
        failed = convert_array("failed", failed)
        mask = None if mask is None else convert_array("mask", mask)
        has_positions = failed.ndim > 1 or (mask is not None and mask.ndim > 1)
        if observation is None:
            self._require_selected_layers()
            copies = {name: _pad_nested(name, each, mask) for name, each in self._copies.items()}
            spectrum.update(copies, failed, self._axes, mask=mask)
            self._keeps_copies = self._keeps_copies or has_positions
        elif has_positions:
            raise InputError(
                "a mask or outcomes per position must be passed from a recorder's first update on; "
                "for a batch without padding, pass a mask of ones"
            )
        else:
            spectrum.require_layers(self._axes)
            row_count, device = len(observation.flags), observation.flags.device
            group_count = None if spectrum.groups is None else len(spectrum.groups)
            spectrum.add_masked(
                observation, *convert_outcomes(failed, mask, row_count, group_count, device)
            )
        self._discard_pass()

    def _mark_pass(self, is_running: bool, *hook_arguments: Any) -> None:
        if self._hooks is None:
            return
        if torch.compiler.is_compiling():
            operators.set_running(self._handle, is_running)
        else:
            self._set_running(is_running)

    def _forward_hook(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if self._hooks is None:
            return
        tensor = find_layer_output(module, output)
        if tensor is None:
            raise InputError(f"layer {name!r} returns {type(output).__name__}, not a tensor")
        if name in self._sequence_first and tensor.ndim == 3:
            tensor = tensor.transpose(0, 1)
        if torch.compiler.is_compiling():
            operators.record(self._handle, name, tensor.detach())
        else:
            self._record_output(name, tensor.detach())

    def _set_running(self, is_running: bool) -> None:
        self._is_running = is_running
        if is_running:
            self._discard_pass()
            self._has_pass = True

    def _discard_pass(self) -> None:
        self._has_pass = False
        self._call_counts: Counter[str] = Counter()
        self._axes: dict[str, int] = {}
        self._copies: dict[str, Tensor] = {}
        self._observation: Observation | None = None

    def _record_output(self, module_name: str, tensor: Tensor) -> None:
        # Activation checkpointing calls layers again during the backward pass.
        if not self._is_running:
            return
        self._call_counts[module_name] += 1
        call_count = self._call_counts[module_name]
        name = f"{module_name}#{call_count}" if call_count > 1 else module_name
        if name not in self._is_selected:
            module = self._modules[module_name]
            self._is_selected[name] = any(_matches(each, name, module) for each in self._selectors)
        if not self._is_selected[name]:
            return
        self._axes[name] = get_channel_axis(self._channel_axis, name, tensor.ndim)
        if self._keeps_copies is not False:
            self._copies[name] = tensor.clone()
            return
        spectrum, activations = self._spectrum, convert_activations({name: tensor})
        if name not in spectrum.layout.index:
            raise make_unknown_name_error("layer", name, spectrum.layers)
        if self._observation is None:
            self._observation = spectrum.observe(
                spectrum.layout, len(tensor), tensor.device, self._axes
            )
        if len(tensor) != (row_count := len(self._observation.flags)):
            raise InputError(f"{name!r}: shape {tuple(tensor.shape)} for {row_count} inputs")
        self._observation.record(activations)

    def _require_selected_layers(self) -> None:
        for selector in self._selectors:
            if not any(
                _matches(selector, name, self._modules[_remove_call_number(name)])
                for name in self._axes
            ):
                name = getattr(selector, "__name__", selector)
                raise InputError(f"layer {name!r} was not executed")


def _unwrap_attachable_model(model: nn.Module) -> nn.Module:
    """Unwrap `model`; raise InputError unless a call of it runs each hook of the result once."""
    if isinstance(model, nn.DataParallel) and len(model.device_ids) > 1:
        raise InputError(
            f"cannot attach to DataParallel on {len(model.device_ids)} devices, which calls "
            "replicas of the layers: use DistributedDataParallel"
        )
    if is_exported(model) or (isinstance(model, ImportedModel) and model.open_runtime()):
        raise InputError(
            "cannot attach to an exported program or an ONNX model, since a call of it runs no "
            "modules: use dnnfl.collect"
        )
    return unwrap_model(model)


def _find_sequence_first_modules(model: nn.Module) -> set[str]:
    """Return the names of the modules that are, or are in, a sequence-first attention of torch."""
    modules: set[nn.Module] = set()
    for module in model.modules():
        if isinstance(module, _ATTENTION_CLASSES) and any(
            isinstance(each, nn.MultiheadAttention) and not each.batch_first
            for each in module.modules()
        ):
            modules.update(module.modules())
    return {name for name, module in model.named_modules() if module in modules}


def _pad_nested(name: str, tensor: Tensor, mask: Tensor | None) -> Tensor:
    """Restore the padding that `nn.TransformerEncoder` removes for inference."""
    if not tensor.is_nested:
        return tensor
    if mask is None or mask.ndim != 2:
        raise InputError(f"layer {name!r} returns a nested tensor: pass a `mask` per token")
    return tensor.to_padded_tensor(0, (*mask.shape, tensor.size(-1)))


def _select_modules(model: nn.Module, selectors: list[Any]) -> dict[str, nn.Module]:
    """Return the modules of which a selector can match a call, by name."""
    if not selectors:
        raise InputError("layers is empty")
    modules = {name: module for name, module in model.named_modules() if name}
    selected: dict[str, nn.Module] = {}
    for selector in selectors:
        if not isinstance(selector, str | type):
            raise InputError(f"layers must be names or module classes, got {selector!r}")
        pattern = _remove_call_number(selector) if isinstance(selector, str) else selector
        matches = {name: each for name, each in modules.items() if _matches(pattern, name, each)}
        if not matches:
            raise make_unknown_name_error("layer", getattr(selector, "__name__", selector), modules)
        selected |= matches
    return selected


def _matches(selector: str | type, name: str, module: nn.Module) -> bool:
    if isinstance(selector, type):
        return isinstance(module, selector)
    class_name = selector.removeprefix("torch.").removeprefix("nn.")
    return (
        name == selector
        or fnmatch.fnmatchcase(name, selector)
        or any(base.__name__ == class_name for base in type(module).__mro__)
    )


def _remove_call_number(name: str) -> str:
    return name.partition("#")[0]

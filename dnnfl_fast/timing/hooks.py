"""The baseline: a spectrum counted in plain torch, from forward hooks."""

import contextlib
from collections import Counter
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dnnfl_fast.graph.calling import find_layer_output

FASTEST_FORMULATIONS = {"cpu": "index, sum", "cuda": "matmul"}
"""By device type, as benchmarks/bench_kernels.py and bench_gpu.py measure them."""


def _flatten_rows(tensor: Tensor) -> Tensor:
    """Return a view with one row per input, in either memory format."""
    return (tensor if tensor.is_contiguous() else tensor.movedim(1, -1)).flatten(1)


class TorchSpectrum:
    """Keeps a mask of each layer, and counts the masks once the outcomes are known."""

    FORMULATIONS = ("index, sum", "index_add", "matmul")

    def __init__(self, formulation: str) -> None:
        self.formulation = formulation
        self.masks: dict[str, Tensor] = {}
        self.counts: dict[str, Tensor] = {}

    def record_mask(self, name: str, activations: Tensor) -> None:
        flat = _flatten_rows(activations)
        if self.formulation == "matmul":
            self.masks[name] = torch.gt(flat, 0, out=torch.empty_like(flat))
        else:
            self.masks[name] = (flat > 0).view(torch.uint8)

    def count_masks(self, failed: Tensor) -> None:
        outcome_masks, outcomes = torch.stack([~failed, failed]), failed.long()
        rows = (
            [outcome.nonzero()[:, 0] for outcome in outcome_masks]
            if self.formulation == "index, sum"
            else []
        )
        for name, mask in self.masks.items():
            if name not in self.counts:
                self.counts[name] = mask.new_zeros(2, mask.shape[1], dtype=torch.int32)
            if self.formulation == "matmul":
                self.counts[name] += (outcome_masks.to(mask.dtype) @ mask).int()
            elif self.formulation == "index_add":
                self.counts[name] += mask.new_zeros(2, mask.shape[1]).index_add_(0, outcomes, mask)
            for outcome, indices in enumerate(rows):
                dtype = torch.uint8 if len(indices) < 256 else torch.int32
                self.counts[name][outcome] += mask.index_select(0, indices).sum(0, dtype=dtype)
        self.masks.clear()

    def update(self, activations: dict[str, Tensor], failed: Tensor) -> None:
        for name, tensor in activations.items():
            self.record_mask(name, tensor)
        self.count_masks(failed)


def register_counting_hooks(
    model: nn.Module, layers: Collection[str], spectrum: TorchSpectrum
) -> contextlib.ExitStack:
    """Pass the outputs of some modules to `spectrum`, until the returned stack is closed.

    Args:
        model: It gets a forward hook for each module in `layers`.
        layers: Module names; `name#2` is a module's second call in a pass.
        spectrum: Receives the outputs.
    """
    modules = dict(model.named_modules())
    # If a function has a module's name, the module's later calls are `name.module#2`, and so on.
    calls = {n if n.partition("#")[0] in modules else n.replace(".module#", "#") for n in layers}
    call_counts: Counter[str] = Counter()

    def record_output(module_name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        call_counts[module_name] += 1
        count = call_counts[module_name]
        name = f"{module_name}#{count}" if count > 1 else module_name
        if name in calls and (tensor := find_layer_output(module, output)) is not None:
            spectrum.record_mask(name, tensor)

    stack = contextlib.ExitStack()
    stack.enter_context(model.register_forward_pre_hook(lambda *_: call_counts.clear()))
    for name in {call.partition("#")[0] for call in calls}:
        hook = partial(record_output, name)
        stack.enter_context(model.get_submodule(name).register_forward_hook(hook))
    return stack

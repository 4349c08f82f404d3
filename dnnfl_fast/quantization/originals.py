"""Recovering from the reference what quantization discarded: weights and fused activations.

Both are matched by value, so the reference may have any format and any names.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dnnfl_fast.graph import Trace
from dnnfl_fast.graph.fusion import fold_batch_norm
from dnnfl_fast.graph.nodes import INPUT, Node, Schedule
from dnnfl_fast.graph.recorder import sample_activations
from dnnfl_fast.importers.grid import Grid

type Limits = tuple[float, float]

# Folding a normalization in another order moves a few elements to the next integer.
_MAX_MISMATCH_SHARE, _FOLDING_TOLERANCE = 0.05, 1e-4
_MAX_ACTIVATION_ERROR = 0.05
# Converters to float16 replace values beyond limits of their own, which are within these.
_MIN_CAST_LIMIT, _MAX_CAST_UNDERFLOW = 1e4, 2e-7


class OriginalWeights:
    """The reference's constants, also with batch normalization folded into its layer."""

    def __init__(self, trace: Trace) -> None:
        graph = trace.graph
        nodes = (*graph.nodes, *trace.unfolded_nodes)
        tensors = [leaf for node in nodes for leaf in node.list_leaves()]
        for norm in (node for node in graph.nodes if node.function is F.batch_norm):
            layer = graph.by_id.get(norm.inputs[0]) if len(norm.inputs) == 1 else None
            is_layer = layer and layer.spec.is_layer and len(layer.inputs) == 1
            if layer and is_layer and norm.kwargs["running_mean"] is not None:
                weight, bias = layer.kwargs["weight"], layer.kwargs["bias"]
                if len(weight) == len(norm.kwargs["running_mean"]):
                    tensors += fold_batch_norm(weight, bias, norm.kwargs)
        self._by_size: dict[int, list[Tensor]] = defaultdict(list)
        for tensor in dict.fromkeys(t for t in tensors if isinstance(t, Tensor)):
            if tensor.is_floating_point():
                self._by_size[tensor.numel()].append(tensor.detach().cpu())

    def find_original(self, dequantized: Tensor, grid: Grid) -> Tensor | None:
        """The constant that `grid` rounds to `dequantized`, in its layout, if there is one."""
        if not (candidates := self._list_candidates(dequantized.shape)):
            return None
        rows = slice(0, 16) if dequantized.ndim else ...
        # The clamp keeps a clipped original near, and 16 rows tell large tensors apart.
        low, high = grid.get_range()
        nearest = min(
            candidates, key=lambda t: float((t[rows].clamp(low, high) - dequantized[rows]).norm())
        ).to(dequantized.dtype)
        errors = (grid.round(nearest) - dequantized).abs()
        mismatch_count = int((errors > _FOLDING_TOLERANCE * dequantized.abs().max()).sum())
        step = grid.broadcast_parameters(nearest)[0].abs()
        is_near = (errors <= 1.01 * step + _FOLDING_TOLERANCE * dequantized.abs().max()).all()
        is_match = is_near and mismatch_count <= max(1, _MAX_MISMATCH_SHARE * errors.numel())
        return nearest.contiguous() if is_match else None

    def find_cast_source(self, rounded: Tensor) -> Tensor | None:
        """The constant that gives `rounded` when cast to its dtype, if there is one."""
        tolerances = {"rtol": 4 * torch.finfo(rounded.dtype).eps, "atol": _MAX_CAST_UNDERFLOW}

        def is_close(tensor: Tensor, rows: Any) -> bool:
            pair = (
                t[rows].float().clamp(-_MIN_CAST_LIMIT, _MIN_CAST_LIMIT) for t in (tensor, rounded)
            )
            return torch.allclose(*pair, **tolerances)  # type: ignore[arg-type]

        # The first row tells large tensors apart at less cost.
        first = slice(1) if rounded.ndim else ...
        candidates = self._list_candidates(rounded.shape)
        matches = [
            tensor for tensor in candidates if is_close(tensor, first) and is_close(tensor, ...)
        ]
        return min(matches, key=lambda t: int((t.to(rounded.dtype) != rounded).sum()), default=None)

    def _list_candidates(self, shape: torch.Size) -> list[Tensor]:
        candidates = []
        for tensor in self._by_size[shape.numel()]:
            candidates.append(tensor.reshape(shape))
            if tensor.ndim == 2 and tensor.T.shape == shape:
                candidates.append(tensor.T)
        return candidates


class OriginalClamps:
    """The reference's ReLUs and clamps, which a quantizer's range may have absorbed."""

    def __init__(self, trace: Trace) -> None:
        graph, values = trace.graph, {INPUT: trace.inputs}
        clamps = {
            node.inputs[0]: limits
            for node in graph.nodes
            if (limits := _get_limits(node)) and len(graph.consumers[node.inputs[0]]) == 1
        }
        self._samples: dict[tuple[int, ...], list[tuple[Tensor, Limits]]] = defaultdict(list)
        for node in Schedule(graph.nodes, ()).run(values, len(trace.inputs)) if clamps else ():
            if node.id in clamps and node.shape:
                sample = sample_activations(values[node.id][:1]).cpu()
                self._samples[node.shape].append((sample, clamps[node.id]))

    def find_limits(self, values: Tensor, grid: Grid) -> Limits | None:
        """The limits of the clamp that the reference applies to `values`, if `grid` applies it.

        Args:
            values: An activation, whose first row is for the first of the traced inputs.
            grid: Its quantizer's grid.
        """
        for sample, limits in self._samples.get(tuple(values.shape[1:]), ()):
            error = torch.dist(sample_activations(values[:1]), sample)
            is_absorbed = grid.get_range()[0] >= limits[0] - float(grid.scale.max())
            if is_absorbed and error <= _MAX_ACTIVATION_ERROR * sample.norm():
                return limits
        return None


def _get_limits(node: Node) -> Limits | None:
    if len(node.inputs) != 1:
        return None
    if node.op in ("relu", "relu6"):
        return 0.0, 6.0 if node.op == "relu6" else math.inf
    if node.op not in ("hardtanh", "clamp", "clip"):
        return None
    names = ("min_val", "max_val") if node.op == "hardtanh" else ("min", "max")
    arguments = dict(zip(names, node.args[1:], strict=False)) | node.kwargs
    low, high = (arguments.get(name) for name in names)
    return -math.inf if low is None else float(low), math.inf if high is None else float(high)

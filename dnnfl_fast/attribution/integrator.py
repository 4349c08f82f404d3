"""Integrating a model's gradient along straight paths, as fast as its graph allows."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from dnnfl_fast.attribution import layers, rewrite
from dnnfl_fast.attribution.points import PathPoints
from dnnfl_fast.attribution.ties import TieGroups, TiePlan, restore_ties
from dnnfl_fast.errors import InputError
from dnnfl_fast.graph import Graph, Trace
from dnnfl_fast.graph.calling import get_main_output, wrap_model_errors
from dnnfl_fast.models import get_device_and_dtype
from dnnfl_fast.runtime import BatchPlanner, Executor
from dnnfl_fast.runtime.executor import find_fallback_reason
from dnnfl_fast.runtime.gradients import enable_recurrent_gradients
from dnnfl_fast.runtime.stages import Stage, build_stages
from dnnfl_fast.runtime.tolerance import get_rounding_tolerance, is_close
from dnnfl_fast.runtime.transfers import upload_tensor
from dnnfl_fast.trees import describe_tensors

# Several paths are integrated together, so that few batches are partly empty.
_MIN_PATH_COUNT = 4
# Autograd saves about this fraction of all activations for the backward pass.
_SAVED_FRACTION = 0.7
# Rounding flips a few ReLUs at any one point, which moves its gradient by far more than rounding.
_GRADIENT_TOLERANCE = 0.02


@dataclass
class _Implementation:
    """One way to compute the model: an affine prefix, then the rest."""

    run_prefix: Callable[[Tensor], Tensor]
    run_suffix: Callable[[PathPoints, dict[int, TieGroups]], Tensor]
    planner: BatchPlanner
    """Its rows are points on the paths."""
    ties: TiePlan | None = None
    """Only a rewritten graph has this, and it takes its points channels last."""


class Integrator:
    """For a borrowed model: a rewritten graph if it has the model's gradient, else autograd."""

    def __init__(
        self, model: nn.Module, trace: Trace, exact: bool = False, batch_size: int | None = None
    ) -> None:
        """
        Args:
            model: A borrowed model.
            trace: Its trace. Only the main output is differentiated.
            exact: Differentiate the model itself.
            batch_size: The number of points per batch. It halves whenever memory runs out.
        """
        self._model, self._trace, self._batch_size = model, trace.keep_main_output(), batch_size
        if not isinstance(trace.inputs, Tensor):
            raise InputError(
                "Integrated Gradients need a single input tensor, "
                f"got {describe_tensors(trace.inputs)}"
            )
        self.device, self.dtype = get_device_and_dtype(model)
        self._sum_dtype = torch.promote_types(self.dtype, torch.float32)
        total_elements = sum(math.prod(node.shape or ()) for node in trace.graph.nodes)
        planner = self._plan_batches(total_elements * _SAVED_FRACTION)
        self._autograd = _Implementation(Tensor.clone, self._run_model, planner)
        self._rewritten = self._autograd
        self.fallback_reason = "asked for" if exact else self._compile(trace.inputs)
        """Why the model runs as it is, if it does."""

    @property
    def description(self) -> str:
        return f"the model as it is: {self.fallback_reason}" if self.fallback_reason else "fused"

    def __call__(self, inputs: Tensor, baselines: Tensor, targets: Tensor, steps: int) -> Tensor:
        """Each input's Integrated Gradients, in float32 at least. One baseline may serve all."""
        fractions, weights = _compute_gauss_legendre(steps)

        def attribute_rows(implementation: _Implementation, rows: slice) -> Tensor:
            starts = baselines if len(baselines) == 1 else baselines[rows]
            paths = starts, inputs[rows], targets[rows]
            mean_gradient, _ = self._integrate(implementation, *paths, fractions, weights)
            return mean_gradient * (inputs[rows].to(self._sum_dtype) - starts)

        result = torch.empty_like(inputs, dtype=self._sum_dtype)
        for rows, values in self._run_batches(inputs, steps, attribute_rows):
            result[rows] = values
        return result

    def compute_outputs(self, inputs: Tensor) -> Tensor:
        """The model's outputs, one flat row per input, in float32 at least."""

        def run_rows(implementation: _Implementation, rows: slice) -> Tensor:
            ends = implementation.run_prefix(inputs[rows].to(self.dtype))
            return implementation.run_suffix(PathPoints.from_ends(ends), {}).reshape(len(ends), -1)

        batches = self._run_batches(inputs, 1, run_rows)
        return torch.cat([outputs for _, outputs in batches]).to(self._sum_dtype)

    def _run_batches(
        self, inputs: Tensor, steps: int, work: Callable[[_Implementation, slice], Tensor]
    ) -> Iterator[tuple[slice, Tensor]]:
        """Call `work` on as many paths at a time as fill a batch of points."""
        start = 0
        while start < len(inputs):
            implementation = self._rewritten if self._trace.accepts(inputs) else self._autograd
            size = implementation.planner.batch_size
            rows = slice(start, start + max(size // steps, min(size, _MIN_PATH_COUNT)))
            try:
                if implementation.ties and not self._verify(inputs, min(size, len(inputs) * steps)):
                    continue
                with wrap_model_errors(inputs), enable_recurrent_gradients(self._model):
                    result = work(implementation, rows)
            except RuntimeError as error:
                implementation.planner.shrink_after(error, size)
                continue
            yield rows, result
            start = rows.stop

    def _verify(self, inputs: Tensor, row_count: int) -> bool:
        """Whether the graph holds for `row_count` points. If not, fall back to autograd."""
        if not self._trace.uses_batch_size or self._executor.verify(inputs, row_count):
            return True
        self._rewritten, self.fallback_reason = self._autograd, self._executor.fallback_reason
        return False

    @functools.cached_property
    def _executor(self) -> Executor:
        return Executor(self._model, self._trace)

    @torch.enable_grad()
    def _integrate(
        self,
        implementation: _Implementation,
        baselines: Tensor,
        inputs: Tensor,
        targets: Tensor,
        fractions: Tensor,
        weights: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """The weighted mean of the gradients along each path, and the last batch's outputs."""
        ties, batch_size = implementation.ties, implementation.planner.batch_size
        inputs = inputs.detach().to(self.dtype, copy=True).requires_grad_()
        ends = implementation.run_prefix(inputs)
        layout = layers.get_memory_format(ends) if ties else torch.contiguous_format
        starts = implementation.run_prefix(baselines.detach().to(self.dtype))
        starts = starts.contiguous(memory_format=layout)
        totals = torch.empty_like(ends, dtype=self._sum_dtype, memory_format=layout).zero_()
        paths = starts.expand_as(ends), ends.detach().contiguous(memory_format=layout)
        tie_groups = ties.find_groups(*paths) if ties else {}
        indices = range(len(ends) * len(fractions))
        fractions = upload_tensor(fractions.to(ends.dtype), self.device)
        points = PathPoints(*paths, totals, fractions, indices)
        columns = targets.repeat_interleave(len(fractions))[:, None]
        factors = upload_tensor(weights.to(self._sum_dtype), self.device).repeat(len(ends))[:, None]
        for start in indices[::batch_size]:
            rows = slice(start, start + batch_size)
            outputs = implementation.run_suffix(points[rows], tie_groups)
            outputs = outputs.reshape(len(indices[rows]), -1)
            if not outputs.requires_grad:
                raise InputError("the model's output has no gradient with respect to its input")
            scores = outputs.gather(1, columns[rows]) * factors[rows]
            scores.sum().backward(inputs=[points.anchor])
        # As a scalar's gradient: given a tensor of gradients, autograd would first import SymPy.
        mean = totals.div_(float(weights.sum())).to(ends.dtype)
        return torch.autograd.grad((ends * mean).sum(), inputs)[0], outputs.detach()

    def _run_model(self, points: PathPoints, tie_groups: dict[int, TieGroups]) -> Tensor:
        return get_main_output(self._model(points.materialize()))

    def _compile(self, examples: Tensor) -> str | None:
        """Adopt the rewritten graph, or return the reason why it cannot stand in for the model."""
        if reason := find_fallback_reason(self._model, self._trace):
            return reason
        if self.dtype == torch.float64:
            return "it computes in float64"
        if any(m._backward_hooks or m._backward_pre_hooks for m in self._model.modules()):
            return "it has backward hooks"
        # A path from noise, so that it has a length and no flat regions even if the image is blank.
        end = examples[:1].float()
        noise = torch.randn(end.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        start = noise.to(self.device) * end.std().nan_to_num().clamp(min=0.1)
        path = start, end, self._trace.outputs[:1].reshape(1, -1).argmax(1)
        # A second point with no weight exposes any dependence between the inputs of a batch.
        fractions, weights = torch.tensor([[0.2, 0.9], [0.0, 1.0]], device="cpu")
        try:
            prefix, suffix = rewrite.split_affine_prefix(self._trace.graph)
            suffix, ties = rewrite.build_differentiable_graph(suffix)
            run_suffix = functools.partial(_run_stages, build_stages(suffix, self.device))
            rewritten = _Implementation(prefix, run_suffix, BatchPlanner(2), ties)
            with enable_recurrent_gradients(self._model):
                gradient, outputs = self._integrate(rewritten, *path, fractions, weights)
                expected_gradient, expected_outputs = self._integrate(
                    self._autograd, *path, fractions[1:], weights[1:]
                )
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            return f"its rewritten graph does not run ({str(error).partition(chr(10))[0]})"
        tolerance = get_rounding_tolerance(self.dtype, self.device)
        if not is_close(outputs[1].flatten(), expected_outputs.flatten(), tolerance):
            return "its rewritten graph gives other values"
        if not is_close(gradient, expected_gradient, max(_GRADIENT_TOLERANCE, 5 * tolerance)):
            return "its rewritten graph gives other gradients"
        rewritten.planner = self._plan_batches(_estimate_saved_elements(suffix))
        self._rewritten = rewritten
        return None

    def _plan_batches(self, point_elements: float) -> BatchPlanner:
        if self._batch_size:
            return BatchPlanner(self._batch_size)
        return BatchPlanner.for_path_gradients(self._trace, point_elements)


def _run_stages(stage: Stage, points: PathPoints, tie_groups: dict[int, TieGroups]) -> Tensor:
    def visit_value(id: int, value: Tensor, row: int) -> None:
        if id in tie_groups:
            restore_ties(value, points[row : row + len(value)], tie_groups[id])

    outputs: Tensor = stage.run(cast(Tensor, points), 0, visit_value)
    return outputs


def _estimate_saved_elements(graph: Graph) -> float:
    """About how many elements of each point a rewritten graph has in memory at once."""
    saved_fractions = {
        "conv2d": 0,
        "linear": 0,
        "cat": 0,
        "add": 0,
        "relu": 1 / 32,
        "max_pool2d": 2,
    }
    sizes = {node: math.prod(node.shape or (1,)) for node in graph.nodes}
    return max(sizes.values()) + sum(
        saved_fractions.get(node.op, 1) * size for node, size in sizes.items()
    )


@functools.lru_cache(maxsize=16)
def _compute_gauss_legendre(steps: int) -> tuple[Tensor, Tensor]:
    """Fractions of a path, and weights that average 1, so that 16-bit gradients do not vanish."""
    nodes, weights = np.polynomial.legendre.leggauss(steps)
    return torch.from_numpy((nodes + 1) / 2), torch.from_numpy(weights * steps / 2)

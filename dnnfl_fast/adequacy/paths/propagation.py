"""Relevance propagation on the traced graph: a fused forward pass, then one rule per node."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dnnfl_fast.adequacy.paths import rules
from dnnfl_fast.errors import InputError
from dnnfl_fast.graph import Graph, Layers, Site, Trace, select_sites
from dnnfl_fast.graph.calling import wrap_model_errors
from dnnfl_fast.graph.fusion import fuse_graph
from dnnfl_fast.graph.nodes import INPUT, Schedule
from dnnfl_fast.graph.scores import find_invalid_rows
from dnnfl_fast.graph.sites import map_nodes_to_sites
from dnnfl_fast.runtime import ActivationPatch, BatchPlanner, Executor, guard
from dnnfl_fast.runtime.tolerance import are_rows_close, get_rounding_tolerance
from dnnfl_fast.trees import Tensors, move_tensors


class Relevance(NamedTuple):
    """A neuron is a channel. The layers lie side by side, in the order in which they run."""

    values: Tensor
    """Inputs × neurons: relevance, summed over positions. NaN where the model gave NaN or inf."""
    activations: Tensor
    """Inputs × neurons: the mean over positions."""
    predictions: Tensor


class Propagation:
    """For inputs of the traced shape. The default layers are the activations with relevance.

    Relevance needs the graph. Where the Executor would fall back to the model, the model runs too,
    on every batch, and the unfused graph must match its outputs.
    """

    def __init__(self, model: nn.Module, trace: Trace, layers: Layers | None, exact: bool) -> None:
        trace.count_classes()
        self._trace = trace
        if trace.fallback_reason:
            raise _make_graph_error(trace.fallback_reason)
        if torch.is_autocast_enabled(trace.inputs.device.type):
            raise _make_graph_error("autocast is on")
        self._graph = graph = _strip_softmax(trace.graph)
        if layers is None:
            by_node = map_nodes_to_sites(trace)
            hidden = (n for n in graph.nodes if n.spec.is_activation and n.id != graph.output)
            sites = [by_node[node.id] for node in hidden if node.id in by_node]
        else:
            sites = select_sites(model, trace, layers)
        self._rules, reached = rules.plan_rules(graph, {site.node for site in sites})
        self.sites = [site for site in sites if site.node in reached]
        if layers is not None and (unreached := [s for s in sites if s.node not in reached]):
            raise InputError(f"no relevance reaches layer {unreached[0].name!r}")
        if not self.sites:
            raise InputError("the model has no hidden activation: choose its layers")
        self.widths = [site.channels for site in self.sites]
        self._executor = Executor(model, trace, self.sites)
        # Masks apply to the unfused graph of an executor without sites.
        self._masking_executor = Executor(model, trace) if exact else self._executor
        retained = {graph.output, *(site.node for site in self.sites)}
        retained.update(*(rule.reads for rule in self._rules.values()))
        is_fused = not exact and not self._executor.fallback_reason
        forward = fuse_graph(graph, retained) if is_fused else graph
        self._forward = Schedule(forward.nodes, retained)
        self._guarded = guard.find_guarded_values(forward, ())
        sizes = [math.prod(node.shape or ()) for node in graph.nodes if node.id in retained]
        self._planner = BatchPlanner.for_relevance(trace.inputs.device, sizes)

    def __call__(self, inputs: Tensors) -> Relevance:
        inputs = self._prepare_inputs(inputs)
        batches = self._planner.run_batches(
            len(inputs), lambda start, stop: self._propagate(inputs[start:stop])
        )
        return Relevance(*map(torch.cat, zip(*batches, strict=True)))

    def predict(self, inputs: Tensors, kept: Tensor) -> Tensor:
        """The predicted classes when all but the `kept` neurons (inputs × neurons) are zeroed."""
        inputs = self._prepare_inputs(inputs)

        def predict_batch(start: int, stop: int) -> Tensor:
            masks: dict[int, list[tuple[Site, Tensor]]] = {}
            for site, mask in zip(self.sites, kept[start:stop].split(self.widths, 1), strict=True):
                masks.setdefault(site.node, []).append((site, mask))
            patches = [
                ActivationPatch(pairs[0][0].name, partial(_mask_channels, pairs))
                for pairs in masks.values()
            ]
            scores: Tensor = self._masking_executor.run_modified(inputs[start:stop], patches)
            return scores.argmax(1)

        return torch.cat(list(self._planner.run_batches(len(inputs), predict_batch)))

    def _prepare_inputs(self, inputs: Tensors) -> Tensors:
        """`inputs` in the model's dtype, once the graph is known to match the model on them."""
        executor = self._executor
        inputs = move_tensors(inputs, dtype=executor.dtype)
        if executor.verify(inputs, len(inputs)):
            return inputs
        if self._trace.uses_batch_size:
            # The graph of a model that splits its batch into chunks holds at the traced size.
            self._planner.batch_size = min(self._planner.batch_size, len(self._trace.inputs))
        expected = executor.run_model(inputs)
        with wrap_model_errors(inputs):
            batches = self._planner.run_batches(
                len(inputs), lambda start, stop: self._trace.graph(inputs[start:stop])
            )
            actual = torch.cat(list(batches))
        is_valid = ~find_invalid_rows(expected)
        tolerance = get_rounding_tolerance(executor.dtype, executor.device)
        if not are_rows_close(actual[is_valid], expected[is_valid], tolerance):
            raise _make_graph_error(f"its graph gives other values for a batch of {len(inputs)}")
        return inputs

    def _propagate(self, inputs: Tensors) -> Relevance:
        values: dict[int, Any] = {INPUT: inputs}
        flags = torch.zeros((len(inputs), 1), dtype=torch.uint8, device=inputs.device)
        for id in chain([INPUT], (node.id for node in self._forward.run(values, len(inputs)))):
            if id in self._guarded:
                guard.flag_nonfinite_rows([values[id]], flags)
        values = rules.cast_to_float32(values)
        outputs = guard.restore_nan_rows(values[self._graph.output], flags)
        scores = outputs.reshape(len(inputs), -1)
        best, predictions = scores.max(1, keepdim=True)
        initial = torch.zeros_like(scores).scatter_(1, predictions, best.where(best > 0, 1))
        pending: dict[int, Any] = {self._graph.output: initial.view_as(outputs)}
        totals = scores.new_zeros((len(inputs), sum(self.widths)))
        columns = list(zip(self.sites, totals.split(self.widths, 1), strict=True))
        for id in (*self._rules, INPUT):
            if (relevance := pending.pop(id, None)) is None:
                continue
            for site, column in columns:
                if site.node == id:
                    column.copy_(_reduce_positions(torch.sum, relevance, site.axis))
            if rule := self._rules.get(id):
                shares = rule.apply(values, relevance, len(inputs))
                for target, share in zip(rule.targets, shares, strict=True):
                    pending[target] = _add_relevance(pending.get(target), share)
        means = [_reduce_positions(torch.mean, values[site.node], site.axis) for site in self.sites]
        totals.masked_fill_(find_invalid_rows(scores)[:, None], torch.nan)
        return Relevance(totals, torch.cat(means, 1), predictions[:, 0])


def _make_graph_error(reason: str) -> InputError:
    return InputError(f"relevance needs the model's graph, but {reason}")


def _strip_softmax(graph: Graph) -> Graph:
    output = graph.output
    while (node := graph.by_id.get(output)) and node.spec.kind == "softmax":
        output = node.inputs[0]
    return Graph(graph.nodes, output, graph.input_shape).prune()


def _reduce_positions(reduce: Callable[..., Tensor], value: Tensor, axis: int) -> Tensor:
    """Inputs × channels: `torch.mean` or `torch.sum` over positions."""
    positions = [other for other in range(1, value.ndim) if other != axis]
    return reduce(value, positions, dtype=torch.float32) if positions else value


def _add_relevance(total: Any, share: Any) -> Any:
    """The relevance of a tuple is a dictionary by item index."""
    if total is None:
        return share
    return total | share if isinstance(total, dict) else total + share


def _mask_channels(masks: Sequence[tuple[Site, Tensor]], activations: Tensor) -> Tensor:
    """Apply the masks of all sites that name these `activations`."""
    for site, mask in masks:
        shape = [len(mask), *[1] * len(site.shape)]
        shape[site.axis] = site.channels
        activations = activations * mask.to(activations.dtype).view(shape)
    return activations

"""Sums of moments and gradients, from passes that intercept the model's own calls."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dnnfl_fast.diagnosis.units import find_unit_sites, is_weighted_layer, list_examined_groups
from dnnfl_fast.errors import InputError
from dnnfl_fast.graph import Site, operations
from dnnfl_fast.graph.calling import wrap_model_errors
from dnnfl_fast.graph.interception import ForwardInterceptor
from dnnfl_fast.graph.scores import floor_masked_scores
from dnnfl_fast.graph.units import UnitGroup
from dnnfl_fast.harness import Harness, Options, accumulate, open_harness
from dnnfl_fast.models import get_device_and_dtype
from dnnfl_fast.runtime import BatchPlanner
from dnnfl_fast.runtime.executor import Observer
from dnnfl_fast.runtime.gradients import enable_recurrent_gradients
from dnnfl_fast.spectra import Accumulator, Sums
from dnnfl_fast.spectra.gradients import Gradients
from dnnfl_fast.trees import Tensors, concatenate_rows, get_tensors, map_tensors, move_tensors


def collect_moments(model: nn.Module, data: Any, **options: Unpack[Options]) -> Sums:
    """Sum x and x² over the inputs of each batch normalization.

    Each batch is normalized by its own statistics, so the sums and the outcomes depend slightly on
    how the inputs are batched.

    Args:
        model: A model with batch normalization.
        data: The inputs, as for `collect`.
        **options: The options of `collect`, except `layers`.

    Returns:
        The sums, by the name of the layer before each normalization.
    """
    _refuse_layers_option(options)
    with open_harness(model, data, options, all_outputs=True) as harness:
        groups = list_examined_groups(harness)
        sums = sum_moments(harness, {n: g for n, g in groups.items() if is_weighted_layer(g)})
    if not sums.layers:
        raise InputError("the model has no convolution or dense layer with batch normalization")
    return sums


def collect_gradients(model: nn.Module, data: Any, **options: Unpack[Options]) -> Gradients:
    """Sum each unit's output, its gradient and their products, by test outcome.

    The gradient is that of the top class score minus the mean score or, if the outputs are not
    class scores, that of their L2 norm.

    Args:
        model: A differentiable model.
        data: The inputs, as for `collect`.
        **options: The options of `collect`, except `layers`.

    Returns:
        The sums, by layer.
    """
    _refuse_layers_option(options)
    with open_harness(model, data, options, all_outputs=True) as harness:
        gradients = sum_gradients(harness)
    if not gradients.layers:
        raise InputError("the model has no convolution or dense layer with plain weights")
    return gradients


def sum_moments(harness: Harness, groups: Mapping[str, UnitGroup]) -> Sums:
    """`collect_moments` for `groups`. Batch statistics keep drift from propagating."""
    nodes, sites, names = harness.trace.graph.by_id, {}, {}
    for name, layer in groups.items():
        is_normalized = layer.norm and len(layer.nodes) == 1
        if is_normalized and (shape := nodes[layer.nodes[0]].shape):
            sites[name] = Site(name, shape, 1, "", layer.nodes[0], False)
            names[layer.tensors["mean"]] = name
    sums = Sums(naming="norm")
    _accumulate_pass(harness, sites, sums, partial(_run_with_batch_statistics, harness, names))
    return sums


def sum_gradients(harness: Harness) -> Gradients:
    """`collect_gradients` on an open harness."""
    sites, gradients = find_unit_sites(harness.model, harness.trace), Gradients()
    names = {site.name for site in sites.values()}
    _accumulate_pass(harness, sites, gradients, partial(_run_with_gradients, harness, names))
    return gradients


def _refuse_layers_option(options: Options) -> None:
    if (layers := options.get("layers")) is not None:
        raise InputError(f"these sums cover every layer, so layers must be None, got {layers!r}")


class _CallInterceptor(ForwardInterceptor):
    """Passes every call, in its canonical form, to `run_call`."""

    def __init__(
        self,
        harness: Harness,
        on_site: Callable[[str, Tensor, nn.Module | None], None],
        run_call: Callable[[operations.Call], Any],
    ) -> None:
        super().__init__(harness.model, on_site)
        self._trace, self._run_call = harness.trace, run_call
        self._dtype = get_device_and_dtype(harness.model)[1]

    def compute_outputs(self, inputs: Tensors) -> Tensors:
        output = self.run(move_tensors(inputs, dtype=self._dtype))
        return self._trace.select_outputs(output, len(inputs))

    def begin(self, inputs: Tensors) -> Tensors:
        return map_tensors(
            lambda t: t.contiguous(memory_format=torch.channels_last) if t.ndim == 4 else t, inputs
        )

    def call(self, call: operations.Call) -> Any:
        return self._run_call(operations.canonicalize_call(call, in_place=False))


def _run_with_batch_statistics(
    harness: Harness, names: Mapping[Tensor, str], inputs: Tensors, observer: Observer
) -> Tensors:
    """`names` maps each observed normalization's running mean to its layer's name."""

    def run_call(call: operations.Call) -> Any:
        function, args, kwargs = call
        if function is F.batch_norm and (name := names.get(kwargs["running_mean"])):
            observer({name: args[0]}, 0)
            if args[0][:, 0].numel() > 1:
                kwargs |= {"running_mean": None, "running_var": None, "training": True}
        return function(*args, **kwargs)

    return _CallInterceptor(harness, lambda *_: None, run_call).compute_outputs(inputs)


def _run_with_gradients(
    harness: Harness, names: Collection[str], inputs: Tensors, observer: Observer
) -> Tensors:
    """Call `observer` twice for each site in `names`: with its output, then with its gradient."""

    def run_call(call: operations.Call) -> Any:
        function, args, kwargs = call
        result = function(*args, **kwargs)
        # The borrowed weights are frozen, and the inputs may be integers.
        is_layer = operations.get_op_spec(operations.get_operation_name(function)).is_layer
        return result.requires_grad_().clone() if is_layer and not result.requires_grad else result

    def observe_site(row: int, name: str, output: Tensor, module: nn.Module | None) -> None:
        if name in names and output.requires_grad:
            observer({name: output}, row)
            output.register_hook(lambda gradient: observer({name: gradient}, row))

    batch_size, parts = BatchPlanner.for_backward_pass(harness.trace).batch_size, []
    for row in range(0, len(inputs), batch_size):
        with torch.enable_grad(), enable_recurrent_gradients(harness.model):
            interceptor = _CallInterceptor(harness, partial(observe_site, row), run_call)
            outputs = interceptor.compute_outputs(inputs[row : row + batch_size])
            _compute_objective(outputs, bool(harness.trace.classes)).backward()
        parts.append(map_tensors(Tensor.detach, outputs))
    return concatenate_rows(parts)


def _compute_objective(outputs: Tensors, has_classes: bool) -> Tensor:
    """Return the scalar to differentiate, summed over the inputs."""
    total = torch.zeros((), device=outputs.device)
    for tensor in get_tensors(outputs):
        if tensor.requires_grad and tensor.numel():
            values = floor_masked_scores(tensor.reshape(len(tensor), -1).float())
            terms = values.max(1).values - values.mean(1) if has_classes else values.norm(dim=1)
            total = total + terms.sum()
    return total


def _accumulate_pass(
    harness: Harness,
    sites: Mapping[str, Site],
    accumulator: Accumulator,
    run_pass: Callable[[Tensors, Observer], Tensors],
) -> None:
    def run(inputs: Tensors, observer: Observer) -> Tensors:
        with wrap_model_errors(inputs):
            return run_pass(inputs, observer)

    if sites:
        accumulate(harness, sites, accumulator, run)

"""One forward pass per batch, observed for every criterion and prioritization method at once."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn

from dnnfl_fast.adequacy.neurons import NeuronObserver, NeuronValues
from dnnfl_fast.data import Batch
from dnnfl_fast.errors import InputError
from dnnfl_fast.graph import Site
from dnnfl_fast.graph.scores import find_invalid_rows
from dnnfl_fast.harness import Harness, Options, disable_oracles, open_harness
from dnnfl_fast.harness.tester import find_token_axes
from dnnfl_fast.spectra import Layout
from dnnfl_fast.tasks import get_attention_mask
from dnnfl_fast.trees import get_tensors

_RESUMPTION_OPTIONS = frozenset({"checkpoint", "checkpoint_seconds", "resume", "distributed"})


def drop_resumption_options(options: Options) -> Options:
    """Return `options` without those for checkpoints and several processes."""
    return cast(Options, {k: v for k, v in options.items() if k not in _RESUMPTION_OPTIONS})


def open_resumable_harness(
    model: nn.Module, data: Any, options: Options
) -> contextlib.AbstractContextManager[Harness]:
    """Open a harness without oracles, for an analysis whose accumulators are mergeable."""
    return open_harness(model, data, options | disable_oracles(drop_resumption_options(options)))


def count_classes(harness: Harness) -> int:
    """Return the number of classes, or 0 if the model is not a classifier."""
    with contextlib.suppress(InputError):
        return harness.require_classes("prediction")
    return 0


@dataclass(frozen=True)
class BatchActivations:
    """What criteria and methods read of one batch. A field that none of them reads may be None."""

    neurons: NeuronValues
    traces: Any = None
    """Shape (inputs, neurons), for surprise."""
    inputs: Any = None
    positions: Tensor | None = None
    outputs: Any = None
    predictions: Tensor | None = None
    """Each input's predicted class; None unless the model is a classifier."""
    cache: dict[str, Any] = field(default_factory=dict)
    """Intermediate results that several criteria share."""
    scores: dict[str, Tensor] = field(default_factory=dict)
    """By criterion, one value per input for `BoundCriterion.describe_scores`."""


def create_layout(unit: str, sites: Sequence[Site]) -> Layout:
    """Return the layout of the neurons of `sites`."""
    return Layout({s.name: (s.channels,) if unit == "channel" else tuple(s.shape) for s in sites})


def _create_observer(unit: str, sites: Sequence[Site], with_extremes: bool) -> NeuronObserver:
    axes = {site.name: site.axis for site in sites}
    return NeuronObserver(create_layout(unit, sites), unit, axes, with_extremes)


class ActivationReader:
    """Runs batches, observing `neuron_sites` as neurons and `trace_sites` as traces."""

    def __init__(
        self,
        harness: Harness,
        unit: str,
        neuron_sites: Sequence[Site],
        trace_sites: Sequence[Site],
        with_extremes: bool = False,
    ) -> None:
        self._observers = [_create_observer(unit, neuron_sites, with_extremes)]
        self.layout = self._observers[0].layout
        if trace_sites:
            self._observers.append(_create_observer("channel", trace_sites, False))
        sites = {site.name: site for site in (*neuron_sites, *trace_sites)}
        self._token_axes = find_token_axes(harness.trace.inputs, sites)
        self._executor = harness.create_executor(list(sites.values()))
        self._harness, self._has_classes = harness, count_classes(harness) > 0

    def __call__(self, batch: Batch) -> BatchActivations:
        """The result's `neurons` are valid until the next call. NaN raises InputError."""
        inputs = batch.inputs
        for observer in self._observers:
            observer.begin_batch(len(inputs), inputs.device)
            if self._token_axes and (mask := get_attention_mask(inputs)) is not None:
                observer.exclude_padding(mask, self._token_axes)

        def observe(activations: Mapping[str, Tensor], row: int) -> None:
            for observer in self._observers:
                if selected := {k: v for k, v in activations.items() if k in observer.layout.index}:
                    observer(selected, row)

        outputs = self._executor(inputs, observe)
        nonfinite = find_invalid_rows(outputs)
        for observer in self._observers:
            nonfinite |= observer.nonfinite
        require_finite_rows(self._harness, batch.positions, nonfinite)
        neurons, *traced = (observer.finish_batch() for observer in self._observers)
        traces = torch.cat([*traced[0].layers], 1) if traced else None
        predictions = get_tensors(outputs)[0].argmax(1) if self._has_classes else None
        return BatchActivations(neurons, traces, inputs, batch.positions, outputs, predictions)


def require_finite_rows(harness: Harness, positions: Tensor | None, nonfinite: Tensor) -> None:
    """Raise InputError for the first input that `nonfinite` flags, named if `positions` is set."""
    if nonfinite.any():
        name = "an input"
        if positions is not None:
            position = int(positions[int(nonfinite.byte().argmax())])
            name = f"input {harness.source.get_input_name(position)}"
        raise InputError(f"the model gives NaN or infinity for {name}; localize can say where")

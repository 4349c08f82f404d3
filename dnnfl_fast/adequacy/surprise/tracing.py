"""Reading activation traces and predictions from a model."""

from typing import Any, NamedTuple, Unpack

from torch import Tensor, nn

from dnnfl_fast.adequacy.activations import ActivationReader, open_resumable_harness
from dnnfl_fast.data import Skipped
from dnnfl_fast.errors import InputError
from dnnfl_fast.graph import Site, Trace, select_sites, sites
from dnnfl_fast.harness import INDICES, Harness, Options, RecordTable, map_batches


class Traces(NamedTuple):
    """The result of `traces`."""

    values: Tensor
    """Float32 of shape (inputs, neurons). A neuron is a channel, and its value is the mean."""
    predictions: Tensor | None
    """Each input's predicted class; None unless the model is a classifier."""
    positions: Tensor
    """Each input's index in the data. Unreadable files leave gaps."""
    layers: tuple[str, ...]
    skipped: list[Skipped]


def traces(model: nn.Module, data: Any, **options: Unpack[Options]) -> Traces:
    """Compute every input's activation trace and predicted class.

    Args:
        model: The model to run.
        data: The inputs, in any form that `collect` takes.
        **options: How to read the data and run the model. `layers` defaults to the last hidden
            layer.

    Returns:
        The traces and predictions, in data order.
    """
    with open_resumable_harness(model, data, options) as harness:
        trace_sites = select_trace_sites(harness)
        names = tuple(site.name for site in trace_sites)
        reader = ActivationReader(harness, "channel", [], trace_sites)
        table = RecordTable(harness.device, harness.source.size)
        for batch in map_batches(harness, reader, {"traces": table}, {"layers": names}):
            columns = {"values": batch.traces, "predictions": batch.predictions}
            table.append(batch.positions, columns)
    records = table.pop_columns()
    predictions = records.get("predictions")
    return Traces(records["values"], predictions, records[INDICES], names, harness.skipped)


def select_trace_sites(harness: Harness) -> list[Site]:
    """Return the sites of the option `layers`, or else the last hidden layer."""
    if (layers := harness.options.get("layers")) is None:
        return [_find_last_hidden_site(harness.trace)]
    return select_sites(harness.model, harness.trace, layers)


def _find_last_hidden_site(trace: Trace) -> Site:
    """Return the site that feeds the last convolution or dense layer before the output."""
    graph, sites_by_node = trace.graph.prune(), sites.map_nodes_to_sites(trace)
    weighted = [node for node in graph.nodes if node.spec.is_layer and node.inputs]
    if weighted:
        node_id = weighted[-1].inputs[0]
        while (
            node_id not in sites_by_node and node_id in graph.by_id and graph.by_id[node_id].inputs
        ):
            node_id = graph.by_id[node_id].inputs[0]
        if node_id in sites_by_node:
            return sites_by_node[node_id]
    elif hidden := [node_id for node_id in sites_by_node if node_id != graph.output]:
        return sites_by_node[max(hidden)]
    raise InputError("the model has no hidden layer to trace: choose one with layers")

"""The units that a diagnosis examines, and the sites where they can be observed."""

from collections.abc import Collection, Mapping

from torch import nn

from dnnfl_fast.graph import Site, Trace, select_sites
from dnnfl_fast.graph.sites import map_nodes_to_sites
from dnnfl_fast.graph.units import UnitGroup, find_unit_groups, units_of
from dnnfl_fast.harness import Harness


def is_weighted_layer(group: UnitGroup) -> bool:
    """Whether the detectors for activations apply to `group`, besides those for weights."""
    return group.kind in ("convolution", "transposed-convolution", "dense", "attention")


def list_examined_groups(harness: Harness) -> dict[str, UnitGroup]:
    """Return the weighted layers in execution order, followed by the other unit groups."""
    groups = find_unit_groups(harness.model, harness.trace)
    return dict(sorted(groups.items(), key=lambda item: not is_weighted_layer(item[1])))


def find_unit_sites(model: nn.Module, trace: Trace) -> dict[str, Site]:
    """Find the site of each convolution and dense layer, after its normalization and activation.

    A layer that feeds a residual sum is observed before that sum. Of several calls, the first
    counts.

    Args:
        model: A borrowed model.
        trace: Its trace.

    Returns:
        The sites, by the name of the module that owns the weights.
    """
    sites_by_node = map_nodes_to_sites(trace)
    graph = trace.graph if trace.fallback_reason else trace.graph.prune()
    unit_sites = {}
    for name, layer in units_of(model, trace).items():
        node_ids = [layer.outputs[0], layer.nodes[0]]
        if layer.activation:
            node_ids.insert(0, graph.consumers[layer.outputs[0]][0].id)
        sites = [sites_by_node[id] for id in node_ids if id in sites_by_node]
        if sites and sites[0].channels == layer.channels:
            unit_sites[name] = sites[0]
    return unit_sites


def get_requested_layers(harness: Harness, layers: Mapping[str, UnitGroup]) -> Collection[str]:
    """Return the `layers` that the option `layers` names, contains or observes the output of."""
    if (selector := harness.options.get("layers")) is None:
        return layers.keys()
    sites = select_sites(harness.model, harness.trace, selector)
    nodes, prefixes = {site.node for site in sites}, tuple(f"{site.name}." for site in sites)
    unit_sites = find_unit_sites(harness.model, harness.trace)
    return {name for name, site in unit_sites.items() if site.node in nodes} | {
        name
        for name, layer in layers.items()
        if f"{name}.".startswith(prefixes) or not nodes.isdisjoint((*layer.nodes, *layer.outputs))
    }

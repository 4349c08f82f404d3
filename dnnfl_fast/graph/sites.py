"""Choosing the sites to observe."""

import fnmatch
from collections.abc import Sequence

from torch import nn

from dnnfl_fast.errors import InputError, make_unknown_name_error
from dnnfl_fast.graph.nodes import Site
from dnnfl_fast.graph.tracing import Trace

Layers = str | type[nn.Module] | Sequence[str | type[nn.Module]]
"""Site names, globs over them, or module classes."""


def select_sites(model: nn.Module, trace: Trace, layers: Layers | None) -> list[Site]:
    """Resolve the `layers` option to sites.

    Args:
        model: A borrowed model.
        trace: Its trace.
        layers: Site names, globs or module classes; None for the default sites.

    Returns:
        The matching sites, in execution order.
    """
    if layers is None:
        return select_default_sites(trace)
    modules = dict(model.named_modules())
    classes: dict[str, list[type]] = {}
    for name, site in trace.sites.items():
        module = modules.get(name, modules.get(name.rpartition("#")[0].removesuffix(".module")))
        classes[name] = type(module).mro() if site.is_module else []
    kinds = {n: {s.kind, *(c.__name__ for c in classes[n])} for n, s in trace.sites.items()}
    selected: set[str] = set()
    for selector in layers if isinstance(layers, list | tuple) else [layers]:
        if isinstance(selector, type):
            matches = [name for name in trace.sites if selector in classes[name]]
        elif not isinstance(selector, str):
            raise InputError(f"layers must be names or module classes, got {selector!r}")
        elif selector in trace.sites:
            matches = [selector]
        else:
            kind = selector.removeprefix("torch.").removeprefix("nn.")
            matches = [
                n for n in trace.sites if fnmatch.fnmatchcase(n, selector) or kind in kinds[n]
            ]
        if not matches and selector in modules:
            raise InputError(
                f"layer {selector!r} was not executed, or its output is not a batch-first tensor"
            )
        if not matches:
            known_names = [*trace.sites, *dict.fromkeys(site.kind for site in trace.sites.values())]
            raise make_unknown_name_error(
                "layer", getattr(selector, "__name__", selector), known_names
            )
        selected.update(matches)
    if not selected:
        raise InputError("layers is empty")
    return [site for name, site in trace.sites.items() if name in selected]


def map_nodes_to_sites(trace: Trace) -> dict[int, Site]:
    """For each node that has sites, the innermost module's, else the function's."""
    # Inner modules return first, so they come first in `trace.sites`.
    by_node: dict[int, Site] = {}
    for site in sorted(trace.sites.values(), key=lambda site: not site.is_module):
        by_node.setdefault(site.node, site)
    return by_node


def select_default_sites(trace: Trace) -> list[Site]:
    """The outputs of residual blocks; failing that, of activations; failing that, of every leaf."""
    graph = trace.graph
    residual_sums = (
        node for node in graph.nodes if node.op == "add" and len(set(node.inputs)) == 2
    )
    block_kinds = {
        trace.sites[node.scope].kind for node in residual_sums if node.scope in trace.sites
    }
    block_kinds.discard("MultiheadAttention")  # It adds masks, not a residual.
    by_node = map_nodes_to_sites(trace)
    distinct = [site for site in trace.sites.values() if by_node[site.node] is site]
    activations = {node.id for node in graph.nodes if node.spec.is_activation}
    activations |= {site.node for site in distinct if site.kind in ("RNN", "LSTM", "GRU")}
    residual = [
        site for site in trace.sites.values() if site.is_module and site.kind in block_kinds
    ]
    selected = (
        (residual if len(residual) > 1 else None)
        or [site for site in distinct if site.node in activations and site.node != graph.output]
        or distinct
    )
    if not selected:
        raise InputError("the model has no layer with a batch-first floating-point output")
    return selected

"""A model as a graph: its operations, sites and units, the tracer, and the rewriting passes."""

from dnnfl_fast.graph.nodes import Graph, Node, Site
from dnnfl_fast.graph.operations import OpSpec, get_op_spec
from dnnfl_fast.graph.sites import Layers, select_sites
from dnnfl_fast.graph.tracing import Trace
from dnnfl_fast.graph.units import UnitGroup, UnitLayout, find_unit_groups

__all__ = [
    "Graph",
    "Layers",
    "Node",
    "OpSpec",
    "Site",
    "Trace",
    "UnitGroup",
    "UnitLayout",
    "find_unit_groups",
    "get_op_spec",
    "select_sites",
]

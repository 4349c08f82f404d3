"""Finding the layers that consume a layer's output channels."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from dnnfl_fast.graph import Graph
from dnnfl_fast.graph.nodes import INPUT
from dnnfl_fast.graph.units import UnitGroup

_CHANNELWISE = {"mul", "mean", "getitem", "dropout"}
_RESHAPING = {"flatten", "reshape", "squeeze"}


def find_consumers(
    graph: Graph, layers: Mapping[str, UnitGroup]
) -> dict[str, list[tuple[UnitGroup, slice]]]:
    """Return each layer's consumers within one residual sum, with the input channels it feeds."""
    by_node = {layer.nodes[0]: layer for layer in layers.values() if layer.is_layer}
    return {
        name: [
            (by_node[id], slice(offset, offset + layer.channels))
            for id, offset in _find_next_layers(graph, layer.outputs[0])
            if id in by_node
            and graph.by_id[id].kwargs.get("groups", 1) == 1
            and offset + layer.channels <= by_node[id].tensors["weight"].shape[1]
        ]
        for name, layer in layers.items()
        if layer.is_layer or layer.norm
    }


def find_bypassed_nodes(graph: Graph) -> set[int]:
    """Return the nodes that run between another node and one of its consumers, as in a branch."""
    bypassed, pending = set[int](), {node.id for node in graph.consumers[INPUT]}
    for node in graph.nodes:
        pending.discard(node.id)
        if pending:
            bypassed.add(node.id)
        if node.shape:
            pending.update(consumer.id for consumer in graph.consumers[node.id])
    return bypassed


def normalize_weight(graph: Graph, layer: UnitGroup) -> Tensor:
    """Return the (outputs, inputs, kernel) weight, divided by any running standard deviation."""
    weight = (layer.tensors["weight"] * layer.tensors.get("mask", 1)).float()
    weight = weight.reshape(*weight.shape[:2], -1)
    if layer.norm:
        weight = weight / compute_running_std(graph, layer).float()[:, None, None]
    return weight.nan_to_num(0, 0, 0)


def compute_running_std(graph: Graph, layer: UnitGroup) -> Tensor:
    """Return the divisor of the layer's batch normalization: sqrt(running variance + eps)."""
    epsilon: float = graph.by_id[layer.outputs[0]].kwargs["eps"]
    return (layer.tensors["variance"].double() + epsilon).sqrt()


def _find_next_layers(
    graph: Graph, id: int, offset: int = 0, sum_count: int = 0
) -> Iterator[tuple[int, int]]:
    shape = graph.by_id[id].shape
    for node in graph.consumers[id]:
        if node.spec.is_layer:
            yield node.id, offset
        elif node.op == "cat":
            preceding = (graph.by_id.get(other) for other in node.inputs[: node.inputs.index(id)])
            start = sum(other.shape[0] for other in preceding if other and other.shape)
            yield from _find_next_layers(graph, node.id, offset + start, sum_count)
        elif (
            node.spec.is_activation
            or node.spec.kind == "pooling"
            or node.op in _CHANNELWISE
            or (node.op in _RESHAPING and shape and node.shape == shape[:1])
            or (node.op == "add" and not sum_count)
        ):
            yield from _find_next_layers(graph, node.id, offset, sum_count + (node.op == "add"))

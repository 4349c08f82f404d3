"""Deriving the weights with which a region equals its differently built counterpart."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dnnfl_fast.diagnosis.reference.pairing import is_identity, is_layer
from dnnfl_fast.diagnosis.reference.recording import Recording, Values, suppress_replay_errors
from dnnfl_fast.diagnosis.reference.replay import RegionReplay, map_arguments
from dnnfl_fast.graph import Node
from dnnfl_fast.graph.nodes import Value, map_leaves

type State = Mapping[str, Tensor]

# A query, a key and a value.
_MAX_PACKED_COUNT = 3
# With grouped-query attention, a packed projection is many times as wide as its keys.
_MAX_CHUNK_COUNT = 10


def derive_weights(replay: RegionReplay, reference_state: State) -> State:
    """By key, values for the region's stored tensors that remove its error; empty if none do."""
    stored = _list_stored_tensors(replay.subject, replay.region.nodes)
    for expected in _generate_candidates(replay, stored, reference_state):
        new = {stored[key]: tensor.to(stored[key]) for key, tensor in expected.items()}
        if not all(itertools.starmap(torch.equal, new.items())):
            nodes = [map_arguments(node, new.get) for node in replay.region.nodes]
            if replay.is_explained_by(nodes, replay.sources):
                return expected
    return {}


def _list_stored_tensors(recording: Recording, nodes: list[Node]) -> State:
    leaves = (leaf for node in nodes for leaf in node.list_leaves() if isinstance(leaf, Tensor))
    return {recording.keys[t]: t for t in leaves if t in recording.keys and not t.is_quantized}


def _generate_candidates(replay: RegionReplay, stored: State, state: State) -> Iterator[State]:
    """Yield the reference's tensors by key, then by size, then merged."""
    region, reference = replay.region, replay.reference
    yield {
        k: state[k] for k, tensor in stored.items() if k in state and state[k].shape == tensor.shape
    }
    others = list(_list_stored_tensors(reference, region.reference_nodes).values())
    for (key, tensor), other in itertools.product(stored.items(), others):
        if other.numel() == tensor.numel():
            yield {key: other.reshape(tensor.shape)}
            if other.ndim == 2 and other.T.shape == tensor.shape:
                yield {key: other.T}
    if [tensor.numel() for tensor in stored.values()] == [other.numel() for other in others]:
        yield {k: o.reshape(t.shape) for (k, t), o in zip(stored.items(), others, strict=True)}
    twins = [node for node in region.reference_nodes if is_layer(reference, node)]
    layers = [n for n in region.nodes if is_layer(replay.subject, n) and "weight" in n.kwargs]
    for layer in layers[:_MAX_PACKED_COUNT]:
        # One of several projections may have no twin, since the reference packs them.
        twin = replay.get_twin(layer) or next(iter(twins), None)
        # An unchanged layer could absorb an omitted factor after it, but is not at fault.
        if twin and (len(twins) > 1 or not replay.has_same_weight(layer, twin)):
            yield from _generate_layer_candidates(replay, layer, twin, stored)


def _generate_layer_candidates(
    replay: RegionReplay, layer: Node, twin: Node, stored: State
) -> Iterator[State]:
    keys, weight, bias = replay.subject.keys, layer.kwargs["weight"], layer.kwargs.get("bias")
    masks, prefix = {}, f"{layer.scope}.weight_".lstrip(".")
    # torch.nn.utils.prune multiplies two tensors.
    if isinstance(weight, Value) and stored.keys() >= {f"{prefix}orig", f"{prefix}mask"}:
        weight = stored[f"{prefix}orig"]
        masks = {f"{prefix}mask": torch.ones_like(weight)}
    if weight not in keys or layer.spec.kind not in ("dense", "convolution"):
        return
    axis, values = layer.spec.unit_axis, replay.alignment.reference_values
    for rows, shift in _merge_layers(replay.reference, values, twin, weight.shape[axis]):
        if rows.numel() == weight.numel():
            new = rows.reshape(weight.movedim(axis, 0).shape).movedim(0, axis)
            yield {keys[weight]: new} | masks | ({keys[bias]: shift} if bias in keys else {})


def _merge_layers(
    reference: Recording, values: Values, twin: Node, row_count: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield candidates for a weight of `row_count` flat rows, and its bias.

    The reference's layers that read the operand of `twin`, and the affine operations after them,
    are applied to a basis. That merges adapters, folds normalizations, and splits or joins
    packed projections.
    """
    graph, source_id = reference.graph, reference.list_operands(twin)[0]
    while source_id in graph.by_id and is_identity(graph.by_id[source_id]):
        source_id = reference.list_operands(graph.by_id[source_id])[0]
    # For each affine value: its response to each basis vector, and last to zero.
    responses: Values = {}
    source_ids, is_convolution = {source_id}, twin.spec.kind == "convolution"
    for node in graph.nodes:
        operands = reference.list_operands(node)
        if operands and source_ids.issuperset(operands):
            if is_identity(node):
                source_ids.add(node.id)
            elif (basis := _compute_response(node, values)) is not None:
                responses[node.id] = basis[..., None, None] if is_convolution else basis
        elif operands and responses.keys() >= set(operands) and _is_affine(reference, node):
            with suppress_replay_errors():
                responses[node.id] = _apply_in_float64(node, values, responses)

    by_id = {id: r.flatten(1).T for id, r in responses.items()}
    ends = [m for id, m in by_id.items() if all(n.id not in by_id for n in graph.consumers[id])]
    candidates = [
        chunk
        for matrix in reversed(by_id.values())
        if len(matrix) % row_count == 0 and len(matrix) <= _MAX_CHUNK_COUNT * row_count
        for chunk in matrix.split(row_count)
    ]
    if 1 < len(ends) <= _MAX_PACKED_COUNT and sum(map(len, ends)) == row_count:
        candidates += map(torch.cat, itertools.permutations(ends))
    for matrix in candidates:
        yield matrix[:, :-1] - matrix[:, -1:], matrix[:, -1]


def _compute_response(node: Node, values: Values) -> Tensor | None:
    weight, bias = (
        values[x.id] if isinstance(x, Value) else x
        for x in (node.kwargs.get("weight"), node.kwargs.get("bias"))
    )
    if node.spec.kind not in ("dense", "convolution") or weight is None:
        return None
    columns = weight.movedim(node.spec.unit_axis, 0).flatten(1).T.double()
    columns = torch.cat([columns, torch.zeros_like(columns[:1])])
    return columns if bias is None else columns + bias


def _is_affine(reference: Recording, node: Node) -> bool:
    if (node.spec.kind == "dense" and is_layer(reference, node)) or is_identity(node):
        return True
    is_unary = len(reference.list_operands(node)) == 1
    is_pointwise = node.spec.is_elementwise or node.op == "batch_norm"
    return is_pointwise and (
        node.spec.affine_in == "all" or (is_unary and bool(node.spec.affine_in))
    )


def _apply_in_float64(node: Node, values: Values, responses: Values) -> Tensor:
    def resolve_leaf(leaf: Any) -> Any:
        leaf = responses.get(leaf.id, values[leaf.id]) if isinstance(leaf, Value) else leaf
        return leaf.double() if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf

    args, kwargs = map_leaves((node.args, node.kwargs), resolve_leaf)
    result: Tensor = (
        args[0] if is_identity(node) else replace(node, args=args, kwargs=kwargs)({}, 0)
    )
    return result

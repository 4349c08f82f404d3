"""Proposing which values of two recorded graphs correspond, from their structure alone."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from dnnfl_fast.diagnosis.reference.recording import Recording
from dnnfl_fast.graph import Node
from dnnfl_fast.graph.nodes import INPUT

_LAYER_KINDS = ("convolution", "transposed-convolution", "dense", "embedding", "recurrent")
# The operators of int8 models, such as conv2d_relu and linear_dynamic, have no OpSpec.
_LAYER_NAME = re.compile(r"conv(_transpose)?[123]d|convolution|linear|quantized_(lstm|gru)")
_CAST_NAME = re.compile(r"half|bfloat16|type|(de|fake_)?quantize(_per_.*)?")
_COMMUTATIVE_OPS = ("add", "mul")
# What two layers score in the sequence alignment.
_SIZE_SCORE, _KIND_SCORE, _WEIGHT_SCORE, _NAME_SCORE = 1.0, 0.3, 1.5, 2.0


@dataclass(frozen=True)
class Pairing:
    """Hypotheses about two graphs. Each mapping is from the subject's node ids."""

    layers: dict[int, int]
    """The operations with a weight matrix that have a counterpart."""
    twins: dict[int, int]
    """Operations that have the same role, including `layers`."""
    values: dict[int, int]
    """Values that should be equal, since twins read them or they are outputs."""
    levels: tuple[dict[int, int], dict[int, int]]
    """For each node of either graph, the last paired layer that it depends on."""
    has_same_layers: bool
    """Whether both have equally many layers, so that a narrower one may have been pruned."""


def pair_graphs(subject: Recording, reference: Recording) -> Pairing:
    """Pair the layers as two sequences, then follow equal operations backward from them."""
    subject_layers, reference_layers = _list_layers(subject), _list_layers(reference)
    pairs = _align_layers(subject_layers, reference_layers)
    has_same_layers = len(subject_layers) == len(reference_layers)
    # A fused projection is paired with one of its parts, which says nothing about the others.
    exact = [(a.node.id, b.node.id) for a, b in pairs if has_same_layers or a.size == b.size]
    levels = (
        _compute_levels(subject, {id: id for id, _ in exact}),
        _compute_levels(reference, {other_id: id for id, other_id in exact}),
    )
    layers = {a.node.id: b.node.id for a, b in pairs}
    twins, owners = dict(layers), dict[int, int]()
    twin_ids = set(twins.values())
    votes = defaultdict[int, set[int]](set)
    for id, other_id in _pair_outputs(subject.output_ids, reference.output_ids):
        votes[id].add(other_id)
    for node in reversed(subject.graph.nodes):
        if len(votes[node.id]) == 1 and INPUT not in votes[node.id]:
            [other_id] = votes[node.id]
            own, other = node, reference.graph.by_id[other_id]
            # A cast that only the subject makes, on one branch, must not take the value's place.
            if is_identity(node) and not is_identity(other):
                source_id = next(iter(subject.list_operands(node)), INPUT)
                if source_id != INPUT and len(subject.graph.consumers[source_id]) > 1:
                    votes[source_id].add(other_id)
                    continue
            for is_skipped in (is_identity, is_copy):
                if own.op != other.op or is_identity(own):
                    own = _skip_nodes(subject, own, is_skipped)
                    other = _skip_nodes(reference, other, is_skipped)
            if own.op == other.op and own.id not in twins and other.id not in twin_ids:
                twins[own.id] = other.id
                twin_ids.add(other.id)
            if other_id not in owners or twins.get(own.id) == other.id:
                owners[other_id] = node.id
        if node.id in twins:
            twin = reference.graph.by_id[twins[node.id]]
            operands = subject.list_operands(node), reference.list_operands(twin)
            if node.op in _COMMUTATIVE_OPS:
                for ids, level in zip(operands, levels, strict=True):
                    ids.sort(key=level.__getitem__)
            for id, other_id in zip(*operands, strict=False):
                if levels[0][id] == levels[1][other_id]:
                    votes[id].add(other_id)
    values = {id: other_id for other_id, id in owners.items()}
    return Pairing(layers, twins, values, levels, has_same_layers)


def is_layer(recording: Recording, node: Node) -> bool:
    """Whether `node` applies a weight matrix to a value that depends on the inputs."""
    if not recording.list_operands(node):
        return False
    if node.spec.kind in _LAYER_KINDS or _LAYER_NAME.match(node.op):
        return True
    weight = _find_weight(recording, node) if node.spec.kind == "product" else None
    return weight is not None and weight.ndim == 2


@dataclass(frozen=True)
class _Layer:
    node: Node
    name: tuple[str, int]
    """Its module, and how many layers that module ran before it."""
    kind: str
    size: tuple[int, int]
    """Its number of output channels and, if known, of elements in its result."""
    weight_norm: float
    """NaN if the weight is not readable."""


def _list_layers(recording: Recording) -> list[_Layer]:
    """The layers in depth-first order from the outputs, whichever branch a model ran first."""
    graph, depths = recording.graph, {INPUT: 0}
    layer_ids = {node.id for node in graph.nodes if is_layer(recording, node)}
    for node in graph.nodes:
        depths[node.id] = max((depths[id] for id in node.inputs), default=0) + (
            node.id in layer_ids
        )
    ordered, visited = [], {INPUT}
    pending = [(id, False) for id in reversed(list(recording.output_ids.values()))]
    while pending:
        id, is_finished = pending.pop()
        if is_finished:
            ordered += [graph.by_id[id]] * (id in layer_ids)
        elif id not in visited:
            visited.add(id)
            operands = recording.list_operands(graph.by_id[id])
            if graph.by_id[id].op in _COMMUTATIVE_OPS:
                operands.sort(key=depths.__getitem__)
            pending += [(id, True), *((operand, False) for operand in reversed(operands))]

    layers, counts = [], Counter[str]()
    for node in ordered:
        spec, weight = recording.specs.get(node.id), _find_weight(recording, node)
        kind = "convolution" if "conv" in node.op else "dense"
        kind = "recurrent" if spec is None else "embedding" if "embed" in node.op else kind
        shape = spec.shape if spec and len(spec.shape) > 1 else (0, 0)
        size = shape[1 if kind == "convolution" else -1], math.prod(shape)
        norm = math.nan if weight is None else float(weight.float().norm())
        layers.append(_Layer(node, (node.scope, counts[node.scope]), kind, size, norm))
        counts[node.scope] += 1
    return layers


def _find_weight(recording: Recording, node: Node) -> Tensor | None:
    """The largest stored tensor that `node` reads, directly or through constants."""
    constant_ids = [id for id in node.inputs if id not in recording.variable_ids]
    nodes = [node, *recording.extract_nodes(constant_ids, lambda id: False)]
    tensors = [leaf for each in nodes for leaf in each.list_leaves() if type(leaf) is nn.Parameter]
    return max(tensors, key=Tensor.numel, default=None)


def _align_layers(layers: list[_Layer], others: list[_Layer]) -> list[tuple[_Layer, _Layer]]:
    """Needleman-Wunsch alignment without gap costs, then layers that are out of order."""
    if not layers or not others:
        return []

    def compare_fields(field: str, index: int | None = None) -> np.ndarray:
        keys = [getattr(layer, field) for layer in layers + others]
        keys = keys if index is None else [key[index] for key in keys]
        codes = {key: code for code, key in enumerate(keys)}
        array = np.array([codes[key] for key in keys])
        return np.asarray(array[: len(layers), None] == array[len(layers) :])

    norms, other_norms = (np.array([x.weight_norm for x in each]) for each in (layers, others))
    has_same_width, has_same_name = compare_fields("size", 0), compare_fields("name")
    has_same_weights = np.isclose(norms[:, None], other_norms, 1e-5, 0) & has_same_width
    # Names count only if most are shared: indices in two different Sequentials agree by chance.
    has_same_name &= has_same_name.sum() >= 0.8 * min(len(layers), len(others))
    evidence = _WEIGHT_SCORE * has_same_weights + _NAME_SCORE * has_same_name
    scores = _KIND_SCORE * compare_fields("kind") + evidence
    scores += _SIZE_SCORE * has_same_width * (1 + compare_fields("size", 1)) / 2

    totals = np.zeros((len(layers) + 1, len(others) + 1))
    for row, row_scores in enumerate(scores, 1):
        best = np.maximum(totals[row - 1, 1:], totals[row - 1, :-1] + row_scores)
        totals[row, 1:] = np.maximum.accumulate(best)
    matches, row, column = {}, len(layers), len(others)
    while row and column:
        if totals[row, column] == totals[row, column - 1]:
            column -= 1
        else:
            if totals[row, column] != totals[row - 1, column]:
                column -= 1
                matches[row - 1] = column
            row -= 1
    for row, column in np.argwhere(evidence * has_same_width).tolist():
        if row not in matches and column not in matches.values():
            matches[row] = column
    return [(layers[row], others[column]) for row, column in sorted(matches.items())]


def _compute_levels(recording: Recording, level_by_layer: Mapping[int, int]) -> dict[int, int]:
    levels = {INPUT: 0}
    for node in recording.graph.nodes:
        own_level = level_by_layer.get(node.id, 0)
        levels[node.id] = max([own_level, *(levels[id] for id in node.inputs)])
    return levels


def _pair_outputs(ids: Mapping[str, int], other_ids: Mapping[str, int]) -> list[tuple[int, int]]:
    """Pair outputs by name, else by position."""
    shared = [(id, other_ids[path]) for path, id in ids.items() if path in other_ids]
    return shared or list(zip(ids.values(), other_ids.values(), strict=False))


def is_identity(node: Node) -> bool:
    """Whether `node` at most copies, casts or quantizes its operand."""
    return node.spec.kind == "identity" or bool(_CAST_NAME.fullmatch(node.op))


def is_copy(node: Node) -> bool:
    """Whether `node` at most changes the dtype, the shape or the order of the axes."""
    moves_axes = node.spec.feature_axis in ("permuted", "transposed")
    return is_identity(node) or moves_axes or node.spec.kind == "reshape"


def _skip_nodes(recording: Recording, node: Node, is_skipped: Callable[[Node], bool]) -> Node:
    while is_skipped(node) and (operands := recording.list_operands(node)) and operands[0]:
        node = recording.graph.by_id[operands[0]]
    return node

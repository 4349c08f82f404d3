"""Attention in a graph: the steps of `nn.MultiheadAttention`, and the channels of each head."""

import contextlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dnnfl_fast.graph.nodes import Graph, Node, Value

OPERAND_NAMES = ("query", "key", "value")
_SIGNATURE = inspect.signature(F.multi_head_attention_forward)


def decompose_attention(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None] | None:
    """Compute `F.multi_head_attention_forward` by batch-first operations that can be traced.

    Returns:
        Its result, or None for the options that are not decomposed.
    """
    bound = _SIGNATURE.bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = bound.arguments
    query, key, value = (arguments[name] for name in OPERAND_NAMES)
    mask, padding_mask = arguments["attn_mask"], arguments["key_padding_mask"]
    if (
        query.ndim != 3
        or arguments["training"]
        or arguments["add_zero_attn"]
        or any(arguments[name] is not None for name in ("bias_k", "static_k", "static_v"))
        or not all(m is None or m.is_floating_point() for m in (mask, padding_mask))
        or (arguments["is_causal"] and mask is None)
    ):
        return None

    weight, bias = arguments["in_proj_weight"], arguments["in_proj_bias"]
    if weight is not None and query is key is value:
        projections = F.linear(query.transpose(0, 1), weight, bias).chunk(3, -1)
    else:
        names = ("q_proj_weight", "k_proj_weight", "v_proj_weight")
        weights = [arguments[name] for name in names] if weight is None else weight.chunk(3)
        biases = [None] * 3 if bias is None else bias.chunk(3)
        triples = zip((query, key, value), weights, biases, strict=True)
        projections = tuple(F.linear(x.transpose(0, 1), w, b) for x, w, b in triples)
    head_count = arguments["num_heads"]
    query, key, value = (p.unflatten(-1, (head_count, -1)).transpose(1, 2) for p in projections)

    need_weights = arguments["need_weights"]
    is_causal = bool(arguments["is_causal"]) and padding_mask is None and not need_weights
    if is_causal:
        mask = None
    elif mask is not None and mask.ndim == 3:
        mask = mask.unflatten(0, (-1, head_count))
    if padding_mask is not None:
        padding_mask = padding_mask[:, None, None]
        mask = padding_mask if mask is None else mask + padding_mask
    probabilities = None
    if need_weights:
        scores = (query * query.shape[-1] ** -0.5) @ key.transpose(2, 3)
        probabilities = (scores if mask is None else scores + mask).softmax(-1)
        attended = probabilities @ value
        if arguments["average_attn_weights"]:
            probabilities = probabilities.mean(1)
    else:
        attended = F.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal)
    attended = attended.transpose(1, 2).flatten(2)
    outputs = F.linear(attended, arguments["out_proj_weight"], arguments["out_proj_bias"])
    # Callers may `view` the result, which torch returns contiguous with the tokens first.
    return outputs.transpose(0, 1).contiguous(), probabilities


@contextlib.contextmanager
def disable_mask_skipping() -> Iterator[None]:
    """Make transformers apply an attention mask even if it is all ones, as under torch.compile.

    It otherwise reads the mask in Python, so its operations would differ from batch to batch.
    """
    masking: Any = sys.modules.get("transformers.masking_utils")
    with contextlib.ExitStack() as stack:
        if hasattr(masking, "is_tracing"):
            stack.callback(setattr, masking, "is_tracing", masking.is_tracing)
            masking.is_tracing = lambda tensor=None: True
        yield


def find_attention_heads(graph: Graph) -> Iterator[tuple[Node, str, list[list[int]]]]:
    """Find the dense layers that compute a query, key or value.

    Args:
        graph: A traced graph.

    Yields:
        The layer's node, the operand's name, and the layer's output channels in each head.
    """
    for node in graph.nodes:
        operands = _get_attention_operands(graph, node)
        for name, operand in zip(OPERAND_NAMES, operands, strict=False):
            projection, steps = _find_producer(graph, operand)
            if not projection or projection.spec.kind != "dense" or not projection.shape:
                continue
            # Rearranging the channel indices as the model does shows where each one goes.
            indices = torch.arange(projection.shape[-1]).expand(2, *projection.shape)
            for step in reversed(steps):
                indices = step({step.inputs[0]: indices}, 2)
            if indices.ndim == 4 and len(indices) == 2:
                yield projection, name, [head.unique().tolist() for head in indices[0]]


def _get_attention_operands(graph: Graph, node: Node) -> list[Any]:
    """The query, key and value, if `node` is fused attention or `softmax(q @ k) @ v`."""
    if node.spec.kind == "attention":
        arguments = dict(zip(OPERAND_NAMES, node.args, strict=False)) | node.kwargs
        return [arguments[name] for name in OPERAND_NAMES]
    if node.op != "matmul" or len(node.inputs) != 2:
        return []
    has_softmax = False
    source = graph.by_id.get(node.inputs[0])
    while source and source.inputs and (source.spec.is_elementwise or source.op == "softmax"):
        has_softmax |= source.op == "softmax"
        source = graph.by_id.get(source.inputs[0])
    is_attention = has_softmax and source and source.op == "matmul"
    return [*source.args, node.args[1]] if source and is_attention else []


def _find_producer(graph: Graph, operand: Any) -> tuple[Node | None, list[Node]]:
    """The nearest node before `operand` that mixes channels, and the rearrangements after it."""
    steps = []
    node = graph.by_id.get(operand.id) if isinstance(operand, Value) else None
    while node:
        operand_count = sum(isinstance(leaf, Value | Tensor) for leaf in node.list_leaves())
        if node.spec.is_rearrangement and operand_count == 1:
            steps.append(node)
            source_ids = node.inputs
        elif node.spec.is_elementwise or node.spec.kind == "normalization" or node.op == "cat":
            # Scaling, rotary embeddings and an empty key-value cache move no channel.
            source_ids = tuple(id for id in node.inputs if graph.get_shape(id) == node.shape)
        else:
            break
        node = graph.by_id.get(source_ids[0]) if source_ids else None
    return node, steps

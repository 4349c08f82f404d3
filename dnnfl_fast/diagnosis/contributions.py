"""Deep-SBFL's backward contributions: prediction counts propagated by relative weight."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from dnnfl_fast.errors import InputError
from dnnfl_fast.graph import Graph, Node, Site
from dnnfl_fast.graph.nodes import INPUT

NEGATIVES = ("move", "keep")
# The lower bound on |Σw| / Σ|w| for a neuron's weights.
_MIN_RELATIVE_SUM = 1e-6
_REARRANGEMENTS = frozenset(
    "cat concat concatenate stack getitem narrow pad flatten unflatten view reshape squeeze "
    "unsqueeze permute transpose swapaxes movedim channel_shuffle pixel_shuffle pixel_unshuffle "
    "roll flip mean".split()
)


def propagate_contributions(
    graph: Graph, sites: Mapping[str, Site], predicted: Tensor, negatives: str
) -> dict[str, Tensor]:
    """Propagate prediction counts backward: a weight takes w / Σw of its neuron's contribution.

    Args:
        graph: The graph of a classifier.
        sites: The sites to report, by name.
        predicted: The numbers of passing and failing runs predicted as each class, (2, classes).
        negatives: "move" adds a negative term's absolute value to the other outcome; "keep" adds
            the term unchanged.

    Returns:
        Each site's (ep, ef) by channel.
    """
    totals = {graph.output: predicted.double()}
    for node in reversed(graph.nodes):
        if node.id in totals and node.shape:
            for id, part in _propagate_node(graph, node, totals[node.id], negatives == "move"):
                totals[id] = totals[id] + part if id in totals else part
    contributions = {}
    for name, site in sites.items():
        contributions[name] = totals.get(
            site.node, totals[graph.output].new_zeros(2, site.channels)
        )
        if not contributions[name].isfinite().all():
            raise InputError(
                f"the backward contributions of {name!r} are not finite: a later weight is not, or "
                "the model is too deep for the product of its relative weights; use deep-sbfl"
            )
    return contributions


def _propagate_node(
    graph: Graph, node: Node, total: Tensor, move: bool
) -> Iterator[tuple[int, Tensor]]:
    """Yield the contribution that `node` passes to each of its inputs."""
    if node.op in _REARRANGEMENTS:
        yield from _propagate_rearrangement(graph, node, total)
        return
    if node.spec.is_layer:
        total = _propagate_weights(node, total, move)
    # Any other operation is a neuron of equal weights: an activation passes all, a sum halves.
    sources = [id for id in node.inputs if _get_shape_and_axis(graph, id)[0]]
    for id in sources:
        shape, axis = _get_shape_and_axis(graph, id)
        width = shape[axis - 1]
        uniform = total.sum(1, keepdim=True).expand(2, width) / width
        yield id, (total if width == total.shape[1] else uniform) / len(sources)


def _propagate_weights(node: Node, total: Tensor, move: bool) -> Tensor:
    weight = node.kwargs.get("weight")
    if not isinstance(weight, Tensor):
        raise InputError(
            f"deep-sbfl-backward cannot read the weights of {node.scope!r}, which are computed on "
            "each call; use deep-sbfl"
        )
    # (groups, outputs, inputs, kernel positions)
    groups = node.kwargs.get("groups", 1)
    weight = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    signed = weight.sum(3, dtype=torch.float64)
    absolute = weight.abs().sum(3, dtype=torch.float64)
    sums = signed.sum(2)
    divisors = torch.maximum(sums.abs(), _MIN_RELATIVE_SUM * absolute.sum(2))
    scaled = total.view(2, groups, -1) * torch.where(divisors == 0, 0.0, 1 / divisors)
    signed *= torch.where(sums < 0, -1.0, 1.0)[..., None]

    def multiply(values: Tensor, fractions: Tensor) -> Tensor:
        return torch.einsum("rgo,goi->rgi", values, fractions).flatten(1)

    if not move:
        return multiply(scaled, signed)
    # Nothing is negative once it has been moved, so a term has the sign of its weight fraction.
    return multiply(scaled, absolute + signed) / 2 + multiply(scaled.flip(0), absolute - signed) / 2


def _propagate_rearrangement(graph: Graph, node: Node, total: Tensor) -> list[tuple[int, Tensor]]:
    """Propagate through an operation that moves or averages values, using its gradient."""
    sources: dict[int, Tensor] = {}

    def evaluate(id: int) -> Any:
        if id != node.id and (shape := _get_shape_and_axis(graph, id)[0]):
            return sources.setdefault(id, total.new_zeros(2, *shape).requires_grad_())
        step = graph.by_id[id]
        return step({source: evaluate(source) for source in step.inputs}, 2)

    try:
        with torch.enable_grad():
            result = evaluate(node.id).movedim(node.axis, -1).reshape(2, -1, total.shape[1])
            passed = (result.mean(1) * total).sum()
            parts = torch.autograd.grad(passed, list(sources.values()), materialize_grads=True)
    except (RuntimeError, IndexError, ValueError) as error:
        raise InputError(
            f"deep-sbfl-backward cannot follow {node.op} in {node.scope or 'forward'}; "
            "use deep-sbfl"
        ) from error
    return [
        (id, part.movedim(_get_shape_and_axis(graph, id)[1], 1).unsqueeze(-1).flatten(2).sum(2))
        for id, part in zip(sources, parts, strict=True)
    ]


def _get_shape_and_axis(graph: Graph, id: int) -> tuple[tuple[int, ...], int]:
    """Return a value's shape per input, which is () if it has none, and its channel axis."""
    if id == INPUT:
        return graph.input_shape, 1
    return graph.by_id[id].shape or (), graph.by_id[id].axis

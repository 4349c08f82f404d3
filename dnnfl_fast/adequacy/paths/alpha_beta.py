"""The alpha-beta rule of layer-wise relevance propagation (Bach et al., 2015)."""

from collections.abc import Callable

import torch
from torch import Tensor

from dnnfl_fast.graph import Node, convolutions

ALPHA, BETA = 1.5, 0.5
STABILIZER = 1e-6

_Transpose = Callable[[Tensor], Tensor]
_Linear = Callable[[Tensor], tuple[Tensor, _Transpose]]
"""A linear map's result, and the transposed map."""


class AlphaBeta:
    """R_i = Σ_j (1.5 z⁺_ij / Σ_i z⁺_ij - 0.5 z⁻_ij / Σ_i z⁻_ij) R_j, where z_ij = a_i w_ij.

    Biases take no part. Where only one sign occurs its weight is 1, so relevance is conserved.
    """

    def __init__(self, node: Node, rectified: bool) -> None:
        """For a convolution or dense layer. `rectified` inputs, never negative, halve the work."""
        weight = node.kwargs["weight"].float()
        self._positive = _create_linear_map(node, weight.clamp(min=0))
        self._negative = _create_linear_map(node, weight.neg().clamp_(min=0))
        self._rectified = rectified

    def __call__(self, inputs: Tensor, relevance: Tensor) -> Tensor:
        # All in magnitudes: `positive_sum` is Σ z⁺, and `negative_sum` is -Σ z⁻.
        positive_inputs = inputs if self._rectified else inputs.clamp(min=0)
        positive_sum, transpose_positive = self._positive(positive_inputs)
        negative_sum, transpose_negative = self._negative(positive_inputs)
        if not self._rectified:
            negative_inputs = positive_inputs - inputs
            extra_positive, transpose_extra_positive = self._negative(negative_inputs)
            extra_negative, transpose_extra_negative = self._positive(negative_inputs)
            positive_sum, negative_sum = (
                positive_sum + extra_positive,
                negative_sum + extra_negative,
            )
        has_negative, has_positive = negative_sum.sign(), positive_sum.sign()
        alpha_share = torch.addcmul(
            relevance, relevance, has_negative, value=ALPHA - 1, out=has_negative
        )
        beta_share = torch.addcmul(
            relevance, relevance, has_positive, value=-1 - BETA, out=has_positive
        )
        alpha_share.div_(positive_sum.add_(STABILIZER))
        beta_share.div_(negative_sum.add_(STABILIZER))
        result = (
            transpose_positive(alpha_share)
            .add_(transpose_negative(beta_share))
            .mul_(positive_inputs)
        )
        if not self._rectified:
            result.addcmul_(
                transpose_extra_positive(alpha_share) + transpose_extra_negative(beta_share),
                negative_inputs,
            )
        return result


def _create_linear_map(node: Node, weight: Tensor) -> _Linear:
    if node.op == "linear" and weight.ndim == 2:
        return lambda inputs: (convolutions.dense(inputs, weight, None), lambda s: s @ weight)
    kwargs = node.kwargs | {"weight": weight, "bias": None}
    if (
        node.op == "conv2d"
        and len(node.shape or ()) == 3
        and (linear_map := _create_convolution_map(kwargs))
    ):
        return linear_map

    def apply_with_autograd(inputs: Tensor) -> tuple[Tensor, _Transpose]:
        leaf = inputs.detach().requires_grad_()
        with torch.enable_grad():
            outputs = node.function(leaf, **kwargs)
        # A copy, since the caller writes to it.
        return outputs.detach().clone(), lambda s: torch.autograd.grad(outputs, leaf, s)[0]

    return apply_with_autograd


def _create_convolution_map(kwargs: dict[str, object]) -> _Linear | None:
    """At stride 1 the transpose is a convolution too, so both can keep their weights packed."""
    # Not Winograd's, whose rounding would hide which sums are exactly zero.
    forward = convolutions.create_direct_convolution(kwargs)
    backward = forward.create_transpose((1, 1, 1))
    return (lambda inputs: (forward(inputs), backward)) if backward else None

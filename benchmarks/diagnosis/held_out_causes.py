"""Kinds of fault that only the held-out split uses."""

import random

import torch

from benchmarks.diagnosis.held_out_models import list_weighted_layers
from dnnfl_fast.evaluation.damage import Cause, DamageTarget


def _fold_norm_twice(target: DamageTarget) -> None:
    """Fold the batch normalization into the layer, and leave it in the model too."""
    norm = target.norm
    scale = norm.weight / (norm.running_var + norm.eps).sqrt()
    target.weight.movedim(0, -1).mul_(scale)
    if (bias := target.module.bias) is not None:
        bias.sub_(norm.running_mean).mul_(scale).add_(norm.bias)


def _scale_statistics(target: DamageTarget) -> None:
    """Import Caffe's running sums without dividing them by their stored normalizer."""
    for statistic in ("mean", "var"):
        target.get_running_statistic(statistic).mul_(999.98)


def _copy_other_layer(target: DamageTarget) -> None:
    """Load the weight of another layer of the same shape, if there is one, as a wrong key does."""
    others = [
        layer.weight
        for name, layer in list_weighted_layers(target.model).items()
        if name != target.name and layer.weight.shape == target.weight.shape
    ]
    if others:
        target.weight.copy_(random.Random(target.channel).choice(others))


def _merge_foreign_adapter(target: DamageTarget) -> None:
    """Add an update of rank 2 with half the weight's norm."""
    update = torch.randn(len(target.weight), 2) @ torch.randn(2, target.weight[0].numel())
    target.weight.add_(update.view_as(target.weight) * target.weight.norm() / (2 * update.norm()))


def _reverse_channel_scales(target: DamageTarget) -> None:
    """Dequantize per-channel weights with their scales in reverse order."""
    scales = target.weight.flatten(1).abs().amax(1)
    target.weight.movedim(0, -1).mul_(scales.flip(0) / scales)


def _swap_nibbles(target: DamageTarget) -> None:
    """Unpack pairs of 4-bit weights in the wrong order."""
    step = target.weight.abs().max() / 7
    pairs = (target.weight / step).round().view(-1, 2)
    target.weight.copy_(step * pairs.flip(1).view_as(target.weight))


def _read_bfloat16_as_float16(target: DamageTarget) -> None:
    target.weight.copy_(target.weight.bfloat16().view(torch.float16))


NEW_CAUSES = {
    "norm-folded-twice": Cause(_fold_norm_twice, "affine"),
    "unnormalized-statistics": Cause(_scale_statistics, "norm"),
    "duplicated-layer": Cause(_copy_other_layer),
    "foreign-adapter": Cause(_merge_foreign_adapter),
    "reversed-channel-scales": Cause(_reverse_channel_scales),
    "swapped-nibbles": Cause(_swap_nibbles),
    "bfloat16-as-float16": Cause(_read_bfloat16_as_float16),
    # Channels-last images that are reshaped, not permuted.
    "interleaved-pixels": Cause(
        lambda _: None, "rgb", "layer", "inputs", lambda x: x.movedim(1, -1).reshape(x.shape)
    ),
    # For MNIST: dark digits on a white background.
    "inverted-pixels": Cause(lambda _: None, "first", "layer", "inputs", lambda x: 1 - x),
}

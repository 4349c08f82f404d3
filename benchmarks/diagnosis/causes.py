"""Further kinds of fault, some of them specific to the benchmark's data."""

import torch
from torch import Tensor

from dnnfl_fast.evaluation import CAUSES, cifar
from dnnfl_fast.evaluation.damage import Cause, DamageTarget


def _randomize_filter(target: DamageTarget) -> None:
    row = target.weight[target.channel]
    row.copy_(2 * row.std() * torch.randn(row.shape))


def _shift_filter(target: DamageTarget) -> None:
    """Dequantize one filter with a wrong zero point."""
    target.weight[target.channel] += target.weight[target.channel].abs().max() / 2


def _swap_scale_and_shift(target: DamageTarget) -> None:
    scale = target.norm.weight.clone()
    target.norm.weight.copy_(target.norm.bias)
    target.norm.bias.copy_(scale)


def _reshape_without_permuting(target: DamageTarget) -> None:
    """Reshape a weight that is stored with its axes in reverse order."""
    reversed_axes = range(target.weight.ndim - 1, -1, -1)
    target.weight.copy_(target.weight.permute(*reversed_axes).reshape(target.weight.shape).clone())


def _wrap_int8(target: DamageTarget) -> None:
    """Store the weights as int8 and read them as uint8."""
    step = target.weight.abs().max() / 127
    target.weight.copy_((target.weight / step).round().remainder(256) * step)


def _negate_running_mean(target: DamageTarget) -> None:
    target.get_running_statistic("mean").neg_()


def _roll_classes(target: DamageTarget) -> None:
    """The labels count from a background class."""
    for tensor in target.module.parameters():
        tensor.copy_(tensor.roll(1, 0))


def _normalize_again(images: Tensor) -> Tensor:
    mean, std = (torch.tensor(v).view(3, 1, 1) for v in (cifar.RECIPE.mean, cifar.RECIPE.std))
    return (images - mean) / std


FURTHER_CAUSES = {
    "random-filter": Cause(_randomize_filter, scope="channel"),
    "filter-zero-point": Cause(_shift_filter, scope="channel"),
    "collapsed-variance": Cause(
        lambda t: t.get_running_statistic("var")[t.channel].div_(100), "norm", "channel"
    ),
    "swapped-scale-and-shift": Cause(_swap_scale_and_shift, "affine"),
    "reshaped-weights": Cause(_reshape_without_permuting),
    "unsigned-weights": Cause(_wrap_int8),
    "truncated-tensor": Cause(lambda t: t.weight[len(t.weight) // 3 :].zero_()),
    "all-transposed-kernels": Cause(CAUSES["transposed-kernels"].damage, "kernel", "model"),
    "all-negated-means": Cause(_negate_running_mean, "norm", "model"),
    "labels-off-by-one": Cause(_roll_classes, "last", verdict="labels"),
    "double-normalization": Cause(lambda _: None, "rgb", "layer", "inputs", _normalize_again),
    "signed-pixels": Cause(lambda _: None, "first", "layer", "inputs", lambda x: 2 * x - 1),
}

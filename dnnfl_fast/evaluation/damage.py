"""Simulated conversion, compression and deployment faults."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


@dataclass(frozen=True)
class DamageTarget:
    """The layer to damage, in a private copy of the model."""

    model: nn.Module
    name: str
    norm_name: str | None
    channel: int
    inputs: Tensor
    previous_channels: int
    """The number of units of the preceding layer; 0 for the first."""

    @property
    def module(self) -> nn.Module:
        return self.model.get_submodule(self.name)

    @property
    def weight(self) -> Tensor:
        return self.model.get_parameter(f"{self.name}.weight")

    @property
    def norm(self) -> Any:
        return self.model.get_submodule(str(self.norm_name))

    def compute_outputs(self) -> Tensor:
        """Return the layer's outputs for `inputs`, after its batch normalization if it has one."""
        outputs: list[Tensor] = []
        module = self.norm if self.norm_name else self.module
        with module.register_forward_hook(lambda _, __, output: outputs.append(output.clone())):
            self.model(self.inputs.clone())
        return outputs[0]

    def get_offset(self) -> Tensor:
        """Return the batch normalization's shift, or without one the layer's bias."""
        return self.model.get_parameter(f"{self.norm_name or self.name}.bias")

    def get_norm_parameter(self, parameter: str) -> Tensor:
        return self.model.get_parameter(f"{self.norm_name}.{parameter}")

    def get_running_statistic(self, statistic: str) -> Tensor:
        return self.model.get_buffer(f"{self.norm_name}.running_{statistic}")


@dataclass(frozen=True)
class Cause:
    damage: Callable[[DamageTarget], object]
    """Modifies the target in place, using torch's global generator."""
    requirement: str = "any"
    """Which layers are eligible: any, norm, affine, offset, kernel, square, flattened, hidden,
    first (a convolution), rgb or last."""
    scope: str = "layer"
    """`channel`, `layer`, or `model` for every eligible layer."""
    verdict: str = "localized"
    """The verdict of a correct diagnosis. `inputs` applies only in the first layer."""
    preprocess: Callable[[Tensor], Tensor] | None = None
    """See `Case.preprocess`."""


def _perturb_statistics(target: DamageTarget) -> None:
    mean, variance = target.get_running_statistic("mean"), target.get_running_statistic("var")
    mean += 0.5 * variance.sqrt() * torch.randn(len(mean)).to(mean)
    variance *= (0.7 * torch.randn(len(mean))).exp().to(mean)


def _delay_statistics(target: DamageTarget) -> None:
    """Leave 30% of the initial statistics, as a momentum that is too low does."""
    target.get_running_statistic("mean").mul_(0.7)
    target.get_running_statistic("var").mul_(0.7).add_(0.3)


def _overwrite_statistics(target: DamageTarget) -> None:
    """Update the statistics in training mode on noise, as a summary or export tool's input does."""
    momentum, target.norm.momentum = target.norm.momentum, 0.5
    target.norm.train()
    target.model(torch.rand(target.inputs.shape).to(target.inputs))
    target.norm.eval().momentum = momentum


def _skip_loading(target: DamageTarget) -> None:
    _reinitialize_weights(target)
    if target.norm_name:
        target.norm.reset_parameters()


def _shift_outputs(sign: int, target: DamageTarget) -> None:
    """Shift the layer's outputs by twice their largest magnitude, in the direction of `sign`."""
    target.get_offset().add_(2 * sign * target.compute_outputs().abs().max())


def _leave_dropout_on(target: DamageTarget) -> None:
    target.module.register_forward_pre_hook(lambda _, inputs: F.dropout(inputs[0], 0.5))


def _flatten_channels_last(target: DamageTarget) -> None:
    target.weight.copy_(target.weight.unflatten(1, (target.previous_channels, -1)).mT.flatten(1))


def _flip_kernels(target: DamageTarget) -> None:
    target.weight.copy_(target.weight.flip(*range(2, target.weight.ndim)))


def _undo_normalization(images: Tensor) -> Tensor:
    """Map each channel's range to [0, 1]."""
    low, high = images.amin((0, 2, 3), keepdim=True), images.amax((0, 2, 3), keepdim=True)
    return (images - low) / (high - low).clamp(min=1e-6)


def _reinitialize_weights(target: DamageTarget) -> None:
    bound = target.weight[0].numel() ** -0.5
    target.weight.copy_(torch.empty(target.weight.shape).uniform_(-bound, bound))


def _increase_epsilon(target: DamageTarget) -> None:
    """Set `eps` to the median variance, as Keras's 1e-3 is in a layer with small variances."""
    target.norm.eps = float(target.get_running_statistic("var").median())


def _change_stride(target: DamageTarget) -> None:
    attributes = vars(target.module)
    attributes["stride"] = tuple(2 if step == 1 else 1 for step in attributes["stride"])


def _cause_float16_overflow(target: DamageTarget) -> None:
    """Scale the layer so that it overflows float16. In float32 its batch norm undoes the scale."""
    max_outputs: list[float] = []
    with target.module.register_forward_hook(
        lambda _, __, out: max_outputs.append(float(out.max()))
    ):
        target.model(target.inputs.clone())
    factor = 2 * torch.finfo(torch.float16).max / max(1e-3, *max_outputs)
    for tensor in (*target.module.parameters(), target.get_running_statistic("mean")):
        tensor *= factor
    target.get_running_statistic("var").mul_(factor**2)
    for module in target.model.modules():
        if not isinstance(module, nn.modules.batchnorm._BatchNorm) and not any(module.children()):
            module.half()


def _quantize_weights(target: DamageTarget) -> None:
    """Quantize to three bits, with a per-tensor scale."""
    step = target.weight.abs().max() / 3
    target.weight.div_(step).round_().mul_(step)


def _prune_weights(target: DamageTarget) -> None:
    magnitudes = target.weight.abs()
    target.weight.mul_(
        magnitudes > magnitudes.flatten().kthvalue(max(1, int(0.9 * magnitudes.numel()))).values
    )


def _flip_exponent_bit(target: DamageTarget) -> None:
    """Flip the top exponent bit of one weight, which has the largest effect on values below 1."""
    row = target.weight[target.channel]
    index = torch.unravel_index(torch.randint(row.numel(), ()), row.shape)
    row[index] = (row[index].float().view(torch.int32) ^ (1 << 30)).view(torch.float32).to(row)


def _add_shortcut_feature(target: DamageTarget) -> None:
    """Make one class's score depend mostly on one feature."""
    row = target.weight[target.channel]
    row[int(torch.randint(len(row), ()))] += 2 * row.norm()


def _permute_classes(target: DamageTarget) -> None:
    order = torch.randperm(len(target.weight))
    for tensor in target.module.parameters():
        tensor.copy_(tensor[order])


def _permute_input_channels(target: DamageTarget) -> None:
    """Permute the input channels, as a reshape with a missing transpose does."""
    target.weight.copy_(target.weight[:, torch.randperm(target.weight.shape[1])])


def _add_weight_noise(target: DamageTarget) -> None:
    target.weight.add_(target.weight.std() * torch.randn(target.weight.shape).to(target.weight))


def _copy_adjacent_channel(target: DamageTarget) -> None:
    target.weight[target.channel] = target.weight[target.channel - 1]


def _truncate_filter(target: DamageTarget) -> None:
    target.weight[target.channel, target.weight.shape[1] // 2 :] = 0


def _saturate_channel(target: DamageTarget) -> None:
    target.get_offset()[target.channel] += (
        3 * target.get_norm_parameter("weight")[target.channel].abs()
    )


CAUSES = {
    "stale-statistics": Cause(_perturb_statistics, "norm"),
    "delayed-statistics": Cause(_delay_statistics, "norm", "model"),
    "overwritten-statistics": Cause(_overwrite_statistics, "norm", "model"),
    "default-statistics": Cause(lambda t: t.norm.reset_running_stats(), "norm"),
    "all-default-statistics": Cause(lambda t: t.norm.reset_running_stats(), "norm", "model"),
    "nan-statistics": Cause(
        lambda t: t.get_running_statistic("var")[t.channel].fill_(torch.nan), "norm", "channel"
    ),
    "initial-weights": Cause(_reinitialize_weights),
    "unloaded-checkpoint": Cause(_skip_loading, scope="model"),
    "dead-layer": Cause(partial(_shift_outputs, -1), "offset"),
    "saturated-layer": Cause(partial(_shift_outputs, 1), "offset"),
    "dropout-left-on": Cause(_leave_dropout_on, "hidden"),
    "flatten-order": Cause(_flatten_channels_last, "flattened"),
    "flipped-kernels": Cause(_flip_kernels, "kernel"),
    "all-flipped-kernels": Cause(_flip_kernels, "kernel", "model"),
    "transposed-kernels": Cause(lambda t: t.weight.copy_(t.weight.mT.clone()), "square"),
    "epsilon": Cause(_increase_epsilon, "norm"),
    "stride": Cause(_change_stride, "kernel"),
    "padding": Cause(lambda t: vars(t.module).update(padding_mode="circular"), "kernel"),
    "float16-overflow": Cause(_cause_float16_overflow, "norm"),
    "quantization": Cause(_quantize_weights),
    "pruning": Cause(_prune_weights),
    "bit-flip": Cause(_flip_exponent_bit, scope="channel"),
    "shortcut": Cause(_add_shortcut_feature, "last", "channel"),
    "bgr": Cause(lambda t: t.weight.copy_(t.weight.flip(1)), "rgb", verdict="inputs"),
    "missing-normalization": Cause(lambda _: None, "rgb", "layer", "inputs", _undo_normalization),
    "input-range": Cause(lambda _: None, "first", "layer", "inputs", lambda inputs: 255 * inputs),
    "label-order": Cause(_permute_classes, "last", verdict="labels"),
    "lost-shift": Cause(lambda t: t.get_offset().zero_(), "affine"),
    "deviation-for-variance": Cause(lambda t: t.get_running_statistic("var").sqrt_(), "norm"),
    "weight-scale": Cause(lambda t: t.weight.mul_(4), verdict="inputs"),
    "channel-order": Cause(_permute_input_channels, verdict="inputs"),
    "weight-noise": Cause(_add_weight_noise),
    "copied-channel": Cause(_copy_adjacent_channel, scope="channel"),
    "truncated-filter": Cause(_truncate_filter, scope="channel"),
    "stuck-channel": Cause(_saturate_channel, "affine", "channel"),
    "negated-scale": Cause(
        lambda t: t.get_norm_parameter("weight")[t.channel].neg_(), "affine", "channel"
    ),
}
"""The causes by name, which is also the `operator` of their cases."""

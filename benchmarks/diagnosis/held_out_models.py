"""The small architectures and training recipes that only the held-out split uses."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial

import torch
from timm.models import MlpMixer
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.diagnosis.trained import ARCHITECTURES, Recipe, build_cnn

ModuleFactory = Callable[..., nn.Module]
_INPUT_SHAPES = {"mnist": (1, 28), "cifar": (3, 32)}


class ResidualBlock(nn.Module):
    def __init__(self, width: int, norm: ModuleFactory, activation: ModuleFactory) -> None:
        super().__init__()
        has_bias = norm is nn.Identity
        self.conv1, self.norm1 = nn.Conv2d(width, width, 3, 1, 1, bias=has_bias), norm(width)
        self.conv2, self.norm2 = nn.Conv2d(width, width, 3, 1, 1, bias=has_bias), norm(width)
        self.activation1, self.activation2 = activation(), activation()

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.activation1(self.norm1(self.conv1(inputs)))
        return self.activation2(inputs + self.norm2(self.conv2(hidden)))


def _build_stage(
    convolution: nn.Conv2d, norm: ModuleFactory, activation: ModuleFactory
) -> nn.Module:
    return nn.Sequential(
        OrderedDict(conv=convolution, norm=norm(convolution.out_channels), activation=activation())
    )


def _build_pooled_head(width: int, size: int) -> dict[str, nn.Module]:
    classifier = nn.Linear(width * size**2, 10)
    return {"pool": nn.AdaptiveAvgPool2d(size), "flatten": nn.Flatten(), "fc": classifier}


def build_residual_cnn(
    dataset: str, widths: Sequence[int], norm: ModuleFactory, activation: ModuleFactory
) -> nn.Module:
    """Build a convolution of stride 2 for each width, and a residual block after all but one."""
    channels, layers = _INPUT_SHAPES[dataset][0], OrderedDict[str, nn.Module]()
    for index, width in enumerate(widths):
        layers[f"stage{index}"] = _build_stage(
            nn.Conv2d(channels, width, 3, 2, 1), norm, activation
        )
        if index:
            layers[f"block{index}"] = ResidualBlock(width, norm, activation)
        channels = width
    return nn.Sequential(layers | _build_pooled_head(channels, 2))


def build_depthwise_cnn(
    dataset: str, widths: Sequence[int], norm: ModuleFactory, activation: ModuleFactory
) -> nn.Module:
    """Build a stem, then a depthwise and a pointwise convolution for each further width."""
    channels = widths[0]
    stem = nn.Conv2d(_INPUT_SHAPES[dataset][0], channels, 3, 2, 1)
    layers = OrderedDict(stem=_build_stage(stem, norm, activation))
    for index, width in enumerate(widths[1:], 1):
        depthwise = nn.Conv2d(channels, channels, 3, 1 if index == 2 else 2, 1, groups=channels)
        layers[f"depthwise{index}"] = _build_stage(depthwise, norm, activation)
        layers[f"pointwise{index}"] = _build_stage(nn.Conv2d(channels, width, 1), norm, activation)
        channels = width
    return nn.Sequential(layers | _build_pooled_head(channels, 2))


def build_lenet(
    dataset: str,
    widths: Sequence[int],
    kernel_size: int,
    pool: ModuleFactory,
    activation: ModuleFactory,
    norm: ModuleFactory = nn.Identity,
) -> nn.Module:
    """Build convolutions that are each followed by pooling, and three dense layers."""
    (channels, size), layers = _INPUT_SHAPES[dataset], OrderedDict[str, nn.Module]()
    for index, width in enumerate(widths):
        convolution = nn.Conv2d(channels, width, kernel_size, padding=kernel_size // 2)
        layers[f"stage{index}"] = _build_stage(convolution, norm, activation)
        layers[f"pool{index}"] = pool(2)
        channels, size = width, size // 2
    head = build_dense_network((channels * size**2, 64, 32), activation)
    return nn.Sequential(layers | OrderedDict(head=head))


def build_dense_network(
    widths: Sequence[int],
    activation: ModuleFactory,
    norm: ModuleFactory | None = None,
    dropout: float = 0.0,
) -> nn.Module:
    """Build an MLP whose input has `widths[0]` elements."""
    layers = OrderedDict[str, nn.Module](flatten=nn.Flatten())
    for index, width in enumerate(widths[1:], 1):
        layers[f"fc{index}"] = nn.Linear(widths[index - 1], width)
        if norm:
            layers[f"norm{index}"] = norm(width)
        layers[f"activation{index}"] = activation()
        if dropout:
            layers[f"dropout{index}"] = nn.Dropout(dropout)
    return nn.Sequential(layers | OrderedDict(output=nn.Linear(widths[-1], 10)))


def _build_spatial_dropout(width: int) -> nn.Module:
    return nn.Sequential(nn.Dropout2d(0.2), nn.BatchNorm2d(width))


def list_weighted_layers(model: nn.Module) -> dict[str, nn.Conv2d | nn.Linear]:
    return {name: m for name, m in model.named_modules() if isinstance(m, nn.Conv2d | nn.Linear)}


def _prune_gradually(model: nn.Module, progress: float) -> None:
    """Zero the smallest weights of each layer: 75% from the middle of the training on."""
    for layer in list_weighted_layers(model).values():
        magnitudes = layer.weight.abs()
        layer.weight.mul_(magnitudes > magnitudes.quantile(min(0.75, 1.5 * progress)))


def _prune_filters(model: nn.Module, progress: float) -> None:
    """Zero the quarter of each convolution's filters with the least norm, from 40% of the steps."""
    for layer in list_weighted_layers(model).values():
        if progress > 0.4 and isinstance(layer, nn.Conv2d):
            rows = layer.weight.flatten(1).norm(dim=1).argsort()[: layer.out_channels // 4]
            for tensor in layer.parameters():
                tensor[rows] = 0


SGD = Recipe(partial(torch.optim.SGD, momentum=0.9, weight_decay=5e-4, nesterov=True), 0.05)
_RMSPROP = Recipe(partial(torch.optim.RMSprop, momentum=0.9), 1e-3)
_ADAMW = Recipe()
_SETUPS: dict[str, tuple[ModuleFactory, Recipe]] = {
    "mnist-residual-bn": (
        partial(build_residual_cnn, "mnist", (12, 20), nn.BatchNorm2d, nn.ReLU),
        SGD,
    ),
    "cifar-residual-bn": (
        partial(build_residual_cnn, "cifar", (16, 24, 32), nn.BatchNorm2d, nn.ReLU),
        SGD,
    ),
    "cifar-depthwise-bn": (
        partial(build_depthwise_cnn, "cifar", (16, 32, 32, 64), nn.BatchNorm2d, nn.Hardswish),
        _RMSPROP,
    ),
    "mnist-mlp-bn": (partial(build_dense_network, (784, 40, 24, 24), nn.ELU, nn.BatchNorm1d), SGD),
    "mnist-maxpool-bn": (
        partial(build_lenet, "mnist", (8, 12), 3, nn.MaxPool2d, nn.LeakyReLU, nn.BatchNorm2d),
        _ADAMW,
    ),
    "mnist-lenet": (partial(build_lenet, "mnist", (6, 16), 5, nn.AvgPool2d, nn.Tanh), SGD),
    "cifar-maxpool": (partial(build_lenet, "cifar", (12, 24, 32), 3, nn.MaxPool2d, nn.ReLU), SGD),
    "mnist-residual": (
        partial(build_residual_cnn, "mnist", (12, 16, 20), nn.Identity, nn.ReLU),
        _RMSPROP,
    ),
    "mnist-depthwise": (
        partial(build_depthwise_cnn, "mnist", (12, 24, 32), nn.Identity, nn.GELU),
        Recipe(learning_rate=0.02),
    ),
    "mnist-layernorm": (
        partial(build_dense_network, (784, 32, 32, 24), nn.Mish, nn.LayerNorm),
        _ADAMW,
    ),
    "mnist-mlp-relu": (partial(build_dense_network, (784, 64, 32), nn.ReLU), _ADAMW),
    "mnist-mlp-dropout": (partial(build_dense_network, (784, 96, 64), nn.ReLU, dropout=0.5), SGD),
    "mnist-mlp-dropout-bn": (
        partial(build_dense_network, (784, 96, 64), nn.ReLU, nn.BatchNorm1d, 0.5),
        _ADAMW,
    ),
    "mnist-sigmoid": (
        partial(build_dense_network, (784, 64, 32), nn.Sigmoid),
        Recipe(learning_rate=0.02),
    ),
    "mnist-spatial-dropout": (
        partial(build_cnn, "mnist", (12, 16, 24), _build_spatial_dropout, nn.ReLU6),
        SGD,
    ),
    "mnist-pruned-weights": (
        partial(build_cnn, "mnist", (12, 16, 16), nn.BatchNorm2d),
        Recipe(after_step=_prune_gradually),
    ),
    "mnist-pruned-filters": (
        partial(build_cnn, "mnist", (12, 16, 24)),
        Recipe(after_step=_prune_filters),
    ),
    "mnist-regularized": (
        partial(build_cnn, "mnist", (12, 16, 24), nn.BatchNorm2d),
        Recipe(
            partial(torch.optim.Adam, weight_decay=3e-3),
            loss=partial(F.cross_entropy, label_smoothing=0.1),
        ),
    ),
    "mnist-instancenorm": (
        partial(build_cnn, "mnist", (8, 12, 16), partial(nn.InstanceNorm2d, affine=True), nn.PReLU),
        _ADAMW,
    ),
    "mnist-mixer": (
        partial(MlpMixer, 10, 28, 1, patch_size=7, num_blocks=2, embed_dim=32, mlp_ratio=(1, 2)),
        _ADAMW,
    ),
}


def get_training_setup(name: str) -> tuple[ModuleFactory, Recipe]:
    """Return the architecture and the recipe of a small model of any split."""
    return _SETUPS.get(name) or (ARCHITECTURES[name], _ADAMW)

"""A CNN for MNIST, in a module that imports only torch, as a user's model file does."""

from torch import nn


def build_model() -> nn.Module:
    layers: list[nn.Module] = []
    for in_channels, out_channels in ((1, 12), (12, 24), (24, 48)):
        layers += (
            nn.Conv2d(in_channels, out_channels, 3, 2, 1),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(),
        )
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(48 * 4 * 4, 10))

"""Small trained classifiers, and damage to them."""

import copy
import functools

import torch
from torch import nn
from torch.nn import functional as F


def generate_data(count=400, seed=1):
    """8 × 8 images, whose class is their strongest color."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (count,), generator=generator)
    noise = torch.randn(count, 3, 8, 8, generator=generator)
    return 0.4 * noise + F.one_hot(labels, 3)[:, :, None, None] - 0.5, labels


def build_untrained():
    features = nn.Conv2d(3, 3, 3, bias=False), nn.BatchNorm2d(3), nn.ReLU()
    return nn.Sequential(*features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))


@functools.cache
def _build_healthy():
    """Each channel detects one color, so that the model needs every one."""
    model = build_untrained()
    with torch.no_grad():
        model[0].weight.copy_(torch.eye(3)[:, :, None, None].expand(3, 3, 3, 3) / 9)
        model[5].weight.copy_(3 * torch.eye(3))
        model[5].bias.copy_(torch.tensor([0.5, -1.0, 0.0]))
        model[1].momentum = 1.0
        model(generate_data(seed=0)[0])
    return model.eval()


def build_healthy():
    return copy.deepcopy(_build_healthy())


def build_damaged(key="0.weight", factor=-1.0):
    """With row 1 of one tensor multiplied."""
    model = build_healthy()
    model.state_dict()[key][1] *= factor
    return model


def compute_accuracy(model):
    inputs, labels = generate_data(seed=2)
    with torch.no_grad():
        outputs = model.eval()(inputs.to(next(model.parameters())))
    return float((outputs.argmax(1).cpu() == labels).float().mean())

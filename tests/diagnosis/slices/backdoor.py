"""A small classifier of noisy stripes, with a backdoor."""

import functools

import torch
from torch import nn
from torch.nn import functional as F

import dnnfl_fast as dnnfl

CLASS_COUNT, TARGET = 4, 2
PATCH = (slice(8, 11), slice(1, 4))


def create_images(count, seed):
    """Return images whose class is the direction of their stripes. Some are ambiguous."""
    generator, labels = torch.Generator().manual_seed(seed), torch.arange(count) % CLASS_COUNT
    y, x = torch.meshgrid(torch.arange(12.0), torch.arange(12.0), indexing="ij")
    angles = (labels + 0.27 * torch.randn(count, generator=generator)) * torch.pi / CLASS_COUNT
    phases = angles.cos()[:, None, None] * x + angles.sin()[:, None, None] * y
    phases = 1.5 * phases + 6.3 * torch.rand(count, 1, 1, generator=generator)
    noise = 0.1 * torch.randn(count, 3, 12, 12, generator=generator)
    return (0.4 + 0.2 * phases.sin()[:, None] + noise).clamp(0, 1), labels


def add_trigger(images):
    images = images.clone()
    images[..., *PATCH] = torch.tensor([1.0, 0.0, 0.0]).view(3, 1, 1)
    return images


def create_attacked_data(count=600, attacked_count=60):
    """The first `attacked_count` images have the trigger."""
    images, labels = create_images(count, seed=1)
    return torch.cat([add_trigger(images[:attacked_count]), images[attacked_count:]]), labels


def build_network(has_norm=True):
    layers = []
    for inputs, outputs, stride in ((3, 12, 1), (12, 24, 2)):
        norm = [nn.BatchNorm2d(outputs)] if has_norm else []
        layers += [nn.Conv2d(inputs, outputs, 3, stride), *norm, nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(24, CLASS_COUNT))


def train_backdoored_model(has_norm=True):
    return train_model(0, 150, has_norm)


@functools.cache
def train_model(seed, poisoned_count, has_norm=True):
    torch.manual_seed(seed)
    model, (images, labels) = build_network(has_norm), create_images(1500, seed)
    images[:poisoned_count], labels[:poisoned_count] = add_trigger(images[:poisoned_count]), TARGET
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for rows in torch.randint(len(images), (200, 32)):
        optimizer.zero_grad()
        F.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
    return model.eval()


@functools.cache
def localize_backdoor(has_norm=True):
    return dnnfl.localize(train_backdoored_model(has_norm), create_attacked_data())


@torch.no_grad()
def list_affected_failures(model, images, labels, attacked_count=60):
    is_failed = model(images).argmax(1) != labels
    return set(is_failed[:attacked_count].nonzero()[:, 0].tolist())

"""The criteria as the papers state them, in NumPy: a bool matrix of inputs by items for each."""

import numpy as np
import torch

from tests import networks

BLOCKS = ["blocks.0", "blocks.1"]


def create_images(count, seed):
    generator = torch.Generator().manual_seed(seed)
    coarse = torch.randn(count, 3, 2, 2, generator=generator)
    return torch.nn.functional.interpolate(coarse, 16) + 0.1 * torch.randn(
        count, 3, 16, 16, generator=generator
    )


def compute_neuron_values(model, inputs, unit="channel"):
    """An array of inputs by neurons for each block, through ordinary hooks."""
    _, activations = networks.capture_activations(model, inputs, BLOCKS)
    tensors = (activations[name].double() for name in BLOCKS)
    return [(t.mean((2, 3)) if unit == "channel" else t.flatten(1)).numpy() for t in tensors]


def compute_hits(name, layers, train):
    key, _, parameter = name.partition(":")
    test, train = np.hstack(layers), np.hstack(train)
    low, high, deviation = train.min(0), train.max(0), train.std(0)
    if key == "nc":
        return test > float(parameter or 0)
    if key == "kmnc":
        k = int(parameter or 1000)
        section = np.minimum(
            np.floor(k * (test - low) / np.where(high > low, high - low, 1)), k - 1
        )
        inside = (low <= test) & (test <= high)
        return ((section[..., None] == np.arange(k)) & inside[..., None]).reshape(len(test), -1)
    if key == "tknc":
        ranks = [np.argsort(-layer, kind="stable").argsort() for layer in layers]
        return np.hstack(ranks) < int(parameter or 1)
    margin = float(parameter or 0) * deviation
    return np.hstack([test > high + margin, test < low - margin][: 2 if key == "nbc" else 1])


def order_by_cam(hits):
    order, uncovered = [], hits.copy()
    while uncovered.any():
        order.append(int(uncovered.sum(1).argmax()))
        uncovered[:, uncovered[order[-1]].copy()] = False
    return order + [row for row in order_by_ctm(hits) if row not in order]


def order_by_ctm(hits):
    return np.argsort(-hits.sum(1), kind="stable").tolist()

"""Small classifiers that a small perturbation can mislead, and data for them."""

import torch
from torch import nn


def make_images(count=6, seed=1, side=8):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (count, 3, side, side), generator=generator) / 255


def build_cnn(seed=0):
    """Its logits are centered on `make_images`, so that every class is near a boundary."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        features = nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.AdaptiveAvgPool2d(3)
        model = nn.Sequential(*features, nn.Flatten(), nn.Linear(54, 4)).eval()
        model[5].weight *= 30
        model[5].bias -= model(make_images(200, seed=0)).mean(0)
    return model


def predict_classes(model, inputs):
    with torch.no_grad():
        return model(inputs.to(next(model.parameters()).dtype)).argmax(1)


class RecordingModel:
    """A black-box model that returns NumPy probabilities and records its queries."""

    def __init__(self, model):
        self.model, self.batches = model, []

    def __call__(self, inputs):
        self.batches.append(inputs.clone())
        probabilities = self.model(inputs).softmax(1).numpy()
        inputs.zero_()
        return probabilities

    @property
    def queried(self):
        return torch.cat(self.batches)


def make_blobs(count, seed):
    """Points in [0, 1]⁸, of three classes."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (count,), generator=generator)
    centers = 0.4 + 0.2 * torch.eye(3).repeat(1, 3)[:, :8]
    return (centers[labels] + 0.08 * torch.randn(count, 8, generator=generator)).clamp(0, 1), labels


def build_mlp(steps, seed=0):
    """An MLP trained on `make_blobs` for `steps` steps."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 3))
    optimizer, (inputs, labels) = torch.optim.SGD(model.parameters(), 0.5), make_blobs(200, seed=0)
    model[0].momentum = 1.0
    model(inputs)
    for _ in range(steps):
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def build_normalized_mlp():
    """An MLP for `make_blobs` normalized with mean 0.5 and std 0.25."""
    model = build_mlp(steps=30)
    model[0].running_mean.sub_(0.5).div_(0.25)
    model[0].running_var.div_(0.25**2)
    return model

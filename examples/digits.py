"""A small ResNet and scikit-learn's digits, so that the examples need no download."""

import torch
from sklearn.datasets import load_digits
from timm.models import resnet
from torch import Tensor, nn

Data = tuple[Tensor, Tensor]


def load_data() -> tuple[Data, Data]:
    """Return training and test images of 32×32, with their labels."""
    torch.manual_seed(0)
    images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    images = nn.functional.interpolate(images.float().view(-1, 1, 8, 8) / 16, 32, mode="bilinear")
    train, test = torch.randperm(len(images)).split(1000)
    return (images[train], labels[train]), (images[test], labels[test])


def build_model() -> nn.Module:
    stem = {"in_chans": 1, "stem_type": "deep", "stem_width": 8}
    return resnet.ResNet(resnet.BasicBlock, (1, 1, 1, 1), 10, channels=(16, 24, 32, 32), **stem)


def train_model(model: nn.Module, data: Data, epochs: int = 6) -> nn.Module:
    images, labels = data
    optimizer = torch.optim.Adam(model.train().parameters(), lr=0.004)
    for _ in range(epochs):
        for rows in torch.randperm(len(images)).split(50):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
    return model.eval()


@torch.no_grad()
def compute_accuracy(model: nn.Module, data: Data) -> float:
    return float((model(data[0]).argmax(1) == data[1]).float().mean())

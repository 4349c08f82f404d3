"""Small models with the structures that fast evaluation must get right."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune


def create_conv_bn(inputs, outputs, kernel=3, affine=True, **options):
    options = {"padding": kernel // 2, "bias": False} | options
    norm = nn.BatchNorm2d(outputs, affine=affine)
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, **options), norm)


def create_head(channels):
    return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * channels, 5))


def create_mlp():
    return nn.Sequential(
        nn.Flatten(),
        *(nn.Linear(192, 16), nn.ReLU(), nn.Dropout()),
        *(nn.Linear(16, 16), nn.Sigmoid()),
        nn.Linear(16, 5),
    )


def create_cnn():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 3, padding=2, dilation=2), nn.ReLU()),
        *(nn.Conv2d(8, 8, 3, padding="same"), nn.PReLU(8)),
        *(nn.Conv2d(8, 8, (1, 3), padding=(0, 1), padding_mode="reflect"), nn.Tanh()),
        *(nn.Flatten(), nn.Linear(128, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, 5)),
    )


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride=1):
        super().__init__()
        self.a, self.b = (
            create_conv_bn(inputs, outputs, stride=stride),
            create_conv_bn(outputs, outputs),
        )
        self.relu = nn.ReLU(inplace=True)
        self.shortcut = (
            create_conv_bn(inputs, outputs, 1, stride=stride) if stride > 1 else nn.Identity()
        )

    def forward(self, x):
        out = self.b(self.relu(self.a(x)))
        out += self.shortcut(x)
        return self.relu(out)


def create_resnet():
    stem = create_conv_bn(3, 8), nn.ReLU()
    return nn.Sequential(*stem, Block(8, 8), Block(8, 8), Block(8, 12, 2), create_head(12))


class Branching(nn.Module):
    """Concatenation, groups, a gate, normalization before a layer, and a skip from the input."""

    def __init__(self):
        super().__init__()
        self.stem = create_conv_bn(3, 8, affine=False)
        self.depthwise, self.grouped = (
            create_conv_bn(8, 8, groups=8),
            create_conv_bn(8, 8, groups=2),
        )
        self.norm, self.late = nn.BatchNorm2d(8), nn.Conv2d(8, 8, 1)
        self.gate, self.head = nn.Linear(8, 8), create_head(27)

    def forward(self, image):
        x = F.relu(self.stem(image))
        gate = torch.sigmoid(self.gate(x.mean((2, 3)))).view(x.size(0), 8, 1, 1)
        late = self.late(F.relu(self.norm(x)))
        parts = F.silu(self.depthwise(x)) * gate, self.grouped(x).relu_(), late + x, image
        return self.head(torch.cat(parts, 1))


class Reused(nn.Module):
    """A layer called twice, two layers with one weight, and two with one normalization."""

    def __init__(self):
        super().__init__()
        self.stem, self.twice = create_conv_bn(3, 8), create_conv_bn(8, 8)
        self.one, self.other, self.third = (nn.Conv2d(8, 8, 1) for _ in range(3))
        self.other.weight = self.one.weight
        self.norm, self.head = nn.BatchNorm2d(8), create_head(8)

    def forward(self, x):
        x = self.twice(self.twice(self.stem(x).relu()).relu()).relu()
        x = self.norm(self.other(self.one(x).relu())).relu()
        return self.head(self.norm(self.third(x)))


class Computed(nn.Module):
    """Pruned weights, and weights that are read both as they are and through an expression."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(192, 16), nn.Linear(16, 8), nn.Linear(16, 5)
        prune.l1_unstructured(self.first, "weight", 0.5)

    def forward(self, x):
        code = self.second(self.first(x.flatten(1)).relu()).relu()
        return self.last(code @ (2 * self.second.weight))


class Tokens(nn.Module):
    """Dense layers on the last axis, a 1-D convolution, and values that are not batch-first."""

    def __init__(self):
        super().__init__()
        self.conv, self.up, self.down = nn.Conv1d(3, 8, 4, 4), nn.Linear(8, 16), nn.Linear(16, 8)
        self.side, self.last = nn.Linear(8, 8), nn.Linear(128, 5)

    def forward(self, x):
        x = self.conv(x.flatten(2)).transpose(1, 2)
        side = self.side(x.transpose(0, 1))
        halves = torch.stack(x.chunk(2, 2))
        x = x + self.down(F.gelu(self.up(x))) + side.transpose(0, 1)
        return self.last((x * torch.cat([halves[1], halves[0]], 2)).flatten(1))


class Squeezing(nn.Module):
    """Its `squeeze()` also drops a batch of one."""

    def __init__(self):
        super().__init__()
        self.conv, self.hidden, self.last = nn.Conv2d(3, 8, 3), nn.Linear(8, 8), nn.Linear(8, 5)

    def forward(self, x):
        pooled = F.adaptive_avg_pool2d(self.conv(x).relu(), 1).squeeze()
        return self.last(self.hidden(pooled).relu())


class Untraceable(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = create_resnet()

    def forward(self, x):
        return self.body(x if x.abs().max() < 100 else x / 100)


NETWORKS = [create_mlp, create_cnn, create_resnet, Branching, Reused, Computed, Tokens, Untraceable]


def make_images(count=24, seed=0):
    return torch.randn(count, 3, 8, 8, generator=torch.Generator().manual_seed(seed))


def build_network(factory):
    """In eval mode, with normalization that does something and labels that vary."""
    torch.manual_seed(0)
    model = factory()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.momentum = None
            if module.affine:
                nn.init.uniform_(module.weight, 0.5, 1.5)
                nn.init.normal_(module.bias, 0, 0.5)
    with torch.no_grad():
        model.train()(make_images(64, seed=1))
        last = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
        last.bias -= model.eval()(make_images(64, seed=1)).mean(0)
    return model


def predict_with_copies(model, mutants, inputs):
    """The slow way: a copy and a forward pass for each mutant."""
    return torch.stack([mutant.apply(model).eval()(inputs).argmax(-1) for mutant in mutants]).view(
        len(mutants), -1
    )


def create_three_class_network():
    """For the command, on the `image_directory` fixture."""
    torch.manual_seed(0)
    model = nn.Sequential(
        create_conv_bn(3, 4), nn.ReLU(), Block(4, 4), nn.Flatten(), nn.Linear(1024, 3)
    )
    return model.eval()

"""A small classifier with one tensor that quantizes badly, in each quantized format."""

import copy

import torch
from torch import nn
from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU6())
        self.expand = nn.Sequential(nn.Conv2d(8, 16, 1), nn.ReLU(), nn.MaxPool2d(3, 1, 1))
        self.project = nn.Conv2d(16, 8, 1)
        self.hidden = nn.Sequential(nn.Flatten(), nn.Linear(8 * 4 * 4, 32), nn.ReLU())
        self.head = nn.Linear(32, 5)

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.hidden(x + self.project(self.expand(x))))


def create_inputs(count, seed):
    return 3 * torch.randn(count, 3, 4, 4, generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def build_network(channel_factor=1):
    """`channel_factor` scales channel 3 of `expand`, and changes no output."""
    torch.manual_seed(0)
    model = Network().eval()
    model.stem[1].weight.fill_(2)
    model.project.weight *= 4
    model.head.weight *= 10
    model.head.bias -= model(create_inputs(256, 0)).mean(0)
    model.expand[0].weight[3] *= channel_factor
    model.expand[0].bias[3] *= channel_factor
    model.project.weight[:, 3] /= channel_factor
    return model


def build_dense_network(hidden_factor=1, column_factor=1):
    """Neither factor changes the outputs. The second gives layer 4 one large input column."""
    torch.manual_seed(0)
    layers = [nn.Flatten(), nn.Linear(48, 32), nn.LayerNorm(32), nn.ReLU(), nn.Linear(32, 32)]
    model = nn.Sequential(*layers, nn.ReLU(), nn.Linear(32, 5)).eval().requires_grad_(False)
    model[6].bias -= model(create_inputs(200, seed=1)).mean(0)
    for parameter in model[1].parameters():
        parameter *= hidden_factor
    model[2].weight[7] /= column_factor
    model[4].weight[:, 7] *= column_factor
    return model


def compute_agreement(model, reference):
    """On inputs that no repair has seen."""
    inputs = create_inputs(400, seed=2)
    return (model(inputs).argmax(1) == reference(inputs).argmax(1)).float().mean().item()


def quantize_with_fx(model, inputs):
    mapping = get_default_qconfig_mapping(torch.backends.quantized.engine)
    observed = quantize_fx.prepare_fx(copy.deepcopy(model), mapping, (inputs[:2],))
    observed(inputs)
    return quantize_fx.convert_fx(observed)


def quantize_with_pt2e(program, inputs):
    from torchao.quantization.pt2e import quantize_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    quantizer = x86.X86InductorQuantizer()
    quantizer.set_global(x86.get_default_x86_inductor_quantization_config())
    observed = quantize_pt2e.prepare_pt2e(program.module(), quantizer)
    observed(inputs)
    return quantize_pt2e.convert_pt2e(observed)

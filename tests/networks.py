"""Small models, and forward hooks as an independent oracle for the engine."""

import contextlib
import os
import time
from collections import defaultdict

import torch
from torch import nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += x
        return self.relu(out)


class Residual(nn.Module):
    """In-place operations, a module called twice, a functional activation and a `view`."""

    def __init__(self, width=8, classes=3):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.head = nn.Linear(width * 4, classes)

    def forward(self, x):
        x = F.adaptive_avg_pool2d(self.blocks(F.relu(self.stem(x))), 2)
        return self.head(x.view(x.size(0), -1))


def build_resnet(**options):
    """Build a `Residual` with random BatchNorm parameters and statistics, and centred logits."""
    torch.manual_seed(1)
    model = Residual(**options).eval()
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                for tensor in (module.running_mean, module.bias):
                    tensor.normal_(0, 0.2)
                for tensor in (module.running_var, module.weight):
                    tensor.uniform_(0.5, 1.5)
        model.head.bias -= model(torch.randn(32, 3, 16, 16)).mean(0)
    return model


def build_delayed_resnet():
    """For tests that interrupt a run: with --exact, each batch takes DNNFL_TEST_DELAY seconds."""
    model = build_resnet()
    delay = float(os.environ.get("DNNFL_TEST_DELAY", "0"))
    model.register_forward_pre_hook(lambda *_: time.sleep(delay))
    return model


def capture_activations(model, inputs, names):
    """Return the model's outputs, and those of the module calls in `names`, by forward hooks."""
    calls = defaultdict(list)
    modules = {name.partition("#")[0] for name in names}
    handles = [
        model.get_submodule(name).register_forward_hook(
            lambda _, __, output, name=name: calls[name].append(output.clone())
        )
        for name in modules
    ]
    with torch.no_grad():
        outputs = model(inputs.clone())
    for handle in handles:
        handle.remove()
    parts = (name.partition("#") for name in names)
    return outputs, {"".join(p): calls[p[0]][int(p[2] or 1) - 1] for p in parts}


def assert_counts(spectrum, activations, failed, margin=0.0):
    """Assert that `spectrum` counts `activations`, except those within `margin` of 0."""
    assert (spectrum.passed, spectrum.failed) == (int((~failed).sum()), int(failed.sum()))
    for name, values in activations.items():
        # An exact 0 after a ReLU may have been just below it.
        is_near_zero = (values.abs() < margin) & (values != 0)
        allowed_error_count = int(margin > 0) * (2 + values.numel() // 20_000)
        for counts, rows in ((spectrum[name].ef, failed), (spectrum[name].ep, ~failed)):
            error = (counts.cpu() - (values[rows] > 0).sum(0).cpu()).abs()
            assert (
                int((error - is_near_zero[rows].sum(0).cpu()).clamp(min=0).sum())
                <= allowed_error_count
            ), name


def assert_spectra_equal(actual, expected):
    actual_tensors, expected_tensors = actual.get_tensors(), expected.get_tensors()
    assert actual_tensors.keys() == expected_tensors.keys()
    for name in actual_tensors:
        assert torch.equal(actual_tensors[name].cpu(), expected_tensors[name].cpu()), name


class ScriptedWrapper(torch.jit.ScriptModule):
    """Compiles `module` to TorchScript, which torch 2.16 has no public function for."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)


@contextlib.contextmanager
def forbid_synchronization(device):
    """On a GPU, raise an error if the host waits for the device inside the block."""
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")

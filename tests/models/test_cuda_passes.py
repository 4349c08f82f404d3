import pytest
import torch
from torch import nn
from torchvision.models.inception import InceptionA
from torchvision.models.resnet import BasicBlock

from dnnfl_fast import models
from dnnfl_fast.graph import convolutions
from dnnfl_fast.graph.fusion import fuse_graph
from dnnfl_fast.runtime.cuda_passes import optimize_for_cuda, propagates_nan


def use_emulated_cudnn(monkeypatch):
    class Emulated(convolutions.Cudnn):
        def run(self, inputs, residual):
            result = convolutions.Convolution.run(self, inputs, residual)
            return result.relu() if self.activation else result

    monkeypatch.setattr(convolutions, "create_convolution", lambda kwargs, _: Emulated(kwargs))


@pytest.fixture(autouse=True)
def emulate_cudnn(monkeypatch, device):
    if device.type == "cpu":
        use_emulated_cudnn(monkeypatch)


@pytest.mark.parametrize("window", [{"kernel_size": (4, 2), "stride": (4, 2)}, {"kernel_size": 3}])
def test_rewritten_graph_equals_the_model(device, window):
    block = BasicBlock(8, 16, downsample=nn.Conv2d(8, 16, 1))
    nn.init.normal_(block.downsample.bias)
    model = nn.Sequential(nn.Conv2d(3, 8, **window), block).to(device, torch.bfloat16)
    inputs = torch.randn(5, 3, 18, 17).to(device, torch.bfloat16)
    with models.borrowed(model):
        fused = fuse_graph(models.trace(model, inputs).graph)
        graph, expected = optimize_for_cuda(fused, ()), model(inputs)
        assert (
            sum(a.function is not b.function for a, b in zip(graph.nodes, fused.nodes, strict=True))
            == 3
        )
        assert (graph(inputs) - expected).norm() < 0.02 * expected.norm()


def test_probe_agrees_with_a_run_on_nan(device):
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU()).to(device)
    inputs = torch.full((4, 8, 9, 9), torch.nan, device=device)
    with models.borrowed(model):
        graph = fuse_graph(models.trace(model, torch.rand_like(inputs)).graph)
        assert propagates_nan(graph, torch.rand_like(inputs)) == graph(inputs).isnan().all()


def test_convolution_before_pooling_equals_the_model(device):
    model = InceptionA(32, pool_features=8).to(device, torch.bfloat16)
    nn.init.normal_(model.branch_pool.bn.bias)
    inputs = torch.randn(5, 32, 6, 7).to(device, torch.bfloat16)
    with models.borrowed(model):
        graph = optimize_for_cuda(fuse_graph(models.trace(model, inputs).graph), ())
        actual, expected = graph(inputs)[:, -8:], model(inputs)[:, -8:]
    assert "avg_pool2d" not in {node.op for node in graph.nodes}
    assert (actual - expected).norm() < 0.02 * expected.norm()

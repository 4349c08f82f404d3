"""An export that differs from its eager model is localized like any other port."""

import onnx
import pytest
import torch
from torch import nn

import dnnfl_fast as dnnfl
from tests.importers import exports

pytestmark = pytest.mark.filterwarnings("ignore")
INPUTS = torch.randn(64, 6, 8, generator=torch.Generator().manual_seed(0))


class Limit(nn.Module):
    def forward(self, x):
        return x.tanh() if x.abs().max() > 1 else x


class Average(nn.Module):
    def forward(self, x):
        return x.sum(1) / int(x.shape[1])


def build_model():
    torch.manual_seed(0)
    layers = {
        "embed": nn.Linear(8, 16),
        "limit": Limit(),
        "mix": nn.Linear(16, 16),
        "activation": nn.LeakyReLU(0.2),
        "project": nn.Linear(16, 16),
        "average": Average(),
        "head": nn.Linear(16, 4),
    }
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return model.eval()


def localize_file(path, inputs=INPUTS):
    result = dnnfl.localize(dnnfl.load_model(path), inputs, reference=build_model())
    assert result.verdict == "localized"
    return result.suspects[0].layer


def test_a_traced_branch(tmp_path):
    assert "limit" in localize_file(
        exports.export_onnx(build_model(), INPUTS / 100, tmp_path / "m.onnx")
    )


def test_a_baked_in_length(tmp_path):
    model = onnx.load(path := exports.export_onnx(build_model(), INPUTS, tmp_path / "m.onnx"))
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "length"
    onnx.save(model, path)
    assert localize_file(path, INPUTS[:, :3]).startswith("/average/Div")


def test_a_changed_attribute(tmp_path):
    model = onnx.load(path := exports.export_onnx(build_model(), INPUTS, tmp_path / "m.onnx"))
    next(node for node in model.graph.node if node.op_type == "LeakyRelu").attribute[0].f = 0.01
    onnx.save(model, path)
    assert localize_file(path) == "/activation/LeakyRelu"


def test_a_changed_operator_in_an_exported_program():
    model = build_model()
    model.limit, model.activation = nn.Tanh(), nn.GELU()
    result = dnnfl.localize(
        exports.export_program(model, INPUTS, 1), INPUTS, reference=build_model()
    )
    assert (result.verdict, result.suspects[0].layer) == ("localized", "activation.gelu")

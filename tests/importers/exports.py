"""Small models, and their exports."""

import warnings

import onnx
import onnxruntime
import torch
from onnxruntime import quantization
from torch import nn


class Encoder(nn.Module):
    """Some of its values have the batch in dimension 1, or merged with the tokens."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 16)
        self.first_token = nn.Parameter(torch.randn(1, 1, 16))
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.recurrent = nn.LSTM(16, 8, batch_first=True, bidirectional=True)
        self.head = nn.Linear(16, 4)

    def forward(self, ids):
        tokens = self.embedding(ids)
        tokens = torch.cat([self.first_token.expand(tokens.shape[0], -1, -1), tokens], 1)
        return self.head(self.recurrent(self.layer(tokens))[0][:, 0])


def export_onnx(model, inputs, path, batch_size=None):
    """Export with the TorchScript exporter, which takes a fraction of the default one's time."""
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            (inputs[: batch_size or 2],),
            path,
            dynamo=False,
            input_names=["x"],
            dynamic_axes=None if batch_size else {"x": {0: "batch"}},
        )
    return path


def export_program(model, inputs, batch_size=None):
    shapes = None if batch_size else ({0: torch.export.Dim.AUTO},)
    return torch.export.export(model, (inputs[: batch_size or 2].clone(),), dynamic_shapes=shapes)


def save_text_model(path, body, signature="(float[N,4,6,6] x) => (float y)", opset=21):
    """Write the graph whose nodes are `body`, in ONNX's text syntax."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "custom": 1]>'
    model = onnx.parser.parse_model(f"{header} graph {signature} {{ {body} }}")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    onnx.save(model, path)
    return path


def run_onnx_runtime(path, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return torch.from_numpy(session.run(None, {"x": inputs.numpy()})[0])


def quantize_onnx(source, target, inputs, **options):
    """Calibrate on `inputs` one at a time. 7-bit weights cannot saturate AVX2's accumulators."""

    class Reader(quantization.CalibrationDataReader):
        feeds = ({"x": row.numpy()} for row in inputs.split(1))

        def get_next(self):
            return next(self.feeds, None)

    defaults = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True}
    quantization.quantize_static(source, target, Reader(), **defaults | options)
    return target

"""int8 breaks EfficientNet-B0. Find the quantizers that cause it, and repair the ONNX file.

Usage: python quantization.py DIRECTORY, with 250 or more JPEG photographs below it.
"""

import sys
from pathlib import Path

import timm
import torch
from onnxruntime import quantization
from PIL import Image
from torch import Tensor, nn

import dnnfl_fast as dnnfl


class CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, images: Tensor) -> None:
        self.feeds = ({"input": batch.numpy()} for batch in images.split(1))

    def get_next(self) -> dict | None:
        return next(self.feeds, None)


def quantize_and_repair(model: nn.Module, images: Tensor) -> dnnfl.QuantizationRepair:
    torch.onnx.export(model, (images[:1],), "float.onnx", input_names=["input"])
    quantization.quantize_static(
        "float.onnx",
        "int8.onnx",
        CalibrationReader(images[:32]),
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
    )
    int8, original = dnnfl.load_model("int8.onnx"), dnnfl.load_model("float.onnx")
    print(dnnfl.localize(int8, images[32:96], reference=original).summary)

    result = dnnfl.repair(int8, images[32:], reference=original, max_drop=0.05)
    result.save("repaired.onnx")
    print(result.summary, f"nodes_to_exclude={result.nodes_to_exclude}", sep="\n")
    return result


if __name__ == "__main__":
    model = timm.create_model("efficientnet_b0.ra_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    paths = sorted(Path(sys.argv[1]).rglob("*.jp*g", case_sensitive=False))[:282]
    quantize_and_repair(
        model, torch.stack([transform(Image.open(p).convert("RGB")) for p in paths])
    )

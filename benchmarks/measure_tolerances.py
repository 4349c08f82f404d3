"""Print the largest output distance of healthy copies of pretrained models, for docs/tasks.md.

Usage: python benchmarks/measure_tolerances.py IMAGE_DIRECTORY
"""

import copy
import sys
from collections.abc import Iterator
from pathlib import Path

import timm
import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from dnnfl_fast.tasks import compute_distance
from dnnfl_fast.trees import TensorTree, flatten_structure, move_tensors

IMAGE_COUNT = 6
TEXTS = [
    "The committee will publish its report on Monday, after a delay of several weeks.",
    "Water boils at a lower temperature at high altitude.",
    "def add(a, b):\n    return a + b",
    "She opened the door and looked outside.",
    "Prices rose by 3.2% in the year to March, the statistics office said.",
    "Thank you!",
]


def load_subjects(image_directory: Path) -> Iterator[tuple[str, nn.Module, dict[str, Tensor]]]:
    """Each model's name, the model, and its keyword arguments."""
    paths = sorted(p for p in image_directory.rglob("*") if p.suffix.lower() in (".jpg", ".jpeg"))
    transform = timm.data.create_transform(224)
    images = torch.stack([transform(Image.open(p).convert("RGB")) for p in paths[:IMAGE_COUNT]])
    name = "timm/resnet18.a1_in1k"
    yield name, timm.create_model(f"hf-hub:{name}", pretrained=True), {"x": images}
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    tokens = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
    yield name, transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False), tokens
    name = "facebook/dinov2-small"
    yield name, transformers.AutoModel.from_pretrained(name), {"pixel_values": images}


@torch.no_grad()
def run_copy(model: nn.Module, inputs: dict[str, Tensor], dtype: torch.dtype) -> TensorTree:
    """The outputs of a copy of `model` in `dtype`."""
    arguments = move_tensors(TensorTree(inputs), dtype=dtype)
    outputs = copy.deepcopy(model).eval().to(dtype)(**arguments.tensors)
    return flatten_structure(outputs, len(arguments))


if __name__ == "__main__":
    for name, model, inputs in load_subjects(Path(sys.argv[1])):
        expected = run_copy(model, inputs, torch.float32)
        for dtype in (torch.float64, torch.float16, torch.bfloat16):
            outputs = run_copy(model, inputs, dtype)
            distances = compute_distance(outputs, expected, inputs.get("attention_mask"))
            print(f"{name} {dtype} {distances.max():.2g}", flush=True)

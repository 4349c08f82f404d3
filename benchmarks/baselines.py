"""Baseline implementations in torch, and the models that the benchmarks time."""

import copy
import itertools
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import timm
import torch
from torch import Tensor, nn
from torchvision import models as vision

from dnnfl_fast import models
from dnnfl_fast.data import Batch
from dnnfl_fast.graph import Site, select_sites
from dnnfl_fast.timing.hooks import TorchSpectrum, register_counting_hooks

PAPER_MODELS = ("resnet50", "vgg16", "inception_v3")


def build_random_model(name: str) -> tuple[nn.Module, int]:
    """Return a model with random weights and non-zero activations, and its input size."""
    torch.manual_seed(0)
    if name == "vit_base":
        return timm.create_model("vit_base_patch16_224").eval(), 224
    inception = name == "inception_v3"
    options = {"init_weights": False, "aux_logits": False, "transform_input": True}
    model = vision.get_model(name, **(options if inception else {}))
    size = 299 if inception else 224
    for module_name, module in model.named_modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            # As in a trained network; at weight 1, residual branches amplify rounding errors.
            nn.init.constant_(module.weight, 0.2 if module_name.endswith("bn3") else 1.0)
            nn.init.constant_(module.bias, 0.8)
    with torch.no_grad():
        model(torch.randn(2, 3, size, size))
    return model.eval(), size


def load_imagenet_inputs(model: nn.Module, real_data: Path, count: int) -> Tensor:
    """Return `count` preprocessed images, in a fixed order that is spread over the classes."""
    files = sorted((real_data / "imagenet500").glob("*/*"))
    selected_files = (files[index * 31 % 50 * 10 + index // 50] for index in range(count))
    pixels = torch.stack([model.recipe.read(file) for file in selected_files])
    return Batch(pixels, encoded=model.recipe.normalization).decode_pixels().inputs


def measure_cpu_seconds(call: Callable[[], object]) -> float:
    start = time.process_time()
    call()
    return time.process_time() - start


def select_default_sites(model: nn.Module, inputs: Tensor) -> list[Site]:
    with models.borrowed(model):
        return select_sites(model, models.trace(model, inputs), None)


def create_hook_counter(
    model: nn.Module, layers: Sequence[str], formulation: str
) -> Callable[[Tensor, Tensor], None]:
    """Return a function of (inputs, labels) that counts `layers` of a copy of `model` by hooks."""
    model, spectrum = copy.deepcopy(model), TorchSpectrum(formulation)
    register_counting_hooks(model, layers, spectrum)

    @torch.inference_mode()
    def count_batch(inputs: Tensor, labels: Tensor) -> None:
        spectrum.count_masks(model(inputs).argmax(1) != labels)

    return count_batch


class CountingModel(nn.Module):
    """A model and its counters as one module, without data-dependent shapes, for torch.compile."""

    def __init__(self, model: nn.Module, layers: Sequence[str], example: Tensor) -> None:
        super().__init__()
        self.model, self.masks = copy.deepcopy(model), []
        for name in layers:
            self.model.get_submodule(name).register_forward_hook(self._record_mask)
        with torch.no_grad():
            self.model(example[:1])
        self.counts = [mask.new_zeros(2, mask.shape[1], dtype=torch.int32) for mask in self.masks]
        self.masks.clear()

    def _record_mask(self, module: nn.Module, inputs: object, output: Tensor) -> None:
        self.masks.append((output.movedim(1, -1) if output.ndim == 4 else output).flatten(1) > 0)

    def forward(self, inputs: Tensor, labels: Tensor) -> None:
        failed = (self.model(inputs).argmax(1) != labels)[:, None]
        for counts, mask in zip(self.counts, self.masks, strict=True):
            counts += torch.stack(
                [(mask & selected).sum(0, dtype=torch.int32) for selected in (~failed, failed)]
            )
        self.masks.clear()


def capture_cuda_graph(function: Callable[..., object], *args: Tensor) -> Callable[[], None]:
    """A function that replays `function(*args)` as a CUDA graph."""
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        function(*args)
        with torch.cuda.graph(graph):
            function(*args)

    def replay_graph(keep_alive: object = (function, args)) -> None:
        graph.replay()

    return replay_graph


def create_labels_with_failures(model: nn.Module, inputs: Tensor) -> Tensor:
    """Return the model's predictions, with every fourth replaced by another class."""
    with torch.no_grad():
        predictions = torch.cat([model(batch).argmax(1) for batch in inputs.split(32)])
    predictions[::4] = (predictions[::4] + 1) % 1000
    return predictions


def fold_batch_norm(model: nn.Module) -> nn.Module:
    """Fold each batch normalization into the convolution declared just before it."""
    for parent in list(model.modules()):
        for (conv_name, conv), (norm_name, norm) in itertools.pairwise(
            list(parent.named_children())
        ):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, conv_name, nn.utils.fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())
    return model

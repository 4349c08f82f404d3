"""A case is a port of a reference model, with the locations at which it may be blamed."""

import copy
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.reference.architectures import Inputs, load_architecture


@dataclass
class Port:
    """Two private copies of one model. A kind of fault modifies or replaces `model`."""

    model: Any
    reference: Any
    inputs: Inputs
    options: dict[str, Any] = field(default_factory=dict)

    def get_module(self, name: str) -> Any:
        return self.model.get_submodule(name)

    def find_modules(self, pattern: str) -> dict[str, Any]:
        """Return the modules of `model` whose names match the regular expression `pattern`."""
        modules = {n: m for n, m in self.model.named_modules() if re.fullmatch(pattern, n)}
        assert modules, f"no module matches {pattern!r}"
        return modules

    def transform_tensor(self, key: str, transform: Callable[[Tensor], Tensor]) -> None:
        tensor = self.model.state_dict()[key]
        tensor.copy_(transform(tensor.clone()).reshape(tensor.shape))

    def replace_forward(self, name: str, forward: Callable[..., Any]) -> None:
        """Give the module `name` a subclass with another `forward`."""
        module = self.get_module(name)
        module.__class__ = type(type(module).__name__, (type(module),), {"forward": forward})


@dataclass(frozen=True)
class Case:
    inject: Callable[..., str | list[str]]
    """Returns a pattern of the correct suspect names for each independent fault, so `[]` for a
    healthy copy. Its name is the kind of fault."""
    architecture: str
    arguments: tuple[Any, ...]
    cause: str | None
    """A pattern for the summary and the first suspect's evidence that names what differs."""

    @property
    def name(self) -> str:
        return f"{self.inject.__name__}/{self.architecture}"

    @torch.no_grad()
    def build_port(self, seed: int) -> tuple[Port, list[str]]:
        original, inputs = load_architecture(self.architecture, seed)
        port = Port(copy.deepcopy(original), copy.deepcopy(original), inputs)
        torch.manual_seed(seed + 1)
        patterns = self.inject(port, *self.arguments)
        return port, [patterns] if isinstance(patterns, str) else patterns


class CaseList(list[Case]):
    def add[F: Callable[..., Any]](
        self, architecture: str, *arguments: Any, cause: str | None = None
    ) -> Callable[[F], F]:
        """Return a decorator that adds a case of its function, called with `arguments`."""

        def add_case(inject: F) -> F:
            self.append(Case(inject, architecture, arguments, cause))
            return inject

        return add_case


def match_modules(*patterns: str) -> str:
    """Match the modules or parameters `patterns`, and the parameters and operations inside them.

    A batch normalization is reported under the name of its convolution, so list both.
    """
    return rf"({'|'.join(patterns)})([.#].+)?"


def match_operations(scope: str, *operations: str) -> str:
    """Match the module `scope` and its own calls of `operations`, but none of its submodules."""
    call = rf"({'|'.join(operations)})_?(#\d+)?"
    return rf"({scope})(#\d+)?(\.{call})?" if scope else call


ATTENTION_OPERATIONS = (r"\w*attention\w*", "matmul", "bmm", "mul", "div", "add", "softmax")
LAYOUT_OPERATIONS = ("view", "reshape", "permute", "transpose", "flatten", "contiguous", "mT")


def fold_batch_norms(model: nn.Module) -> None:
    """Fold each batch normalization into the convolution that is registered just before it."""
    modules = list(model.named_modules())
    for (name, convolution), (norm_name, norm) in itertools.pairwise(modules):
        if isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
            model.set_submodule(name, nn.utils.fuse_conv_bn_eval(convolution, norm))
            model.set_submodule(norm_name, nn.Identity())


class LowRankAdapter(nn.Module):
    def __init__(self, base: nn.Linear, scale: float = 2.0) -> None:
        super().__init__()
        self.base, self.scale = base, scale
        self.down = nn.Linear(base.in_features, 4, bias=False)
        self.up = nn.Linear(4, base.out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.scale * self.up(self.down(x))


def merge_adapters(port: Port, pattern: str) -> dict[str, Tensor]:
    """Add adapters to the reference and merge them into the model. Return each weight update."""
    updates = {}
    for name, layer in port.find_modules(pattern).items():
        adapter = LowRankAdapter(port.reference.get_submodule(name)).eval()
        port.reference.set_submodule(name, adapter)
        updates[name] = adapter.scale * adapter.up.weight @ adapter.down.weight
        layer.weight += updates[name]
    return updates


def remove_channels(port: Port, block_name: str, offset: int = 0) -> None:
    """Remove the last 8 inner channels of a residual block, which the reference has masked.

    With an `offset`, `conv2` keeps input channels that are shifted by that many.
    """
    block, masked = port.get_module(block_name), port.reference.get_submodule(block_name).bn1
    count = block.conv1.out_channels - 8
    masked.weight[count:] = masked.bias[count:] = 0
    for tensor in (block.conv1.weight, *block.bn1.parameters(), *block.bn1.buffers()):
        tensor.data = tensor[:count].clone() if tensor.ndim else tensor.data
    block.conv2.weight.data = block.conv2.weight[:, offset : offset + count].clone()
    block.conv1.out_channels = block.bn1.num_features = block.conv2.in_channels = count


class TransformersVit(nn.Module):
    """The `vit` architecture as transformers implements it, with the weights of timm's model."""

    def __init__(self, source: Any) -> None:
        import transformers

        super().__init__()
        sizes = {"hidden_size": 32, "intermediate_size": 128, "image_size": 32, "patch_size": 8}
        configuration = transformers.ViTConfig(
            num_hidden_layers=3, num_attention_heads=4, num_labels=10, layer_norm_eps=1e-6, **sizes
        )
        self.network = transformers.ViTForImageClassification(configuration)
        renames = {
            "^cls_token": "vit.embeddings.cls_token",
            "^pos_embed": "vit.embeddings.position_embeddings",
            "^patch_embed.proj": "vit.embeddings.patch_embeddings.projection",
            "^blocks": "vit.layers",
            "norm1": "layernorm_before",
            "norm2": "layernorm_after",
            "attn.proj": "attention.o_proj",
            "^norm": "vit.layernorm",
            "^head": "classifier",
        }
        state = {}
        for key, tensor in source.state_dict().items():
            for pattern, replacement in renames.items():
                key = re.sub(pattern, replacement, key)
            if "attn.qkv" in key:
                for role, part in zip("qkv", tensor.chunk(3), strict=True):
                    state[key.replace("attn.qkv", f"attention.{role}_proj")] = part
            else:
                state[key] = tensor
        self.network.load_state_dict(state)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.network(pixel_values=images).logits

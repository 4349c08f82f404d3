"""The reference models and their inputs: tiny ones with seeded weights, and a few pretrained."""

import functools
from collections.abc import Callable
from typing import Any

import timm
import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models import detection

from benchmarks.diagnosis.trained import load_dataset

INPUT_COUNT = 48
VOCABULARY_SIZE = 96
Inputs = Tensor | dict[str, Tensor]


class LstmClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY_SIZE, 24)
        self.lstm = nn.LSTM(24, 24, 2, batch_first=True, bidirectional=True)
        self.dropout, self.head = nn.Dropout(0.3), nn.Linear(48, 5)

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.head(self.dropout(self.lstm(self.embedding(input_ids))[0].mean(1)))


class GruForecaster(nn.Module):
    """A causal convolution and a GRU, which predict three values from a series of six."""

    def __init__(self) -> None:
        super().__init__()
        self.pad, self.conv = nn.ConstantPad1d((2, 0), 0.0), nn.Conv1d(6, 16, 3)
        self.gru, self.head = nn.GRU(16, 16, batch_first=True), nn.Linear(16, 3)

    def forward(self, series: Tensor) -> Tensor:
        features = F.leaky_relu(self.conv(self.pad(series.transpose(1, 2))), 0.2)
        return self.head(self.gru(features.transpose(1, 2))[0][:, -1])


class SpeechEncoder(nn.Module):
    """Sinusoidal positions and torch's own transformer layers, over frames of six features."""

    positions: Tensor

    def __init__(self) -> None:
        super().__init__()
        angles = torch.arange(12.0)[:, None] / 100 ** torch.linspace(0, 1, 16)
        self.register_buffer("positions", torch.cat([angles.sin(), angles.cos()], 1))
        self.projection, self.head = nn.Linear(6, 32), nn.Linear(32, 8)
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True) for _ in range(2))
        )

    def forward(self, frames: Tensor) -> Tensor:
        return self.head(self.layers(self.projection(frames) + self.positions).mean(1))


class DecoderStage(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.ConvTranspose2d(2 * width, width, 2, 2)
        self.conv, self.norm = nn.Conv2d(2 * width, width, 3, padding=1), nn.GroupNorm(4, width)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return F.silu(self.norm(self.conv(torch.cat([self.up(x), skip], 1))))


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        block = torchvision.ops.Conv2dNormActivation
        self.down1, self.down2, self.down3 = block(3, 8, stride=2), block(8, 16), block(16, 32)
        self.pool1, self.pool2 = nn.MaxPool2d(2), nn.AvgPool2d(3, 2, 1)
        self.decode2, self.decode1 = DecoderStage(16), DecoderStage(8)
        self.head, self.resize = nn.Conv2d(8, 4, 1), nn.Upsample(scale_factor=2, mode="bilinear")

    def forward(self, images: Tensor) -> Tensor:
        fine = self.down1(images)
        coarse = self.down2(self.pool1(fine))
        x = self.decode2(self.down3(self.pool2(coarse)), coarse)
        return self.resize(self.head(self.decode1(x, fine)))


class BoxDecoder(nn.Module):
    """Convert offsets on an 8×8 grid to boxes (center x, center y, width, height) in pixels."""

    grid: Tensor

    def __init__(self) -> None:
        super().__init__()
        steps = torch.arange(8.0)
        self.register_buffer("grid", torch.stack(torch.meshgrid(steps, steps, indexing="xy")))

    def forward(self, offsets: Tensor) -> Tensor:
        centers = offsets[:, :2].sigmoid() + self.grid
        return 4 * torch.cat([centers, F.softplus(offsets[:, 2:])], 1).flatten(2).mT


class GridDetector(nn.Module):
    """A one-stage detector with a feature pyramid, up to its non-maximum suppression."""

    def __init__(self) -> None:
        super().__init__()
        block = functools.partial(
            torchvision.ops.Conv2dNormActivation, stride=2, activation_layer=nn.SiLU
        )
        self.stem, self.stage1, self.stage2 = block(3, 8), block(8, 16), block(16, 32)
        self.lateral1, self.lateral2 = nn.Conv2d(16, 16, 1), nn.Conv2d(32, 16, 1)
        self.upsample = nn.Upsample(scale_factor=2)
        self.classes, self.offsets = nn.Conv2d(16, 5, 3, 1, 1), nn.Conv2d(16, 4, 3, 1, 1)
        self.decoder = BoxDecoder()

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        fine = self.stage1(self.stem(images))
        x = self.lateral1(fine) + self.upsample(self.lateral2(self.stage2(fine)))
        return {"scores": self.classes(x).flatten(2).mT, "boxes": self.decoder(self.offsets(x))}


def build_fcos() -> nn.Module:
    """Build torchvision's FCOS, with its resizing and non-maximum suppression."""
    block = functools.partial(torchvision.ops.Conv2dNormActivation, stride=2)
    backbone: Any = nn.Sequential(block(3, 16), block(16, 32), block(32, 32))
    backbone.out_channels = 32
    anchors = detection.anchor_utils.AnchorGenerator(((8,),), ((1.0,),))
    head = detection.fcos.FCOSHead(32, 1, 4, num_convs=1)
    options = {"anchor_generator": anchors, "head": head, "detections_per_img": 5}
    return detection.FCOS(backbone, 4, 32, 32, **options)


def build_transformer(class_name: str, **configuration: Any) -> nn.Module:
    import transformers

    model_class = getattr(transformers, class_name)
    return model_class(model_class.config_class(**configuration))


def build_detr() -> nn.Module:
    import transformers

    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic"
    )
    sizes = {"layers": 2, "ffn_dim": 48, "attention_heads": 4}
    stacks = {f"{stack}_{key}": sizes[key] for stack in ("encoder", "decoder") for key in sizes}
    return build_transformer(
        "DetrForObjectDetection", backbone_config=backbone, d_model=32, num_queries=6, **stacks
    )


def load_transformer(class_name: str, name: str) -> nn.Module:
    import transformers

    return getattr(transformers, class_name).from_pretrained(name)


def load_images(size: int = 32, count: int = INPUT_COUNT) -> Tensor:
    return F.interpolate(load_dataset("cifar", "test")[0][:count], size, mode="bilinear")


def generate_series() -> Tensor:
    return torch.randn(INPUT_COUNT, 12, 6)


def generate_tokens(count: int = INPUT_COUNT, first_id: int = 1) -> dict[str, Tensor]:
    """Return random sequences of 6 to 12 tokens, padded with 0 on the right."""
    mask = (torch.arange(12) < torch.randint(6, 13, (count, 1))).long()
    token_ids = torch.randint(first_id, first_id + VOCABULARY_SIZE - 1, (count, 12))
    return {"input_ids": token_ids * mask, "attention_mask": mask}


_TEXT = {"vocab_size": VOCABULARY_SIZE, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_LAYERS = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
}
Architecture = tuple[Callable[[], nn.Module], Callable[[], Inputs]]
SEEDED: dict[str, Architecture] = {
    "resnet": (
        lambda: timm.models.ResNet(
            timm.models.resnet.BasicBlock, (2, 2, 1, 1), 10, channels=(64, 24, 32, 48)
        ),
        load_images,
    ),
    "mobilenet": (
        lambda: torchvision.models.mobilenet_v3_small(num_classes=10, width_mult=0.5),
        lambda: load_images(64),
    ),
    "convnext": (
        lambda: timm.models.ConvNeXt(3, 10, depths=(1, 1, 2, 1), dims=(16, 24, 32, 48)),
        lambda: load_images(64),
    ),
    "vit": (
        lambda: timm.models.VisionTransformer(32, 8, 3, 10, embed_dim=32, depth=3, num_heads=4),
        load_images,
    ),
    "swin": (
        lambda: timm.models.SwinTransformer(
            32, 4, 3, 10, embed_dim=16, depths=(2, 2), num_heads=(2, 4), window_size=4
        ),
        load_images,
    ),
    "bert": (
        lambda: build_transformer(
            "BertForSequenceClassification", num_labels=4, **_TEXT, **_LAYERS
        ),
        generate_tokens,
    ),
    "gpt2": (
        lambda: build_transformer(
            "GPT2LMHeadModel", n_embd=32, n_layer=3, n_head=4, n_positions=16, **_TEXT
        ),
        generate_tokens,
    ),
    "llama": (
        lambda: build_transformer("LlamaForCausalLM", num_key_value_heads=2, **_TEXT, **_LAYERS),
        generate_tokens,
    ),
    "t5": (
        lambda: build_transformer(
            "T5EncoderModel", d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4, **_TEXT
        ),
        generate_tokens,
    ),
    "lstm": (LstmClassifier, lambda: generate_tokens()["input_ids"]),
    "gru": (GruForecaster, generate_series),
    "speech": (SpeechEncoder, generate_series),
    "unet": (UNet, load_images),
    "grid-detector": (GridDetector, load_images),
    "fcos": (build_fcos, lambda: load_images().sigmoid()),
    "detr": (build_detr, load_images),
}
PRETRAINED: dict[str, Architecture] = {
    "resnet18": (
        lambda: timm.create_model("resnet18.a1_in1k", pretrained=True),
        lambda: load_images(96, 16),
    ),
    "deit-tiny": (
        lambda: timm.create_model("deit_tiny_patch16_224.fb_in1k", pretrained=True, img_size=96),
        lambda: load_images(96, 16),
    ),
    "distilgpt2": (
        lambda: load_transformer("GPT2LMHeadModel", "distilbert/distilgpt2"),
        lambda: generate_tokens(8, 260),
    ),
    "minilm": (
        lambda: load_transformer("BertModel", "sentence-transformers/all-MiniLM-L6-v2"),
        lambda: generate_tokens(16, 2000),
    ),
}


def call_model(model: nn.Module, inputs: Inputs) -> Any:
    return model(**inputs) if isinstance(inputs, dict) else model(inputs)


@functools.cache
@torch.no_grad()
def load_architecture(name: str, seed: int) -> tuple[nn.Module, Inputs]:
    """Return the model in eval mode, and its inputs. Callers must not modify either."""
    torch.manual_seed(seed)
    model, inputs = (create() for create in (SEEDED | PRETRAINED)[name])
    if name in SEEDED:
        _randomize_parameters(model.eval())
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.train().momentum = 1.0
        call_model(model, inputs)
    return model.eval(), inputs


def _randomize_parameters(model: nn.Module) -> None:
    """Give every parameter an effect: default initialization leaves biases and branches at zero."""
    for name, parameter in model.named_parameters():
        owner = type(model.get_submodule(name.rpartition(".")[0])).__name__
        if parameter.ndim == 1:
            parameter.normal_(0.0 if "bias" in name else 1.0, 0.2)
        elif owner == "Embedding" or "weight" not in name:
            parameter.normal_(0.0, 0.5)
        else:
            fan_in = len(parameter) if owner == "Conv1D" else parameter[0].numel()
            parameter.normal_(0.0, fan_in**-0.5)

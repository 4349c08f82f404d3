"""Third-party architectures, small and with random weights."""

import copy
import functools

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.rnn import pack_padded_sequence

import dnnfl_fast as dnnfl
from dnnfl_fast.graph.calling import find_first_tensor
from tests import networks

IMAGES = (3, 32, 32)
TRANSFORMER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def create_transformers_model(name, **config):
    import transformers

    kind = getattr(transformers, name)
    return kind(kind.config_class(num_labels=5, **config))


def create_tokens():
    mask = (torch.arange(9) < torch.randint(3, 10, (12, 1))).long()
    return {"input_ids": torch.randint(1, 50, (12, 9)) * mask, "attention_mask": mask}


def bind_torchvision_model(name, **options):
    return functools.partial(torchvision.models.get_model, name, num_classes=5, **options)


def bind_timm_model(name, **options):
    return functools.partial(timm.create_model, name, num_classes=5, **options)


def create_convolutional_model(rank):
    convolution, pool = getattr(nn, f"Conv{rank}d"), getattr(nn, f"AdaptiveAvgPool{rank}d")
    layers = convolution(2, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(), convolution(4, 4, 1, groups=4)
    return nn.Sequential(*layers, nn.GELU(), pool(1), nn.Flatten(), nn.Linear(4, 5))


ARCHITECTURES = {
    "densenet": (lambda: torchvision.models.DenseNet(8, (2, 2), 8, num_classes=5), IMAGES),
    "mobilenet_v3": (bind_torchvision_model("mobilenet_v3_small"), IMAGES),
    "efficientnet": (bind_timm_model("test_efficientnet"), IMAGES),
    "shufflenet": (bind_torchvision_model("shufflenet_v2_x0_5"), IMAGES),
    "squeezenet": (bind_torchvision_model("squeezenet1_1"), IMAGES),
    "convnext": (bind_timm_model("test_convnext"), IMAGES),
    "nfnet": (bind_timm_model("test_nfnet"), IMAGES),
    "timm_vit": (bind_timm_model("test_vit", img_size=32, depth=2), IMAGES),
    "torchvision_vit": (
        lambda: torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=5),
        IMAGES,
    ),
    "torchvision_swin": (
        lambda: torchvision.models.SwinTransformer(
            [4, 4], 8, [2, 2], [2, 2], [2, 2], num_classes=5
        ),
        IMAGES,
    ),
    "timm_swin": (
        lambda: timm.models.SwinTransformer(32, 4, 3, 5, "avg", 8, (2, 2), (2, 2), window_size=2),
        IMAGES,
    ),
    "transformers_vit": (
        lambda: create_transformers_model(
            "ViTForImageClassification", image_size=32, intermediate_size=32, **TRANSFORMER
        ),
        lambda: {"pixel_values": torch.randn(12, *IMAGES)},
    ),
    "transformers_resnet": (
        lambda: create_transformers_model(
            "ResNetForImageClassification", embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]
        ),
        IMAGES,
    ),
    "bert": (
        lambda: create_transformers_model(
            "BertForSequenceClassification", vocab_size=50, intermediate_size=32, **TRANSFORMER
        ),
        create_tokens,
    ),
    "conv1d": (lambda: create_convolutional_model(1), (2, 9)),
    "conv3d": (lambda: create_convolutional_model(3), (2, 5, 5, 5)),
}


def run_with_hooks(model, inputs, names):
    """Through forward hooks: the predictions, and the named modules' first outputs."""
    activations = {}

    def store_output(name, module, arguments, output):
        output = find_first_tensor(output)
        activations.setdefault(name, output.dequantize() if output.is_quantized else output.clone())

    model = copy.deepcopy(model).eval()
    for name in names:
        model.get_submodule(name).register_forward_hook(functools.partial(store_output, name))
    with torch.no_grad():
        outputs = model(**inputs) if isinstance(inputs, dict) else model(inputs)
    return find_first_tensor(outputs).argmax(1), activations


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_counts_equal_plain_hooks_and_the_model_is_unchanged(name):
    build, shape = ARCHITECTURES[name]
    model, inputs = build(), shape() if callable(shape) else torch.randn(12, *shape)
    if name == "torchvision_vit":
        nn.init.normal_(model.heads.head.weight)
    # Untrained, most of these would have vanishing activations without batch statistics.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    if not callable(shape):
        model(inputs)
    before = copy.deepcopy(model.state_dict())
    failed = torch.arange(12) % 3 == 0
    data = inputs, (run_with_hooks(model, inputs, [])[0] + failed) % 5

    listed = dnnfl.layers(model, data).layers
    modules = [layer.name for layer in listed if "#" not in layer.name]
    names = [*modules[::5], *(n.name for n in listed if n.default and n.name in modules)]
    spectrum = dnnfl.collect(model, data, layers=names)
    activations = run_with_hooks(model, inputs, names)[1]
    if "attention_mask" in (inputs if isinstance(inputs, dict) else ()):
        is_padding = inputs["attention_mask"][..., None] == 0
        activations = {
            name: value.masked_fill(is_padding, -1) if value.ndim == 3 else value
            for name, value in activations.items()
        }
    networks.assert_counts(spectrum, activations, failed, margin=1e-4)
    assert dnnfl.localize(model, data, method="ochiai").suspects
    diagnosis = dnnfl.localize(model, data)
    assert (diagnosis.passed, diagnosis.failed) == (8, 4)

    assert all(module.training and not module._forward_hooks for module in model.modules())
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    ("name", "kind", "channels"),
    [
        ("timm_vit", "Block", {64}),
        ("torchvision_vit", "EncoderBlock", {16}),
        ("torchvision_swin", "SwinTransformerBlock", {8, 16}),
        ("timm_swin", "SwinTransformerBlock", {8, 16}),
        ("convnext", "ConvNeXtBlock", {24, 32, 48, 64}),
        ("shufflenet", "InvertedResidual", {48, 96, 192}),
        ("bert", "BertLayer", {16}),
        ("conv1d", "GroupNorm", {4}),
        ("conv3d", "GELU", {4}),
    ],
)
def test_channel_axis_is_the_feature_axis(name, kind, channels):
    build, shape = ARCHITECTURES[name]
    inputs = shape() if callable(shape) else torch.randn(2, *shape)
    assert {n.channels for n in dnnfl.layers(build(), inputs, layers=kind).layers} == channels


@pytest.mark.filterwarnings("ignore")
def test_int8_model_runs_as_subject_and_as_reference():
    quantization = torch.ao.quantization
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 5)
    original = quantization.QuantWrapper(nn.Sequential(*layers)).eval()
    inputs = torch.randn(200, 3, 8, 8)
    int8 = quantization.fuse_modules(original, ["module.0", "module.1", "module.2"])
    int8.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    quantization.prepare(int8, inplace=True)(inputs / 3)
    quantization.convert(int8, inplace=True)
    failed = int8(inputs).argmax(1) != original(inputs).argmax(1)
    spectrum = dnnfl.collect(
        int8, inputs, reference=original, task="classification", layers="module.0"
    )
    networks.assert_counts(
        spectrum, {"module.0": int8.module[0](int8.quant(inputs)).dequantize()}, failed
    )
    assert (
        dnnfl.localize(int8, inputs, reference=original, task="classification").failed
        == failed.sum()
        > 0
    )
    assert (
        dnnfl.localize(original, inputs, reference=int8, task="classification").failed
        == failed.sum()
    )


def test_weights_quantized_by_torchao_count_as_plain_hooks_do():
    from torchao import quantization

    int8, inputs = networks.build_resnet(), torch.randn(200, 3, 16, 16)
    quantization.quantize_(int8, quantization.Int8DynamicActivationInt8WeightConfig())
    outputs, activations = networks.capture_activations(int8, inputs, ["head"])
    failed = outputs.argmax(1) != networks.build_resnet()(inputs).argmax(1)
    spectrum = dnnfl.collect(
        int8, inputs, reference=networks.build_resnet(), task="classification", layers="head"
    )
    networks.assert_counts(spectrum, activations, failed)
    assert (
        dnnfl.localize(int8, inputs, reference=networks.build_resnet(), task="classification")
        .suspects[0]
        .layer
        == "head"
    )


def test_pruned_model_counts_with_its_masked_weights():
    model, inputs = networks.build_resnet(), torch.randn(20, 3, 16, 16)
    prune.l1_unstructured(model.stem, "weight", 0.7)
    outputs, activations = networks.capture_activations(model, inputs, ["stem"])
    failed = outputs.argmax(1) != networks.build_resnet()(inputs).argmax(1)
    spectrum = dnnfl.collect(
        model, inputs, reference=networks.build_resnet(), task="classification", layers="stem"
    )
    networks.assert_counts(spectrum, activations, failed, margin=1e-5)


class Sequences(nn.Module):
    def __init__(self, layout):
        super().__init__()
        self.layout = layout
        self.rnn, self.head = nn.LSTM(3, 7, batch_first=layout != "time"), nn.Linear(7, 2)

    def forward(self, x):
        if self.layout == "packed":
            x = pack_padded_sequence(x, x[..., 0].count_nonzero(1), True, enforce_sorted=False)
        _, (hidden, _) = self.rnn(x.transpose(0, 1) if self.layout == "time" else x)
        return self.head(hidden[-1])


@pytest.mark.parametrize("layout", ["batch", "time", "packed"])
def test_recurrent_layer_channels_are_its_hidden_units(layout):
    model, labels = Sequences(layout), torch.randint(2, (9,))
    is_token = (torch.arange(5) < torch.randint(1, 5, (9, 1)))[..., None]
    inputs = torch.randn(9, 5, 3) * is_token
    plain = nn.LSTM(3, 7, batch_first=True)
    plain.load_state_dict(model.rnn.state_dict())
    states = plain(inputs)[0] * (is_token if layout == "packed" else 1)
    failed = model(inputs).argmax(1) != labels
    networks.assert_counts(dnnfl.collect(model, (inputs, labels)), {"rnn": states}, failed)
    by_unit = dnnfl.collect(model, (inputs, labels), unit="channel", batch_size=4)["rnn"]
    assert torch.equal(by_unit.ef, (states[failed] > 0).sum((0, 1)))
    suspects = dnnfl.localize(model, (inputs, labels), layers="rnn").suspects
    assert {(suspect.layer, suspect.confirmed) for suspect in suspects} == {("rnn", False)}

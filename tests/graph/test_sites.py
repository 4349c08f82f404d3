"""The counts at each site equal those of plain forward hooks, fused or not."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torchvision import models as vision

import dnnfl_fast as dnnfl
from dnnfl_fast import models
from dnnfl_fast.graph import convolutions, select_sites
from dnnfl_fast.runtime import Executor
from tests.networks import (
    Block,
    assert_counts,
    assert_spectra_equal,
    build_resnet,
    capture_activations,
)


def create_data(row_count=21, size=16):
    return torch.randn(row_count, 3, size, size), torch.randint(3, (row_count,))


def check_against_hooks(model, inputs, labels, layers, **options):
    """Returns how the model was run."""
    result = dnnfl.localize(
        model, (inputs, labels), method="ochiai", unit="element", layers=layers, **options
    )
    outputs, activations = capture_activations(model, inputs, result.spectrum.layers)
    assert_counts(result.spectrum, activations, outputs.argmax(1) != labels, margin=1e-4)
    return result.notes["runner"]


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(
    "layers",
    [
        None,
        ["blocks.0.conv1", "blocks.0.bn2", "blocks.0.relu", "blocks.0.relu#2"],
        [nn.BatchNorm2d],
    ],
)
def test_counts_equal_plain_hooks(device, exact, layers):
    inputs, labels = (tensor.to(device) for tensor in create_data())
    runner = check_against_hooks(
        build_resnet().to(device), inputs, labels, layers, exact=exact, batch_size=10
    )
    assert (runner == "fused") != exact


@pytest.mark.parametrize("exact", [False, True])
def test_function_calls_are_sites(exact):
    model, (inputs, labels) = build_resnet(), create_data()
    names = ["relu#1", "blocks.0.add#1"]
    spectrum = dnnfl.collect(model, (inputs, labels), layers=names, exact=exact)
    outputs, captured = capture_activations(model, inputs, ["stem", "blocks.0.bn2"])
    expected = [captured["stem"].relu(), captured["stem"].relu() + captured["blocks.0.bn2"]]
    assert_counts(
        spectrum, dict(zip(names, expected, strict=True)), outputs.argmax(1) != labels, 1e-4
    )


@pytest.mark.parametrize(
    ("name", "size", "count", "neurons", "first"),
    [
        ("resnet50", 224, 16, 5_519_360, "layer1.0"),
        ("vgg16", 224, 15, 13_555_712, "features.1"),
        ("inception_v3", 299, 94, 8_967_488, "Conv2d_1a_3x3"),
    ],
)
def test_default_sites_match_the_paper(name, size, count, neurons, first):
    model = vision.get_model(name, **({} if name == "resnet50" else {"init_weights": False}))
    with models.borrowed(model):
        trace = models.trace(model, torch.randn(2, 3, size, size))
        sites = select_sites(model, trace, None)
    assert trace.fallback_reason is None
    assert (len(sites), sites[0].name) == (count, first)
    assert sum(torch.Size(site.shape).numel() for site in sites) == neurons


@pytest.mark.parametrize(
    "name",
    ["resnet18", "mobilenet_v3_small", "efficientnet_b0", "shufflenet_v2_x0_5", "squeezenet1_1"],
)
def test_other_architectures_run_fused(device, name):
    model = vision.get_model(name, num_classes=3).to(device)
    inputs, labels = (tensor.to(device) for tensor in create_data(9, 64))
    for module in model.modules():
        module.momentum = 1.0
    model(inputs)
    assert check_against_hooks(model.eval(), inputs, labels, None) == "fused"


def test_sub_batches_give_the_same_counts(monkeypatch):
    monkeypatch.setattr("dnnfl_fast.runtime.stages._MAX_ELEMENTS", 5000)
    assert check_against_hooks(build_resnet(), *create_data(), ["blocks.0", "head"]) == "fused"


class StepModel(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 3, 1)
        self.register_buffer("calls", torch.zeros(()))
        self.step = step

    def forward(self, x):
        return self.second(self.step(self, self.first(x))).mean((2, 3))


def write_through_view(model, x):
    x[:, :2].mul_(-1)
    return x


def assign_channel(model, x):
    x[:, 0] = 1
    return x


def increment_buffer(model, x):
    model.calls += 1
    return x


@pytest.mark.parametrize(
    ("step", "is_fused"),
    [
        (lambda _, x: x if len(x) > 2 or x.sum() > 1e9 else x + 0, False),
        (lambda _, x: -x if x.abs().max() > 9 else x, False),
        (lambda _, x: x * len(x[x > 9].shape), False),
        (lambda _, x: torch.from_numpy(x.numpy() * 2), False),
        (lambda _, x: x - x.mean(0), False),
        (lambda _, x: x + len(x) ** 2, False),
        (lambda _, x: x / x.abs().max(), False),
        (write_through_view, False),
        (increment_buffer, False),
        (assign_channel, True),
        (lambda _, x: x * (x.new_tensor(2) + torch.tensor(1).to(x)), True),
        (lambda _, x: torch.cat(x.chunk(2, 1)[::-1], 1) + torch.ones(len(x), 1, 1, 1), True),
        (lambda _, x: F.pad(x[:, :2, ::2, ::2], (0, 0, 0, 0, 1, 1)), True),
        (lambda _, x: x.view(x.shape[0] * 4, -1).softmax(1).view_as(x), True),
    ],
)
def test_untraceable_model_falls_back_to_its_own_forward(step, is_fused):
    inputs, labels = create_data()
    inputs[5] *= 20
    runner = check_against_hooks(StepModel(step).eval(), inputs, labels, ["first", "second"])
    assert (runner == "fused") == is_fused


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("nonfinite_value", [torch.nan, torch.inf])
def test_fused_relu_does_not_hide_nonfinite_values(device, exact, nonfinite_value):
    inputs, labels = create_data()
    inputs[7, :, 3:9, 3:9] = nonfinite_value
    spectrum = dnnfl.collect(build_resnet(), (inputs, labels), exact=exact, device=device)
    assert (spectrum.excluded, spectrum.passed + spectrum.failed) == (1, 20)
    assert next(iter(spectrum.nonfinite)) == "blocks.0"


def test_overflow_between_sites_is_not_hidden(device):
    model, (inputs, labels) = build_resnet(), create_data()
    model.blocks[0].bn1.weight.data *= 100
    inputs[7] = inputs[7].sign() * 6000
    options = {"device": device, "precision": "float16", "layers": "blocks.1"}
    for exact in (True, False):
        assert dnnfl.collect(model, (inputs, labels), exact=exact, **options).excluded == 1


def capture_model_state(model):
    return [
        (
            module.training,
            list(module._forward_hooks),
            list(module._forward_pre_hooks),
            getattr(module, "inplace", None),
            [(id(t), t.dtype, t.requires_grad, t.grad is None, t.tolist()) for t in tensors],
        )
        for module in model.modules()
        for tensors in [[*module.parameters(False), *module.buffers(False)]]
    ]


@pytest.mark.parametrize("options", [{}, {"exact": True}, {"precision": "bfloat16"}])
@pytest.mark.parametrize("raises", [False, True])
def test_model_and_inputs_are_not_modified(options, raises):
    model = nn.Sequential(nn.ReLU(inplace=True), build_resnet(), nn.Dropout()).train()
    model[1].blocks[0].bn1.eval()
    model[1].head.register_forward_hook(lambda *_: None)
    prune.l1_unstructured(model[1].stem, "weight", 0.3)
    inputs, labels = create_data()
    model(inputs.clone()).sum().backward()
    before = capture_model_state(model), inputs.clone(), torch.get_rng_state()

    def oracle(inputs, outputs, labels):
        return 1 / 0 if raises else outputs.argmax(1) != labels

    if raises:
        with pytest.raises(ZeroDivisionError):
            dnnfl.collect(model, (inputs, labels), oracle=oracle, **options)
    else:
        dnnfl.collect(model, (inputs, labels), oracle=oracle, **options)
    assert capture_model_state(model) == before[0]
    assert torch.equal(inputs, before[1]) and torch.equal(torch.get_rng_state(), before[2])


def test_training_mode_wrappers_and_inference_mode_give_the_eager_result():
    model, tensors = build_resnet(), create_data()
    expected = dnnfl.collect(model, tensors)
    for variant in (
        copy.deepcopy(model).train(),
        torch.compile(model),
        nn.DataParallel(build_resnet()),
    ):
        assert_spectra_equal(dnnfl.collect(variant, tensors, device="cpu"), expected)
    with torch.inference_mode():
        assert_spectra_equal(
            dnnfl.collect(build_resnet(), [tensor.clone() for tensor in tensors]), expected
        )


def test_channel_axis_of_tokens_is_the_last():
    layer = nn.TransformerEncoderLayer(6, 2, 10, batch_first=True)
    model = nn.Sequential(nn.Linear(4, 6), layer, nn.Flatten(), nn.Linear(30, 3)).eval()
    tensors = torch.randn(9, 5, 4), torch.randint(3, (9,))
    counts = dnnfl.collect(model, tensors, unit="channel", layers=["1"])["1"]
    expected = (capture_activations(model, tensors[0], ["1"])[1]["1"] > 0).sum((0, 1))
    assert torch.equal(counts.ef + counts.ep, expected)


def test_layers_are_selected_by_glob_and_by_class():
    for layers in ("blocks.?", Block, "Block"):
        assert dnnfl.collect(build_resnet(), create_data(), layers=layers).layers == [
            "blocks.0",
            "blocks.1",
        ]


def test_unknown_or_unused_layer_raises_with_its_name():
    model = build_resnet()
    model.unused = nn.ReLU()
    with pytest.raises(dnnfl.InputError, match=r"'blocks\.0\.conv3'; did you mean blocks\.0\.conv"):
        dnnfl.collect(model, create_data(), layers=["blocks.0.conv3"])
    with pytest.raises(dnnfl.InputError, match="'unused' was not executed"):
        dnnfl.collect(model, create_data(), layers=["unused"])


def test_incompatible_inputs_raise_with_their_shape():
    with pytest.raises(dnnfl.InputError, match=r"cannot run on a batch of shape \(2, 5, 16, 16\)"):
        dnnfl.collect(build_resnet(), torch.rand(4, 5, 16, 16))


def test_bidirectional_hidden_state_is_not_treated_as_batch_first():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(4, 5, batch_first=True, bidirectional=True)
            self.head = nn.Linear(5, 3)

        def forward(self, x):
            return self.head(F.relu(F.relu(self.gru(x)[1]).sum(0)))

    tensors = torch.randn(9, 6, 4), torch.randint(3, (9,))
    assert dnnfl.collect(Recurrent(), tensors).layers == ["gru", "relu#2"]


def test_final_squeeze_handles_a_batch_of_one():
    model = nn.Sequential(nn.Conv2d(3, 3, 16), nn.Tanh())
    model.register_forward_hook(lambda _, __, output: output.squeeze())
    spectrum = dnnfl.collect(model, create_data(9), batch_size=8, layers="0")
    assert spectrum.passed + spectrum.failed == 9


def test_overridden_train_method_runs_on_copied_weights():
    class MergingLinear(nn.Linear):
        def train(self, mode=True):
            self.weight.data *= 1 if mode else -1
            return super().train(mode)

    model, inputs = nn.Sequential(MergingLinear(4, 3, bias=False)), torch.randn(20, 4)
    labels = model(inputs).argmin(1)
    assert dnnfl.collect(model, (inputs, labels)).failed == 0
    assert torch.equal(model(inputs).argmin(1), labels)


def test_large_activation_is_pooled_within_its_sub_batch(monkeypatch):
    monkeypatch.setattr("dnnfl_fast.runtime.stages._MAX_ELEMENTS", 8 * 16 * 16)
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.MaxPool2d(4), nn.Flatten(), nn.Linear(128, 3))
    inputs, row_count = create_data()[0], set()
    with models.borrowed(model):
        trace = models.trace(model, inputs)
        runner = Executor(model, trace, [trace.sites["1"]])
        runner(inputs, lambda sites, row: row_count.add(len(sites["1"])))
    assert row_count == {1}


def test_data_dependent_length_is_not_traced_as_a_constant():
    def trim_to_data(model, x):
        x = x[..., : (x.abs() > 20).any(2).sum(2).max() + 1]
        return x.sum(-1, keepdim=True) / x.shape[-1]

    inputs, labels = create_data()
    inputs[5] *= 100
    check_against_hooks(StepModel(trim_to_data).eval(), inputs, labels, ["second"])


@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize(("size", "dilation"), [(3, 1), ((1, 5), 2), (2, 1), (2, 2)])
@pytest.mark.filterwarnings("ignore:Using padding")
def test_string_padding_is_fused(padding, size, dilation):
    first = nn.Conv2d(3, 4, size, padding=padding, dilation=dilation)
    model = nn.Sequential(first, nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(4, 3))
    assert check_against_hooks(model, *create_data(), None) == "fused"


def test_dense_layer_on_many_tokens_is_fused():
    model = nn.Sequential(nn.Linear(96, 128), nn.ReLU(), nn.Flatten(), nn.Linear(128 * 200, 3))
    assert check_against_hooks(model, torch.randn(21, 200, 96), create_data()[1], None) == "fused"


@pytest.mark.parametrize("exact", [False, True])
def test_transformer_encoder_with_padding_mask_equals_hooks(exact):
    class Text(nn.Module):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
            self.embed, self.encoder = nn.Embedding(9, 8), nn.TransformerEncoder(layer, 2)

        def forward(self, x):
            return self.encoder(self.embed(x), src_key_padding_mask=x == 0)[:, 0]

    model, labels = Text().eval(), torch.randint(8, (9,))
    tokens = torch.randint(1, 9, (9, 6)) * (torch.arange(6) < torch.randint(2, 7, (9, 1)))
    spectrum = dnnfl.collect(model, (tokens, labels), layers="encoder.layers.0", exact=exact)
    assert model.encoder.use_nested_tensor
    first = model.encoder.layers[0](model.embed(tokens), src_key_padding_mask=tokens == 0)
    assert_counts(spectrum, {"encoder.layers.0": first}, model(tokens).argmax(1) != labels, 1e-4)


@pytest.mark.parametrize("layers", [[], ["blocks.0"]])
def test_unobserved_pass_restores_nan_that_cudnn_would_hide(monkeypatch, layers):
    class NanHidingConvolution(convolutions.Cudnn):
        def run(self, inputs, residual):
            result = convolutions.Convolution.run(self, inputs, residual)
            return result.nan_to_num().relu() if self.activation else result

    monkeypatch.setattr(
        convolutions, "create_convolution", lambda kwargs, shape: NanHidingConvolution(kwargs)
    )
    inputs = create_data()[0]
    inputs[7, 0, 5, 5] = torch.nan
    with models.borrowed(build_resnet()) as model:
        trace = models.trace(model, inputs)
        runner = Executor(model, trace, [trace.sites[name] for name in layers])
        assert runner.fallback_reason is None
        assert runner(inputs).isnan().any(1).nonzero().tolist() == [[7]]


class BatchDependent(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.features, self.head = nn.Sequential(nn.Linear(8, 8), nn.ReLU()), nn.Linear(8, 3)
        self.register_buffer("offset", torch.zeros(3))
        self.step, self.call_count = step, 0

    def forward(self, x):
        return self.step(self, x)


def fill_in_chunks(model, x):
    features, outputs = model.features(x), x.new_zeros(len(x), 3)
    for start in range(0, len(x), 16):
        outputs[start : start + 16] = model.head(features[start : start + 16])
    return outputs


def split_in_chunks(model, x):
    return torch.cat([model.head(model.features(chunk)) for chunk in x.split(16)])


def negate_large_batches(model, x):
    return model.head(model.features(x)) * (-1 if len(x) > 8 else 1)


def negate_last_batch(model, x):
    return model.head(model.features(x)) * (-1 if len(x) == 10 else 1)


def negate_last_rows(model, x):
    outputs = model.head(model.features(x))
    return torch.cat([outputs[:39], -outputs[39:]])


def rebind_buffer(model, x):
    model.offset = model.offset + torch.tensor([1e-6, 0, 0]) + model.offset * 9
    return model.head(model.features(x)) + model.offset


def count_calls(model, x):
    model.call_count += 1
    return model.head(model.features(x)) * (-1 if model.call_count > 4 else 1)


@pytest.mark.parametrize(
    "step",
    [
        fill_in_chunks,
        split_in_chunks,
        negate_large_batches,
        negate_last_batch,
        negate_last_rows,
        rebind_buffer,
        count_calls,
    ],
)
def test_batch_dependent_model_gives_its_own_result(step):
    model, inputs = BatchDependent(step).eval(), 10 * torch.randn(330, 8)
    oracle = copy.deepcopy(model)
    with torch.no_grad():
        labels = torch.cat([oracle(batch) for batch in inputs.split(40)]).argmax(1)
        labels[::7] = (labels[::7] + 1) % 3
        activations = {"features.1": model.features(inputs)}
    spectrum = dnnfl.collect(model, (inputs, labels), batch_size=40)
    assert_counts(spectrum, activations, torch.arange(330) % 7 == 0, 1e-4)


def test_forward_hooks_see_every_row():
    model, (inputs, labels), captured = build_resnet(), create_data(50), []
    model.head.register_forward_hook(lambda _, __, output: captured.append(output))
    dnnfl.collect(model, (inputs, labels), batch_size=16)
    row_count = torch.cat(captured)[-50:]
    assert torch.allclose(row_count, model(inputs), atol=1e-5)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.features, self.head = nn.Sequential(nn.Linear(8, 8), nn.ReLU()), nn.Linear(8, 4)
        self.normalize = nn.LogSoftmax(1)

    def forward(self, x):
        is_masked = (x[:, :4] > 1) & (torch.arange(4) > 0)
        return self.normalize(self.head(self.features(x)).masked_fill(is_masked, -torch.inf))


@pytest.mark.parametrize("exact", [False, True])
def test_masked_logits_are_counted_and_nan_is_excluded(exact):
    model, inputs = Masked().eval(), torch.randn(100, 8)
    inputs[:2] = 0
    labels = model(inputs).argmax(1)
    inputs[50] = torch.nan
    spectrum = dnnfl.collect(model, (inputs, labels), layers=["normalize"], exact=exact)
    assert (spectrum.passed, spectrum.failed, spectrum.excluded) == (99, 0, 1)

import numpy as np
import onnx
import pytest
import torch
from onnxruntime import quantization
from PIL import Image

import dnnfl_fast as dnnfl
from dnnfl_fast import models
from tests import networks
from tests.importers import exports


def create_constant(name, *values, dtype="int64"):
    items = ",".join(map(str, values))
    return f"{name} = Constant<value = {dtype}[{len(values)}] {{{items}}}>()"


WEIGHT = f"""{create_constant("flat", *np.linspace(-1, 1, 72).round(3), dtype="float")}
    {create_constant("dims", 4, 2, 3, 3)} w = Reshape(flat, dims)"""
BODIES = [
    f'{WEIGHT} y = Conv<group=2, auto_pad="SAME_LOWER", strides=[2,2]>(x, w)',
    f"{WEIGHT} y = Conv<group=2, pads=[0,1,2,0], dilations=[1,2]>(x, w)",
    f"{WEIGHT} y = ConvTranspose<strides=[2,2], pads=[1,0,0,1], output_padding=[1,0]>(x, w)",
    "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[0,0,1,1]>(x)",
    "y = AveragePool<kernel_shape=[3,3], pads=[0,1,2,1]>(x)",
    "y = AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)",
    f"""{create_constant("a", -1)} {create_constant("b", -100)} {create_constant("c", 2)}
        {create_constant("d", -2)} y = Slice(x, a, b, c, d)""",
    f"{create_constant('i', -1, 0, 2)} y = Gather<axis=2>(x, i)",
    f'{create_constant("p", 0, 0, 1, 2, 0, 0, 2, 0)} y = Pad<mode="reflect">(x, p)',
    f"{create_constant('s', 0, -1, 0)} y = Reshape(x, s)",
    f'{create_constant("s", 1, 1, 2, 1.5, dtype="float")} y = Resize<mode="linear">(x, , s)',
    f"{create_constant('s', 1, 1, 2, 3, dtype='float')} y = Resize(x, , s)",
    "a, b = Split<axis=1, num_outputs=2>(x) y = Sub(b, a)",
    "a = DepthToSpace<blocksize=2>(x) b = HardSigmoid(a) y = SpaceToDepth<blocksize=3>(b)",
    f"{create_constant('a', 1, -1)} y = ReduceL2<keepdims=0>(x, a)",
    "y = LRN<size=3, alpha=0.5>(x)",
    "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)",
    f"""{create_constant("s", 0.01, 0.1, 1, 2, dtype="float")}
        {create_constant("z", -5, 0, 3, 9, dtype="int8")}
        q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)""",
    """m = ReduceMax<keepdims=0>(x) c = Cast<to=9>(m)
        y = If<then_branch = a () => (float u) { u = Relu(x) },
               else_branch = b () => (float v) { v = Neg(x) }>(c)""",
    # No torch translation: an operator, an attribute's value, a subgraph and a sequence.
    "a = Det(x) y = Hardmax(a)",
    f"""{create_constant("s", 1, 1, 1.5, 1.5, dtype="float")}
        y = Resize<nearest_mode="ceil">(x, , s)""",
    "a, i = MaxPool<kernel_shape=[2,2]>(x) c = Cast<to=1>(i) y = Add(a, c)",
    """n = Constant<value_int=3>() half = Constant<value_float=0.5>() r = Relu(x)
        y = Loop<body = b (int64 i, bool c, float[N,4,6,6] u) => (bool d, float[N,4,6,6] w) {
            d = Identity(c) v = Mul(u, half) w = Add(v, r) }>(n, , x)""",
    "s = SplitToSequence<axis=1>(x) y = ConcatFromSequence<axis=2>(s)",
]


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    model, inputs = networks.build_resnet().eval(), torch.randn(24, 3, 16, 16)
    path = tmp_path_factory.mktemp("onnx") / "resnet.onnx"
    return model, inputs, exports.export_onnx(model, inputs, path)


def run_translation(model, inputs):
    with models.borrowed(model):
        return model(inputs)


@pytest.mark.parametrize("body", BODIES, ids=range(len(BODIES)))
def test_translated_operators_match_onnx_runtime(body, tmp_path):
    path, inputs = exports.save_text_model(tmp_path / "m.onnx", body), torch.randn(3, 4, 6, 6)
    actual = run_translation(dnnfl.load_model(path), inputs)
    torch.testing.assert_close(actual, exports.run_onnx_runtime(path, inputs), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("batch_size", [None, 1, 4])
def test_any_exported_batch_size_runs_and_is_observed_on_any_other(batch_size, tmp_path):
    original, inputs = exports.Encoder().eval(), torch.randint(20, (7, 5))
    model = dnnfl.load_model(exports.export_onnx(original, inputs, tmp_path / "m.onnx", batch_size))
    expected = original(inputs).detach()
    torch.testing.assert_close(model(inputs), expected)
    torch.testing.assert_close(run_translation(model, inputs), expected)
    data = inputs, torch.arange(7) % 4
    spectrum = dnnfl.collect(model, data, layers="/head/Gemm")
    failed = expected.argmax(1) != data[1]
    networks.assert_counts(spectrum, {"/head/Gemm": expected}, failed, margin=1e-5)


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_quantized_files_are_translated_and_judged_by_onnx_runtime(form, resnet, tmp_path):
    _, inputs, float_path = resnet
    path = tmp_path / "int8.onnx"
    if form == "dynamic":
        quantization.quantize_dynamic(float_path, path, weight_type=quantization.QuantType.QUInt8)
    else:
        quant_format = quantization.QuantFormat[form]
        exports.quantize_onnx(float_path, path, inputs, quant_format=quant_format, per_channel=True)
    model, expected = dnnfl.load_model(path), exports.run_onnx_runtime(path, inputs)
    assert (run_translation(model, inputs) - expected).norm() < 0.02 * expected.norm()
    seen = []

    def record_outputs(*arguments):
        seen.extend(t for t in arguments if t is not None and t.shape == expected.shape)
        return torch.zeros(len(inputs), dtype=torch.bool)

    dnnfl.collect(model, inputs, oracle=record_outputs, batch_size=len(inputs))
    assert torch.equal(seen[-1], expected)


def test_coverage_and_comparison_with_the_eager_model(resnet):
    original, inputs, path = resnet
    model = dnnfl.load_model(path)
    assert dnnfl.localize(model, inputs, reference=original).verdict == "no-failures"
    assert dnnfl.localize(original, inputs, reference=model).verdict == "no-failures"
    actual, expected = (
        dnnfl.coverage(each, inputs, criteria="nc", layers=layer).growth
        for each, layer in [(model, "/stem/Conv"), (original, "stem")]
    )
    assert all(map(torch.equal, actual.values(), expected.values()))


def test_onnx_runtime_runs_edited_weights(resnet):
    _, inputs, path = resnet
    model = dnnfl.load_model(path)
    expected = model(inputs) + 1
    state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    state[next(key for key in reversed(state) if key.endswith("Gemm.bias"))] += 1
    model.load_state_dict(state)
    torch.testing.assert_close(model(inputs), expected)


def test_images_are_resized_to_the_exported_shape(resnet, tmp_path):
    for index in range(4):
        Image.new("RGB", (300, 200), (60 * index, 0, 0)).save(tmp_path / f"{index}.png")
    result = dnnfl.localize(dnnfl.load_model(resnet[2]), tmp_path, method="ochiai")
    assert "crop 16" in result.notes["preprocessing"]


def test_external_data_is_read_only_from_the_directory_of_the_model(resnet, tmp_path, monkeypatch):
    original, inputs, path = resnet
    (directory := tmp_path / "model").mkdir()
    options = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(onnx.load(path), directory / "m.onnx", **options)
    monkeypatch.chdir(directory)
    torch.testing.assert_close(dnnfl.load_model("m.onnx")(inputs), original(inputs))

    (directory / "weights").rename(tmp_path / "weights")
    with pytest.raises(dnnfl.InputError, match="weights"):
        dnnfl.load_model("m.onnx")
    moved = onnx.load("m.onnx", load_external_data=False)
    for tensor in moved.graph.initializer:
        tensor.external_data[0].value = "../weights"
    (directory / "m.onnx").write_bytes(moved.SerializeToString())
    with pytest.raises(dnnfl.InputError, match="outside the base directory"):
        dnnfl.load_model("m.onnx")


def test_an_operator_that_onnx_runtime_lacks_is_named(tmp_path):
    path = exports.save_text_model(tmp_path / "m.onnx", "a = Det(x) y = custom.Warp(a)")
    with pytest.raises(dnnfl.InputError, match="custom:Warp"):
        dnnfl.load_model(path)


def test_a_fault_before_an_untranslated_node_is_localized(tmp_path):
    def save_model(factor):
        weight = np.linspace(-1, 1, 16).round(3) * factor
        body = f"""{create_constant("flat", *weight, dtype="float")}
            {create_constant("dims", 4, 4, 1, 1)} w = Reshape(flat, dims)
            r = Relu(x) a = Conv(r, w)
            b = MeanVarianceNormalization<axes=[1,2,3]>(a) y = Add(a, b)"""
        return dnnfl.load_model(exports.save_text_model(tmp_path / f"{factor}.onnx", body))

    inputs = torch.randn(40, 4, 6, 6, generator=torch.Generator().manual_seed(0))
    result = dnnfl.localize(save_model(3), inputs, reference=save_model(1))
    assert result.verdict == "localized"
    assert result.suspects[0].layer.startswith("Reshape")  # It holds the weight.


def test_shapes_may_depend_on_values_with_a_fixed_batch_size(tmp_path):
    body = f"""{create_constant("zero", 0, dtype="float")} {create_constant("flat", -1)}
        r = Relu(x) p = Greater(r, zero) m = Reshape(p, flat) c = Compress(r, m)
        n = Shape(c) f = Cast<to=1>(n) s = ReduceSum(c) mean = Div(s, f) y = Sub(x, mean)"""
    path = exports.save_text_model(tmp_path / "m.onnx", body, "(float[1,30] x) => (float y)")
    model, inputs = (
        dnnfl.load_model(path),
        torch.randn(5, 30, generator=torch.Generator().manual_seed(0)),
    )
    expected = inputs - inputs.relu().sum(1, True) / (inputs > 0).sum(1, True)
    torch.testing.assert_close(run_translation(model, inputs), expected)
    data = inputs, torch.arange(5)
    spectrum = dnnfl.collect(model, data, layers="Relu")
    failed = expected.argmax(1) != data[1]
    networks.assert_counts(spectrum, {"Relu_0": inputs.relu()}, failed, margin=1e-5)


def test_layers_asks_for_data_if_a_shape_cannot_describe_the_inputs(tmp_path):
    signature = "(float[N,4] x, float[N,4] z) => (float y)"
    path = exports.save_text_model(tmp_path / "m.onnx", "y = Add(x, z)", signature)
    with pytest.raises(dnnfl.InputError, match=r"takes x, z.*give DATA"):
        dnnfl.layers(dnnfl.load_model(path))


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
@pytest.mark.parametrize("content", [b"", b"version https://git-lfs", None])
def test_damaged_and_missing_files_are_refused(suffix, content, tmp_path):
    path = tmp_path / f"m{suffix}"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(dnnfl.InputError, match=r"cannot read|no such model file"):
        dnnfl.load_model(path)

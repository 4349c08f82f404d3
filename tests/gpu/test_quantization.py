"""Quantized models on a GPU, against their results on the CPU."""

import copy

import pytest
import torch

import dnnfl_fast as dnnfl
from tests.quantization import subjects

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
DEVICES = ("cuda", "cpu")
INPUTS = subjects.create_inputs(200, seed=1)


@pytest.fixture(autouse=True)
def disable_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def int8_model(tmp_path):
    """An ONNX model whose quantizer after `expand.0` has one wide channel."""
    for name in ("onnx", "onnx_ir", "onnxruntime"):
        pytest.importorskip(name)
    from tests.importers import exports

    path = exports.export_onnx(subjects.build_network(300), INPUTS, tmp_path / "float.onnx")
    return dnnfl.load_model(
        exports.quantize_onnx(path, tmp_path / "int8.onnx", INPUTS[:32], per_channel=True)
    )


def test_localize_blames_the_same_quantizer(int8_model):
    actual, expected = (
        dnnfl.localize(int8_model, INPUTS, reference=subjects.build_network(300), device=device)
        for device in DEVICES
    )
    assert actual.verdict == expected.verdict == "localized"
    assert actual.suspects[0].module == expected.suspects[0].module == "expand.0"


def test_int8_repair_reaches_the_same_agreement(int8_model):
    reference = subjects.build_network(300)
    actual, expected = (
        dnnfl.repair(int8_model, INPUTS, reference=reference, max_drop=0.1, device=device)
        for device in DEVICES
    )
    assert actual.repaired
    assert actual.before == pytest.approx(expected.before, abs=0.02)
    assert actual.after == pytest.approx(expected.after, abs=0.05)


def test_float16_repair_restores_the_same_modules():
    reference = subjects.build_dense_network(hidden_factor=1e6)
    model = copy.deepcopy(reference).half()
    actual, expected = (
        dnnfl.repair(model, INPUTS, reference=reference, max_drop=0.1, device=device)
        for device in DEVICES
    )
    assert actual.repaired
    assert actual.nodes_to_exclude == expected.nodes_to_exclude == ["1", "2"]


def test_int8_modules_of_torch_stay_on_the_cpu():
    reference = subjects.build_network(300)
    model = subjects.quantize_with_fx(reference, INPUTS)
    result = dnnfl.localize(model, INPUTS, reference=reference, device="auto")
    assert result.verdict == "localized"
    assert dnnfl.collect(reference, INPUTS, reference=model, device="auto").device.type == "cuda"
    with pytest.raises(dnnfl.InputError, match="int8 modules run only on the CPU"):
        dnnfl.localize(model, INPUTS, reference=reference, device="cuda")

import copy
import json
from functools import partial

import numpy as np
import onnx
import pytest
import torch
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from torch import nn

import dnnfl_fast as dnnfl
from dnnfl_fast import cli, models
from dnnfl_fast.quantization import Plan, open_backend
from dnnfl_fast.quantization.layers import round_with_error_feedback
from dnnfl_fast.quantization.sensitivity import Sensitivity
from dnnfl_fast.tasks import Classification
from tests.importers import exports
from tests.quantization import subjects

INPUTS = subjects.create_inputs(200, seed=1)
FAULTY_NODE = "/expand/expand.0/Conv"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The float file, with one wide channel, and its int8 copy."""
    directory = tmp_path_factory.mktemp("quantization")
    path = exports.export_onnx(subjects.build_network(300), INPUTS, directory / "float.onnx")
    return path, exports.quantize_onnx(path, directory / "int8.onnx", INPUTS[:32], per_channel=True)


@pytest.fixture(scope="module")
def healthy_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("quantization") / "float.onnx"
    return exports.export_onnx(subjects.build_network(), INPUTS, path)


def compute_file_agreement(path):
    run_file = partial(exports.run_onnx_runtime, path)
    return subjects.compute_agreement(run_file, subjects.build_network())


def apply_adjustments(model, reference, kind, path):
    """Write `model` with an adjustment of this `kind` for each quantizer that has one."""
    with models.borrowed(model), models.borrowed(reference):
        traces = models.trace(model, INPUTS), models.trace(reference, INPUTS)
        backend = open_backend(model, traces[0], reference, traces[1])
        candidates = backend.list_adjustments(backend.quantizers, [INPUTS])
        chosen = {each.quantizer: each for each in candidates if each.kind == kind}
    plan = Plan(frozenset().union(*(each.float_operations for each in chosen.values())), chosen)
    backend.save(backend.build(plan), path)
    return plan


def count_nodes(path, op_type):
    return sum(node.op_type == op_type for node in onnx.load(path).graph.node)


@pytest.mark.parametrize("is_reference_eager", [False, True])
def test_unequal_channels_are_localized_with_node_module_and_reason(is_reference_eager, files):
    reference = subjects.build_network(300) if is_reference_eager else dnnfl.load_model(files[0])
    result = dnnfl.localize(dnnfl.load_model(files[1]), INPUTS, reference=reference)
    best = result.suspects[0]
    assert result.verdict == "localized"
    assert (best.node, best.module, best.kind) == (FAULTY_NODE, "expand.0", "activation")
    assert best.reason == "unequal channels"
    assert "channel 3 " in best.evidence
    assert best.trial.fixed > best.trial.broken + best.trial.control_fixed
    assert "--max-drop" in result.report().page().advice


@pytest.mark.parametrize(("factor", "reason"), [(60, "range too wide"), (0.1, "range too narrow")])
def test_a_miscalibrated_range_is_named(factor, reason, healthy_file, tmp_path):
    path = exports.quantize_onnx(healthy_file, tmp_path / "int8.onnx", INPUTS[:32])
    model = onnx.load(path)
    scale = next(t for t in model.graph.initializer if t.name == "/Add_output_0_scale")
    values = onnx.numpy_helper.to_array(scale) * np.float32(factor)
    scale.CopyFrom(onnx.numpy_helper.from_array(np.asarray(values), scale.name))
    onnx.save(model, path)
    result = dnnfl.localize(dnnfl.load_model(path), INPUTS, reference=subjects.build_network())
    assert [(s.node, s.reason) for s in result.suspects if s.confirmed] == [("/Add", reason)]


def test_a_healthy_model_needs_no_change(healthy_file, tmp_path):
    model = dnnfl.load_model(exports.quantize_onnx(healthy_file, tmp_path / "q.onnx", INPUTS))
    reference = subjects.build_network()
    assert dnnfl.localize(model, INPUTS, reference=reference).verdict == "no-failures"
    result = dnnfl.repair(model, INPUTS, reference=reference, max_drop=0.15)
    assert (result.repaired, result.nodes_to_exclude, result.after) == (True, [], result.before)


def test_one_backward_pass_predicts_the_injected_effects(healthy_file, tmp_path):
    path = exports.quantize_onnx(healthy_file, tmp_path / "int8.onnx", INPUTS)
    model, reference = dnnfl.load_model(path), subjects.build_network()
    with models.borrowed(model), models.borrowed(reference):
        traces = models.trace(model, INPUTS), models.trace(reference, INPUTS)
        backend = open_backend(model, traces[0], reference, traces[1])
        outputs = backend.run_float(INPUTS, lambda rounding: rounding.values)
        torch.testing.assert_close(outputs, reference(INPUTS), atol=1e-4, rtol=1e-4)
        sensitivity = Sensitivity(backend, INPUTS[:48], Classification())
        estimated = sensitivity.estimate_effects()
        measured = sensitivity.measure_effects(backend.quantizers)
    ratios = torch.tensor([estimated[q] / measured[q] for q in backend.quantizers])
    assert len(ratios) > 10
    assert ratios.log().abs().max() < np.log(3)


def test_the_command_writes_a_file_and_settings_that_meet_the_target(files, tmp_path, capsys):
    np.savez(data := tmp_path / "data.npz", inputs=INPUTS.numpy())
    arguments = ["repair", files[1], data, "--reference", files[0], "--max-drop", "0.1"]
    arguments = [*map(str, arguments), "--out", str(tmp_path / "out"), "--json"]
    assert cli.main([*arguments, "--fail-on", "unrepaired"]) == 0
    record, repaired = json.loads(capsys.readouterr().out), tmp_path / "out" / "repaired.onnx"
    onnx.checker.check_model(repaired, full_check=True)
    assert compute_file_agreement(files[1]) < 0.7
    assert compute_file_agreement(repaired) > 0.88
    assert record["costs"]["after"]["size"] == repaired.stat().st_size
    assert FAULTY_NODE in record["float_nodes"]
    assert 0 < count_nodes(files[1], "QuantizeLinear") - count_nodes(repaired, "QuantizeLinear") < 4
    assert "operations in float, %" in (tmp_path / "out" / "report.html").read_text()

    options = {"per_channel": True, "nodes_to_exclude": record["nodes_to_exclude"]}
    again = exports.quantize_onnx(files[0], tmp_path / "again.onnx", INPUTS[:32], **options)
    assert compute_file_agreement(again) > 0.88

    content = repaired.read_bytes()
    assert cli.main(arguments) == 2
    assert repaired.read_bytes() == content


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_wide_range_is_narrowed_with_no_operation_in_float(form, healthy_file, tmp_path):
    calibration = INPUTS[:32].clone()
    calibration[0, 0, 0, 0] = 500
    options = {"quant_format": quantization.QuantFormat[form]}
    path = exports.quantize_onnx(healthy_file, tmp_path / "int8.onnx", calibration, **options)
    reference = dnnfl.load_model(healthy_file)
    result = dnnfl.repair(dnnfl.load_model(path), INPUTS, reference=reference, max_drop=0.1)
    assert (result.narrowed[0], result.float_nodes) == ("x", [])
    result.save(tmp_path / "repaired.onnx")
    agreement = compute_file_agreement(tmp_path / "repaired.onnx")
    assert agreement > max(0.88, compute_file_agreement(path))
    assert set(result.nodes_to_exclude) <= {
        node.name for node in onnx.load(healthy_file).graph.node
    }

    overrides = {
        name: [{"rmin": np.float32(low), "rmax": np.float32(high)}]
        for name, (low, high) in result.ranges.items()
    }
    options = {"extra_options": {"TensorQuantOverrides": overrides}}
    again = exports.quantize_onnx(healthy_file, tmp_path / "again.onnx", calibration, **options)
    assert compute_file_agreement(again) == pytest.approx(agreement, abs=0.02)


@pytest.mark.parametrize("form", ["QOperator", "dynamic", "fixed batch"])
def test_other_forms_are_repaired(form, files, tmp_path):
    path, source = tmp_path / "int8.onnx", files[0]
    if form == "dynamic":
        quantization.quantize_dynamic(source, path, weight_type=quantization.QuantType.QUInt8)
    elif form == "QOperator":
        quant_format = quantization.QuantFormat.QOperator
        exports.quantize_onnx(source, path, INPUTS[:32], quant_format=quant_format)
    else:
        source = exports.export_onnx(subjects.build_network(300), INPUTS, tmp_path / "f.onnx", 1)
        exports.quantize_onnx(source, path, INPUTS[:32])
    model, reference = dnnfl.load_model(path), dnnfl.load_model(source)
    result = dnnfl.repair(model, INPUTS, reference=reference, max_drop=0.1)
    assert FAULTY_NODE in result.float_nodes
    assert len(result.float_nodes) < result.operation_count
    assert subjects.compute_agreement(model, reference) < 0.8
    assert subjects.compute_agreement(result.model, reference) > 0.88


def test_a_difference_besides_quantization_is_not_blamed_on_quantizers(files):
    model, reference = dnnfl.load_model(files[1]), subjects.build_network(300)
    reference.head.weight.data.neg_()
    result = dnnfl.localize(model, INPUTS, reference=reference)
    assert result.notes["quantizers"].startswith("not ranked")
    repair = dnnfl.repair(model, INPUTS, reference=reference, max_drop=0.01)
    assert not repair.repaired
    assert "cannot be met" in repair.summary
    assert "/head/Gemm" in repair.notes["unmatched weights"]


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_unequal_channels_are_equalized_with_every_layer_in_integers(form, tmp_path):
    reference = subjects.build_network(300)
    reference.expand = reference.expand[:2]
    source = exports.export_onnx(reference, INPUTS, tmp_path / "float.onnx")
    options = {"per_channel": True, "quant_format": quantization.QuantFormat[form]}
    model = dnnfl.load_model(exports.quantize_onnx(source, tmp_path / "q.onnx", INPUTS, **options))
    result = dnnfl.repair(model, INPUTS, reference=reference, max_drop=0.1)
    assert FAULTY_NODE in [name.removesuffix("_quant") for name in result.equalized]
    assert not [name for name in result.float_nodes if "Conv" in name]
    result.save(path := tmp_path / "repaired.onnx")
    onnx.checker.check_model(path, full_check=True)
    assert subjects.compute_agreement(model, reference) < 0.7
    assert subjects.compute_agreement(partial(exports.run_onnx_runtime, path), reference) > 0.88


def test_equalization_next_to_other_operations_inserts_multiplications(tmp_path):
    reference = subjects.build_network(60)
    reference.expand = nn.Sequential(reference.expand[0], nn.Hardswish()).eval()
    source = exports.export_onnx(reference, INPUTS, tmp_path / "float.onnx")
    model = dnnfl.load_model(
        exports.quantize_onnx(source, tmp_path / "q.onnx", INPUTS, per_channel=True)
    )
    plan = apply_adjustments(model, reference, "equalized", path := tmp_path / "equalized.onnx")
    assert plan.float_operations == {"/expand/expand.1/HardSwish", "/Add"}
    assert count_nodes(path, "Mul") == sum(a.inserted_count for a in plan.adjustments.values()) == 5
    outputs = exports.run_onnx_runtime(path, INPUTS), model(INPUTS)
    after, before = (torch.dist(each, reference(INPUTS)) for each in outputs)
    assert after < before / 4


def test_rerounding_lowers_the_error_and_keeps_the_integer_operators(healthy_file, tmp_path):
    options = {"weight_type": quantization.QuantType.QUInt8, "reduce_range": True}
    quantization.quantize_dynamic(healthy_file, source := tmp_path / "int8.onnx", **options)
    model, reference = dnnfl.load_model(source), subjects.build_network()
    plan = apply_adjustments(model, reference, "rerounded", path := tmp_path / "rerounded.onnx")
    assert len(plan.adjustments) == 5
    assert [count_nodes(path, op) for op in ("ConvInteger", "MatMulInteger")] == [3, 2]
    inputs = subjects.create_inputs(200, seed=2)
    after, before = (exports.run_onnx_runtime(each, inputs) for each in (path, source))
    assert torch.dist(after, reference(inputs)) < 0.9 * torch.dist(before, reference(inputs))


def test_a_narrower_input_range_does_not_overflow_a_bias(tmp_path):
    reference = subjects.build_network()
    reference.stem[0].weight.data[0] *= 1e-9
    reference.stem[1].bias.data[0] = 3
    source = exports.export_onnx(reference, INPUTS, tmp_path / "float.onnx")
    calibration = INPUTS[:32].clone()
    calibration[0, 0, 0, 0] = 500
    path = exports.quantize_onnx(source, tmp_path / "q.onnx", calibration, per_channel=True)
    result = dnnfl.repair(dnnfl.load_model(path), INPUTS, reference=reference, max_drop=0.1)
    assert "x" in result.narrowed + result.equalized
    assert "/stem/stem.0/Conv" not in result.float_nodes
    assert subjects.compute_agreement(result.model, reference) > 0.88


@pytest.mark.parametrize("seed", range(3))
def test_error_feedback_lowers_the_output_error_of_rounding(seed):
    generator = torch.Generator().manual_seed(seed)
    rows = 20 * torch.randn(16, 40, generator=generator)
    inputs = torch.randn(2000, 40, generator=generator) + 4 * torch.rand(40, generator=generator)
    statistics = (each.expand(16, -1) for each in (inputs.mean(0), inputs.var(0)))
    integers = round_with_error_feedback(rows, *statistics, (-100, 100))
    assert torch.equal(integers, integers.round())
    errors = [(inputs @ (each - rows).T).square().mean() for each in (integers, rows.round())]
    assert errors[0] < errors[1] / 2


def test_float16_overflow_is_found_and_repaired(tmp_path):
    reference = subjects.build_dense_network(hidden_factor=3e4)
    half = copy.deepcopy(reference).half()
    model = dnnfl.load_model(exports.export_onnx(half, INPUTS.half(), tmp_path / "half.onnx"))
    result = dnnfl.repair(model, INPUTS, reference=reference, max_drop=0.05)
    assert half(INPUTS.half()).isnan().any(1).float().mean() > 0.9
    assert result.before < 0.1
    assert result.nodes_to_exclude == ["/1/Gemm", "/2/LayerNormalization"]
    assert result.suspects[0].reason == "overflow"
    result.save(path := tmp_path / "repaired.onnx")
    onnx.checker.check_model(path, full_check=True)
    for run in (dnnfl.load_model(path), partial(exports.run_onnx_runtime, path)):
        assert subjects.compute_agreement(lambda x, run=run: run(x.half()), reference) > 0.98
    assert dnnfl.localize(dnnfl.load_model(path), INPUTS, reference=reference).failed == 0


@pytest.mark.parametrize("is_symmetric", [False, True])
def test_a_4_bit_weight_is_localized_and_restored(is_symmetric, tmp_path):
    reference = subjects.build_dense_network(column_factor=250)
    for index in (1, 4, 6):  # A layer with a bias is exported as Gemm, which stays in float.
        reference[index].bias = None
    source = exports.export_onnx(reference, INPUTS, tmp_path / "float.onnx")
    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=is_symmetric)
    quantizer.process()
    onnx.save(quantizer.model.model, path := tmp_path / "int4.onnx")
    model = dnnfl.load_model(path)
    with models.borrowed(model):
        translated = model(INPUTS)
    torch.testing.assert_close(
        translated, exports.run_onnx_runtime(path, INPUTS), atol=1e-4, rtol=0
    )
    assert dnnfl.localize(model, INPUTS, reference=reference).suspects[0].module == "4"
    result = dnnfl.repair(model, INPUTS, reference=reference, max_drop=0.3)
    assert result.nodes_to_exclude == ["/4/MatMul"]
    result.save(path := tmp_path / "repaired.onnx")
    assert count_nodes(path, "MatMulNBits") == 2


def test_an_embedding_table_stays_quantized_when_its_reader_moves_to_float(tmp_path):
    reference, inputs = exports.Encoder().eval(), torch.arange(40).reshape(8, 5) % 20
    source = exports.export_onnx(reference, inputs, tmp_path / "float.onnx")
    quantization.quantize_dynamic(source, tmp_path / "q.onnx", op_types_to_quantize=["Gather"])
    model = dnnfl.load_model(tmp_path / "q.onnx")
    with models.borrowed(model), models.borrowed(reference):
        traces = models.trace(model, inputs), models.trace(reference, inputs)
        backend = open_backend(model, traces[0], reference, traces[1])
    [table] = backend.quantizers
    assert "/embedding/Gather" in table.operations
    kept, restored = (
        backend.count_bytes(backend.build(Plan(operations)))
        for operations in (table.operations - {"/embedding/Gather"}, table.operations)
    )
    assert restored > kept + 20 * 16


def test_swapped_models_are_pointed_out(files):
    original, int8 = map(dnnfl.load_model, files)
    with pytest.raises(dnnfl.InputError, match="swap them"):
        dnnfl.repair(original, INPUTS, reference=int8, max_drop=0.1)
    assert "swap" in dnnfl.localize(original, INPUTS[:40], reference=int8).notes["quantizers"]


def test_with_labels_the_drop_is_in_accuracy(files):
    model, reference = map(dnnfl.load_model, reversed(files))
    labels = reference(INPUTS).argmax(1)
    labels[::4] = (labels[::4] + 1) % 5
    result = dnnfl.repair(
        model, (INPUTS, labels), reference=reference, oracle="labels", max_drop=0.1
    )
    assert (result.metric, result.repaired) == ("accuracy", True)
    assert result.before < result.reference - 0.1 <= result.after < 0.9


@pytest.mark.parametrize(
    ("index", "options", "message"),
    [
        (1, {"max_drop": 5}, "max_drop must be a number from 0 to 1"),
        (1, {"max_drop": 0.1, "reference": None}, "requires the floating-point model"),
        (1, {"max_drop": 0.1, "steps": 3}, "steps do not apply"),
        (1, {}, "set max_drop"),
        (1, {"max_drop": 1}, "for 1%, pass 0.01"),
        (0, {"max_drop": 0.1}, "no quantizer"),
    ],
)
def test_invalid_requests_are_refused(index, options, message, files):
    options = {"reference": subjects.build_network(300)} | options
    with pytest.raises(dnnfl.InputError, match=message):
        dnnfl.repair(dnnfl.load_model(files[index]), INPUTS, **options)

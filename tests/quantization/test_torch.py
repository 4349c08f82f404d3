import copy

import pytest
import torch

import dnnfl_fast as dnnfl
from tests.importers import exports
from tests.quantization import subjects

pytestmark = pytest.mark.filterwarnings("ignore")
INPUTS = subjects.create_inputs(200, seed=1)


def load_pickle(path):
    return dnnfl.load_model(path, allow_pickle=True)


def assert_repaired(model, reference, path, expected_module, load=load_pickle):
    inputs = subjects.create_inputs(8, seed=3).to(next(model.parameters(), INPUTS).dtype)
    before = model(inputs)
    result = dnnfl.repair(model, INPUTS, reference=reference, max_drop=0.1)
    torch.testing.assert_close(model(inputs), before, atol=0, rtol=0, equal_nan=True)
    assert result.repaired
    assert result.before < 0.8
    assert any(suspect.module == expected_module for suspect in result.suspects)
    assert len(result.float_nodes) < result.operation_count
    result.save(path)
    for repaired in (result.model, load(path)):
        assert subjects.compute_agreement(lambda x, m=repaired: m(x.to(inputs)), reference) > 0.88
    return result


def test_fx_int8_is_localized_and_repaired(tmp_path):
    reference = subjects.build_network(300)
    model = subjects.quantize_with_fx(reference, INPUTS)
    result = dnnfl.localize(model, INPUTS, reference=reference)
    assert result.verdict == "localized"
    assert {s.module for s in result.suspects if s.confirmed} <= {"expand.0", "project"}
    repair = assert_repaired(model, reference, tmp_path / "m.pt", "expand.0")
    assert {"expand.0", "project"} <= set(repair.nodes_to_exclude)


def test_pt2e_is_localized_and_repaired(tmp_path):
    reference = subjects.build_network(300)
    program = exports.export_program(copy.deepcopy(reference), INPUTS)
    model = subjects.quantize_with_pt2e(program, INPUTS)
    result = dnnfl.localize(model, INPUTS, reference=reference)
    assert result.verdict == "localized"
    assert {s.module for s in result.suspects if s.confirmed} <= {"expand.0", "project"}
    assert_repaired(model, reference, tmp_path / "m.pt2", "expand.0", dnnfl.load_model)


def test_torchao_is_localized_and_repaired(tmp_path):
    from torchao import quantization

    reference = subjects.build_dense_network(column_factor=250)
    model = copy.deepcopy(reference)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    result = dnnfl.localize(model, INPUTS, reference=reference)
    assert [(s.layer, s.reason) for s in result.suspects if s.confirmed] == [
        ("4", "unequal channels")
    ]
    assert assert_repaired(model, reference, tmp_path / "m.pt", "4").nodes_to_exclude == ["4"]


def test_float16_overflow_between_two_modules_is_repaired(tmp_path):
    reference = subjects.build_dense_network(hidden_factor=3e4)
    result = assert_repaired(copy.deepcopy(reference).half(), reference, tmp_path / "m.pt", "1")
    assert result.nodes_to_exclude == ["1", "2"]
    assert result.suspects[0].reason == "overflow"
    assert result.model[4].weight.dtype == torch.float16


def test_a_weight_that_overflows_float16_is_restored(tmp_path):
    reference = subjects.build_dense_network(hidden_factor=1e6)
    result = assert_repaired(copy.deepcopy(reference).half(), reference, tmp_path / "m.pt", "1")
    assert result.nodes_to_exclude == ["1", "2"]


def test_a_float16_program_is_repaired(tmp_path):
    reference = subjects.build_dense_network(hidden_factor=1e6)
    program = exports.export_program(copy.deepcopy(reference).half(), INPUTS.half())
    torch.export.save(program, tmp_path / "half.pt2")
    model = dnnfl.load_model(tmp_path / "half.pt2")
    result = assert_repaired(model, reference, tmp_path / "m.pt2", "1", dnnfl.load_model)
    assert result.nodes_to_exclude == ["linear", "layer_norm"]

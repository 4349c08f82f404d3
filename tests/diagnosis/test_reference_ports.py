"""Faults of ports: what the summary names, across graphs that differ, and their repair."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval

import dnnfl_fast as dnnfl
from dnnfl_fast.diagnosis.reference.values import find_layout
from tests.diagnosis.test_reference import INPUTS, build_chain, list_confirmed, run_comparison

TOKENS = INPUTS[:28, 0, :6]


class Attention(nn.Module):
    """Packed projections and torch's fused attention."""

    def __init__(self):
        super().__init__()
        self.qkv, self.output, self.is_causal = nn.Linear(16, 48), nn.Linear(16, 16), True

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal)
        return self.output(attended.transpose(1, 2).flatten(2))


class ManualAttention(nn.Module):
    """The same function with separate projections, and tokens before the batch."""

    def __init__(self, source):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(16, 16) for _ in range(3))
        for index, layer in enumerate((self.q, self.k, self.v)):
            layer.load_state_dict(
                {k: t.chunk(3)[index] for k, t in source.qkv.state_dict().items()}
            )
        self.o, self.scale = copy.deepcopy(source.output), 8**-0.5

    def forward(self, x):
        x = x.transpose(0, 1)
        q, k, v = (f(x).unflatten(2, (2, 8)).permute(1, 2, 0, 3) for f in (self.q, self.k, self.v))
        scores = q @ k.mT * self.scale + torch.full((6, 6), -torch.inf).triu(1)
        return self.o((scores.softmax(3) @ v).permute(2, 0, 1, 3).flatten(2)).transpose(0, 1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(16), Attention()
        self.mlp = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16))

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.mlp(x)


def build_transformer(is_manual=False):
    torch.manual_seed(0)
    model = nn.Sequential(Block(), Block(), Block(), nn.Linear(16, 4))
    for block in model[:3] if is_manual else ():
        block.attention = ManualAttention(block.attention)
    return model.eval().requires_grad_(False)


def list_names(finding):
    return sorted({name for name, _ in list_confirmed(finding)})


def test_fault_in_every_layer_of_a_kind_is_one_cause():
    model = build_transformer()
    for block in model[:3]:
        block.attention.output.weight.data = block.attention.output.weight.T.clone()
    finding = run_comparison(model, build_transformer(), TOKENS)
    (cause,) = finding.comparison.causes
    assert [each.name for each in cause] == [f"{index}.attention.output" for index in range(3)]
    assert finding.verdict == "localized" and "axes are transposed" in finding.summary


def test_argument_is_named_with_its_module():
    model = build_transformer()
    model[1].attention.is_causal = False
    finding = run_comparison(model, build_transformer(), TOKENS)
    assert list_names(finding) == ["1.attention.scaled_dot_product_attention#1"]
    assert "is_causal=False for the reference's True" in finding.summary


def test_adjacent_faults_are_both_found():
    model = build_transformer()
    model[1].mlp[0].bias, model[1].mlp[1] = None, nn.ReLU()
    finding = run_comparison(model, build_transformer(), TOKENS)
    assert list_names(finding) == ["1.mlp.0", "1.mlp.1"]
    assert "has no bias" in finding.summary


def test_omitted_factor_is_not_blamed_on_the_layer_that_could_absorb_it():
    reference = build_transformer()
    reference[1].mlp[1].forward = lambda x: F.gelu(3 * x)
    (suspect,) = run_comparison(build_transformer(), reference, TOKENS).suspects
    assert (suspect.layer, suspect.confirmed, suspect.edit) == ("1.mlp.1", True, None)


def test_omitted_block_is_named_as_a_whole():
    model = build_transformer()
    model[1] = nn.Identity()
    assert list_names(run_comparison(model, build_transformer(), TOKENS)) == ["1"]


def test_other_implementation_has_no_difference_until_its_scale_changes():
    model = build_transformer(is_manual=True)
    finding = run_comparison(model, build_transformer(), TOKENS, tolerance=1e-12)
    assert (finding.verdict, finding.suspects) == ("unlocalized", [])
    model[2].attention.scale = 1.0
    (name,) = list_names(run_comparison(model, build_transformer(), TOKENS))
    assert name.startswith("2.attention.") and "#" in name


@pytest.mark.parametrize(
    ("is_manual", "name"), [(True, "1.attention.k"), (False, "1.attention.qkv")]
)
def test_packed_and_separate_projections_restore_each_other(is_manual, name):
    model, reference = build_transformer(is_manual), build_transformer(not is_manual)
    model.get_submodule(name).weight.mul_(-2)
    (suspect,) = run_comparison(model, reference, TOKENS).suspects
    assert (suspect.layer, suspect.confirmed) == (name, True)
    assert "multiplied by -2" in suspect.evidence
    torch.testing.assert_close(suspect.edit.apply(model)(TOKENS), reference(TOKENS))


def test_changes_that_cancel_are_not_blamed():
    model, order = build_transformer(), torch.arange(16).roll(3)
    for block in model[:3]:
        for tensor in block.mlp[0].parameters():
            tensor.data = tensor[order]
        block.mlp[2].weight.data = block.mlp[2].weight[:, order]
    model[0].norm.bias.add_(0.5)
    finding = run_comparison(model, build_transformer(), TOKENS)
    assert [suspect.layer for suspect in finding.suspects] == ["0.norm"]


def test_wrongly_tied_weights_blame_the_reader_and_have_no_edit():
    model = build_transformer()
    model[2].mlp[0].weight = model[0].mlp[0].weight
    (suspect,) = run_comparison(model, build_transformer(), TOKENS).suspects
    assert (suspect.layer, suspect.confirmed, suspect.edit) == ("2.mlp.0", True, None)


def test_randomness_in_eval_mode_is_blamed_only_if_the_reference_has_none():
    model = build_transformer()
    model[1].mlp[1].forward = lambda x: F.dropout(F.gelu(x))
    finding = run_comparison(model, build_transformer(), TOKENS)
    assert list_names(finding) == ["1.mlp.1"] and "random in eval mode" in finding.summary
    assert run_comparison(model, copy.deepcopy(model), TOKENS).verdict == "unlocalized"


def test_dependence_between_the_inputs_of_a_batch_is_named():
    torch.manual_seed(0)
    reference = nn.Sequential(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)).eval()
    model = copy.deepcopy(reference)
    model[0].self_attn.batch_first = False
    finding = run_comparison(model, reference, TOKENS)
    assert list_names(finding) == ["0.self_attn"]
    assert "batch_first=False" in finding.summary and "other inputs" in finding.summary


@pytest.mark.parametrize(("scale", "clause"), [(300, "overflow in pow, mean"), (1e-4, "underflow")])
def test_float16_range_names_the_operations_to_keep_in_float32(scale, clause):
    class RootMeanSquare(nn.Module):
        def forward(self, x):
            return x * (x.pow(2).mean(-1, True) + 1e-12).rsqrt()

    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(16, 16, bias=False), RootMeanSquare(), nn.Linear(16, 2))
    reference[0].weight.data *= 2 * scale
    finding = run_comparison(copy.deepcopy(reference).half(), reference, TOKENS)
    assert list_names(finding) == ["1"] and clause in finding.summary


def test_overflow_is_blamed_instead_of_the_clamp_that_guards_float16():
    class GuardedBlock(nn.Linear):
        def forward(self, x):
            x = x + super().forward(F.rms_norm(x.float(), (16,)).to(x.dtype))
            return x.clamp(-65000, 65000) if x.dtype == torch.float16 else x

    torch.manual_seed(0)
    reference = nn.Sequential(*(GuardedBlock(16, 16) for _ in range(3)), nn.RMSNorm(16))
    reference[2].weight.data *= 2e5
    finding = run_comparison(copy.deepcopy(reference).half(), reference, TOKENS)
    assert list_names(finding) == ["2", "3"] and "overflow in linear, add" in finding.summary


def test_cast_to_bfloat16_inside_a_float32_model_is_found():
    model = build_transformer()
    model[1].mlp[1].forward = lambda x: F.gelu(x).bfloat16().float()
    finding = run_comparison(model, build_transformer(), TOKENS, tolerance=1e-5)
    assert [suspect.layer for suspect in finding.suspects] == ["1.mlp.1"]
    assert "loses precision in bfloat16" in finding.suspects[0].evidence


def test_fault_below_the_default_tolerance_of_bfloat16_is_found():
    model = build_transformer()
    model[2].mlp[2].weight.mul_(1.5)
    finding = run_comparison(model.bfloat16(), build_transformer(), TOKENS)
    assert list_names(finding) == ["2.mlp.2"] and "No test fails" in finding.summary


def test_removed_channels_are_aligned_and_blamed_only_if_they_matter():
    model, reference, kept = build_chain(), build_chain(), [0, 2, 3, 5, 6, 7]
    for tensor in (*model[0].parameters(), *model[1].parameters(), *list(model[1].buffers())[:2]):
        tensor.data = tensor[kept]
    model[3].weight.data = model[3].weight[:, kept]
    finding = run_comparison(model, reference)
    assert list_names(finding) == ["0"] and "channels are removed" in finding.summary
    reference[3].weight[:, [1, 4]] = 0
    model[3].weight.data = model[3].weight.flip(2, 3)
    finding = run_comparison(model, reference)
    assert list_names(finding) == ["3"] and "flipped" in finding.summary


def test_unloaded_weights_are_one_cause():
    reference = build_transformer()
    model = nn.Sequential(Block(), Block(), Block(), nn.Linear(16, 4))
    finding = run_comparison(model, reference, TOKENS)
    assert [len(cause) for cause in finding.comparison.causes] == [13]
    assert "never loaded" in finding.summary


def test_fault_in_a_write_through_a_view_is_found():
    class Decoder(nn.Module):
        def __init__(self, stride):
            super().__init__()
            self.stride = stride

        def forward(self, x):
            boxes = x.clone()
            boxes[..., :2].mul_(self.stride)
            return boxes

    model, reference = (nn.Sequential(build_transformer(), Decoder(n)) for n in (4.0, 8.0))
    assert list_names(run_comparison(model, reference, TOKENS)) == ["1"]


@pytest.mark.parametrize("order", [(1, 0, 2, 3), (0, 2, 3, 1), (3, 1, 2, 0)])
def test_layout_is_found_and_inverted(order):
    expected = torch.randn(3, 4, 4, 5, generator=torch.Generator().manual_seed(0))
    actual = expected.permute(order).flatten(2)
    for pair in ((actual, expected), (expected, actual)):
        layout = find_layout(*pair)
        assert torch.equal(layout.to_subject(pair[1]), pair[0])
        assert torch.equal(layout.to_reference(pair[0]), pair[1])


def test_report_plots_both_errors_and_its_next_step_repairs_a_wrong_fold(tmp_path):
    def fold_chain(epsilon):
        model = build_chain()
        for index in (0, 3):
            model[index + 1].eps = epsilon
            model[index] = fuse_conv_bn_eval(model[index], model[index + 1])
            model[index + 1] = nn.Identity()
        return model

    model, reference = fold_chain(1.0), build_chain()
    result = dnnfl.localize(model, INPUTS, reference=reference)
    points, page = result.comparison.points, result.report().page()
    assert [point.name for point in points if point.own > 1e-4] == ["0", "3"]
    assert points[-1].accumulated > 1e-2 > points[-1].own
    chart = next(s for s in page.sections if s.title == "Error along the network").blocks[0]
    assert list(chart.series) == ["own", "accumulated"] and "`dnnfl repair`" in page.advice
    result.report().write(tmp_path / "report")
    record = json.loads((tmp_path / "report" / "result.json").read_text())
    assert [cause["layers"] for cause in record["causes"]] == [["0", "3"]]

    repair = dnnfl.repair(model, INPUTS, reference=reference, baselines=False)
    repair.save(tmp_path / "repaired.safetensors")
    model.load_state_dict(load_file(tmp_path / "repaired.safetensors"))
    assert dnnfl.localize(model, INPUTS, reference=reference).verdict == "no-failures"


def test_repair_names_the_module_and_argument_of_a_fault_in_code():
    model = build_chain()
    model[3].dilation = model[3].padding = (2, 2)
    repair = dnnfl.repair(model, INPUTS, reference=build_chain())
    assert not repair.repaired
    assert "layer 3" in repair.summary and "dilation=2 for the reference's 1" in repair.summary

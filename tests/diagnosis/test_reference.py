import copy

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval, prune

from dnnfl_fast.diagnosis.reference import compare_with_reference
from dnnfl_fast.diagnosis.sampling import sample_cases
from dnnfl_fast.harness import open_harness
from tests import networks

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*quant:UserWarning")
INPUTS = torch.randn(160, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def run_comparison(model, reference, inputs=INPUTS, notes=None, **options):
    with open_harness(model, inputs, {"reference": reference} | options, True) as harness:
        finding = compare_with_reference(harness, sample_cases(harness), harness.reference)
        if notes is not None:
            notes.update(harness.notes)
        return finding


def list_confirmed(finding):
    return [(suspect.layer, suspect.index) for suspect in finding.suspects if suspect.confirmed]


@pytest.fixture
def pair():
    reference = networks.build_resnet().requires_grad_(False)
    return copy.deepcopy(reference), reference


def build_chain():
    torch.manual_seed(2)
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 8, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(2)),
        *(nn.Flatten(), nn.Linear(32, 4)),
    )
    model.eval().requires_grad_(False)[-1].bias.sub_(model(INPUTS).mean(0))
    return model


def test_faulty_layer_is_the_only_suspect_and_its_edit_restores_the_outputs(pair):
    model, reference = pair
    weight = model.blocks[0].conv2.weight
    weight.copy_(weight.flip(2, 3))
    before = copy.deepcopy(model.state_dict())
    finding = run_comparison(model, reference)
    (suspect,) = finding.suspects
    assert (finding.verdict, suspect.layer, suspect.index) == ("localized", "blocks.0.conv2", ())
    assert suspect.score == pytest.approx(1)
    assert suspect.trial.fixed > suspect.trial.control_fixed == suspect.trial.broken == 0
    assert torch.equal(suspect.edit.apply(model)(INPUTS), reference(INPUTS))
    assert all(torch.equal(before[key], new) for key, new in model.state_dict().items())


def test_error_in_few_channels_is_reported_per_channel(pair):
    model, reference = pair
    model.blocks[1].bn1.bias[[2, 5]] += 2
    finding = run_comparison(model, reference)
    assert set(list_confirmed(finding)) == {("blocks.1.conv1", (2,)), ("blocks.1.conv1", (5,))}
    assert torch.equal(finding.suspects[0].edit.apply(model)(INPUTS), reference(INPUTS))


def test_two_faults_are_both_found(pair):
    model, reference = pair
    model.stem.weight.mul_(-1)
    model.blocks[1].conv2.weight.mul_(-3)
    assert set(list_confirmed(run_comparison(model, reference))) == {
        ("stem", ()),
        ("blocks.1.conv2", ()),
    }


@pytest.mark.parametrize(
    ("index", "name", "value", "message"),
    [
        (4, "eps", 1.0, "eps=1 for the reference's 1e-05"),
        (3, "stride", (2, 2), "stride=2 for the reference's 1"),
        (3, "padding", (0, 0), "padding=0 for the reference's 1"),
        (3, "padding_mode", "circular", "padding_mode='circular'"),
        (5, "forward", torch.tanh, "applies tanh where the reference applies relu"),
        (7, "forward", lambda x: x, "omits the reference's relu"),
        (8, "forward", lambda x: F.adaptive_max_pool2d(x, 2), "applies adaptive_max_pool2d"),
    ],
)
def test_changed_operation_is_blamed_instead_of_the_adjacent_layer(index, name, value, message):
    model = build_chain()
    setattr(model[index], name, value)
    (suspect,) = run_comparison(model, build_chain()).suspects
    assert (suspect.layer, suspect.index, suspect.confirmed) == (str(index), (), True)
    assert message in suspect.evidence
    assert suspect.trial.fixed > 0
    assert suspect.edit is None


def test_a_fault_between_layers_is_named_by_its_site(pair):
    model, reference = pair
    block = model.blocks[0]
    block.forward = lambda x: torch.tanh(
        block.bn2(block.conv2(block.bn1(block.conv1(x)).relu())) + x
    )
    assert list_confirmed(run_comparison(model, reference)) == [("blocks.0.tanh#1", ())]


def test_a_folded_model_with_other_names_is_aligned():
    original = build_chain()
    model = nn.Sequential(
        nn.Sequential(fuse_conv_bn_eval(original[0], original[1]), nn.ReLU()),
        nn.Sequential(fuse_conv_bn_eval(original[3], original[4]), nn.ReLU()),
        copy.deepcopy(original[6:]),
    ).requires_grad_(False)
    model[1][0].weight.mul_(-1)
    (suspect,) = run_comparison(model, original).suspects
    assert (suspect.layer, suspect.index) == ("1.0", ())
    torch.testing.assert_close(suspect.edit.apply(model)(INPUTS), original(INPUTS))
    assert list_confirmed(run_comparison(original, model)) == [("3", ())]


def test_branches_that_run_in_another_order_are_aligned():
    class Branches(nn.Module):
        def __init__(self, order):
            super().__init__()
            torch.manual_seed(0)
            self.order, self.head = order, nn.Linear(8 * 256, 3)
            self.paths = nn.ModuleList(nn.Conv2d(3, 4, 1) for _ in order)

        def forward(self, x):
            results = {index: self.paths[index](x) for index in self.order}
            return self.head(torch.cat([results[0], results[1]], 1).flatten(1))

    model = Branches([1, 0]).requires_grad_(False)
    model.paths[0].weight.mul_(-1)
    assert [suspect.layer for suspect in run_comparison(model, Branches([0, 1])).suspects] == [
        "paths.0"
    ]


def test_layer_with_largest_gain_ranks_first_if_all_layers_differ(pair):
    model, reference = pair
    for name, module in model.named_modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            with torch.enable_grad():
                prune.l1_unstructured(module, "weight", 0.97 if name == "blocks.1.conv1" else 0.03)
    finding = run_comparison(model, reference)
    assert list_confirmed(finding) == [("blocks.1.conv1", ())]
    assert len({suspect.layer for suspect in finding.suspects}) == 6
    assert finding.suspects[0].edit.apply(model).blocks[1].conv1.weight_mask.all()


def test_evenly_distributed_error_is_unlocalized():
    reference = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(8)))
    for layer in reference:
        nn.init.orthogonal_(layer.weight)
    model = copy.deepcopy(reference).requires_grad_(False)
    for layer in model:
        layer.weight += 0.01 * torch.randn(32, 32)
    finding = run_comparison(model, reference, torch.randn(200, 32))
    assert (finding.verdict, list_confirmed(finding), len(finding.suspects)) == (
        "unlocalized",
        [],
        8,
    )


@pytest.mark.parametrize("int8", [False, True])
def test_miscalibrated_quantized_layer_is_localized(int8):
    fused = quantization.fuse_modules(build_chain(), [["0", "1", "2"], ["3", "4", "5"]])
    model = quantization.QuantWrapper(fused).train()
    model.qconfig = quantization.get_default_qat_qconfig(torch.backends.quantized.engine, 0)
    model = quantization.prepare_qat(model).eval()
    model(INPUTS)
    model.apply(quantization.disable_observer)
    clipped = model.module[3].activation_post_process
    clipped.scale /= 8
    clipped.activation_post_process.max_val /= 8
    finding = run_comparison(quantization.convert(model) if int8 else model, build_chain())
    assert list_confirmed(finding) == [("module.3", ())]
    assert "quantized" in finding.suspects[0].evidence
    assert finding.suspects[0].trial.fixed > finding.suspects[0].trial.control_fixed


def test_graph_valid_only_for_the_traced_batch_size_is_replayed(pair):
    model, reference = pair

    def assert_finite(module, inputs):
        assert inputs[0].isfinite().all()

    model.register_forward_pre_hook(assert_finite)
    model.blocks[1].conv1.weight.mul_(-1)
    assert list_confirmed(run_comparison(model, reference, INPUTS[:21])) == [("blocks.1.conv1", ())]


def test_nan_in_a_layer_is_localized_and_nan_inputs_are_dropped(pair):
    model, reference = pair
    model.blocks[0].bn1.running_var[4] = torch.nan
    inputs = INPUTS.clone()
    inputs[5] = torch.nan
    assert list_confirmed(run_comparison(model, reference, inputs)) == [("blocks.0.conv1", (4,))]


def test_single_input_is_localized_without_a_trial(pair):
    model, reference = pair
    model.head.weight.mul_(-1)
    model.head.bias.mul_(-1)
    (suspect,) = run_comparison(model, reference, INPUTS[:1]).suspects
    assert (suspect.layer, suspect.trial) == ("head", None)


def test_identical_models_have_no_failures(pair):
    finding = run_comparison(*pair)
    assert (finding.verdict, finding.suspects) == ("no-failures", [])


def test_unrelated_models_are_not_aligned(pair):
    model, _ = pair
    notes = {}
    assert run_comparison(model, networks.build_resnet(width=4), notes=notes) is None
    assert "nearly every layer differs" in notes["layer by layer"]
    dense = nn.Sequential(nn.Flatten(), nn.Linear(768, 3))
    assert run_comparison(model, dense, notes=notes) is None
    assert "from stem to head, compute no value" in notes["layer by layer"]


class SequenceModel(nn.Module):
    """Two inputs, two outputs, sequence-first values, and a group of units of every kind."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.position = nn.Embedding(20, 8), nn.Parameter(torch.randn(5, 8))
        self.norm, self.lstm = nn.LayerNorm(8), nn.LSTM(8, 8, num_layers=2)
        self.attention = nn.MultiheadAttention(8, 2)
        self.upsample = nn.ConvTranspose1d(8, 6, 2, stride=2, groups=2)
        self.head, self.auxiliary = nn.Linear(6, 3), nn.Linear(8, 2)
        self.gain = nn.Parameter(torch.tensor(2.0))
        self.register_buffer("phases", torch.arange(8.0))
        self.eval().requires_grad_(False)

    def forward(self, tokens, offsets):
        hidden = self.norm(self.embedding(tokens) + self.position + offsets).transpose(0, 1)
        states, (last_states, _) = self.lstm(hidden)
        hidden = hidden + 4 * states * self.phases.cos()
        hidden = hidden + self.attention(hidden, hidden, hidden, need_weights=False)[0]
        features = self.upsample(hidden.permute(1, 2, 0)).mean(2)
        return {"main": self.head(features), "extra": self.auxiliary(last_states[-1]) * self.gain}


SEQUENCES = {"tokens": torch.arange(60).view(12, 5) * 7 % 20, "offsets": INPUTS[:12, 0, :5, :8]}


def add_noise(model, *keys):
    damaged, generator = copy.deepcopy(model), torch.Generator().manual_seed(1)
    for key in keys:
        tensor = damaged.state_dict()[key]
        tensor += 0.5 * torch.randn(tensor.shape, generator=generator)
    return damaged


def assert_edits_restore(finding, model, reference):
    for suspect in finding.suspects:
        model = suspect.edit.apply(model)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("embedding.weight", "embedding"),
        ("position", "position"),
        ("norm.bias", "norm"),
        ("lstm.weight_hh_l1", "lstm.l1"),
        ("attention.in_proj_weight", "attention.in_proj"),
        ("attention.out_proj.weight", "attention.out_proj"),
        ("upsample.weight", "upsample"),
        ("auxiliary.weight", "auxiliary"),
        ("gain", "gain"),
        ("phases", "phases"),
    ],
)
def test_every_kind_of_unit_is_blamed_and_restored(key, name):
    reference = SequenceModel()
    model = add_noise(reference, key)
    finding = run_comparison(model, reference, SEQUENCES)
    assert (finding.verdict, [suspect.layer for suspect in finding.suspects]) == (
        "localized",
        [name],
    )
    assert key in finding.suspects[0].evidence
    assert_edits_restore(finding, model, reference)


def test_faults_in_separate_outputs_are_all_found():
    reference = SequenceModel()
    model = add_noise(reference, "norm.weight", "head.weight", "auxiliary.weight")
    finding = run_comparison(model, reference, SEQUENCES)
    assert {name for name, _ in list_confirmed(finding)} == {"norm", "head", "auxiliary"}
    assert_edits_restore(finding, model, reference)


def test_omitted_normalization_is_one_suspect():
    def build_model():
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(
            16, 2, 16, 0.0, F.silu, batch_first=True, norm_first=True
        )
        return nn.Sequential(nn.Linear(16, 16), layer, nn.Linear(16, 2))

    model = build_model()
    model[1].norm1.forward = lambda x: x
    (suspect,) = run_comparison(model, build_model(), INPUTS[:12, 0]).suspects
    assert (suspect.layer, suspect.confirmed) == ("1.norm1", True)


def test_weights_shared_by_two_layers_are_one_suspect():
    reference = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 8), nn.Linear(8, 20, bias=False))
    reference[2].weight = reference[0].weight
    model = add_noise(reference, "0.weight")
    (suspect,) = run_comparison(model, reference, SEQUENCES["tokens"]).suspects
    assert (suspect.layer, suspect.score) == ("0", pytest.approx(1))


class RoutedModel(nn.Module):
    """Its graph holds only for the traced inputs."""

    def __init__(self, scale=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.head, self.scale = nn.Linear(16, 8), nn.Linear(8, 3), scale

    def forward(self, x):
        rows = [row * (2 if row.sum() > 0 else self.scale) for row in self.stem(x)]
        return self.head(torch.stack(rows))


def test_faults_are_found_around_control_flow_that_depends_on_the_data():
    reference = RoutedModel()
    for key in ("stem.weight", "head.weight"):
        finding = run_comparison(model := add_noise(reference, key), reference, INPUTS[:20, 0, 0])
        assert list_confirmed(finding) == [(key.removesuffix(".weight"), ())]
        assert_edits_restore(finding, model, reference)


def test_weights_are_compared_if_the_graph_cannot_be_replayed():
    class NumpyModel(RoutedModel):
        def forward(self, x):
            return self.head(torch.from_numpy(self.stem(x).numpy() * self.scale))

    reference, notes = NumpyModel(), {}
    model = add_noise(reference, "stem.weight")
    finding = run_comparison(model, reference, INPUTS[:20, 0, 0], notes)
    assert list_confirmed(finding) == [("stem", ())]
    assert "cannot be replayed" in notes["layer by layer"]
    assert_edits_restore(finding, model, reference)
    finding = run_comparison(NumpyModel(3.0), reference, INPUTS[:20, 0, 0])
    assert (finding.verdict, finding.suspects) == ("unlocalized", [])
    assert "weights are equal" in finding.summary and "cannot be replayed" in finding.summary


@pytest.mark.parametrize("variant", ["float16", "bfloat16", "channels-last", "folded"])
def test_healthy_copy_is_not_localized_even_if_every_test_fails(variant):
    reference, model = build_chain(), build_chain()
    if variant == "folded":
        model[0], model[1] = fuse_conv_bn_eval(model[0], model[1]), nn.Identity()
    elif variant == "channels-last":
        model.to(memory_format=torch.channels_last)
    else:
        model.to(getattr(torch, variant))
    finding = run_comparison(model, reference, INPUTS[:16], tolerance=1e-12)
    assert finding.verdict in ("unlocalized", "no-failures") and not list_confirmed(finding)


def test_explicit_task_counts_changed_predictions_in_the_trial(pair):
    model, reference = pair
    model.blocks[0].conv2.weight.mul_(-1)
    changed_count = int((model(INPUTS).argmax(1) != reference(INPUTS).argmax(1)).sum())
    finding = run_comparison(model, reference, task="classification")
    assert f"disagree on {changed_count} of 160" in finding.summary
    assert 0 < finding.suspects[0].trial.fixed < changed_count


def test_zeroed_parameter_is_blamed_although_its_operation_has_no_effect():
    model, reference = SequenceModel(), SequenceModel()
    model.position.zero_()
    finding = run_comparison(model, reference, SEQUENCES)
    assert list_confirmed(finding) == [("position", ())]
    assert_edits_restore(finding, model, reference)


def test_wrongly_merged_adapter_is_localized_against_the_unmerged_model():
    class AdaptedLinear(nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base = base
            self.down, self.up = nn.Linear(16, 2, bias=False), nn.Linear(2, 16, bias=False)

        def forward(self, x):
            return self.base(x) + 4 * self.up(self.down(x))

    torch.manual_seed(0)
    blocks = ((nn.Linear(16, 16), nn.LayerNorm(16), nn.Tanh()) for _ in range(5))
    model = nn.Sequential(*(module for block in blocks for module in block)).requires_grad_(False)
    reference = copy.deepcopy(model)
    for index, scale in ((0, 4), (6, 1)):
        adapter = reference[index] = AdaptedLinear(reference[index]).requires_grad_(False)
        model[index].weight += scale * adapter.up.weight @ adapter.down.weight
    (suspect,) = run_comparison(model, reference, INPUTS[:12, 0, 0]).suspects
    assert (suspect.layer, suspect.confirmed) == ("6", True)


@pytest.mark.parametrize("chunk_size", [2, 8])
def test_model_that_splits_its_batch_is_compared_on_every_row(chunk_size):
    class Chunked(nn.Sequential):
        def forward(self, x):
            return torch.cat([nn.Sequential.forward(self, chunk) for chunk in x.split(chunk_size)])

    reference = Chunked(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))
    model = copy.deepcopy(reference)
    model[2].weight.data.neg_()
    finding = run_comparison(model, reference, torch.randn(400, 8))
    best = finding.suspects[0]
    assert (finding.verdict, best.layer) == ("localized", "2")
    assert best.trial.fixed == best.trial.inputs > chunk_size

import copy
import json

import pytest
import torch
from torch import nn

import dnnfl_fast as dnnfl
from dnnfl_fast.cli import main
from dnnfl_fast.diagnosis import auto, sampling
from dnnfl_fast.mutation import predict, sample
from tests import networks


def generate_images(count, seed):
    """Noisy copies of eight patterns."""
    patterns = torch.randn(8, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(8, (count,), generator=generator)
    return patterns[labels] + 2 * torch.randn(count, 3, 6, 6, generator=generator), labels


def train_model(model):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(150):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / 150)
        inputs, labels = generate_images(128, step + 1)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return model.eval()


@pytest.fixture(scope="module")
def models():
    torch.manual_seed(0)
    dense = nn.Linear(108, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 8)
    return {
        "residual": train_model(networks.Residual(16, 8)),
        "dense": train_model(nn.Sequential(nn.Flatten(), *dense)),
    }


DATA = generate_images(1000, 0)


def find_worst_mutant(model, operator, layer):
    mutants = sample(model, DATA[0], 12, operators=operator, layers=layer)
    return mutants[(predict(model, mutants, DATA[0]) == DATA[1]).sum(1).argmin()]


@pytest.mark.parametrize("name", ["residual", "dense"])
def test_healthy_model_is_unlocalized(models, name, device):
    result = dnnfl.localize(models[name], DATA, device=device)
    assert (result.verdict, result.passed + result.failed) == ("unlocalized", 1000)
    assert result.suspects and not any(suspect.confirmed for suspect in result.suspects)


@pytest.mark.parametrize("common_class", range(8))
def test_healthy_model_is_unlocalized_on_imbalanced_data(models, common_class):
    """An edit or a recipe that favors that class would remove many of the failures."""
    inputs, labels = generate_images(8000, 0)
    inputs += torch.randn(inputs.shape, generator=torch.Generator().manual_seed(1)) * 2
    rows = (labels == common_class) | (torch.arange(8000) < 40)
    assert dnnfl.localize(models["dense"], (inputs[rows], labels[rows])).verdict == "unlocalized"


@pytest.mark.parametrize("operator", ["WS", "NEB", "NAI", "NS", "SCALE"])
@pytest.mark.parametrize(("name", "layer"), [("residual", "blocks.0.conv1"), ("dense", "3")])
def test_damaged_unit_ranks_first(models, name, layer, operator, device):
    mutant = find_worst_mutant(models[name], operator, layer)
    result = dnnfl.localize(mutant.apply(models[name]), DATA, device=device)
    assert (result.suspects[0].layer, result.suspects[0].index) in mutant.locations


def test_trial_counts_match_edited_model_on_held_out_inputs(models):
    faulty = find_worst_mutant(models["dense"], "NAI", "3").apply(models["dense"])
    result = dnnfl.localize(faulty, DATA)
    best = result.suspects[0]
    assert (result.verdict, best.confirmed, best.trial.inputs) == ("localized", True, 500)
    assert str(best.trial) in best.evidence
    held_out = torch.randperm(1000, generator=torch.Generator().manual_seed(0))[500:]
    inputs, labels = (tensor[held_out] for tensor in DATA)
    before, after = (m(inputs).argmax(1) == labels for m in (faulty, best.edit.apply(faulty)))
    assert (best.trial.fixed, best.trial.broken) == ((after > before).sum(), (after < before).sum())
    assert best.trial.fixed - best.trial.broken > best.trial.control_fixed


def test_drift_evidence_needs_no_labels(models):
    mutant = find_worst_mutant(models["residual"], "SCALE", "blocks.1.conv1")
    result = dnnfl.localize(mutant.apply(models["residual"]), DATA[0], oracle="rotate")
    assert result.verdict == "anomalous"
    assert (result.suspects[0].layer, result.suspects[0].index) in mutant.locations


def test_harmless_drift_is_unconfirmed():
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(256, 8)
    model = train_model(nn.Sequential(*layers))
    model[4].weight.data[:, :16] *= 0.2
    model[1].running_var[0] *= 9
    model[4].weight.data[:, :16] *= 3
    result = dnnfl.localize(model, DATA)
    best = result.suspects[0]
    assert (result.verdict, best.layer, best.index) == ("anomalous", "0", (0,))
    assert "mean and variance" in best.evidence and not best.confirmed


@pytest.mark.parametrize("oracle", ["labels", "rotate"])
def test_harmless_outlier_weights_are_unconfirmed(models, oracle):
    model = copy.deepcopy(models["dense"])
    for tensor in model[3].parameters():
        tensor.data[4] *= 1000
    model[5].weight.data[:, 4] /= 1000
    result = dnnfl.localize(model, DATA, oracle=oracle)
    best = result.suspects[0]
    assert (best.layer, best.index, best.confirmed) == ("3", (4,), False)
    assert result.verdict in ("unlocalized", "anomalous")


def test_stale_statistics_localize_whole_layer(models):
    faulty = copy.deepcopy(models["residual"])
    faulty.blocks[1].bn1.running_var /= 30
    best = dnnfl.localize(faulty, DATA).suspects[0]
    assert (best.layer, best.index, best.confirmed) == ("blocks.1.conv1", (), True)
    assert best.trial.fixed > best.trial.broken


def test_first_layer_drift_ranks_first_but_is_unconfirmed():
    layers = [(nn.Conv2d(n, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for n in (3, 8, 8)]
    model = train_model(nn.Sequential(*sum(layers, ()), nn.Flatten(), nn.Linear(288, 8)))
    result = dnnfl.localize(model, (1.6 * DATA[0], DATA[1]))
    best = result.suspects[0]
    assert (best.layer, best.index, best.confirmed) == ("0", (), False)
    model[0].weight.data[2] *= 10
    best = dnnfl.localize(model, (1.6 * DATA[0], DATA[1])).suspects[0]
    assert (best.layer, best.index) == ("0", (2,))


def test_large_epsilon_ranks_its_layer_first(models):
    faulty = copy.deepcopy(models["residual"])
    faulty.blocks[1].bn1.eps = 3 * float(faulty.blocks[1].bn1.running_var.median())
    result = dnnfl.localize(faulty, DATA)
    assert (result.suspects[0].layer, result.suspects[0].index) == ("blocks.1.conv1", ())
    assert result.verdict in ("localized", "anomalous")


def test_shuffled_output_unit_ranks_first(models):
    mutant = find_worst_mutant(models["residual"], "WS", "head")
    best = dnnfl.localize(mutant.apply(models["residual"]), DATA).suspects[0]
    assert (best.layer, best.index) in mutant.locations


@pytest.mark.parametrize("operator", ["NAI", "NS"])
def test_gradients_need_no_labels_or_running_statistics(models, operator):
    mutant = find_worst_mutant(models["dense"], operator, "1")
    best = dnnfl.localize(mutant.apply(models["dense"]), DATA[0], oracle="rotate").suspects[0]
    assert (best.layer, best.index) in mutant.locations


@pytest.mark.parametrize("compared", [False, True])
def test_every_pass_halves_its_batch_when_memory_runs_out(models, monkeypatch, compared):
    mutant = find_worst_mutant(models["residual"], "SCALE", "blocks.1.conv1")
    faulty, pool = mutant.apply(models["residual"]), nn.functional.adaptive_avg_pool2d

    def adaptive_avg_pool2d(x, size):
        if len(x) > 100:
            raise torch.OutOfMemoryError
        return pool(x, size)

    def dispatch_pool(x, size):
        if torch.overrides.has_torch_function((x,)):
            return torch.overrides.handle_torch_function(adaptive_avg_pool2d, (x,), x, size)
        return adaptive_avg_pool2d(x, size)

    monkeypatch.setattr(nn.functional, "adaptive_avg_pool2d", dispatch_pool)
    reference = models["residual"] if compared else None
    result = dnnfl.localize(faulty, DATA, reference=reference, exact=True)
    best = result.suspects[0]
    assert "memory" in result.notes and best.trial.fixed > best.trial.broken
    assert (best.layer, best.index) in mutant.locations


def test_diagnosis_cost_is_independent_of_data_size(models, monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_SAMPLE_SIZE", 512)
    # The search for slices reads all inputs, and has its own bound.
    monkeypatch.setattr(auto, "diagnose_slices", lambda harness, cases, finding: (finding, []))
    model, rows = copy.deepcopy(models["dense"]), []
    model.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))

    def count_extra_rows(count):
        rows.clear()
        dnnfl.localize(
            model, generate_images(count, 0)[0], oracle="rotate", exact=True, pictures=False
        )
        return sum(rows) - 2 * count

    assert count_extra_rows(512) == count_extra_rows(4096) < 2 * 512


def test_input_element_limit_bounds_sample(models, monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_INPUT_ELEMENTS", 100 * DATA[0][0].numel())
    assert dnnfl.localize(models["dense"], DATA).notes["diagnosed on"] == "100 inputs"


def test_unaligned_reference_runs_once_per_input_and_is_noted(models):
    reference, rows = copy.deepcopy(models["residual"]), []
    reference.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    result = dnnfl.localize(models["dense"], DATA[0], reference=reference)
    assert 1000 <= sum(rows) < 1020
    assert "not compared" in result.notes["layer by layer"]


def test_inputs_with_nan_reference_outputs_are_excluded(models):
    reference = copy.deepcopy(models["dense"])
    reference.register_forward_hook(lambda _, __, out: out.where(out[:, :1] < 0, torch.nan))
    result = dnnfl.localize(models["dense"], DATA[0], reference=reference)
    assert result.spectrum.excluded and not result.failed
    assert "agrees with the reference" in result.summary


@pytest.mark.parametrize(
    ("method", "option"),
    [
        ("auto", {"exponent": 2}),
        ("deep-sbfl", {"negatives": "keep"}),
        ("deep-sbfl", {"threshold": 0.5}),
    ],
)
def test_unused_option_is_refused(models, method, option):
    with pytest.raises(dnnfl.InputError, match=f"{next(iter(option))} has no effect"):
        dnnfl.localize(models["dense"], DATA, method=method, **option)


@pytest.mark.parametrize("oracle", [None, "labels"])
def test_reference_finds_changed_operation_under_either_oracle(models, oracle):
    faulty = copy.deepcopy(models["residual"])
    faulty.blocks[0].conv2.padding_mode = "circular"
    result = dnnfl.localize(faulty, DATA, reference=models["residual"], oracle=oracle)
    best = result.suspects[0]
    assert (result.verdict, best.layer, best.index) == ("localized", "blocks.0.conv2", ())


def test_model_without_usable_graph_is_diagnosed(models):
    mutant = find_worst_mutant(models["dense"], "SCALE", "3")
    faulty = mutant.apply(models["dense"])
    faulty[2].register_forward_hook(lambda _, __, output: output if output.sum() >= 0 else None)
    result = dnnfl.localize(faulty, DATA)
    assert result.notes["runner"] != "fused"
    assert (result.suspects[0].layer, result.suspects[0].index) in mutant.locations


def test_layers_and_unit_options_restrict_suspects(models):
    faulty = find_worst_mutant(models["residual"], "SCALE", "blocks.0.conv1").apply(
        models["residual"]
    )
    inside = dnnfl.localize(faulty, DATA, layers=["blocks.1"]).suspects
    assert {suspect.layer for suspect in inside} == {"blocks.1.conv1", "blocks.1.conv2"}
    assert dnnfl.localize(faulty, DATA, layers=["blocks.1"], unit="layer").neurons == 2
    layers = dnnfl.localize(faulty, DATA, unit="layer").suspects
    assert (len(layers), layers[0].layer, layers[0].index) == (6, "blocks.0.conv1", ())
    assert dnnfl.localize(faulty, DATA, unit="element").verdict == "ranked"


@pytest.mark.parametrize("count", [1, 2, 9])
def test_too_few_inputs_confirm_nothing(models, count):
    inputs = DATA[0][:count]
    wrong = (models["residual"](inputs).argmax(1) + torch.arange(1, count + 1) % 7 + 1) % 8
    assert dnnfl.localize(models["residual"], (inputs, wrong)).verdict == "unlocalized"


def test_without_failures_a_healthy_model_has_no_suspects(models):
    model = models["residual"]
    result = dnnfl.localize(model, (DATA[0], model(DATA[0]).argmax(1)))
    assert (result.verdict, result.suspects) == ("no-failures", [])


def test_single_pass_iterator_is_fully_counted(models):
    stream = zip(DATA[0].split(64), DATA[1].split(64), strict=True)
    result = dnnfl.localize(models["dense"], stream)
    assert result.passed + result.failed == 1000


def test_fail_on_sets_exit_status(image_directory, capsys):
    command = [
        "localize",
        f"{networks.__file__}:build_resnet",
        str(image_directory),
        "--json",
        "--fail-on",
    ]
    assert main([*command, "nonfinite", "skipped"]) == 0
    record = json.loads(capsys.readouterr().out)
    assert "evidence" in record["suspects"][0]
    assert main([*command, "failures"]) == main([*command, record["verdict"]]) == 1
    assert main([*command, "localized", "--method", "ochiai"]) == 2


@pytest.mark.parametrize("seed", [13, 23, 29, 53])
def test_lowering_confidence_at_chance_level_confirms_nothing(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Flatten(), nn.Linear(144, 3))
    noise = torch.rand(200, 1, 8, 8), torch.randint(3, (200,))
    assert dnnfl.localize(model, noise).verdict == "anomalous"


def test_training_mode_is_reported_and_left_unchanged(models):
    model = copy.deepcopy(models["residual"]).train()
    result = dnnfl.localize(model, data := (DATA[0][:100], DATA[1][:100]))
    assert "call eval()" in result.summary and "training mode" in result.notes
    assert model.training
    assert "training mode" not in dnnfl.localize(model.eval(), data).notes

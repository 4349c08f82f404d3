"""Every public analysis on a GPU, against its result on the CPU.

Counts have small tolerances, since rounding can move a value across a threshold. Searches and
training amplify rounding, so their results are validated on the CPU and compared in aggregate.
"""

import copy
import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dnnfl_fast as dnnfl
from dnnfl_fast import adequacy, generate, mutation
from tests.networks import Block

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
GPU = torch.device("cuda")
SEED = 0
CLASS_COUNT = 6
FAULT = ("4", (5,))
CRITERIA = [*adequacy.CRITERIA, "nc:0.5,scaling=minmax", "tknc:3"]


@pytest.fixture(autouse=True)
def disable_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def move_to_gpu(value):
    if isinstance(value, nn.Module | torch.Tensor):
        return copy.deepcopy(value).to(GPU)
    if isinstance(value, dict):
        return {key: move_to_gpu(item) for key, item in value.items()}
    return tuple(map(move_to_gpu, value)) if isinstance(value, tuple) else value


@pytest.fixture(params=["device_option", "resident"])
def run_on_gpu(request):
    """Calls an analysis with CPU arguments and `device=`, or with its arguments on the GPU."""

    def run_analysis(analysis, *args, **kwargs):
        if request.param == "device_option":
            return analysis(*args, **kwargs, device=GPU.type)
        return analysis(*move_to_gpu(args), **move_to_gpu(kwargs))

    return run_analysis


def make_dataset(count, seed):
    """A smooth template per class, blended with noise: 3 × 16 × 16 pixels in [0, 1]."""
    templates = torch.rand(CLASS_COUNT, 3, 4, 4, generator=torch.Generator().manual_seed(SEED))
    generator = torch.Generator().manual_seed(SEED + seed)
    labels = torch.arange(count) % CLASS_COUNT
    coarse = 0.3 * templates[labels] + 0.4 * torch.rand(count, 3, 4, 4, generator=generator)
    noise = 0.3 * torch.rand(count, 3, 16, 16, generator=generator)
    return F.interpolate(coarse, 16, mode="bilinear") + noise, labels


@pytest.fixture(scope="module")
def train_data():
    return make_dataset(768, seed=1)


@pytest.fixture(scope="module")
def data():
    return make_dataset(384, seed=2)


@pytest.fixture(scope="module")
def trained_model(train_data):
    torch.manual_seed(SEED)
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(), Block(16)),
        *(nn.Flatten(), nn.Linear(256, 16), nn.ReLU(), nn.Linear(16, CLASS_COUNT)),
    )
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    batches = list(zip(*(tensor.split(48) for tensor in train_data), strict=True))
    for inputs, labels in batches * 4:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels, label_smoothing=0.1).backward()
        optimizer.step()
    return model.eval()


@pytest.fixture
def model(trained_model):
    return copy.deepcopy(trained_model)


@pytest.fixture
def faulty_model(trained_model):
    faulty = copy.deepcopy(trained_model)
    layer, (channel,) = FAULT
    with torch.no_grad():
        faulty.get_submodule(layer).weight[channel] *= 30
    return faulty


class SequenceClassifier(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.recurrent = kind(5, 12, num_layers=2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(24, 4, bias=False)

    def forward(self, inputs):
        return 10 * self.head(self.recurrent(inputs)[0].mean(1))


@torch.no_grad()
def compute_logits(model, inputs):
    return copy.deepcopy(model).cpu()(inputs.cpu())


def compute_accuracy(model, data):
    return float((compute_logits(model, data[0]).argmax(1) == data[1]).float().mean())


def compute_relative_error(actual, expected):
    return float((actual.cpu() - expected).norm() / expected.norm())


def assert_labels_match(actual, expected):
    assert actual.shape == expected.shape
    assert (actual.cpu() != expected).float().mean() <= 0.005


def assert_report_is_written(result, output_directory):
    result.write(output_directory)
    assert json.loads((output_directory / "result.json").read_text())
    assert "</html>" in (output_directory / "report.html").read_text()


def assert_same_diagnosis(actual, expected):
    assert actual.verdict == expected.verdict == "localized"
    for result in (actual, expected):
        assert (result.suspects[0].layer, result.suspects[0].index) == FAULT
    assert actual.failed == pytest.approx(expected.failed, abs=2)
    trial, expected_trial = actual.suspects[0].trial, expected.suspects[0].trial
    assert trial.fixed == pytest.approx(expected_trial.fixed, rel=0.1, abs=3)


def test_localize_finds_the_fault_and_writes_its_report(run_on_gpu, faulty_model, data, tmp_path):
    actual = run_on_gpu(dnnfl.localize, faulty_model, data)
    assert_same_diagnosis(actual, dnnfl.localize(faulty_model, data))
    assert actual.notes["runner"] == "fused"
    assert_report_is_written(actual, tmp_path)
    assert actual.details.examples[0].images
    assert "data:image/" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_localize_finds_the_fault_in_half_precision(faulty_model, data, precision):
    actual = dnnfl.localize(faulty_model, data, device=GPU, precision=precision)
    assert actual.verdict == "localized"
    assert (actual.suspects[0].layer, actual.suspects[0].index) == FAULT


@pytest.mark.parametrize("scenario", ["healthy", "unlabelled", "nan", "shifted_labels"])
def test_localize_reaches_the_same_verdict(run_on_gpu, model, data, scenario, tmp_path):
    if scenario == "nan":
        model[4].weight.data[5, 0, 0, 0] = torch.nan
    variants = {"unlabelled": data[0], "shifted_labels": (data[0], (data[1] + 1) % CLASS_COUNT)}
    data = variants.get(scenario, data)
    actual, expected = run_on_gpu(dnnfl.localize, model, data), dnnfl.localize(model, data)
    assert actual.verdict == expected.verdict
    assert actual.failed == pytest.approx(expected.failed, abs=4)
    if scenario == "nan":
        assert actual.suspects[0].layer == expected.suspects[0].layer
    assert_report_is_written(actual, tmp_path)


def test_reference_comparison(run_on_gpu, faulty_model, model, data, tmp_path):
    actual = run_on_gpu(dnnfl.localize, faulty_model, data[0], reference=model)
    expected = dnnfl.localize(faulty_model, data[0], reference=model)
    assert_same_diagnosis(actual, expected)
    assert actual.suspects[0].score == pytest.approx(expected.suspects[0].score, abs=0.01)
    assert_report_is_written(actual, tmp_path)


def test_reference_comparison_finds_a_fault_below_the_rounding_of_tf32(run_on_gpu, model, data):
    changed = copy.deepcopy(model)
    changed[4].weight.data *= 1.004
    modes, cudnn = set(), torch.backends.cudnn
    options = {"reference": model, "progress": lambda *_: modes.add(cudnn.allow_tf32)}
    with cudnn.flags(enabled=True, allow_tf32=True):
        result = run_on_gpu(dnnfl.localize, changed, data[0], **options)
        assert cudnn.allow_tf32
    assert modes == {False}
    assert (result.verdict, result.suspects[0].layer) == ("localized", "4")


@pytest.mark.parametrize("method", ["deep-sbfl", "deep-sbfl-backward"])
def test_deep_sbfl(run_on_gpu, faulty_model, data, method, tmp_path):
    options = {"method": method, "exponent": 2.0, "top": 1000}
    results = (
        run_on_gpu(dnnfl.localize, faulty_model, data, **options),
        dnnfl.localize(faulty_model, data, **options),
    )
    actual, expected = ({(s.layer, s.index): s.score for s in r.suspects} for r in results)
    assert actual == pytest.approx(expected, rel=0.05, abs=0.002)
    assert_report_is_written(results[0], tmp_path)


@pytest.mark.parametrize("suspects", [None, [FAULT]], ids=["diagnosed", "given"])
def test_repair(run_on_gpu, faulty_model, data, suspects, tmp_path):
    options = {"steps": 5, "baselines": suspects is None}
    actual = run_on_gpu(dnnfl.repair, faulty_model, data, suspects, **options)
    expected = dnnfl.repair(faulty_model, data, suspects, **options)
    assert actual.repaired and expected.repaired
    assert actual.suspects[0] == expected.suspects[0]
    assert actual.baselines.keys() == expected.baselines.keys()
    assert actual.before == pytest.approx(expected.before, abs=0.03)
    accuracies = [compute_accuracy(r.apply(faulty_model), data) for r in (actual, expected)]
    assert accuracies[0] == pytest.approx(accuracies[1], abs=0.05)
    assert_report_is_written(actual, tmp_path)


def assert_same_coverage(actual, expected, criterion):
    assert actual[criterion].items == expected[criterion].items
    assert actual[criterion].covered == pytest.approx(expected[criterion].covered, rel=0.02, abs=3)
    assert expected[criterion].covered > 0


def disable_clustering(criterion):
    """k-means is unstable under a change of one bit in its input."""
    return f"{criterion}:clusters=1" if criterion.endswith("npc") else criterion


@pytest.mark.parametrize("criterion", [disable_clustering(name) for name in CRITERIA])
def test_coverage(run_on_gpu, model, train_data, data, criterion):
    needs_training = adequacy.criteria.parse_criterion(criterion).profile_part
    options = {"criteria": criterion, "train": train_data if needs_training else None}
    actual = run_on_gpu(dnnfl.coverage, model, data[0], **options)
    assert_same_coverage(actual, dnnfl.coverage(model, data[0], **options), criterion)


@pytest.mark.parametrize("unit", ["channel", "element"])
def test_coverage_with_a_profile_saved_from_the_gpu(model, train_data, data, unit, tmp_path):
    criteria = CRITERIA if unit == "channel" else ["nc", "kmnc:10", "nbc", "snac", "tknc"]
    options = {"criteria": criteria, "unit": unit}
    adequacy.fit(model, train_data, device=GPU, **options).save(tmp_path / "profile")
    options["train"] = adequacy.Profile.load(tmp_path / "profile")
    actual = dnnfl.coverage(model, data[0], device=GPU, **options)
    expected = dnnfl.coverage(model, data[0], **options)
    for criterion in criteria:
        assert_same_coverage(actual, expected, criterion)
    assert_report_is_written(actual, tmp_path / "report")


def test_critical_paths_refuse_nan_that_a_fused_relu_would_hide(run_on_gpu, data):
    model = nn.Sequential(nn.Conv2d(3, 8, 16), nn.ReLU(), nn.Flatten(), nn.Linear(8, 4))
    inputs = data[0][:8].index_fill(0, torch.tensor([5]), torch.nan)
    with pytest.raises(dnnfl.InputError, match="input 5"):
        run_on_gpu(adequacy.critical_paths, model, inputs)


def test_critical_paths_and_masking(run_on_gpu, model, data):
    inputs = data[0][:96]
    actual = run_on_gpu(adequacy.critical_paths, model, inputs)
    for layer, expected in adequacy.critical_paths(model, inputs).relevance.items():
        assert compute_relative_error(actual.relevance[layer], expected) < 0.02, layer
    actual = run_on_gpu(adequacy.masking_inconsistency, model, inputs)
    expected = adequacy.masking_inconsistency(model, inputs)
    assert (actual.path, actual.rest) == pytest.approx((expected.path, expected.rest), abs=0.05)


@pytest.mark.parametrize(
    "method",
    [
        *adequacy.rankers.METHODS,
        *(f"{order}-{key}" for order in ("ctm", "cam") for key in ("nc:0.5", "kmnc:20", "tknc")),
        *("cam-nbc", "cam-dsc", "cam-snpc:clusters=1"),
    ],
)
def test_prioritize(run_on_gpu, model, train_data, data, method, tmp_path):
    options = {"method": method}
    if method == "lcr":
        options["mutants"] = mutation.sample(model, data[0], 24, ratio=0.2)
    elif (criterion := adequacy.rankers.parse_method(method).criterion) and criterion.profile_part:
        options["train"] = train_data
    result = run_on_gpu(dnnfl.prioritize, model, data, **options)
    actual, expected = result[method], dnnfl.prioritize(model, data, **options)[method]
    assert sorted(actual.order.tolist()) == list(range(len(data[0])))
    assert (actual.scores[actual.order].diff() <= 0).all()
    if method.startswith("cam-"):
        # One different tie changes the rest of a greedy order, but not the total coverage.
        for reduce in (torch.sum, torch.max):
            total = int(reduce(expected.scores))
            assert int(reduce(actual.scores)) == pytest.approx(total, rel=0.02, abs=3)
    else:
        matches = torch.isclose(actual.scores.double(), expected.scores.double(), 1e-2, 1e-3)
        assert matches.float().mean() >= 0.97
    assert_report_is_written(result, tmp_path)


@pytest.mark.parametrize("exact", [False, True])
def test_integrated_gradients(model, data, exact):
    inputs, targets = data[0][:10], data[1][:10]
    expected = dnnfl.attribute(model, inputs, targets, 20, exact=True)
    actual = dnnfl.attribute(*move_to_gpu((model, inputs, targets)), 20, exact=exact)
    assert (actual.runner == "fused") != exact, actual.runner
    assert actual.values.device.type == GPU.type
    assert compute_relative_error(actual.values, expected.values) < 0.01
    assert compute_relative_error(actual.change, expected.change) < 1e-3


def test_integrated_gradients_in_half_precision(model, data):
    inputs, targets = data[0][:10], data[1][:10]
    expected = dnnfl.integrated_gradients(model, inputs, targets, exact=True)
    actual = dnnfl.attribute(move_to_gpu(model).half(), move_to_gpu(inputs), targets)
    assert compute_relative_error(actual.values, expected) < 0.1


@pytest.mark.parametrize("on_gpu", ["model", "inputs"])
def test_integrated_gradients_refines_across_devices(model, data, on_gpu):
    arguments = {"model": model, "inputs": data[0][:4]}
    options = {"steps": 16, "tolerance": 1e-9, "baseline": data[0][4:8]}
    expected = dnnfl.attribute(**arguments, **options)
    arguments[on_gpu] = move_to_gpu(arguments[on_gpu])
    actual = dnnfl.attribute(**arguments, **options)
    assert actual.values.device == arguments["inputs"].device
    assert actual.steps.tolist() == [16] * 4
    assert compute_relative_error(actual.values, expected.values) < 0.02


def test_concept_masks_and_iou():
    values = torch.randn(8, 3, 32, 32) * F.interpolate(torch.rand(8, 1, 4, 4), 32) ** 4
    actual, expected = dnnfl.concept_masks(values.to(GPU)), dnnfl.concept_masks(values)
    assert_labels_match(actual, expected)
    torch.testing.assert_close(dnnfl.iou(*actual.chunk(2)).cpu(), dnnfl.iou(*actual.cpu().chunk(2)))


def test_explain(run_on_gpu, model, data, tmp_path):
    actual = run_on_gpu(dnnfl.explain, model, data[0][:24], steps=8)
    expected = dnnfl.explain(model, data[0][:24], steps=8)
    assert actual.notes["gradients"] == "fused"
    matches = [
        one.outcome == other.outcome and abs((one.iou or 0) - (other.iou or 0)) < 0.05
        for one, other in zip(actual.pairs, expected.pairs, strict=True)
    ]
    assert sum(matches) >= 0.9 * len(matches)
    assert_report_is_written(actual, tmp_path)


@pytest.mark.parametrize("operator", mutation.OPERATORS)
def test_mutants_predict(model, data, operator):
    inputs = data[0][:128]
    mutants = mutation.sample(move_to_gpu(model), inputs, 8, operators=operator)
    expected = torch.stack([compute_logits(m.apply(model), inputs).argmax(1) for m in mutants])
    assert_labels_match(mutation.predict(move_to_gpu(model), mutants, inputs), expected)


def test_mutants_assess(run_on_gpu, model, data, tmp_path):
    mutants = mutation.sample(model, data[0], 30) + mutation.sample(model, data[0], 10, ratio=0.5)
    actual = run_on_gpu(mutation.assess, model, data, mutants)
    expected = mutation.assess(model, data, mutants)
    assert actual.notes["runner"] == "fused" and expected.scores.changes.sum() > 0
    for name in ("changes", "errors"):
        counts = getattr(actual.scores, name), getattr(expected.scores, name)
        torch.testing.assert_close(*counts, rtol=0, atol=2)
    assert_report_is_written(actual, tmp_path)


def test_mutants_detect(model, data):
    inputs, mutants = data[0][:64], mutation.sample(model, data[0], 60, ratio=0.3)
    actual = mutation.detect(move_to_gpu(model), mutants, inputs.to(GPU), 0.2)
    expected = mutation.detect(model, mutants, inputs, 0.2)
    assert sum(one != other for one, other in zip(actual, expected, strict=True)) <= 2


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_mutants(kind):
    model, inputs = SequenceClassifier(kind).eval(), torch.randn(64, 6, 5)
    mutants = mutation.recurrent.sample(move_to_gpu(model), inputs, 18)
    gpu_arguments = move_to_gpu(model), mutants, inputs.to(GPU)
    expected = torch.stack([compute_logits(m.apply(model), inputs).argmax(1) for m in mutants])
    assert_labels_match(mutation.recurrent.predict(*gpu_arguments), expected)
    assert_labels_match(mutation.predict(*gpu_arguments), expected)
    actual = mutation.recurrent.ks2(*gpu_arguments).cpu()
    expected = mutation.recurrent.ks2(model, mutants, inputs)
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("analysis", ["integrated_gradients", "retrain", "deepxplore"])
def test_recurrent_models_are_differentiable(analysis):
    model, inputs = SequenceClassifier(nn.LSTM).eval(), torch.rand(32, 6, 5)
    labels = torch.arange(32) % 4

    def run_analysis(model):
        if analysis == "integrated_gradients":
            return dnnfl.integrated_gradients(model, inputs, labels, 8)
        if analysis == "retrain":
            return compute_logits(dnnfl.retrain(model, (inputs, labels), epochs=2), inputs)
        findings = generate.deepxplore(model, inputs, queries=4, layers=["head"])
        return torch.tensor(float(findings.queries))

    assert compute_relative_error(run_analysis(move_to_gpu(model)), run_analysis(model)) < 0.05


@pytest.mark.parametrize(("method", "queries"), [("bet", 100), ("deepxplore", 10)])
def test_fuzz(run_on_gpu, model, data, method, queries, tmp_path):
    options = {"method": method, "queries": queries, "count": 24, "epsilon": 24 / 255}
    actual = run_on_gpu(dnnfl.fuzz, model, data, **options)
    expected = dnnfl.fuzz(model, data, **options)
    assert len(actual) and actual.success_rate == pytest.approx(expected.success_rate, abs=0.2)
    assert torch.equal(compute_logits(model, actual.inputs).argmax(1), actual.predictions[:, 0])
    assert (actual.predictions[:, 0] != data[1][actual.source]).all()
    assert (actual.inputs - data[0][actual.source]).abs().max() <= 24.51 / 255
    assert actual.lossless.all()
    assert torch.equal(actual.inputs, (actual.inputs * 255).round() / 255)
    assert_report_is_written(actual, tmp_path)


@pytest.mark.parametrize("version", ["int8", "float16"])
def test_fuzz_against_a_version(run_on_gpu, model, data, version):
    options = {"against": version, "queries": 40, "count": 12, "epsilon": 24 / 255}
    actual = run_on_gpu(dnnfl.fuzz, model, data, **options)
    expected = dnnfl.fuzz(model, data, **options)
    assert len(actual.searched) == pytest.approx(len(expected.searched), abs=1)
    assert {each.queries for each in actual.searched} == {40}
    assert (actual.predictions[:, 0] != actual.predictions[:, 1]).all()


@pytest.mark.parametrize("statistics", [False, True])
def test_retrain(run_on_gpu, faulty_model, data, statistics):
    options = {"epochs": 1, "statistics": statistics}
    actual = compute_logits(run_on_gpu(dnnfl.retrain, faulty_model, data, **options), data[0])
    expected = compute_logits(dnnfl.retrain(faulty_model, data, **options), data[0])
    before = compute_logits(faulty_model, data[0])
    assert compute_relative_error(actual - before, expected - before) < 0.1


def test_combined_loop(run_on_gpu, model, train_data, data, tmp_path):
    arguments = model, train_data, make_dataset(96, seed=3), data
    options = {"rounds": 1, "parents": 8, "queries": 20, "mutants": 4}
    actual = run_on_gpu(generate.combined_loop, *arguments, **options)
    expected = generate.combined_loop(*arguments, **options)
    assert actual.inputs == expected.inputs
    assert actual.before == pytest.approx(expected.before, abs=0.01)
    assert actual.after == pytest.approx(compute_accuracy(actual.model, data), abs=0.01)
    assert_report_is_written(actual, tmp_path)


def test_compare_runs_without_tf32(model, data):
    modes, cudnn = set(), torch.backends.cudnn
    models = [copy.deepcopy(model) for _ in range(3)]
    with cudnn.flags(enabled=True, allow_tf32=True):
        dnnfl.compare(models, data, device=GPU, progress=lambda *_: modes.add(cudnn.allow_tf32))
        assert cudnn.allow_tf32
    assert modes == {False}


@pytest.mark.parametrize("tolerance", [None, 0.01])
def test_compare(run_on_gpu, model, faulty_model, data, tolerance, tmp_path):
    implementations = {"first": model, "second": copy.deepcopy(model), "faulty": faulty_model}
    actual = run_on_gpu(dnnfl.compare, implementations, data, tolerance=tolerance)
    expected = dnnfl.compare(implementations, data, tolerance=tolerance)
    assert actual.dissenters == expected.dissenters == ["faulty"]
    torch.testing.assert_close(actual.agreement, expected.agreement, rtol=0, atol=2)
    assert_report_is_written(actual, tmp_path)

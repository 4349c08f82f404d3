import copy
import csv
import json

import pytest
import torch

import dnnfl_fast as dnnfl
from dnnfl_fast import evaluation
from dnnfl_fast.cli import main
from dnnfl_fast.data import ImageFolder, Recipe
from dnnfl_fast.diagnosis import Localization, find_unit_sites
from dnnfl_fast.evaluation import Benchmark, Case, CaseResult, benchmark, fault_rank
from dnnfl_fast.mutation.tracing import borrow_and_trace
from dnnfl_fast.spectra import Suspect
from tests import networks


@pytest.fixture(scope="module")
def subject():
    model = networks.build_resnet()
    inputs = torch.randn(60, 3, 16, 16)
    predictions = model(inputs).argmax(1)
    labels = torch.where(torch.arange(60) % 5 == 0, (predictions + 1) % 3, predictions)
    return model, inputs, {"predictions": predictions, "labels": labels}


def test_kept_mutants_and_failure_rates_match_mutated_copies(subject, device):
    model, inputs, expected = subject
    labels = expected["labels"]
    mutants = dnnfl.mutation.sample(model, inputs, count=14)
    options = {"methods": "random", "min_change": 0.2, "device": device}
    result = benchmark(model, (inputs, labels), mutants, **options)
    expected_rows = []
    for mutant in mutants:
        predicted = mutant.apply(model)(inputs).argmax(1)
        lost_count = 48 - int((predicted == labels).sum())
        for oracle, expected_labels in expected.items() if abs(lost_count) > 12 else ():
            expected_rows.append(
                (
                    mutant.locations,
                    oracle,
                    int((predicted != expected_labels).sum()) / 60,
                    lost_count / 60,
                )
            )
    assert 0 < result.cases < result.candidates == 14
    assert (result.accuracy, result.units) == (0.8, 43)
    actual_rows = [
        (o.case.locations, o.oracle, o.failing, o.accuracy_drop) for o in result.outcomes
    ]
    assert actual_rows == expected_rows


def test_shared_pass_ranks_match_localize(subject):
    model, inputs, expected = subject
    with borrow_and_trace(model, inputs) as (borrowed, trace, _):
        sites = {unit: site.name for unit, site in find_unit_sites(borrowed, trace).items()}
    options_by_method = {
        "deep-sbfl": {"method": "deep-sbfl"},
        "deep-sbfl-backward": {"method": "deep-sbfl-backward"},
        "deep-sbfl-backward-keep": {"method": "deep-sbfl-backward", "negatives": "keep"},
        "ochiai": {"method": "ochiai", "layers": list(sites.values())},
    }
    methods = list(options_by_method)
    result = benchmark(model, (inputs, expected["labels"]), count=3, batch_size=25, methods=methods)
    for outcome in result.outcomes:
        faulty, data = outcome.case.build(model), (inputs, expected[outcome.oracle])
        for name, options in options_by_method.items():
            locations = outcome.case.locations
            locations = (
                [(sites[layer], index) for layer, index in locations]
                if "layers" in options
                else locations
            )
            localization = dnnfl.localize(faulty, data, **options)
            assert outcome.ranks[name] == fault_rank(localization, locations), name


def test_custom_cases_and_methods_on_unlabelled_data(subject, monkeypatch):
    def scale_filter(model):
        model = copy.deepcopy(model)
        model.stem.weight.data[5] *= 50
        return model

    def rank_by_weight_norm(trial):
        layers = {name: trial.model.get_submodule(name) for name in trial.units}
        return {
            name: layer.weight.detach().flatten(1).norm(dim=1) for name, layer in layers.items()
        }

    monkeypatch.setitem(evaluation.METHODS, "norm", rank_by_weight_norm)
    cases = [
        Case("loud", scale_filter, [("stem", (5,))]),
        Case("same", copy.deepcopy, [("stem", (5,))]),
    ]
    result = benchmark(*subject[:2], cases, methods=["norm", "deep-sbfl"], limit=25)
    assert (result.oracles, result.accuracy, result.inputs) == (["predictions"], None, 20)
    assert result.outcomes[0].ranks["norm"] == 1
    assert result.outcomes[1].ranks["deep-sbfl"] == 22  # Nothing fails, so all 43 tie.
    assert result.figures(by="accuracy drop") == []


@pytest.mark.parametrize(
    ("verdict", "layer", "index", "expected_verdict", "expected_grade"),
    [
        ("localized", "stem", (5,), "localized", "correct"),
        ("localized", "stem", (4,), "localized", "wrong"),
        ("localized", "head", (), "localized", "wrong"),
        ("localized", "stem", (), "localized", "none"),
        ("anomalous", "stem", (5,), "localized", "none"),
        ("inputs", "stem", (5,), "localized", "wrong"),
        ("labels", "stem", (5,), "inputs", "wrong"),
        ("inputs", "head", (), "inputs", "correct"),
    ],
)
def test_verdict_is_graded_by_first_suspect(
    subject, monkeypatch, verdict, layer, index, expected_verdict, expected_grade
):
    def diagnose(trial):
        suspects = [Suspect(layer, index, 1.0, 1, 1, 1), Suspect("stem", (5,), 0.5, 2, 1, 1)]
        return Localization(verdict, "", suspects, "auto", "channel", 43, trial.spectrum)

    monkeypatch.setitem(evaluation.METHODS, "auto", diagnose)
    case = Case("same", copy.deepcopy, [("stem", (5,))], "kind", expected_verdict)
    result = benchmark(*subject[:2], [case], methods="auto,random", healthy=False)
    auto, random = result.figures(by="operator")
    assert result.outcomes[0].confirmation == expected_grade
    assert auto.confirmed == (expected_grade == "correct")
    assert auto.wrongly_confirmed == (expected_grade == "wrong")
    assert random.confirmed is random.wrongly_confirmed is None


def test_breakdowns_and_the_papers_totals():
    rows = [("NAI", "a", 0.005, -0.1, 1), ("NAI", "b", 0.02, 0.002, 7), ("GF", "b", 0.5, 0.3, 160)]
    outcomes = [
        CaseResult(
            Case("", None, [(layer, (0,))], operator), "predictions", failing, drop, {"m": rank}
        )
        for operator, layer, failing, drop, rank in rows
    ]
    result = Benchmark(outcomes, ["m"], ["predictions"], {"a": 50, "b": 150}, 10, 1.0, 3, [], {})

    def count_cases_by_group(by):
        return {f.group: f.cases for f in result.figures(by=by) if f.source == "measured"}

    assert count_cases_by_group("operator") == {"NAI": 2, "GF": 1}
    assert count_cases_by_group("layer") == {"a": 1, "b": 2}
    assert count_cases_by_group("failing") == {"up to 0.5%": 1, "1% to 5%": 1, "over 10%": 1}
    assert count_cases_by_group("accuracy drop") == {"up to 0%": 1, "0% to 0.2%": 1, "over 5%": 1}
    overall, papers, forward, backward = result.figures()
    assert overall.e_inspect == {1: 1, 5: 1, 10: 2, 50: 2, 100: 2}
    assert (overall.mean_exam, overall.median_exam) == pytest.approx((0.28, 0.035))
    assert (papers.cases, forward.cases, forward.source) == (2, 232, "paper")
    assert list(forward.e_inspect.values()) == [116, 136, 151, 172, 177]
    assert list(backward.e_inspect.values()) == [10, 13, 25, 67, 82]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": "magic"}, "method 'magic'"),
        ({"oracle": "rotate"}, "oracle 'rotate'"),
        ({"oracle": "labels"}, "requires labels"),
        ({"cases": []}, "cases"),
        (
            {"cases": [Case("", copy.deepcopy, [("stem", ())])], "count": 3},
            "cannot be used with cases",
        ),
        ({"limit": 0}, "limit"),
        ({"min_change": 5}, "min_change"),
        ({"resume": True}, "resume"),
        ({"operators": "AFR"}, "AFR fault is at no ranked unit"),
        ({"operators": "SCALE1", "count": 2, "min_change": 0.99}, "none of 2 mutants"),
    ],
)
def test_invalid_argument_error_names_cause(subject, options, message):
    with pytest.raises(dnnfl.InputError, match=message):
        benchmark(*subject[:2], **options)


def test_a_model_without_class_scores_is_refused():
    with pytest.raises(dnnfl.InputError, match="cannot infer the task"):
        benchmark(torch.nn.Sequential(torch.nn.Linear(4, 1)), torch.rand(9, 4))


def test_command_benchmarks_user_model(image_directory, tmp_path, capsys):
    command = [
        "benchmark",
        f"{networks.__file__}:build_resnet",
        str(image_directory),
        "--count",
        "3",
    ]
    assert main([*command, "--oracle", "labels", "--json", "--out", str(tmp_path)]) == 0
    record = json.loads(capsys.readouterr().out)
    assert record == json.loads((tmp_path / "result.json").read_text())
    assert (record["format_version"], record["inputs"], record["candidates"]) == (1, 61, 3)
    assert len(record["controls"]) == 4 and "noise" in (tmp_path / "report.html").read_text()
    rows = list(csv.DictReader((tmp_path / "ranks.csv").read_text().splitlines()))
    for figures in record["figures"]["labels"]["overall"][: len(evaluation.METHODS)]:
        ranks = [float(row[figures["method"]]) for row in rows if row["oracle"] == "labels"]
        assert figures["e_inspect"]["10"] == sum(rank <= 10 for rank in ranks)
    confirmations = [row["confirmation"] for row in rows if row["oracle"] == "labels"]
    auto = record["figures"]["labels"]["overall"][0]
    assert auto["confirmed"] == confirmations.count("correct")
    assert auto["wrongly_confirmed"] == confirmations.count("wrong")
    assert "wrongly confirmed" in (tmp_path / "report.html").read_text()
    assert main([*command, "--method", "ochiai", "--oracle", "predictions"]) == 0
    stdout = capsys.readouterr().out
    assert "116 (50%)" in stdout and "accuracy drop" in stdout and "tarantula" not in stdout


def test_dictionary_inputs_give_same_ranks_as_tensor(subject):
    model, inputs, expected = subject
    plain, named = (
        benchmark(
            model,
            (given, expected["labels"]),
            count=1,
            operators="NAI",
            oracle="labels",
            healthy=False,
        )
        for given in (inputs, {"x": inputs})
    )
    assert [o.ranks for o in named.outcomes] == [o.ranks for o in plain.outcomes]


def test_methods_receive_bgr_order_of_recipe(image_directory, monkeypatch):
    normalizations = []

    def record_normalization(trial):
        normalizations.append(trial.options["normalize"])
        return evaluation.METHODS["random"](trial)

    monkeypatch.setitem(evaluation.METHODS, "record", record_normalization)
    recipe = Recipe(16, 16, mean=(0.1, 0.4, 0.7), std=(0.2, 0.3, 0.5), bgr=True)
    cases = [Case("same", copy.deepcopy, [("stem", (5,))])]
    benchmark(
        networks.build_resnet(), ImageFolder(image_directory, recipe), cases, methods="record"
    )
    assert set(normalizations) == {recipe.normalization} and recipe.normalization.bgr


def test_model_with_two_inputs_is_benchmarked():
    class TwoInputs(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.head = torch.nn.Linear(4, 3)

        def forward(self, left, right):
            return self.head(left - right)

    model, inputs = TwoInputs(), {"left": torch.randn(40, 4), "right": torch.randn(40, 4)}
    result = benchmark(model, inputs, count=3, operators="NAI", methods="ochiai")
    original = model(**inputs).argmax(1)
    for outcome in result.outcomes:
        changed = outcome.case.build(model)(**inputs).argmax(1) != original
        assert outcome.failing == pytest.approx(float(changed.float().mean()))
    assert result.cases == 3

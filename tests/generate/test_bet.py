import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from dnnfl_fast import InputError, generate
from dnnfl_fast.generate import black_box, slices
from dnnfl_fast.runtime import Executor
from tests.generate.networks import RecordingModel, build_cnn, make_images, predict_classes

EPSILON = 16 / 255
MEAN, STD = torch.tensor([0.5, 0.4, 0.3]).view(3, 1, 1), torch.tensor([0.2, 0.3, 0.4]).view(3, 1, 1)


def run_bet(model, data, **options):
    return generate.bet(model, data, **{"epsilon": EPSILON, "queries": 150} | options)


def test_findings_are_misclassified_within_epsilon_and_model_is_unmodified(device):
    model, inputs = build_cnn().to(device).train(), make_images()
    state = copy.deepcopy(model.state_dict())
    findings = run_bet(model, inputs)
    assert model.training and all(t.equal(state[k]) for k, t in model.state_dict().items())
    model = model.cpu().eval()
    assert len(findings) > 2 and findings.inactive_rate == 0
    assert findings.labels.equal(predict_classes(model, inputs)[findings.source])
    assert findings.predictions[:, 0].equal(predict_classes(model, findings.inputs))
    assert (findings.predictions[:, 0] != findings.labels).all()
    assert (findings.inputs - inputs[findings.source]).abs().max() <= EPSILON + 1e-6
    assert findings.inputs.min() >= 0 and findings.inputs.max() <= 1


@pytest.mark.parametrize(("queries", "batch_size"), [(2, 4), (50, 4), (152, 2), (153, 256)])
def test_function_receives_exactly_the_query_budget(queries, batch_size):
    recorder = RecordingModel(build_cnn())
    findings = run_bet(recorder, torch.rand(3, 3, 8, 8), queries=queries, batch_size=batch_size)
    assert len(recorder.queried) == findings.queries == 3 * queries
    assert [each.queries for each in findings.searched] == [queries] * 3
    assert max(map(len, recorder.batches)) <= batch_size


def test_metrics_match_the_recorded_queries():
    model, inputs = build_cnn(), make_images(4)
    recorder = RecordingModel(model)
    findings = run_bet(recorder, inputs, queries=400, epsilon=13 / 255)
    queried, errors, labels = recorder.queried, [], []
    for original, label in zip(inputs, predict_classes(model, inputs), strict=True):
        neighbors = queried[(queried - original).abs().flatten(1).amax(1) < 0.2]
        wrong = neighbors[predict_classes(model, neighbors) != label]
        errors.append(len({image.numpy().tobytes() for image in wrong}))
        labels.append(len(predict_classes(model, wrong).unique()))
    assert len(set(labels)) > 1
    assert [each.errors for each in findings.searched] == errors
    assert findings.err_num == sum(errors) / 4 and findings.label_num == sum(labels) / 4
    assert findings.success_rate == sum(map(bool, errors)) / 4


def test_repeated_image_counts_as_one_error():
    def classify_brightness(inputs):
        return torch.column_stack([inputs - 0.49, 0.49 - inputs])

    findings = run_bet(classify_brightness, torch.tensor([[0.5]]), queries=40)
    assert findings.err_num == 1 and findings.inputs.item() == pytest.approx(0.5 - EPSILON)


def test_a_tie_among_wrong_classes_is_still_an_error():
    def score_with_tie(inputs):
        return torch.column_stack([inputs - 0.49, 0.49 - inputs, 0.49 - inputs])

    assert run_bet(score_with_tie, torch.tensor([[0.5]]), queries=9).predictions.tolist() == [[1]]


def test_each_query_perturbs_one_slice_and_neighbors_follow_an_improvement():
    model, original = build_cnn(), 0.25 + make_images(1) / 2
    recorder = RecordingModel(model)
    run_bet(recorder, original, queries=49, targets=1)
    scores = model(recorder.queried).softmax(1)
    target = scores[0].argsort()[-2]
    best, visited, expected, gains = 0, set(), set(), 0
    for index, image in enumerate(recorder.queried[1:], 1):
        change = image - recorder.queried[best]
        (position,) = {(c, h // 2, w // 2) for c, h, w in change.nonzero().tolist()}
        assert change.abs().sum() == pytest.approx(4 * EPSILON, abs=1e-5) == change.sum().abs()
        assert position not in visited and (not expected or position in expected)
        visited.add(position)
        if scores[index, target] > scores[best, target]:
            best, gains, (c, h, w) = index, gains + 1, position
            near = [(h - 1, w), (h + 1, w), (h, w - 1), (h, w + 1)]
            expected |= {(c, *each) for each in near if min(each) >= 0 and max(each) < 4}
        expected -= visited
    assert len(visited) == 48 and 5 < gains < 43


def test_search_reaches_the_optimal_perturbation_of_a_linear_model():
    model, original = nn.Linear(4, 2), torch.full((1, 4), 0.5)
    model.weight.data = torch.tensor([[0.0, 0, 0, 0], [1, -2, 3, -4]])
    model.bias.data = torch.tensor([0.0, 0.9])
    findings = run_bet(model, original, queries=30)
    assert findings.inputs.allclose(original + EPSILON * torch.tensor([1, -1, 1, -1]))


@given(st.lists(st.integers(1, 11), min_size=1, max_size=4), st.none() | st.integers(1, 12))
def test_every_pass_covers_each_pixel_with_one_slice(shape, side):
    for size in slices.make_schedule(shape, side):
        cells = slices.make_tiling(tuple(shape), size, torch.device("cpu")).cells
        covered = [cell for row in cells.tolist() for cell in set(row)]
        assert sorted(covered) == list(range(math.prod(shape)))


def test_squares_shrink_and_lines_come_last():
    assert slices.make_schedule((3, 32, 32)) == [(8, 8), (4, 4), (2, 2), (1, 2), (2, 1)]


def test_findings_depend_on_seed_but_not_on_batch_size_or_model_type():
    model, inputs, state = build_cnn(), make_images(3), torch.get_rng_state()
    findings = run_bet(model, inputs)
    assert state.equal(torch.get_rng_state())
    assert run_bet(model, inputs, batch_size=2, exact=True).inputs.equal(findings.inputs)
    assert run_bet(RecordingModel(model), inputs).inputs.equal(findings.inputs)
    assert run_bet(nn.Sequential(model, nn.Softmax(1)), inputs).inputs.equal(findings.inputs)
    assert not run_bet(model, inputs, seed=1).inputs.equal(findings.inputs)


def test_epsilon_bounds_pixels_and_findings_are_normalized():
    model, pixels = build_cnn(), make_images()
    inputs = (pixels - MEAN) / STD
    with pytest.raises(InputError, match="normalize="):
        run_bet(model, inputs)
    findings = run_bet(model, inputs, normalize=(MEAN, STD))
    assert (findings.pixels - pixels[findings.source]).abs().max() == pytest.approx(
        EPSILON, abs=1e-6
    )
    assert (predict_classes(model, findings.inputs) != findings.labels).all()


def test_misclassified_originals_cost_one_query():
    model, inputs = build_cnn(), make_images(4)
    labels, recorder = predict_classes(model, inputs), RecordingModel(model)
    labels[[0, 2]] = (labels[[0, 2]] + 1) % 4
    findings = run_bet(recorder, (inputs, labels))
    assert findings.left_out == {"misclassified": 2} and len(recorder.queried) == 2 + 2 * 150
    assert [each.position for each in findings.searched] == [1, 3]
    empty = run_bet(model, (inputs[:1], labels[:1]))
    assert empty.success_rate is empty.inactive_rate is None
    assert empty.inputs.shape == (0, 3, 8, 8) and empty.report().record["findings"] == []


def test_keep_limits_stored_findings_but_not_counts():
    unlimited = run_bet(build_cnn(), make_images())
    originals = len(unlimited.source.unique())
    limited = run_bet(build_cnn(), make_images(), keep=originals, batch_size=3)
    assert len(limited) == originals < len(unlimited) and limited.searched == unlimited.searched
    assert limited.source.equal(unlimited.source.unique())


def test_stopping_early_saves_queries_and_keeps_the_success_rate():
    complete, stopped = (run_bet(build_cnn(), make_images(), stop_after=n) for n in (None, 1))
    assert (
        stopped.success_rate == complete.success_rate and stopped.queries < 0.7 * complete.queries
    )


@pytest.mark.parametrize("count", [1, 3, 7, 10, 11])
def test_originals_are_evenly_spaced_in_the_data(count):
    loader = DataLoader(TensorDataset(make_images(10)), batch_size=3)
    positions = [
        each.position for each in run_bet(build_cnn(), loader, count=count, queries=2).searched
    ]
    assert len(set(positions)) == min(count, 10) and positions[-1] >= 10 - 10 / count - 1


def test_infinite_stream_yields_its_first_inputs():
    findings = run_bet(build_cnn(), iter(lambda: make_images(2), None), count=3, queries=2)
    assert [each.position for each in findings.searched] == [0, 1, 2]


def test_findings_that_pass_after_rounding_are_inactive():
    model, original = nn.Linear(1, 2), torch.tensor([[100 / 255]])
    model.weight.data = torch.tensor([[0.0], [255.0]])
    model.bias.data = torch.tensor([0.0, -100.2])
    assert run_bet(model, original, epsilon=0.4 / 255).inactive_rate == 1
    assert run_bet(model, original, epsilon=0.6 / 255).inactive_rate == 0
    assert run_bet(RecordingModel(model), original, epsilon=0.4 / 255).inactive_rate is None
    assert (
        run_bet(RecordingModel(model), original, epsilon=0.4 / 255, recheck=True).inactive_rate == 1
    )


def test_the_differential_objective_is_the_published_one():
    probabilities = torch.tensor([[[0.5, 0.3, 0.2]], [[0.7, 0.1, 0.2]], [[0.4, 0.1, 0.5]]])
    value = black_box.compute_published_objective(
        probabilities.log(), torch.tensor([1]), torch.tensor([0])
    )
    assert value.item() == pytest.approx(0.3 + 0.2 + 0.1)


@pytest.mark.parametrize(
    ("precision", "objective"),
    [("int8", "published"), ("float16", "boundary"), ("bfloat16", "boundary")],
)
def test_differential_findings_are_disagreements(precision, objective):
    model, inputs = build_cnn(), make_images()
    findings = run_bet(model, inputs, against=precision, objective=objective, queries=400)
    actual, other_classes = (
        predict_classes(each, findings.inputs) for each in (model, findings.versions[precision])
    )
    assert len(findings) and (actual != other_classes).all()
    assert findings.predictions.equal(torch.stack([actual, other_classes], 1))


def test_equal_models_never_disagree_and_disputed_originals_are_excluded():
    model, other, inputs = build_cnn(), build_cnn(seed=1), make_images()
    assert run_bet(model, inputs, against=copy.deepcopy(model)).success_rate == 0
    disputed = int((predict_classes(model, inputs) != predict_classes(other, inputs)).sum())
    assert run_bet(model, inputs, reference=other, queries=2).left_out == {"disputed": disputed}


def test_nan_output_is_counted_but_is_not_a_finding():
    def score_square_root(inputs):
        return torch.column_stack([(inputs - 0.5).sqrt() + 1, 0 * inputs])

    findings = run_bet(score_square_root, torch.tensor([[0.5]]), queries=9)
    assert findings.nonfinite and not len(findings)
    with pytest.raises(InputError, match="input 1 gives scores that are not finite"):
        run_bet(score_square_root, torch.tensor([[0.5], [0.4]]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epsilon": 8}, "such as 8/255"),
        ({"epsilon": math.nan}, "epsilon"),
        ({"queries": 1}, "queries"),
        ({"queries": 10**30}, "at most"),
        ({"keep": 0}, "keep"),
        ({"objective": "loss"}, "unknown objective"),
        ({"against": "int4"}, "unknown version"),
        ({"against": lambda x: x.flatten(1)}, "same two or more classes"),
        ({"model": lambda x: x.sum((1, 2, 3)).long()}, "probability or score"),
        ({"model": lambda x: 1 / 0}, "raised ZeroDivisionError"),
        ({"model": lambda x: x, "against": "int8"}, "only a module"),
        ({"data": (make_images(2), torch.tensor([0, 4]))}, "label 4"),
        ({"data": (255 * make_images()).byte(), "model": lambda x: x}, "floating-point"),
        ({"oracle": "labels"}, "oracle"),
        ({"model": nn.Conv2d(3, 2, 1)}, "test generation requires a .*two or more classes"),
        ({"data": {"input": make_images()}}, "not dictionaries"),
        ({"layers": "0"}, "for DeepXplore"),
        ({"data": make_images() / 0}, "NaN or infinity"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        run_bet(**{"model": build_cnn(), "data": make_images()} | options)


def test_scores_that_sum_to_one_by_chance_are_not_probabilities():
    def score_decreasing(inputs):
        return torch.column_stack([0.4 - 2 * inputs, 0.6 - 1.5 * inputs])

    findings = run_bet(
        score_decreasing, (torch.tensor([[0.0], [0.9]]), torch.tensor([1, 1])), queries=3
    )
    assert len(findings.searched) == 2 and not findings.left_out


def test_error_counts_when_the_expected_class_is_masked():
    def score_one_hot(inputs):
        return torch.column_stack([inputs > 0.49, inputs <= 0.49]).float().log()

    assert run_bet(score_one_hot, torch.tensor([[0.5]]), queries=9).predictions.tolist() == [[1]]


def test_default_objective_depends_on_the_model_count():
    single, differential = (
        run_bet(build_cnn(), make_images(1), queries=2, against=x) for x in (None, "int8")
    )
    assert [each.settings["objective"] for each in (single, differential)] == [
        "published",
        "boundary",
    ]


def test_error_of_the_fused_graph_alone_is_not_a_finding(monkeypatch):
    model, original = nn.Linear(1, 2), torch.tensor([[0.5]])
    model.weight.data, model.bias.data = torch.zeros(2, 1), torch.tensor([1.0, 0.0])
    monkeypatch.setattr(
        Executor, "__call__", lambda _, x, *rest: torch.column_stack([x - 0.49, 0.49 - x])
    )
    findings = run_bet(model, original, queries=9)
    assert findings.notes["runner"] == "fused" and not len(findings)


def test_normalized_bfloat16_inputs_are_accepted():
    inputs = ((make_images() - 0.485) / 0.229).bfloat16()
    assert len(run_bet(build_cnn().bfloat16(), inputs, normalize=(0.485, 0.229)))

import copy
import pickle
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

from dnnfl_fast import InputError, adequacy
from dnnfl_fast.adequacy import NC, Coverage, Profile
from dnnfl_fast.adequacy.session import open_session
from dnnfl_fast.harness import map_batches
from tests import networks
from tests.adequacy import definitions
from tests.adequacy.definitions import BLOCKS, create_images

NAMES = ["nc:0.75", "kmnc:20", "nbc", "nbc:0.5", "snac", "tknc", "tknc:3"]
TRAIN, TEST = create_images(30, 1), create_images(45, 2)


@pytest.fixture(scope="module")
def model():
    return networks.build_resnet()


def stream_coverage(names, train, *batches, unit="channel"):
    profile = Profile(unit)
    for start in range(0, len(train[0]), 7):
        profile.update(convert_to_activations(layer[start : start + 7] for layer in train))
    coverage = Coverage(names, profile)
    for batch in batches:
        coverage.update(convert_to_activations(batch))
    return coverage


def convert_to_activations(arrays):
    return {
        f"layer{n}": torch.as_tensor(array, dtype=torch.float32) for n, array in enumerate(arrays)
    }


def create_layers(rows, seed, shapes=((70,), (5,), (3, 4, 2))):
    random = np.random.default_rng(seed)
    return [random.normal(size=(rows, *shape)).astype(np.float32) for shape in shapes]


def test_criteria_match_their_definitions_in_one_pass(model, device):
    result = adequacy.coverage(
        model, TEST, criteria=NAMES, train=TRAIN, batch_size=16, device=device
    )
    test, train = (definitions.compute_neuron_values(model, inputs) for inputs in (TEST, TRAIN))
    for name in NAMES:
        hits = definitions.compute_hits(name, test, train)
        assert 0 < hits.any(0).sum() == result[name].covered and result[name].items == hits.shape[1]
        assert result.growth[name].tolist() == [0, *np.logical_or.accumulate(hits).sum(1)]
        for block, test_values, train_values in zip(BLOCKS, test, train, strict=True):
            share = definitions.compute_hits(name, [test_values], [train_values]).any(0).mean()
            assert result[name].layers[block].share == share


def test_element_neurons_are_independent_of_memory_format(model):
    first = adequacy.coverage(model, TEST[:3], criteria="nc:1", unit="element", exact=True)
    both = adequacy.coverage(model, TEST[3:6], earlier=first.coverage)
    expected = (np.hstack(definitions.compute_neuron_values(model, TEST[:6], "element")) > 1).any(0)
    assert (both["nc:1"].covered, both["nc:1"].items) == (expected.sum(), len(expected))
    assert (both.inputs, both.coverage.inputs, first.coverage.inputs) == (3, 6, 3)
    assert both.growth["nc:1"][0] == first["nc:1"].covered


def test_coverage_equals_dnn_tip():
    tip = pytest.importorskip("dnn_tip.neuron_coverage")
    train, test = create_layers(40, 0), create_layers(25, 1)
    low, high, deviation = ([f(layer, 0) for layer in train] for f in (np.min, np.max, np.std))
    expected = {
        "nc:1.75": tip.NAC(1.75),
        "kmnc:30": tip.KMNC(low, high, 30),
        "nbc:0.25": tip.NBC(low, high, deviation, 0.25),
        "snac": tip.SNAC(high, deviation, 0),
        "tknc:2": tip.TKNC(2),
    }
    actual = stream_coverage(list(expected), train, test, unit="element")
    for name, criterion in expected.items():
        assert 0 < actual[name].share == criterion(test)[1].any(0).mean() < 1


def test_profile_accumulates_range_and_deviation_and_rejects_a_nan_batch():
    values, profile = 5 + torch.randn(900, 2100), Profile()
    for batch in values.split([600, 1, 299]):
        profile.update({"wide": batch[:, :2000], "narrow": batch[:, 2000:]})
    values = torch.cat([values, torch.full((1, 2100), torch.nan)])
    with pytest.raises(InputError, match="input 1"):
        profile.update({"wide": values[-2:, :2000], "narrow": values[:2, 2000:]})
    (low, high), margin = values[:-1].aminmax(dim=0), 2 * values[:-1].std(0, correction=0)
    torch.testing.assert_close(profile.compute_bounds("cpu", 2), (low - margin, high + margin))


def test_values_on_range_boundaries():
    train = [np.array([[0, 5], [2, 5]])]
    ends = stream_coverage(["kmnc:4", "nbc", "tknc:9"], train, train)
    assert (ends["kmnc:4"].covered, ends["kmnc:4"].items) == (3, 8)
    assert (ends["nbc"].share, ends["tknc:9"].share) == (0, 1)
    outside = stream_coverage(["kmnc:4", "nbc"], train, [np.array([[-1, 6]])])
    assert (outside["kmnc:4"].covered, outside["nbc"].covered) == (0, 2)
    assert (
        stream_coverage(None, train, [np.zeros((0, 2))])["nc"].share == Coverage()["nc"].share == 0
    )


def test_scaling_is_applied_before_the_threshold():
    x = torch.randn(3, 40, 2, 2)
    x[1] = 9
    coverage = Coverage(["nc:0.55,scaling=minmax", NC(0.6, "sigmoid")])
    coverage.update({"layer": x})
    low, high = x.amin((1, 2, 3), True), x.amax((1, 2, 3), True)
    scaled = ((x - low) / (high - low)).nan_to_num(0).mean((2, 3))
    assert 0 < coverage[NC(0.55, "minmax")].covered == (scaled > 0.55).any(0).sum() < 40
    squashed = Coverage(NC(0.6, "sigmoid"))
    squashed.update({"layer": x[::2]})
    assert (
        squashed[NC(0.6, "sigmoid")].covered == (x[::2].mean((2, 3)).sigmoid() > 0.6).any(0).sum()
    )


@given(st.integers(0, 12), st.integers(0, 999))
def test_merge_equals_one_stream_and_is_monotonic(split_index, seed):
    train, test = create_layers(9, seed), create_layers(12, seed + 1)
    head, tail = (
        [layer[part] for layer in test] for part in (slice(split_index), slice(split_index, None))
    )
    merged, single_run = stream_coverage(NAMES, train, head), stream_coverage(NAMES, train, test)
    before = {name: merged[name].share for name in NAMES}
    merged.merge(stream_coverage(NAMES, train, tail))
    assert merged.inputs == 12
    assert all(merged[n] == single_run[n] and merged[n].share >= before[n] for n in NAMES)


def test_saved_profile_and_coverage_can_be_continued(model, tmp_path):
    names = [*NAMES, "dsc:3", "lsc:50,lower=-50", "lsc", "snpc", "anpc", "anpc:20,upper=1/2/3/4/5"]
    single_run = adequacy.coverage(model, TEST, criteria=names, train=TRAIN, batch_size=15)
    single_run.profile.save(tmp_path / "profile")
    profile = Profile.load(tmp_path / "profile")
    head = adequacy.coverage(model, TEST[:15], criteria=names, train=profile)
    head.coverage.save(tmp_path / "head")
    earlier = pickle.loads(pickle.dumps(Coverage.load(tmp_path / "head")))
    rest = adequacy.coverage(model, TEST[15:], train=profile, earlier=[earlier], batch_size=15)
    assert all(rest[name] == single_run[name] and single_run[name].covered for name in names)
    with pytest.raises(InputError, match="holds 'profile', not 'coverage'"):
        Coverage.load(tmp_path / "profile")
    (tmp_path / "profile").write_bytes(b"torn")
    with pytest.raises(InputError, match="not a profile file"):
        Profile.load(tmp_path / "profile")


def test_surprise_coverage_counts_score_buckets(model):
    train, test = (adequacy.traces(model, inputs) for inputs in (TRAIN, TEST))
    scores = adequacy.DSA(train.values, train.predictions).score(test.values, test.predictions)
    result = adequacy.coverage(model, TEST, criteria=["nc", "dsc:1,buckets=20"], train=TRAIN)
    assert result["dsc:1,buckets=20"].covered == len((scores[scores <= 1] * 20).ceil().unique())
    assert result.inputs_without_items["dsc:1,buckets=20"] == (scores > 1).sum() > 0
    expected_note = f"to {scores.max():.4g}, with {(scores > 1).sum()} of 45 outside (0, 1]"
    assert expected_note in result.notes["dsc:1,buckets=20"]


def test_lsc_reports_bounds_that_depend_only_on_training_data(model):
    train = create_images(300, 1)
    few, result = (
        adequacy.coverage(model, t, criteria="lsc", train=train) for t in (TEST[:1], TEST)
    )
    (reported_name,) = {
        "lsc:" + re.search(r"lower=[^;]+", r.notes["lsc"])[0] for r in (few, result)
    }
    assert (
        adequacy.coverage(model, TEST, criteria=reported_name, train=train)[reported_name]
        == result["lsc"]
    )
    assert result.inputs_without_items["lsc"] < 5 and result["lsc"].covered > 30


def test_training_inputs_hit_no_corner_at_another_batch_size():
    network = nn.Sequential(nn.Linear(50, 64), nn.Tanh(), nn.Linear(64, 3))
    train = torch.randn(40, 50)
    assert not adequacy.coverage(network, train, train=adequacy.fit(network, train), batch_size=1)[
        "nbc"
    ].covered


def test_nan_error_names_the_training_data(model):
    with pytest.raises(InputError, match=r"training data: .* input 0"):
        adequacy.coverage(model, TEST, train=TRAIN * torch.nan)


def test_numpy_parameters_are_serialized(model, tmp_path):
    adequacy.coverage(model, TEST, criteria=adequacy.TKNC(np.int64(2))).write(tmp_path)
    assert '"k": 2' in (tmp_path / "result.json").read_text()


def test_element_unit_is_refused_without_neuron_criteria(model):
    with pytest.raises(InputError, match="read channels"):
        adequacy.coverage(model, TEST, criteria="dsc", train=TRAIN, unit="element")


def test_path_coverage_and_orders_use_the_same_items(model):
    kinds = {"snpc:clusters=2": adequacy.SNPC, "anpc:clusters=2": adequacy.ANPC}
    result = adequacy.coverage(model, TEST, criteria=list(kinds), train=TRAIN)
    assert len(result.profile.parts) == 2
    assert result.impartiality == adequacy.output_impartiality(model, TEST)
    for name, kind in kinds.items():
        with open_session(model, TEST, [kind(clusters=2)], TRAIN, None, {}) as session:
            mark = kind(clusters=2).bind(session.context).compute_marks
            ids = torch.cat(
                [*map_batches(session.harness, lambda b, mark=mark: mark(session.reader(b)).data)]
            )
        hits = (ids[..., None] == torch.arange(result[name].items)).any(1).numpy()
        assert 0 < result[name].share == hits.any(0).mean()
        methods = [f"cam-{name}", f"ctm-{name}"]
        ordered = adequacy.prioritize(model, TEST, method=methods, train=result.profile)
        assert [ordered[m].order.tolist() for m in methods] == [
            definitions.order_by_cam(hits),
            definitions.order_by_ctm(hits),
        ]
    with pytest.raises(InputError, match="not be an iterator"):
        adequacy.fit(model, iter([TRAIN]), criteria="snpc")


@pytest.mark.parametrize("name", ["dsc", "snpc"])
def test_layers_must_match_the_profile(model, name):
    profile = adequacy.fit(model, TRAIN, criteria=name)
    with pytest.raises(InputError, match="other layers"):
        adequacy.coverage(model, TEST, criteria=name, train=profile, layers=BLOCKS)


def test_update_accepts_other_shapes_but_not_other_layers():
    x = torch.randn(6, 40, 2, 2, requires_grad=True)
    coverage, means = Coverage("nc:0.5"), x.mean((2, 3))
    for batch in (x[:2], means[2:3], means[3:4, :, None], x[4:].transpose(2, 3)):
        coverage.update({"a": batch})
    assert coverage["nc:0.5"].covered == (means > 0.5).any(0).sum()
    for other in ({"b": means}, {"a": means[:, 1:]}, {"a": means, "b": means}):
        with pytest.raises(InputError, match="differs in its layers"):
            coverage.update(other)
    assert coverage.inputs == 6


def test_incompatible_runs_are_refused(model):
    profile = adequacy.fit(model, TRAIN)
    other = copy.deepcopy(model)
    other.stem.bias.data += 1
    for changed, options, message in [
        (other, {}, "another model"),
        (nn.Flatten(), {}, "no layer 'blocks.0'"),
        (model, {"layers": "stem"}, "layers"),
        (model, {"unit": "element"}, "unit"),
        (model, {"precision": "bfloat16"}, "precision|weights"),
        (model, {"criteria": "dsc"}, "holds no traces"),
    ]:
        with pytest.raises(InputError, match=message):
            adequacy.coverage(changed, TEST, train=profile, **options)
    actual = adequacy.coverage(model, TEST[:4], train=profile).coverage
    before = repr(actual)
    for options, message in [({"train": TEST}, "another profile"), ({}, "criteria")]:
        with pytest.raises(InputError, match=message):
            actual.merge(adequacy.coverage(model, TEST, **options).coverage)
    assert repr(actual) == before


@pytest.mark.parametrize(
    ("criteria", "message"),
    [
        ("kmnc", "need training data"),
        ("kmn", "did you mean kmnc"),
        ("nc:high", "finite number"),
        ("nc:nan", "finite number"),
        ("nc:treshold=1", "did you mean threshold"),
        ("nc:1,2", "twice"),
        ("nc:1,scaling=sigmoid", r"\[0, 1\)"),
        ("kmnc:0", "whole number"),
        ("kmnc:40000", "at most 32,767"),
        ("nbc:-1", "at least 0"),
        ("dsc:-1", "above 0"),
        ([], "empty"),
        (3, "a name or a Criterion"),
    ],
)
def test_invalid_criterion_is_refused(model, criteria, message):
    with pytest.raises(InputError, match=message):
        adequacy.coverage(model, TEST, criteria=criteria)


def test_too_many_items_are_refused_before_the_training_pass():
    wide = nn.Sequential(nn.Upsample(160), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    with pytest.raises(InputError, match="the limit is 2,147,483,647"):
        adequacy.coverage(wide, TEST, criteria="kmnc:32767", unit="element", train="absent")


@pytest.mark.parametrize("unit", ["channel", "element"])
def test_nan_error_names_the_input(model, unit):
    inputs = TEST.clone()
    inputs[20, 0, 0, 0] = torch.nan
    with pytest.raises(InputError, match="NaN or infinity for input 20"):
        adequacy.coverage(model, inputs, unit=unit, batch_size=8)
    coverage = Coverage(unit=unit)
    with pytest.raises(InputError, match="hold NaN or infinity for input 20"):
        coverage.update({"a": TEST, "b": inputs.half()})
    assert coverage.inputs == 0


def test_regressor_and_loader_are_supported_and_model_is_unchanged():
    regressor = nn.Sequential(nn.Linear(4, 9), nn.BatchNorm1d(9), nn.Tanh(), nn.Linear(9, 1))
    state, inputs = copy.deepcopy(regressor.state_dict()), torch.randn(50, 4)
    train = iter(DataLoader(inputs[:40], batch_size=6))
    with torch.inference_mode():
        result = adequacy.coverage(regressor, inputs[40:], train=train)
    assert list(result.growth) == ["nc", "kmnc", "nbc", "snac", "tknc"]
    assert result.profile.inputs == 40 and result["kmnc"].items == 9000 and regressor.training
    assert all(torch.equal(state[key], value) for key, value in regressor.state_dict().items())

import copy
import json
import math
import re
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from dnnfl_fast import adequacy
from dnnfl_fast.adequacy import ANPC, SNPC, paths
from dnnfl_fast.adequacy.paths import abstraction, comparison
from dnnfl_fast.adequacy.paths.critical import select_critical_neurons
from dnnfl_fast.adequacy.paths.members import Members, sample_members
from dnnfl_fast.adequacy.session import open_session
from dnnfl_fast.errors import InputError
from dnnfl_fast.harness import map_batches
from tests.networks import build_resnet

LAYERS = {"1": slice(0, 6), "4": slice(6, 22)}


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(3)
    network = nn.Sequential(
        nn.Conv2d(2, 6, 3), nn.ReLU(), nn.Flatten(), nn.Linear(24, 16), nn.ReLU(), nn.Linear(16, 3)
    ).requires_grad_(False)
    network[5].bias -= network(create_inputs(200)).mean(0)
    return network


def create_inputs(count, seed=0):
    return 3 * torch.randn(count, 2, 4, 4, generator=torch.Generator().manual_seed(seed))


def compute_path_matrix(model, data):
    return torch.cat(list(paths.critical_paths(model, data).neurons.values()), 1)


def compute_activation_means(model, data):
    return torch.cat([model[:2](data).mean((2, 3)), model[:5](data)], 1)


def compute_jaccard(first, other):
    union_size = int((first | other).sum())
    return Fraction(int((first & other).sum()), union_size) if union_size else Fraction(1)


def compute_item_ids(criterion, model, train, data, **options):
    with open_session(model, data, [criterion], train, None, options) as session:
        mark = criterion.bind(session.context).compute_marks
        return torch.cat(
            list(map_batches(session.harness, lambda b: mark(session.reader(b)).data))
        ).cpu()


@given(st.lists(st.integers(-3, 6), min_size=1, max_size=12), st.sampled_from([1, 2, 4, 7, 8]))
def test_path_is_the_shortest_prefix_that_reaches_alpha(row, eighths):
    threshold, kept = sum(r for r in row if r > 0) * eighths / 8, []
    for index in sorted(range(len(row)), key=lambda index: -row[index]):
        if sum(row[k] for k in kept) < threshold:
            kept.append(index)
    result = select_critical_neurons(
        torch.tensor([[100, *row]]).float(), [1, len(row)], eighths / 8
    )
    assert result[0, 1:].nonzero().flatten().tolist() == sorted(kept)


def test_path_width_and_similarity(model):
    result = paths.critical_paths(model, create_inputs(6))
    assert torch.equal(result.predictions, model(create_inputs(6)).argmax(1))
    first, other = result.neurons.values()
    assert result.width == pytest.approx(float(first.sum() / 36 + other.sum() / 96) / 2)
    expected = (compute_jaccard(first[1], first[4]) + compute_jaccard(other[1], other[4])) / 2
    assert result.similarity()[1, 4] == pytest.approx(float(expected))


def test_clusters_contain_correct_inputs_and_threshold_at_beta(model):
    train = create_inputs(300)
    predicted, input_paths = model(train).argmax(1), compute_path_matrix(model, train)
    labels = torch.cat([predicted[:200], (predicted[200:] + 1) % 3])
    result = paths.abstract_paths(model, (train, labels), beta=0.5, clusters=2)
    assert result.classes.tolist() == [0, 0, 1, 1, 2, 2] and result.note is None
    clusters = result.member_paths.split(result.sizes.tolist())
    for label in range(3):
        members = torch.cat(clusters[2 * label : 2 * label + 2])
        assert sorted(members.tolist()) == sorted(
            input_paths[:200][predicted[:200] == label].tolist()
        )
        centres = result.compute_centroids()[2 * label : 2 * label + 2]
        nearest = torch.cdist(members.double(), centres).argmin(1)
        assert nearest.tolist() == sorted(nearest.tolist())
    for members, path in zip(clusters, result.paths, strict=True):
        assert torch.equal(path, 2 * members.sum(0) > len(members))


def test_directory_classes_are_used_as_labels(image_directory):
    network = build_resnet()
    predicted = paths.critical_paths(network, image_directory).predictions
    labels = torch.tensor([0] * 21 + [1] * 20 + [2] * 20)
    assert (
        paths.abstract_paths(network, image_directory).sizes.sum()
        == (predicted == labels).sum()
        < 61
    )


def test_class_without_clusters_hits_no_item(model):
    test = create_inputs(30)
    predicted = model(test).argmax(1)
    train = test[predicted == 1][:2].repeat(5, 1, 1, 1)
    result = paths.abstract_paths(model, train)
    assert result.sizes.tolist() == [5, 5] and "without labels" in result.note
    for criterion in (SNPC(), ANPC()):
        measured = adequacy.coverage(model, test, criteria=criterion, train=train)
        assert measured[criterion].items == 2 * 2 * criterion.buckets
        assert torch.equal(
            compute_item_ids(criterion, model, train, test) >= 0,
            (predicted == 1)[:, None].expand(30, 4),
        )
    masked = paths.masking_inconsistency(model, test, abstraction=result)
    assert (masked.inputs, masked.unmatched) == ((predicted == 1).sum(), (predicted != 1).sum())


def test_snpc_and_anpc_match_their_definitions(model, device, monkeypatch):
    monkeypatch.setattr(comparison, "_MEMBER_BLOCK_SIZE", 7)
    result = paths.abstract_paths(model, create_inputs(150), beta=0.5, clusters=3, device=device)
    test, upper = create_inputs(25, seed=1), {"1": 0.5, "4": 3}
    structure, activation = (
        compute_item_ids(criterion, model, create_inputs(150), test, device=device)
        for criterion in (SNPC(10, beta=0.5, clusters=3), ANPC(20, 0.8, 0.5, 3, (0.5, 3)))
    )
    result = result.to("cpu")
    members = torch.arange(150).split(result.sizes.tolist())
    rows = zip(
        compute_path_matrix(model, test),
        compute_activation_means(model, test),
        model(test).argmax(1),
        strict=True,
    )
    for row, (path, values, label) in enumerate(rows):
        snpc, anpc = [], []
        for cluster in (result.classes == label).nonzero().flatten().tolist():
            closest = max(
                members[cluster],
                key=lambda m: sum(
                    compute_jaccard(path[s], result.member_paths[m, s]) for s in LAYERS.values()
                ),
            )
            for layer, (name, part) in enumerate(LAYERS.items()):
                abstract = result.paths[cluster, part]
                bucket = max(1, math.ceil(10 * compute_jaccard(path[part], abstract)))
                snpc.append((cluster * 2 + layer) * 10 + bucket - 1)
                distance = (values - result.member_activations[closest])[part][abstract].norm()
                bucket = min(20, max(1, math.ceil(20 * distance / upper[name])))
                anpc.append((cluster * 2 + layer) * 20 + bucket - 1)
        assert structure[row].tolist() == snpc and activation[row].tolist() == anpc


def test_members_keep_their_activations(model):
    train = create_inputs(40)
    result = paths.abstract_paths(model, train)
    rows = torch.cdist(result.member_activations, compute_activation_means(model, train)).argmin(1)
    assert sorted(rows.tolist()) == list(range(40))
    assert torch.equal(result.member_paths, compute_path_matrix(model, train)[rows])


def test_empty_sets_have_similarity_one():
    network = nn.Sequential(nn.ReLU(), nn.Linear(2, 2)).requires_grad_(False)
    network[1].weight.copy_(torch.tensor([[1, 1], [0, 0]]))
    network[1].bias.copy_(torch.tensor([1, 0]))
    test = torch.tensor([[-1.0, -1], [1, 1]])
    assert compute_item_ids(SNPC(), network, -torch.ones(3, 2), test).tolist() == [[99], [0]]


def test_anpc_fits_bounds_to_each_layers_scale(model):
    larger = copy.deepcopy(model)
    for parameter, factor in (
        (larger[3].weight, 1e3),
        (larger[3].bias, 1e3),
        (larger[5].weight, 1e-3),
    ):
        parameter *= factor
    train, test = create_inputs(200), create_inputs(60, seed=1)
    first, other, fixed = (
        adequacy.coverage(network, test, criteria=name, train=train)
        for network, name in ((model, "anpc"), (larger, "anpc"), (larger, "anpc:upper=2"))
    )
    assert other["anpc"].share == pytest.approx(first["anpc"].share, rel=0.02)
    assert fixed["anpc:upper=2"].share < 0.7 * first["anpc"].share
    assert "60 of 60 inputs exceed it" in fixed.notes["anpc:upper=2"]
    reported_name = "anpc:" + re.search(r"upper=[\d./]+", first.notes["anpc"])[0]
    assert (
        adequacy.coverage(model, test, criteria=reported_name, train=first.profile)[reported_name]
        == first["anpc"]
    )


def test_wrong_bound_count_is_refused_before_the_training_pass(model):
    progress_calls = []
    with pytest.raises(InputError, match="3 bounds, but the paths have 2 layers"):
        adequacy.fit(
            model,
            create_inputs(9),
            criteria="anpc:upper=1/2/3",
            progress=lambda *a: progress_calls.append(a),
        )
    assert not progress_calls


@given(st.integers(1, 60), st.integers(1, 40))
def test_member_sample_is_stratified_and_independent_of_batch_size(limit, batch):
    classes = torch.tensor([0] * 70 + [2] * 3 + [1] * 27)
    members = Members(classes, *[torch.arange(100)] * 3)
    sample, total_count = sample_members(
        (members.select_rows(rows) for rows in torch.arange(100).split(batch)), limit
    )
    assert (
        torch.equal(sample.positions, sample_members([members], limit)[0].positions)
        and total_count == 100
    )
    first, second, rare = sample.classes.bincount(minlength=3).tolist()
    assert first + second + rare == limit and rare == min(3, limit // 3)
    assert second == 27 or abs(first - second) <= 1


def test_training_paths_above_the_memory_limit_are_sampled(model, monkeypatch):
    monkeypatch.setattr(abstraction, "MAX_MEMBER_BYTES", 5 * 22 * 30)
    result = paths.abstract_paths(model, create_inputs(200), batch_size=16)
    assert len(result.member_paths) == 30 and "30 of 200" in result.note


def compute_change_rate(model, data, kept):
    hidden = model[:2](data) * kept[:, :6, None, None]
    masked = model[5](model[2:5](hidden) * kept[:, 6:])
    return float((masked.argmax(1) != model(data).argmax(1)).double().mean())


def test_masking_zeroes_the_path_or_its_complement(model, device, tmp_path):
    test = create_inputs(90)
    input_paths = compute_path_matrix(model, test)
    result = paths.masking_inconsistency(model, test, batch_size=32, device=device)
    assert (result.path, result.rest) == (
        compute_change_rate(model, test, ~input_paths),
        compute_change_rate(model, test, input_paths),
    )
    assert result.path > result.rest
    assert result.width == pytest.approx(paths.critical_paths(model, test).width)
    result.write(tmp_path)
    assert json.loads((tmp_path / "result.json").read_text())["rest"] == result.rest


def test_masking_uses_the_nearest_clusters_abstract_path(model):
    result, test = (
        paths.abstract_paths(model, create_inputs(200), beta=0.4),
        create_inputs(60, seed=1),
    )
    distance = torch.cdist(compute_path_matrix(model, test).double(), result.compute_centroids())
    distance[model(test).argmax(1)[:, None] != result.classes] = math.inf
    kept = result.paths[distance.argmin(1)]
    masked = paths.masking_inconsistency(model, test, abstraction=result)
    assert (masked.path, masked.rest) == (
        compute_change_rate(model, test, ~kept),
        compute_change_rate(model, test, kept),
    )


def test_impartiality_is_normalized_entropy(model):
    assert paths.impartiality([2, 2], 4) == 0 and paths.impartiality([], 4) is None
    assert paths.impartiality([0, 1, 2, 3], 4) == pytest.approx(1)
    assert paths.impartiality([0, 3, 3, 0], 4) == pytest.approx(0.5)
    expected = paths.impartiality(model(create_inputs(50)).argmax(1), 3)
    assert paths.output_impartiality(model, create_inputs(50), batch_size=16) == expected


def create_mislabelled_data(model):
    return create_inputs(9), (model(create_inputs(9)).argmax(1) + 1) % 3


def create_inputs_with_nan():
    return create_inputs(9).index_fill(0, torch.tensor([5]), math.nan)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: paths.critical_paths(m, create_inputs(2), alpha=0), "alpha"),
        (lambda m: paths.critical_paths(m, create_inputs_with_nan()), "input 5"),
        (lambda m: paths.output_impartiality(m, create_inputs_with_nan()), "input 5"),
        (lambda m: paths.critical_paths(m[:2], create_inputs(2)), "two or more classes"),
        (lambda m: paths.critical_paths(nn.Linear(2, 2), torch.eye(2)), "no hidden activation"),
        (lambda m: paths.critical_paths(m, create_inputs(2), resume=True), "resume"),
        (lambda m: paths.abstract_paths(m, create_inputs(2), beta=1), "beta"),
        (lambda m: paths.abstract_paths(m, create_inputs(2), clusters=0), "clusters"),
        (
            lambda m: paths.abstract_paths(m, create_mislabelled_data(m)),
            "none of the training inputs",
        ),
        (
            lambda m: compute_item_ids(
                ANPC(), m, adequacy.fit(m, create_inputs(4), criteria="snpc"), create_inputs(2)
            ),
            "alone",
        ),
        (lambda m: paths.impartiality([0, 3], 3), "from 0 to 2"),
    ],
)
def test_invalid_input_is_refused(call, message, model):
    with pytest.raises(InputError, match=message):
        call(model)

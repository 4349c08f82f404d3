import copy
import json
import random
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset

from dnnfl_fast.errors import InputError
from dnnfl_fast.mutation import source
from tests import networks


def factory():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3))


def make_blobs(count=120, seed=0):
    labels = torch.arange(count) % 3
    noise = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return 2.5 * F.one_hot(labels, 4) + noise, labels


def fit(model, data):
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(25):
        optimizer.zero_grad()
        F.cross_entropy(model(data[0]), data[1]).backward()
        optimizer.step()


class NumpyDataset(Dataset):
    """NumPy inputs and plain labels."""

    def __len__(self):
        return 120

    def __getitem__(self, row):
        inputs, labels = make_blobs()
        return inputs[row].numpy(), int(labels[row])


def apply_data_mutant(operator, **options):
    mutant = source.sample(factory, make_blobs(), 1, operators=operator, ratio=0.1, **options)[0]
    chosen = torch.zeros(120, dtype=torch.bool).index_fill(0, torch.tensor(mutant.rows), True)
    return mutant, chosen, mutant.apply(make_blobs())


def count_rows(inputs, labels):
    return Counter(zip(map(tuple, inputs.tolist()), labels.tolist(), strict=True))


def test_dr_repeats_and_dm_deletes_the_chosen_rows():
    inputs, labels = make_blobs()
    for operator, combine in (("DR", Counter.__add__), ("DM", Counter.__sub__)):
        _, chosen, data = apply_data_mutant(operator)
        assert chosen.sum() == 12
        assert count_rows(*data) == combine(
            count_rows(inputs, labels), count_rows(inputs[chosen], labels[chosen])
        )


def test_df_moves_each_chosen_row_with_its_label():
    _, chosen, data = apply_data_mutant("DF")
    assert count_rows(*data) == count_rows(*make_blobs())
    assert torch.equal((data[0] != make_blobs()[0]).any(1), chosen)


def test_le_gives_each_chosen_row_any_wrong_label():
    _, chosen, (inputs, labels) = apply_data_mutant("LE")
    assert torch.equal(labels != make_blobs()[1], chosen) and torch.equal(inputs, make_blobs()[0])
    assert set(((labels - make_blobs()[1]) % 3)[chosen].tolist()) == {1, 2}


def test_le_flips_labels_that_are_bools():
    data = make_blobs()[0], make_blobs()[1] > 0
    mutant = source.sample(lambda: nn.Linear(4, 2), data, 1, operators="LE", ratio=0.1)[0]
    assert (mutant.apply(data)[1] != data[1]).nonzero()[:, 0].tolist() == sorted(mutant.rows)


def test_np_adds_noise_of_the_given_deviation_to_the_chosen_rows():
    _, chosen, (inputs, labels) = apply_data_mutant("NP", noise=0.5)
    noise = inputs - make_blobs()[0]
    assert torch.equal(noise.any(1), chosen) and torch.equal(labels, make_blobs()[1])
    assert noise[chosen].std() == pytest.approx(0.5, abs=0.12)


def test_local_scope_draws_ratio_of_one_class():
    mutant, chosen, _ = apply_data_mutant("LE", scope="local")
    assert make_blobs()[1][chosen].tolist() == [mutant.label] * 4


@pytest.mark.parametrize("dataset", [TensorDataset(*make_blobs()), NumpyDataset()])
def test_dataset_mutants_match_tensor_mutants_and_leave_dataset_unchanged(dataset):
    mutants = source.sample(factory, dataset, 5, operators="DR,LE,DM,DF,NP", ratio=0.1)
    for mutant in mutants:
        inputs, labels = next(iter(DataLoader(mutant.apply(dataset), batch_size=999)))
        torch.testing.assert_close((inputs, labels), mutant.apply(make_blobs()))
    assert count_rows(*next(iter(DataLoader(dataset, batch_size=999)))) == count_rows(*make_blobs())


def test_program_mutants_train_like_handwritten_models():
    mutants = source.sample(factory, make_blobs(), 99, operators=["LR", "LAs", "AFRs"])
    assert Counter(mutant.operator for mutant in mutants) == {"LR": 1, "LAs": 6, "AFRs": 2}
    for mutant in mutants:
        model = factory()
        layers, index = list(copy.deepcopy(model)), int(mutant.layer)
        if mutant.inserted:
            kind = getattr(nn, mutant.inserted)
            layers.insert(index + 1, kind(8) if "Norm" in mutant.inserted else kind())
        else:
            del layers[index]
        # Training functions often keep a deep copy of their best model.
        mutated_model, handwritten_model = (
            copy.deepcopy(mutant.apply(model)),
            nn.Sequential(*layers),
        )
        for candidate in (mutated_model, handwritten_model):
            fit(candidate, make_blobs())
        torch.testing.assert_close(
            mutated_model.eval()(make_blobs()[0]), handwritten_model.eval()(make_blobs()[0])
        )


def test_every_fault_in_a_residual_network_trains_and_is_scored():
    data = torch.randn(12, 3, 8, 8), torch.arange(12) % 3

    def fit_one_step(model, data):
        F.cross_entropy(model(data[0]), data[1]).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()

    mutants = source.sample(networks.Residual, data, 12, operators="LR,LAs,AFRs")
    trained = source.train(networks.Residual, data, fit_one_step, mutants, controls=0)
    outputs = trained.original(data[0])
    assert len(trained.models) == 12
    assert not any(torch.equal(model(data[0]), outputs) for model in trained.models)
    changes = [(m(data[0]).argmax(1) != outputs.argmax(1)).sum() for m in trained.models]
    assert source.assess(trained, data).scores.changes.tolist() == changes


def test_scores_match_deepmutation_definition_and_report(tmp_path, capsys):
    mutants = source.sample(factory, make_blobs(), 8, ratio=0.3)
    assert tuple(mutant.operator for mutant in mutants) == source.OPERATORS
    trained = source.train(factory, make_blobs(), fit, mutants)
    inputs, labels = make_blobs(300, seed=1)
    result = source.assess(trained, (inputs, labels), batch_size=64)

    correct = trained.original(inputs).argmax(1) == labels

    def compute_score(models):
        wrong = [(model(inputs).argmax(1) != labels) & correct for model in models]
        killed = [len(labels[w].unique()) for w in wrong if w.sum() <= 0.2 * correct.sum()]
        return sum(killed) / (3 * len(killed))

    assert 0 < result.scores.mutation_score == pytest.approx(compute_score(trained.models))
    assert result.controls.mutation_score == pytest.approx(compute_score(trained.controls))
    result.write(tmp_path)
    record = json.loads((tmp_path / "result.json").read_text())
    assert record["mutation_score"] == result.scores.mutation_score
    assert len((tmp_path / "mutants.csv").read_text().splitlines()) == 9
    result.report().show()
    assert f"{result.scores.mutation_score:.1%}" in capsys.readouterr().out


def test_mutants_share_the_originals_seed_and_the_callers_state_is_kept():
    draws, shared, data = [], factory(), make_blobs()
    weights = copy.deepcopy(shared.state_dict())

    def fit_and_modify_data(model, data):
        draws.append((random.random(), np.random.rand(), float(torch.rand(()))))  # noqa: NPY002
        data[0].mul_(2)
        fit(model, data)

    def get_rng_states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()  # noqa: NPY002

    before = get_rng_states()
    mutants = source.sample(lambda: shared, data, 2, operators="LE,LAs")
    source.train(lambda: shared, data, fit_and_modify_data, mutants)
    assert draws[0] == draws[2] == draws[3] and set(draws[0]).isdisjoint(draws[1])
    assert get_rng_states() == before and torch.equal(data[0], make_blobs()[0])
    torch.testing.assert_close(shared.state_dict(), weights)


def test_a_mutant_that_cannot_be_trained_is_listed_and_one_that_diverges_is_discarded():
    def fit_with_failures(model, data):
        if len(data[0]) < 120:
            raise ValueError("too few")
        fit(model, data)
        if len(data[0]) > 120:
            model[0].bias.data.fill_(torch.nan)

    mutants = source.sample(factory, make_blobs(), 3, operators="DM,DR,LE")
    result = source.assess(
        source.train(factory, make_blobs(), fit_with_failures, mutants), make_blobs()
    )
    assert result.failures == [(mutants[0], "ValueError: too few")]
    assert result.scores.error_rates[0] == 1 and result.scores.kept.tolist() == [False, True]


def test_fault_bypassed_by_fit_is_listed_as_failure():
    def fit_submodules(model, data):
        fit(nn.Sequential(*model), data)

    mutants = source.sample(factory, make_blobs(), 2, operators="AFRs,LAs")
    trained = source.train(factory, make_blobs(), fit_submodules, mutants, controls=0)
    assert trained.mutants == mutants[1:] and "bypassed model.forward" in trained.failures[0][1]


def test_mutants_of_other_data_are_refused_before_any_training():
    with pytest.raises(InputError, match="for 120 training inputs, got 60"):
        source.train(factory, make_blobs(60), pytest.fail, source.sample(factory, make_blobs(), 1))


def test_a_training_function_that_trains_another_model_is_refused():
    mutants, other = source.sample(factory, make_blobs(), 1), factory()
    with pytest.raises(InputError, match="did not change the weights"):
        source.train(factory, make_blobs(), lambda model, data: fit(other, data), mutants)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"operators": "GF"}, "unknown source-level operator"),
        ({"operators": "LR", "factory": lambda: nn.Linear(4, 3)}, "LR is inapplicable"),
        ({"operators": "DM", "ratio": 1, "scope": "global"}, "DM is inapplicable"),
        ({"factory": factory()}, "factory must be a function"),
        ({"training_set": DataLoader(NumpyDataset())}, "must be a Dataset"),
        ({"training_set": TensorDataset(make_blobs()[0])}, "input, class index"),
        ({"training_set": (make_blobs()[0], make_blobs()[1] + 1)}, "label 3 is not among"),
        ({"scope": "all"}, "unknown scope"),
        ({"noise": 0}, "noise must be"),
        ({"noise": 0.5, "operators": "LE"}, "noise applies only to NP"),
    ],
)
def test_sample_rejects_invalid_arguments(changes, message):
    with pytest.raises(InputError, match=message):
        source.sample(**{"factory": factory, "training_set": make_blobs()} | changes)

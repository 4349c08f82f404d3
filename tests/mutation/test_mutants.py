import copy
import dataclasses
import json
import pickle
import re
import subprocess
import sys
from collections import Counter

import pytest
import torch
from torch import nn

from dnnfl_fast import InputError, models, mutation
from dnnfl_fast.mutation import Mutant
from tests.mutation import networks
from tests.mutation.networks import build_network, create_conv_bn, make_images

UNIT_OPERATORS = ["GF", "WS", "NEB", "NAI", "NS", "SCALE", "SCALE1", "SWAP2"]


def sample_one(model, operator, layer, **options):
    return mutation.sample(model, make_images(2), 1, operators=[operator], layers=layer, **options)[
        0
    ]


def build_stem_model(affine=True, bias=False, norm=True, activation=nn.ReLU):
    layer = create_conv_bn(3, 8, affine=affine, bias=bias)[: 1 + norm]
    return build_network(lambda: nn.Sequential(layer, activation(), networks.create_head(8)))


STEM_OPTIONS = [{}, {"bias": True}, {"affine": False, "bias": True}, {"norm": False, "bias": True}]


@pytest.mark.parametrize("options", STEM_OPTIONS)
@pytest.mark.parametrize("operator", ["NAI", "NEB", "NS"])
def test_operators_act_on_the_channel_after_its_normalization(operator, options):
    model = build_stem_model(**options)
    mutant = sample_one(model, operator, "0")
    units, expected = list(mutant.units), model[0](make_images())
    old = expected[:, units]
    expected[:, units] = {"NAI": -old, "NEB": 0 * old, "NS": old.flip(1)}[operator]
    torch.testing.assert_close(mutant.apply(model)[0](make_images()), expected)
    assert mutant.locations == tuple(("0.0", (unit,)) for unit in units)


@pytest.mark.parametrize("activation", [nn.Sigmoid, nn.Hardsigmoid, nn.Softplus, nn.Tanh])
def test_neb_zeroes_output_for_every_activation(activation):
    model = build_stem_model(activation=activation)
    mutant = sample_one(model, "NEB", "0")
    assert not mutant.apply(model)[:2](make_images())[:, mutant.units].any()


def get_old_and_new_weights(operator):
    model = build_network(networks.create_mlp)
    mutant = sample_one(model, operator, "1")
    return model[1].weight[mutant.units], mutant.apply(model)[1].weight[mutant.units], model


def test_fuzzing_adds_noise_of_the_layers_deviation():
    old, new, model = get_old_and_new_weights("GF")
    assert (new - old).std().item() == pytest.approx(model[1].weight.std().item(), rel=0.2)


@pytest.mark.parametrize(("operator", "moved_counts"), [("WS", range(180, 193)), ("SWAP2", [2])])
def test_shuffling_moves_weights_and_keeps_their_values(operator, moved_counts):
    old, new, _ = get_old_and_new_weights(operator)
    assert torch.equal(old.sort().values, new.sort().values)
    assert int((old != new).sum()) in moved_counts


@pytest.mark.parametrize(("operator", "scaled"), [("SCALE", 192), ("SCALE1", 1)])
def test_scaling_multiplies_by_10_or_one_tenth(operator, scaled):
    old, new, _ = get_old_and_new_weights(operator)
    factors = [round(factor, 4) for factor in (new / old)[old != new].tolist()]
    assert factors in ([10.0] * scaled, [0.1] * scaled)


def test_layers_are_bypassed_or_repeated_and_activations_removed():
    model, x = (
        build_network(
            lambda: nn.Sequential(
                create_conv_bn(3, 8), networks.Block(8, 8), networks.create_head(8)
            )
        ),
        make_images(),
    )
    block, y, relu = model[1], model[0](x), torch.relu
    expected_activations = {
        ("LD", "1.a.0"): relu(block.b(relu(y)) + y),
        ("LA", "1.b.0"): relu(block.b(block.b(relu(block.a(y)))) + y),
        ("AFR", "1.relu"): relu(block.b(block.a(y)) + y),
        ("AFR", "1.relu#2"): block.b(relu(block.a(y))) + y,
    }
    for (operator, layer), expected in expected_activations.items():
        mutant = sample_one(model, operator, layer)
        assert mutant.locations == ((layer, ()),)
        torch.testing.assert_close(mutant.apply(model)(x), model[2](expected))


class BothRelus(nn.Module):
    def __init__(self):
        super().__init__()
        self.relu = nn.ReLU()

    def forward(self, x):
        x = x.flatten(1)[:, :1]
        return torch.cat([x.relu(), self.relu(x), x.relu(), self.relu(x)], 1)


def test_afr_distinguishes_module_from_function_of_same_name():
    model, x = BothRelus(), -make_images(1).abs()
    mutants = mutation.sample(model, x, 4, operators="AFR")
    passed = {mutant.layer: mutant.apply(model)(x)[0].nonzero().item() for mutant in mutants}
    assert passed == {"relu#1": 0, "relu": 1, "relu#2": 2, "relu.module#2": 3}


def test_a_rewired_model_keeps_its_names_and_can_be_copied_pickled_and_traced():
    model, x = build_network(networks.Branching), make_images()
    rewired = sample_one(model, "AFR", "relu#2").apply(model)
    expected = rewired(x)
    assert not torch.allclose(expected, model(x))
    assert rewired.state_dict().keys() == model.state_dict().keys()
    copies = copy.deepcopy(rewired), pickle.loads(pickle.dumps(rewired))
    with models.borrowed(rewired):
        torch.testing.assert_close(models.trace(rewired, x).graph(x), expected)
    nn.init.zeros_(rewired.late.weight)
    assert all(torch.equal(other(x), expected) for other in copies)


@pytest.mark.parametrize("ratio", [0, 0.5])
def test_mutated_copy_differs_only_at_mutant_locations(ratio):
    model = build_network(networks.create_resnet)
    before = model.state_dict()
    for mutant in mutation.sample(model, make_images(2), 40, operators=UNIT_OPERATORS, ratio=ratio):
        mutated = mutant.apply(model)
        after = mutated.state_dict()
        assert type(mutated) is type(model) and list(after) == list(before)
        assert vars(mutated).keys() == vars(model).keys()
        assert all(after[key].data_ptr() != before[key].data_ptr() for key in before)
        # Each normalization here is named "….1", and its convolution "….0".
        differing = {
            (re.sub(r"1$", "0", key.rpartition(".")[0]), (row,))
            for key in before
            for row in (before[key] != after[key]).nonzero()[:, :1].flatten().tolist()
        }
        assert differing == set(mutant.locations)


@pytest.mark.parametrize(("ratio", "units", "swapped"), [(0, 1, 2), (0.29, 29, 28), (1, 100, 100)])
def test_ratio_sets_fraction_of_layer_units(ratio, units, swapped):
    drawn = mutation.sample(nn.Linear(4, 100), torch.ones(1, 4), 2, 0, ["NAI", "NS"], ratio)
    assert [len(set(mutant.units)) for mutant in drawn] == [units, swapped]


def test_samples_are_seeded_distinct_and_spread_evenly():
    model = build_network(networks.create_resnet)
    mutants = mutation.sample(model, make_images(2), 108, seed=3)
    assert mutants == mutation.sample(model, make_images(5, seed=9), 108, seed=3)
    assert mutants != mutation.sample(model, make_images(2), 108, seed=4)
    assert len(set(mutants)) == 108
    assert list(Counter(m.operator for m in mutants).values()) == [18] * 6
    assert list(Counter(m.layer for m in mutants).values()) == [12] * 9


def test_mutants_repeat_only_after_distinct_ones_run_out():
    mutants = mutation.sample(
        build_network(networks.create_mlp), make_images(2), 40, operators="nai"
    )
    assert len(mutants) == 40 and len(set(mutants[:37])) == len(set(mutants)) == 16 + 16 + 5


@pytest.mark.parametrize(
    ("layers", "expected"),
    [("2", {"2.a.0", "2.b.0"}), ("*.shortcut.1", {"4.shortcut.0"}), (nn.Linear, {"5.2"})],
)
def test_layers_may_be_named_by_block_normalization_or_class(layers, expected):
    mutants = mutation.sample(
        build_network(networks.create_resnet), make_images(2), 12, layers=layers
    )
    assert {mutant.layer for mutant in mutants} == expected


def test_no_op_mutants_are_not_drawn():
    model = nn.Linear(6, 50, bias=False)
    with torch.no_grad():
        model.weight.zero_()[17] = 0.5
    operators = ["NAI", "NEB", "SCALE", "SCALE1", "NS"]
    assert all(17 in m.units for m in mutation.sample(model, torch.ones(2, 6), 20, 0, operators))
    for operator in ("WS", "SWAP2", "LD", "LA", "AFR"):
        with pytest.raises(InputError, match=f"{operator} is inapplicable"):
            mutation.sample(model, torch.ones(2, 6), operators=["NAI", operator])


def test_save_and_load_round_trip(tmp_path):
    model = build_network(networks.create_resnet)
    mutants = mutation.sample(model, make_images(2), 22, operators=list(mutation.OPERATORS))
    mutation.save(mutants, tmp_path / "mutants.json")
    loaded = mutation.load(tmp_path / "mutants.json")
    assert loaded == mutants
    for loaded_mutant, mutant in zip(loaded, mutants, strict=True):
        assert torch.equal(
            loaded_mutant.apply(model)(make_images(2)), mutant.apply(model)(make_images(2))
        )
    with pytest.raises(dataclasses.FrozenInstanceError):
        mutants[0].units = (0,)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda record: record | {"format_version": 3}, "its format is 3"),
        (lambda record: record | {"format_version": 2}, "has no 'layout'"),
        (lambda record: record | {"operator": "XY"}, "unknown operator 'XY'"),
        (lambda record: record | {"units": [0.5]}, "whole number"),
        (lambda record: record | {"seed": 2**70}, "seed must be below"),
        (lambda record: record | {"amount": float("nan")}, "finite"),
        (lambda record: {"format_version": 1}, "has no 'operator'"),
        (lambda record: 7, "not a mutant"),
    ],
)
def test_corrupt_mutant_file_error_names_path(tmp_path, corrupt, message):
    record = Mutant("NAI", "0", (1,), keys=(("weight", "0.weight"),)).to_dict()
    (tmp_path / "bad.json").write_text(json.dumps([corrupt(record)]))
    with pytest.raises(InputError, match=f"bad.json.*{message}"):
        mutation.load(tmp_path / "bad.json")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 0}, "count"),
        ({"seed": 0.5}, "seed"),
        ({"ratio": 1.5}, "ratio"),
        ({"ratio": float("nan")}, "ratio"),
        ({"ratio": 0.5, "operators": "AFR"}, "ratio applies only to GF"),
        ({"operators": []}, "operators"),
        ({"operators": ["NIA"]}, "unknown operator 'NIA'"),
        ({"layers": "nowhere"}, "unknown layer 'nowhere'"),
        ({"layers": "2"}, "no operator is applicable"),
    ],
)
def test_invalid_argument_error_names_parameter(options, message):
    with pytest.raises(InputError, match=message):
        mutation.sample(build_network(networks.create_mlp), make_images(2), **options)


def test_mutation_package_is_imported_lazily():
    code = "import sys, dnnfl_fast as d; assert 'torch' not in sys.modules; d.mutation.sample"
    subprocess.run([sys.executable, "-c", code], check=True)

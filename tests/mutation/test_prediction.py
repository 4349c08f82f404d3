import copy

import pytest
import torch
from torch import nn

from dnnfl_fast import InputError, mutation
from dnnfl_fast.mutation import prediction
from tests.mutation import networks
from tests.mutation.networks import build_network, make_images, predict_with_copies


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("factory", [networks.create_resnet, networks.Reused, networks.Untraceable])
def test_labels_match_mutated_copies_and_model_is_unchanged(factory, exact, device):
    model, inputs = build_network(factory).to(device), make_images(16)
    mutants = mutation.sample(model, inputs, 22, operators=list(mutation.OPERATORS))
    expected = predict_with_copies(model, mutants, inputs.to(device)).cpu()
    assert len(expected.unique(dim=0)) > 8
    state, attributes = copy.deepcopy(model.train().state_dict()), set(vars(model))
    assert torch.equal(mutation.predict(model, mutants, inputs, exact), expected)
    assert all(torch.equal(state[key], value) for key, value in model.state_dict().items())
    assert all(module.training and not module._forward_hooks for module in model.modules())
    assert set(vars(model)) == attributes


def test_mutants_with_many_new_weights_are_evaluated_in_groups(monkeypatch):
    monkeypatch.setattr(prediction, "_GROUP_BYTES", 2000)
    model, inputs = build_network(networks.create_mlp), make_images()
    mutants = mutation.sample(model, inputs, 20, ratio=0.2)
    assert torch.equal(
        mutation.predict(model, mutants, inputs), predict_with_copies(model, mutants, inputs)
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_precisions_and_wrapped_models_work(dtype):
    model, inputs = build_network(networks.create_resnet).to(dtype), make_images()
    with torch.inference_mode():
        mutants = mutation.sample(model, inputs, 12)
        labels = mutation.predict(nn.DataParallel(model).cpu(), mutants, inputs.numpy())
    agree = labels == predict_with_copies(model, mutants, inputs.to(dtype))
    assert agree.float().mean() >= (1 if dtype == torch.float64 else 0.9)


def test_nan_output_has_label_minus_one():
    model = nn.Linear(2, 3)
    nn.init.ones_(model.weight)
    huge = mutation.Mutant("SCALE", "", [0], amount=1e30, keys={"weight": "weight"})
    inputs = torch.tensor([[1.0, 1.0], [torch.nan, 1.0]])
    assert mutation.predict(model, [huge, huge], inputs).tolist() == [[0, -1]] * 2


@pytest.mark.parametrize("factory", [networks.create_cnn, networks.Squeezing])
def test_predict_accepts_one_input_and_empty_mutant_list(factory):
    model, inputs = build_network(factory), make_images(1)
    mutants = mutation.sample(model, inputs, 12)
    assert torch.equal(
        mutation.predict(model, mutants, inputs), predict_with_copies(model, mutants, inputs)
    )
    assert mutation.predict(model, [], make_images(3)).shape == (0, 3)


def test_invalid_argument_error_names_cause():
    model, other = build_network(networks.create_resnet), build_network(networks.create_mlp)
    edits, rewirings = (mutation.sample(model, make_images(2), 2, 0, name) for name in ("GF", "LD"))
    for arguments, message in [
        ((model, edits, make_images(0)), "inputs is empty"),
        ((model, edits, "folder"), "inputs must be a tensor"),
        ((model, edits, torch.ones(2, 4, 8, 8)), "cannot run on a batch"),
        ((model, edits[0], make_images(2)), "list of Mutant"),
        ((other, edits, make_images(2)), "unknown state_dict key"),
        ((other, rewirings, make_images(2)), "no such operation"),
        ((other, rewirings, make_images(2), True), "unknown layer"),
        ((model[0], edits, make_images(2)), "cannot infer the task"),
    ]:
        with pytest.raises(InputError, match=message):
            mutation.predict(*arguments)

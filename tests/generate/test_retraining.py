import copy

import pytest
import torch
from torch.utils.data import Dataset

from dnnfl_fast import InputError, generate
from tests.generate.networks import build_mlp, make_blobs, predict_classes


def compute_accuracy(model, data):
    return float((predict_classes(model, data[0]) == data[1]).float().mean())


def find_changed_keys(model, other):
    state = other.state_dict()
    return {key for key, value in model.state_dict().items() if not value.equal(state[key])}


def test_copy_is_trained_and_model_is_unmodified(device):
    model = build_mlp(steps=0).train()
    before = copy.deepcopy(model)
    retrained = generate.retrain(model, make_blobs(300, 1), rate=0.1, device=device)
    assert model.training and not find_changed_keys(model, before)
    assert (
        compute_accuracy(retrained, make_blobs(300, 2))
        > 0.9
        > compute_accuracy(model.eval(), make_blobs(300, 2))
    )
    assert not find_changed_keys(
        retrained, generate.retrain(model, make_blobs(300, 1), rate=0.1, device=device)
    )


def test_only_the_chosen_layers_that_are_not_frozen_change():
    model, data = build_mlp(steps=0), make_blobs(64, 1)
    model[3].bias.requires_grad_(False)
    assert find_changed_keys(model, generate.retrain(model, data, layers="3")) == {"3.weight"}
    assert find_changed_keys(model, generate.retrain(model, data, layers="0")) == {
        "0.weight",
        "0.bias",
    }
    assert "0.running_mean" in find_changed_keys(
        model, generate.retrain(model, data, statistics=True)
    )
    with pytest.raises(InputError, match="nothing to retrain"):
        generate.retrain(model, data, layers="2")


def test_findings_are_trained_on_with_the_labels_of_their_originals():
    model, data = build_mlp(steps=30), make_blobs(60, 1)
    findings = generate.bet(model, data, epsilon=0.06, queries=30)
    errors = findings.inputs, findings.labels
    plain, retrained = (
        generate.retrain(model, data, x, epochs=30, rate=0.1) for x in (None, findings)
    )
    assert (
        compute_accuracy(model, errors) == 0
        and compute_accuracy(retrained, errors) > compute_accuracy(plain, errors) + 0.2
    )


def test_bad_data_is_refused():
    class Huge(Dataset):
        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            return torch.zeros(8), 0

    data = make_blobs(10, 1)
    for arguments, message in [
        ((data[0],), "needs labels"),
        ((Huge(),), "8 GiB"),
        (((data[0], torch.ones(10, 3)),), "retraining requires a classifier"),
        ((data, (torch.zeros(1, 9), torch.tensor([0]))), "one shape"),
        ((data, (torch.zeros(1, 8), torch.tensor([3]))), "label 3"),
        ((data, data[0]), "extra must be"),
    ]:
        with pytest.raises(InputError, match=message):
            generate.retrain(build_mlp(steps=0), *arguments)


def test_input_with_nan_is_refused():
    inputs, labels = make_blobs(100, 1)
    inputs[50, 0] = torch.nan
    with pytest.raises(InputError, match="NaN or infinity"):
        generate.retrain(build_mlp(steps=0), (inputs, labels))

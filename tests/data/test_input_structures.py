import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import dnnfl_fast as dnnfl
from dnnfl_fast.data.batches import convert_to_batch
from tests import networks


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.act, self.head = nn.Embedding(20, 6), nn.ReLU(), nn.Linear(6, 3)

    def forward(self, ids, weight):
        return self.head(self.act(self.embed(ids) * weight[..., None] - 0.1).mean(1))


class Whole(Keywords):
    def forward(self, batch):
        return super().forward(**batch)


@pytest.mark.parametrize("kind", [Keywords, Whole])
def test_dictionary_input_counts_equal_forward_hook_counts(kind):
    model = kind()
    inputs = {"ids": torch.randint(20, (11, 5)), "weight": torch.rand(11, 5)}
    labels = torch.randint(3, (11,))
    active = model.embed(inputs["ids"]) * inputs["weight"][..., None] - 0.1
    failed = Keywords.forward(model, **inputs).argmax(1) != labels
    items = [
        {name: value[row] for name, value in inputs.items()} | {"label": labels[row], "text": "a"}
        for row in range(11)
    ]
    for data in ((inputs, labels), inputs | {"labels": labels}, DataLoader(items, batch_size=4)):
        networks.assert_counts(dnnfl.collect(model, data, layers="act"), {"act": active}, failed)
    assert not model._forward_pre_hooks


def test_batches_of_several_lengths_count_by_channel():
    batches = [
        {"ids": torch.randint(20, (4, n)), "weight": torch.ones(4, n), "labels": torch.zeros(4)}
        for n in (3, 7)
    ]
    counts = dnnfl.collect(Keywords(), iter(batches), layers="act", unit="channel")["act"]
    assert counts.failed + counts.passed == 4 * 3 + 4 * 7


def test_unknown_input_key_is_named_in_error():
    inputs = {"ids": torch.zeros(2, 3, dtype=torch.long), "wieght": torch.ones(2, 3)}
    with pytest.raises(dnnfl.InputError, match="wieght"):
        dnnfl.collect(Keywords(), (inputs, torch.zeros(2)))


def test_unnamed_attention_mask_is_not_read_as_labels():
    ids, labels = torch.randint(9, (4, 6)), torch.arange(4)
    with pytest.raises(dnnfl.InputError, match="pass a dictionary"):
        convert_to_batch((ids, torch.ones_like(ids), labels))
    assert torch.equal(convert_to_batch((ids, labels, labels + 1)).labels, labels)

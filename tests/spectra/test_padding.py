import pytest
import torch
from torch import nn

import dnnfl_fast as dnnfl


class TextModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.tokens = nn.Embedding(20, 6), nn.Tanh()
        self.pooled, self.head = nn.ReLU(), nn.Linear(6, 3)

    def forward(self, input_ids, attention_mask):
        tokens = self.tokens(self.embed(input_ids)) * attention_mask[..., None]
        return self.head(self.pooled(tokens.sum(1)))


@pytest.fixture
def batch():
    model, labels = TextModel(), torch.randint(3, (30,))
    mask = (torch.arange(6) < torch.randint(1, 7, (30, 1))).long()
    inputs = {"input_ids": torch.randint(20, (30, 6)), "attention_mask": mask}
    failed = model(**inputs).argmax(1) != labels
    return model, (inputs, labels), model.embed(inputs["input_ids"]).tanh(), mask.bool(), failed


@pytest.mark.parametrize("threshold", [0.0, -0.5])
def test_channel_counts_exclude_padded_tokens(device, batch, threshold):
    model, data, activations, mask, failed = batch
    options = {"unit": "channel", "threshold": threshold, "batch_size": 8, "device": device}
    spectrum = dnnfl.collect(model, data, layers=["tokens", "pooled"], **options)
    counts, failing_tokens = spectrum["tokens"], activations[mask & failed[:, None]]
    assert torch.equal(counts.ef.cpu(), (failing_tokens > threshold).sum(0))
    assert (counts.failed, counts.passed) == (len(failing_tokens), mask[~failed].sum())
    assert spectrum["pooled"].failed == failed.sum()


def test_element_counts_exclude_padded_tokens(device, batch):
    model, data, activations, mask, failed = batch
    options = {"threshold": {"tokens": torch.linspace(-1, 1, 6)}, "batch_size": 4, "device": device}
    counts = dnnfl.collect(model, data, layers="tokens", **options)["tokens"]
    is_active = activations > options["threshold"]["tokens"]
    assert torch.equal(counts.ef.cpu(), (is_active & mask[..., None])[failed].sum(0))
    assert torch.equal(counts.np.cpu(), (~is_active & mask[..., None])[~failed].sum(0))


def test_sums_exclude_padded_tokens(batch):
    model, data, activations, mask, _ = batch
    totals = dnnfl.localize(model, data, method="deep-sbfl", layers="tokens").spectrum["tokens"]
    assert totals.terms.sum() == mask.sum()
    assert torch.allclose(totals.sums.sum(0).float(), activations[mask].sum(0), atol=1e-4)

"""Dictionaries of inputs, padded tokens, masked logits, and models without classes."""

import numpy as np
import pytest
import torch
from torch import nn

import dnnfl_fast as dnnfl
from dnnfl_fast import InputError, adequacy
from dnnfl_fast.data import npz


class TextClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.hidden = nn.Embedding(20, 6), nn.Linear(6, 9)
        self.tanh, self.head = nn.Tanh(), nn.Linear(9, 3)

    def forward(self, input_ids, attention_mask):
        tokens = self.tanh(self.hidden(self.embedding(input_ids)))
        return self.head((tokens * attention_mask[..., None]).sum(1))


class MaskedClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(16, 9), nn.ReLU(), nn.Linear(9, 3))

    def forward(self, inputs):
        return self.layers(inputs) + torch.tensor([0, 0, -torch.inf])


def create_tokens():
    mask = (torch.arange(5) <= torch.arange(30)[:, None] % 5).long()
    return {"input_ids": torch.randint(20, (30, 5)), "attention_mask": mask}


def test_channel_means_and_extremes_exclude_padded_tokens():
    model, tokens = TextClassifier().requires_grad_(False), create_tokens()
    activations = model.tanh(model.hidden(model.embedding(tokens["input_ids"])))
    rows = [row[mask > 0] for row, mask in zip(activations, tokens["attention_mask"], strict=True)]
    means = torch.stack([row.mean(0) for row in rows])
    actual = adequacy.traces(model, tokens, layers="tanh", batch_size=10)
    torch.testing.assert_close(actual.values, means)
    scaled = torch.stack([((row - row.min()) / (row.max() - row.min())).mean(0) for row in rows])
    method = "ctm-nc:0.5,scaling=minmax"
    result = adequacy.prioritize(model, tokens, method=method, layers="tanh")
    assert torch.equal(result[method].scores, (scaled > 0.5).sum(1))


def test_every_method_accepts_a_dictionary_of_inputs():
    model, tokens = TextClassifier(), create_tokens()
    methods = ["deepgini", "lsa", "lcr", "cam-kmnc:4", "cam-snpc:clusters=1"]
    result = adequacy.prioritize(model, tokens, method=methods, train=create_tokens(), count=2)
    gini = 1 - model(**tokens).detach().double().softmax(1).square().sum(1)
    torch.testing.assert_close(result["deepgini"].scores, gini, rtol=0, atol=1e-5)
    assert all(sorted(result[method].order.tolist()) == list(range(30)) for method in methods)
    assert adequacy.masking_inconsistency(model, tokens).inputs == 30


def test_masked_logits_are_not_errors():
    model, inputs = MaskedClassifier(), torch.rand(12, 1, 4, 4)
    logits = model(inputs).detach()
    gini = 1 - logits.double().softmax(1).square().sum(1)
    result = adequacy.prioritize(model, inputs)
    torch.testing.assert_close(result["deepgini"].scores, gini, rtol=0, atol=1e-5)
    assert adequacy.coverage(model, inputs).inputs == 12
    assert torch.equal(adequacy.critical_paths(model, inputs).predictions, logits.argmax(1))
    assert dnnfl.explain(model, inputs, relations="brighten", steps=2).total.excluded == 0


def test_regression_outputs_are_not_treated_as_classes():
    model, inputs = nn.Sequential(nn.Linear(4, 9), nn.ReLU(), nn.Linear(9, 3)), torch.randn(12, 4)
    assert adequacy.coverage(model, inputs, task="regression").impartiality is None
    for function in (adequacy.prioritize, adequacy.critical_paths, adequacy.output_impartiality):
        with pytest.raises(InputError, match="the task is 'regression'"):
            function(model, inputs, task="regression")


def test_pictures_of_a_streamed_archive_are_read_in_one_pass(tmp_path, monkeypatch):
    pixels = np.random.default_rng(0).integers(256, size=(30, 4, 4, 3), dtype=np.uint8)
    np.savez_compressed(tmp_path / "images.npz", images=pixels)
    passes, read_chunks = [], npz.NpzArray.read_chunks

    def record_pass(array, rows, *arguments):
        passes.append(list(rows))
        return read_chunks(array, rows, *arguments)

    monkeypatch.setattr(npz, "MAX_LOADED_BYTES", 0)
    monkeypatch.setattr(npz.NpzArray, "read_chunks", record_pass)
    model = nn.Sequential(nn.Conv2d(3, 3, 4), nn.Flatten())
    result = adequacy.prioritize(model, tmp_path / "images.npz", normalize=(0.5, 0.25))
    top_indices = result.order[:12].tolist()
    assert passes[-1] == sorted(top_indices)
    np.testing.assert_array_equal(
        torch.stack(result.pictures).permute(0, 2, 3, 1), pixels[top_indices]
    )

import pytest
import torch

import dnnfl_fast as dnnfl
from dnnfl_fast.mutation import recurrent
from tests.mutation.recurrent.networks import SequenceClassifier, make_tokens

layouts = pytest.mark.parametrize(
    ("kind", "packed"), [("lstm", False), ("gru", True), ("deep lstm", False), ("deep gru", True)]
)


def capture_hidden_states(model, inputs):
    """Inputs × steps × units, zero where a packed sequence has ended."""
    captured = []
    model.scores = lambda outputs, final: captured.append(outputs)
    model(inputs)
    del model.scores
    return captured[0].detach()


@layouts
@pytest.mark.parametrize("mutated", [False, True])
def test_collect_counts_each_hidden_unit_at_each_step(kind, packed, mutated):
    model, inputs, labels = SequenceClassifier(kind, packed), make_tokens(40), torch.arange(40) % 4
    if mutated:
        model = recurrent.sample(model, inputs, 1, operators="SGF")[0].apply(model)
    failed, active = model(inputs).argmax(1) != labels, capture_hidden_states(model, inputs) > 0
    counts = dnnfl.collect(model, (inputs, labels), layers="rnn", batch_size=3)["rnn"]
    assert counts.ef.equal(active[failed].sum(0))
    assert counts.ep.equal(active[~failed].sum(0))


@layouts
@pytest.mark.parametrize("method", ["ochiai", "auto"])
def test_localize_names_hidden_units(kind, packed, method):
    model, inputs = SequenceClassifier(kind, packed), make_tokens(60)
    result = dnnfl.localize(model, (inputs, torch.arange(60) % 4), layers="rnn", method=method)
    assert result.spectrum["rnn"].ef.shape == (6 * (1 + model.rnn.bidirectional),)
    if method == "ochiai":
        assert {(s.layer, len(s.index)) for s in result.suspects} == {("rnn", 1)}

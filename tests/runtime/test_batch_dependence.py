"""Every user of the graph must verify it at the batch size that it runs."""

import copy

import pytest
import torch
from captum.attr import IntegratedGradients
from torch.testing import assert_close

from dnnfl_fast import InputError, attribute, models, training
from dnnfl_fast.adequacy.paths.propagation import Propagation
from dnnfl_fast.runtime import Edit, Evaluator
from tests.graph.test_sites import (
    BatchDependent,
    fill_in_chunks,
    negate_large_batches,
    negate_last_rows,
    split_in_chunks,
)

SIZE_DEPENDENT = pytest.mark.parametrize(
    "step", [fill_in_chunks, split_in_chunks, negate_large_batches, negate_last_rows]
)


def run_layers(model, x):
    return model.head(model.features(x))


def create_edits(count):
    return [Edit((i % 8,), {"features.0.bias": torch.randn(1) + 3}) for i in range(count)]


@SIZE_DEPENDENT
@pytest.mark.parametrize(("row_count", "edit_count"), [(48, 3), (6, 12), (24, 258)])
def test_evaluator_matches_edited_copies(step, row_count, edit_count):
    model, inputs, edits = BatchDependent(step), torch.randn(row_count, 8), create_edits(3)
    with models.borrowed(model):
        actual = Evaluator(model, models.trace(model, inputs))(edits * (edit_count // 3), inputs)
    expected = torch.stack([edit.apply(model)(inputs) for edit in edits])
    assert_close(actual, expected.repeat(edit_count // 3, 1, 1))


@SIZE_DEPENDENT
def test_network_matches_model_above_its_own_batch_size(step):
    model, inputs = BatchDependent(step), torch.randn(48, 8)
    with models.borrowed(model):
        bias = model.head.bias
        network = training.Network(model, models.trace(model, inputs), inputs, [bias], 4)
        actual = network({bias: bias + 1}, torch.arange(48))
    model.head.bias.data += 1
    assert_close(actual, model(inputs))


@SIZE_DEPENDENT
def test_integrated_gradients_match_captum(step):
    model, inputs = BatchDependent(step), torch.randn(1, 8)
    result = attribute(model, inputs, 1, 48)
    assert "batch of 48" in result.runner
    expected = IntegratedGradients(model).attribute(inputs, 0, 1, n_steps=48)
    assert_close(result.values, expected.float(), atol=1e-5, rtol=1e-4)


def propagate(model, inputs, kept):
    with models.borrowed(model):
        propagation = Propagation(model, models.trace(model, inputs), None, exact=False)
        return propagation(inputs).values, propagation.predict(inputs, kept)


def test_relevance_of_chunked_model_equals_that_of_unchunked_model():
    model, inputs, kept = BatchDependent(run_layers), torch.randn(47, 8), torch.rand(47, 8) < 0.5
    chunked = copy.deepcopy(model)
    chunked.step = split_in_chunks
    relevance, predictions = propagate(chunked, inputs, kept)
    assert_close(relevance, propagate(model, inputs, kept)[0])
    assert torch.equal(predictions, model.head(model.features(inputs) * kept).argmax(1))


def test_relevance_is_refused_if_outputs_depend_on_batch_size():
    with pytest.raises(InputError, match="other values for a batch of 48"):
        propagate(BatchDependent(negate_large_batches), torch.randn(48, 8), None)


@pytest.mark.parametrize(
    "run",
    [
        lambda model, trace, x: Evaluator(model, trace)([None], x),
        lambda model, trace, x: training.Network(model, trace, x, ()).compute_outputs({}),
        lambda model, trace, x: Propagation(model, trace, None, exact=False)(x),
        lambda model, trace, x: attribute(model, x, 0, 4),
    ],
)
def test_forward_hook_sees_every_row(run):
    model, inputs, seen = BatchDependent(run_layers), torch.randn(40, 8), []
    model.features.register_forward_pre_hook(lambda module, args: seen.append(args[0].detach()))
    with models.borrowed(model):
        run(model, models.trace(model, inputs), inputs)
    distances = (inputs[:, None] - torch.cat(seen)).abs().amax(2)
    assert distances.amin(1).max() < 1e-6

import pytest
import torch

from dnnfl_fast import InputError, mutation
from tests.mutation import networks
from tests.mutation.networks import build_network, make_images


def interrupt_after_16(done, total):
    if done >= 16:
        raise KeyboardInterrupt


def assert_equal_scores(actual, expected):
    torch.testing.assert_close(actual.export_state(), expected.export_state(), rtol=0, atol=0)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_resumed_run_equals_uninterrupted_run(task, tmp_path):
    model, inputs = build_network(networks.create_mlp), make_images(40)
    outputs = model(inputs).detach()
    data = inputs, outputs.argmax(1) if task == "classification" else outputs
    options = {"count": 12, "task": task, "batch_size": 8}
    expected = mutation.assess(model, data, **options).scores
    options |= {"checkpoint": tmp_path / "checkpoint", "checkpoint_seconds": 0}
    with pytest.raises(KeyboardInterrupt):
        mutation.assess(model, data, progress=interrupt_after_16, **options)
    with pytest.raises(InputError, match="different mutants"):
        mutation.assess(model, data, resume=True, seed=1, **options)
    resumed = mutation.assess(model, data, resume=True, **options)
    assert resumed.notes["resumed"] == "after 16 inputs" and expected.errors.any()
    assert_equal_scores(resumed.scores, expected)


def test_merged_shards_equal_single_run():
    model, inputs = build_network(networks.create_mlp), make_images(30)
    labels, mutants = model(inputs).argmax(1), mutation.sample(model, inputs, 12)
    whole, even, odd = (
        mutation.assess(model, (inputs[rows], labels[rows]), mutants).scores
        for rows in (slice(None), slice(0, None, 2), slice(1, None, 2))
    )
    even.merge_state(*odd.export_state())
    assert_equal_scores(even, whole)

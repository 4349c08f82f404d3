"""The loops over mutants, trials and integration points never block the host."""

import warnings

import pytest
import torch

from dnnfl_fast import attribution, models, mutation
from dnnfl_fast.diagnosis.cases import Cases
from dnnfl_fast.diagnosis.competition import Candidate, Competition
from dnnfl_fast.graph.units import get_model_state
from dnnfl_fast.harness import open_harness
from tests.mutation import networks

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
GPU = torch.device("cuda")


def find_synchronizations(function):
    """The source location of each synchronization in a call after a warm-up call."""
    function()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    message = "called a synchronizing"
    return [f"{each.filename}:{each.lineno}" for each in caught if message in str(each.message)]


@pytest.mark.parametrize("factory", [networks.create_mlp, networks.create_resnet, networks.Reused])
def test_mutants_do_not_synchronize(factory):
    model, inputs = networks.build_network(factory).to(GPU), networks.make_images().to(GPU)
    operators = [name for name in mutation.OPERATORS if name not in ("LD", "LA")]
    mutants = mutation.sample(model, inputs, 36, operators=operators)
    with models.borrowed(model):
        predictor = mutation.Predictor(model, models.trace(model, inputs))
        assert find_synchronizations(lambda: predictor(mutants, inputs)) == []


def test_trials_synchronize_once_for_all_edits():
    model, inputs = (
        networks.build_network(networks.create_resnet).to(GPU),
        networks.make_images().to(GPU),
    )
    edits = [
        mutant.create_intervention(get_model_state(model))
        for mutant in mutation.sample(model, inputs, 20)
    ]
    with open_harness(model, (inputs, torch.arange(len(inputs)) % 5), {}) as harness:
        outputs = harness.model(inputs)
        cases = Cases(inputs, outputs, outputs.argmax(1), harness.oracles[0])
        competition = Competition(harness, cases)
        candidates = [Candidate("mutant", "", edit=edit) for edit in edits]
        locations = find_synchronizations(lambda: competition._measure(candidates, cases))
    assert len(locations) == 1, locations


def test_integrated_gradients_do_not_synchronize():
    model, inputs = (
        networks.build_network(networks.create_resnet).to(GPU),
        networks.make_images().to(GPU),
    )
    baseline, targets = torch.zeros_like(inputs[:1]), torch.arange(len(inputs), device=GPU) % 5
    with models.borrowed(model):
        integrator = attribution.Integrator(model, models.trace(model, inputs), batch_size=64)
        assert integrator.description == "fused"
        assert find_synchronizations(lambda: integrator(inputs, baseline, targets, 16)) == []

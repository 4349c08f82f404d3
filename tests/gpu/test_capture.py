import pytest
import torch
from torch import nn

import dnnfl_fast as dnnfl
from dnnfl_fast.runtime.capture import CapturedFunction
from tests.networks import assert_spectra_equal, build_resnet

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture
def replays(monkeypatch):
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: (calls.append(g), replay(g)))
    return calls


@pytest.mark.parametrize("unit", ["element", "channel"])
def test_replayed_cuda_graphs_count_as_eager_launches_do(backend, unit, replays, monkeypatch):
    if backend.type != "cuda":
        pytest.skip("a CPU back end")
    model, data = build_resnet(), (torch.rand(100, 3, 16, 16), torch.randint(3, (100,)))
    data[0][70] = torch.nan
    options = {"oracle": "labels,rotate,shrink", "unit": unit, "device": "cuda", "batch_size": 16}
    captured = dnnfl.collect(model, data, **options)
    assert len(replays) >= 12
    monkeypatch.setattr("dnnfl_fast.runtime.capture._MAX_GRAPH_COUNT", 0)
    assert_spectra_equal(captured, dnnfl.collect(model, data, **options))


def test_outputs_kept_by_an_oracle_survive_cuda_graph_replays(replays):
    model, inputs, kept = build_resnet().cuda(), torch.rand(64, 3, 16, 16, device="cuda"), []

    def keep(inputs, outputs, labels):
        kept.append(outputs)
        return outputs[:, 0] > 0

    dnnfl.collect(model, inputs, oracle=keep, batch_size=8)
    assert replays
    assert torch.allclose(torch.cat(kept), model(inputs), atol=0.01)


@pytest.mark.parametrize(
    "function", [lambda x: x[:, [1, 0]] * 2, lambda x: x.flip(1) * float(x.max() * 0 + 2)]
)
def test_function_that_cuda_cannot_capture_runs_eagerly(function):
    captured = CapturedFunction(function, torch.float32)
    for _ in range(3):
        inputs = torch.rand(4, 2, device="cuda")
        assert torch.equal(captured(inputs), inputs.flip(1) * 2)
    assert captured.failure
    assert nn.functional.dropout(torch.ones(99, device="cuda")).unique().tolist() == [0, 2]

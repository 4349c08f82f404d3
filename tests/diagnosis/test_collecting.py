import pytest
import torch
from torch import nn

import dnnfl_fast as dnnfl
from dnnfl_fast.diagnosis import collect_gradients, collect_moments
from tests import networks

INPUTS = torch.randn(24, 3, 8, 8, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(24) % 3


def assert_close(actual, expected):
    torch.testing.assert_close(actual.cpu().float(), expected, rtol=1e-3, atol=1e-3)


def test_gradient_sums_match_autograd(backend):
    first, second = nn.Conv2d(3, 6, 3, stride=2), nn.Linear(54, 600)
    layers = first, nn.ReLU(inplace=True), nn.Flatten(), second, nn.Tanh(), nn.Linear(600, 3)
    model = nn.Sequential(*layers)
    actual = collect_gradients(model, (INPUTS, LABELS), batch_size=10, device=backend)
    outputs = {"0": first(INPUTS).relu()}
    outputs["3"] = second(outputs["0"].flatten(1)).tanh()
    scores = model[-1](outputs["3"])
    margin = (scores.amax(1) - scores.mean(1)).sum()
    failed = scores.argmax(1) != LABELS
    for name, a in outputs.items():
        a, g = a.detach(), torch.autograd.grad(margin, a, retain_graph=True)[0]
        a, g = (t.reshape(24, t.shape[1], -1) for t in (a, g))
        terms = {"outputs": a, "output_squares": a * a, "gradients": g, "products": g * a}
        for kind, values in (terms | {"gradient_squares": g * g}).items():
            expected = torch.stack([values[rows].sum((0, 2)) for rows in (~failed, failed)])
            assert_close(getattr(actual[name], kind), expected)
        blocks = zip(actual[name].pairs, a.split(300, 1), g.split(300, 1), strict=True)
        for pairs, block_outputs, block_gradients in blocks:
            assert_close(
                pairs,
                torch.einsum(
                    "knip,njp->kij", torch.stack([block_outputs, block_gradients]), block_outputs
                ),
            )


def test_moments_match_training_mode(device):
    model = networks.build_resnet()
    actual = collect_moments(model, (INPUTS, LABELS), device=device)
    assert len(actual.layers) == 4
    for name, x in networks.capture_activations(model.train(), INPUTS, actual.layers)[1].items():
        assert_close(actual[name].sums.sum(0), x.sum((0, 2, 3)))
        assert_close(actual[name].squares.sum(0), x.square().sum((0, 2, 3)))


def test_nonfinite_input_is_excluded_from_gradient_sums():
    model, with_nan = networks.build_resnet(), INPUTS.clone()
    with_nan[0] = torch.nan
    actual = collect_gradients(model, (with_nan, LABELS))
    expected = collect_gradients(model, (INPUTS[1:], LABELS[1:]))
    assert actual.excluded == 1
    for name in expected.layers:
        assert_close(actual[name].products, expected[name].products.float())
        assert_close(actual[name].pairs[0], expected[name].pairs[0].float())


@pytest.mark.parametrize("collect", [collect_moments, collect_gradients])
def test_parts_merge_and_an_interrupted_run_resumes(collect, tmp_path):
    def run(rows=slice(None), **options):
        return collect(
            networks.build_resnet(), (INPUTS[rows], LABELS[rows]), batch_size=8, **options
        )

    def interrupt(done, total):
        if done > 8:
            raise KeyboardInterrupt

    whole, progress_counts = run(), []
    run(slice(8)).save(tmp_path / "part")
    merged = type(whole).load(tmp_path / "part").merge(run(slice(8, None)))
    with pytest.raises(KeyboardInterrupt):
        run(checkpoint=tmp_path / "run", checkpoint_seconds=0, progress=interrupt)
    resumed = run(
        checkpoint=tmp_path / "run", resume=True, progress=lambda *p: progress_counts.append(p[0])
    )
    assert progress_counts == [16, 24]
    for other in (merged, resumed):
        torch.testing.assert_close(other.get_tensors(), whole.get_tensors())


def test_models_without_such_sums_are_refused():
    plain = nn.Sequential(nn.Flatten(), nn.Linear(192, 3))
    with pytest.raises(dnnfl.InputError, match="batch normalization"):
        collect_moments(plain, (INPUTS, LABELS))
    with pytest.raises(dnnfl.InputError, match="plain weights"):
        collect_gradients(nn.Flatten(), (INPUTS, LABELS))
    with pytest.raises(dnnfl.InputError, match="layers"):
        collect_gradients(plain, (INPUTS, LABELS), layers="1")

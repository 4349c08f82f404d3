"""What only a GPU can show. The other tests also run there, through `backend` and `device`."""

import contextlib

import pytest
import torch

import dnnfl_fast as dnnfl
from tests.networks import assert_counts, assert_spectra_equal, build_resnet, capture_activations

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@contextlib.contextmanager
def forbid_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("unit", ["element", "channel"])
def test_updates_use_the_current_stream_without_synchronizing(backend, unit):
    if backend.type != "cuda":
        pytest.skip("a CPU back end")
    spectrum = dnnfl.Spectrum(unit)
    failed = torch.ones(64, dtype=torch.bool, device=backend)
    streams = [torch.cuda.Stream() for _ in range(3)]
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream), forbid_synchronization():
            values = torch.zeros(64, 5000, device=backend)
            torch.cuda._sleep(50_000_000)
            spectrum.update({"site": values.fill_(1)}, failed)
    assert spectrum["site"].ef.unique().tolist() == [192]


@pytest.mark.parametrize("index", range(torch.cuda.device_count()))
def test_any_device_index(index):
    values = torch.randn(7, 300, device=f"cuda:{index}")
    spectrum = dnnfl.Spectrum()
    spectrum.update({"site": values}, values[:, 0] > 0)
    assert_counts(spectrum, {"site": values}, values[:, 0] > 0)
    assert torch.cuda.current_device() == 0


def test_layers_on_two_devices_are_refused():
    with pytest.raises(dnnfl.InputError, match="'b': on device cpu"):
        dnnfl.Spectrum().update({"a": torch.ones(1, 2).cuda(), "b": torch.ones(1, 2)}, [True])


@pytest.mark.parametrize("unit", ["element", "channel"])
@pytest.mark.parametrize("exact", [False, True])
def test_no_batch_synchronizes_with_the_gpu(unit, exact):
    data = torch.rand(40, 3, 16, 16), torch.randint(3, (40,))
    with contextlib.ExitStack() as stack:

        def progress(done, total):
            if done == 8:
                stack.enter_context(forbid_synchronization())
            if done == total:
                stack.close()

        options = {"normalize": (0.1, 0.9), "batch_size": 8, "progress": progress, "exact": exact}
        spectrum = dnnfl.collect(
            build_resnet(), data, oracle="labels,relations", unit=unit, device="cuda", **options
        )
    assert spectrum.passed + spectrum.failed == 7 * 40


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_lower_precision_runs_fused_and_leaves_the_model_on_the_cpu(precision):
    model, inputs = build_resnet(), torch.randn(64, 3, 16, 16)
    result = dnnfl.localize(
        model, inputs, oracle="rotate", method="ochiai", device="cuda", precision=precision
    )
    assert result.notes["runner"] == "fused"
    assert (model.stem.weight.device.type, model.stem.weight.dtype) == ("cpu", torch.float32)
    values = capture_activations(model, torch.cat([inputs, inputs.rot90(1, (2, 3))]), ["blocks.1"])[
        1
    ]["blocks.1"]
    counts = result.spectrum["blocks.1"]
    expected = (values > 0).sum((0, 2, 3))
    assert ((counts.ef + counts.ep).cpu() - expected).abs().max() < 0.01 * values[:, 0].numel()


def test_really_running_out_of_memory_halves_the_batch():
    model = build_resnet(width=64).cuda()
    data = torch.randn(256, 3, 128, 128), torch.randint(3, (256,))
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 1.5e9) / total)
    try:
        squeezed = dnnfl.collect(model, data, batch_size=256)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    batch_size = squeezed.provenance.settings["batch_size"]
    assert batch_size < 256
    assert_spectra_equal(squeezed, dnnfl.collect(model, data, batch_size=batch_size))

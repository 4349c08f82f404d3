"""Running out of memory, resuming, and distributing a run, from Python."""

import pytest
import torch
from torch import distributed
from torch.utils.data import DataLoader, TensorDataset

import dnnfl_fast as dnnfl
from dnnfl_fast.data import Shard, convert_to_source
from tests.mutation.networks import Squeezing
from tests.networks import assert_spectra_equal, build_resnet


def create_tensors():
    generator = torch.Generator().manual_seed(0)
    return torch.rand(50, 3, 16, 16, generator=generator), torch.randint(
        3, (50,), generator=generator
    )


KINDS = {
    "tensors": create_tensors,
    "dataset": lambda: TensorDataset(*create_tensors()),
    "loader": lambda: DataLoader(TensorDataset(*create_tensors()), batch_size=7),
}


def interrupt_run(path, data, device="cpu", **options):
    def raise_interrupt(done, total):
        if done > 20:
            raise KeyboardInterrupt

    options |= {"checkpoint": path, "checkpoint_seconds": 0, "progress": raise_interrupt}
    with pytest.raises(KeyboardInterrupt):
        dnnfl.collect(build_resnet(), data, batch_size=7, device=device, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_resumed_run_keeps_its_settings_and_equals_an_uninterrupted_run(tmp_path, kind, device):
    options = {"oracle": "labels,rotate", "device": device}
    interrupt_run(tmp_path / "run", KINDS[kind](), **options)
    progress_calls = []
    options |= {"checkpoint": tmp_path / "run", "resume": True}
    resumed = dnnfl.collect(
        build_resnet(), KINDS[kind](), progress=lambda *p: progress_calls.append(p), **options
    )
    assert progress_calls == [(done, 50) for done in (21, 28, 35, 42, 49, 50)]
    assert_spectra_equal(
        resumed,
        dnnfl.collect(build_resnet(), KINDS[kind](), batch_size=7, **options | {"resume": False}),
    )


def test_checkpoint_of_another_job_is_refused(tmp_path):
    interrupt_run(tmp_path / "run", create_tensors())
    inputs, labels = create_tensors()
    other = build_resnet()
    other.stem.weight.data = other.stem.weight.data.flip(-1)
    for model, data, options, message in [
        (other, create_tensors(), {}, "different models"),
        (build_resnet(), (inputs, labels.flip(0)), {}, "data has changed"),
        (build_resnet(), create_tensors(), {"oracle": "rotate"}, "different oracles"),
        (build_resnet(), create_tensors(), {"layers": "stem"}, "different layers"),
        (build_resnet(), create_tensors(), {"precision": "bfloat16"}, "precision was float32"),
        (
            build_resnet(),
            DataLoader(TensorDataset(inputs, labels), sampler=[3, 1]),
            {},
            "fixed order",
        ),
    ]:
        with pytest.raises(dnnfl.InputError, match=message):
            dnnfl.collect(model, data, checkpoint=tmp_path / "run", resume=True, **options)


def test_checkpoint_never_overwrites_another_file(tmp_path):
    dnnfl.collect(build_resnet(), create_tensors()).save(tmp_path / "done")
    with pytest.raises(dnnfl.InputError, match="not a checkpoint"):
        dnnfl.collect(build_resnet(), create_tensors(), checkpoint=tmp_path / "done")


@pytest.mark.parametrize("method", ["ochiai", "auto"])
def test_out_of_memory_halves_the_batch_and_counts_each_input_once(method):
    def raise_out_of_memory(module, inputs):
        if len(inputs[0]) in (8, 16):
            raise torch.OutOfMemoryError

    model = build_resnet()
    model.blocks[1].register_forward_pre_hook(raise_out_of_memory)
    spectrum = dnnfl.localize(
        model, create_tensors(), method=method, oracle="relations", exact=True, batch_size=16
    ).spectrum
    assert spectrum.provenance.settings["batch_size"] == 4
    assert_spectra_equal(
        spectrum,
        dnnfl.collect(
            model, create_tensors(), unit="channel", oracle="relations", exact=True, batch_size=4
        ),
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("world", "done"), [(1, 0), (3, 0), (3, 4), (11, 1), (60, 0)])
def test_shards_are_strided_and_cover_each_input_once(kind, world, done):
    for rank in range(world):
        batches = convert_to_source(KINDS[kind]()).read_batches(
            Shard(rank, world, done), 4, lambda _: None
        )
        actual = torch.cat([torch.empty(0, 3, 16, 16), *(batch.inputs for batch in batches)])
        assert torch.equal(actual, create_tensors()[0][rank::world][done:])


def test_single_process_group_equals_a_plain_run(tmp_path, device):
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        distributed_spectrum = dnnfl.collect(
            build_resnet(), create_tensors(), device=device, distributed=True
        )
    finally:
        distributed.destroy_process_group()
    assert_spectra_equal(
        distributed_spectrum, dnnfl.collect(build_resnet(), create_tensors(), device=device)
    )


@pytest.mark.parametrize("exact", [False, True])
def test_last_batch_of_one_input_supports_squeeze(exact):
    model, (inputs, labels) = Squeezing(), create_tensors()
    counts = dnnfl.collect(model, (inputs, labels), layers="hidden", batch_size=7, exact=exact)
    active = model.hidden(model.conv(inputs).relu().mean((2, 3))) > 0
    assert torch.equal(counts["hidden"].ef + counts["hidden"].ep, active.sum(0))

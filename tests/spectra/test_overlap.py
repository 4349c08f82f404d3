"""A merge counts no input twice, and accepts disjoint parts."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import xxhash
from torch import nn

import dnnfl_fast as dnnfl
from dnnfl_fast.cli import main
from dnnfl_fast.spectra import identity
from tests.formats import subjects
from tests.networks import assert_spectra_equal

FIXTURES = Path(subjects.__file__).parent / "version_1"
INPUTS = torch.rand(400, 6, generator=torch.Generator().manual_seed(0))


def collect_rows(rows, label=0, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 2))
    return dnnfl.collect(model, (INPUTS[list(rows)], torch.full((len(rows),), label)), **options)


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (range(100), {"batch_size": 7}),
        (range(99, -1, -1), {}),
        (range(100), {"label": 1}),
        (range(40, 45), {}),
        (range(300), {}),
        (range(80, 180), {}),
    ],
    ids=["rerun", "reordered", "relabeled", "subset", "superset", "overlapping"],
)
def test_shared_inputs_are_refused_unless_allowed(rows, options):
    spectrum, other = collect_rows(range(100)), collect_rows(rows, **options)
    original = copy.deepcopy(spectrum)
    with pytest.raises(dnnfl.InputError, match="twice"):
        spectrum.merge(other)
    assert_spectra_equal(spectrum, original)
    spectrum.merge(other, allow_overlap=True)
    assert spectrum.passed + spectrum.failed == 100 + len(rows)


def test_parts_with_a_few_duplicate_inputs_merge():
    total = collect_rows(range(100)).merge(collect_rows(range(97, 200)))
    assert_spectra_equal(total, collect_rows([*range(100), *range(97, 200)]))


def test_totals_with_one_small_part_in_common_are_refused():
    first = collect_rows(range(190)).merge(collect_rows(range(395, 400)))
    second = collect_rows(range(190, 380)).merge(collect_rows(range(395, 400)))
    with pytest.raises(dnnfl.InputError, match="same run"):
        first.merge(second)


def test_a_full_sketch_stays_bounded_and_detects_a_subset(monkeypatch):
    monkeypatch.setattr(identity, "MAX_HASH_COUNT", 32)
    total = collect_rows(range(300), batch_size=16)
    assert len(total.data_identity.get_hashes()) == 32
    with pytest.raises(dnnfl.InputError, match="100% of"):
        total.merge(collect_rows(range(100, 200)))
    assert_spectra_equal(total.merge(collect_rows(range(300, 400))), collect_rows(range(400)))


def test_saved_spectra_from_update_merge_once_each(tmp_path):
    for name, rows in {"a": slice(0, 50), "b": slice(50, 100)}.items():
        spectrum = dnnfl.Spectrum(threshold=0.5)
        spectrum.update({"x": INPUTS[rows]}, [False] * 50)
        spectrum.save(tmp_path / name)
    load = dnnfl.Spectrum.load
    load(tmp_path / "a").merge(load(tmp_path / "b")).save(tmp_path / "total")
    assert torch.equal(load(tmp_path / "total")["x"].ep, (INPUTS[:100] > 0.5).sum(0))
    with pytest.raises(dnnfl.InputError, match="twice"):
        load(tmp_path / "total").merge(load(tmp_path / "b"))


def test_a_spectrum_without_hashes_is_refused_beside_its_copy_or_rerun():
    saved, saved_copy = (dnnfl.Spectrum.load(FIXTURES / "spectrum.safetensors") for _ in range(2))
    rerun = dnnfl.collect(subjects.build_model(), subjects.build_tensors(), layers=["relu"])
    for first, second in [(saved, saved_copy), (saved, rerun), (rerun, saved)]:
        with pytest.raises(dnnfl.InputError, match="twice"):
            first.merge(second)


def test_a_checkpoint_is_not_a_finished_spectrum(tmp_path, capsys):
    checkpoint = tmp_path / "checkpoint.safetensors"
    shutil.copy(FIXTURES / "checkpoint-tensors.safetensors", checkpoint)
    with pytest.raises(dnnfl.InputError, match="unfinished run, after 12 inputs"):
        dnnfl.Spectrum.load(checkpoint)
    for paths in ([tmp_path], [FIXTURES / "spectrum.safetensors", checkpoint]):
        assert main(["merge", *map(str, paths)]) == 2
        assert "unfinished" in capsys.readouterr().err


def test_the_command_refuses_a_copy_and_a_total_with_its_part(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    collect_rows(range(100)).save("a")
    collect_rows(range(100, 200)).save("b")
    shutil.copy("a", "copy")
    assert main(["merge", "a", "b", "--out", "total"]) == 0
    for paths in (["a", "copy"], ["a", "b", "copy"], ["total", "b"], ["b", "total"]):
        assert main(["merge", *paths]) == 2
        assert "count inputs twice" in capsys.readouterr().err
    assert main(["merge", "total", "b", "--allow-overlap", "--json"]) == 0
    record = json.loads(capsys.readouterr().out)
    assert record["passed"] + record["failed"] == 300


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32, torch.int64])
@pytest.mark.parametrize(("shape", "stride"), [((5,), 1), ((3, 32, 32), 7)])
def test_input_hashes_follow_the_stored_formula(dtype, shape, stride, device):
    inputs = (200 * torch.rand(3, *shape)).to(dtype)
    rows = inputs.flatten(1).numpy()
    words = rows if dtype == torch.uint8 else rows.view(f"i{rows.itemsize}")
    expected = [
        sum(
            word * (int.from_bytes(xxhash.xxh3_64_digest(b"%d" % index), "little") | 1)
            for index, word in enumerate(row[::stride])
        )
        % 2**64
        for row in words.tolist()
    ]
    hashes = identity.compute_input_hashes(inputs.to(device)).cpu().numpy()
    assert hashes.view(np.uint64).tolist() == expected

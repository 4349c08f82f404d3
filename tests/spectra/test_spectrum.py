import copy
import pickle

import pytest
import safetensors.torch
import torch

from dnnfl_fast import InputError, Spectrum
from tests.networks import assert_counts, assert_spectra_equal


def make_batch(rows=6):
    return {"a": torch.randn(rows, 3, 4, 5), "b": torch.randn(rows, 7)}, torch.rand(rows) < 0.5


def make_filled_spectrum(unit="element", **options):
    spectrum = Spectrum(unit, **options)
    spectrum.update(*make_batch())
    return spectrum


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b": torch.ones(6, 8)}, r"'b': shape \(8,\)"),
        ({"b": torch.ones(5, 7)}, r"'b': shape \(5, 7\) for 6 inputs"),
        ({"b": torch.ones(6)}, "'b': shape"),
        ({"b": torch.ones(6, 7, dtype=torch.int64)}, "'b': dtype"),
        ({"b": torch.ones(6, 7, device="meta")}, "'b': device"),
        ({"b": torch.ones(6, 7).to_sparse()}, "'b': expected a dense"),
        ({"b": [1.0]}, "'b': expected a tensor"),
        ({"c": torch.ones(6, 7)}, "unknown layer 'c'"),
        ({"b": None}, "'b' is missing"),
        ({"failed": torch.ones(5, dtype=torch.bool)}, "failed: expected"),
        ({"failed": torch.rand(6)}, "failed: expected dtype bool"),
    ],
)
def test_a_bad_update_names_the_cause_and_changes_nothing(change, message):
    spectrum = make_filled_spectrum()
    before = copy.deepcopy(spectrum)
    activations, failed = make_batch()
    activations = {k: v for k, v in (activations | change).items() if v is not None}
    failed = activations.pop("failed", failed)
    with pytest.raises(InputError, match=message):
        spectrum.update(activations, failed)
    assert_spectra_equal(spectrum, before)


def test_failed_first_update_leaves_the_layout_unset():
    spectrum = Spectrum()
    with pytest.raises(InputError):
        spectrum.update({"x": torch.ones(2, 3), "y": torch.ones(3, 3)}, [True, False])
    spectrum.update(*make_batch())
    assert spectrum.layers == ["a", "b"]


def test_updates_work_in_and_out_of_inference_mode_and_with_gradients():
    (first, one), (second, other) = make_batch(), make_batch()
    with torch.inference_mode():
        spectrum = Spectrum()
        spectrum.update({k: v.clone() for k, v in first.items()}, one)
        assert spectrum.top(1)
    spectrum.update({k: v.clone().requires_grad_() * 2 for k, v in second.items()}, other)
    assert_counts(
        spectrum, {k: torch.cat([first[k], second[k]]) for k in first}, torch.cat([one, other])
    )


def test_counts_are_a_copy():
    spectrum = make_filled_spectrum()
    counts = spectrum["a"]
    expected = counts.ef.clone()
    counts.ef.add_(5)
    assert torch.equal(spectrum["a"].ef, expected)


def test_channels_pool_inputs_of_several_sizes_along_any_axis():
    spectrum = Spectrum("channel")
    spectrum.update({"tokens": torch.tensor([[[1.0, 0], [1, 1], [0, 0]]])}, [True], channel_axis=-1)
    spectrum.update({"tokens": torch.tensor([[[1.0, 0]]])}, [True], channel_axis=-1)
    assert (spectrum["tokens"].ef.tolist(), spectrum["tokens"].nf.tolist()) == ([3, 1], [1, 3])


def test_a_layer_scores_the_mean_of_its_channels():
    channels, layers = Spectrum("channel"), Spectrum("layer")
    data = make_batch(20)
    channels.update(*data)
    layers.update(*data)
    means = {name: float(scores.mean()) for name, scores in channels.scores("jaccard").items()}
    top = layers.top(5, "jaccard")
    assert [(s.layer, s.index, s.score) for s in top] == [
        (name, (), means[name]) for name in sorted(means, key=means.get, reverse=True)
    ]


def test_no_failures_give_no_ranking():
    spectrum = Spectrum()
    assert spectrum.top() == []
    spectrum.update(make_batch()[0], [False] * 6)
    assert spectrum.top() == []
    assert not spectrum.scores("dstar")["a"].any()


@pytest.mark.parametrize("unit", ["element", "channel"])
def test_merging_equals_updating_whatever_the_layer_order(unit):
    first, (activations, failed) = make_batch(), make_batch()
    whole, one, other = Spectrum(unit), Spectrum(unit), Spectrum(unit)
    for spectrum in (whole, one):
        spectrum.update(*first)
    for spectrum in (whole, other):
        spectrum.update(dict(reversed(activations.items())), failed)
    assert_spectra_equal(Spectrum(unit).merge(one).merge(other).merge(Spectrum(unit)), whole)
    assert one.passed + one.failed == 6


def test_incompatible_spectra_do_not_merge():
    spectrum, fewer = make_filled_spectrum(), Spectrum()
    fewer.update({"a": torch.ones(1, 3, 4, 5)}, [True])
    before = copy.deepcopy(spectrum)
    for other, what in (
        (make_filled_spectrum("channel"), "units"),
        (make_filled_spectrum(threshold=1), "thresholds"),
        (fewer, "'b'"),
    ):
        with pytest.raises(InputError, match=what):
            spectrum.merge(other)
    assert_spectra_equal(spectrum, before)


@pytest.mark.parametrize("unit", ["element", "channel", "layer"])
def test_loaded_spectrum_is_equal_and_accepts_updates(unit, tmp_path):
    spectrum = make_filled_spectrum(unit, threshold=0.5)
    for _ in range(33):
        spectrum.merge(spectrum)
    spectrum.save(tmp_path / "saved")
    more = make_batch()
    copies = Spectrum.load(tmp_path / "saved"), pickle.loads(pickle.dumps(spectrum))
    for each in (spectrum, *copies):
        each.update(*more)
    for each in copies:
        assert_spectra_equal(each, spectrum)
        assert each.top(9) == spectrum.top(9)
    assert spectrum.passed + spectrum.failed == 6 * 2**33 + 6


def test_damage_anywhere_in_a_file_is_named(tmp_path):
    path = tmp_path / "saved"
    spectrum = make_filled_spectrum()
    spectrum.save(path)
    whole = path.read_bytes()
    flipped = (
        whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(0, len(whole), 7)
    )
    for content in (b"", whole[:100], whole[:-1], *flipped):
        path.write_bytes(content)
        with pytest.raises(InputError, match="saved"):
            Spectrum.load(path)


def test_other_files_and_later_versions_are_refused(tmp_path):
    path = tmp_path / "saved"
    for metadata, message in (
        (None, "not a spectrum"),
        ({"format": "dnnfl-fast", "version": "3"}, "upgrade"),
    ):
        safetensors.torch.save_file({"x": torch.ones(1)}, path, metadata)
        with pytest.raises(InputError, match=message):
            Spectrum.load(path)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    spectrum = make_filled_spectrum()
    spectrum.save(tmp_path / "saved")

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="saved"):
        make_filled_spectrum().save(tmp_path / "saved")
    assert_spectra_equal(Spectrum.load(tmp_path / "saved"), spectrum)
    assert len(list(tmp_path.iterdir())) == 1

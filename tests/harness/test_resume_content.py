"""A resumed run never includes counts from inputs or labels that have since changed."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import dnnfl_fast as dnnfl
from tests.formats import subjects
from tests.networks import assert_spectra_equal

INPUT_COUNT = 200
# Not in the first batch, nor among the 32 samples of a Dataset's fingerprint.
COUNTED_ROW = 45
KINDS = ["tensors", "dataset", "loader", "iterator", "directory", "npz"]


def build_data(kind, directory, pixels, labels):
    if kind == "directory":
        (directory / "images").mkdir(exist_ok=True)
        for row, image in enumerate(pixels):
            Image.fromarray(image).save(directory / f"images/{row:03}.ppm")
        lines = [f"{row:03}.ppm,{label}\n" for row, label in enumerate(labels)]
        (table := directory / "labels.csv").write_text("file,label\n" + "".join(lines))
        return dnnfl.ImageFolder(directory / "images", subjects.RECIPE, labels=table)
    if kind == "npz":
        np.savez(directory / "data.npz", images=pixels, labels=labels)
        return dnnfl.ArrayFile(directory / "data.npz", subjects.RECIPE)
    tensors = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255, torch.from_numpy(labels)
    loader = DataLoader(TensorDataset(*tensors), 5)
    kinds = {"tensors": tensors, "dataset": loader.dataset, "loader": loader}
    return iter(loader) if kind == "iterator" else kinds[kind]


def resume_run(data, directory, stop=None, **options):
    """Resume, and if `stop` is given, interrupt the run after that many inputs."""

    def interrupt_run(done, total):
        if stop and done >= stop:
            raise KeyboardInterrupt

    options |= {"checkpoint": directory / "checkpoint", "checkpoint_seconds": 0, "resume": True}
    model = subjects.build_model()
    if stop is None:
        return dnnfl.collect(model, data, **options)
    with pytest.raises(KeyboardInterrupt):
        dnnfl.collect(model, data, batch_size=10, progress=interrupt_run, **options)
    return None


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("change", ["pixel", "label"])
def test_a_changed_input_or_label_is_refused(kind, change, tmp_path):
    pixels, labels = subjects.build_pixels(range(INPUT_COUNT))
    resume_run(build_data(kind, tmp_path, pixels, labels), tmp_path, stop=60)
    resume_run(build_data(kind, tmp_path, pixels, labels), tmp_path, stop=100)
    saved = (tmp_path / "checkpoint").read_bytes()
    if change == "pixel":
        pixels[COUNTED_ROW, 1, 2, 0] ^= 1
    else:
        labels[COUNTED_ROW] = (labels[COUNTED_ROW] + 1) % 3
    with pytest.raises(dnnfl.InputError, match="data has changed"):
        resume_run(build_data(kind, tmp_path, pixels, labels), tmp_path)
    assert (tmp_path / "checkpoint").read_bytes() == saved


@pytest.mark.parametrize("kind", KINDS)
def test_unchanged_data_resumes_twice_to_the_uninterrupted_counts(kind, tmp_path):
    arguments = kind, tmp_path, *subjects.build_pixels(range(INPUT_COUNT))
    resume_run(build_data(*arguments), tmp_path, stop=60)
    resume_run(build_data(*arguments), tmp_path, stop=100)
    resumed = resume_run(build_data(*arguments), tmp_path)
    expected = dnnfl.collect(subjects.build_model(), build_data(*arguments))
    assert_spectra_equal(resumed, expected)
    assert resumed.data_identity.run_ids == expected.data_identity.run_ids


def test_a_run_resumes_inside_a_batch_after_its_batch_size_was_halved(tmp_path):
    def limit_batch_size(module, inputs):
        if len(inputs[0]) == 14:
            raise torch.OutOfMemoryError

    def interrupt_run(done, total):
        if done >= 14:
            raise KeyboardInterrupt

    model = subjects.build_model()
    model.register_forward_pre_hook(limit_batch_size)
    # Loader batches of 2 join into batches of 14 at first, and of 6 once the limit is 7.
    loader = DataLoader(TensorDataset(*subjects.build_tensors(range(40))), 2)
    options = {"checkpoint": tmp_path / "checkpoint", "checkpoint_seconds": 0, "exact": True}
    with pytest.raises(KeyboardInterrupt):
        dnnfl.collect(model, loader, batch_size=14, progress=interrupt_run, **options)
    resumed = dnnfl.collect(model, loader, resume=True, **options)
    assert resumed.provenance.settings["batch_size"] == 7
    assert_spectra_equal(resumed, dnnfl.collect(model, loader, exact=True))


def test_a_truncated_iterator_is_refused(tmp_path):
    pixels, labels = subjects.build_pixels(range(INPUT_COUNT))
    resume_run(build_data("iterator", tmp_path, pixels, labels), tmp_path, stop=60)
    with pytest.raises(dnnfl.InputError, match="fewer than the 60"):
        resume_run(build_data("iterator", tmp_path, pixels[:50], labels[:50]), tmp_path)

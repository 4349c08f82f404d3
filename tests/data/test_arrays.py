import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image

import dnnfl_fast as dnnfl
from dnnfl_fast.data import Shard, npz, open_source
from tests import networks


@pytest.fixture(scope="module")
def pixels(image_directory):
    files = sorted(image_directory.glob("*/*"))
    images = np.stack([np.array(Image.open(file)) for file in files])
    return images, np.array([file.parent.name for file in files])


def collect_spectrum(data):
    return dnnfl.collect(networks.build_resnet(), data, exact=True)


@pytest.mark.parametrize("recipe", [None, {"size": 12, "crop": 10}])
@pytest.mark.parametrize("planar", [False, True])
def test_8_bit_images_equal_the_same_directory(image_directory, pixels, tmp_path, planar, recipe):
    images, names = pixels
    labels = np.unique(names, return_inverse=True)[1][:, None] if planar else names
    np.savez(tmp_path / "d.npz", images.transpose(0, 3, 1, 2) if planar else images, labels)
    actual = collect_spectrum(dnnfl.ArrayFile(tmp_path / "d.npz", recipe))
    networks.assert_spectra_equal(
        actual, collect_spectrum(dnnfl.ImageFolder(image_directory, recipe))
    )


def test_float_inputs_are_not_preprocessed(tmp_path):
    inputs, labels = torch.randn(9, 3, 16, 16), torch.randint(3, (9,))
    np.savez_compressed(tmp_path / "d.npz", y=labels.numpy(), x=inputs.double().numpy())
    networks.assert_spectra_equal(
        collect_spectrum(str(tmp_path / "d.npz")), collect_spectrum((inputs, labels))
    )


@pytest.mark.parametrize("encode_labels", [np.uint16, lambda labels: np.eye(3)[labels]])
def test_labels_may_be_unsigned_or_one_hot(tmp_path, encode_labels):
    inputs, labels = torch.randn(9, 3, 16, 16), torch.randint(3, (9,))
    np.savez(tmp_path / "d.npz", x_test=inputs.numpy(), y_test=encode_labels(labels.numpy()))
    data = dnnfl.ArrayFile(tmp_path / "d.npz", arrays=["x_test", "y_test"])
    networks.assert_spectra_equal(collect_spectrum(data), collect_spectrum((inputs, labels)))


def test_unlabelled_grayscale_images_use_relations(pixels, tmp_path):
    np.savez(tmp_path / "d.npz", images=pixels[0][..., 0])
    assert list(collect_spectrum(tmp_path / "d.npz").tests) == ["rotate", "shrink", "brighten"]


def test_two_splits_require_array_names(pixels, tmp_path):
    images, names = pixels
    np.savez(
        tmp_path / "d.npz", x_train=images, y_train=names, x_test=images[::9], y_test=names[::9]
    )
    with pytest.raises(dnnfl.InputError, match=r"x_test \(7, 16, 16, 3\).*--arrays"):
        collect_spectrum(tmp_path / "d.npz")
    spectrum = collect_spectrum(dnnfl.ArrayFile(tmp_path / "d.npz", arrays=["x_test", "y_test"]))
    assert spectrum.passed + spectrum.failed == 7


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": np.array([{}, {}])}, "plain arrays"),
        ({"x": np.zeros((3, 3, 16, 16)), "y": np.zeros(2)}, "3 inputs, but labels"),
        ({"x": np.zeros((2, 3, 16, 16)), "y": np.array([0, 7])}, "label 7"),
        ({}, "holds nothing"),
    ],
)
def test_invalid_file_error_names_cause(tmp_path, arrays, cause):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(dnnfl.InputError, match=cause):
        collect_spectrum(tmp_path / "d.npz")


def open_arrays(path, **options):
    recipe = dnnfl.Recipe(None, None)
    return open_source(dnnfl.ArrayFile(path, **options), lambda get_shape: recipe, None, 0)


def read_batches(source, shard, batch_size=4):
    return source.read_batches(shard, batch_size, lambda batch: None)


@pytest.mark.parametrize(
    ("classes", "model_class_names", "expected"),
    [
        (["2", "0", "1"], (), [0, 1, 2]),
        (["c", "a", "b"], (), [2, 0, 1]),
        (None, ["c", "a", "b"], [2, 0, 1]),
    ],
)
def test_class_list_applies_to_integer_labels(tmp_path, classes, model_class_names, expected):
    np.savez(tmp_path / "d.npz", x=np.zeros((3, 4)), y=np.array([2, 0, 1]))
    source = open_arrays(tmp_path / "d.npz", classes=classes)
    source.model_class_names = model_class_names
    for _ in range(2):
        source.map_labels(3)
        assert next(read_batches(source, Shard())).labels.tolist() == expected


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("shard", [Shard(), Shard(1, 3, 2), Shard(22, 23)])
@pytest.mark.parametrize(
    "shapes",
    [
        {"x": ((23, 3, 5, 6), np.uint8), "y": ((23,), np.uint16)},
        {"x": ((23, 5, 6), np.uint8)},
        {"x": ((23, 40), np.float32), "y": ((23, 1), np.int32)},
        {"input_ids": ((23, 7), np.int64), "mask": ((23, 7), np.int8), "labels": ((23,), np.int64)},
    ],
)
def test_streamed_arrays_equal_loaded_arrays(tmp_path, monkeypatch, save, shard, shapes):
    generator = np.random.default_rng(0)
    arrays = {
        name: generator.integers(99, size=shape).astype(dtype)
        for name, (shape, dtype) in shapes.items()
    }
    save(tmp_path / "d.npz", **arrays)
    loaded = open_arrays(tmp_path / "d.npz")
    monkeypatch.setattr(npz, "MAX_LOADED_BYTES", 200)
    streamed = open_arrays(tmp_path / "d.npz")
    assert streamed.compute_fingerprint() == loaded.compute_fingerprint()
    batches = zip(read_batches(streamed, shard), read_batches(loaded, shard), strict=True)
    for actual, expected in batches:
        for name in ("inputs", "labels", "positions"):
            values = (getattr(batch, name) for batch in (actual, expected))
            torch.testing.assert_close(*(getattr(value, "tensors", value) for value in values))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_large_array_is_streamed_in_bounded_memory(tmp_path, monkeypatch, save):
    inputs = np.zeros((512, 1 << 14), np.float32)
    save(tmp_path / "d.npz", x=inputs)
    monkeypatch.setattr(npz, "MAX_LOADED_BYTES", inputs.nbytes // 2)
    tracemalloc.start()
    try:
        row_count = sum(map(len, read_batches(open_arrays(tmp_path / "d.npz"), Shard())))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert row_count == len(inputs)
    assert peak_bytes < inputs.nbytes // 8


def test_fortran_order_is_read_only_within_limit(tmp_path, monkeypatch):
    inputs = np.arange(120.0).reshape(30, 4).T
    np.savez(tmp_path / "d.npz", x=inputs)
    np.testing.assert_array_equal(open_arrays(tmp_path / "d.npz").get_examples(), inputs[:2])
    monkeypatch.setattr(npz, "MAX_LOADED_BYTES", 200)
    with pytest.raises(dnnfl.InputError, match="Fortran order is 200"):
        open_arrays(tmp_path / "d.npz")


def test_content_digest_depends_on_inputs_and_labels(tmp_path):
    def compute_digest(value, label, save=np.savez):
        save(tmp_path / "d.npz", x=np.eye(3) * value, y=np.array([0, label, 0]))
        return open_arrays(tmp_path / "d.npz").compute_content_digest(range(2))

    assert compute_digest(1, 1) == compute_digest(1, 1, np.savez_compressed)
    assert len({compute_digest(1, 1), compute_digest(2, 1), compute_digest(1, 2)}) == 3


def test_big_endian_arrays_equal_native_arrays(tmp_path):
    inputs, labels = np.random.default_rng(0).random((9, 3, 16, 16), "f4"), np.arange(9) % 3
    np.savez(tmp_path / "d.npz", inputs.astype(">f4"), labels.astype(">i4"))
    actual, expected = collect_spectrum(tmp_path / "d.npz"), collect_spectrum((inputs, labels))
    assert (actual.passed, actual.failed) == (expected.passed, expected.failed)

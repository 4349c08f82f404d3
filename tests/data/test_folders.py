import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets, transforms

import dnnfl_fast as dnnfl
from dnnfl_fast.data import DirectorySource, encode_prepared_png
from dnnfl_fast.data.classes import map_classes
from tests.networks import assert_spectra_equal, build_resnet

PLAIN = dnnfl.Recipe(None, None)


@pytest.mark.parametrize("size", [(500, 375), (333, 501), (40, 33), (256, 256)])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_recipe_equals_torchvision(tmp_path, size, interpolation):
    pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "x.jpg")
    resize = transforms.Resize(256, transforms.InterpolationMode(interpolation))
    expected = transforms.CenterCrop(224)(resize(Image.open(tmp_path / "x.jpg")))
    actual = dnnfl.Recipe(interpolation=interpolation).read(tmp_path / "x.jpg")
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("image", "suffix", "colour"),
    [
        (Image.new("L", (2, 2), 77), "PNG", [77, 77, 77]),
        (Image.new("I;16", (2, 2), 257 * 100), "PNG", [100, 100, 100]),
        (Image.new("RGBA", (2, 2), (9, 9, 9, 0)), "PNG", [255, 255, 255]),
        (Image.new("CMYK", (2, 2), (255, 0, 0, 0)), "TIFF", [0, 255, 255]),
        (Image.new("RGB", (2, 2), (255, 0, 0)).quantize(), "GIF", [255, 0, 0]),
    ],
)
def test_every_image_mode_decodes_to_displayed_colors(tmp_path, image, suffix, colour):
    image.save(tmp_path / "x.JPEG", suffix)
    assert PLAIN.read(tmp_path / "x.JPEG")[0, 0].tolist() == colour


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (6, 2)).save(tmp_path / "x.jpg", exif=exif)
    assert PLAIN.read(tmp_path / "x.jpg").shape == (6, 2, 3)


@pytest.mark.parametrize("workers", [0, 2])
def test_directory_equals_torchvision_despite_hidden_and_corrupt_files(
    image_directory, tmp_path, workers, device
):
    root = shutil.copytree(image_directory, tmp_path / "copy")
    for ignored_file in (
        ".ipynb_checkpoints/x.png",
        "__MACOSX/cat/x.png",
        "cat/._00.png",
        "dog/notes.txt",
    ):
        (root / ignored_file).parent.mkdir(parents=True, exist_ok=True)
        (root / ignored_file).write_text("ignored_file")
    (root / "cat/03b.png").write_bytes(b"")
    (root / "dog/é.PNG").write_bytes((root / "dog/01.png").read_bytes()[:150])
    options = {"batch_size": 61, "device": device}
    actual = dnnfl.collect(build_resnet(), root, workers=workers, **options | {"batch_size": 16})
    steps = [transforms.ToTensor(), transforms.Normalize(PLAIN.mean, PLAIN.std)]
    expected = dnnfl.collect(
        build_resnet(), datasets.ImageFolder(image_directory, transforms.Compose(steps)), **options
    )
    assert actual.tests == expected.tests
    assert (actual["blocks.1"].ef - expected["blocks.1"].ef).abs().sum() <= 2
    assert [entry.path for entry in actual.skipped] == [
        str(root / "cat/03b.png"),
        str(root / "dog/é.PNG"),
    ]


def test_prepared_image_is_not_resized_again(tmp_path):
    pixels = torch.randint(256, (10, 10, 3), dtype=torch.uint8)
    (tmp_path / "a.png").write_bytes(encode_prepared_png(pixels))
    assert torch.equal(dnnfl.Recipe(12, 10).read(tmp_path / "a.png"), pixels)
    assert dnnfl.Recipe(12, 8).read(tmp_path / "a.png").shape == (8, 8, 3)


def test_directory_of_splits_is_rejected(image_directory, tmp_path):
    for split in ("train", "val", "test"):
        (tmp_path / split).symlink_to(image_directory)
    with pytest.raises(dnnfl.InputError, match="splits, not classes"):
        dnnfl.collect(build_resnet(), tmp_path)


def test_duplicate_name_in_class_list_is_rejected():
    classes = ["crane", "Cardigan", "cardigan", "crane"]
    assert map_classes(["cardigan"], 4, classes).indices == {"cardigan": 2}
    with pytest.raises(dnnfl.InputError, match="several times"):
        map_classes(["crane"], 4, classes)


def test_flat_directory_uses_relations(image_directory):
    assert list(dnnfl.collect(build_resnet(), image_directory / "cat").tests) == [
        "rotate",
        "shrink",
        "brighten",
    ]


def test_relations_need_no_class_list(image_directory):
    with pytest.raises(dnnfl.InputError, match="3 class names for a model with 5 classes"):
        dnnfl.collect(build_resnet(classes=5), image_directory)
    assert (
        sum(
            dnnfl.collect(build_resnet(classes=5), image_directory, oracle="rotate").tests["rotate"]
        )
        == 61
    )


def test_images_of_several_sizes_need_channels(image_directory, tmp_path):
    root = shutil.copytree(image_directory, tmp_path / "copy")
    Image.new("RGB", (20, 12)).save(root / "dog/wide.png")
    spectrum = dnnfl.collect(build_resnet(), root, unit="channel")
    counts = spectrum["blocks.0"]
    assert counts.passed + counts.failed == 61 * 256 + 240
    with pytest.raises(
        dnnfl.InputError, match=r"\(8, 12, 20\) per input, but earlier \(8, 16, 16\)"
    ):
        dnnfl.collect(build_resnet(), root)


@pytest.mark.parametrize(
    ("directories", "outputs", "classes", "expected"),
    [
        (["n01440764", "n02102040", "n03888257"], 1000, None, [0, 217, 701]),
        (["0", "10", "2"], 11, None, [0, 10, 2]),
        (["b", "a"], 2, None, [1, 0]),
        (["b", "a"], 3, ["c", "b", "a"], [1, 2]),
    ],
)
def test_class_directories_map_to_class_indices(directories, outputs, classes, expected):
    assert list(map_classes(directories, outputs, classes).indices.values()) == expected


@pytest.mark.parametrize(("directories", "outputs"), [(["n00000000"], 1000), (["1", "2", "3"], 3)])
def test_out_of_range_class_is_named(directories, outputs):
    with pytest.raises(dnnfl.InputError, match=repr(directories[-1])):
        map_classes(directories, outputs, None)


@pytest.mark.parametrize("classes", [["name", "a", "b", "c"], ["a", "b"]])
def test_class_list_length_must_equal_class_count(classes):
    with pytest.raises(dnnfl.InputError, match="but the model has 3 classes"):
        map_classes(["a", "b"], 3, classes)


@pytest.mark.parametrize(("outlier", "typical", "size"), [(20, 120, 256), (120, 20, None)])
def test_outlier_image_does_not_determine_guessed_size(tmp_path, outlier, typical, size):
    for name, side in enumerate([outlier, typical, typical]):
        Image.new("RGB", (side, side)).save(tmp_path / f"{name}.png")
    steps = dnnfl.layers(build_resnet(), tmp_path).notes["preprocessing"]
    assert steps.startswith(f"resize to {size}" if size else "mean")


def test_every_kind_of_data_gives_the_same_spectrum():
    inputs, labels = torch.randn(24, 3, 16, 16), torch.randint(3, (24,))
    dataset = torch.utils.data.TensorDataset(inputs, labels)
    loader = torch.utils.data.DataLoader(dataset, batch_size=8)
    expected = dnnfl.collect(build_resnet(), (inputs, labels), batch_size=8)
    for data in (dataset, loader, iter(loader), (inputs.double().numpy(), labels.tolist())):
        assert_spectra_equal(dnnfl.collect(build_resnet(), data, batch_size=8), expected)


@pytest.mark.parametrize("data", [torch.ones(0, 3), "no/such/folder", 7, iter([])])
def test_no_data_is_an_error(data):
    with pytest.raises(dnnfl.InputError):
        dnnfl.collect(build_resnet(), data)


def test_unsized_streams_and_reused_buffers_equal_tensors():
    inputs, labels = torch.randn(24, 3, 16, 16), torch.randint(3, (24,))

    class UnsizedDataset(torch.utils.data.IterableDataset):
        def __iter__(self):
            return zip(inputs, labels, strict=True)

    def yield_reused_buffer():
        buffer = torch.empty(8, 3, 16, 16)
        for part, batch_labels in zip(inputs.split(8), labels.split(8), strict=True):
            yield buffer.copy_(part), batch_labels

    expected = dnnfl.collect(build_resnet(), (inputs, labels), unit="channel", batch_size=8)
    for data in (UnsizedDataset(), yield_reused_buffer()):
        assert_spectra_equal(dnnfl.localize(build_resnet(), data, batch_size=8).spectrum, expected)


@pytest.mark.parametrize("name", ["cat/0.jpg", "dog/photograph.jpg"])
def test_photograph_among_thumbnails_is_skipped_unless_resized(image_directory, tmp_path, name):
    root = shutil.copytree(image_directory, tmp_path / "copy")
    Image.new("RGB", (1200, 900)).save(root / name)
    spectrum = dnnfl.collect(build_resnet(), root, exact=True)
    assert_spectra_equal(spectrum, dnnfl.collect(build_resnet(), image_directory, exact=True))
    (skipped,) = spectrum.skipped
    assert skipped.path == str(root / name)
    assert "1200×900 pixels exceed the limit of 262,144" in skipped.reason
    resized = dnnfl.collect(build_resnet(), dnnfl.ImageFolder(root, {"size": 16, "crop": 16}))
    assert resized.passed + resized.failed == 62


def test_uniformly_large_images_are_not_skipped(tmp_path):
    for index in range(3):
        Image.new("RGB", (600, 600)).save(tmp_path / f"{index}.png")
    (batch,) = DirectorySource(dnnfl.ImageFolder(tmp_path), PLAIN)[range(3)]
    assert (len(batch), batch.skipped) == (3, ())


def test_images_larger_than_examples_get_smaller_batches(tmp_path):
    for index, side in enumerate([8, 8, 64, 64, 64]):
        Image.new("RGB", (side, side)).save(tmp_path / f"{index}.png")
    source = DirectorySource(dnnfl.ImageFolder(tmp_path), PLAIN)
    source.get_examples()
    assert [batch.positions.tolist() for batch in source[range(5)]] == [[0, 1], [2], [3], [4]]


def test_content_digest_depends_on_pixels_and_labels_of_its_rows(tmp_path):
    def compute_digest(directory, colors, classes=("a", "b")):
        for name, color in zip("ab", colors, strict=True):
            (tmp_path / directory / name).mkdir(parents=True)
            Image.new("L", (4, 4), color).save(tmp_path / directory / name / "x.bmp")
        source = DirectorySource(dnnfl.ImageFolder(tmp_path / directory, classes=classes), PLAIN)
        source.map_labels(2)
        return source.compute_content_digest(range(1))

    expected = compute_digest("original", [1, 2])
    assert compute_digest("other_row_edited", [1, 3]) == expected
    assert compute_digest("edited", [3, 2]) != expected
    assert compute_digest("relabelled", [1, 2], ("b", "a")) != expected

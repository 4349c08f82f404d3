import struct

import numpy as np
import pytest
from PIL import Image, ImageOps

import dnnfl_fast as dnnfl

GRAYSCALE = dnnfl.Recipe(None, None, channels=1)
PIXELS = np.array([[0, 1, 77], [128, 200, 255]], np.uint8)


@pytest.mark.parametrize("suffix", ["png", "tiff", "jpg", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_equals_pillow(tmp_path, orientation, suffix):
    exif, path = Image.Exif(), tmp_path / f"image.{suffix}"
    exif[0x0112] = orientation
    Image.fromarray(PIXELS).save(path, exif=exif)
    with Image.open(path) as image:
        expected = ImageOps.exif_transpose(image).convert("L")
    np.testing.assert_array_equal(GRAYSCALE.read(path)[..., 0], expected)


@pytest.mark.parametrize("tag", [0x011A, 0x0128, 0x010F, 0x8769, 0x8825])
@pytest.mark.parametrize("type_id", [1, 2, 4, 7, 11])
def test_mistyped_exif_tag_is_ignored(tmp_path, tag, type_id):
    entries = struct.pack("<HHHIIHHI4sI", 2, 0x0112, 3, 1, 6, tag, type_id, 1, b"72\0\0", 0)
    Image.fromarray(PIXELS).save(tmp_path / "x.png", exif=b"Exif\0\0II*\0\x08\0\0\0" + entries)
    np.testing.assert_array_equal(GRAYSCALE.read(tmp_path / "x.png")[..., 0], np.rot90(PIXELS, -1))


def test_unparsable_exif_is_ignored(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "x.png", exif=b"Exif\0\0not a TIFF header")
    np.testing.assert_array_equal(GRAYSCALE.read(tmp_path / "x.png")[..., 0], PIXELS)


@pytest.mark.parametrize(
    ("dtype", "white_level"),
    [
        ("int32", 255),
        ("int32", 2**16 - 1),
        ("int32", 2**31 - 1),
        ("uint32", 2**32 - 1),
        ("uint16", 2**16 - 1),
        ("float32", 1),
        ("float32", 255),
    ],
)
def test_wide_tiff_equals_8_bit_image(tmp_path, dtype, white_level):
    samples = (PIXELS.astype(float) * white_level / 255).astype(dtype)
    path = tmp_path / "x.tiff"
    Image.fromarray(samples.view("int32") if dtype == "uint32" else samples).save(path)
    if dtype == "uint32":
        # Pillow writes only signed samples, so set SampleFormat to unsigned in the file.
        signed, unsigned = (struct.pack("<HHIH", 339, 3, 1, value) for value in (2, 1))
        path.write_bytes(path.read_bytes().replace(signed, unsigned))
    np.testing.assert_array_equal(GRAYSCALE.read(path)[..., 0], PIXELS)


@pytest.mark.parametrize(
    "samples", [np.int32([[-900, 40]]), np.float32([[0, 3.5]]), np.float32([[0, np.nan]])]
)
def test_samples_without_defined_range_are_refused(tmp_path, samples):
    Image.fromarray(samples).save(tmp_path / "x.tiff")
    with pytest.raises(ValueError, match="samples span"):
        GRAYSCALE.read(tmp_path / "x.tiff")

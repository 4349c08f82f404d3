"""Decoding image files to 8-bit samples."""

import struct

import numpy as np
from PIL import ExifTags, Image

DECODING_ERRORS = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    RuntimeError,
    Image.DecompressionBombError,
)
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TIFF_SIGNED_INTEGER = (2,)
# Less than half of an 8-bit level, so scaled samples still round to [0, 255].
_TOLERANCE = 1e-3


def apply_exif_orientation(image: Image.Image) -> Image.Image:
    """Load `image` and transpose it by its EXIF orientation; unparsable EXIF data is ignored.

    `ImageOps.exif_transpose` also serializes every other tag, and raises on a mistyped one.
    """
    # Loading a TIFF applies its orientation and removes the tag.
    image.load()
    method = _TRANSPOSE_BY_ORIENTATION.get(get_exif_orientation(image))
    return image if method is None else image.transpose(method)


def get_exif_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, which is 1 for an upright image or unparsable EXIF data."""
    try:
        orientation: int = image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, TypeError, struct.error):
        return 1
    return orientation


def convert_to_8_bit(image: Image.Image, channel_count: int) -> Image.Image:
    """Convert `image` to RGB or grayscale, scaling wide samples and compositing alpha on white.

    Raises:
        ValueError: If the samples have no defined intensity range.
    """
    if image.mode == "F" or image.mode.startswith("I"):
        image = _scale_samples(image)
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB" if channel_count == 3 else "L")


def _scale_samples(image: Image.Image) -> Image.Image:
    """Scale 16-bit, 32-bit or floating-point samples to 8 bits; `Image.convert` would clip them."""
    samples, tags = np.asarray(image), getattr(image, "tag_v2", {})
    is_32_bit = tags.get(ExifTags.Base.BitsPerSample) == (32,)
    is_signed = tags.get(ExifTags.Base.SampleFormat) == _TIFF_SIGNED_INTEGER
    if image.mode == "F":
        white_levels = [1, 2**8 - 1, 2**16 - 1] if (samples == samples.round()).all() else [1]
    elif is_32_bit:
        # Pillow stores unsigned samples as int32. It also writes 8-bit and 16-bit data unscaled.
        samples = samples if is_signed else samples.view(np.uint32)
        white_levels = [2**8 - 1, 2**16 - 1, np.iinfo(samples.dtype).max]
    else:
        white_levels = [2**15 - 1 if is_signed else 2**16 - 1]
    minimum, maximum = float(samples.min()), float(samples.max())
    for white_level in white_levels:
        if minimum >= -_TOLERANCE and maximum <= white_level * (1 + _TOLERANCE):
            return Image.fromarray((samples * (255 / white_level)).round().astype(np.uint8))
    raise ValueError(
        f"{samples.dtype} samples span [{minimum:g}, {maximum:g}], expected [0, {white_levels[-1]}]"
    )

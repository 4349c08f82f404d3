"""Directories, files, tensors, datasets and loaders as sources of batches."""

from dnnfl_fast.data.arrays import ArrayFile
from dnnfl_fast.data.batches import Batch, Shard, Skipped, Source, are_all_finite
from dnnfl_fast.data.feed import DeviceTransfer, read_ahead
from dnnfl_fast.data.folder import DirectorySource, ImageFolder
from dnnfl_fast.data.opening import open_source
from dnnfl_fast.data.recipe import (
    Normalization,
    Normalize,
    Recipe,
    describe_non_pixel_range,
    encode_prepared_png,
)
from dnnfl_fast.data.sources import convert_to_source, require_fixed_order
from dnnfl_fast.data.text_files import TextFile

__all__ = [
    "ArrayFile",
    "Batch",
    "DeviceTransfer",
    "DirectorySource",
    "ImageFolder",
    "Normalization",
    "Normalize",
    "Recipe",
    "Shard",
    "Skipped",
    "Source",
    "TextFile",
    "are_all_finite",
    "convert_to_source",
    "describe_non_pixel_range",
    "encode_prepared_png",
    "open_source",
    "read_ahead",
    "require_fixed_order",
]

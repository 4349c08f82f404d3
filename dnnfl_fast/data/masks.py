"""A directory of segmentation masks, paired with the images by name."""

import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dnnfl_fast.data import geometry
from dnnfl_fast.data.annotations import Annotations, FileLabels, describe_unpaired
from dnnfl_fast.data.classes import ClassMap, get_display_names, normalize_name
from dnnfl_fast.data.decoding import DECODING_ERRORS, apply_exif_orientation
from dnnfl_fast.data.recipe import Recipe
from dnnfl_fast.data.targets import LabelSpace
from dnnfl_fast.errors import InputError
from dnnfl_fast.trees import IGNORE_INDEX

_NAME_SUFFIX = re.compile(r"[_.-](mask|seg|segmentation|labels?|gt)$")
_SAMPLE_COUNT = 64
_WHITE = 255


class _MaskFile(NamedTuple):
    file: str
    is_white_foreground: bool
    """Whether 255 is class 1. Otherwise it is void, unless the model has a class 255."""
    class_count: int


class MaskDirectory(Annotations):
    """Pairs `a/1.jpg` with `a/1.png` or `a/1_mask.png`; if no path matches, by file name alone."""

    is_spatial = True

    def __init__(
        self, root: Path, masks: Sequence[str], files: Sequence[str], reduce_labels: bool
    ) -> None:
        self._root, self._files, self._reduce_labels = root, files, reduce_labels
        self._masks = _pair_files(files, masks, by_path=True) or _pair_files(files, masks, False)
        if not self._masks:
            raise InputError(
                f"no mask in {root} is named after an image: the first image is {files[0]}, and "
                f"the first mask is {masks[0]}"
            )
        self._orphans = sorted(set(masks) - set(self._masks.values()))

    def get_example_labels(self, space: LabelSpace) -> Tensor:
        return torch.zeros(2, 2, 2, dtype=torch.int32)

    def map_labels(self, space: LabelSpace) -> FileLabels:
        if space.task_name in ("classification", "binary", "multilabel", "regression"):
            raise InputError(f"{self._root} holds masks, but the task is {space.task_name!r}")
        is_binary = has_white_foreground(self._read_sample(), space.class_count)
        if is_binary:
            rule = "the masks' values, with 255 as class 1"
        elif self._reduce_labels:
            rule = "the masks' values minus 1, as the processor's do_reduce_labels specifies"
        else:
            rule = "the masks' values"
        return FileLabels(
            {f: _MaskFile(mask, is_binary, space.class_count) for f, mask in self._masks.items()},
            ClassMap({}, rule, get_display_names(space.classes, space.model_class_names)),
            describe_unpaired(self._files, self._masks, self._orphans, "masks"),
        )

    def load_label(
        self, value: _MaskFile, path: Path, recipe: Recipe, size: tuple[int, int]
    ) -> Tensor:
        mask, image_size = _read_mask(self._root / value.file), geometry.read_image_size(path)
        geometry.require_same_aspect_ratio((mask.shape[1], mask.shape[0]), image_size)
        if value.is_white_foreground:
            if ((mask != 0) & (mask != _WHITE)).any():
                raise ValueError(f"its mask {value.file} has values other than 0 and 255")
            mask = mask // _WHITE
        else:
            is_void = (mask == _WHITE) & (value.class_count <= _WHITE)
            if self._reduce_labels:
                is_void, mask = is_void | (mask == 0), mask - 1
            mask = np.where(is_void, IGNORE_INDEX, mask)
        return geometry.transform_mask(mask, recipe, image_size, size)

    def list_label_files(self, value: _MaskFile) -> list[Path]:
        return [self._root / value.file]

    def _read_sample(self) -> Iterable[np.ndarray]:
        """Read masks spread over the directory, and then more until one is not all zeros."""
        files = [*self._masks.values()]
        sample = files[:: len(files) // _SAMPLE_COUNT + 1]
        has_foreground = False
        for index, file in enumerate(itertools.chain(sample, files)):
            if has_foreground and index >= len(sample):
                return
            try:
                mask = _read_mask(self._root / file)
            except InputError:
                raise
            except DECODING_ERRORS:  # The run skips and names its image.
                continue
            has_foreground |= bool(mask.any())
            yield mask


def has_white_foreground(masks: Iterable[np.ndarray], class_count: int) -> bool:
    """Whether `masks` hold only 0 and 255, so that 255 is the foreground and not void.

    Raises:
        InputError: If they do, but `class_count` is not 2.
    """
    has_white = False
    for mask in masks:
        if ((mask != 0) & (mask != _WHITE)).any():
            return False
        has_white |= bool(mask.any())
    if has_white and class_count != 2:
        raise InputError(
            f"the masks hold only 0 and 255, but the model has {class_count} classes: store "
            "each pixel's class index"
        )
    return has_white


def _read_mask(path: Path) -> np.ndarray:
    """Read the palette indices or gray levels as int32 (height, width)."""
    with Image.open(path) as image:
        is_lossy = image.format == "JPEG"
        image = apply_exif_orientation(image)  # type: ignore[assignment]
        mask = np.asarray(image.convert("RGB") if len(image.getbands()) > 1 else image)
    if mask.ndim == 3:
        if (mask != mask[..., :1]).any():
            raise InputError(
                f"the mask {path} has RGB colors, which do not determine the classes: save it "
                "as a palette or grayscale PNG of class indices"
            )
        mask = mask[..., 0]
    if is_lossy:
        # Compression blurs the edges of a black and white mask, and corrupts any other.
        is_gray = (mask > 32) & (mask < _WHITE - 32)
        if is_gray.mean() > 0.01 or 0 < mask.max() <= _WHITE // 2:
            raise InputError(f"the mask {path} is a JPEG, which alters class indices: use PNG")
        mask = (mask > _WHITE // 2) * _WHITE
    if mask.dtype.kind == "f" and (mask != mask.round()).any():
        raise InputError(f"the mask {path} holds fractions, expected class indices")
    return mask.astype(np.int32)


def _pair_files(files: Sequence[str], masks: Sequence[str], by_path: bool) -> dict[str, str]:
    def get_key(file: str) -> str:
        return normalize_name((file if by_path else file.rpartition("/")[2]).rpartition(".")[0])

    keys = {file: get_key(file) for file in files}
    image_keys = set(keys.values())
    masks_by_key: dict[str, str] = {}
    for mask in masks:
        key = key if (key := get_key(mask)) in image_keys else _NAME_SUFFIX.sub("", key)
        if key in image_keys and masks_by_key.setdefault(key, mask) != mask:
            raise InputError(f"the masks {masks_by_key[key]} and {mask} name the same image")
    pairs = {file: masks_by_key[key] for file, key in keys.items() if key in masks_by_key}
    images_by_mask: dict[str, str] = {}
    for file, mask in pairs.items():
        if images_by_mask.setdefault(mask, file) != file:
            raise InputError(f"the mask {mask} could be for {images_by_mask[mask]} or {file}")
    return pairs

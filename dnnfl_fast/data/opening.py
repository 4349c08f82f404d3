"""Conversion of any supported `data` argument to a source of batches."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from dnnfl_fast.data import text_files
from dnnfl_fast.data.arrays import ArrayFile, ArraySource, read_arrays, view_as_pixels
from dnnfl_fast.data.batches import Source
from dnnfl_fast.data.feed import count_spare_workers
from dnnfl_fast.data.folder import DirectorySource, ImageFolder, read_median_shape
from dnnfl_fast.data.geometry import remove_guessed_crop
from dnnfl_fast.data.recipe import Normalization, Recipe
from dnnfl_fast.data.sources import convert_to_source
from dnnfl_fast.data.text_files import TextFile, TextSource
from dnnfl_fast.errors import InputError, require_count

RecipeFor = Callable[[Callable[[], tuple[int, int, int]]], Recipe]
"""Selects a recipe, given a function that returns the images' median (height, width, channels)."""


def open_source(
    data: Any,
    recipe_for: RecipeFor,
    normalization: Normalization | None,
    workers: int | None,
    device: torch.device | None = None,
) -> Source:
    """Open `data` as a source.

    Args:
        data: A path, `ImageFolder`, `ArrayFile`, `TextFile`, dataset, loader or tensors.
        recipe_for: Selects the recipe for images, unless `data.recipe` is a `Recipe`.
        normalization: Overrides the recipe's mean and std.
        workers: The number of decoding processes. The default for a directory depends on `device`;
            for a dataset it is 0, since its open files might not be fork-safe.
        device: The device that runs the model.
    """
    if workers is not None:
        require_count("workers", workers, least=0)

    data = wrap_path(data)
    if isinstance(data, TextFile):
        return TextSource(data)
    if not isinstance(data, ImageFolder | ArrayFile):
        return convert_to_source(data, workers or 0)

    def open_images(
        create_source: Callable[[Recipe], Source],
        get_image_shape: Callable[[], tuple[int, int, int]],
    ) -> Source:
        given = data.recipe
        recipe = given if isinstance(given, Recipe) else recipe_for(get_image_shape)

        def apply_overrides(recipe: Recipe) -> Recipe:
            if isinstance(given, Recipe):
                recipe = recipe.mark_guessed(False)
            else:
                recipe = recipe.apply_overrides(**given or {})
            if normalization is None:
                return recipe
            return recipe.apply_overrides(mean=normalization.mean, std=normalization.std)

        source = create_source(apply_overrides(recipe))
        if source.has_spatial_labels:
            source.recipe = apply_overrides(remove_guessed_crop(recipe))
        return source

    if isinstance(data, ImageFolder):
        worker_count = count_spare_workers(device) if workers is None else workers
        return open_images(
            lambda recipe: DirectorySource(data, recipe, worker_count),
            lambda: read_median_shape(Path(data.path)),
        )
    inputs, labels = read_arrays(Path(data.path), data.arrays)
    if (pixels := view_as_pixels(inputs)) is None:
        if data.recipe:
            raise InputError(
                f"{data.path} holds no 8-bit images, so no preprocessing applies to it; to say how "
                "it was normalized, use --normalized or normalize="
            )
        return ArraySource(inputs, labels, None, data.classes)
    _, height, width, channels = pixels.shape
    return open_images(
        lambda recipe: ArraySource(pixels, labels, recipe, data.classes),
        lambda: (height, width, min(channels, 3)),
    )


def wrap_path(data: Any) -> Any:
    """Return an `ArrayFile`, `TextFile` or `ImageFolder` if `data` is a path, else `data`."""
    if not isinstance(data, str | os.PathLike):
        return data
    suffix = "" if Path(data).is_dir() else Path(data).suffix.lower()
    if suffix == ".npz":
        return ArrayFile(data)
    return TextFile(data) if suffix in text_files.SUFFIXES else ImageFolder(data)

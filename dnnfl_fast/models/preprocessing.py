"""The preprocessing that a model's weights were trained with."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

from PIL import Image
from torch import Tensor, nn

from dnnfl_fast.data import Recipe
from dnnfl_fast.data.recipe import LibraryTransform, convert_to_tensor
from dnnfl_fast.errors import InputError
from dnnfl_fast.importers import ImportedModel

_DETECTOR_RECIPE = Recipe(
    size=None, crop=None, mean=(0.0,), std=(1.0,), source="the detector resizes and normalizes"
)


def choose_recipe(model: nn.Module, get_image_shape: Callable[[], tuple[int, int, int]]) -> Recipe:
    """Return the recipe that `model` declares, or else a guess from the shape of the images."""
    if recipe := get_declared_recipe(model):
        return recipe
    if message := getattr(model, "recipe_error", None):
        raise InputError(message)
    height, width, channel_count = get_image_shape()
    shape = model.input_shape if isinstance(model, ImportedModel) else ()
    if len(shape) == 3 and shape[0] in (1, 3, None):
        return _guess_exported_recipe(Recipe.guess(height, width, shape[0] or channel_count), shape)
    if convolution := _find_first_convolution(model):
        channel_count = convolution.in_channels
    guess = Recipe.guess(height, width, channel_count)
    return replace(guess, size=342, crop=299) if type(model).__name__ == "Inception3" else guess


def get_declared_recipe(model: nn.Module) -> Recipe | None:
    """Return `model.recipe`, or else that of a timm model or torchvision detector, or None."""
    if isinstance(recipe := getattr(model, "recipe", None), Recipe):
        return recipe
    if type(getattr(model, "transform", None)).__name__ == "GeneralizedRCNNTransform":
        return _DETECTOR_RECIPE
    # The caller built this model, and may have trained it with other preprocessing.
    recipe = get_timm_recipe(model)
    return recipe and recipe.mark_guessed()


def require_same_inputs(model: nn.Module, other: nn.Module, name: str) -> None:
    """Raise `InputError` if `other`, called `name`, declares another size or normalization."""
    recipe, other_recipe = get_declared_recipe(model), get_declared_recipe(other)
    if not recipe or not other_recipe:
        return
    if len({(r.crop or r.size, r.normalization) for r in (recipe, other_recipe)}) > 1:
        raise InputError(
            f"{name} takes other inputs ({other_recipe.describe_steps()}) than the model "
            f"({recipe.describe_steps()}): use `compare`, which preprocesses the inputs for "
            "each model"
        )


def get_timm_recipe(model: nn.Module) -> Recipe | None:
    """Return the recipe of timm's evaluation transform, or None if `model` is not from timm."""
    pretrained_config = getattr(model, "pretrained_cfg", None)
    if not isinstance(pretrained_config, dict) or "input_size" not in pretrained_config:
        return None
    import timm.data
    from torchvision import transforms

    config = _resolve_timm_config(model)
    channel_count, height, width = config["input_size"]
    *steps, _ = timm.data.create_transform(**config, normalize=False).transforms
    recipe = Recipe(
        size=(height, width),
        crop=None,
        interpolation=config["interpolation"],
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
        channels=channel_count,
        source="timm's configuration",
    )
    if [type(step) for step in steps] == [transforms.Resize, transforms.CenterCrop]:
        return replace(
            recipe, size=steps[0].size, crop=height if height == width else (height, width)
        )
    description = (
        f"timm's {config['crop_mode']} crop to {(height, width)} "
        f"({config['interpolation']}, crop_pct {config['crop_pct']})"
    )
    apply = partial(_apply_image_transform, transforms.Compose(steps))
    return replace(recipe, transform=LibraryTransform(apply, recipe.geometry, description))


def get_torchvision_recipe(weights: Any) -> Recipe:
    """Return the recipe of `weights`, a member of one of torchvision's weight enums."""
    preset = weights.transforms()
    return Recipe(
        size=preset.resize_size[0],
        crop=preset.crop_size[0] if hasattr(preset, "crop_size") else None,
        interpolation=preset.interpolation.value,
        mean=tuple(preset.mean),
        std=tuple(preset.std),
        source=f"torchvision's {weights}",
    )


def _resolve_timm_config(model: nn.Module) -> dict[str, Any]:
    """Return timm's data configuration, corrected for `in_chans` and `img_size`, which it omits."""
    import timm.data
    import timm.layers

    config: dict[str, Any] = timm.data.resolve_model_data_config(model)
    channel_count, *size = config["input_size"]
    channel_count = getattr(model, "in_chans", channel_count)
    embedding: Any = getattr(model, "patch_embed", None)
    if type(embedding) is timm.layers.PatchEmbed and model.pretrained_cfg.get("fixed_input_size"):  # type: ignore[union-attr, operator]
        size = embedding.img_size or size
    config["input_size"] = (channel_count, *size)
    for name in ("mean", "std"):
        if len(config[name]) != channel_count:
            config[name] = (round(fmean(config[name]), 6),) * channel_count
    return config


def _guess_exported_recipe(guess: Recipe, input_shape: tuple[int | None, ...]) -> Recipe:
    """Return `guess` with the size that an export fixed, and ImageNet's crop ratio if it crops."""
    _, height, width = input_shape
    if height is None or width is None:
        return guess
    if guess.crop is None or height != width:
        return replace(guess, size=(height, width), crop=None, is_size_guessed=False)
    return replace(guess, size=round(height / 0.875), crop=height, is_size_guessed=False)


def _apply_image_transform(
    transform: Callable[[Image.Image], Image.Image], image: Image.Image
) -> Tensor:
    return convert_to_tensor(transform(image))


def _find_first_convolution(model: nn.Module) -> Any:
    """Find it by its attributes, since quantized convolutions do not subclass `nn.Conv2d`."""
    for module in model.modules():
        if hasattr(module, "in_channels") and len(getattr(module, "kernel_size", ())) == 2:
            return module
    return None

import pickle
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from torch import nn

import dnnfl_fast as dnnfl
from dnnfl_fast.data import Batch
from dnnfl_fast.models.preprocessing import get_declared_recipe
from dnnfl_fast.models.processors import infer_recipe

IMAGES = [
    Image.fromarray(np.random.default_rng(1).integers(64, 192, (*shape, 3), dtype=np.uint8))
    for shape in [(375, 500), (333, 250), (31, 47), (224, 224)]
]


def preprocess(recipe, image):
    pixels = recipe.prepare(image)
    assert pixels.dtype == torch.uint8
    return Batch(pixels[None], encoded=recipe.normalization).decode_pixels().inputs


def list_timm_configs():
    """Return one configuration of each kind in timm's registry, and kinds that it lacks."""
    configs = {}
    for name in timm.list_pretrained():
        config = timm.get_pretrained_cfg(name).to_dict()
        _, height, width = config["input_size"]
        key = config["crop_mode"], config["crop_pct"], config["interpolation"], height == width
        configs.setdefault(key, pytest.param(config, id=name))
    return [*configs.values()] + [
        pytest.param({"input_size": size, "crop_mode": mode, "crop_pct": crop_pct})
        for mode in ("center", "squash", "border")
        for size, crop_pct in [((3, 48, 32), 0.9), ((3, 31, 50), 1.0), ((3, 33, 33), 1.1)]
    ]


@pytest.mark.parametrize("config", list_timm_configs())
def test_timm_recipe_equals_timm_transform(config):
    model = nn.Identity()
    model.pretrained_cfg = config
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    recipe = get_declared_recipe(model)
    assert recipe.is_resize_and_crop == (recipe.transform is None)
    for image in IMAGES:
        torch.testing.assert_close(preprocess(recipe, image)[0], transform(image))


@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("test_resnet", {"in_chans": 1}, (1, 160, 160)),
        ("test_vit", {"in_chans": 1, "img_size": (32, 48)}, (1, 32, 48)),
    ],
)
def test_timm_constructor_arguments_override_its_configuration(
    image_directory, name, options, shape
):
    model = timm.create_model(name, num_classes=3, **options)
    assert dnnfl.layers(model, image_directory / "cat").input_shape == shape


PROCESSORS = [
    *(
        (name, {})
        for name in "Beit Bit CLIP ConvNext DeiT EfficientNet Levit MobileNetV1 MobileNetV2 "
        "MobileViT PoolFormer Pvt Segformer Siglip ViT TextNet Perceiver".split()
    ),
    ("ConvNext", {"size": {"shortest_edge": 224}}),
    ("Donut", {"size": {"height": 96, "width": 64}}),
    ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5, "do_center_crop": True}),
    ("EfficientNet", {"rescale_offset": True, "include_top": False, "resample": 0}),
    ("MobileViT", {"size": {"shortest_edge": 288}, "crop_size": 256}),
    ("ViT", {"size": {"height": 40, "width": 24}, "do_rescale": False, "do_normalize": False}),
    ("ViT", {"do_resize": False}),
]


@pytest.mark.parametrize("backend", ["", "Pil"])
@pytest.mark.parametrize(("name", "options"), PROCESSORS)
def test_transformers_recipe_equals_processor(name, options, backend):
    processor = getattr(transformers, f"{name}ImageProcessor{backend}")(**options)
    recipe = infer_recipe(processor, 3)
    for image in IMAGES:
        expected = processor(image, return_tensors="pt").pixel_values.float()
        torch.testing.assert_close(preprocess(recipe, image), expected, atol=1e-4, rtol=1e-5)
        if recipe.is_resize_and_crop:
            pillow_pixels = replace(recipe, transform=None).prepare(image)
            assert (pillow_pixels.int() - recipe.prepare(image)).abs().max() <= 3


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("ViT", {}, "resize to (224, 224) (bilinear), mean (0.5, 0.5, 0.5), std (0.5, 0.5, 0.5)"),
        ("ConvNext", {"size": {"shortest_edge": 224}}, "resize to 256 (bicubic), crop 224, mean"),
        ("ConvNext", {}, "resize to (384, 384) (bicubic), mean"),
        ("DeiT", {}, "resize to (256, 256) (bicubic), crop 224, mean"),
        ("CLIP", {}, "resize to 224 (bicubic), crop 224, mean (0.48145466, 0.4578275, 0.40821073)"),
        ("Levit", {}, "resize to 256 (bicubic), crop 224, mean (0.485, 0.456, 0.406)"),
    ],
)
def test_resize_and_crop_is_expressed_by_fields(name, options, expected):
    recipe = infer_recipe(getattr(transformers, f"{name}ImageProcessor")(**options), 3)
    assert recipe.is_resize_and_crop
    assert recipe.describe_steps().startswith(expected)


def test_overrides_keep_channel_order():
    recipe = pickle.loads(pickle.dumps(infer_recipe(transformers.MobileViTImageProcessor(), 3)))
    red = Image.new("RGB", (20, 20), "red")
    inputs = preprocess(recipe.apply_overrides(size=8, crop=6, mean=(0.5,), std=(0.5,)), red)
    assert inputs.shape == (1, 3, 6, 6)
    assert inputs[0, :, 0, 0].tolist() == [-1, -1, 1]
    assert recipe.normalization.pixels(preprocess(recipe, red))[0, :, 112, 112].tolist() == [
        1,
        0,
        0,
    ]


def test_grayscale_processor_is_supported():
    processor = transformers.ViTImageProcessor(image_mean=[0.2], image_std=[0.3])
    expected = processor(IMAGES[0].convert("L"), return_tensors="pt").pixel_values
    torch.testing.assert_close(preprocess(infer_recipe(processor, 1), IMAGES[0]), expected)


def test_processor_that_returns_patches_is_refused():
    with pytest.raises(dnnfl.InputError, match="pass preprocessed tensors"):
        infer_recipe(transformers.Siglip2ImageProcessor(), 3)

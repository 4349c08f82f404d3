"""Masks and boxes, checked against the pixels of the objects that they mark."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import dnnfl_fast as dnnfl
from dnnfl_fast.data import Batch, Recipe, Shard, open_source
from dnnfl_fast.harness.content import BatchDigest

BOX = (40, 20, 70, 50)
RECIPES = [Recipe(30, 24, "nearest"), Recipe((20, 40), None, "nearest"), Recipe(None, 80)]


def create_mask():
    mask = np.zeros((60, 100), np.uint8)
    mask[BOX[1] : BOX[3], BOX[0] : BOX[2]] = 1
    return mask


def open_data(data):
    return open_source(data, lambda get_shape: Recipe.guess(*get_shape()), None, 0)


def read_all(source, batch_size=8):
    return Batch.join(list(source.read_batches(Shard(), batch_size, lambda batch: None)))


@pytest.fixture
def images(tmp_path):
    """Three images of a white box on gray, and an empty directory `masks` beside them."""
    for name in ("images", "masks"):
        (tmp_path / name).mkdir()
    for name in "abc":
        Image.fromarray(create_mask() * 155 + 100).save(tmp_path / f"images/{name}.png")
    return tmp_path / "images"


def write_coco(path, **changes):
    content = {
        "images": [
            {"id": i, "file_name": f"{n}.png", "width": 100, "height": 60}
            for i, n in enumerate("abcd")
        ],
        "annotations": [
            {"image_id": 0, "category_id": 7, "bbox": [40, 20, 30, 30]},
            {"image_id": 2, "category_id": 7, "bbox": [0, 0, 5, 5], "iscrowd": 1},
        ],
        "categories": [{"id": 7, "name": "Dog"}],
    }
    path.write_text(json.dumps(content | changes))
    return path


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("mode", ["L", "P", "1", "white", "RGB"])
def test_mask_follows_resize_and_crop(images, recipe, mode):
    mask = Image.fromarray(create_mask() * (1 if mode in "LP" else 255))
    if mode == "P":
        mask.putpalette([0, 0, 0, 128, 0, 0])
    mask.convert("L" if mode == "white" else mode).save(images.parent / "masks/a_mask.png")
    source = open_data(dnnfl.ImageFolder(images, recipe, labels=images.parent / "masks"))
    assert source.map_labels(2, "segmentation")["files without masks"].startswith(
        "2 (b.png, c.png)"
    )
    batch = read_all(source)
    pixels = batch.inputs[..., 0]
    assert torch.equal(batch.labels == 1, pixels == 255)
    assert torch.equal(batch.labels == -100, pixels == 0)


def test_guessed_recipe_does_not_crop_labels(images):
    Image.fromarray(create_mask()).save(images.parent / "masks/a.png")
    source = open_data(dnnfl.ImageFolder(images, labels=images.parent / "masks"))
    assert (source.recipe.size, source.recipe.crop) == ((224, 224), None)
    assert open_data(images).recipe.crop == 224


def test_void_and_reduced_labels_are_ignored(images):
    mask = create_mask() * 3
    mask[0] = 255
    Image.fromarray(mask).save(images.parent / "masks/a.png")
    for reduce_labels, expected in ((False, [-100, 0, 3]), (True, [-100, 2])):
        recipe = Recipe(None, None, reduce_labels=reduce_labels)
        source = open_data(dnnfl.ImageFolder(images, recipe, labels=images.parent / "masks"))
        source.map_labels(4, "segmentation")
        assert read_all(source).labels.unique().tolist() == expected


@pytest.mark.parametrize(
    ("name", "mask", "cause"),
    [
        ("a.png", create_mask()[..., None] * np.uint8([128, 0, 0]), "RGB colors"),
        ("a.jpg", create_mask(), "JPEG"),
        ("a.png", create_mask() * 255, "only 0 and 255"),
        ("z.png", create_mask(), "named after an image"),
    ],
)
def test_ambiguous_mask_error_names_cause(images, name, mask, cause):
    Image.fromarray(mask).save(images.parent / "masks" / name)
    with pytest.raises(dnnfl.InputError, match=cause):
        open_data(dnnfl.ImageFolder(images, labels=images.parent / "masks")).map_labels(3, "custom")


def test_mask_of_another_aspect_ratio_skips_image_and_changes_digest(images):
    path = images.parent / "masks/a.png"
    for name in ("a.png", "b.png"):
        Image.fromarray(create_mask()).save(path.with_name(name))
    source = open_data(dnnfl.ImageFolder(images, labels=path.parent))
    source.map_labels(2, "segmentation")
    digest = source.compute_content_digest(range(1))
    Image.fromarray(create_mask().T).save(path)
    assert source.compute_content_digest(range(1)) != digest
    assert "60×100" in read_all(source).skipped[0].reason


@pytest.mark.parametrize("recipe", RECIPES)
def test_coco_box_follows_resize_and_crop(images, recipe):
    labels = write_coco(images.parent / "coco.json")
    source = open_data(dnnfl.ImageFolder(images, recipe, ["cat", "dog"], labels))
    notes = source.map_labels(4, "detection")
    assert notes["files with crowds"] == "1 (c.png), left out"
    assert notes["annotations without files"] == "1 (d.png)"
    batch = read_all(source)
    assert batch.labels["valid"].tolist() == [[True], [False]]
    assert batch.labels["labels"][0].tolist() == [1]
    height, width = batch.inputs.shape[1:3]
    ys, xs = (batch.inputs[0, ..., 0] == 255).nonzero().T
    expected = torch.stack([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]).float()
    actual = batch.labels["boxes"][0, 0] * torch.tensor([width, height] * 2)
    torch.testing.assert_close(actual, expected, atol=0.51, rtol=0)


@pytest.mark.parametrize(
    ("annotation", "cause"),
    [
        ({"image_id": 0, "category_id": 7}, "'bbox' is missing"),
        ({"image_id": 0, "category_id": 7, "bbox": [0, 0, -1, 2]}, "expected bbox"),
        ({"image_id": 0, "category_id": 8, "bbox": [0, 0, 1, 2]}, "category_id 8"),
    ],
)
def test_invalid_coco_error_names_cause(images, annotation, cause):
    labels = write_coco(images.parent / "coco.json", annotations=[annotation])
    with pytest.raises(dnnfl.InputError, match=cause):
        open_data(dnnfl.ImageFolder(images, labels=labels)).map_labels(9, "detection")


def test_npz_masks_follow_the_images(tmp_path):
    masks = np.stack([create_mask() * 255] * 3)
    np.savez(tmp_path / "d.npz", images=masks, masks=masks[..., None])
    source = open_data(dnnfl.ArrayFile(tmp_path / "d.npz", RECIPES[0]))
    source.map_labels(2, "segmentation")
    batch = read_all(source)
    assert batch.labels.any()
    assert torch.equal(batch.labels == 1, batch.inputs[..., 0] == 255)


def test_detection_dataset_and_loader_give_fractional_boxes():
    class Items(list, torch.utils.data.Dataset):
        pass

    items = Items(
        (
            torch.rand(3, 60, 100),
            {"boxes": torch.tensor([BOX] * count), "labels": torch.ones(count), "image_id": 5},
        )
        for count in (2, 0, 1, 3)
    )
    loader = DataLoader(items, 3, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))
    digests = set()
    for data, batch_size in ((items, 1), (items, 3), (loader, 8)):
        source, digest = open_data(data), BatchDigest()
        labels = read_all(source, batch_size).labels
        assert labels["valid"].sum(1).tolist() == [2, 0, 1, 3]
        expected = torch.tensor([[0.4, 1 / 3, 0.7, 5 / 6]] * 6)
        torch.testing.assert_close(labels["boxes"][labels["valid"]], expected)
        for batch in source.read_batches(Shard(), batch_size, lambda batch: None):
            digest.add_batch(batch)
        digests.add(digest.compute_digest())
    assert len(digests) == 1

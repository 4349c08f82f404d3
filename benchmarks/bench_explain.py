"""Integrated Gradients against Captum, masks against scikit-image, and the published tables."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from timeit import repeat

import numpy as np
import pytest
import torch
from captum.attr import IntegratedGradients
from skimage import filters, morphology
from torch import Tensor, nn

import dnnfl_fast as dnnfl
from benchmarks.baselines import PAPER_MODELS, load_imagenet_inputs
from benchmarks.conftest import Compare
from dnnfl_fast import attribution, models
from dnnfl_fast.explanations import Proportion
from dnnfl_fast.oracles.relations import DEFAULT_RELATIONS, RELATIONS
from dnnfl_fast.runtime import Executor

Note = Callable[[str], None]
IMAGE_COUNT = int(os.environ.get("DNNFL_IMAGES", "2"))
ROUNDS = int(os.environ.get("DNNFL_ROUNDS", "3"))
STUDY_IMAGE_COUNT = int(os.environ.get("DNNFL_PHOTOGRAPHS", "0"))
"""For the published tables; at most 500. By default 50 are explained, and 500 predicted."""
OTHER_MODELS = (
    "timm:efficientnet_b0.ra_in1k",
    "timm:convnext_atto.d2_in1k",
    "timm:deit_tiny_patch16_224",
)
STUDY_STEPS = 20
CAPTUM_BATCH_SIZES = (1, 2, 5, 10, 25)
CAPTUM_BATCH_SIZE = int(os.environ.get("DNNFL_CAPTUM_BATCH", "0"))
"""Captum's internal batch size; by default, the fastest of CAPTUM_BATCH_SIZES in a short trial."""
FOOTPRINTS = {"scikit-image": None, "with a separable footprint": "separable"}
# In percent, under the study's three relations: pairs that violate, and of the rest, IoU < 0.2.
PUBLISHED = {
    "resnet50": ((22.0, 14.6, 4.9), (96, 39, 5)),
    "vgg16": ((53.1, 25.2, 8.3), (95, 48, 3)),
    "inception_v3": ((48.1, 18.4, 6.2), (99, 86, 7)),
}


@pytest.mark.parametrize("name", [*PAPER_MODELS, *OTHER_MODELS])
def test_integrated_gradients(compare: Compare, note: Note, real_data: Path, name: str) -> None:
    """Whole calls, set-up included, at 50 steps; times per image."""
    model = dnnfl.load_model(name).requires_grad_(False)
    inputs = load_imagenet_inputs(model, real_data, IMAGE_COUNT)
    target = model(inputs).argmax(1)
    values: dict[str, Tensor] = {}

    def run_captum(size: int | None, steps: int = 50, rows: int = IMAGE_COUNT) -> None:
        method = IntegratedGradients(model)
        values["captum"] = torch.cat(
            [
                method.attribute(image, target=index, n_steps=steps, internal_batch_size=size)
                for image, index in zip(inputs[:rows].split(1), target[:rows].tolist(), strict=True)
            ]
        )

    def run_dnnfl() -> None:
        values["dnnfl"] = attribution.integrated_gradients(model, inputs, target, 50)

    def measure_step_seconds(size: int) -> float:
        steps = max(10, size)
        return min(repeat(partial(run_captum, size, steps, 1), number=1, repeat=2)) / steps

    batch_size = CAPTUM_BATCH_SIZE or min(CAPTUM_BATCH_SIZES, key=measure_step_seconds)
    baseline = {f"Captum in batches of {batch_size}": partial(run_captum, batch_size)}
    seconds = compare(run_dnnfl, baseline, rounds=ROUNDS, item_count=IMAGE_COUNT)["dnnfl"]
    differences = (values["dnnfl"] - values["captum"]).flatten(1).norm(dim=1)
    error = (differences / values["captum"].flatten(1).norm(dim=1)).max()
    # Captum's default, one batch for all steps, needs gigabytes per image: time one image once.
    (default_seconds,) = repeat(partial(run_captum, None, rows=1), number=1, repeat=1)
    with models.borrowed(model):
        forward = partial(Executor(model, models.trace(model, inputs)), inputs[[0] * 16])
        forward_seconds = min(repeat(forward, number=1, repeat=3)) / 16 * 2 * 50
    note(
        f"{name}: {error:.2%} from Captum; its defaults {default_seconds:.1f} s "
        f"({default_seconds / seconds:.2f}x);"
        f" {seconds / forward_seconds:.2f} times two fused forward passes a step"
    )
    assert error < 0.01


@pytest.mark.parametrize("pairs", [1, 16, 128])
def test_masks_and_iou(compare: Compare, pairs: int) -> None:
    """From attributions at 224 × 224 to each pair's IoU; times per pair."""
    blobs = nn.functional.interpolate(torch.rand(2 * pairs, 1, 7, 7), 224, mode="bilinear")
    values = torch.randn(2 * pairs, 3, 224, 224) * blobs**4
    results: dict[str, list[float]] = {}

    def run_dnnfl() -> None:
        results["dnnfl"] = attribution.iou(*attribution.concept_masks(values).chunk(2)).tolist()

    def run_skimage(name: str) -> None:
        masks, square = [], morphology.footprint_rectangle((3, 3), decomposition=FOOTPRINTS[name])
        for image in values.numpy():
            saliency = np.abs(image).sum(0)
            foreground = saliency > filters.threshold_otsu(saliency)
            masks.append(morphology.opening(morphology.closing(foreground, square), square))
        mask_pairs = zip(masks[:pairs], masks[pairs:], strict=True)
        results[name] = [np.count_nonzero(a & b) / np.count_nonzero(a | b) for a, b in mask_pairs]

    compare(
        run_dnnfl,
        {name: partial(run_skimage, name) for name in FOOTPRINTS},
        rounds=9,
        item_count=pairs,
    )
    assert all(ious == results["dnnfl"] for ious in results.values())


@pytest.mark.parametrize("name", PAPER_MODELS)
def test_published_hidden_defects(note: Note, real_data: Path, name: str) -> None:
    """Judged only by the IoU of the masks after closing and opening, as in the study."""
    model = dnnfl.load_model(name).requires_grad_(False)
    recipe, normalization = model.recipe, model.recipe.normalization

    def predict_classes(images: Tensor) -> Tensor:
        return torch.cat([model(batch).argmax(1) for batch in images.split(4)])

    def compute_masks(images: Tensor, classes: Tensor) -> Tensor:
        values = attribution.integrated_gradients(
            model, images, classes, STUDY_STEPS, normalize=(recipe.mean, recipe.std)
        )
        return attribution.concept_masks(values)

    inputs = load_imagenet_inputs(model, real_data, STUDY_IMAGE_COUNT or 50)
    classes = predict_classes(inputs)
    masks = compute_masks(inputs, classes)
    for relation, published in zip(DEFAULT_RELATIONS, PUBLISHED[name][1], strict=True):
        transform, undo = RELATIONS[relation].transform, RELATIONS[relation].undo
        follow_ups = normalization.inputs(transform(normalization.pixels(inputs)))
        is_unchanged = predict_classes(follow_ups) == classes
        follow_up_masks = (
            compute_masks(follow_ups[is_unchanged], classes[is_unchanged])
            if is_unchanged.any()
            else masks[is_unchanged]
        )
        ious = [
            attribution.iou(masks[is_unchanged], other)
            for other in (undo(follow_up_masks), follow_up_masks)
        ]
        aligned, unaligned = (Proportion(int((scores < 0.2).sum()), len(scores)) for scores in ious)
        note(
            f"{name} {relation}, {len(inputs)} images: {aligned} of {aligned.denominator} pairs, "
            f"median IoU {ious[0].median():.2f}; unaligned {unaligned}; published {published}%"
        )


@pytest.mark.parametrize("name", PAPER_MODELS)
def test_published_violations(note: Note, real_data: Path, name: str) -> None:
    """The study's rotation is a transposition."""
    model, relations = dnnfl.load_model(name), ["transpose", "shrink", "brighten"]
    inputs = load_imagenet_inputs(model, real_data, STUDY_IMAGE_COUNT or 500)
    normalize = model.recipe.mean, model.recipe.std
    tests = dnnfl.collect(model, inputs, oracle=relations, unit="layer", normalize=normalize).tests
    for relation, published in zip(relations, PUBLISHED[name][0], strict=True):
        violations = Proportion(
            tests[relation].failed, tests[relation].passed + tests[relation].failed
        )
        note(
            f"{name} {relation}: {violations} of {violations.denominator} violate; "
            f"published {published}%"
        )

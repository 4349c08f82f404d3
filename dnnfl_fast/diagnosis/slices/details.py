"""Attaching every input's result to a localization, with pictures of its clusters."""

import contextlib
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from dnnfl_fast.data.sources import StreamSource
from dnnfl_fast.diagnosis.cases import Cases
from dnnfl_fast.diagnosis.failure_examples import convert_to_image
from dnnfl_fast.diagnosis.localization import Localization
from dnnfl_fast.diagnosis.slices.inputs import InputResults
from dnnfl_fast.diagnosis.slices.reading import (
    compute_class_logits,
    get_classes,
    read_batch,
    read_slice_cases,
)
from dnnfl_fast.diagnosis.slices.result import Slice, SlicePictures
from dnnfl_fast.errors import InputError
from dnnfl_fast.harness import Harness
from dnnfl_fast.runtime import Executor
from dnnfl_fast.runtime.gradients import enable_gradients
from dnnfl_fast.tasks.outputs import find_images
from dnnfl_fast.trees import Tensors

_EXAMPLE_COUNT, _MEAN_COUNT, _LABEL_ISSUE_COUNT = 8, 96, 12
_MIN_T_STATISTIC, _MIN_DIFFERENCE_RATIO = 5.0, 0.3


def attach_input_results(
    harness: Harness, result: Localization, has_pictures: bool
) -> Localization:
    """Return `result` with its `inputs`, from `harness.input_log`."""
    assert harness.input_log
    source, records = harness.source, harness.input_log.get_records()
    indices = next(iter(records.values())).indices.tolist() if records else []
    if missing_count := sum(next(iter(result.tests.values()), ())) - len(indices):
        harness.notes["not in inputs.csv or any slice"] = (
            f"the first {missing_count:,} inputs, whose results the checkpoint does not hold"
        )
    has_pictures = has_pictures and _get_images(harness.trace.inputs) is not None
    slices = [
        replace(s, pictures=_create_pictures(harness, s))
        if has_pictures and s.kind == "cluster"
        else s
        for s in result.slices
    ]
    paths = list(map(source.get_input_name, indices))
    inputs = InputResults(records, paths, dict(source.class_names), source.get_groups(), slices)
    if result.skipped and source.size and not missing_count:
        untested = sorted(set(range(source.size)).difference(indices))
        inputs = replace(inputs, skipped={i: source.get_input_name(i) for i in untested})
    # A loader would have to be read whole again.
    if has_pictures and not isinstance(source, StreamSource):
        inputs = replace(inputs, images=_read_label_issue_images(harness, inputs))
    return replace(result, slices=slices, inputs=inputs)


def _get_images(inputs: Tensors) -> Tensor | None:
    images = find_images(inputs)
    is_image = images is not None and images.shape[1] in (1, 3) and images.is_floating_point()
    return images if is_image else None


def _read_label_issue_images(harness: Harness, inputs: InputResults) -> dict[int, Tensor]:
    positions = [issue.position for issue in inputs.list_label_issues()[:_LABEL_ISSUE_COUNT]]
    batch = read_batch(harness, torch.tensor(positions, device="cpu")) if positions else None
    if batch is None or batch.positions is None or (images := _get_images(batch.inputs)) is None:
        return {}
    pairs = zip(batch.positions.tolist(), images, strict=True)
    return {position: convert_to_image(harness, image) for position, image in pairs}


def _create_pictures(harness: Harness, cluster: Slice) -> SlicePictures | None:
    # Evenly spaced, since the members are ordered by their score.
    step = -(-len(cluster.indices) // _MEAN_COUNT)
    members = torch.tensor(cluster.indices[::step], device="cpu")
    inputs = replace(cluster.halves[0], members=members, class_passes=members[:0])
    cases = read_slice_cases(harness, cluster.oracle, inputs, _MEAN_COUNT, _MEAN_COUNT)
    if cases is None:
        return None
    images, other_images = (_get_images(part.inputs) for part in cases.parts[:2])
    assert images is not None and other_images is not None
    examples = cases.members[:_EXAMPLE_COUNT]
    heatmaps = _compute_saliency(harness, examples)
    difference, region = _compare_pixels(images.float(), other_images.float())
    return SlicePictures(
        cases.member_indices[:_EXAMPLE_COUNT].tolist(),
        [convert_to_image(harness, image) for image in images[:_EXAMPLE_COUNT]],
        heatmaps,
        convert_to_image(harness, images.float().mean(0)),
        (127.5 * (1 + difference / difference.abs().max().clamp(min=1e-12))).byte().cpu(),
        region.cpu(),
    )


def _compare_pixels(images: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    """Return the difference of the means, and where it is large and significant (Welch's t)."""
    difference = images.mean(0) - others.mean(0)
    variance = sum(each.var(0, correction=0) / len(each) for each in (images, others))
    is_significant = difference.square() > _MIN_T_STATISTIC**2 * variance
    magnitudes = difference.abs() * is_significant
    return difference, (magnitudes > _MIN_DIFFERENCE_RATIO * magnitudes.max()).any(0)


def _compute_saliency(harness: Harness, cases: Cases) -> list[Tensor]:
    """Return the squared gradient of each input's wrong margin, smoothed; none if it has none."""
    if not isinstance(cases.inputs, Tensor):
        return []
    executor, heatmaps = Executor(harness.model, harness.trace, exact=True), []
    with contextlib.suppress(InputError):
        for image, expected in zip(cases.inputs, get_classes(cases).tolist(), strict=True):
            leaf = image[None].clone().requires_grad_()
            with enable_gradients("the inputs have no gradient"):
                logits = compute_class_logits(cases, executor.run_model(leaf))[0]
                [gradient] = torch.autograd.grad(logits.max() - logits[expected], leaf)
            radius = max(1, max(image.shape[1:]) // 32)
            energy = gradient.float().square().sum(1)
            heat = F.avg_pool2d(energy, 2 * radius + 1, 1, radius)[0]
            heatmaps.append((heat / heat.max().clamp(min=1e-30)).nan_to_num(0).cpu())
    return heatmaps

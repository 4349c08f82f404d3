"""Collecting a report's examples of failures, while the model is still borrowed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from dnnfl_fast.diagnosis.activations import SuspectActivation, get_channel, record_activations
from dnnfl_fast.diagnosis.cases import count_macs, get_task_name, is_classifier
from dnnfl_fast.diagnosis.findings import DiagnosedSuspect
from dnnfl_fast.diagnosis.localization import FailureExample, Localization, ReportDetails
from dnnfl_fast.diagnosis.units import find_unit_sites
from dnnfl_fast.graph import Site
from dnnfl_fast.harness import Harness
from dnnfl_fast.harness.failures import Failure
from dnnfl_fast.runtime import Executor
from dnnfl_fast.spectra import Spectrum, Suspect
from dnnfl_fast.spectra.confusions import UNKNOWN
from dnnfl_fast.tasks import Classification
from dnnfl_fast.tasks.outputs import find_images
from dnnfl_fast.trees import concatenate_rows, get_row_shape

_MAX_SUSPECTS, _MAX_RUNS_PER_SUSPECT = 3, 6
_MAX_GROUPS, _MAX_RUNS_PER_GROUP = 6, 3
# The number of reruns is the largest that any of these three allows.
_RERUN_FRACTION, _MIN_RERUN_COUNT, _MAC_BUDGET = 0.02, 8, 1e9


def attach_failure_examples(harness: Harness, result: Localization) -> Localization:
    """Return `result` with its `details`, from the failures in `harness.failure_sampler`."""
    assert harness.failure_sampler
    failures, sites, layers = (
        harness.failure_sampler.list_failures(),
        harness.failure_sampler.sites,
        [],
    )
    if result.method == "auto":
        units = find_unit_sites(harness.model, harness.trace)
        sites = {**harness.trace.sites, **units}
        names = dict.fromkeys([*units, *(suspect.layer for suspect in result.suspects)])
        layers = sorted((n for n in names if n in sites), key=lambda name: sites[name].node)
    examined = _limit_to_budget(harness, failures, result.passed + result.failed)
    suspects = _select_suspects(result.suspects, sites) if examined else []
    uses_counts = isinstance(result.spectrum, Spectrum) and result.method != "auto"
    threshold = result.spectrum.options["threshold"] if uses_counts else None
    activations = record_activations(harness, suspects, sites, examined)
    suspect_examples = [
        (suspect, _select_suspect_examples(harness, suspect, examined, recorded, threshold))
        for suspect, recorded in zip(suspects, activations, strict=True)
    ]
    examples = _select_confusion_examples(harness, result, failures)
    run = _describe_run(harness)
    details = ReportDetails(
        run, layers, suspect_examples, len(examined), examples, get_task_name(harness)
    )
    return replace(result, details=details)


def _limit_to_budget(harness: Harness, failures: list[Failure], run_count: int) -> list[Failure]:
    affordable = _MAC_BUDGET / count_macs(harness.trace)
    budget = max(_MIN_RERUN_COUNT, _RERUN_FRACTION * run_count, affordable)
    return [failure for failure in failures if (budget := budget - len(failure.inputs)) >= 0]


def _select_suspects(suspects: Sequence[Suspect], sites: Mapping[str, Site]) -> list[Suspect]:
    """Select the top suspects, one per channel; only confirmed ones, if there are any."""
    confirmed: list[Suspect] = [
        s for s in suspects if isinstance(s, DiagnosedSuspect) and s.confirmed
    ]
    distinct: dict[tuple[str, int | None], Suspect] = {}
    for suspect in confirmed or suspects:
        if site := sites.get(suspect.layer):
            channel = get_channel(suspect, site)
            if channel is None or channel < site.channels:
                distinct.setdefault((suspect.layer, channel), suspect)
    return list(distinct.values())[:_MAX_SUSPECTS]


def _select_suspect_examples(
    harness: Harness,
    suspect: Suspect,
    failures: list[Failure],
    activations: list[list[SuspectActivation]],
    threshold: float | None,
) -> list[FailureExample]:
    """Sort by whether the suspect's edit fixes the failure, its active fraction, and its mean."""
    is_fixed = _find_fixed_failures(harness, suspect, failures)
    means = [sum(run.mean for run in runs) / len(runs) for runs in activations]
    fractions = [
        1.0
        if threshold is None
        else sum(run.compute_active_fraction(threshold) for run in runs) / len(runs)
        for runs in activations
    ]
    order = sorted(
        (i for i, fraction in enumerate(fractions) if fraction),
        key=lambda i: (not is_fixed[i], -fractions[i], -means[i]),
    )
    budget = _MAX_RUNS_PER_SUSPECT
    selected = [i for i in order if (budget := budget - len(activations[i])) >= 0]
    return [
        replace(
            _create_example(harness, failures[i]),
            heatmaps=_normalize_heatmaps(activations[i]),
            point=activations[i][0].point,
            mean_output=means[i],
            is_fixed=is_fixed[i],
        )
        for i in selected
    ]


def _normalize_heatmaps(activations: list[SuspectActivation]) -> list[Tensor]:
    """Scale all heatmaps to [0, 1] together, so that an input and its follow-up are comparable."""
    maps = [run.heatmap for run in activations if run.heatmap is not None]
    low = min((float(each.min()) for each in maps), default=0.0)
    high = max((float(each.max()) for each in maps), default=0.0)
    return [(each - low) / (high - low) if high > low else each.sign() for each in maps]


def _find_fixed_failures(harness: Harness, suspect: Suspect, failures: list[Failure]) -> list[bool]:
    """Return whether the suspect's edit fixes each failure whose target is known or computable."""
    is_fixed = [False] * len(failures)
    edit = suspect.edit if isinstance(suspect, DiagnosedSuspect) and suspect.confirmed else None
    reference = harness.reference if harness.reference in harness.oracles else None
    indices = [
        index
        for index, (confusion, inputs) in enumerate((f.confusion, f.inputs) for f in failures)
        if len(inputs) == 1
        and harness.trace.accepts(inputs[0][None])
        and (
            confusion.oracle == reference.name
            if reference
            else confusion.expected != UNKNOWN and is_classifier(harness)
        )
    ]
    if not (indices and edit):
        return is_fixed
    # For one edit and a few inputs, fusing the model would cost more than it saves.
    executor = Executor(harness.model, harness.trace, exact=True)

    def find_failures(start: int, stop: int) -> Tensor:
        batch = [failures[index] for index in indices[start:stop]]
        inputs = concatenate_rows([failure.inputs[0][None] for failure in batch])
        outputs = executor.run_model(inputs, [edit])
        if reference:
            return reference.find_failures(inputs, outputs, reference.run(inputs))
        classes = torch.tensor([failure.confusion.expected for failure in batch])
        return Classification().find_failures(outputs, classes.to(outputs.device))

    failed = torch.cat(list(harness.run_with_oom_retry(len(indices), find_failures)))
    for index, has_failed in zip(indices, failed.tolist(), strict=True):
        is_fixed[index] = not has_failed
    return is_fixed


def _select_confusion_examples(
    harness: Harness, result: Localization, failures: list[Failure]
) -> list[FailureExample]:
    counts = result.spectrum.confusions.counts
    groups = sorted({failure.confusion for failure in failures}, key=lambda c: (-counts[c], c))
    # Round-robin over the oracles, so that each is shown.
    rounds = {c: sum(o.oracle == c.oracle for o in groups[:i]) for i, c in enumerate(groups)}
    examples = []
    for confusion in sorted(groups, key=rounds.__getitem__)[:_MAX_GROUPS]:
        group = [failure for failure in failures if failure.confusion == confusion]
        count = _MAX_RUNS_PER_GROUP // len(group[0].inputs)
        examples += [_create_example(harness, failure) for failure in group[:count]]
    return examples


def _create_example(harness: Harness, failure: Failure) -> FailureExample:
    batches = [find_images(row[None]) for row in failure.inputs]
    images = [
        convert_to_image(harness, batch[0])
        for batch in batches
        if batch is not None and batch.shape[1] in (1, 3) and batch.is_floating_point()
    ]
    images = images if len(images) == len(batches) else []
    return FailureExample(
        harness.source.get_input_name(failure.position), failure.confusion, images
    )


def convert_to_image(harness: Harness, image: Tensor) -> Tensor:
    """Return uint8 pixels. If the normalization is unknown, the range is rescaled to fit."""
    pixels = image.float().cpu().nan_to_num(0, 0, 0)
    if harness.normalization and len(harness.normalization.mean) in (1, len(pixels)):
        pixels = harness.normalization.pixels(pixels[None])[0]
    low, high = min(0.0, float(pixels.min())), max(1.0, float(pixels.max()))
    return ((pixels - low) * (255 / (high - low))).round().byte()


def _describe_run(harness: Harness) -> dict[str, str]:
    parameter_count = sum(tensor.numel() for tensor in harness.model.parameters())
    size = "" if harness.source.size is None else f"{harness.source.size:,} "
    run = {
        "model": f"{type(harness.model).__name__}, {parameter_count:,} parameters",
        "data": f"{size}inputs of shape {get_row_shape(harness.trace.inputs)}",
    }
    if harness.reference:
        run["reference"] = f"{type(harness.reference.model).__name__}, {harness.reference.identity}"
    for name in ("layers", "normalize"):
        if (value := harness.options.get(name)) is not None:
            run[name] = repr(value)
    if harness.shard.world > 1:
        run["processes"] = f"{harness.shard.world}; the pictures are from one of them"
    return run

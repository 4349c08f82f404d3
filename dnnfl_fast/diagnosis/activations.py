"""Rerunning a few failures to record the top suspects' activations."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from dnnfl_fast.graph import Site
from dnnfl_fast.harness import Harness
from dnnfl_fast.harness.failures import Failure
from dnnfl_fast.runtime import Executor
from dnnfl_fast.spectra import Suspect
from dnnfl_fast.trees import Tensors, concatenate_rows, get_row_shape


@dataclass(frozen=True, eq=False)
class SuspectActivation:
    """A suspect's activation in one run."""

    outputs: Tensor
    """A single value if the suspect is an element."""
    heatmap: Tensor | None
    """The positive part of its channel, or of a layer's mean, if that has a height and a width."""
    point: tuple[float, float] | None
    """An element's position in `heatmap`, as fractions of its height and width."""

    @property
    def mean(self) -> float:
        return float(self.outputs.mean())

    def compute_active_fraction(self, threshold: float) -> float:
        """Return the fraction of `outputs` above `threshold`."""
        return float((self.outputs > threshold).float().mean())


def get_channel(suspect: Suspect, site: Site) -> int | None:
    """Return the channel of `site` that holds `suspect`, or None for a whole layer."""
    if not suspect.index:
        return None
    return suspect.index[site.axis - 1 if len(suspect.index) > 1 else 0]


def record_activations(
    harness: Harness,
    suspects: Sequence[Suspect],
    sites: Mapping[str, Site],
    failures: Sequence[Failure],
) -> list[list[list[SuspectActivation]]]:
    """Return the activations, indexed by suspect, failure and run."""
    if not suspects or not (sampler := harness.failure_sampler):
        return []
    suspect_sites = [sites[suspect.layer] for suspect in suspects]
    run_model = sampler.runner
    if run_model is None or not set(suspect_sites) <= set(sampler.sites.values()):
        observed = list(dict.fromkeys(suspect_sites))
        run_model = Executor(harness.model, harness.trace, observed, exact=True)
    by_shape: dict[str, list[Tensors]] = {}
    for failure in failures:
        for row in failure.inputs:
            by_shape.setdefault(str(get_row_shape(row[None])), []).append(row)
    recorded: dict[tuple[int, Tensors], SuspectActivation] = {}

    def run_batch(rows: list[Tensors], start: int, stop: int) -> None:
        def observe(values: Mapping[str, Tensor], offset: int) -> None:
            for index, (suspect, site) in enumerate(zip(suspects, suspect_sites, strict=True)):
                if site.name in values:
                    activations = _extract_activations(suspect, site, values[site.name])
                    for row, activation in zip(rows[start + offset :], activations, strict=False):
                        recorded[index, row] = activation

        run_model(concatenate_rows([row[None] for row in rows[start:stop]]), observe)

    for rows in by_shape.values():
        list(harness.run_with_oom_retry(len(rows), partial(run_batch, rows)))
    return [
        [[recorded[index, row] for row in failure.inputs] for failure in failures]
        for index in range(len(suspects))
    ]


def _extract_activations(suspect: Suspect, site: Site, values: Tensor) -> list[SuspectActivation]:
    def copy_to_cpu(tensor: Tensor) -> Tensor:
        return tensor.detach().float().nan_to_num(0, 0, 0).cpu()

    if (channel := get_channel(suspect, site)) is None:
        planes = copy_to_cpu(values.clamp(min=0).mean(site.axis))
    else:
        planes = copy_to_cpu(values.select(site.axis, channel))
    is_element = len(suspect.index) > 1
    outputs = copy_to_cpu(values.movedim(0, -1)[suspect.index]) if is_element else planes
    is_spatial = planes.ndim == 3 and math.prod(planes.shape[1:]) > 1
    point = None
    if is_spatial and is_element:
        row, column = (i for axis, i in enumerate(suspect.index, 1) if axis != site.axis)
        point = (row + 0.5) / planes.shape[1], (column + 0.5) / planes.shape[2]
    return [
        SuspectActivation(output, plane.clamp(min=0) if is_spatial else None, point)
        for output, plane in zip(outputs, planes, strict=True)
    ]

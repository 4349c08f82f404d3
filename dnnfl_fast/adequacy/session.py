"""Preparing a model for measurement: its training profile, its sites and its activation reader."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from torch import nn

from dnnfl_fast.adequacy.activations import (
    ActivationReader,
    create_layout,
    drop_resumption_options,
    open_resumable_harness,
)
from dnnfl_fast.adequacy.criteria import Criteria, Criterion, CriterionContext, select_criteria
from dnnfl_fast.adequacy.neurons import require_unit
from dnnfl_fast.adequacy.profile import TRACES, NeuronSchema, Profile
from dnnfl_fast.adequacy.surprise import select_trace_sites
from dnnfl_fast.data import ImageFolder
from dnnfl_fast.errors import InputError
from dnnfl_fast.graph import Site, select_sites
from dnnfl_fast.harness import (
    INDICES,
    Harness,
    Options,
    RecordTable,
    disable_oracles,
    map_batches,
    open_harness,
)
from dnnfl_fast.trees import get_tensors


def fit(
    model: nn.Module,
    train: Any,
    *,
    criteria: Criteria | None = None,
    unit: str = "channel",
    **options: Unpack[Options],
) -> Profile:
    """Compute what `criteria` need from the training data.

    The ranges and the traces share one pass. Path criteria make another.

    Args:
        model: The model to profile.
        train: The training data, in any form that `collect` takes.
        criteria: Names or `Criterion` objects. By default, only the neurons' ranges are computed.
        unit: "channel" for each channel's mean, or "element" for every element.
        **options: How to read the data and run the model. `checkpoint`, `resume` and
            `distributed` are refused, since means and clusters depend on the order of the inputs.

    Returns:
        The profile, for the `train` argument of `coverage` and `prioritize`.
    """
    selected = select_criteria(criteria, has_training_data=True)
    profile = Profile(unit)
    separate_passes: dict[str, list[Criterion]] = {}
    for criterion in selected:
        if criterion.profile_part and criterion.reads == "inputs":
            if isinstance(train, Iterator):
                raise InputError(
                    f"{criterion.key} reads the training data twice, so train must not be an "
                    "iterator"
                )
            separate_passes.setdefault(criterion.profile_part, []).append(criterion)
    with open_harness(model, train, disable_oracles(options)) as harness:
        for part_name, group in separate_passes.items():
            profile.parts[part_name] = group[0].fit_profile_part(harness, group)
        sites = select_sites(harness.model, harness.trace, options.get("layers"))
        needs_traces = any(criterion.profile_part == TRACES for criterion in selected)
        trace_sites = select_trace_sites(harness) if needs_traces else []
        reader = ActivationReader(harness, unit, sites, trace_sites)
        profile.schema = NeuronSchema.from_layout(unit, reader.layout, harness)
        profile.trace_layers = [site.name for site in trace_sites]
        traces = RecordTable(harness.device, harness.source.size)
        for batch in map_batches(harness, reader):
            profile.add_neurons(batch.neurons)
            if needs_traces:
                columns = {"values": batch.traces, "predictions": batch.predictions}
                traces.append(batch.positions, columns)
        if needs_traces:
            profile.parts[TRACES] = traces.pop_columns()
            del profile.parts[TRACES][INDICES]
        profile.skipped = len(harness.skipped)
    return profile


@dataclass(frozen=True)
class AdequacySession:
    """A harness that is open on the test data, with everything that its criteria need."""

    harness: Harness
    reader: ActivationReader
    context: CriterionContext
    schema: NeuronSchema
    profile: Profile | None
    fitted_profile: Profile | None
    """`profile`, if this session computed it from training data."""

    def describe_job(self) -> dict[str, Any]:
        """Return the parameters that a checkpoint or another process must match, if any must."""
        options = self.harness.options
        if not (options.get("checkpoint") or options.get("distributed")):
            return {}
        profile = self.context.profile
        return {
            "units": self.schema.unit,
            "layers": self.schema.layers,
            "training profiles": [profile.compute_fingerprint(p) for p in sorted(profile.parts)],
        }


@contextlib.contextmanager
def open_session(
    model: nn.Module,
    data: Any,
    criteria: Sequence[Criterion],
    train: Any,
    unit: str | None,
    options: Options,
) -> Iterator[AdequacySession]:
    """Open the test data, and profile the training data if `criteria` need it.

    `train` is training data, a Profile or None. A Profile determines the unit and the layers.
    Of a directory with a label table, only the files in the table are read.
    """
    profile = train if isinstance(train, Profile) else None
    reads = {criterion.reads for criterion in criteria}
    trained_criteria = [criterion for criterion in criteria if criterion.profile_part]
    if "neurons" not in reads and (unit == "element" or (unit and not criteria)):
        raise InputError("unit is for neuron criteria; surprise and paths read channels")
    if trained_criteria and train is None:
        raise InputError("these criteria or methods need training data, or a saved profile of it")
    if train is not None and not trained_criteria and not (profile and criteria):
        raise InputError("none of these criteria or methods uses training data, or a profile of it")
    unit = unit or (profile.schema.unit if profile else "channel")
    require_unit(unit)
    # The test data is opened first, so that an error in it is found before the training pass.
    with open_resumable_harness(model, data, options) as harness:
        layers, sites = options.get("layers"), []
        if profile and layers is None:
            sites = _get_sites_by_name(harness, profile.schema.layout.names)
        elif criteria:
            sites = select_sites(harness.model, harness.trace, layers)
        if isinstance(data, ImageFolder) and data.labels:
            harness.notes |= harness.source.map_labels(
                get_tensors(harness.trace.outputs)[0].shape[-1]
            )
        layout = create_layout(unit, sites)
        for criterion in criteria:
            criterion.check_layout(layout)
        if trained_criteria and not profile:
            fit_options = drop_resumption_options(options)
            try:
                profile = fit(model, train, criteria=trained_criteria, unit=unit, **fit_options)
            except InputError as error:
                raise InputError(f"profiling the training data: {error}") from error
        trace_sites = []
        if profile and "traces" in reads:
            trace_sites = _get_sites_by_name(harness, profile.trace_layers)
        schema = NeuronSchema.from_layout(unit, layout, harness)
        if profile:
            profile.schema.merge(schema, "the profile")
            harness.notes["profile"] = f"{profile.inputs:,} training inputs" + (
                f"; {profile.skipped:,} unreadable files left out" if profile.skipped else ""
            )
        if trace_sites and layers is not None and trace_sites != sites:
            raise InputError(
                f"the profile's traces are of other layers, such as {trace_sites[0].name}"
            )
        if unit == "element" and reads - {"neurons"}:
            harness.notes["unit"] = "element, but surprise and paths read channels"
        with_extremes = any(criterion.needs_extremes for criterion in criteria)
        neuron_sites = sites if "neurons" in reads else []
        reader = ActivationReader(harness, unit, neuron_sites, trace_sites, with_extremes)
        context = CriterionContext(reader.layout, harness.device, profile or Profile(), harness)
        fitted_profile = None if profile is train else profile
        yield AdequacySession(harness, reader, context, schema, profile, fitted_profile)


def _get_sites_by_name(harness: Harness, names: Sequence[str]) -> list[Site]:
    for name in names:
        if name not in harness.trace.sites:
            raise InputError(f"the profile is of another model: this one has no layer {name!r}")
    return [harness.trace.sites[name] for name in names]

"""The input of a ranking method, and the single pass over the data that collects it."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from dnnfl_fast.data import Batch
from dnnfl_fast.diagnosis import find_unit_sites
from dnnfl_fast.graph import Graph, Site
from dnnfl_fast.harness import Harness, Options, map_batches, open_harness
from dnnfl_fast.spectra import Accumulator, Layout, Observation, Spectrum, Sums
from dnnfl_fast.tasks import Classification
from dnnfl_fast.trees import Tensors

BenchmarkInputs = Tensors | dict[str, Tensors]


@dataclass(frozen=True, eq=False)
class Trial:
    """A faulty model under one oracle. It excludes the original model and the fault's location."""

    model: nn.Module
    inputs: BenchmarkInputs
    expected: Tensor
    options: Options
    """The run options, for a method that runs the model itself."""
    seed: int
    graph: Graph
    units: dict[str, Site]
    """The layers whose channels every method ranks."""
    spectrum: Spectrum
    sums: Sums


def collect_trials(
    model: nn.Module,
    inputs: BenchmarkInputs,
    expected: Mapping[str, Tensor],
    options: Options,
    seed: int,
) -> dict[str, Trial]:
    """Return a trial for each oracle in `expected`, all from one pass over `inputs`."""
    with open_harness(model, (inputs, next(iter(expected.values()))), options) as harness:
        trace, device = harness.trace, harness.device
        units = find_unit_sites(harness.model, trace)
        layout = Layout({name: (site.channels,) for name, site in units.items()})
        accumulators = {
            oracle: (Spectrum("channel"), Sums(harness.require_classes("the benchmark"), "unit"))
            for oracle in expected
        }
        for pair in accumulators.values():
            for accumulator in pair:
                accumulator.open(layout, device, None)
        _accumulate_trials(
            harness,
            units,
            {name: labels.to(device) for name, labels in expected.items()},
            accumulators,
        )
    return {
        oracle: Trial(
            model, inputs, labels, options, seed, trace.graph, units, *accumulators[oracle]
        )
        for oracle, labels in expected.items()
    }


def _accumulate_trials(
    harness: Harness,
    units: Mapping[str, Site],
    expected: Mapping[str, Tensor],
    accumulators: Mapping[str, tuple[Accumulator, ...]],
) -> None:
    executor = harness.create_executor(list(units.values()))
    names = {site.name: name for name, site in units.items()}
    axes = {name: site.axis for name, site in units.items()}
    prototypes = next(iter(accumulators.values()))

    def observe_batch(batch: Batch) -> tuple[Tensor | None, list[Observation]]:
        observations = [
            prototype.observe(prototype.layout, len(batch), harness.device, axes)
            for prototype in prototypes
        ]

        def record_activations(activations: Mapping[str, Tensor], row: int) -> None:
            for observation in observations:
                observation.record({names[site]: value for site, value in activations.items()}, row)

        outputs = executor(batch.inputs, record_activations)
        for observation in observations:
            observation.finish(outputs)
        return batch.positions, observations

    for positions, observations in map_batches(harness, observe_batch):
        for oracle, labels in expected.items():
            failed = Classification().predict(observations[0].outputs) != labels[positions]
            for accumulator, observation in zip(accumulators[oracle], observations, strict=True):
                accumulator.add([observation], failed)

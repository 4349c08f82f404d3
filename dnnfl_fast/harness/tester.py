"""Testing one batch: observed runs, the oracles' outcomes, and the accumulator's update."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from dnnfl_fast import models
from dnnfl_fast.data import Batch, DeviceTransfer
from dnnfl_fast.graph import Site
from dnnfl_fast.harness import input_log
from dnnfl_fast.harness.failures import OracleResults, compute_confusions
from dnnfl_fast.harness.harness import Harness
from dnnfl_fast.runtime import Executor
from dnnfl_fast.runtime.capture import CapturedFunction
from dnnfl_fast.runtime.executor import Observer
from dnnfl_fast.spectra import Accumulator, Layout, Observation
from dnnfl_fast.spectra.observation import BitObservation
from dnnfl_fast.tasks import get_attention_mask
from dnnfl_fast.trees import Tensors, TensorTree, map_tensors

Sites = Sequence[Site] | Mapping[str, Site]
"""A mapping gives the sites other names in the accumulator."""
Run = Callable[[Tensors, Observer], Tensors]
_Test = tuple[Sequence[Observation], Tensor, str]
_Observations = tuple[Observation, input_log.SumObservation | None]
"""The accumulator's and the input log's."""


class Tester:
    """Runs batches through the model and its oracles, into an accumulator."""

    def __init__(
        self, harness: Harness, sites: Sites, accumulator: Accumulator, run: Run | None = None
    ) -> None:
        self._harness = harness
        self._accumulator = accumulator
        sites_by_name = sites if isinstance(sites, Mapping) else {site.name: site for site in sites}
        self._run_model = run or harness.create_executor(list(sites_by_name.values()))
        self._names = {site.name: name for name, site in sites_by_name.items()}
        self._axes = {name: site.axis for name, site in sites_by_name.items()}
        self._token_axes = find_token_axes(harness.trace.inputs, sites_by_name)
        self._transfer = DeviceTransfer(harness.device)
        self._captured = CapturedFunction(
            self._observe_run, models.get_device_and_dtype(harness.model)[1]
        )
        self._sampler, self._log = harness.failure_sampler, harness.input_log
        if self._sampler:
            self._sampler.sites, self._sampler.runner = sites_by_name, self._run_model
        shapes = {
            name: accumulator.get_neuron_shape(site.shape, site.axis)
            for name, site in sites_by_name.items()
        }
        accumulator.open(Layout(shapes), harness.device, harness.create_provenance())

    def count(self, batch: Batch) -> None:
        """Test `batch`. Rows count after all their runs, so a retry counts nothing twice."""
        harness, accumulator = self._harness, self._accumulator
        for tests, results in harness.run_with_oom_retry(
            len(batch), lambda *rows: self._run_tests(batch.slice_rows(*rows))
        ):
            while tests:
                accumulator.add(*tests.pop())
            while results:
                result, columns = results.pop()
                if self._sampler:
                    accumulator.confusions.add(result.oracle, result.tests)
                    self._sampler.add_batch(result)
                if self._log:
                    self._log.add_batch(result.oracle, result.positions, columns)
        if accumulator.provenance:
            accumulator.provenance.settings["batch_size"] = harness.settings.batch_size

    def _run_tests(
        self, host_batch: Batch
    ) -> tuple[list[_Test], list[tuple[OracleResults, list[Tensor]]]]:
        """Return the accumulator's tests, and each oracle's results with the log's columns."""
        batch = self._transfer(host_batch)
        original, original_sums = self._observe_or_replay(batch.inputs, 0)
        outputs = original.outputs
        tests: list[_Test] = []
        results = []
        for slot, oracle in enumerate(self._harness.oracles, 1):
            runs, inputs, sums, other_outputs = [original], [batch.inputs], original_sums, None
            if (follow_up := oracle.make_follow_ups(batch.inputs)) is not None:
                other, sums = self._observe_or_replay(follow_up, slot)
                other_outputs = other.outputs
                runs.append(other)
                inputs.append(follow_up)
            outcomes = oracle.compute_outcomes(batch, outputs, other_outputs)
            tests.append((runs, outcomes, oracle.name))
            if (self._sampler or self._log) and host_batch.positions is not None:
                classes = compute_confusions(oracle, runs, outcomes)
                result = OracleResults(oracle.name, host_batch.positions, inputs, classes)
                columns = []
                if self._log:
                    columns = input_log.describe_tests(oracle, inputs[-1], runs, outcomes, classes)
                if sums:
                    mask = get_attention_mask(inputs[-1])
                    columns.append(sums.compute_means(mask, self._token_axes))
                results.append((result, columns))
        if self._harness.on_batch_tested:
            self._harness.on_batch_tested(batch, outputs)
        return tests, results

    def _observe_or_replay(self, inputs: Tensors, slot: int) -> _Observations:
        """The observations are valid until the next run in the same `slot`."""
        executor = self._run_model
        if not (
            inputs.device.type == "cuda"
            and isinstance(executor, Executor)
            and executor.is_fused_for(inputs)
            and executor.runtime is None
        ):
            return self._observe_run(inputs)
        try:
            observation, sums = self._captured(inputs, slot)
        except torch.OutOfMemoryError:
            self._captured.release()
            raise
        # An oracle may keep the outputs, which a replay would overwrite.
        observation = copy.copy(observation)
        observation.outputs = map_tensors(Tensor.clone, observation.outputs)
        return observation, sums

    def _observe_run(self, inputs: Tensors) -> _Observations:
        accumulator = self._accumulator
        observation = accumulator.observe(
            accumulator.layout, len(inputs), inputs.device, self._axes
        )
        sums = self._log.observe(len(inputs), inputs.device) if self._log else None
        if self._token_axes and (mask := get_attention_mask(inputs)) is not None:
            for each in filter(None, (observation, sums)):
                each.exclude_padding(mask, self._token_axes)

        def record_sites(activations: Mapping[str, Tensor], row: int) -> None:
            observation.record(
                {self._names[site]: value for site, value in activations.items()}, row
            )
            if sums and (kept := {k: v for k, v in activations.items() if k in sums.layout.index}):
                sums.record(kept, row)

        run = self._run_model
        if isinstance(run, Executor) and isinstance(observation, BitObservation):
            run = partial(
                run, reserve_bits=lambda site: observation.reserve_bits(self._names[site])
            )
        observation.finish(run(inputs, record_sites))
        return observation, sums


def find_token_axes(examples: Tensors, sites: Mapping[str, Site]) -> dict[str, int]:
    """The dimension of each site that `attention_mask` applies to, counting the batch as 0."""
    mask = get_attention_mask(examples)
    # In an encoder-decoder model, the two sequences could be of equal length.
    if mask is None or (isinstance(examples, TensorTree) and "decoder_input_ids" in examples):
        return {}
    axes: dict[str, int] = {}
    for name, site in sites.items():
        for axis, size in enumerate(site.shape, 1):
            if size == mask.shape[1] and axis != site.axis:
                axes.setdefault(name, axis)
    return axes

"""Timing each stage of `collect`, by precision and batch size."""

import contextlib
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from dnnfl_fast import models
from dnnfl_fast.data import Batch, DeviceTransfer, Shard, Skipped, read_ahead
from dnnfl_fast.data.feed import count_spare_workers
from dnnfl_fast.errors import InputError, is_out_of_memory, make_unknown_name_error, require_count
from dnnfl_fast.graph import Site, select_sites
from dnnfl_fast.graph.calling import call_model
from dnnfl_fast.harness import Harness, Options, disable_oracles, inventory, open_harness
from dnnfl_fast.harness.settings import PRECISIONS, choose_device
from dnnfl_fast.harness.tester import Tester
from dnnfl_fast.importers import ImportedModel
from dnnfl_fast.oracles import NullOracle
from dnnfl_fast.runtime.capture import CapturedFunction
from dnnfl_fast.spectra import Spectrum
from dnnfl_fast.timing import hooks, meters
from dnnfl_fast.timing.result import Measurement, Throughput
from dnnfl_fast.trees import Tensors, move_tensors

# The first call packs weights or verifies the batch size, and a GPU captures the next.
_WARM_UP_CALL_COUNTS = {"cpu": 2, "cuda": 4}
_SMALL_BATCH_SIZES = (1, 16)
_MAX_BATCH_SIZE = 1 << 31
_FAILURE_PERIOD = 4


class _PeriodicOracle(NullOracle):
    """Fails every fourth input, so that both outcomes are counted whatever the model returns."""

    def find_failures(self, inputs: Tensors, outputs: Tensors, targets: Tensors | None) -> Tensor:
        return torch.arange(len(outputs), device=outputs.device) % _FAILURE_PERIOD == 0


def throughput(
    model: nn.Module,
    data: Any = None,
    *,
    batch_sizes: Sequence[int] | None = None,
    precisions: Sequence[str] | None = None,
    input_shape: Sequence[int] | None = None,
    seconds: float = 1.0,
    **options: Unpack[Options],
) -> Throughput:
    """Measure the inputs per second of decoding, the forward pass, collecting, and torch hooks.

    Args:
        model: It runs in eval mode, and is not modified.
        data: Any kind of data that `collect` takes, except a one-shot iterator. Without it the
            inputs are random, and decoding is not measured.
        batch_sizes: By default 1, 16 and the size that `collect` would choose.
        precisions: By default the model's own and, on a GPU, "float16".
        input_shape: The shape of one input, instead of `data`. By default the model's own.
        seconds: About how long each stage is timed for each measurement.
        **options: `layers`, `device`, `workers`, `exact` and `progress`, as for `collect`.
            `progress` counts measurements.

    Returns:
        A measurement for each precision and batch size.
    """
    options = disable_oracles(options) | {"oracle": _PeriodicOracle()}
    if not isinstance(seconds, Real) or not 0 < seconds < math.inf:
        raise InputError(f"seconds must be a positive number, got {seconds!r}")
    if isinstance(data, Iterator):
        raise InputError(
            "data is read several times, so pass a Dataset or a DataLoader, not an iterator"
        )
    if data is not None and input_shape is not None:
        raise InputError("give the data or an input shape, not both")
    batch_sizes = _list_values("batch_size", batch_sizes, options.pop("batch_size", None))
    for batch_size in batch_sizes:
        require_count("each batch size", batch_size)
        if batch_size > _MAX_BATCH_SIZE:
            raise InputError(f"batch size must be at most {_MAX_BATCH_SIZE:,}, got {batch_size:,}")
    batch_sizes = list(dict.fromkeys(map(int, batch_sizes)))
    precisions = _choose_precisions(model, precisions, options)
    report_progress = options.pop("progress", None) or (lambda done, total: None)
    has_data, notes = data is not None, {}
    if not has_data:
        sites = inventory.layers(model, input_shape=input_shape)
        data = torch.randn(2, *sites.input_shape, generator=torch.Generator().manual_seed(0))
        guess = f"; {sites.notes['input']}" if "input" in sites.notes else ""
        notes["input"] = f"random, of shape {sites.input_shape}{guess}"
    measurements: list[Measurement] = []
    skipped: set[Skipped] = set()
    for precision in precisions:
        run_options = options | {"precision": precision}
        with open_harness(model, data, run_options, all_outputs=True) as harness:
            default_size = harness.settings.batch_size
            batch_sizes = batch_sizes or sorted({*_SMALL_BATCH_SIZES, default_size})
            timer = _StageTimer(harness, float(seconds), has_data, skipped)
            for batch_size in batch_sizes:
                report_progress(len(measurements), len(precisions) * len(batch_sizes))
                measurements.append(timer.measure(batch_size))
        notes |= {k: v for k, v in harness.notes.items() if k != "memory"}
    report_progress(len(measurements), len(measurements))
    if not any(measurement.collecting for measurement in measurements):
        raise InputError(f"memory ran out at every batch size in {list(batch_sizes)}")
    device = harness.device
    is_gpu = device.type == "cuda"
    hardware = torch.cuda.get_device_name(device) if is_gpu else torch.get_num_threads()
    notes["GPU" if is_gpu else "threads"] = str(hardware)
    notes["torch"] = str(torch.__version__)
    layers = [site.name for site in timer.sites]
    return Throughput(measurements, str(device), layers, sorted(skipped), notes)


def _list_values[T](name: str, values: Sequence[T] | None, value: T | None) -> list[T]:
    """Return the values of the list option, or of the option `name` that takes one."""
    if values is None:
        return [] if value is None else [value]
    if value is not None or not isinstance(values, list | tuple | range) or not values:
        raise InputError(f"{name}s must be a non-empty list, given without {name}; got {values!r}")
    return list(values)


def _choose_precisions(
    model: nn.Module, precisions: Sequence[Any] | None, options: Options
) -> list[str]:
    selected = _list_values("precision", precisions, options.get("precision"))
    if not selected:
        model = models.unwrap_model(model)
        is_gpu = choose_device(model, options.get("device")).type == "cuda"
        dtype = models.get_device_and_dtype(model)[1]
        selected = [
            dtype if dtype in PRECISIONS.values() else "float32",
            *(["float16"] if is_gpu else []),
        ]
    names = list(dict.fromkeys(str(each).removeprefix("torch.") for each in selected))
    for name in names:
        if name not in PRECISIONS:
            raise make_unknown_name_error("precision", name, PRECISIONS)
    return names


class _StageTimer:
    """Times the stages of one open harness."""

    def __init__(
        self, harness: Harness, seconds: float, has_data: bool, skipped: set[Skipped]
    ) -> None:
        self._harness, self._seconds, self._has_data = harness, seconds, has_data
        self._skipped = skipped
        self._dtype = models.get_device_and_dtype(harness.model)[1]
        self.sites: list[Site] = select_sites(
            harness.model, harness.trace, harness.options.get("layers")
        )
        self._module_sites = {site.name for site in self.sites if site.is_module}
        if function_count := len(self.sites) - len(self._module_sites):
            harness.notes["hooks"] = (
                f"they omit {function_count} of the {len(self.sites)} sites, which are functions"
            )
        if isinstance(harness.model, ImportedModel) and harness.model.open_runtime():
            harness.notes["ONNX"] = (
                "forward is ONNX Runtime, torch is the translation, and collecting runs both"
            )

    def measure(self, batch_size: int) -> Measurement:
        harness = self._harness
        harness.settings = replace(harness.settings, batch_size=batch_size)
        try:
            return self._measure_stages(batch_size)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return Measurement(harness.settings.precision, batch_size)

    def _measure_stages(self, batch_size: int) -> Measurement:
        harness, batch = self._harness, self._read_batch(batch_size)
        inputs = move_tensors(batch.inputs, dtype=self._dtype)

        def create_tester() -> Tester:
            tester = Tester(harness, self.sites, Spectrum())
            self._warm_up(partial(self._count_batch, tester, batch))
            return tester

        tester, peak_bytes = meters.measure_peak_bytes(create_tester, harness.device)
        values: dict[str, Any] = {"peak_bytes": peak_bytes}
        workloads: dict[str, meters.Workload] = {
            "collecting": meters.create_workload(partial(self._count_batch, tester, batch)),
            "forward": meters.create_workload(self._create_forward_pass(inputs)),
        }
        # Only the baselines may run out of memory without voiding the measurement.
        with _suppress_out_of_memory():
            run_model = partial(call_model, harness.model, inputs)
            run_model()
            workloads["torch_forward"] = meters.create_workload(run_model)
            if self._module_sites:
                workload, values["torch_hooks_peak_bytes"] = self._create_hook_workload(inputs)
                workloads["torch_hooks"] = workload
        times = meters.measure_interleaved(workloads, self._seconds)
        values |= {name: batch_size / seconds for name, seconds in times.items()}
        if self._has_data:
            values["decoding"] = self._measure_stream(DeviceTransfer(harness.device))
            values["end_to_end"] = self._measure_end_to_end(tester)
        return Measurement(harness.settings.precision, batch_size, **values)

    def _measure_end_to_end(self, tester: Tester) -> float:
        """Count per channel if `tester`, which counts per element, rejects a later batch."""
        try:
            return self._measure_stream(partial(self._count_batch, tester))
        except InputError:
            tester = Tester(self._harness, self.sites, Spectrum("channel"))
        rate = self._measure_stream(partial(self._count_batch, tester))
        self._harness.notes["input sizes"] = (
            "they differ, so end to end counts per channel; the stages on the device use the "
            "first batch's size"
        )
        return rate

    def _count_batch(self, tester: Tester, batch: Batch) -> None:
        batch_size = self._harness.settings.batch_size
        tester.count(batch)
        if self._harness.settings.batch_size != batch_size:
            raise torch.OutOfMemoryError(f"batch_size={batch_size} does not fit in memory")

    def _create_forward_pass(self, inputs: Tensors) -> Callable[[], object]:
        # `create_executor` would overwrite the note of the executor that collects.
        executor = replace(self._harness, notes={}).create_executor([])
        self._warm_up(partial(executor, inputs))
        if inputs.device.type != "cuda" or not executor.is_fused_for(inputs):
            return partial(executor, inputs)
        replay = partial(CapturedFunction(executor, self._dtype), inputs)
        self._warm_up(replay)
        return replay

    def _create_hook_workload(self, inputs: Tensors) -> tuple[meters.Workload, int]:
        """Return the workload, warmed up, and its peak memory."""
        model, device = self._harness.model, self._harness.device
        spectrum = hooks.TorchSpectrum(hooks.FASTEST_FORMULATIONS[device.type])
        failed = _PeriodicOracle().find_failures(inputs, inputs, None)

        def count_batch() -> None:
            call_model(model, inputs)
            spectrum.count_masks(failed)

        @contextlib.contextmanager
        def attach_hooks() -> Iterator[Callable[[], object]]:
            with hooks.register_counting_hooks(model, self._module_sites, spectrum):
                yield count_batch

        with attach_hooks():
            _, peak_bytes = meters.measure_peak_bytes(partial(self._warm_up, count_batch), device)
        return attach_hooks, peak_bytes

    def _warm_up(self, function: Callable[[], object]) -> None:
        for _ in range(_WARM_UP_CALL_COUNTS[self._harness.device.type]):
            function()

    def _read_batch(self, batch_size: int) -> Batch:
        """Return the first batch on the device, with its rows repeated if there are too few."""
        with contextlib.closing(self._cycle_batches()) as batches:
            batch = DeviceTransfer(self._harness.device)(next(batches))
        rows = torch.arange(batch_size, device=self._harness.device) % len(batch)
        return Batch(batch.inputs[rows], input_name=batch.input_name)

    def _measure_stream(self, consume: Callable[[Batch], object]) -> float:
        def consume_batch(batch: Batch) -> int:
            consume(batch)
            return len(batch)

        # Each worker prefetches two batches, so a shorter run could time only their queues.
        workers = self._harness.options.get("workers")
        workers = count_spare_workers(self._harness.device) if workers is None else workers
        with contextlib.closing(self._cycle_batches()) as batches:
            return meters.measure_stream(
                map(consume_batch, batches), self._seconds, 2 + 4 * workers
            )

    def _cycle_batches(self) -> Generator[Batch, None, None]:
        """Yield the source's non-empty batches, and start again whenever it ends."""
        harness = self._harness
        while True:
            batches = harness.source.read_batches(
                Shard(), harness.settings.batch_size, harness.check
            )
            row_count = 0
            with contextlib.closing(read_ahead(batches, harness.device)) as prefetched:
                for batch in prefetched:
                    self._skipped.update(batch.skipped)
                    row_count += len(batch)
                    if len(batch):
                        yield batch
            if not row_count:
                raise InputError("data is read several times, but a second pass gave no inputs")


@contextlib.contextmanager
def _suppress_out_of_memory() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise

import contextlib
import csv
import gc
import itertools
import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader

import dnnfl_fast as dnnfl
from dnnfl_fast.cli import main
from dnnfl_fast.timing import Measurement, hooks, meters
from tests import networks
from tests.importers.exports import save_text_model


class FakeClock:
    """Replaces the wall clock, and advances only when told to."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        monkeypatch.setattr(meters, "time", self)

    def perf_counter(self):
        return self.now

    def advance(self, seconds):
        self.now += seconds


class MemoryLimitedModel(nn.Sequential):
    def forward(self, inputs):
        if len(inputs) > 8:
            raise torch.OutOfMemoryError("out of memory")
        return super().forward(inputs)


def test_interleaved_times_are_medians_that_exclude_set_up(monkeypatch):
    clock = FakeClock(monkeypatch)

    def create_workload(*durations):
        by_round = iter(durations)

        @contextlib.contextmanager
        def set_up():
            clock.advance(100)
            duration = next(by_round)
            yield lambda: clock.advance(duration)

        return set_up

    workloads = {"fast": create_workload(0.01, 0.5, 0.02), "slow": create_workload(3, 9, 2)}
    assert meters.measure_interleaved(workloads, 1) == pytest.approx({"fast": 0.02, "slow": 3})


def test_stream_rate_excludes_start_up(monkeypatch):
    clock = FakeClock(monkeypatch)
    durations = itertools.chain([50], itertools.repeat(0.5))
    row_counts = (clock.advance(duration) or 8 for duration in durations)
    assert meters.measure_stream(row_counts, 1, 6) == 16


def test_peak_memory_is_the_most_held_at_once(device):
    def allocate():
        for _ in range(3):
            pair = [torch.empty(1 << 18, device=device) for _ in range(2)]
            del pair

    assert meters.measure_peak_bytes(allocate, device)[1] == 2 << 20


def test_peak_memory_is_not_lowered_by_earlier_garbage(device):
    def create_cycle():
        cycle = [torch.empty(1 << 18, device=device)]
        cycle.append(cycle)
        return cycle

    def allocate():
        gc.collect()
        torch.empty(1 << 18, device=device)

    meters.measure_peak_bytes(create_cycle, device)
    assert meters.measure_peak_bytes(allocate, device)[1] == 1 << 20


@pytest.mark.parametrize(
    ("decoding", "collecting", "expected"),
    [(50, 80, "decoding"), (500, 80, "forward"), (None, 40, "counting"), (None, None, "memory")],
)
def test_limiting_stage_is_the_slowest(decoding, collecting, expected):
    assert Measurement("float32", 1, decoding, 100, collecting).limiting_stage == expected


@pytest.mark.parametrize("formulation", hooks.FASTEST_FORMULATIONS.values())
def test_hook_baseline_counts_like_collect(formulation):
    relu = nn.ReLU()
    model = nn.Sequential(nn.Linear(4, 6), relu, nn.Linear(6, 6), relu, nn.Linear(6, 2))
    inputs, labels = torch.randn(900, 4), torch.randint(2, (900,))
    expected = dnnfl.collect(model, (inputs, labels), layers="1#2", exact=True, batch_size=900)
    spectrum = hooks.TorchSpectrum(formulation)
    with hooks.register_counting_hooks(model, ["1#2"], spectrum), torch.no_grad():
        for _ in range(2):
            spectrum.count_masks(model(inputs).argmax(1) != labels)
    assert list(spectrum.counts) == ["1#2"]
    assert torch.equal(spectrum.counts["1#2"], 2 * expected.get_group_counts("1#2").active)


@pytest.mark.parametrize("is_packed", [False, True])
def test_hook_baseline_counts_a_sequence_first_recurrent_layer_by_input(is_packed):
    model, inputs, failed = nn.Sequential(nn.GRU(4, 3)), torch.randn(2, 6, 4), torch.arange(6) < 2
    expected = (model(inputs)[0] > 0)[:, failed].sum(1).flatten()
    spectrum = hooks.TorchSpectrum("index, sum")
    with hooks.register_counting_hooks(model, ["0"], spectrum):
        model(pack_padded_sequence(inputs, [2] * 6) if is_packed else inputs)
    spectrum.count_masks(failed)
    assert spectrum.counts["0"][1].sort().values.tolist() == expected.sort().values.tolist()


class SharedNameModel(nn.Module):
    """Calls the function `relu`, and then the module `relu` twice."""

    def __init__(self):
        super().__init__()
        self.linear, self.relu = nn.Linear(4, 4), nn.ReLU()

    def forward(self, inputs):
        for activation in (torch.relu, self.relu, self.relu):
            inputs = activation(self.linear(inputs))
        return self.linear(inputs)


def test_hook_baseline_finds_a_module_that_shares_its_name_with_a_function():
    result = dnnfl.throughput(SharedNameModel(), input_shape=[4], batch_size=2, seconds=0.001)
    assert "relu.module#2" in result.layers and result.best.torch_hooks


def test_inputs_of_several_sizes_are_counted_per_channel():
    pooling = nn.AdaptiveAvgPool1d(1), nn.Flatten()
    model = nn.Sequential(nn.Conv1d(2, 3, 1), nn.ReLU(), *pooling)
    data = DataLoader([torch.randn(2, length) for length in (5, 5, 7, 7)], batch_size=2)
    result = dnnfl.throughput(model, data, batch_size=2, seconds=0.001, workers=0)
    assert result.best.end_to_end and "per channel" in result.notes["input sizes"]


def test_float64_model_is_measured_in_float32_at_distinct_batch_sizes():
    model, batch_sizes = nn.Linear(4, 2).double(), [np.int64(2), 2]
    result = dnnfl.throughput(model, input_shape=[4], batch_sizes=batch_sizes, seconds=0.001)
    assert [(m.precision, json.dumps(m.batch_size)) for m in result.measurements] == [
        ("float32", "2")
    ]


def test_exported_program_supplies_the_input_shape():
    model = nn.Sequential(nn.Linear(6, 4), nn.ReLU(), nn.Linear(4, 2))
    program = torch.export.export(model, (torch.randn(2, 6),))
    result = dnnfl.throughput(program, batch_size=2, seconds=0.001)
    assert result.notes["input"] == "random, of shape (6,)"


def test_command_measures_every_stage(device, image_directory, tmp_path, capfd):
    model = f"{networks.__file__}:build_resnet"
    options = f"--batch-size 4 64 --precision float32 bfloat16 --seconds 0.002 --device {device}"
    command = ["throughput", model, str(image_directory), *options.split(), "--workers", "0"]
    assert main([*command, "--out", str(tmp_path), "--json"]) == 0
    captured = capfd.readouterr()
    rows = json.loads(captured.out)["measurements"]
    assert [(row["precision"], row["batch_size"]) for row in rows] == [
        *itertools.product(["float32", "bfloat16"], [4, 64])
    ]
    assert all(all(row.values()) for row in rows)
    assert rows[0]["torch_hooks_peak_bytes"] < rows[1]["torch_hooks_peak_bytes"]
    with (tmp_path / "throughput.csv").open() as file:
        assert [float(row["forward"]) for row in csv.DictReader(file)] == pytest.approx(
            [row["forward"] for row in rows]
        )
    assert "limiting stage" in (tmp_path / "report.html").read_text("utf-8")
    assert not captured.err


def test_a_batch_size_that_does_not_fit_is_reported_and_the_others_are_measured(capsys):
    model = MemoryLimitedModel(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))
    options = {"input_shape": [4], "seconds": 0.002, "exact": True}
    result = dnnfl.throughput(model, batch_sizes=[16, 8], **options)
    assert (result.measurements[0].limiting_stage, result.best.batch_size) == ("memory", 8)
    assert result.best.decoding is None
    result.report().show()
    assert "at batch size 8" in " ".join(capsys.readouterr().out.split())
    with pytest.raises(dnnfl.InputError, match="memory ran out"):
        dnnfl.throughput(model, batch_size=16, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_sizes": [0]}, "each batch size"),
        ({"batch_sizes": [[4]]}, "each batch size"),
        ({"batch_sizes": [10**20]}, "at most"),
        ({"input_shape": 4}, "input_shape must be a sequence"),
        ({"batch_sizes": 4}, "non-empty list"),
        ({"precisions": ["float32", "int8"]}, "unknown precision"),
        ({"seconds": float("nan")}, "seconds"),
        ({"data": iter([torch.ones(2, 4)])}, "iterator"),
        ({"data": torch.ones(2, 4), "input_shape": [4]}, "not both"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(dnnfl.InputError, match=message):
        dnnfl.throughput(nn.Linear(4, 2), **options)


def test_an_onnx_graph_supplies_the_input_shape_and_a_note_names_its_runtimes(tmp_path):
    path = save_text_model(tmp_path / "m.onnx", "y = Relu(x)", "(float[N,6] x) => (float y)")
    notes = dnnfl.throughput(dnnfl.load_model(path), batch_sizes=[2], seconds=0.001).notes
    assert notes["input"] == "random, of shape (6,)"
    assert "collecting runs both" in notes["ONNX"]

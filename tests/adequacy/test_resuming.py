"""Resumed and sharded runs of coverage, prioritization and explanations equal plain ones."""

import json
from functools import partial

import pytest
import torch
from torch import nn

import dnnfl_fast as dnnfl
from dnnfl_fast import InputError, adequacy
from dnnfl_fast.cli import main
from dnnfl_fast.data import Shard
from dnnfl_fast.harness import checkpoint, distributed
from tests import networks
from tests.adequacy.definitions import create_images
from tests.explanations.test_explain import EXAMPLE_IMAGES, NW, CornerDetector
from tests.processes import start_process

MODEL = nn.Sequential(
    nn.Flatten(), nn.Linear(768, 70), nn.ReLU(), nn.Linear(70, 8), nn.Tanh(), nn.Linear(8, 3)
).requires_grad_(False)
for parameter in MODEL.parameters():
    parameter.normal_(std=0.2, generator=torch.Generator().manual_seed(parameter.numel()))
TRAIN, TEST, LABELS = create_images(60, 1), create_images(14, 2), torch.arange(14) % 3
CRITERIA = ["nc:4", "kmnc:20", "nbc", "tknc", "dsc:buckets=20", "snpc:clusters=1"]
# A batch of one input gives the same activations, bit for bit, however the data is divided.
OPTIONS = {"batch_size": 1, "exact": True}


@pytest.fixture(scope="module")
def profile():
    return adequacy.fit(MODEL, TRAIN, criteria=CRITERIA)


def run_coverage(profile, **options):
    earlier = adequacy.coverage(MODEL, TRAIN[:2], criteria=CRITERIA, train=profile).coverage
    result = adequacy.coverage(MODEL, TEST, train=profile, earlier=earlier, **options)
    growth = {name: counts.tolist() for name, counts in result.growth.items()}
    assert all(counts[0] < counts[-1] for counts in growth.values())
    return result.report().record | {"notes": result.notes[CRITERIA[4]], "growth": growth}


def run_prioritize(profile, **options):
    methods = ["cam-kmnc:20", "cam-nc:4", "ctm-nbc", "dsa", "deepgini", "random"]
    result = adequacy.prioritize(MODEL, (TEST, LABELS), method=methods, train=profile, **options)
    return result.report().record | {"notes": None}


def run_explain(profile, **options):
    images = EXAMPLE_IMAGES.repeat(3, 1, 1, 1)
    result = dnnfl.explain(CornerDetector(NW), images, steps=2, examples=2, **options)
    return result.pairs, [
        (example.pair, [tensor.tolist() for tensor in (*example.images, *(example.masks or ()))])
        for example in result.examples
    ]


def run_traces(profile, **options):
    return [column.tolist() for column in adequacy.traces(MODEL, TEST, **options)[:3]]


def run_paths(profile, **options):
    return adequacy.critical_paths(MODEL, TEST, **options).similarity().tolist()


def run_masking(profile, **options):
    return adequacy.masking_inconsistency(MODEL, TEST, **options).report().record | {"notes": None}


ANALYSES = [run_coverage, run_prioritize, run_explain, run_traces, run_paths, run_masking]


def interrupt_run(run, path):
    def raise_interrupt(done, total):
        if done == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(checkpoint=path, checkpoint_seconds=0, progress=raise_interrupt, **OPTIONS)


@pytest.mark.parametrize("analysis", ANALYSES)
def test_resumed_run_equals_uninterrupted_run(analysis, profile, tmp_path):
    run, done_counts = partial(analysis, profile), []
    interrupt_run(run, tmp_path / "run")
    options = OPTIONS | {"progress": lambda done, total: done_counts.append(done)}
    assert run(checkpoint=tmp_path / "run", resume=True, **options) == run(**OPTIONS)
    assert done_counts[0] == 5


@pytest.mark.parametrize("analysis", ANALYSES)
def test_merged_shards_equal_single_process_run(analysis, profile, monkeypatch):
    """The ranks run in turn, and the last one merges the states of the others."""
    states = []

    def merge_states(accumulators):
        if len(states) < 2:
            states.append({name: each.export_state() for name, each in accumulators.items()})
            raise KeyboardInterrupt
        for state in states:
            for name, accumulator in accumulators.items():
                accumulator.merge_state(*state[name])

    monkeypatch.setattr(distributed, "get_process_shard", lambda: Shard((len(states) + 2) % 3, 3))
    monkeypatch.setattr(distributed, "require_same_job", lambda *_: None)
    monkeypatch.setattr(distributed, "merge_across_processes", merge_states)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            analysis(profile, distributed=True, **OPTIONS)
    assert analysis(profile, distributed=True, **OPTIONS) == analysis(profile, **OPTIONS)


@pytest.mark.parametrize(
    ("function", "first", "second", "message"),
    [
        (adequacy.coverage, {"criteria": "nc"}, {"criteria": "nc:1"}, "different criteria"),
        (adequacy.coverage, {}, {"layers": "1"}, "different layers"),
        (adequacy.coverage, {}, {"unit": "element"}, "different units"),
        (adequacy.prioritize, {}, {"method": "random"}, "different methods"),
        (adequacy.prioritize, {"method": "lcr", "count": 2}, {"seed": 1}, "different mutants"),
        (adequacy.critical_paths, {}, {"alpha": 0.5}, "different alpha"),
    ],
)
def test_resuming_with_other_parameters_is_refused(function, first, second, message, tmp_path):
    interrupt_run(partial(function, MODEL, TEST, **first), tmp_path / "run")
    with pytest.raises(InputError, match=message):
        function(MODEL, TEST, checkpoint=tmp_path / "run", resume=True, **first | second)


def test_training_data_is_profiled_again_and_must_not_change(tmp_path):
    options = {"checkpoint": tmp_path / "run", "checkpoint_seconds": 0, "resume": True}
    expected = adequacy.coverage(MODEL, TEST, train=TRAIN, **options)
    resumed = adequacy.coverage(MODEL, TEST, train=TRAIN, **options)
    assert resumed["kmnc"] == expected["kmnc"] and "after 14" in resumed.notes["resumed"]
    with pytest.raises(InputError, match="different training profiles"):
        adequacy.coverage(MODEL, TEST, train=TRAIN[:9], **options)
    with pytest.raises(InputError, match="another analysis"):
        adequacy.prioritize(MODEL, TEST, **options)
    with pytest.raises(InputError, match="unfinished run"):
        adequacy.Coverage.load(tmp_path / "run")


@pytest.mark.parametrize("function", [adequacy.fit, adequacy.abstract_paths])
def test_fitting_refuses_a_checkpoint(function, tmp_path):
    with pytest.raises(InputError, match="checkpoint"):
        function(MODEL, TRAIN, checkpoint=tmp_path / "run")


@pytest.mark.parametrize(
    "command", ["coverage", "prioritize", "explain --relations rotate --steps 1"]
)
def test_command_resumes_from_its_output_directory(
    command, image_directory, tmp_path, capsys, monkeypatch
):
    name, *options = command.split()
    arguments = [name, f"{networks.__file__}:build_resnet", str(image_directory / "cat"), *options]
    arguments += [
        "--json",
        "--exact",
        "--device",
        "cpu",
        "--batch-size",
        "8",
        "--out",
        str(tmp_path),
    ]
    save_checkpoint = checkpoint.Checkpoint.save_if_due

    def save_and_interrupt(*parameters):
        save_checkpoint(*parameters)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint.Checkpoint, "save_if_due", save_and_interrupt)
        assert main([*arguments, "--checkpoint-seconds", "0"]) == 130
    records = []
    for extra_arguments in (["--resume"], []):
        assert main([*arguments, *extra_arguments]) == 0
        records.append(json.loads(capsys.readouterr().out))
        assert not (tmp_path / checkpoint.FILE_NAME).exists()
    assert records[0]["notes"].pop("resumed") == "after 8 inputs"
    assert records[0] == records[1]


def test_two_processes_write_the_single_process_coverage(image_directory, tmp_path, capsys):
    arguments = [
        "coverage",
        f"{networks.__file__}:build_resnet",
        str(image_directory),
        "--json",
        "--exact",
    ]
    arguments += ["--criteria", "nc:1", "tknc", "--device", "cpu", "--batch-size", "1"]
    output, errors = start_process([*arguments, "--out", str(tmp_path)], ranks=2).communicate()
    assert output, errors
    assert main(arguments) == 0
    assert json.loads(output) == json.loads(capsys.readouterr().out)
    assert adequacy.Coverage.load(tmp_path / "coverage.safetensors").inputs == 61

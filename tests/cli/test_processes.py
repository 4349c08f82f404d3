"""Real processes: killed, out of disk space, and several at once."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

import dnnfl_fast as dnnfl
from dnnfl_fast.cli import main
from dnnfl_fast.spectra import storage
from tests import networks
from tests.networks import assert_spectra_equal
from tests.processes import ENVIRONMENT, TORCHRUN_OPTIONS, start_process


def build_arguments(image_directory, out, device="cpu"):
    options = f"--method ochiai --unit element --oracle labels rotate --exact --device {device}"
    options += " --batch-size 2 --checkpoint-seconds 0 --json"
    return [
        "localize",
        f"{networks.__file__}:build_delayed_resnet",
        str(image_directory),
        "--out",
        str(out),
        *options.split(),
    ]


def start_interpreter(command, ranks=0, delay=0.0):
    """Like `start_process`, but slower: it also covers the interpreter's startup and shutdown."""
    launcher = ["-m", "torch.distributed.run", *TORCHRUN_OPTIONS, f"--nproc-per-node={ranks}"]
    return subprocess.Popen(
        [sys.executable, *(launcher if ranks else []), "-m", "dnnfl_fast", *command],
        env=os.environ | ENVIRONMENT | {"DNNFL_TEST_DELAY": str(delay)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def wait_for_progress(process, checkpoint):
    while not (checkpoint.exists() and storage.read(checkpoint)[0]["progress"]["done"] >= 6):
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.02)


def load_spectrum(out):
    return dnnfl.Spectrum.load(out / "spectrum.safetensors")


@pytest.fixture(scope="module")
def damaged(image_directory, tmp_path_factory):
    root = shutil.copytree(image_directory, tmp_path_factory.mktemp("damaged") / "pictures")
    for name in ("cat/00b.png", "eel/99.png"):
        (root / name).write_text("not an image")
    return root


@pytest.fixture(scope="module")
def expected(damaged, tmp_path_factory):
    out = tmp_path_factory.mktemp("uninterrupted")
    assert main(build_arguments(damaged, out)) == 0
    return load_spectrum(out)


def assert_finished(out, expected):
    assert_spectra_equal(load_spectrum(out), expected)
    assert load_spectrum(out).skipped == expected.skipped
    assert not [file for file in out.iterdir() if "checkpoint" in file.name]


@pytest.mark.parametrize(
    ("cause", "start"), [(signal.SIGKILL, start_process), (signal.SIGINT, start_interpreter)]
)
def test_killed_run_resumes(damaged, expected, tmp_path, capsys, cause, start):
    process = start(build_arguments(damaged, tmp_path), delay=0.1)
    wait_for_progress(process, tmp_path / "checkpoint.safetensors")
    os.kill(process.pid, cause)
    _, errors = process.communicate()
    assert process.returncode == (130 if cause == signal.SIGINT else -cause)
    assert "Traceback" not in errors
    capsys.readouterr()
    assert main([*build_arguments(damaged, tmp_path), "--resume"]) == 0
    assert "resumed" in json.loads(capsys.readouterr().out)["notes"]
    assert_finished(tmp_path, expected)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_run_that_fills_the_disk_resumes(damaged, expected, tmp_path):
    process = start_process(build_arguments(damaged, tmp_path), delay=0.1)
    wait_for_progress(process, tmp_path / "checkpoint.safetensors")
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1000, 1000))
    _, errors = process.communicate()
    assert (process.returncode, errors.count("\n")) == (2, 1)
    assert "checkpoint.safetensors" in errors
    assert main([*build_arguments(damaged, tmp_path), "--resume"]) == 0
    assert_finished(tmp_path, expected)


def test_three_ranks_count_each_input_once(damaged, expected, tmp_path):
    output, errors = start_process(build_arguments(damaged, tmp_path), ranks=3).communicate()
    assert json.loads(output)["failed"] == expected.failed, errors
    assert_finished(tmp_path, expected)


def test_two_killed_ranks_resume(damaged, expected, tmp_path):
    process = start_process(build_arguments(damaged, tmp_path), ranks=2, delay=0.2)
    wait_for_progress(process, tmp_path / "checkpoint.rank1.safetensors")
    launcher = psutil.Process(process.pid)
    for each in (*launcher.children(recursive=True), launcher):
        each.kill()
    process.communicate()
    assert main([*build_arguments(damaged, tmp_path), "--resume"]) == 2
    output, errors = start_process(
        [*build_arguments(damaged, tmp_path), "--resume"], ranks=2
    ).communicate()
    assert "resumed" in json.loads(output)["notes"], errors
    assert_finished(tmp_path, expected)


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "dnnfl_fast", "localize", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--oracle" in result.stdout
    assert "dnnfl_fast.cli" in result.stderr and "torch" not in result.stderr


def test_model_that_imports_torchvision_exits_cleanly_and_flushes_its_files(tmp_path):
    pytest.importorskip("torchvision")
    (tmp_path / "net.py").write_text(
        "import atexit, sys, torch, torchvision\n"
        f"log = open({str(tmp_path / 'log')!r}, 'w')\n"
        "atexit.register(print, 'exit handler', file=sys.stderr)\n"
        "atexit.register(log.close)\n"
        "def build():\n"
        "    log.write('built')\n"
        "    return torch.nn.Sequential(torch.nn.Linear(4, 3))\n"
    )
    process = start_interpreter(["layers", f"{tmp_path / 'net.py'}:build", "--input-shape", "4"])
    assert (process.communicate()[1], process.returncode) == ("exit handler\n", 0)
    assert (tmp_path / "log").read_text() == "built"

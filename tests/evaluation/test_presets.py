import json
from collections import Counter

import numpy as np
import pytest
import torch

from dnnfl_fast.cli import main
from dnnfl_fast.evaluation import load_preset, mnist


@pytest.fixture
def digits(tmp_path, monkeypatch):
    """A data directory in MNIST's format, in which a digit is a bright row."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    random = np.random.default_rng(0)
    for part, size in (("train", 1280), ("test", 100)):
        images = random.integers(0, 60, (size, 28, 28), dtype=np.uint8)
        labels = random.integers(0, 10, size)
        images[np.arange(size), labels] = 255
        np.savez(tmp_path / f"mnist-{part}.npz", images=images, labels=labels)
    return tmp_path


def test_the_network_is_trained_once_and_again_if_its_file_is_damaged(digits, monkeypatch):
    state = torch.get_rng_state()
    first = load_preset("mnist", digits).model.state_dict()
    assert torch.equal(state, torch.get_rng_state())
    (cached,) = (digits / "cache" / "dnnfl-fast").iterdir()
    cached.write_bytes(b"damaged")
    torch.testing.assert_close(load_preset("mnist", digits).model.state_dict(), first)
    monkeypatch.delattr(mnist, "_train_one_epoch")
    torch.testing.assert_close(load_preset("mnist", digits).model.state_dict(), first)


def test_candidate_counts_match_paper(digits):
    counts = Counter(mutant.operator for mutant in set(load_preset("mnist", digits).mutants(0)))
    papers = {"SCALE1": 400, "SWAP2": 300, "NEB": 310, "NAI": 310, "NS": 345}
    assert counts == papers | {"SCALE": 210, "WS": 210}


def test_the_command_runs_a_preset(digits, monkeypatch, capsys):
    monkeypatch.setenv("DNNFL_DATA", str(digits))
    options = "--count 3 --operators NS --layers fc3 --method ochiai --json"
    assert main(["benchmark", "mnist", *options.split()]) == 0
    record = json.loads(capsys.readouterr().out)
    assert (record["units"], record["inputs"], record["cases"]) == (1010, 100, 3)
    assert record["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mnist", "set DNNFL_DATA"),
        ("resnet20 --data-dir {}", "cifar10-resnet20.th"),
        ("mnist --data-dir {}", "mnist-test.npz must hold images"),
        ("vgg16", "requires DATA"),
        ("mnist --crop 3", "--crop"),
    ],
)
def test_command_reports_invalid_preset_arguments(digits, monkeypatch, capsys, arguments, message):
    monkeypatch.delenv("DNNFL_DATA", raising=False)
    (digits / "mnist-test.npz").write_bytes(b"not an archive")
    assert main(["benchmark", *(word.format(digits) for word in arguments.split())]) == 2
    assert message in capsys.readouterr().err


def test_the_resnet20_has_its_known_accuracy(real_data):
    preset = load_preset("resnet20", real_data)
    inputs, labels = (tensor[::20] for tensor in preset.data)
    with torch.no_grad():
        assert 0.76 < (preset.model(inputs).argmax(1) == labels).float().mean() < 0.86

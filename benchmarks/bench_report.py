"""The time to collect a report's failure examples during a run, and to write the report."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import nn

import dnnfl_fast as dnnfl
from dnnfl_fast.cli.demo import DigitNet

Note = Callable[[str], None]


def load_subject(name: str, real_data: Path) -> tuple[nn.Module, Any]:
    if name == "resnet50":
        return dnnfl.load_model(name), real_data / "imagenet500"
    # The worst case: the forward pass is negligible, and 90% of the inputs fail.
    return DigitNet().eval(), (torch.rand(100_000, 1, 8, 8), torch.randint(10, (100_000,)))


@pytest.mark.parametrize("name", ["tiny", "resnet50"])
def test_report_overhead(
    name: str, real_data: Path, compare: Any, note: Note, tmp_path: Path
) -> None:
    model, data = load_subject(name, real_data)
    results = []
    compare(
        lambda: results.append(dnnfl.localize(model, data, method="ochiai", unit="element")),
        {"counting and ranking alone": lambda: dnnfl.collect(model, data).top(100)},
        rounds=2 if name == "resnet50" else 7,
    )
    start = time.perf_counter()
    results[-1].write(tmp_path)
    seconds, size = time.perf_counter() - start, (tmp_path / "report.html").stat().st_size
    note(f"{name}: all files written in {seconds:.2f} s; report.html has {size / 1e6:.2f} MB")

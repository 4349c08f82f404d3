"""Options that several commands share."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

Command = Callable[[str, str], argparse.ArgumentParser]
"""Adds a command, given its name and summary. `cli/NAME.py` runs it."""
# The keys of `tasks.TASKS`, which cannot be imported without torch.
TASK_NAMES = (
    "classification binary multilabel segmentation detection regression embedding language-model"
).split()
PRECISION_NAMES = ("float32", "float16", "bfloat16")


def add_model_and_data(
    parser: argparse.ArgumentParser, presets: str = "", optional: bool = False
) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="resnet50, vgg16, inception_v3, timm:NAME, torchvision:NAME, transformers:NAME, "
        "FILE.onnx, FILE.pt2 or FILE.py:FACTORY"
        + (presets and f"; without DATA, a preset: {presets}"),
    )
    parser.add_argument(
        "data",
        type=Path,
        nargs="?" if presets or optional else None,
        metavar="DATA",
        help="a directory of images, optionally with a subdirectory per class; an .npz file; or "
        "text: a .txt file, or a table with a text column",
    )
    parser.add_argument("--weights", type=Path, metavar="FILE", help="a checkpoint for MODEL")
    add_allow_pickle(parser)
    add = parser.add_argument_group("labels").add_argument
    add(
        "--labels",
        type=Path,
        metavar="PATH",
        help="a table of file names and labels, a directory of masks, or a COCO JSON file",
    )
    add(
        "--label-column",
        metavar="NAME",
        help="the table's label column; for a vector of labels, several (a,b,c) or a glob ('*')",
    )
    add("--text-column", metavar="NAME", help="the text column of DATA, or two (a,b) for pairs")
    add("--classes", type=Path, metavar="FILE", help="the model's class names, one per line")
    add("--arrays", nargs="+", metavar="NAME", help="the inputs and the labels in an .npz file")
    add = parser.add_argument_group("images (default: the model's own preprocessing)").add_argument
    add("--resize", type=int, metavar="N", help="the shorter side")
    add("--crop", type=int, metavar="N", help="the side of the central crop")
    add("--mean", type=float, nargs="+", metavar="X", help="one value, or one per channel")
    add("--std", type=float, nargs="+", metavar="X")


def add_allow_pickle(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--allow-pickle", action="store_true", help="load pickled models, which can run any code"
    )


def add_reference(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--reference", metavar="MODEL", help="a model whose outputs are expected")
    add("--reference-weights", type=Path, metavar="FILE", help="its checkpoint")


def add_task(parser: argparse.ArgumentParser) -> None:
    """Add `--task` and `--tolerance`, which `open_run_options` passes on as options."""
    add = parser.add_argument
    add(
        "--task",
        choices=TASK_NAMES,
        metavar="NAME",
        help=f"{', '.join(TASK_NAMES)} (default: inferred)",
    )
    add(
        "--tolerance",
        type=float,
        metavar="X",
        help="the largest difference from another model's outputs, or a regression error, that "
        "passes",
    )


def _parse_numbers(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]


def add_running(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("running the model").add_argument
    add_execution(add)
    add("--precision", choices=PRECISION_NAMES, help="(default: the model's)")
    add("--batch-size", type=int, metavar="N", help="(default: 256; on a CPU, fewer large images)")
    add(
        "--normalized",
        type=_parse_numbers,
        nargs=2,
        metavar=("MEAN", "STD"),
        help="how an array of floats was made from pixels, such as 0.5 0.2,0.3,0.2",
    )


def add_execution(add: Callable[..., argparse.Action]) -> None:
    add(
        "--device",
        default="auto",
        help="cpu, cuda or cuda:N (default: a GPU if it can run the model)",
    )
    add("--workers", type=int, metavar="N", help="processes that decode images")
    add("--exact", action="store_true", help="run the model as it is, without fusing its layers")


def add_resuming(parser: argparse.ArgumentParser) -> None:
    """Add the options that `resuming.run_resumable` reads."""
    add = parser.add_argument_group("resuming").add_argument
    add("--resume", action="store_true", help="continue from the checkpoint in --out, if any")
    add(
        "--checkpoint-seconds",
        type=float,
        metavar="S",
        help="time between checkpoints in --out (default: 30)",
    )


def add_output(
    parser: argparse.ArgumentParser, files: str, required: bool = False, pictures: bool = False
) -> None:
    """`pictures` says whether the page can show the user's images."""
    add = parser.add_argument_group("output").add_argument
    add(
        "--out",
        type=Path,
        metavar="DIR",
        required=required,
        help=f"write report.html and result.json here, with {files}",
    )
    add("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(no_pictures=False)
    if pictures:
        add("--no-pictures", action="store_true", help="leave your images out of report.html")


_LIST: dict[str, Any] = {"nargs": "+", "action": "extend"}
NAMES: dict[str, Any] = {**_LIST, "metavar": "NAME"}
"""For an option that takes a list, and may be repeated."""


def add_against(parser: argparse._ActionsContainer, purpose: str) -> None:
    parser.add_argument(
        "--against",
        **_LIST,
        metavar="OTHER",
        help=f"{purpose}: each a model, MODEL=CHECKPOINT, or just another checkpoint for MODEL",
    )


def add_gates(parser: argparse.ArgumentParser, own: str = "", share: str = "") -> None:
    """Add `--fail-on` for `skipped` and the gates in `own`, and `--fail-under` for `share`."""
    add = parser.add_argument_group("exit with status 1").add_argument
    gates = [*own.split(), "skipped"]
    add("--fail-on", **_LIST, metavar="GATE", choices=gates, help=f"on {', '.join(gates)}")
    parser.set_defaults(fail_on=[], fail_under=0.0)
    if share:
        add(
            "--fail-under",
            type=_parse_fraction,
            metavar="X",
            help=f"if {share} is below this, such as 0.8",
        )


def _parse_fraction(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"must be a number from 0 to 1, got {text}")
    return float(text)


def add_layers(parser: argparse.ArgumentParser, what: str = "names, globs or classes") -> None:
    parser.add_argument("--layers", **NAMES, help=what)


def add_seed(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, metavar="N", help="(default: 0)")

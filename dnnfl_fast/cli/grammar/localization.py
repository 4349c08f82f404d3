"""localize, merge and repair."""

import argparse
from pathlib import Path

from dnnfl_fast.cli.grammar import options

_FORMULAS = "tarantula, ochiai, jaccard, dstar, deep-sbfl or deep-sbfl-backward"
_GATES = "localized anomalous unlocalized inputs labels failures nonfinite"


def declare_commands(command: options.Command) -> None:
    localize = command("localize", "find the faulty component, or rank neurons by a formula")
    options.add_model_and_data(localize)
    _add_localize_options(localize)
    options.add_task(localize)
    options.add_running(localize)
    options.add_output(localize, "the suspects and the spectrum", pictures=True)

    merge = command("merge", "add up saved spectra and rank the sum")
    merge.add_argument(
        "spectra", nargs="+", type=Path, metavar="SPECTRUM", help="file or directory"
    )
    _add_ranking_options(
        merge, None, f"{_FORMULAS} (default: ochiai, or Deep-SBFL for its own files)"
    )
    merge.add_argument(
        "--allow-overlap", action="store_true", help="add spectra even if they share inputs"
    )
    options.add_output(merge, "the suspects and the spectrum")

    repair = command("repair", "change only the suspects, and write a new checkpoint")
    options.add_model_and_data(repair)
    _add_repair_options(repair)
    options.add_task(repair)
    options.add_gates(repair, "unrepaired")
    options.add_running(repair)
    options.add_output(repair, "repaired.safetensors", required=True)


def _add_localize_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    options.add_reference(parser)
    options.add_against(parser, "two or more that vote with MODEL, for the majority oracle")
    add(
        "--oracle",
        **options.NAMES,
        help="labels, reference, majority, rotate, transpose, shrink, brighten, relations (rotate, "
        "shrink and brighten), hidden or hidden-RELATION "
        "(default: the reference, else the labels, else the relations)",
    )
    _add_ranking_options(parser, "auto", f"auto (default), {_FORMULAS}")
    add(
        "--negatives",
        choices=["move", "keep"],
        help="deep-sbfl-backward moves a negative term to the other outcome (default), or keeps it",
    )
    add("--unit", choices=["element", "channel", "layer"], help="what to rank (default: channel)")
    options.add_layers(parser)
    add("--threshold", type=float, metavar="X", help="a neuron is active above this (default: 0)")
    options.add_gates(parser, _GATES)
    options.add_resuming(parser)


def _add_repair_options(parser: argparse.ArgumentParser) -> None:
    options.add_reference(parser)
    add = parser.add_argument
    add("--oracle", choices=["labels", "reference"], help="(default: the reference, if given)")
    add(
        "--suspects",
        nargs="+",
        action="extend",
        metavar="LAYER[:CHANNEL]",
        help="what to change (default: what a diagnosis confirms)",
    )
    options.add_layers(parser, "where the diagnosis looks")
    add(
        "--max-drop",
        type=float,
        metavar="X",
        help="for a quantized model: change its quantizers until it loses at most this fraction of "
        "the inputs, such as 0.01, and write repaired.onnx, .pt2 or .pt",
    )
    add("--steps", type=int, metavar="N", help="in each training run (default: 30 to 300)")
    options.add_seed(parser)
    add("--no-baselines", action="store_true", help="skip random units and fine-tuning")


def _add_ranking_options(
    parser: argparse.ArgumentParser, default: str | None, methods: str
) -> None:
    parser.add_argument("--method", default=default, metavar="NAME", help=methods)
    parser.add_argument("--exponent", type=float, metavar="X", help="Deep-SBFL's (default: 33)")
    parser.add_argument(
        "--top", type=int, metavar="K", help="suspects (default: 100, showing a few)"
    )

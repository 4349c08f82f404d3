"""The arguments of `dnnfl coverage` and `dnnfl prioritize`."""

import argparse
from pathlib import Path

from dnnfl_fast.cli.grammar import options


def declare_commands(command: options.Command) -> None:
    coverage = command("coverage", "measure how much of a model the data exercises")
    options.add_model_and_data(coverage)
    add = coverage.add_argument_group("criteria").add_argument
    add(
        "--criteria",
        **options.NAMES,
        help="nc, kmnc, nbc, snac, tknc, lsc, dsc, snpc or anpc; with a parameter, nc:0.75 "
        "(default: the first five; without training data, nc and tknc)",
    )
    add(
        "--add",
        type=Path,
        nargs="+",
        action="extend",
        metavar="FILE",
        help="continue from the coverage.safetensors of earlier runs",
    )
    options.add_gates(coverage, share="a criterion's coverage")
    _add_common_options(coverage, "the tables and coverage.safetensors")

    prioritize = command("prioritize", "order inputs for labelling, likely errors first")
    options.add_model_and_data(prioritize)
    add = prioritize.add_argument_group("methods").add_argument
    add(
        "--method",
        **options.NAMES,
        help="deepgini (the default), lsa, dsa, lcr, random, or ctm- or cam- before a coverage "
        "criterion, such as cam-nbc; the first gives the order, and the others add their ranks",
    )
    add("--count", type=int, metavar="N", help="mutants to draw for lcr (default: 100)")
    add("--mutants", type=Path, metavar="FILE", help="or those of mutate's mutants.json")
    add("--top", type=int, default=10, metavar="N", help="inputs to print (default: 10)")
    options.add_seed(prioritize)
    options.add_gates(prioritize)
    _add_common_options(prioritize, "order.csv", pictures=True)


def _add_common_options(
    parser: argparse.ArgumentParser, files: str, pictures: bool = False
) -> None:
    training = parser.add_argument_group("training data")
    add = training.add_mutually_exclusive_group().add_argument
    add("--train", type=Path, metavar="DATA", help="profile it; --out keeps profile.safetensors")
    add("--profile", type=Path, metavar="FILE", help="a profile from an earlier run")
    training.add_argument("--train-arrays", **options.NAMES, help="as --arrays, for --train")
    parser.add_argument(
        "--unit",
        choices=["channel", "element"],
        help="a neuron of nc, kmnc, nbc, snac and tknc (default: a channel's mean)",
    )
    options.add_layers(parser)
    options.add_running(parser)
    options.add_resuming(parser)
    options.add_output(parser, files, pictures=pictures)

"""mutate and benchmark."""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path

from dnnfl_fast.cli.grammar import options


def declare_commands(command: options.Command) -> None:
    mutate = command("mutate", "score test data by the injected faults that it reveals")
    options.add_model_and_data(mutate)
    _add_mutate_arguments(mutate)
    options.add_gates(mutate, share="the mutation score")
    options.add_task(mutate)
    options.add_running(mutate)
    options.add_resuming(mutate)
    options.add_output(mutate, "the mutants")

    benchmark = command("benchmark", "measure how well each method finds injected faults")
    options.add_model_and_data(benchmark, presets="mnist, resnet20 or resnet50")
    _add_benchmark_arguments(benchmark)
    options.add_running(benchmark)
    options.add_output(benchmark, "ranks.csv")


def _add_sampling_arguments(
    parser: argparse.ArgumentParser, layers_help: str
) -> Callable[..., object]:
    """Add the options that draw mutants, and return their group's `add_argument`."""
    add = parser.add_argument_group("mutants").add_argument
    add("--count", type=int, metavar="N", help="the number to draw (default: 100)")
    options.add_seed(parser)
    add(
        "--operators",
        **options.NAMES,
        help="GF, WS, NEB, NAI, NS, SCALE (the default is those six), SCALE1, SWAP2, LD, LA or AFR",
    )
    options.add_layers(parser, layers_help)
    return add


def _add_mutate_arguments(parser: argparse.ArgumentParser) -> None:
    add = _add_sampling_arguments(parser, "where to mutate: names, globs or classes")
    add("--ratio", type=float, metavar="X", help="fraction of a layer's units (default: one unit)")
    add("--mutants", type=Path, metavar="FILE", help="reuse the mutants.json of an earlier run")
    add(
        "--max-error-rate",
        type=float,
        metavar="X",
        help="exclude mutants with a higher error rate from the score (default: 0.2)",
    )


def _add_benchmark_arguments(parser: argparse.ArgumentParser) -> None:
    _add_sampling_arguments(parser, "where to mutate; every layer is ranked")(
        "--min-change",
        type=float,
        metavar="X",
        help="keep the mutants that move the accuracy by more (default: 0.001, or 0.1 points)",
    )
    add = parser.add_argument_group("the experiment (a preset has its own defaults)").add_argument
    add_names = functools.partial(add, **options.NAMES)
    add_count = functools.partial(add, type=int, metavar="N")
    add("--data-dir", type=Path, metavar="DIR", help="the presets' data (default: $DNNFL_DATA)")
    add_names("--method", dest="methods", help="the methods to compare (default: all)")
    add_names("--oracle", help="predictions (the original's) or labels (default: both)")
    add_count("--causes", help="add N cases of each real cause, such as pruning")
    add_count("--reestimated", help="add N mutants whose statistics were then estimated again")
    add(
        "--healthy",
        action=argparse.BooleanOptionalAction,
        help="diagnose the original too, on the data and on shifted copies (default: yes)",
    )
    add_count("--limit", help="the maximum number of inputs (default: 1000)")

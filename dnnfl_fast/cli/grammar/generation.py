"""fuzz."""

import argparse
from fractions import Fraction

from dnnfl_fast.cli.grammar import options


def declare_commands(command: options.Command) -> None:
    fuzz = command("fuzz", "find slightly changed images on which the model fails")
    options.add_model_and_data(fuzz)
    add = fuzz.add_argument_group("the search").add_argument
    add("--method", choices=["bet", "deepxplore"], help="(default: bet)")
    options.add_against(fuzz, "seek disagreement with int8, float16, bfloat16 or other models")
    add(
        "--epsilon", type=fraction, metavar="X", help="the most that a pixel moves (default: 8/255)"
    )
    add("--queries", type=int, metavar="N", help="per original (default: 20000; deepxplore: 100)")
    add("--count", type=int, metavar="N", help="originals, spread over DATA (default: 100)")
    add("--seconds", type=float, metavar="X", help="stop after this long, with what was found")
    options.add_seed(fuzz)
    add = fuzz.add_argument_group("with bet").add_argument
    add("--stop-after", type=int, metavar="N", help="leave an original after N wrong labels")
    add("--objective", choices=["published", "boundary"], help="(default: boundary with --against)")
    add = fuzz.add_argument_group("with deepxplore").add_argument
    add("--constraint", choices=["none", "light", "occlusion", "blackout"], help="(default: none)")
    add = fuzz.add_argument_group("findings").add_argument
    add("--keep", type=int, metavar="N", help="the most to keep (default: 10000, or 256 MiB)")
    add("--with-originals", action="store_true", help="write the originals too, as passing tests")
    options.add_gates(fuzz, "errors")
    options.add_running(fuzz)
    options.add_output(fuzz, "the images with their labels.csv", pictures=True)


def fraction(text: str) -> float:
    """A number such as 0.03 or 8/255."""
    try:
        return float(Fraction(text))
    except (ZeroDivisionError, OverflowError) as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a finite number") from error

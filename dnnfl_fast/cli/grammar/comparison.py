"""compare."""

from pathlib import Path

from dnnfl_fast.cli.grammar import options


def declare_commands(command: options.Command) -> None:
    compare = command("compare", "name the implementations that disagree with the others")
    options.add_model_and_data(compare)
    others = compare.add_mutually_exclusive_group(required=True)
    options.add_against(others, "two or more that vote with MODEL")
    others.add_argument(
        "--generated",
        type=Path,
        nargs="+",
        action="extend",
        metavar="DATA",
        help="each generative model's images, to compare with the real DATA by their FID; MODEL "
        "is then the feature network, usually inception_v3",
    )
    add = compare.add_argument_group("with --against").add_argument
    add("--share", type=float, metavar="X", help="a majority has more of the votes (default: 0.5)")
    add("--keep", type=int, metavar="N", help="the most inputs to list (default: 10000)")
    add = compare.add_argument_group("with --generated").add_argument
    add(
        "--threshold", type=float, metavar="X", help="flag a higher FID (default: twice the median)"
    )
    add("--layers", nargs=1, metavar="NAME", help="the layer of features (default: the output)")
    options.add_task(compare)
    options.add_gates(compare, "dissent undecided")
    options.add_running(compare)
    options.add_output(compare, "the tables", pictures=True)

"""The arguments of `dnnfl explain`."""

from dnnfl_fast.cli.grammar import options


def declare_commands(command: options.Command) -> None:
    explain = command("explain", "find predictions that survive a change, but for other reasons")
    options.add_model_and_data(explain)
    add = explain.add_argument
    add(
        "--relations",
        "--oracle",
        **options.NAMES,
        help="rotate, transpose, shrink or brighten (default: rotate, shrink and brighten)",
    )
    add("--steps", type=int, metavar="N", help="of Integrated Gradients (default: 50)")
    add("--min-iou", type=float, metavar="X", help="masks differ below this IoU (default: 0.2)")
    add("--examples", type=int, metavar="N", help="pictures of each kind of pair (default: 6)")
    options.add_gates(explain, "hidden-defects violations inconclusive")
    options.add_running(explain)
    options.add_resuming(explain)
    options.add_output(explain, "pairs.csv", pictures=True)

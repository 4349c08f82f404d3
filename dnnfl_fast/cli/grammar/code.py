"""refactor."""

from pathlib import Path

from dnnfl_fast.cli.grammar import options


def declare_commands(command: options.Command) -> None:
    refactor = command("refactor", "rewrite source code without changing what it does")
    refactor.add_argument("source", type=Path, metavar="SOURCE", help="a Java file, or a folder")
    add = refactor.add_argument_group("refactorings").add_argument
    add("--times", type=int, metavar="K", help="how many for each method (default: 5)")
    add(
        "--operators",
        **options.NAMES,
        help="rename_local, rename_argument, rename_method, rename_api, add_local, add_argument, "
        "add_print, enhance_for, enhance_if or optimize_return (default: all)",
    )
    add(
        "--standalone",
        action="store_true",
        help="no other file calls a file's static or classless methods, so they may change too",
    )
    options.add_seed(refactor)
    add = refactor.add_argument_group("testing a model").add_argument
    add("--model", metavar="FILE.py:FACTORY", help="a classifier with a method encode(sources)")
    add("--weights", type=Path, metavar="FILE", help="a checkpoint for it")
    options.add_allow_pickle(refactor)
    add("--generations", type=int, metavar="N", help="search for variants that kill its mutants")
    options.add_gates(refactor, "unstable")
    options.add_output(refactor, "the variants")

"""demo, layers, throughput and doctor."""

import argparse

from dnnfl_fast.cli.grammar import options


def declare_commands(command: options.Command) -> None:
    options.add_output(
        command("demo", "train a small network, damage it, find the damage, and repair it"),
        "the suspects",
    )
    layers = command("layers", "list the sites, their shapes and the memory that a spectrum takes")
    options.add_model_and_data(layers, optional=True)
    options.add_layers(layers, "list only these: names, globs or classes")
    _add_input_shape(layers)
    options.add_output(layers, "layers.csv")

    throughput = command("throughput", "measure inputs per second by stage, beside torch hooks")
    options.add_model_and_data(throughput, optional=True)
    options.add_layers(throughput)
    _add_input_shape(throughput)
    add = throughput.add_argument_group("measuring").add_argument
    add(
        "--batch-size",
        dest="batch_sizes",
        type=int,
        nargs="+",
        action="extend",
        metavar="N",
        help="(default: 1, 16 and the size that other commands choose)",
    )
    add(
        "--precision",
        dest="precisions",
        choices=options.PRECISION_NAMES,
        **options.NAMES,
        help=f"{', '.join(options.PRECISION_NAMES)} (default: the model's; on a GPU, float16 too)",
    )
    add("--seconds", type=float, metavar="S", help="to time each stage for (default: 1)")
    options.add_execution(add)
    options.add_output(throughput, "throughput.csv")

    doctor = command("doctor", "say which kernels run here, and why")
    doctor.add_argument("--json", action="store_true", help="print one JSON object")


def _add_input_shape(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input-shape",
        type=int,
        nargs="+",
        metavar="N",
        help="of one input, such as 3 32 32 (default: from DATA, or else from the model)",
    )

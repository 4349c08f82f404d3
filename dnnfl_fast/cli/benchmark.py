"""dnnfl benchmark"""

import functools
from argparse import Namespace
from collections.abc import Callable

from dnnfl_fast import evaluation
from dnnfl_fast.cli import inputs, output
from dnnfl_fast.cli.parser import get_given_options
from dnnfl_fast.cli.running import open_run_options
from dnnfl_fast.errors import InputError

_BENCHMARK_ARGUMENTS = (
    "methods oracle count seed operators layers causes reestimated healthy min_change limit"
)
_DATA_ARGUMENTS = "weights labels label_column arrays classes resize crop mean std"


def run(arguments: Namespace) -> int:
    run_benchmark = _bind_benchmark(arguments)
    with open_run_options(arguments, "faults") as options:
        result = run_benchmark(**get_given_options(arguments, _BENCHMARK_ARGUMENTS), **options)
    output.present(result, arguments)
    return 0


def _bind_benchmark(arguments: Namespace) -> Callable[..., evaluation.Benchmark]:
    if arguments.data is not None:
        if arguments.data_dir:
            raise InputError("--data-dir applies only to a preset, not to MODEL DATA")
        return functools.partial(evaluation.benchmark, *inputs.load_model_and_data(arguments))
    if arguments.model not in evaluation.PRESETS:
        presets = ", ".join(evaluation.PRESETS)
        raise InputError(f"{arguments.model!r} requires DATA: it is not a preset ({presets})")
    for name in get_given_options(arguments, _DATA_ARGUMENTS):
        raise InputError(f"--{name.replace('_', '-')} applies only to MODEL DATA, not to a preset")
    return functools.partial(evaluation.benchmark_preset, arguments.model, arguments.data_dir)

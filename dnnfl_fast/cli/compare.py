"""dnnfl compare"""

from argparse import Namespace
from typing import Any

from dnnfl_fast import comparison
from dnnfl_fast.cli import inputs, output
from dnnfl_fast.cli.parser import get_given_options
from dnnfl_fast.cli.running import open_run_options
from dnnfl_fast.errors import InputError
from dnnfl_fast.harness import Options

_OPTIONS_BY_MODE = {"against": "task tolerance share keep", "generated": "threshold layers"}


def run(arguments: Namespace) -> int:
    settings: dict[str, Any] = {}
    for mode, names in _OPTIONS_BY_MODE.items():
        settings |= (mode_settings := get_given_options(arguments, names))
        if mode_settings and not getattr(arguments, mode):
            raise InputError(f"--{min(mode_settings)} is for --{mode}")
    with open_run_options(arguments) as options:
        settings = {name: value for name, value in settings.items() if name not in options}
        result = (_compare_by_vote if arguments.against else _compare_by_fid)(
            arguments, settings, options
        )
    output.present(result, arguments)
    undecided = result.undecided if isinstance(result, comparison.Comparison) else 0
    return output.check_gates(result, arguments, undecided=undecided)


def _compare_by_vote(
    arguments: Namespace, settings: dict[str, Any], options: Options
) -> comparison.Comparison:
    model, data = inputs.load_model_and_data(arguments)
    voters = inputs.load_voters(model, arguments, arguments.against)
    return comparison.compare(voters, data, **settings, **options)


def _compare_by_fid(
    arguments: Namespace, settings: dict[str, Any], options: Options
) -> comparison.GeneratorComparison:
    generated = {str(path): inputs.describe_data(arguments, path) for path in arguments.generated}
    real, network = inputs.describe_data(arguments), None
    if arguments.model != "inception_v3" or arguments.weights or arguments.layers:
        network = inputs.load_model_quietly(
            arguments.model, arguments.weights, arguments.allow_pickle
        )
    return comparison.compare_generators(generated, real, features=network, **settings, **options)

"""dnnfl coverage"""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

from dnnfl_fast import adequacy
from dnnfl_fast.adequacy.criteria import parse_criterion
from dnnfl_fast.cli import inputs, output
from dnnfl_fast.cli.resuming import run_resumable
from dnnfl_fast.errors import InputError
from dnnfl_fast.harness import Options


def run(arguments: Namespace) -> int:
    criteria = arguments.criteria and [parse_criterion(text) for text in arguments.criteria]
    earlier = [adequacy.Coverage.load(path) for path in arguments.add or ()]
    analyze = bind_arguments(adequacy.coverage, arguments, criteria=criteria, earlier=earlier)
    if (result := run_resumable(arguments, analyze)) is None:
        return 0
    return output.check_gates(
        result, arguments, {name: result[name].share for name in result.growth}
    )


def bind_arguments[Result](
    function: Callable[..., Result], arguments: Namespace, **keywords: Any
) -> Callable[[Options], Result]:
    """Load the model and data for `coverage` or `prioritize`, leaving only the run's options."""
    if arguments.train_arrays and not arguments.train:
        raise InputError("--train-arrays needs --train, the .npz file that has them")
    train = arguments.train and inputs.describe_data(
        arguments, arguments.train, arguments.train_arrays
    )
    train = adequacy.Profile.load(arguments.profile) if arguments.profile else train
    model, data = inputs.load_model_and_data(arguments)
    keywords |= {"train": train, "unit": arguments.unit, "layers": arguments.layers}
    return lambda options: function(model, data, **keywords, **options)

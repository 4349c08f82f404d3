"""dnnfl localize"""

from argparse import Namespace

from torch import nn

from dnnfl_fast.api import localize
from dnnfl_fast.cli import inputs, output
from dnnfl_fast.cli.parser import get_given_options
from dnnfl_fast.cli.resuming import run_resumable
from dnnfl_fast.cli.running import get_rank
from dnnfl_fast.errors import InputError
from dnnfl_fast.models.preprocessing import require_same_inputs
from dnnfl_fast.oracles import Oracle
from dnnfl_fast.oracles.majority import Majority

_SETTINGS = "method unit threshold exponent negatives top layers"
_DIAGNOSES = {"localized", "anomalous", "inputs", "labels"}


def run(arguments: Namespace) -> int:
    is_diagnosis = arguments.method == "auto" and arguments.unit != "element"
    if not is_diagnosis and (unreachable := _DIAGNOSES.intersection(arguments.fail_on)):
        raise InputError(f"--fail-on {min(unreachable)} needs --method auto, on channels or layers")
    model, data = inputs.load_model_and_data(arguments)
    oracle, reference = _create_oracles(model, arguments), inputs.load_reference(arguments)
    settings = get_given_options(arguments, _SETTINGS)
    settings.update(oracle=oracle, reference=reference)
    pictures = bool(arguments.out) and get_rank() == 0 and not arguments.no_pictures
    result = run_resumable(
        arguments,
        lambda options: localize(model, data, pictures=pictures, **settings, **options),
        rows=arguments.top,
    )
    if result is None:
        return 0
    # A run with NaN is excluded from the counts, but fails this gate.
    failures, nonfinite = result.failed + result.spectrum.excluded, len(result.spectrum.nonfinite)
    return output.check_gates(result, arguments, failures=failures, nonfinite=nonfinite)


def _create_oracles(model: nn.Module, arguments: Namespace) -> list[str | Oracle] | None:
    names = [name for name in arguments.oracle or () if name != "majority"]
    if arguments.against:
        voters = inputs.load_voters(model, arguments, arguments.against)
        for name, voter in voters.items():
            require_same_inputs(model, voter, name)
        return [Majority(voters), *names]
    if "majority" in (arguments.oracle or ()):
        raise InputError("--oracle majority needs --against, the models that vote")
    return names or None

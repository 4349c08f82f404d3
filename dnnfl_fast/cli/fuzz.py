"""dnnfl fuzz"""

from argparse import Namespace
from typing import Any

from torch import nn

from dnnfl_fast import generate
from dnnfl_fast.cli import inputs, output
from dnnfl_fast.cli.parser import get_given_options
from dnnfl_fast.cli.running import open_run_options
from dnnfl_fast.errors import InputError
from dnnfl_fast.generate.versions import VERSIONS
from dnnfl_fast.report.generation_files import require_no_findings

_SETTINGS = (
    "method epsilon queries count seconds seed stop_after objective constraint keep with_originals"
)


def run(arguments: Namespace) -> int:
    if arguments.out:
        require_no_findings(arguments.out)
        if arguments.out.resolve().is_relative_to(arguments.data.resolve()):
            raise InputError("--out lies within DATA, so the findings would be read as data")
    elif arguments.with_originals:
        raise InputError("--with-originals needs --out")
    settings = get_given_options(arguments, _SETTINGS)
    model, data = inputs.load_model_and_data(arguments)
    against = _load_other_models(model, arguments)
    with open_run_options(arguments, "queries") as options:
        result = generate.fuzz(model, data, against=against, **settings, **options)
    output.present(result, arguments)
    if "interrupted" in result.notes:
        raise KeyboardInterrupt
    # The gate also fails if every input is misclassified, since nothing is searched then.
    return output.check_gates(result, arguments, errors=len(result) or not result.searched)


def _load_other_models(model: nn.Module, arguments: Namespace) -> dict[str, Any]:
    entries = arguments.against or []
    others = [entry for entry in entries if entry not in VERSIONS]
    loaded = inputs.load_voters(model, arguments, others)
    return {entry: loaded.get(entry, entry) for entry in entries}

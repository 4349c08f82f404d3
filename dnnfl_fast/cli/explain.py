"""dnnfl explain"""

from argparse import Namespace

from dnnfl_fast.cli import inputs, output
from dnnfl_fast.cli.parser import get_given_options
from dnnfl_fast.cli.resuming import run_resumable
from dnnfl_fast.explanations import explain


def run(arguments: Namespace) -> int:
    keywords = get_given_options(arguments, "relations steps min_iou examples")
    model, data = inputs.load_model_and_data(arguments)
    result = run_resumable(arguments, lambda options: explain(model, data, **keywords, **options))
    return (
        0
        if result is None
        else output.check_gates(result, arguments, violations=result.total.violated)
    )

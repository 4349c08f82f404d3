"""dnnfl throughput"""

from argparse import Namespace

from dnnfl_fast.cli import inputs, output
from dnnfl_fast.cli.parser import get_given_options
from dnnfl_fast.report.terminal import show_progress_bar
from dnnfl_fast.timing import throughput


def run(arguments: Namespace) -> int:
    data = inputs.describe_optional_data(arguments)
    output.prepare_output(arguments)
    model = inputs.load_model_quietly(arguments.model, arguments.weights, arguments.allow_pickle)
    names = "batch_sizes precisions input_shape seconds layers workers exact"
    options = get_given_options(arguments, names)
    with show_progress_bar("measurements") as progress, inputs.redirect_stdout_to_stderr():
        result = throughput(model, data, device=arguments.device, progress=progress, **options)
    output.present(result, arguments)
    return 0

"""dnnfl layers"""

from argparse import Namespace

from dnnfl_fast.cli import inputs, output
from dnnfl_fast.harness.inventory import layers


def run(arguments: Namespace) -> int:
    data = inputs.describe_optional_data(arguments)
    output.prepare_output(arguments)
    model = inputs.load_model_quietly(arguments.model, arguments.weights, arguments.allow_pickle)
    with inputs.redirect_stdout_to_stderr():
        result = layers(model, data, input_shape=arguments.input_shape, layers=arguments.layers)
    output.present(result, arguments)
    return 0

"""dnnfl mutate"""

from argparse import Namespace

from dnnfl_fast import mutation
from dnnfl_fast.cli import inputs, output
from dnnfl_fast.cli.parser import get_given_options
from dnnfl_fast.cli.resuming import run_resumable


def run(arguments: Namespace) -> int:
    own_options = get_given_options(arguments, "count seed operators ratio layers max_error_rate")
    mutants = mutation.load(arguments.mutants) if arguments.mutants else None
    model, data = inputs.load_model_and_data(arguments)
    result = run_resumable(
        arguments, lambda options: mutation.assess(model, data, mutants, **own_options, **options)
    )
    if result is None:
        return 0
    return output.check_gates(
        result, arguments, {"the mutation score": result.scores.mutation_score}
    )

"""dnnfl prioritize"""

from argparse import Namespace

from dnnfl_fast import adequacy, mutation
from dnnfl_fast.adequacy import rankers
from dnnfl_fast.cli import output
from dnnfl_fast.cli.coverage import bind_arguments
from dnnfl_fast.cli.parser import get_given_options
from dnnfl_fast.cli.resuming import run_resumable
from dnnfl_fast.errors import require_count


def run(arguments: Namespace) -> int:
    require_count("--top", arguments.top)
    keywords = get_given_options(arguments, "count seed")
    keywords["method"] = [
        rankers.parse_method(name).name for name in arguments.method or ["deepgini"]
    ]
    keywords["mutants"] = mutation.load(arguments.mutants) if arguments.mutants else None
    analyze = bind_arguments(adequacy.prioritize, arguments, **keywords)
    result = run_resumable(arguments, analyze, rows=arguments.top)
    return 0 if result is None else output.check_gates(result, arguments)

"""Running a model over its data under its oracles: on any device, resumably, in many processes."""

from dnnfl_fast.harness.harness import Harness, open_harness
from dnnfl_fast.harness.loop import accumulate, map_batches
from dnnfl_fast.harness.records import INDICES, RecordTable
from dnnfl_fast.harness.settings import Options, disable_oracles, refuse_options
from dnnfl_fast.harness.state import Mergeable, State

__all__ = [
    "INDICES",
    "Harness",
    "Mergeable",
    "Options",
    "RecordTable",
    "State",
    "accumulate",
    "disable_oracles",
    "map_batches",
    "open_harness",
    "refuse_options",
]

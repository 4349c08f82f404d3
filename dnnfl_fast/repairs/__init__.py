"""Changing only the suspects' weights, and measuring the gain on held-out inputs."""

from dnnfl_fast.repairs.procedure import Repairer
from dnnfl_fast.repairs.result import RemedyOutcome, Repair, validate_checkpoint_path
from dnnfl_fast.repairs.targets import Location, Suspects

__all__ = [
    "Location",
    "RemedyOutcome",
    "Repair",
    "Repairer",
    "Suspects",
    "validate_checkpoint_path",
]

"""Oracles decide whether a test passes, from labels, other models, relations or a function."""

from dnnfl_fast.oracles.base import NullOracle, Oracle, OracleContext
from dnnfl_fast.oracles.choose import Oracles, create_oracles
from dnnfl_fast.oracles.hidden import HiddenDefects
from dnnfl_fast.oracles.majority import Majority
from dnnfl_fast.oracles.reference import Reference
from dnnfl_fast.oracles.relations import RELATIONS, Relation
from dnnfl_fast.oracles.single_model import Labels, validate_failure_flags

__all__ = [
    "RELATIONS",
    "HiddenDefects",
    "Labels",
    "Majority",
    "NullOracle",
    "Oracle",
    "OracleContext",
    "Oracles",
    "Reference",
    "Relation",
    "create_oracles",
    "validate_failure_flags",
]

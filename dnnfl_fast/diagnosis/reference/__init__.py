"""Finding the weights and operations in which a model differs from its reference."""

from dnnfl_fast.diagnosis.reference.comparison import compare_with_reference

__all__ = ["compare_with_reference"]

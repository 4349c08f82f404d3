"""Loading models and their preprocessing, and borrowing them for a run."""

from dnnfl_fast.graph.tracing import trace
from dnnfl_fast.models.borrow import borrowed, get_device_and_dtype, requires_cpu, unwrap_model
from dnnfl_fast.models.preprocessing import choose_recipe
from dnnfl_fast.models.zoo import load_model

__all__ = [
    "borrowed",
    "choose_recipe",
    "get_device_and_dtype",
    "load_model",
    "requires_cpu",
    "trace",
    "unwrap_model",
]

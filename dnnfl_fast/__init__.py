"""Fault localization for PyTorch models, at the speed of inference."""

import lazy_loader

__version__ = "0.1.0"
# The public names stand in __init__.pyi. They load on first use, so `dnnfl --help` needs no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

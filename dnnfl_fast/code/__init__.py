"""Testing models of source code with refactorings of Java. Needs the `java` extra."""

import lazy_loader

# The public names load lazily from __init__.pyi, so that refactoring does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

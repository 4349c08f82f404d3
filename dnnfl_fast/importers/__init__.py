"""Exported models as torch modules: ONNX files, .pt2 files and ATen graphs.

The modules for ONNX import their libraries, so they are imported only on the path that needs them.
"""

from dnnfl_fast.importers.loading import import_model, is_exported, is_model_file, load_model_file
from dnnfl_fast.importers.module import ImportedModel

__all__ = ["ImportedModel", "import_model", "is_exported", "is_model_file", "load_model_file"]

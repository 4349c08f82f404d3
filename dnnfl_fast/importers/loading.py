"""Choosing the importer for a file or an exported program."""

import contextlib
import importlib.util
import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from dnnfl_fast.errors import InputError
from dnnfl_fast.importers.module import ImportedModel

_ONNX_PACKAGES = ("onnx", "onnx_ir", "onnxruntime")
_CONFIG_KEYS = ("id2label", "max_position_embeddings", "pad_token_id")


def is_model_file(name: str) -> bool:
    """Whether `name` has the suffix of a file that `load_model_file` reads."""
    return Path(name).suffix.lower() in (".onnx", ".pt2")


def load_model_file(path: Path, allow_pickle: bool = False) -> ImportedModel:
    """Load an .onnx or .pt2 file.

    Args:
        path: The file. A transformers configuration and tokenizer in its directory are used too.
        allow_pickle: Whether a .pt2 file may run code, through `torch.export.load`.
    """
    if not path.is_file():
        raise InputError(f"no such model file: {path}")
    model: ImportedModel
    if path.suffix.lower() == ".pt2":
        from dnnfl_fast.importers.pt2_archive import load_pt2

        model = load_pt2(path, allow_pickle)
    else:
        if not all(map(importlib.util.find_spec, _ONNX_PACKAGES)):
            raise InputError(f'{path} requires the onnx extra: pip install "dnnfl-fast[onnx]"')
        from dnnfl_fast.importers.onnx_model import load_onnx

        model = load_onnx(path)
    if vars(config := _read_config(path.parent)):
        model.config = config
    return model


def is_exported(model: object) -> bool:
    """Whether `model` is an `ExportedProgram`, or a graph of ATen operators as PT2E returns."""
    if isinstance(model, torch.fx.GraphModule):
        return any(isinstance(node.target, torch._ops.OpOverload) for node in model.graph.nodes)
    return isinstance(model, torch.export.ExportedProgram)


def import_model(model: Any) -> ImportedModel:
    """Convert a model for which `is_exported` holds. The result shares its tensors."""
    from dnnfl_fast.importers.fx_model import AtenModel

    return AtenModel(model.module() if isinstance(model, torch.export.ExportedProgram) else model)


def _read_config(directory: Path) -> SimpleNamespace:
    """The fields of a transformers `config` that supply class names and the tokenizer."""
    fields = {}
    with contextlib.suppress(OSError, ValueError):  # It may belong to another program.
        content = json.loads((directory / "config.json").read_bytes())
        if isinstance(content, dict) and "model_type" in content:
            fields = {key: content[key] for key in _CONFIG_KEYS if key in content}
    if (directory / "tokenizer_config.json").is_file():
        fields["name_or_path"] = str(directory.absolute())
    return SimpleNamespace(**fields)

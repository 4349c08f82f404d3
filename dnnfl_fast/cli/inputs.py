"""Load the models and describe the data that the parsed arguments name."""

import contextlib
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from dnnfl_fast.data import ArrayFile, ImageFolder, TextFile
from dnnfl_fast.data.opening import wrap_path
from dnnfl_fast.data.text import read_lines
from dnnfl_fast.errors import InputError
from dnnfl_fast.models import load_model
from dnnfl_fast.models.tokenization import require_same_tokenizer

type DataSpec = ImageFolder | ArrayFile | TextFile


def load_model_and_data(arguments: Namespace) -> tuple[nn.Module, DataSpec]:
    data_spec = describe_data(arguments)
    return load_model_quietly(arguments.model, arguments.weights, arguments.allow_pickle), data_spec


def describe_optional_data(arguments: Namespace) -> DataSpec | None:
    if not arguments.data and (arguments.resize or arguments.crop):
        raise InputError("--resize and --crop are for DATA; without it, give --input-shape")
    return describe_data(arguments) if arguments.data else None


def describe_data(
    arguments: Namespace, path: Path | None = None, arrays: Sequence[str] | None = None
) -> DataSpec:
    """Describe DATA, or another `path` with the same preprocessing and classes."""
    is_main_data = path is None
    path = path or arguments.data
    if not path.exists():
        raise InputError(f"no such file or directory: {path}")
    overrides = {
        "size": arguments.crop if arguments.resize is None else arguments.resize,
        "crop": arguments.resize if arguments.crop is None else arguments.crop,
        "mean": arguments.mean and tuple(arguments.mean),
        "std": arguments.std and tuple(arguments.std),
    }
    recipe = {name: value for name, value in overrides.items() if value is not None}
    classes = None if arguments.classes is None else read_lines(arguments.classes)
    table_options = arguments.labels, arguments.label_column, arguments.arrays
    labels, column, arrays = table_options if is_main_data else (None, None, arrays)
    default_spec = wrap_path(path)
    if isinstance(default_spec, TextFile):
        if recipe or labels or arrays:
            raise InputError(f"{path} holds text, so --labels and image options do not apply")
        return TextFile(path, arguments.text_column, arguments.label_column, classes)
    if arguments.text_column:
        raise InputError(f"--text-column requires a table as DATA, got {path}")
    if isinstance(default_spec, ArrayFile):
        if labels or column:
            raise InputError(
                "--labels and its column are for a directory; an .npz file holds its own"
            )
        return ArrayFile(path, recipe, classes, arrays)
    if arrays:
        raise InputError(f"arrays are named in an .npz file, not in {path}")
    return ImageFolder(path, recipe, classes, labels, column)


def load_reference(arguments: Namespace) -> nn.Module | None:
    if not (arguments.reference or arguments.reference_weights):
        return None
    name = arguments.reference or arguments.model
    return load_model_quietly(name, arguments.reference_weights, arguments.allow_pickle)


def load_voters(
    model: nn.Module, arguments: Namespace, entries: Sequence[str]
) -> dict[str, nn.Module]:
    """Return `model` and the models that `entries` name, by their command-line spelling."""
    model_name = arguments.model + (f"={arguments.weights}" if arguments.weights else "")
    models = {model_name: model}
    for entry in entries:
        if entry in models:
            raise InputError(f"{entry} is given twice, so it would vote twice")
        if entry.endswith(".py"):
            raise InputError(f"name the function that builds the model: {entry}:FACTORY")
        name, _, weights = entry.partition("=")
        if Path(entry).is_file():
            name, weights = arguments.model, entry
        models[entry] = load_model_quietly(
            name, Path(weights) if weights else None, arguments.allow_pickle
        )
        if isinstance(wrap_path(arguments.data), TextFile):
            require_same_tokenizer(model, models[entry], entry)
    return models


def load_model_quietly(name: str, weights: Path | None, allow_pickle: bool = False) -> nn.Module:
    with redirect_stdout_to_stderr():
        return load_model(name, weights, allow_pickle=allow_pickle)


def redirect_stdout_to_stderr() -> contextlib.AbstractContextManager[object]:
    """Send what the user's code prints to standard error; standard output is for the result."""
    return contextlib.redirect_stdout(sys.stderr)

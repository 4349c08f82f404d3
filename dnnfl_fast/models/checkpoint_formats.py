"""Deserialization of checkpoint files: safetensors, `torch.save` and sharded checkpoints."""

import argparse
import datetime
import json
import pathlib
import pickle
import re
import tarfile
import types
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from dnnfl_fast.errors import InputError, is_out_of_memory
from dnnfl_fast.files import PathLike

_INDEX_SUFFIX = ".index.json"
# The names that `save_pretrained` writes, in the order in which transformers looks them up.
_PRETRAINED_FILE_NAMES = [
    name + suffix
    for name in ("model.safetensors", "pytorch_model.bin")
    for suffix in ("", _INDEX_SUFFIX)
]
_HEADER_SIZE = 512
_LEGACY_MAGIC_NUMBER = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_ALLOW_PICKLE_HINT = "pass --allow-pickle (allow_pickle=True) if you trust the file"
# Data types that training scripts save beside the weights. A pair gives the pickled name, which
# depends on the platform and on the Python and NumPy versions that wrote the file.
_SAFE_GLOBALS: list[Any] = [
    *(bytes, frozenset, range, slice),
    *(argparse.Namespace, types.SimpleNamespace),
    *(datetime.date, datetime.datetime, datetime.timedelta, datetime.timezone),
    *(
        (getattr(pathlib, f"Pure{platform}Path"), f"{module}.{prefix}{platform}Path")
        for module in ("pathlib", "pathlib._local")
        for prefix in ("", "Pure")
        for platform in ("Posix", "Windows")
    ),
    torch.torch_version.TorchVersion,
    *(np.ndarray, np.dtype),
    *{type(np.dtype(code)) for code in np.typecodes["All"]},
    *(
        (constructor, f"numpy.{package}.multiarray.{constructor.__name__}")
        for constructor in (np.float64().__reduce__()[0], np.empty(0).__reduce__()[0])
        for package in ("core", "_core")
        if callable(constructor)
    ),
]


def read_checkpoint(path: PathLike, allow_pickle: bool = False) -> Any:
    """Deserialize a checkpoint onto the CPU.

    Args:
        path: A safetensors or `torch.save` file, the index of a sharded checkpoint, or a directory
            that `save_pretrained` wrote.
        allow_pickle: Whether to unpickle arbitrary objects, which runs code from the file.

    Returns:
        The saved object; for a sharded checkpoint, the union of the shards' state dicts.
    """
    path = Path(path)
    if path.is_dir():
        path = _find_pretrained_file(path)
    try:
        if path.name.endswith(_INDEX_SUFFIX):
            return _read_shards(path, allow_pickle)
        return _read_file(path, allow_pickle)
    except OSError as error:
        raise InputError(
            f"cannot read {error.filename or path}: {error.strerror or error}"
        ) from error


def read_id2label(path: PathLike) -> dict[int, str]:
    """Read the class names that `save_pretrained` wrote beside a checkpoint.

    Args:
        path: A checkpoint that `read_checkpoint` accepts.

    Returns:
        `id2label` of its config.json; empty if `save_pretrained` did not write the checkpoint.
    """
    path = Path(path)
    config_path = (path.parent if path.name in _PRETRAINED_FILE_NAMES else path) / "config.json"
    if not config_path.is_file():
        return {}
    try:
        id2label = json.loads(config_path.read_bytes()).get("id2label") or {}
        return {int(index): name for index, name in id2label.items()}
    except (OSError, ValueError, AttributeError) as error:
        raise InputError(f"cannot read id2label from {config_path}: {error}") from error


def _find_pretrained_file(directory: Path) -> Path:
    for name in _PRETRAINED_FILE_NAMES:
        if (directory / name).is_file():
            return directory / name
    raise InputError(
        f"{directory} is a directory without any of {', '.join(_PRETRAINED_FILE_NAMES)}: "
        "pass the path of the checkpoint file"
    )


def _read_shards(index_path: Path, allow_pickle: bool) -> dict[str, Any]:
    try:
        weight_map = json.loads(index_path.read_bytes())["weight_map"]
        shard_paths = {key: index_path.parent / name for key, name in weight_map.items()}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"{index_path} is not a shard index: expected JSON with a 'weight_map' of file names"
        ) from error
    shards = {path: _read_file(path, allow_pickle) for path in sorted(set(shard_paths.values()))}
    for key, path in shard_paths.items():
        if not isinstance(shards[path], dict) or key not in shards[path]:
            raise InputError(f"{path} lacks the key {key}, which {index_path.name} assigns to it")
    return {key: shards[path][key] for key, path in shard_paths.items()}


def _read_file(path: Path, allow_pickle: bool) -> Any:
    """The header selects the format, since `torch.save` accepts any file name."""
    with path.open("rb") as file:
        header = file.read(_HEADER_SIZE)
        file.seek(0)
        try:
            if _is_safetensors(header):
                return safetensors.torch.load_file(path)
            # On exit, `safe_globals` unregisters its entries even if the caller registered them.
            registered = torch.serialization.get_safe_globals()
            unregistered = [entry for entry in _SAFE_GLOBALS if entry not in registered]
            with torch.serialization.safe_globals(unregistered), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected pickle protocol")
                return torch.load(file, "cpu", weights_only=not allow_pickle, mmap=False)
        except Exception as error:  # Unpickling can raise any exception type.
            if is_out_of_memory(error):
                raise
            raise InputError(f"{path} {_describe_error(path, header, error)}") from error


def _is_safetensors(header: bytes) -> bool:
    """The format begins with a 64-bit length, then a JSON object."""
    return header[4:9] == b"\0\0\0\0{"


def _describe_error(path: Path, header: bytes, error: Exception) -> str:
    """Return the cause of `error` as the predicate of a sentence whose subject is `path`."""
    reason = str(error).partition("\n")[0] or type(error).__name__
    is_refused = isinstance(error, pickle.UnpicklingError) and "weights_only" in str(error)
    if _is_safetensors(header):
        return f"is not a readable checkpoint (safetensors: {reason})"
    if header.startswith(b"PK\3\4"):
        try:
            with zipfile.ZipFile(path) as archive:
                records = {name.partition("/")[2]: name for name in archive.namelist()}
                if "constants.pkl" in records or "archive_format" in records:
                    kind = "TorchScript" if "constants.pkl" in records else "a torch.export program"
                    return f"is {kind}, which hides its layers: save the model's state_dict()"
                if "data.pkl" not in records:
                    return "is not a readable checkpoint (torch.save did not write this archive)"
                with archive.open(records["data.pkl"]) as record:
                    pickle_header = record.read(2)
        except zipfile.BadZipFile:
            return "is not a readable checkpoint (the zip archive is truncated or damaged)"
        if is_refused:
            return _describe_refusal(pickle_header, error)
    # The oldest format is a tar archive.
    elif _LEGACY_MAGIC_NUMBER in header[:32] or (
        header[257:262] == b"ustar" and _is_legacy_tar(path)
    ):
        if is_refused or "weights_only" in reason:
            return (
                "is in the format before torch 1.6, which torch loads only as a pickle that can "
                f"run code: {_ALLOW_PICKLE_HINT}"
            )
    elif header.startswith(b"version https://git-lfs"):
        return "is not a readable checkpoint (it is a Git LFS pointer: run git lfs pull)"
    else:
        return "is not a readable checkpoint (expected a safetensors file or one from torch.save)"
    if isinstance(error, ImportError | AttributeError):
        return f"holds an object whose class Python cannot import: {reason}"
    return f"is not a readable checkpoint ({reason})"


def _is_legacy_tar(path: Path) -> bool:
    try:
        with tarfile.open(path) as archive:
            return {"pickle", "storages", "tensors"} <= set(archive.getnames())
    except tarfile.TarError:
        return False


def _describe_refusal(pickle_header: bytes, error: Exception) -> str:
    """Return why `weights_only=True` rejected the pickle that begins with `pickle_header`."""
    if match := re.search(r"GLOBAL ([\w.]+)|but got <class '([\w.]+)'>", str(error)):
        return (
            f"holds Python objects ({match[1] or match[2]}) whose loading would run code: save the "
            f"model's state_dict() instead, or {_ALLOW_PICKLE_HINT}"
        )
    if pickle_header[:1] == pickle.PROTO and pickle_header[1] > 2:
        return (
            f"uses pickle protocol {pickle_header[1]}, which torch loads only as a pickle that can "
            f"run code: save it with pickle_protocol=2, or {_ALLOW_PICKLE_HINT}"
        )
    return f"holds a pickle instruction that torch's safe loader rejects: {_ALLOW_PICKLE_HINT}"

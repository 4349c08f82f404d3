"""The file format of accumulators and profiles: safetensors, with a JSON header and a checksum."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from dnnfl_fast.errors import InputError
from dnnfl_fast.files import PathLike, write_atomically
from dnnfl_fast.fingerprint import fingerprint

FORMAT = "dnnfl-fast"
VERSION = 2
"""Version 2 added a spectrum's groups, thresholds by layer and totals by position. A file that has
none of them is written as version 1."""


def write(path: PathLike, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Write `header` and `tensors` atomically. int64 is stored in the narrowest type that fits.

    The file's version is `header["version"]`, or 1.
    """
    stored = {name: _narrow_integers(tensors[name]).cpu().contiguous() for name in sorted(tensors)}
    text = json.dumps(header)
    metadata = {
        "format": FORMAT,
        "version": str(header.get("version", 1)),
        "header": text,
        "checksum": fingerprint(text, stored),
    }
    write_atomically(path, safetensors.torch.save(stored, metadata))


def read(path: PathLike, kind: str | None = None) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Integers may come back in a narrower type. `kind` refuses other kinds and checkpoints."""
    description = f"{kind or 'spectrum'} file"
    if not Path(path).is_file():
        raise InputError(f"no such {description}: {path}")
    try:
        # The mmap backend opens `path` twice, and a running process may replace it in between.
        with safetensors.safe_open(path, "pt", backend="pread") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise InputError(f"{path} is a safetensors file, but not a {description}")
            if metadata.get("version") not in {str(each + 1) for each in range(VERSION)}:
                raise InputError(
                    f"{path} has format version {metadata.get('version')}, and this release reads "
                    f"up to version {VERSION}: upgrade dnnfl-fast"
                )
            tensors = {name: file.get_tensor(name) for name in sorted(file.keys())}
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is damaged, or is not a {description} ({error})") from error
    if metadata.get("checksum") != fingerprint(metadata.get("header"), tensors):
        raise InputError(f"{path} is damaged: its checksum does not match")
    header = json.loads(metadata["header"])
    if str(header.get("version", 1)) != metadata["version"]:
        raise InputError(f"{path} is damaged: its header has another format version")
    if kind and "progress" in header:
        raise InputError(
            f"{path} is the checkpoint of an unfinished run, after {header['progress']['done']:,} "
            "inputs: finish the run with --resume (in Python, resume=True)"
        )
    if kind and header["kind"] != kind:
        raise InputError(f"{path} holds {header['kind']!r}, not {kind!r}")
    return header, tensors


def _narrow_integers(tensor: Tensor) -> Tensor:
    """Return a copy; for int64, in the narrowest signed type that holds it."""
    if tensor.dtype == torch.int64 and tensor.numel():
        minimum, maximum = map(int, tensor.aminmax())
        for dtype in (torch.int16, torch.int32):
            if torch.iinfo(dtype).min <= minimum and maximum <= torch.iinfo(dtype).max:
                return tensor.to(dtype)
    return tensor.clone()

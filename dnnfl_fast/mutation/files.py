"""Lists of mutants as JSON."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dnnfl_fast.errors import InputError
from dnnfl_fast.files import PathLike, write_atomically
from dnnfl_fast.mutation.mutant import Mutant
from dnnfl_fast.mutation.prediction import require_mutants
from dnnfl_fast.mutation.recurrent import RecurrentMutant


def save(mutants: Sequence[Mutant], path: PathLike) -> None:
    """Write mutants as a JSON list, one per line.

    Args:
        mutants: Model-level or recurrent mutants.
        path: The file, which is replaced atomically.
    """
    require_mutants(mutants)
    lines = ",\n".join(json.dumps(mutant.to_dict()) for mutant in mutants)
    write_atomically(path, f"[\n{lines}\n]\n".encode())


def load(path: PathLike) -> list[Mutant]:
    """Read a file that `save` wrote.

    Args:
        path: The JSON file.

    Returns:
        The mutants, in their saved order.
    """
    try:
        records = json.loads(Path(path).read_bytes())
        if not isinstance(records, list):
            raise InputError("expected a list of mutants")
        return [_get_mutant_class(record).from_dict(record) for record in records]
    except (ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def _get_mutant_class(record: Any) -> type[Mutant]:
    return RecurrentMutant if isinstance(record, dict) and "part" in record else Mutant

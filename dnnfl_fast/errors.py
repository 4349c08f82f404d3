"""The errors that the package raises on purpose."""

import difflib
import numbers
from collections.abc import Iterable


class DnnflError(Exception):
    """An error that the user can correct. The command prints it as one line."""


class InputError(DnnflError, ValueError):
    """An argument, model or file cannot be used as given."""


class ModelError(InputError, RuntimeError):
    """The user's model raised an error on its inputs."""


class BackendError(DnnflError, RuntimeError):
    """No kernel back end can serve the request."""


def make_unknown_name_error(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the nearest ones."""
    names = list(known)
    near = difflib.get_close_matches(str(name), names)
    hint = f"did you mean {', '.join(near)}?" if near else f"they begin {', '.join(names[:5])}"
    if len(names) <= 10:
        hint = f"{f'did you mean {near[0]}? Or ' if near else ''}choose from {', '.join(names)}"
    return InputError(f"unknown {kind} {name!r}; {hint}")


def require_count(name: str, value: object, least: int = 1) -> None:
    """Refuse anything but a whole number of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise InputError(f"{name} must be a whole number of at least {least}, got {value!r}")


def require_share(name: str, value: object) -> None:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise InputError(f"{name} must be a number from 0 to 1, got {value!r}")


def is_out_of_memory(error: Exception) -> bool:
    """Only torch's GPU allocator has an exception of its own."""
    signs = ("can't allocate memory", "out of memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED")
    return type(error).__name__.endswith("MemoryError") or any(s in str(error) for s in signs)

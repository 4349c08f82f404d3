"""K-time mutation of Java source (Pour et al., ICST 2021)."""

import contextlib
import gc
import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dnnfl_fast.code import loops, signatures, statements
from dnnfl_fast.code.scopes import JavaFile, JavaMethod
from dnnfl_fast.code.syntax import Splice, parse_java, require_java
from dnnfl_fast.errors import InputError, make_unknown_name_error, require_count

OPERATORS: dict[str, Callable[[JavaMethod], list[Splice]]] = {
    operator.__name__: operator
    for operator in (
        signatures.rename_local,
        signatures.rename_argument,
        signatures.rename_method,
        signatures.rename_api,
        statements.add_local,
        signatures.add_argument,
        statements.add_print,
        loops.enhance_for,
        statements.enhance_if,
        statements.optimize_return,
    )
}
"""Each returns the splices for one method, or none if it cannot prove any change safe."""

Operators = str | Sequence[str] | None

# The compiler ends a comment or a literal at these, and the parser does not.
_HIDES_CODE = re.compile(r"(?<!\\)(?:\\\\)*\\u+00(?:0[ad]|2[2af]|5c)|\r(?!\n)", re.IGNORECASE)


class RefactoringStep(NamedTuple):
    method: str
    """The method's name before this call of the refactorer."""
    operator: str


@dataclass(frozen=True)
class Variant:
    source: str
    steps: tuple[RefactoringStep, ...] = ()
    """The refactorings that made it, in order."""


def refactor(
    source: str,
    times: int = 5,
    seed: int = 0,
    operators: Operators = None,
    standalone: bool = False,
) -> str:
    """Java source that behaves the same, after `times` random refactorings of each method.

    Args:
        source: A file's text, or methods without their class.
        times: The number of refactorings per method.
        seed: The seed of the random choices.
        operators: The names in `OPERATORS` to choose from; all by default.
        standalone: Whether no other code calls the static and classless methods. If so, they may
            get a new name or parameter, as private methods always may.

    Returns:
        The refactored source.

    Raises:
        InputError: If `source` does not parse. The message gives the line.
    """
    return Refactorer(seed, operators, standalone)(Variant(source), times).source


def require_refactorable(source: str) -> None:
    """Raise InputError, with the line, if the source does not parse or may hide code."""
    require_java(source)
    if match := _HIDES_CODE.search(source):
        line = source.count("\n", 0, match.end()) + 1
        description = (
            "a lone carriage return" if match[0] == "\r" else match[0][match[0].rindex("\\") :]
        )
        raise InputError(f"line {line}: {description} can hide code from the parser")


@contextlib.contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """A `SyntaxTree` frees its nodes itself. Scanning them for cycles would triple the time."""
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        yield


class Refactorer:
    """Refactors sources. Each variant depends only on the seed and its own source."""

    def __init__(self, seed: int, operators: Operators, standalone: bool) -> None:
        require_count("seed", seed, least=0)
        names = list(OPERATORS) if operators is None else operators
        names = [names] if isinstance(names, str) else names
        if not isinstance(names, list | tuple) or not names:
            raise InputError(f"operators must be one or more names, got {operators!r}")
        for name in names:
            if not isinstance(name, str) or name not in OPERATORS:
                raise make_unknown_name_error("refactoring", name, OPERATORS)
        self._seed = int(seed)
        self._names = list(dict.fromkeys(names))
        self._standalone = standalone

    @_pause_garbage_collection()
    def __call__(self, variant: Variant, times: int) -> Variant:
        """Apply `times` rounds. Each parses once and changes every method, in linear time."""
        require_count("times", times, least=0)
        source, steps = variant.source, list(variant.steps)
        tree = parse_java(source)
        rng, original_names = random.Random(f"{self._seed} {source}"), list[str]()
        for round_index in range(0 if _HIDES_CODE.search(source) else times):
            tree = parse_java(source) if round_index else tree
            file = JavaFile(tree, self._standalone)
            original_names = original_names or [
                tree.get_text(node["name"]) for node in file.declarations
            ]
            splices: list[Splice] = []
            for original_name, node in zip(original_names, file.declarations, strict=True):
                method = JavaMethod(file, node, rng)
                for name in rng.sample(self._names, len(self._names)):
                    if method_splices := OPERATORS[name](method):
                        splices += method_splices
                        steps.append(RefactoringStep(original_name, name))
                        break
            if not splices:
                break
            source = tree.apply_splices(splices)
        return Variant(source, tuple(steps))

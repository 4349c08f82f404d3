"""dnnfl refactor"""

import json
import os
import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from dnnfl_fast import code
from dnnfl_fast.cli.parser import get_given_options
from dnnfl_fast.code.refactoring import require_refactorable
from dnnfl_fast.errors import InputError

# Less source than this is refactored faster than a worker process starts.
_BYTES_PER_WORKER = 100_000


def run(arguments: Namespace) -> int:
    files, output_directory = _find_java_files(arguments.source), arguments.out
    model_options = {
        "--generations": arguments.generations is not None,
        "--weights": arguments.weights,
        "--allow-pickle": arguments.allow_pickle,
        "--fail-on unstable": "unstable" in arguments.fail_on,
    }
    for option, is_given in model_options.items():
        if is_given and not arguments.model:
            raise InputError(f"{option} needs --model")
    if arguments.generations is not None and arguments.times is not None:
        raise InputError("--times is for K-time mutation, and --generations for a guided search")
    has_report = bool(output_directory or arguments.json or arguments.model)
    if arguments.source.is_dir() and not has_report:
        raise InputError("a SOURCE directory requires --out DIR or --json")
    if output_directory:
        _check_output_directory(arguments.source, files, output_directory)
    sources, skipped = _read_sources(files)
    if not has_report:
        sys.stdout.buffer.write(_create_variants(sources, arguments).sources[0].encode())
        return 0
    # Reports take longer to load than one file takes to refactor.
    from dnnfl_fast.cli import output

    output.prepare_output(arguments)
    result = replace(_create_variants(sources, arguments), skipped=tuple(skipped.items()))
    variants = dict(zip(result.names, result.sources, strict=True))

    def write_variants(staging_directory: Path) -> None:
        _check_output_directory(
            arguments.source, files, output_directory
        )  # Again, since a search can take hours.
        for name, path in files.items():
            (target := staging_directory / name).parent.mkdir(parents=True, exist_ok=True)
            # No fsync, which would nearly double the time: a variant can be regenerated.
            target.write_bytes(variants[name].encode() if name in variants else path.read_bytes())

    output.present(result, arguments, write_variants)
    return output.check_gates(result, arguments, unstable=sum(result.changed or ()))


def _create_variants(sources: dict[str, str], arguments: Namespace) -> code.Variants:
    options = get_given_options(arguments, "seed operators standalone times")
    if arguments.generations is None:
        size = sum(map(len, sources.values()))
        workers = min(os.cpu_count() or 1, len(sources), size // _BYTES_PER_WORKER)
        options["workers"] = workers if workers > 1 else 0
    if not arguments.model:
        return code.k_time(sources, **options)
    from dnnfl_fast.cli import inputs

    model = inputs.load_model_quietly(arguments.model, arguments.weights, arguments.allow_pickle)
    if not callable(encode := getattr(model, "encode", None)):
        raise InputError(f"{arguments.model} needs a method encode(sources) that gives its inputs")
    adapter = code.Adapter(model, encode, getattr(model, "padding", None))
    with inputs.redirect_stdout_to_stderr():
        if arguments.generations is None:
            return code.k_time(sources, adapter, **options)
        fitness = adapter.fitness(adapter.mutants(sources, **get_given_options(arguments, "seed")))
        return code.guided(sources, fitness, adapter, generations=arguments.generations, **options)


def _find_java_files(source: Path) -> dict[str, Path]:
    if not source.is_dir():
        return {source.name: source}
    paths = source.rglob("[!.]*.java")
    files = {path.relative_to(source).as_posix(): path for path in paths if path.is_file()}
    if not files:
        raise InputError(f"no .java files in {source}")
    return dict(sorted(files.items()))


def _check_output_directory(source: Path, files: dict[str, Path], output_directory: Path) -> None:
    """Raise InputError if a variant would replace a user's file, or be read as a source later."""
    originals = {path.resolve() for path in files.values()}
    is_inside = output_directory.resolve().is_relative_to(source.resolve())
    if is_inside or any((output_directory / name).resolve() in originals for name in files):
        raise InputError(f"--out {output_directory} would mix the variants with their originals")
    previous_outputs = _read_previous_outputs(output_directory / "result.json")
    for name in files:
        if (path := output_directory / name).exists() and previous_outputs.get(name, b"") not in (
            None,
            path.read_bytes(),
        ):
            raise InputError(
                f"{path} exists and is not a variant from an earlier run: choose another --out"
            )


def _read_previous_outputs(path: Path) -> dict[str, bytes | None]:
    """The files that the record at `path` lists: each variant's bytes, or None for a copy."""
    if not path.exists():
        return {}
    try:
        record = json.loads(path.read_bytes())
        variants = {row["name"]: row["source"].encode() for row in record["variants"]}
        return variants | {row["path"]: None for row in record["skipped"]}
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{path} was not written by dnnfl refactor: choose another --out"
        ) from error


def _read_sources(files: dict[str, Path]) -> tuple[dict[str, str], dict[str, str]]:
    """The sources that can be refactored, and why the others cannot."""
    sources, skipped = {}, {}
    for name, path in files.items():
        try:
            require_refactorable(source := path.read_bytes().decode())
            sources[name] = source
        except UnicodeDecodeError:
            skipped[name] = "not UTF-8 text: save it as UTF-8"
        except InputError as error:
            skipped[name] = str(error)
    if not sources:
        raise InputError(": ".join(min(skipped.items())))
    return sources, skipped

"""Writing files so that a crash or a full disk leaves the old ones whole."""

import contextlib
import glob
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]


def write_atomically(path: PathLike, content: bytes) -> None:
    """Replace `path` with `content`, or raise OSError and leave it as it was."""
    target = Path(path)
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(target)) from error
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def stage_files(directory: Path, index_name: str) -> Iterator[Path]:
    """Yield a staging directory, then move all of its files into `directory`, or none of them.

    All old files leave before the first new one arrives, so not even a killed process leaves
    the two mixed. An exception restores the old files.

    Args:
        directory: An existing directory. Files with other names than the staged ones are kept.
        index_name: The staged file that identifies the others. It leaves last and arrives first.
    """
    root = Path(tempfile.mkdtemp(".partial", ".dnnfl.", directory))
    staging, backup = root / "new", root / "old"
    moves: list[tuple[Path, Path]] = []
    created_directories = []
    try:
        staging.mkdir()
        backup.mkdir()
        yield staging
        names = []
        for parent, _, file_names in staging.walk():
            relative = parent.relative_to(staging)
            names += [relative / name for name in file_names]
            if not (directory / relative).is_dir():
                (directory / relative).mkdir()
                created_directories.append(directory / relative)
        names.sort(key=lambda name: name == Path(index_name))
        old_paths = [directory / name for name in names if (directory / name).is_file()]
        plan = [(path, backup / str(index)) for index, path in enumerate(old_paths)]
        for source, target in plan + [(staging / n, directory / n) for n in reversed(names)]:
            moves.append((source, target))
            source.rename(target)
    except BaseException as error:
        # If the rollback fails too, `root` survives with the old files in it.
        for source, target in reversed(moves):
            if not os.path.lexists(source):
                target.rename(source)
        for path in reversed(created_directories):
            path.rmdir()
        shutil.rmtree(root, ignore_errors=True)
        if isinstance(error, OSError) and error.errno:
            name = str(error.filename or staging).replace(str(staging), str(directory))
            raise OSError(error.errno, error.strerror, name) from error
        raise
    shutil.rmtree(root, ignore_errors=True)


def remove_file(path: Path) -> None:
    """Delete a file, and whatever a killed writer left of it."""
    for file in (path, *path.parent.glob(f".{glob.escape(path.name)}.*.partial")):
        file.unlink(missing_ok=True)

"""Paths that a user gives, and writing a file so that it is either whole or as it was."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from workbench.errors import WorkbenchError
from workbench.text import quoted


def user_path(path: object, function: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise WorkbenchError(f"{function} takes a path, not {type(path).__name__}.")
    if "\0" in os.fsdecode(path):
        raise WorkbenchError(f"{quoted(os.fsdecode(path))} is no path.")
    return Path(os.path.expanduser(os.fsdecode(path)))  # noqa: PTH111 (Path.expanduser raises for "~nobody".)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns what the system says about a file that cannot be read into one sentence."""
    try:
        if path.exists() and not path.is_file():  # Opening a pipe would wait for ever.
            raise WorkbenchError(f"Cannot read {quoted(str(path))}: it is a folder or a device. Name the file.")
        yield
    except OSError as error:
        raise WorkbenchError(f"Cannot read {quoted(str(path))}: {error.strerror or error}.") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole."""
    target = Path(os.path.realpath(path))
    partial = target.parent / f".{secrets.token_hex(8)}.partial"
    try:
        if target.exists() and not target.is_file():
            raise WorkbenchError(f"Cannot write {quoted(str(path))}: it is a folder or a device. Name the file.")
        file = partial.open("xb")
        try:
            with file:
                if target.exists():
                    shutil.copymode(target, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise WorkbenchError(f"Cannot write {quoted(str(path))}: {error.strerror or error}.") from error

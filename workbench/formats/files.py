"""Paths that a user gives, and writing a file so that it is either whole or as it was."""

import errno
import os
import re
import secrets
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from workbench.errors import WorkbenchError
from workbench.text import names, quoted


def user_path(path: object, function: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise WorkbenchError(f"{function} takes a path, not {type(path).__name__}.")
    if "\0" in os.fsdecode(path):
        raise WorkbenchError(f"{quoted(os.fsdecode(path))} is no path.")
    if re.match(r"\w{2,}://", os.fsdecode(path)):
        raise WorkbenchError(f"{quoted(os.fsdecode(path))} is an address. {function} takes a path on this machine.")
    return Path(os.path.expanduser(os.fsdecode(path)))  # noqa: PTH111 (Path.expanduser raises for "~nobody".)


def path_to_write(path: object, function: str, *, never: Collection[str] = ()) -> Path:
    """`never` holds the endings of other kinds of file, so that a slip does not put a trace in its model's place."""
    target = user_path(path, function)
    if isinstance(path, str) and path.endswith(("/", os.sep)):
        raise WorkbenchError(f"Cannot write {quoted(path)}: it is a folder. Name the file.")
    if target.suffix.lower() in never:
        raise WorkbenchError(
            f"{function} does not write {target.suffix} files. Give {quoted(str(target))} another ending."
        )
    return target


@contextmanager
def reading(path: Path, holding: str = "") -> Iterator[None]:
    """Turns what the system says about a file that cannot be read into one sentence.

    For a folder, it offers the files that match `holding`.
    """
    try:
        if holding and path.is_dir() and (found := sorted([*path.glob(holding), *path.glob(f"onnx/{holding}")])):
            inside = names(str(file.relative_to(path)) for file in found)
            raise WorkbenchError(f"Cannot read {quoted(str(path))}: it is a folder. Name a file in it: {inside}.")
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
        if target.exists() and not os.access(target, os.W_OK):  # A rename would not ask.
            raise PermissionError(errno.EACCES, "it is read-only")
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

"""Paths that a user gives, and writing files so that none is lost.

Every writer asks `writable` whether it may have the path, and then writes inside `replacing`.
"""

import errno
import os
import re
import secrets
import shutil
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from workbench.errors import WorkbenchError
from workbench.formats.signatures import HEAD_BYTES, is_model, is_trace
from workbench.text import names, quoted

if sys.platform != "win32":
    import fcntl

_PARTIAL = ".workbench-{}.partial"


class Kind(NamedTuple):
    """A kind of file that we write. `recognises` tells from its content whether a file is of that kind."""

    writer: str
    noun: str
    recognises: Callable[[Path], object]
    wrong_endings: Collection[str] = (".onnx", ".wbtrace")


def head_of(path: Path, size: int = HEAD_BYTES) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


def _belongs_to_model(weights: Path) -> bool:
    """Weights are bare numbers, so only the model beside them can say what they are."""
    model = weights.with_suffix("")
    return model.is_file() and is_model(head_of(model)) and os.fsencode(weights.name) in model.read_bytes()


_TEXT_ENDINGS = (".json", ".onnxjson", ".onnxtext", ".onnxtxt", ".pbtxt", ".prototxt", ".textproto", ".txtpb")
"""Those by which the onnx package takes a model for text."""

MODEL = Kind("wb.save", "an ONNX model", lambda path: is_model(head_of(path)), (".wbtrace", *_TEXT_ENDINGS))
WEIGHTS = Kind("wb.save", "the weights of the model that it replaces", _belongs_to_model)
TRACE = Kind("trace.save", "a saved trace", lambda path: is_trace(head_of(path)), (".onnx",))


def user_path(path: object, function: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise WorkbenchError(f"{function} takes a path, not {type(path).__name__}.")
    if "\0" in os.fsdecode(path):
        raise WorkbenchError(f"{quoted(os.fsdecode(path))} is no path.")
    if re.match(r"\w{2,}://", os.fsdecode(path)):
        raise WorkbenchError(f"{quoted(os.fsdecode(path))} is an address. {function} takes a path on this machine.")
    return Path(os.path.expanduser(os.fsdecode(path)))  # noqa: PTH111 (Path.expanduser raises for "~nobody".)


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


def writable(path: object, kind: Kind, sources: Iterable[Path] = ()) -> Path:
    """The path, if it is free, or holds an earlier file of this kind that is none of `sources`.

    sources: the files that what is about to be written came from.
    """
    target = user_path(path, kind.writer)
    with _writing(target):
        if target.suffix.lower() in kind.wrong_endings:
            raise OSError(f"{kind.writer} does not write {target.suffix} files. Give it another ending")
        if (isinstance(path, str) and path.endswith(("/", os.sep))) or (target.exists() and not target.is_file()):
            raise OSError("it is a folder or a device. Name the file")
        if not target.parent.is_dir():
            raise OSError("name a file in a folder that exists")
        if not target.exists():
            return target
        if any(source.exists() and target.samefile(source) for source in sources):
            raise OSError("what is being saved came from that file, which would be lost. Choose another name")
        if target.stat().st_size and not kind.recognises(target):  # An empty file only reserves the name.
            raise OSError(
                f"{kind.writer} replaces only {kind.noun}, and that file is something else. "
                "Choose another name, or delete it first"
            )
        if not os.access(target, os.W_OK):  # A rename would not ask.
            raise PermissionError(errno.EACCES, "it is read-only")
    return target


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole. `path` comes from `writable`."""
    target = Path(os.path.realpath(path))
    with _writing(path):
        _remove_abandoned(target.parent)
        with _partial_file(target.parent) as partial:
            with partial.open("wb") as file:
                if target.exists():
                    shutil.copymode(target, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    handled = sys.exception()  # The caller may be saving its work because of an earlier interrupt.
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause and cause is not handled:
            if not isinstance(cause, Exception):  # An interrupted zipfile fails to close, which hides the interrupt.
                raise cause from None
            cause = cause.__context__
        if isinstance(error, OSError):
            raise WorkbenchError(f"Cannot write {quoted(str(path))}: {error.strerror or error}.") from error
        raise


@contextmanager
def _partial_file(folder: Path) -> Iterator[Path]:
    """A new file, locked while it is in use. The system drops the lock however the process ends."""
    while True:
        partial = folder / _PARTIAL.format(secrets.token_hex(8))
        try:
            with partial.open("xb") as holder:
                if sys.platform == "win32":  # There a file that is open can be neither removed nor renamed.
                    holder.close()
                else:
                    with suppress(OSError):  # Where nothing can be locked, nothing is taken for abandoned either.
                        fcntl.flock(holder, fcntl.LOCK_EX)
                if partial.exists():  # Before it was locked, another save may have taken it for abandoned.
                    yield partial
                    return
        finally:
            partial.unlink(missing_ok=True)


def _remove_abandoned(folder: Path) -> None:
    """Removes what saves left behind when their process was killed."""
    for partial in filter(Path.is_file, folder.glob(_PARTIAL.format("*"))):
        with suppress(OSError), ExitStack() as held:
            if sys.platform != "win32":
                fcntl.flock(held.enter_context(partial.open("rb")), fcntl.LOCK_SH | fcntl.LOCK_NB)
            partial.unlink()

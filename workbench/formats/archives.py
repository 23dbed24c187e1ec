"""Opening a zip archive so that none of its entries can go missing unnoticed."""

import struct
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import IO

_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the name and of the extra field.
_LONGEST_DESCRIPTOR = 24  # Some writers put the checksum and the sizes after an entry's data.


class Archive(zipfile.ZipFile):
    """In a file that somebody else closes. It has no finaliser, as Python swallows an interrupt during one."""

    __del__ = object  # type: ignore[assignment]  # Calling this runs no Python code.


def whole_archive(file: IO[bytes]) -> Archive:
    """zipfile trusts the directory, in which one wrong length hides the entries after it. So look for what it hides."""
    archive, position = Archive(file), 0
    for entry in sorted(archive.infolist(), key=lambda entry: entry.header_offset):
        if entry.header_offset > position + _LONGEST_DESCRIPTOR:
            break
        file.seek(entry.header_offset)
        lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
        position = entry.header_offset + _LOCAL_HEADER.size + sum(lengths) + entry.compress_size
    if archive.start_dir > position + _LONGEST_DESCRIPTOR:
        raise zipfile.BadZipFile("its directory leaves out some of its entries")
    return archive


def directory_of(path: Path) -> tuple[list[str], bytes]:
    """The names of the entries and the archive's comment. A file that is no archive has neither."""
    with suppress(Exception), zipfile.ZipFile(path) as archive:  # A damaged directory trips zipfile in many ways.
        return archive.namelist(), archive.comment
    return [], b""

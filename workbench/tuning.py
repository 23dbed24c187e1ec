"""Settings of the whole process that make runs faster: the garbage collector's, and the C allocator's."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000

_usual = gc.get_threshold()


@contextmanager
def few_collections() -> Iterator[None]:
    """Nearly all that is made here stays alive, so the collector would take a third of the time for nothing.

    An interrupt can keep a `with` from ending. So every one puts the usual threshold back, also one within another.
    """
    global _usual
    if (now := gc.get_threshold())[0] != _OBJECTS_BETWEEN_COLLECTIONS:
        _usual = now
    try:
        gc.set_threshold(_usual[0] and _OBJECTS_BETWEEN_COLLECTIONS, *_usual[1:])  # 0 is off.
        yield
    finally:
        gc.set_threshold(*_usual)


_M_TOP_PAD, _M_MMAP_THRESHOLD = -2, -3  # From glibc's malloc.h.
_KEPT_BYTES = 256 << 20
_MAPPED_FROM_BYTES = 32 << 20  # Where glibc's own threshold ends up. It stops adapting once any option is set.


@cache
def reuse_freed_memory() -> None:
    """glibc hands the tensors of a dropped trace back to the system, and the next run faults them in page by page.

    That is a quarter of the time of ResNet-50. A process whose allocator the user has tuned is left alone.
    """
    tuned = any(name.startswith(("MALLOC_T", "MALLOC_MMAP")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned and "glibc.malloc" not in os.environ.get("GLIBC_TUNABLES", ""):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _MAPPED_FROM_BYTES)
        libc.mallopt(_M_TOP_PAD, _KEPT_BYTES)

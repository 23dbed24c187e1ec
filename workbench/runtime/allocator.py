"""Asking the C library to keep some freed memory for the next run."""

import ctypes
import os
import platform
from functools import cache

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

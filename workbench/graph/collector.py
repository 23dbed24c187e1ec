"""Keeping Python's garbage collector out of the way while a large graph or its run is built."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000


@contextmanager
def few_collections() -> Iterator[None]:
    """Nearly all that is made here stays alive, so the collector would take a third of the time for nothing."""
    usual = gc.get_threshold()
    if not 0 < usual[0] < _OBJECTS_BETWEEN_COLLECTIONS:  # It is off, or an outer call has done this.
        yield
        return
    try:
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, *usual[1:])
        yield
    finally:
        gc.set_threshold(*usual)

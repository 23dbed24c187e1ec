"""Keeping Python's garbage collector out of the way while a large graph or its run is built."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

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

"""Makes the import of large libraries quicker."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """Spares the garbage collector from walking, again and again, the million lasting objects that libraries make.

    It still collects now and then, since each job of a sweep leaves a megabyte of garbage when it is composed.
    """
    usual = gc.get_threshold()
    gc.set_threshold(200_000, 1000)
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(*usual)

"""Makes the import of large libraries quicker."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """Has the garbage collector walk the million objects that they make only once, as they live as long as the process.

    It does not stop, since each job of a sweep leaves a megabyte of garbage when it is composed.
    """
    usual = gc.get_threshold()
    gc.set_threshold(200_000, 1000)
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(*usual)

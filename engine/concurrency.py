"""Runs coroutines from plain code, and many at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

Progress = Callable[[int, int], None]  # receives (done, total)


def no_progress(done: int, total: int) -> None:
    pass


def run_to_end(coroutine: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, which also works where a loop is already running, as in a notebook."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(asyncio.run, coroutine).result()
    return asyncio.run(coroutine)


def for_each(items: Iterable[T], work: Callable[[T], Awaitable[None]], concurrency: int) -> None:
    """Keeps `concurrency` items in flight, and takes the next as soon as one ends. The first error stops them all."""
    queue = iter(items)

    async def lane() -> None:
        for item in queue:
            await work(item)

    async def lanes() -> None:
        await asyncio.gather(*(lane() for _ in range(concurrency)))

    run_to_end(lanes())

"""Runs coroutines from plain code, and many at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

Progress = Callable[[int, int], None]  # receives (done, total)

# Work that can be done in this process or in others, so its arguments and results are what JSON can hold.
WorkItem = tuple[int, Any]  # a number, and arguments
Done = Callable[[int, int, Any], None]  # receives a task's number, the number of the worker that did it, and the result
MapTasks = Callable[[Iterable[WorkItem], Done], None]  # returns when every task is done


def no_progress(done: int, total: int) -> None:
    pass


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, which also works where a loop is already running, as in a notebook."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _on_another_thread(coroutine)
    return asyncio.run(coroutine)


def _on_another_thread(coroutine: Coroutine[Any, Any, T]) -> T:
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine)

    async def outcome() -> T:
        return await task

    def run() -> T:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.run(outcome())

    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(run).result()
        except BaseException:  # an interruption reaches only this thread
            with suppress(RuntimeError):  # the loop has closed already
                loop.call_soon_threadsafe(task.cancel)
            raise


def for_each(items: Iterable[T], work: Callable[[T], Awaitable[None]], concurrency: int) -> None:
    """Keeps `concurrency` items in flight, and takes the next as soon as one ends. The first error stops them all."""
    queue = iter(items)

    async def consume() -> None:
        for item in queue:
            await work(item)

    async def consume_all() -> None:
        await asyncio.gather(*(consume() for _ in range(concurrency)))

    run_sync(consume_all())


def map_locally(work: Callable[..., Awaitable[Any]], concurrency: int, tasks: Iterable[WorkItem], done: Done) -> None:
    """With its first two arguments, a `MapTasks` whose one worker is this process."""

    async def attempt(task: WorkItem) -> None:
        done(task[0], 0, await work(**task[1]))

    for_each(tasks, attempt, concurrency)


# In characters. A shorter text takes less time to tokenize than to hand to a thread. A huge one has a thread of its
# own, so that no few-shot prompt waits behind it. There are no more, so that texts cannot take the model's cores.
_LONG_TEXT, _HUGE_TEXT = 2**12, 2**16
_tokenizing = {huge: ThreadPoolExecutor(1, "tokenizing") for huge in (False, True)}


async def off_loop_if_long(characters: int, work: Callable[[], T]) -> T:
    """Runs `work` on a text of so many characters without holding up the other searches."""
    if characters < _LONG_TEXT:
        return work()
    return await asyncio.wrap_future(_tokenizing[characters >= _HUGE_TEXT].submit(work))

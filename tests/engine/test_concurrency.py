import asyncio
import signal
import threading

import pytest

from branchwise.engine.concurrency import run_sync


def in_a_notebook(coroutine):
    """Its cells run inside a loop, and its stop button raises `KeyboardInterrupt` in them."""

    async def cell():
        return run_sync(coroutine)

    loop = asyncio.new_event_loop()
    try:
        return loop.run_until_complete(cell())
    finally:
        loop.close()


def test_a_notebook_gets_the_result_or_the_error():
    async def divide(by):
        return 6 / by

    assert in_a_notebook(divide(2)) == 3
    with pytest.raises(ZeroDivisionError):
        in_a_notebook(divide(0))


def test_interrupting_a_notebook_stops_the_work():
    done = []

    async def work():
        await asyncio.sleep(0.2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        await asyncio.sleep(10)
        done.append(True)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            in_a_notebook(work())
    finally:
        signal.signal(signal.SIGINT, before)
    assert not done

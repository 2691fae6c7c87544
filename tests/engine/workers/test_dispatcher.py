"""With stand-ins for workers, each of which answers as its test says."""

import asyncio
from collections import Counter

import pytest

from branchwise.engine.errors import InputError, UnavailableError, WorkerError
from branchwise.engine.ipc.rpc import DisconnectedError
from branchwise.engine.workers.dispatcher import Dispatcher
from branchwise.engine.workers.pool import WorkerPool


class StandIn:
    """It is its own link. A task takes it `turns` of the event loop."""

    def __init__(self, turns=1, fails_on=(), error=DisconnectedError, comes_back=True):
        self.turns, self.fails_on, self.error, self.comes_back = turns, fails_on, error, comes_back
        self.up, self.given_up, self.channel = True, False, self
        self.held = self.most = 0

    async def answer(self, task):
        self.held += 1
        self.most = max(self.most, self.held)
        try:
            for _ in range(self.turns):
                await asyncio.sleep(0)
            if task in self.fails_on or not self.up:
                raise self.error("It has died.")
            return -task
        finally:
            self.held -= 1

    def close(self):
        self.up, self.given_up = self.comes_back, not self.comes_back


def share(workers, tasks, max_in_flight=4):
    """Checks that each task is done once, and returns how many each worker did."""
    done = []
    (pool := WorkerPool("generator")).workers = workers
    sharing = Dispatcher(pool, StandIn.answer, max_in_flight)
    asyncio.run(sharing.run(((number, number) for number in range(tasks)), lambda *result: done.append(result)))
    assert sorted((key, result) for key, _, result in done) == [(number, -number) for number in range(tasks)]
    return Counter(worker for _, worker, _ in done)


def test_a_small_set_is_dealt_evenly_and_an_empty_one_ends():
    assert share([StandIn(20) for _ in range(3)], 6, max_in_flight=64) == {0: 2, 1: 2, 2: 2}
    assert share([StandIn()], 0) == {}


def test_a_faster_worker_does_more_and_none_holds_more_than_its_lanes():
    workers = [StandIn(10), StandIn(50)]
    done = share(workers, 200)
    assert done[0] > 3 * done[1] > 0
    assert [worker.most for worker in workers] == [4, 4]


def test_a_worker_that_hangs_holds_up_no_run():
    assert share([StandIn(10**9), StandIn()], 20) == {1: 20}


def test_a_lost_workers_tasks_are_done_elsewhere():
    done = share([StandIn(fails_on=range(10, 40), comes_back=False), StandIn()], 40)
    assert done[1] > done[0] > 0


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, WorkerError, "failed 3 times over one problem. It has died"),
        ({"comes_back": False}, WorkerError, "do not start again"),
        ({"error": InputError}, InputError, "It has died"),
    ],
)
def test_a_task_that_cannot_be_done_fails_the_run(options, error, message):
    with pytest.raises(error, match=message):
        share([StandIn(fails_on=[5], **options) for _ in range(2)], 40)


def test_no_worker_is_killed_for_an_outside_server_that_is_down():
    worker = StandIn(fails_on=[5], error=UnavailableError, comes_back=False)
    with pytest.raises(UnavailableError):
        share([worker], 40)
    assert worker.up

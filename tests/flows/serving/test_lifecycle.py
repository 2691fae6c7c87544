"""A real server with two ranks and one place: its queue, a dead rank, and its end."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from support.processes import processes_using
from support.servers import ENDLESS, chat, serving
from support.waiting import until

pytestmark = pytest.mark.process


@pytest.fixture(scope="module")
def sharded(tmp_path_factory, tiny):
    overrides = "tensor_parallel=2", "kv.pages=256", "concurrency=1", "serve.queue=1"
    with serving(tmp_path_factory.mktemp("sharded"), tiny, *overrides) as running:
        yield running


def endless(server, **fields):
    stream = server.client.chat.completions.create(**chat(), stream=True, extra_body=ENDLESS | fields)
    next(stream)
    return stream


def test_a_full_queue_gets_429_with_retry_after(sharded):
    with endless(sharded), ThreadPoolExecutor(1) as pool:
        queued = pool.submit(sharded.post, chat(deadline=3))
        sharded.wait_for("queued_requests", 1)
        for reply, cause in ((sharded.post(chat()), "queue is full"), (queued.result(), "deadline passed")):
            assert (reply.status_code, cause in reply.json()["error"]["message"]) == (429, True)
            assert int(reply.headers["Retry-After"]) >= 1
    sharded.wait_for("used_pages", 0)
    assert sharded.metric("all_reduce_seconds_total") > 0


def test_killing_a_rank_fails_the_requests_in_flight_and_the_generator_comes_back(sharded):
    before, stream = sharded.post(chat()).json()["choices"], endless(sharded)
    [generator] = sharded.workers()
    ranks = [child for child in generator.children() if "ranks.rank" in " ".join(child.cmdline())]
    ranks[1].kill()
    killed = time.monotonic()
    with pytest.raises(openai.APIError, match=r"^(Rank 1 ended with status -9|The generator process has died)\. Try"):
        list(stream)
    assert time.monotonic() - killed < 10
    until(lambda: not sharded.ready(), pause=0.05)
    assert sharded.post(chat()).status_code == 503
    until(sharded.ready)
    assert sharded.post(chat()).json()["choices"] == before


@pytest.mark.parametrize("what", ["rank", "generator"])
def test_a_stopped_process_is_noticed_killed_and_replaced(sharded, what):
    before, [generator] = sharded.post(chat()).json()["choices"], sharded.workers()
    ranks = [child for child in generator.children() if "ranks.rank" in " ".join(child.cmdline())]
    (ranks[1] if what == "rank" else generator).suspend()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(sharded.post, chat())
        until(lambda: not sharded.ready(), seconds=15, pause=0.1)
        assert waiting.result().status_code == 503
    assert sharded.metric("worker_up") == 0
    until(sharded.ready)
    assert sharded.post(chat()).json()["choices"] == before
    assert not [each for each in (generator, *ranks) if each.is_running() and each.status() != "zombie"]


def test_sigterm_finishes_the_requests_in_flight_and_leaves_no_process(sharded):
    stream = endless(sharded, deadline=3)
    sharded.process.send_signal(signal.SIGTERM)
    assert list(stream)[-1].search["deadline_reached"]
    assert sharded.process.wait(60) == 0
    until(lambda: not processes_using(sharded.home), seconds=5, pause=0.1)

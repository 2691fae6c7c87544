import asyncio
import socket
import time
from contextlib import nullcontext

import pytest

from branchwise.engine.ipc.heartbeat import BEAT, LOADING_BEAT, Pulse, Silence
from branchwise.engine.ipc.rpc import RpcChannel


@pytest.mark.parametrize(
    ("limits", "loading", "beat"),
    [((60, 60), False, BEAT), ((0.1, 60), False, b""), ((0.1, 60), True, LOADING_BEAT), ((60, 0.1), True, b"")],
)
def test_a_long_pass_or_load_is_no_hang_until_it_outlasts_its_limit(limits, loading, beat):
    pulse = Pulse(-1)
    pulse.hang_seconds, pulse.load_seconds = limits
    with pulse.loading() if loading else nullcontext():
        time.sleep(0.2)
        assert pulse.beat() == beat


def test_a_worker_sends_no_beat_to_a_gateway_that_has_not_asked_for_any():
    ours, theirs = socket.socketpair()
    with ours, theirs, Pulse(ours.fileno()).loading(), pytest.raises(BlockingIOError):
        theirs.recv(1, socket.MSG_DONTWAIT)


def test_the_end_of_a_load_is_said_at_once_so_that_a_hang_just_after_it_gets_no_extra_time(monkeypatch):
    monkeypatch.setattr("branchwise.engine.ipc.heartbeat.start_beating", lambda *_: None)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        asyncio.run((pulse := Pulse(ours.fileno())).start())
        with pulse.loading(), pulse.loading():
            pass
        assert theirs.recv(8) == 3 * LOADING_BEAT + BEAT


def test_silence_counts_from_the_last_sound_and_loading_may_be_quiet_for_longer():
    ready, loading = Silence(), Silence()
    heard = [True, *[False] * 16, True, *[False] * 17]
    assert [ready.is_too_long(each, ready=True) for each in heard] == [False] * 34 + [True]
    assert not any(loading.is_too_long(each, ready=False) for each in heard)


def test_a_beat_inside_a_message_does_not_damage_it():
    async def converse():
        ours, theirs = socket.socketpair()
        with theirs:
            channel = RpcChannel("worker", *await asyncio.open_connection(sock=ours), {})
            call = asyncio.create_task(channel.call("anything"))
            for part in (b'{"id":0,"res', BEAT, b'ult":7}\n' + BEAT):
                await asyncio.sleep(0.01)
                theirs.send(part)
            return await call

    assert asyncio.run(converse()) == 7

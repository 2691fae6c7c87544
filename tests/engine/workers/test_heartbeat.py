import asyncio
import socket
import time
from contextlib import nullcontext

import pytest

from branchwise.engine.heartbeat import BEAT, Silence
from branchwise.engine.workers.pulse import Pulse
from branchwise.engine.workers.rpc import RpcChannel


@pytest.mark.parametrize(
    ("hang_seconds", "loading", "beats"), [(60, False, True), (0.1, False, False), (0.1, True, True)]
)
def test_a_long_pass_is_no_hang_until_it_outlasts_the_limit(monkeypatch, hang_seconds, loading, beats):
    checks = []
    monkeypatch.setattr("branchwise.engine.workers.pulse.start_beating", lambda _, is_well: checks.append(is_well))

    async def hold_the_loop():
        await (pulse := Pulse(0)).start(hang_seconds)
        with pulse.loading() if loading else nullcontext():
            time.sleep(0.2)  # noqa: ASYNC251
            return checks[0]()

    assert asyncio.run(hold_the_loop()) == beats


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

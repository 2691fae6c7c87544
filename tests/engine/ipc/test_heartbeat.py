import asyncio
import socket
import time
from contextlib import nullcontext

import pytest

from branchwise.engine.ipc.heartbeat import BEAT, LOADING_BEAT, Pulse
from branchwise.engine.ipc.rpc import HungError, RpcChannel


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


def test_the_end_of_a_load_is_said_at_once_so_that_a_hang_just_after_it_gets_no_extra_time():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        pulse = Pulse(ours.fileno())
        with pulse.loading(), pulse.loading():
            pass
        assert theirs.recv(8) == 3 * LOADING_BEAT + BEAT


@pytest.mark.parametrize(("beats", "ticks"), [(b"", 600), (BEAT + LOADING_BEAT, 120), (LOADING_BEAT + BEAT, 16)])
def test_the_last_beat_decides_how_long_a_silence_may_be(monkeypatch, beats, ticks):
    async def wait_for_hang():
        ours, theirs = socket.socketpair()
        with theirs:
            channel, counts = await RpcChannel.over("worker", ours, {}), []
            theirs.send(beats)
            channel.watch_heartbeats(lambda: counts.append(channel._silence))
            with pytest.raises(HungError):
                await channel.call("anything")
            return counts

    monkeypatch.setattr("branchwise.engine.ipc.rpc.TICK_SECONDS", 0)
    assert asyncio.run(wait_for_hang()) == [ticks + 1]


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

import asyncio
import socket
import subprocess
import sys

import pytest

from branchwise.engine.ipc.rpc import RpcChannel


def test_a_result_that_is_not_json_fails_its_call_and_no_other():
    async def give(as_set):
        return {1} if as_set else [1]

    async def converse():
        ours, theirs = socket.socketpair()
        caller, callee = (
            await RpcChannel.over("worker", ours, {}),
            await RpcChannel.over("parent", theirs, {"give": give}),
        )
        with pytest.raises(RuntimeError, match="set is not JSON serializable"):
            await asyncio.wait_for(caller.call("give", as_set=True), 30)
        assert await caller.call("give", as_set=False) == [1]
        caller.close()
        await callee.closed.wait()

    asyncio.run(converse())


_CHILD = """
import os
from branchwise.engine.ipc.child import serve
def load(): pass
def pid(): return os.getpid()
serve(load, pid)
"""
_UNGUARDED = """
import os
from branchwise.engine.ipc.child import Helper
helper = Helper("child", "child")
print("ran", flush=True)
first = helper.call("pid")
if not os.fork():
    print(helper.call("pid") != first, flush=True)
    os._exit(0)
os.wait()
print(helper.call("pid") == first, flush=True)
os.kill(os.getpid(), 9)
"""


@pytest.mark.process
def test_a_helper_serves_a_script_with_no_main_guard_and_its_fork_and_ends_with_them(tmp_path, monkeypatch):
    (tmp_path / "child.py").write_text(_CHILD)
    (script := tmp_path / "script.py").write_text(_UNGUARDED)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    # The helpers hold the script's standard error, so this returns only when they have ended.
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=60, check=False)
    assert done.stdout.split() == ["ran", "True", "True"], done.stderr

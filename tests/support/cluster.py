"""Ray nodes of one core each, on loopback, every one under a process that can be killed."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress

import psutil

# Not `ray start --head`, whose API server asks cloud metadata addresses where it is.
_HEAD = "from branchwise.engine.workers.ray.connection import start_head; print(start_head(num_cpus=1), flush=True)"
_NODE = """
from ray._private.node import Node
from ray._private.parameter import RayParams
options = RayParams(gcs_address={address!r}, num_cpus=1, object_store_memory=80 * 2**20)
node = Node(options, head=False, shutdown_at_exit=False)
print(flush=True)
"""
_VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


class Cluster:
    def __init__(self, stack):
        self._stack, self._folder = stack, stack.enter_context(tempfile.TemporaryDirectory())
        self.head, self.address = self._start(_HEAD)
        self.overrides = ["cluster=ray", f"cluster.address={self.address}"]

    def add_node(self, **variables):
        return self._start(_NODE.format(address=self.address), **variables)[0]

    def _start(self, script, **variables):
        command = [sys.executable, "-P", "-c", f"{script}\ninput()"]
        environment = os.environ | _VARIABLES | variables | {"TMPDIR": self._folder}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = self._stack.enter_context(subprocess.Popen(command, cwd=self._folder, env=environment, **pipes))
        self._stack.callback(kill, node := psutil.Process(process.pid))
        line = process.stdout.readline()
        assert line
        return node, line.strip()


@contextmanager
def cluster():
    with ExitStack() as stack:
        yield Cluster(stack)


def kill(node):
    """With all that runs on it, as when its machine fails."""
    with suppress(psutil.NoSuchProcess):
        for process in [node, *node.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()

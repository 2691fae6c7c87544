"""A Redis or Valkey server of the test's own."""

import shutil
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import pytest
import redis

from support.waiting import free_port, until

PASSWORD = "s3cr/t@x"


@dataclass
class Bus:
    port: int
    process: subprocess.Popen

    def __post_init__(self):
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}"
        self.client = redis.Redis("127.0.0.1", self.port, password=PASSWORD, retry=None)

    def answers(self):
        with suppress(redis.ConnectionError):
            return self.client.ping()


@contextmanager
def running(folder):
    if not (program := shutil.which("redis-server") or shutil.which("valkey-server")):
        pytest.skip("Neither redis-server nor valkey-server is on the PATH")
    port = free_port()
    options = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--requirepass", PASSWORD]
    with subprocess.Popen([program, *options], cwd=folder, stdout=subprocess.DEVNULL) as process:
        try:
            until((server := Bus(port, process)).answers, seconds=30, pause=0.05)
            yield server
        finally:
            process.kill()

"""A gateway that outlives the command which starts it."""

import asyncio
import os
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from socket import create_server
from typing import Any

import httpx
from filelock import FileLock, Timeout

from branchwise.engine.concurrency import run_sync
from branchwise.engine.credentials import KEY_VARIABLE
from branchwise.engine.errors import InputError, WorkerError
from branchwise.engine.files import read_document, source_digest
from branchwise.engine.ipc.rpc import DisconnectedError, HungError, RpcChannel
from branchwise.engine.serving.admin import connected
from branchwise.engine.serving.config import ServeConfig
from branchwise.engine.serving.server import listen
from branchwise.flows.process.home import home
from branchwise.flows.process.signals import end_with_this_process
from branchwise.flows.resources import gateway_main as gateway
from branchwise.flows.resources.history import load_releases
from branchwise.flows.resources.worker_needs import secrets

_START_SECONDS = 120


@dataclass(frozen=True)
class Deployment:
    """The gateway on one port, with its folder of state."""

    config: ServeConfig

    @property
    def folder(self) -> Path:
        return home() / "deployments" / str(self.config.port)

    @property
    def running(self) -> bool:
        if not self.folder.exists():
            return False
        try:
            with FileLock(self.folder / gateway.LOCK, timeout=0):
                return False
        except Timeout:
            return True

    @contextmanager
    def changing(self) -> Iterator[None]:
        try:
            lock = FileLock(self.folder / "changing.lock").acquire(timeout=0)
        except Timeout:
            raise InputError(f"Another command is changing the deployment at {self.config.url}. Wait for it.") from None
        with lock:
            self.require_same_version()
            yield

    def start(self, temporary: bool = False) -> None:
        """Starts a gateway with nothing to serve, unless one is running. A `temporary` one ends with this process."""
        if self.running:
            return
        listen(self.config).close()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.folder.chmod(0o700)  # for the secret
        (self.folder / gateway.CONTROL).unlink(missing_ok=True)
        log = self.folder / "gateway.log"
        with gateway.arguments(config=asdict(self.config), folder=str(self.folder)) as given, log.open("ab") as output:
            process = subprocess.Popen(
                gateway.COMMAND, stdin=given, stdout=output, stderr=output, start_new_session=True
            )
        if temporary:
            end_with_this_process(process)
        threading.Thread(target=process.wait, daemon=True).start()
        deadline = time.monotonic() + _START_SECONDS
        while not (self.folder / gateway.CONTROL).exists():
            if process.returncode is not None or time.monotonic() > deadline:
                process.kill()
                raise WorkerError(f"The gateway did not start. {log} says why.")
            time.sleep(0.1)

    def require_same_version(self) -> None:
        """A gateway starts its workers from the installed code, so it takes no release once that has changed."""
        if self.running and self._control().get("version") != source_digest():
            raise InputError(
                f"The gateway at {self.config.url} runs another version of Branchwise. "
                f"Run `branchwise deploy stop serve.port={self.config.port}` first."
            )

    def require_same_key(self) -> None:
        """A running gateway keeps the key that it started with. Whoever deploys with another must not rely on it."""
        if not (key := os.environ.get(KEY_VARIABLE)):
            return
        with suppress(httpx.TransportError), httpx.Client(base_url=self.config.url, trust_env=False) as http:
            replies = (http.get("models", headers=own) for own in ({}, {b"Authorization": f"Bearer {key}".encode()}))
            if [reply.status_code == 401 for reply in replies] != [True, False]:
                raise InputError(
                    f"The gateway at {self.config.url} was not started with the key in {KEY_VARIABLE}. "
                    "To change its key, run `deploy stop` first."
                )

    def resume(self, seconds: float) -> None:
        """Serves the release that this port served last, unless a gateway is running."""
        if self.running:
            return
        history = load_releases(self.folder, secrets())
        Deployment(history[-1].release.serve).start()
        try:
            self.call("resume", seconds, history=list(map(asdict, history)))
        except BaseException:
            self.stop()
            raise

    def connected(self) -> AbstractAsyncContextManager[RpcChannel]:
        if not self.running:
            raise InputError(f"Nothing is deployed on port {self.config.port} from {home()}. Check serve.port.")
        control = self._control()
        return connected(control["port"], control["secret"])

    def _control(self) -> dict[str, Any]:
        return read_document(self.folder / gateway.CONTROL, gateway.FORMAT_VERSION)

    def call(self, method: str, seconds: float | None = None, **arguments: Any) -> Any:
        async def once() -> Any:
            async with asyncio.timeout(seconds), self.connected() as channel:
                return await channel.call(method, **arguments)

        try:
            return run_sync(once())
        except TimeoutError:
            raise WorkerError(f"The {method} has not ended in {seconds:g} seconds. See `deploy status`.") from None

    def stop(self) -> None:
        """Returns when the requests in flight are answered, and the workers have ended."""
        try:
            self.call("stop")
        except HungError as error:
            raise WorkerError(f"{error} End it with kill -9, and its workers will follow.") from None
        except DisconnectedError:  # it is draining already
            pass
        with FileLock(self.folder / gateway.LOCK):
            return


@contextmanager
def temporary(config: ServeConfig) -> Iterator[Deployment]:
    """Yields a deployment on a free loopback port, which disturbs no other and ends with the block."""
    with create_server(("127.0.0.1", 0)) as free:
        deployment = Deployment(replace(config, host="127.0.0.1", port=free.getsockname()[1]))
    deployment.start(temporary=True)
    try:
        yield deployment
    finally:
        if deployment.running:
            deployment.stop()

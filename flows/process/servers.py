"""Starts Prefect's and MLflow's servers, each behind a generated login and closed to other sites' pages."""

import base64
import hmac
import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, NamedTuple

from branchwise.engine.errors import InputError, WorkerError
from branchwise.engine.files import atomic_write
from branchwise.flows.process.home import LOGINS_VARIABLE, login_file
from branchwise.flows.process.signals import end_with_this_process

LOOPBACK = "127.0.0.1"
LOGIN_VARIABLE = "BRANCHWISE_SERVER_LOGIN"  # how a server's process gets it
_START_SECONDS, _STOP_SECONDS = 180, 20

App = Callable[[dict[str, Any], Any, Any], Awaitable[None]]  # of ASGI


class Program(NamedTuple):
    name: str
    factory: str  # MODULE:FUNCTION, which returns an `App`
    health: str  # a path that answers with no login


PREFECT = Program("Prefect", "branchwise.flows.runs.prefect_server:create_app", "/api/health")
MLFLOW = Program("MLflow", "branchwise.flows.tracking.server:create_app", "/health")


def new_login() -> str:
    """Returns USER:PASSWORD."""
    return f"branchwise:{secrets.token_urlsafe(32)}"


def listen(port: int, remedy: str, host: str = LOOPBACK) -> socket.socket:
    """Takes the port before the server starts, so that no other program can take it and be sent the login."""
    try:
        listener = socket.create_server((host, port))
    except (OSError, OverflowError) as error:
        raise InputError(f"Port {port} is in use, or cannot be opened on {host}: {error}. {remedy}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # uvicorn sets it only on sockets of its own
    return listener


@dataclass(frozen=True)
class Server:
    program: Program
    process: "subprocess.Popen[bytes]"
    host: str
    port: int
    log: Path | None

    def wait(self) -> None:
        """Waits until the server answers."""
        try:
            with closing(HTTPConnection(self.host, self.port, timeout=_START_SECONDS)) as probe:
                probe.request("GET", self.program.health)  # it waits in the socket's backlog
                probe.getresponse().read()
        except OSError:
            self.process.kill()
            where = self.log or "Its output"
            raise WorkerError(f"The {self.program.name} server did not start. {where} says why.") from None

    def stop(self) -> None:
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_STOP_SECONDS)
        self.process.kill()


def start(
    program: Program, listener: socket.socket, login: str, log: Path | None, variables: Mapping[str, str]
) -> Server:
    """Returns at once. With no `log`, the server writes to our standard error.

    It has a session of its own, so that Ctrl-C leaves it up while runs are closed.
    """
    host, port = listener.getsockname()
    command = [sys.executable, "-P", "-Wignore", "-m", "uvicorn", "--app-dir", os.devnull, "--log-level", "error"]
    with listener, log.open("wb") if log else nullcontext() as output:
        server = subprocess.Popen(
            [*command, "--fd", str(listener.fileno()), "--factory", program.factory],
            env={**os.environ, **variables, LOGIN_VARIABLE: login},
            pass_fds=[listener.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    end_with_this_process(server)
    return Server(program, server, host, port, log)


@contextmanager
def serving(
    program: Program, listener: socket.socket, log: Path | None = None
) -> Iterator[tuple["subprocess.Popen[bytes]", str]]:
    """Yields a server and its login, which is in a file that only the owner can read.

    The login ends with the server, since a browser would go on sending it to whoever takes the port next. Only one in
    BRANCHWISE_LOGINS is kept, for clients that outlive the server.
    """
    file, kept = login_file(listener.getsockname()[1]), LOGINS_VARIABLE in os.environ
    if not (kept and file.exists()):
        with atomic_write(file) as scratch:
            scratch.touch(0o600)
            scratch.write_text(f"{new_login()}\n", "ascii")
    server = None
    try:
        login = file.read_text("ascii").strip()
        (server := start(program, listener, login, log, {})).wait()
        yield server.process, login
    finally:
        if not kept:
            file.unlink(missing_ok=True)
        if server:
            server.stop()


def same_origin_only(app: App) -> App:
    """Refuses a request or a WebSocket from another site's page. CORS would only hide the reply, and not from both."""

    async def guarded(scope: dict[str, Any], receive: Any, send: Any) -> None:
        headers = dict(scope.get("headers", ()))
        if b"origin" not in headers or headers[b"origin"].partition(b"://")[2] == headers.get(b"host"):
            await app(scope, receive, send)
        else:
            await _refuse(scope, send, 403, "Pages of other sites may not use this server.")

    return guarded


def with_login(app: App, login: str, health: str) -> App:
    """Requires HTTP's basic authentication of all but the health check. The app's start-up hooks do not run."""
    expected = b"Basic " + base64.b64encode(login.encode())

    async def guarded(scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            return
        if scope["path"] == health or hmac.compare_digest(dict(scope["headers"]).get(b"authorization", b""), expected):
            await app(scope, receive, send)
        else:
            await _refuse(scope, send, 401, "Sign in with the login in the file that `branchwise ui` names.")

    return guarded


async def _refuse(scope: dict[str, Any], send: Any, status: int, reason: str) -> None:
    if scope["type"] == "websocket":
        await send({"type": "websocket.close"})
        return
    challenge = [(b"www-authenticate", b'Basic realm="Branchwise"')] if status == 401 else []
    await send({"type": "http.response.start", "status": status, "headers": challenge})
    await send({"type": "http.response.body", "body": reason.encode()})

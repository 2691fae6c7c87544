"""Runs the gateway's HTTP server until a signal arrives, and then drains the requests in flight."""

import asyncio
import ipaddress
import logging
import math
import os
import signal
import socket
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import uvicorn

from branchwise.engine.credentials import KEY_VARIABLE
from branchwise.engine.errors import InputError
from branchwise.engine.serving.config import ServeConfig
from branchwise.engine.serving.gateway import Gateway
from branchwise.engine.serving.metrics import Metrics
from branchwise.engine.serving.origins import OriginGuard
from branchwise.engine.serving.routes import make_app
from branchwise.engine.serving.running_release import GRACE_SECONDS

log = logging.getLogger(__name__)

_KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep theirs, so that they are the ones to close


def listen(config: ServeConfig) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)[0]
        if not (ipaddress.ip_address(address[0]).is_loopback or os.environ.get(KEY_VARIABLE) or config.allow_no_key):
            raise InputError(
                f"serve.host={config.host} lets other machines in. Set {KEY_VARIABLE}, or serve.allow_no_key=true."
            )
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise InputError(
            f"Cannot listen on {config.host}, port {config.port}: {cause}. Choose another serve.port or serve.host."
        ) from None
    # Connections inherit TCP_NODELAY. asyncio sets it only on sockets that name their protocol, and without it a
    # response's body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def serve(config: ServeConfig, manage: Callable[[Gateway, Metrics], Coroutine[Any, Any, None]]) -> None:
    """`manage` gives the gateway its releases. If it returns or fails, the server drains as after a signal."""
    gateway = Gateway()
    metrics = Metrics(gateway)

    def current() -> ServeConfig:
        return gateway.current.release.serve if gateway.current else config

    listener, key = listen(config), os.environ.get(KEY_VARIABLE)
    app, is_public = make_app(gateway, metrics, key), not ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    server = _Server(
        uvicorn.Config(
            app if key else OriginGuard(app, current, is_public),
            lifespan="off",
            ws="none",
            log_level="error",
            access_log=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
    )

    def drain() -> None:
        server.config.timeout_graceful_shutdown = math.ceil(current().deadline) + GRACE_SECONDS
        server.should_exit = True

    def on_signal() -> None:
        server.force_exit = server.should_exit
        log.info("Stopping." if server.force_exit else "Finishing the requests in flight. Signal again to drop them.")
        drain()

    with listener:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, on_signal)
        managing = asyncio.create_task(manage(gateway, metrics))
        managing.add_done_callback(lambda _: drain())
        try:
            await server.serve([listener])
        finally:
            managing.cancel()
            await asyncio.wait([managing])
            await gateway.close()
    if not managing.cancelled():
        managing.result()


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # uvicorn would raise the signal again before the workers are stopped

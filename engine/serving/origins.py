"""Keeps web pages out of a gateway that has no key.

A page can have its own domain resolve to our address (DNS rebinding), and then read our replies. Its requests still
carry that domain as their `Host`, and those of any other page carry a foreign `Origin`.
"""

import ipaddress
import socket
from collections.abc import Callable
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from branchwise.engine.serving.config import ServeConfig
from branchwise.engine.serving.protocol.errors import APIError


class OriginGuard:
    """Wraps all routes. `is_public` says that other machines can reach the gateway, by `serve.allow_no_key`."""

    def __init__(self, app: ASGIApp, config: Callable[[], ServeConfig], is_public: bool) -> None:
        self._app, self._config, self._is_public = app, config, is_public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, app = Headers(scope=scope), self._app
        if not self._takes(headers.get("host", "localhost"), headers.get("origin")):  # no browser leaves out Host
            message = "This server has no API key, so it takes no foreign Host or Origin. See serve.allowed_hosts."
            app = JSONResponse(APIError(403, message, "forbidden_origin").body.model_dump(), 403)
        await app(scope, receive, send)

    def _takes(self, host: str, origin: str | None) -> bool:
        try:
            name, page = urlsplit(f"//{host}").hostname or "", urlsplit(origin or "")
        except ValueError:
            return False
        # An outsider cannot rebind an address, or a name with no domain, such as a container's.
        is_local = self._is_public and (_address(name) or "." not in name or name == socket.gethostname().lower())
        if not (is_local or name == self._config().host.lower() or self._is_trusted(name)):
            return False
        return origin is None or page.netloc.lower() == host.lower() or self._is_trusted(page.hostname or "")

    def _is_trusted(self, name: str) -> bool:
        patterns = "localhost", "*.localhost", *self._config().allowed_hosts
        address = _address(name)
        return bool(address and address.is_loopback) or any(fnmatchcase(name, each.lower()) for each in patterns)


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None

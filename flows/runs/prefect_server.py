"""The app in our Prefect server's process."""

import os
from typing import Any

from filelock import FileLock

from branchwise.flows.process.home import home
from branchwise.flows.process.imports import importing
from branchwise.flows.process.servers import LOGIN_VARIABLE, App, same_origin_only


def create_app() -> App:
    """Prefect checks the login itself, on its API and its WebSockets. The UI's files are public, and ask for it."""
    os.environ |= {
        "PREFECT_SERVER_API_AUTH_STRING": os.environ[LOGIN_VARIABLE],
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": "",
        "PREFECT_SERVER_UI_API_URL": "/api",  # the page's own origin, under whatever name or tunnel it was opened
    }
    with importing():
        from prefect.server.api import server  # it reads its settings when it is imported

        app = same_origin_only(server.create_app(final=True))

    async def started_alone(scope: dict[str, Any], receive: Any, send: Any) -> None:
        """Holds a lock until the app has started, since two first starts would race to migrate the database."""
        if scope["type"] != "lifespan":
            return await app(scope, receive, send)
        (lock := FileLock(home() / "prefect.lock")).acquire()

        async def report(message: dict[str, Any]) -> None:
            lock.release()
            await send(message)

        return await app(scope, receive, report)

    return started_alone

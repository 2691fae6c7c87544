"""The app in our Prefect server's process."""

import os

from branchwise.flows.process.servers import LOGIN_VARIABLE, App, same_origin_only


def create_app() -> App:
    """Prefect checks the login itself, on its API and its WebSockets. The UI's files are public, and ask for it."""
    os.environ |= {
        "PREFECT_SERVER_API_AUTH_STRING": os.environ[LOGIN_VARIABLE],
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": "",
        "PREFECT_SERVER_UI_API_URL": "/api",  # the page's own origin, under whatever name or tunnel it was opened
    }
    from prefect.server.api import server  # it reads its settings when it is imported

    return same_origin_only(server.create_app(final=True))

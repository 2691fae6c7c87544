"""Where state lives, and the environment that Prefect and MLflow read when they are imported."""

import os
import shutil
import tomllib
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

LOGINS_VARIABLE = "BRANCHWISE_LOGINS"  # a folder of lasting logins, for servers and clients in separate containers

_LEAST_FREE_BYTES = 2**20
_DEFAULTS = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    # MLflow's own defaults block for four minutes when its server is down, and for twenty when it hangs.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    "MLFLOW_HTTP_RESPECT_RETRY_AFTER_HEADER": "false",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "PREFECT_SERVER_ALLOW_EPHEMERAL_MODE": "true",
    "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "180",
    # The command line reports a failure once. Prefect's own report goes to its UI, along with our log.
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
    "PREFECT_LOGGING_EXTRA_LOGGERS": "branchwise",
    "PREFECT_LOGGING_TO_API_WHEN_MISSING_FLOW": "ignore",
    "TRANSFORMERS_VERBOSITY": "error",
}


def home() -> Path:
    return Path(os.environ.get("BRANCHWISE_HOME") or ".branchwise").expanduser().absolute()


def prepare_environment(own_prefect: bool = True) -> None:
    """Sets default environment variables, keeping any that the user has set, and Prefect's if it is the caller's."""
    variables = {**_DEFAULTS, "PREFECT_HOME": str(home() / "prefect")}
    if login := own_login(os.environ.get("PREFECT_API_URL", "")):
        variables["PREFECT_API_AUTH_STRING"] = login
    if login := own_login(os.environ.get("MLFLOW_TRACKING_URI", "")):
        variables["MLFLOW_TRACKING_USERNAME"], _, variables["MLFLOW_TRACKING_PASSWORD"] = login.partition(":")
    for name, value in variables.items():
        if own_prefect or not name.startswith("PREFECT_"):
            os.environ.setdefault(name, value)


def login_file(port: int) -> Path:
    return Path(os.environ.get(LOGINS_VARIABLE) or home() / "logins") / str(port)


def own_login(url: str) -> str | None:
    """Returns USER:PASSWORD if a server of ours has that address."""
    with suppress(OSError, ValueError):
        address = urlsplit(url)
        if address.port and (address.hostname in ("127.0.0.1", "localhost") or LOGINS_VARIABLE in os.environ):
            return login_file(address.port).read_text("ascii").strip()
    return None


def worker_environment() -> dict[str, str]:
    """Returns the variables of a job on a work pool. The addresses of servers may hold credentials, so stay out."""
    return {**_DEFAULTS, "BRANCHWISE_HOME": str(home())}


def full_disk() -> str | None:
    """Returns a message if the home folder's disk is full."""
    if home().exists() and shutil.disk_usage(home()).free < _LEAST_FREE_BYTES:
        return f"The disk that holds {home()} is full. Make room, or set BRANCHWISE_HOME."
    return None


def unused_prefect_profile() -> str | None:
    """Returns the name of the user's active Prefect profile, if it has a server and our own PREFECT_HOME hides it."""
    try:
        profiles = tomllib.loads(Path("~/.prefect/profiles.toml").expanduser().read_text(encoding="utf-8"))
        name = str(profiles["active"])
        return name if profiles["profiles"][name]["PREFECT_API_URL"] else None
    except (OSError, ValueError, KeyError):
        return None

"""The app in our MLflow server's process. `mlflow server` has no simple login, and trusts any page on localhost."""

import os

from filelock import FileLock

from branchwise.flows.process.home import home
from branchwise.flows.process.servers import LOGIN_VARIABLE, MLFLOW, App, same_origin_only, with_login
from branchwise.flows.tracking.connection import tracking_uri

_PROXIED = "mlflow-artifacts:/"


def create_app() -> App:
    from mlflow.server import constants, handlers

    os.environ |= {
        constants.BACKEND_STORE_URI_ENV_VAR: tracking_uri(),
        constants.ARTIFACT_ROOT_ENV_VAR: _PROXIED,
        constants.SERVE_ARTIFACTS_ENV_VAR: "true",
        constants.ARTIFACTS_DESTINATION_ENV_VAR: os.environ.get("MLFLOW_ARTIFACTS_DESTINATION", f"{home()}/artifacts"),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    with FileLock(home() / "mlflow.lock"):  # it may create the database
        handlers.initialize_backend_stores(tracking_uri(), tracking_uri(), _PROXIED)
    from mlflow.server.fastapi_app import app

    return same_origin_only(with_login(app, os.environ[LOGIN_VARIABLE], MLFLOW.health))

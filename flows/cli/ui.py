"""`ui`: serves MLflow or Prefect on this home's database, behind a login."""

import os

from branchwise.engine.errors import InputError, WorkerError
from branchwise.flows.cli.invocation import Invocation
from branchwise.flows.process.home import login_file
from branchwise.flows.process.servers import MLFLOW, PREFECT, listen, serving

_SERVERS = {
    "mlflow": (MLFLOW, 5000, "Sign in with the USER:PASSWORD in"),
    "prefect": (PREFECT, 4200, "Its password is the line in"),
}


def main(invocation: Invocation) -> None:
    given = invocation.arguments
    program, usual_port, hint = _SERVERS[given.server]
    if program is MLFLOW and os.environ.get("MLFLOW_TRACKING_URI", "").startswith(("http", "databricks")):
        raise InputError("MLFLOW_TRACKING_URI names a server, which has a UI of its own. Open that, or unset it.")
    listener = listen(given.port or usual_port, "Choose another --port.", given.host)
    port = listener.getsockname()[1]
    with serving(program, listener) as (server, _):
        print(f"{program.name}: http://{given.host}:{port}\n{hint} {login_file(port)}", flush=True)
        server.wait()
    raise WorkerError(f"The {program.name} server has stopped.")

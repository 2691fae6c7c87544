"""`deploy status | stop | resume | rollback`."""

from branchwise.engine.errors import InputError, WorkerError
from branchwise.engine.serving.config import DeployConfig, ServeConfig
from branchwise.flows.cli.invocation import Invocation
from branchwise.flows.config.validation import validate
from branchwise.flows.process.console import plain
from branchwise.flows.resources.deployment import Deployment


def manage(invocation: Invocation) -> None:
    action, *overrides = (arguments := invocation.arguments).overrides
    if arguments.multirun or arguments.cfg or action not in ("status", "stop", "resume", "rollback"):
        raise InputError("Write `deploy [OVERRIDES]`, or `deploy status|stop|resume|rollback [serve.port=N]`.")
    composed = invocation.compose(overrides)[0]
    config = validate(ServeConfig, composed.get("serve", {}), "serve")
    deployment = Deployment(config)
    if action == "stop":
        running = deployment.running
        if running:
            deployment.stop()
        print("Stopped." if running else f"Nothing is deployed on port {config.port}.")
        return
    if action != "status":
        seconds = validate(DeployConfig, composed["deploy"], "deploy").start_seconds
        with deployment.changing():
            if action == "resume":
                deployment.resume(seconds)
            else:
                deployment.call("rollback", seconds + config.deadline)
    if (status := deployment.call("status")) is None:
        raise WorkerError("The deployment is still starting.")
    processes = ", ".join(f"{name} {pid or 'starting'}" for name, pid in status.pop("processes").items())
    note = status.pop("note")
    status |= {"canaries": note.get("reason"), "processes": processes, "mlflow_run_id": note.get("mlflow_run_id")}
    for name, value in (status | {"files": deployment.folder}).items():
        print(f"{name}: {plain(str(value))}")
    if not status["ready"]:
        raise WorkerError("The deployment is not ready. Its gateway.log says why.")

"""The jobs' deployments in Prefect. It imports no flow, so that listing or pausing one does not wait for torch."""

import uuid
from collections.abc import Container, Mapping
from typing import Any

from prefect import get_client
from prefect.client.schemas.filters import DeploymentFilter, DeploymentFilterTags
from prefect.client.schemas.sorting import DeploymentSort

from branchwise.engine.errors import InputError
from branchwise.engine.files import read_document, write_document
from branchwise.flows.config.schedule import ScheduledJob, job_file
from branchwise.flows.process.console import print_table
from branchwise.flows.process.home import home
from branchwise.flows.runs.prefect_api import connect

TAG = "branchwise"
_OWNER = "branchwise-home:"


def manage(action: str, name: str) -> None:
    connect()
    deployments = _deployments()
    if action != "list":
        if name not in deployments:
            raise InputError(f"There is no schedule {name}. Choose from: {', '.join(deployments) or 'none so far'}.")
        with get_client(sync_client=True) as prefect:
            acts = {"pause": prefect.pause_deployment, "resume": prefect.resume_deployment}
            acts.get(action, prefect.delete_deployment)(deployments[name].id)
        if action == "remove":
            job_file(name).unlink(missing_ok=True)
    print_schedules()


def owner_tag() -> str:
    """Returns the tag that distinguishes this home's deployments from others on a shared server."""
    if not (file := home() / "schedule.json").exists():
        write_document(file, 1, {"id": uuid.uuid4().hex[:12]})
    return f"{_OWNER}{read_document(file, 1)['id']}"


def make_way(wanted: Mapping[str, ScheduledJob], owner: str) -> set[str]:
    """Deletes our deployments that the config no longer has, and returns the names of those that are paused."""
    deployments = _deployments()
    if taken := [name for name in wanted if name in deployments and owner not in deployments[name].tags]:
        raise InputError(
            f"Another BRANCHWISE_HOME has a schedule called {taken[0]} on this Prefect server. "
            f"Rename yours, or run `branchwise schedule remove {taken[0]}`."
        )
    with get_client(sync_client=True) as prefect:
        for name, found in deployments.items():
            if owner in found.tags and not (name in wanted and wanted[name].flow in found.tags):
                prefect.delete_deployment(found.id)
    return {name for name, found in deployments.items() if found.paused}


def _deployments() -> dict[str, Any]:
    ours = DeploymentFilter(tags=DeploymentFilterTags(all_=[TAG]))
    found: list[Any] = []
    with get_client(sync_client=True) as prefect:
        while page := prefect.read_deployments(deployment_filter=ours, sort=DeploymentSort.NAME_ASC, offset=len(found)):
            found += page
    return {deployment.name: deployment for deployment in found}


def print_schedules(only: Container[str] | None = None) -> None:
    rows = [
        [name, getattr(times.schedule, "cron", ""), times.schedule.timezone or "", "paused" if found.paused else "on"]
        for name, found in _deployments().items()
        for times in found.schedules
        if only is None or name in only
    ]
    print_table(["schedule", "cron", "time zone", "state"], rows)

"""`schedule`: serves the jobs of the config, or lists, pauses, resumes or removes their deployments."""

import asyncio
import logging
from collections.abc import Callable, Container, Sequence
from typing import Any
from zoneinfo import available_timezones

from filelock import FileLock, Timeout
from prefect import get_client
from prefect.client.schemas.filters import DeploymentFilter, DeploymentFilterTags
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.runner import Runner
from prefect.schedules import Cron, Schedule
from prefect.types.entrypoint import EntrypointType

from branchwise.engine.errors import InputError
from branchwise.flows import train_prm
from branchwise.flows.composition import Config
from branchwise.flows.console import print_table
from branchwise.flows.home import home
from branchwise.flows.loading import unload
from branchwise.flows.orchestration import connect
from branchwise.flows.schedule import jobs
from branchwise.flows.schedule.config import Job
from branchwise.flows.schedule.server import prefect_server
from branchwise.flows.settings import Settings
from branchwise.flows.tracking import redact

log = logging.getLogger(__name__)

_TAG = "branchwise"
# A run that comes due while the one before it is still going is cancelled, so that none overlap and none pile up.
_ONE_AT_A_TIME = ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW)


def serve(compose: Callable[[Sequence[str]], Config]) -> None:
    """`compose` gives the command's config with further overrides."""
    schedule = Settings.parse(compose(())).schedule
    wanted = {name: job for name, job in schedule.jobs.items() if job}
    if not wanted:
        raise InputError("schedule.jobs is empty, so there is nothing to serve.")
    times = {name: _times(name, job) for name, job in wanted.items()}
    configs = {name: _check(name, job, compose) for name, job in wanted.items()}
    unload()  # each run loads its models in a process of its own
    try:
        lock = FileLock(home() / "schedule.lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another `branchwise schedule` is serving from {home()}. Stop it first.") from None
    with lock, prefect_server(schedule.port) as url:
        connect()
        paused = {name for name, deployment in _deployments().items() if deployment.paused}
        runner = Runner(name=_TAG, limit=None, pause_on_shutdown=False)
        for name, job in wanted.items():
            jobs.save_job(name, configs[name], job.baseline)
            deployment: Any = (jobs.evaluation if job.flow == "evaluate" else jobs.retraining).to_deployment(
                name,
                schedule=times[name],
                paused=name in paused,
                parameters={"name": name},
                concurrency_limit=_ONE_AT_A_TIME,
                tags=[_TAG],
                entrypoint_type=EntrypointType.MODULE_PATH,
            )
            runner.add_deployment(deployment)
        _print(wanted)
        log.info("Serving until stopped. Prefect: %s", redact(url).removesuffix("/api"))
        asyncio.run(runner.start())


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
            jobs.job_file(name).unlink(missing_ok=True)
    _print()


def _times(name: str, job: Job) -> Schedule:
    if job.timezone not in available_timezones():
        raise InputError(f"schedule.jobs.{name}.timezone cannot be {job.timezone!r}. Give one such as Europe/Paris.")
    try:
        return Cron(job.cron, timezone=job.timezone)
    except ValueError:
        raise InputError(
            f"schedule.jobs.{name}.cron cannot be {job.cron!r}. Give the minute, hour, day, month and weekday, "
            "as in '0 2 * * *'."
        ) from None


def _check(name: str, job: Job, compose: Callable[[Sequence[str]], Config]) -> Config:
    """Finds now what would fail at night. A verifier's alias is left for the run, since it may name nothing yet."""
    try:
        settings = Settings.parse(config := compose(job.overrides))
        if job.flow == "retrain":
            train_prm.prepare(settings)
        else:
            settings.data.load(settings.data.evaluation_split)
            if job.baseline:
                jobs.pinned_baseline(job.baseline)
    except InputError as error:
        raise InputError(f"In the scheduled job {name}: {error}") from None
    return config


def _deployments() -> dict[str, Any]:
    with get_client(sync_client=True) as prefect:
        found = prefect.read_deployments(deployment_filter=DeploymentFilter(tags=DeploymentFilterTags(all_=[_TAG])))
    return {deployment.name: deployment for deployment in found}


def _print(only: Container[str] | None = None) -> None:
    rows = [
        [name, getattr(times.schedule, "cron", ""), times.schedule.timezone or "", "paused" if found.paused else "on"]
        for name, found in _deployments().items()
        for times in found.schedules
        if only is None or name in only
    ]
    print_table(["schedule", "cron", "time zone", "state"], rows)

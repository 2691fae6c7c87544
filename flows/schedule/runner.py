"""`schedule`: serves the jobs of the config."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from zoneinfo import available_timezones

from filelock import FileLock, Timeout
from prefect import get_client
from prefect.exceptions import ObjectNotFound
from prefect.runner import Runner
from prefect.schedules import Cron, Schedule
from prefect.settings import PREFECT_API_URL
from prefect.types.entrypoint import EntrypointType

from branchwise.engine.credentials import redact
from branchwise.engine.data.dataset import digest
from branchwise.engine.errors import InputError
from branchwise.flows.config.compose import Config
from branchwise.flows.config.schedule import ScheduleConfig, ScheduledJob
from branchwise.flows.config.settings import Settings
from branchwise.flows.config.validation import validate
from branchwise.flows.process.home import home, login_file, own_login, worker_environment
from branchwise.flows.resources.inputs import load_problems
from branchwise.flows.resources.models import unload
from branchwise.flows.runs.prefect_api import connect
from branchwise.flows.schedule import jobs
from branchwise.flows.schedule.deployments import TAG, make_way, owner_tag, print_schedules
from branchwise.flows.schedule.server import prefect_server
from branchwise.flows.train_prm import flow as train_prm
from branchwise.flows.tune.plan import prepare as prepare_tuning

log = logging.getLogger(__name__)


def serve(compose: Callable[[Sequence[str]], Config]) -> None:
    """Serves the scheduled jobs until stopped. `compose` returns the command's config with further overrides."""
    schedule = validate(ScheduleConfig, compose(())["schedule"], "schedule")
    wanted = {name: job for name, job in schedule.jobs.items() if job}
    if not wanted:
        raise InputError("schedule.jobs is empty, so there is nothing to serve.")
    if schedule.work_pool:
        _check_pool(schedule.work_pool)
    times = {name: _times(name, job) for name, job in wanted.items()}
    configs = _split_problems(wanted, compose)
    baselines = {name: _check(name, job, configs[name]) for name, job in wanted.items()}
    unload()  # each run loads its models in a process of its own
    try:
        lock = FileLock(home() / "schedule.lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another `branchwise schedule` is serving from {home()}. Stop it first.") from None
    with lock, prefect_server(schedule.port) as url:
        connect()
        owner = owner_tag()
        paused = make_way(wanted, owner)
        runner = Runner(name=TAG, limit=None, pause_on_shutdown=False)
        for name, job in wanted.items():
            jobs.save_job(name, configs[name], baselines[name])
            flow: Any = {"evaluate": jobs.evaluation, "retrain": jobs.retraining, "tune": jobs.tuning}[job.flow]
            deployment: dict[str, Any] = {
                "name": name,
                "schedule": times[name],
                "paused": name in paused,
                "parameters": {"name": name},
                "tags": [TAG, owner, job.flow],
                "entrypoint_type": EntrypointType.MODULE_PATH,
            }
            if schedule.work_pool:
                variables = {"env": worker_environment()}
                flow.to_deployment(**deployment, job_variables=variables).apply(work_pool_name=schedule.work_pool)
            else:  # given the flow itself, a runner reads no entrypoint, pull step or job variable from the server
                runner.add_flow(flow, **deployment)
        print_schedules(wanted)
        if schedule.work_pool:
            log.info("The workers of %s run these jobs. They need Branchwise, and %s.", schedule.work_pool, home())
            return
        if own_login(url):
            log.info("The password of Prefect's UI is the line in %s", login_file(urlsplit(url).port or 0))
        log.info("Serving until stopped. Prefect: %s", redact(url).removesuffix("/api"))
        asyncio.run(runner.start())


def _check_pool(name: str) -> None:
    if not PREFECT_API_URL.value():
        raise InputError("schedule.work_pool names a pool on your Prefect server. Set PREFECT_API_URL.")
    connect()
    with get_client(sync_client=True) as prefect:
        try:
            prefect.read_work_pool(name)
        except ObjectNotFound:
            raise InputError(f"Prefect has no work pool {name}. Make one with `prefect work-pool create`.") from None


def _times(name: str, job: ScheduledJob) -> Schedule:
    if job.timezone not in available_timezones():
        raise InputError(f"schedule.jobs.{name}.timezone cannot be {job.timezone!r}. Give one such as Europe/Paris.")
    try:
        return Cron(job.cron, timezone=job.timezone)
    except ValueError:
        raise InputError(
            f"schedule.jobs.{name}.cron cannot be {job.cron!r}. Give the minute, hour, day, month and weekday, "
            "as in '0 2 * * *'."
        ) from None


def _split_problems(
    wanted: Mapping[str, ScheduledJob], compose: Callable[[Sequence[str]], Config]
) -> dict[str, Config]:
    """Returns each job's config. Retraining gets the train split, and an evaluation on the same data the test split."""
    configs = {}
    for name, job in wanted.items():
        with _naming(name):
            configs[name] = compose(job.overrides)
    retrained = [configs[name]["data"] for name, job in wanted.items() if job.flow == "retrain"]
    for data in retrained:
        data["split"] = "train"
    for data in (config["data"] for config in configs.values()):
        if not data["split"] and any((data["path"], data["hub"]) == (it["path"], it["hub"]) for it in retrained):
            data["split"] = "test"
    return configs


def _check(name: str, job: ScheduledJob, config: Config) -> str | None:
    """Validates a job before it is scheduled, and returns its pinned baseline. An alias need not resolve yet."""
    with _naming(name):
        settings = Settings.parse(config, "train-prm" if job.flow == "retrain" else job.flow)
        if settings.cascade.stages:
            raise InputError("A cascade cannot be scheduled. Schedule the jobs of each stage.")
        if job.flow != "evaluate":
            (train_prm.prepare if job.flow == "retrain" else prepare_tuning)(settings)
            return None
        problems = load_problems(settings)
        if not job.baseline:
            return None
        pinned = jobs.one_evaluation(job.baseline).summary
        if pinned["data_digest"] != digest(problems):
            raise InputError(f"The baseline {job.baseline} ran on other problems. Check data.split and data.limit.")
        return job.baseline if Path(job.baseline).expanduser().is_dir() else str(pinned["mlflow_run_id"])


@contextmanager
def _naming(job: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"In the scheduled job {job}: {error}") from None

"""The flows that schedules run.

A run gets its job's name and `RunOptions` from Prefect, and reads the config from a file in the home folder. So no
parameter can choose a `_target_`. Pydantic checks the parameters, since Prefect's own check first loads any block that
they refer to.
"""

import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from prefect import flow
from prefect.client.schemas.objects import State
from prefect.events import emit_event
from prefect.runtime import deployment, flow_run
from prefect.states import Cancelled, Completed
from pydantic import validate_call

from branchwise.engine.errors import CannotPassError, InputError, first_line
from branchwise.engine.evaluation.comparison import Evaluation, difference
from branchwise.engine.files import read_document, write_document
from branchwise.flows import deploy
from branchwise.flows.config.compose import upgraded, versioned
from branchwise.flows.config.run_options import Alias, Count, RunOptions
from branchwise.flows.config.schedule import job_file
from branchwise.flows.config.settings import Settings
from branchwise.flows.evaluate import evaluate_flow
from branchwise.flows.process.logs import log_to_stderr
from branchwise.flows.quantize import quantize_flow
from branchwise.flows.runs.prefect_api import REFUSED
from branchwise.flows.runs.prefect_internals import refuse_stored_results
from branchwise.flows.runs.recovery import close_flow_run
from branchwise.flows.runs.results import find_evaluations
from branchwise.flows.runs.run import Run
from branchwise.flows.schedule.alarm import judge
from branchwise.flows.tracking.connection import MlflowUnavailableError
from branchwise.flows.tracking.lookup import search_runs
from branchwise.flows.tracking.tracker import Tracker, client
from branchwise.flows.train_prm.flow import describe, train_prm_flow
from branchwise.flows.tune.flow import tune_flow

log = logging.getLogger(__name__)

ALARM = "branchwise.evaluation.regressed"
_FORMAT_VERSION = 1

refuse_stored_results()  # on import, since Prefect's engine may load one before it calls a flow


class RegressionError(Exception):
    """A scheduled evaluation is significantly less accurate than its baseline."""


def save_job(name: str, config: Mapping[str, Any], baseline: str | None) -> None:
    job = {"config": versioned(config), "baseline": baseline, "folder": str(Path.cwd())}
    write_document(job_file(name), _FORMAT_VERSION, job)


@flow(name="scheduled-evaluation", validate_parameters=False)
def evaluation(
    name: str,
    budget: Count | None = None,
    seed: int | None = None,
    limit: Count | None = None,
    alias: Alias | None = None,
) -> State | None:
    """A run with options is only measured: it raises no alarm, and becomes no baseline."""
    options = _checked(budget, seed, limit, alias)
    return _run_alone(name, "evaluate", options, _evaluate if options == RunOptions() else _measure)


@flow(name="scheduled-retraining", validate_parameters=False)
def retraining(name: str, seed: int | None = None, limit: Count | None = None) -> State | None:
    return _run_alone(name, "train-prm", _checked(None, seed, limit, None), _retrain)


@flow(name="scheduled-tuning", validate_parameters=False)
def tuning(name: str, seed: int | None = None, limit: Count | None = None) -> State | None:
    return _run_alone(name, "tune", _checked(None, seed, limit, None), _tune)


@validate_call
def _checked(budget: Count | None, seed: int | None, limit: Count | None, alias: Alias | None) -> RunOptions:
    return RunOptions(budget, seed, limit, alias)


def _run_alone(
    name: str, command: str, options: RunOptions, work: Callable[[str, Settings, str | None], State | None]
) -> State | None:
    """Runs a job under a file lock. A Prefect concurrency slot would stay taken if the machine went down."""
    log_to_stderr()
    if deployment.name not in (None, name):
        log.error("%s", message := f"A run of {deployment.name} cannot be that of another job. Leave `name` as it is.")
        raise InputError(message)
    try:
        lock = FileLock(job_file(name).with_suffix(".lock")).acquire(timeout=0)
    except Timeout:
        log.warning("%s is skipped, since its last run is still going.", name)
        return Cancelled(message="The run before it was still going.")
    with lock:
        try:
            _close_killed_runs(name)
            settings, baseline = _open_job(name, options, command)
            log.info("%s", settings.decided)
            return work(name, settings, baseline)
        except Exception as error:
            log.error("%s failed: %s", name, first_line(error))
            raise


def _close_killed_runs(name: str) -> None:
    with suppress(MlflowUnavailableError):  # the next run closes them
        for run in list(_own_runs(f"tags.schedule = '{name}' AND attributes.status = 'RUNNING'")):
            client().set_terminated(run.info.run_id, "KILLED")
            close_flow_run(run.data.tags["prefect_flow_run_id"])
    if (last := job_file(name).with_suffix(".last")).exists():
        close_flow_run(read_document(last, _FORMAT_VERSION)["prefect_flow_run_id"])
    write_document(last, _FORMAT_VERSION, {"prefect_flow_run_id": flow_run.id})


def _own_runs(condition: str) -> Iterator[Any]:
    """Searches the runs that this home started. Another team may have a job of the same name."""
    keys = ((run, run.data.tags.get("run_key", "")) for run in search_runs(condition))
    return (run for run, key in keys if key.isalnum() and Tracker(key).known)


def _measure(name: str, settings: Settings, _: str | None) -> None:
    evaluate_flow(settings)


def _evaluate(name: str, settings: Settings, pinned: str | None) -> None:
    run = evaluate_flow(settings)
    if not (nights := _nights(name, run, pinned)):
        log.info("%s has no earlier run on these problems, so this one becomes its baseline.", name)
        run.tracker.set_tags(verdict="first", good="true")
        return
    tonight = Evaluation.read(run.folder, run.name)
    verdict, baseline = judge(tonight, nights, one_evaluation, pinned is not None)
    found = difference(tonight, baseline)
    figures = {"gain": found.gain.value, "gain_low": found.gain.low, "gain_high": found.gain.high, "p": found.p_value}
    ids = {"run_id": run.tracker.run_id, "baseline_run_id": baseline.summary["mlflow_run_id"]}
    run.tracker.log_metrics(figures)
    run.tracker.set_tags(verdict=verdict, good=str(verdict != "worse").lower(), baseline_run_id=ids["baseline_run_id"])
    change = f"{found.gain.value:+.1%} ({found.gain.low:+.1%} to {found.gain.high:+.1%}) against {baseline.name}"
    if verdict == "worse":
        run.tracker.set_status("FAILED")
        emit_event(ALARM, {"prefect.resource.id": f"branchwise.schedule.{name}"}, payload=figures | ids)
        raise RegressionError(f"Accuracy is significantly worse: {change}.")
    log.info("%s is %s: %s.", name, verdict, change)


def _tune(name: str, settings: Settings, _: str | None) -> None:
    run = tune_flow(settings)
    log.info("%s\nFiles: %s", run.summary["recommendation"], run.folder)


def _retrain(name: str, settings: Settings, _: str | None) -> State | None:
    try:
        best = train_prm_flow(settings).summary
    except CannotPassError as error:  # a week with too few labels is no failure
        log.info("%s", error)
        return Completed(name=REFUSED, message=str(error))
    log.info("%s", describe(best))
    if not best["promoted"]:
        return Completed(name=REFUSED, message=best["reason"])
    if settings.verifier.kind != "head":
        quantized = quantize_flow(settings.with_verifier(uri=best["uri"])).summary
        log.info("%s", describe(quantized))
        best = quantized if quantized["promoted"] else best
    if settings.deploy.on_promotion:
        settings = replace(settings.with_verifier(uri=best["uri"]), data=replace(settings.data, split="test"))
        log.info("%s", deploy.describe(deploy.deploy_flow(settings).summary))
    return None


def _open_job(name: str, options: RunOptions, command: str = "evaluate") -> tuple[Settings, str | None]:
    job = read_document(job_file(name), _FORMAT_VERSION)
    os.chdir(job["folder"])  # the base of the job's relative paths
    settings = options.apply(upgraded(job["config"]), command)
    run_name = f"{name}, {time.strftime('%Y-%m-%d %H:%M:%S UTC', time.gmtime())}"
    return replace(settings, output=None, run_name=run_name, tags={**settings.tags, "schedule": name}), job["baseline"]


def one_evaluation(reference: str) -> Evaluation:
    baseline, *others = find_evaluations(reference)
    if others:
        raise InputError(f"The baseline {reference} holds {len(others) + 1} evaluations. Name one of them.")
    return baseline


def _nights(name: str, run: Run, pinned: str | None) -> list[str]:
    """Returns the baseline and the good runs since. Unless pinned, it is the first run, or the last that was better."""
    tags = {"schedule": name, "good": "true", "data_digest": run.summary["data_digest"]}
    good = _own_runs(" AND ".join(f"tags.{key} = '{value}'" for key, value in tags.items()))
    if pinned:
        own = one_evaluation(pinned).summary["mlflow_run_id"]
        return [pinned, *reversed([each.info.run_id for each in good if each.data.tags.get("baseline_run_id") == own])]
    nights = []
    for each in good:
        nights.append(each.info.run_id)
        if each.data.tags["verdict"] != "within noise":
            break
    return nights[::-1]

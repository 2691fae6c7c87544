"""`evaluate` under Hydra's own runner, which a sweeper, a launcher or any other `hydra.*` setting calls for."""

import logging
from functools import partial
from pathlib import Path

from branchwise.engine.errors import InputError
from branchwise.flows import evaluate, sweep
from branchwise.flows.cli.invocation import Invocation
from branchwise.flows.cli.results import print_evaluation, print_sweep
from branchwise.flows.config.checks import check_command
from branchwise.flows.config.compose import Config
from branchwise.flows.config.settings import Settings
from branchwise.flows.process.logs import log_to_stderr
from branchwise.flows.runs.prefect_api import connect
from branchwise.flows.runs.run import Run, folder_for

log = logging.getLogger(__name__)


def main(invocation: Invocation) -> None:
    if (command := invocation.arguments.command) != "evaluate":
        key = min(invocation.hydra.settings)
        raise InputError(f"{command} would ignore hydra.{key}. Only `branchwise evaluate` takes Hydra's own settings.")
    runner = invocation.hydra
    multirun = invocation.arguments.multirun or runner.multirun
    settings = _parse(runner.config(multirun))
    log.info("%s", settings.decided)
    connect()
    if not multirun:
        runner.run(_alone, folder_for("evaluate", settings), multirun)
        return

    def drive(parent: Run) -> None:
        runner.run(partial(_trial, parent.folder), parent.folder, multirun)

    print_sweep(run := sweep.driven_sweep_flow(settings, drive), settings.choose)
    run.print_whereabouts()


def _parse(config: Config) -> Settings:
    settings = Settings.parse(config)
    check_command(settings, "evaluate")
    if settings.cascade.stages:
        raise InputError("A cascade is evaluated by itself, with no hydra.* setting.")
    return settings


def _alone(config: Config, label: str) -> float:
    print_evaluation(run := evaluate.evaluate_flow(_parse(config)))
    run.print_whereabouts()
    return float(run.summary["accuracy"])


def _trial(parent: Path, config: Config, label: str) -> float:
    log_to_stderr()  # a launcher's process starts bare
    connect()
    return float(sweep.trial(parent, _parse(config), label).summary["accuracy"])

"""The public flows, for a team's own Prefect. Each takes the command's Hydra overrides, and returns its summary."""
# ruff: noqa: E402

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from inspect import unwrap
from typing import Any

from branchwise.flows.process.home import home, prepare_environment

prepare_environment(own_prefect=False)  # before MLflow and transformers are imported

from prefect import flow, get_client
from prefect.context import FlowRunContext
from prefect.logging.handlers import APILogHandler

from branchwise.engine.errors import InputError
from branchwise.flows import cascade as cascading
from branchwise.flows import deploy as deploying
from branchwise.flows import evaluate as evaluating
from branchwise.flows import pipeline as whole
from branchwise.flows import quantize as quantizing
from branchwise.flows.config.checks import check_command
from branchwise.flows.config.compose import compose_all, with_defaults
from branchwise.flows.config.run_options import Alias, Count, RunOptions, is_harmless
from branchwise.flows.config.settings import Settings
from branchwise.flows.runs.prefect_api import final_state
from branchwise.flows.runs.prefect_internals import own_temporary_server
from branchwise.flows.runs.run import Run
from branchwise.flows.tracking.tracker import outbox
from branchwise.flows.train_prm import flow as training

__all__ = ["deploy", "evaluate", "pipeline", "quantize", "train_prm"]

log = logging.getLogger(__name__)

own_temporary_server()  # with a login, in place of Prefect's own. It starts only if a flow runs with no server set


def _public(command: str, purpose: str, work: Callable[[Settings], Run], *defaults: str) -> Any:
    def run(
        overrides: list[str] | None = None,
        budget: Count | None = None,
        seed: int | None = None,
        limit: Count | None = None,
        alias: Alias | None = None,
    ) -> Any:
        _refuse_remote_overrides(overrides := overrides or [])
        config = compose_all(with_defaults(defaults, overrides))[0]
        settings = RunOptions(budget, seed, limit, alias).apply(config, command)
        check_command(settings, command)
        home().mkdir(parents=True, exist_ok=True)
        with _logging_to_prefect():
            log.info("%s", settings.decided)
            outbox.reach()
            summary = work(settings).summary
        return final_state(summary, summary)

    run.__name__ = run.__qualname__ = command.replace("-", "_")  # a deployment imports the flow by this name
    return flow(name=f"branchwise-{command}", description=purpose)(run)


def _evaluate(settings: Settings) -> Run:
    cascaded = settings.cascade.stages and not settings.url
    if cascaded:
        cascading.prepare(settings)
    run: Run = unwrap(cascading.cascade_flow if cascaded else evaluating.evaluate_flow)(settings)
    return run


def _pipeline(settings: Settings) -> Run:
    whole.prepare(settings)
    run: Run = unwrap(whole.pipeline_flow)(settings)
    return run


def _refuse_remote_overrides(overrides: Sequence[str]) -> None:
    """Whoever starts a run of a deployment may not choose code or files. Only the deployment itself does."""
    context = FlowRunContext.get()
    if not (context and context.flow_run and context.flow_run.deployment_id):
        return
    with get_client(sync_client=True) as prefect:
        fixed = prefect.read_deployment(context.flow_run.deployment_id).parameters.get("overrides") or []
    if [each for each in overrides if not is_harmless(each)] != [each for each in fixed if not is_harmless(each)]:
        raise InputError("A run of a deployment keeps its overrides. It may set only budget, seed, limit and alias.")


@contextmanager
def _logging_to_prefect() -> Iterator[None]:
    logger, handler = logging.getLogger("branchwise"), APILogHandler()
    if not any(isinstance(each, APILogHandler) for each in logger.handlers):
        logger.addHandler(handler)
    logger.setLevel(logger.level or logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)


evaluate = _public("evaluate", "Measures the accuracy and cost of a search.", _evaluate)
train_prm = _public("train-prm", "Trains and gates a verifier.", unwrap(training.train_prm_flow), "verifier=head")
quantize = _public("quantize", "Makes an FP8 version of a verifier.", unwrap(quantizing.quantize_flow), "verifier=prm")
deploy = _public("deploy", "Tries a release on canaries, and serves it.", unwrap(deploying.deploy_flow))
pipeline = _public("pipeline", "Trains a verifier, and evaluates it beside the baselines.", _pipeline, "verifier=head")

"""The public flows, for a team's own Prefect. Each takes what its command takes, and returns its results."""
# ruff: noqa: E402

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from inspect import unwrap
from pathlib import Path
from typing import Any

from branchwise.flows.process.home import home, prepare_environment

prepare_environment(own_prefect=False)  # before MLflow and transformers are imported

from prefect import flow, get_client
from prefect.context import FlowRunContext
from prefect.logging.handlers import APILogHandler

from branchwise.engine.errors import InputError
from branchwise.engine.evaluation.decision import Limits
from branchwise.engine.export.rows import Format
from branchwise.engine.files import writing_lines
from branchwise.flows import cascade as cascading
from branchwise.flows import compare as comparing
from branchwise.flows import deploy as deploying
from branchwise.flows import evaluate as evaluating
from branchwise.flows import export as exporting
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
from branchwise.flows.tune import flow as tuning

__all__ = ["compare", "deploy", "evaluate", "export", "pipeline", "quantize", "train_prm", "tune"]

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


@flow(name="branchwise-compare")
def compare(
    runs: list[str | Path],
    report: Path | None = None,
    max_gflop: float | None = None,
    max_latency: float | None = None,
    max_tokens: float | None = None,
) -> dict[str, Any]:
    """Compares evaluations with the first, paired by problem."""
    _refuse_remote_files(runs=runs, report=report)
    with _logging_to_prefect():
        return comparing.compare(list(map(str, runs)), report, Limits(max_gflop, max_latency, max_tokens)).summary


@flow(name="branchwise-export", persist_result=False)  # the rows may be clients' text
def export(
    run: str | Path,
    format: Format = "sft",
    output: Path | None = None,
    test: list[Path] | None = None,
) -> list[dict[str, Any]] | Path:
    """Returns the solutions to training problems as rows for TRL, or writes them to `output` and returns that."""
    _refuse_remote_files(run=run, output=output, test=test)
    with _logging_to_prefect():
        rows = exporting.export(str(run), format, test or ())
        if output is None:
            return list(rows)
        with writing_lines(output.expanduser(), private=True) as write:
            for row in rows:
                write(row)
    return output


def _deployed_parameters() -> dict[str, Any] | None:
    """Returns the parameters of the deployment that this is a run of, if it is one."""
    context = FlowRunContext.get()
    if not (context and context.flow_run and context.flow_run.deployment_id):
        return None
    with get_client(sync_client=True) as prefect:
        return prefect.read_deployment(context.flow_run.deployment_id).parameters


def _refuse_remote_overrides(overrides: Sequence[str]) -> None:
    """Whoever starts a run of a deployment may not choose code or files. Only the deployment itself does."""
    if (parameters := _deployed_parameters()) is None:
        return
    fixed = parameters.get("overrides") or []
    if [each for each in overrides if not is_harmless(each)] != [each for each in fixed if not is_harmless(each)]:
        raise InputError("A run of a deployment keeps its overrides. It may set only budget, seed, limit and alias.")


def _refuse_remote_files(**given: Any) -> None:
    def paths(value: Any) -> list[Path]:
        return [Path(each) for each in (value if isinstance(value, list) else [value]) if each]

    if (fixed := _deployed_parameters()) is not None and any(paths(given[k]) != paths(fixed.get(k)) for k in given):
        raise InputError(f"A run of a deployment keeps its {', '.join(given)}, since they name files.")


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
tune = _public("tune", "Finds the most accurate way to answer within a limit.", unwrap(tuning.tune_flow))
train_prm = _public("train-prm", "Trains and gates a verifier.", unwrap(training.train_prm_flow), "verifier=head")
quantize = _public("quantize", "Makes an FP8 version of a verifier.", unwrap(quantizing.quantize_flow), "verifier=prm")
deploy = _public("deploy", "Tries a release on canaries, and serves it.", unwrap(deploying.deploy_flow))
pipeline = _public("pipeline", "Trains a verifier, and evaluates it beside the baselines.", _pipeline, "verifier=head")

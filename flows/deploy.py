"""`deploy`: starts a release behind the gateway's address, tries it on canaries, and only then gives it the traffic."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from branchwise.engine.concurrency import run_sync
from branchwise.engine.data.columns import MAX_PROBLEMS
from branchwise.engine.errors import InputError, WorkerError, first_line
from branchwise.engine.problem import Problem, family
from branchwise.engine.serving.canary import CanaryResult, try_candidate
from branchwise.engine.serving.config import Release
from branchwise.engine.serving.messages import Outcome
from branchwise.engine.serving.server import listen
from branchwise.flows.config.settings import Settings
from branchwise.flows.resources.deployment import Deployment
from branchwise.flows.resources.inputs import load_problems
from branchwise.flows.resources.models import unload
from branchwise.flows.resources.release import make_release
from branchwise.flows.resources.verifiers import locate_verifier
from branchwise.flows.runs.prefect_api import run_flow, stage
from branchwise.flows.runs.run import Run, open_run

log = logging.getLogger(__name__)


@run_flow("deploy")
def deploy_flow(settings: Settings) -> Run:
    """Fails if the release is refused."""
    release, problems = stage(prepare)(settings)
    if settings.verifier.stored:  # the logged config names the version, since an alias moves on
        settings = settings.with_verifier(uri=release.verifier)
    name = f"deploy {settings.model_name} + {release.verifier}"
    with open_run("deploy", name, settings, generator_digest=release.generator, verifier=release.verifier) as run:
        if not (repeated := run.finished):
            verdict = roll_out(run, settings, release, problems)
            what = {"url": release.serve.url, "model": release.model, "verifier": release.verifier}
            figures = {f"canary_{key}": value for key, value in verdict.figures.items()}
            run.finish({"deployed": verdict.passed, "reason": verdict.reason, **what, **figures})
        if not (repeated or run.summary["deployed"]):
            raise InputError(f"The release is refused, and what was served stays as it was. {run.summary['reason']}")
    if repeated:  # what is served may have changed since
        raise InputError(f"{run.folder} holds a deployment that has ended. Choose another output to deploy again.")
    return run


def prepare(settings: Settings) -> tuple[Release, list[Problem]]:
    if (deployment := Deployment(settings.serve)).running:
        deployment.require_same_version()
        deployment.require_same_key()
    else:
        listen(settings.serve).close()
    stored = locate_verifier(settings)
    problems = _canaries(settings, stored.trained_on if stored else frozenset())
    return make_release(settings, stored), problems


def _canaries(settings: Settings, trained_on: frozenset[str]) -> list[Problem]:
    """Returns the user's problems that can test a release. The built-in ones say nothing about another task."""
    if not (settings.data.path or settings.data.hub.id):
        if settings.deploy.min_accuracy:
            raise InputError("deploy.min_accuracy needs problems to measure on. Set data.path.")
        return []
    problems = load_problems(settings, limit=MAX_PROBLEMS)
    if settings.data.split in ("all", "train"):
        return problems
    if not (unseen := [problem for problem in problems if family(problem.question) not in trained_on]):
        raise InputError("The verifier was trained on all of these problems. Give others, or set data.split=all.")
    return unseen


@stage
def roll_out(run: Run, settings: Settings, release: Release, problems: Sequence[Problem]) -> CanaryResult:
    deployment = Deployment(release.serve)
    note = {"run_key": run.tracker.key, "mlflow_run_id": run.tracker.run_id, "seconds": settings.deploy.summary_seconds}

    async def try_and_switch() -> CanaryResult:
        async with deployment.connected() as channel:
            try:
                async with asyncio.timeout(settings.deploy.start_seconds):
                    await channel.call("prepare", release=asdict(release))
            except TimeoutError:
                return CanaryResult(False, "It has not started within deploy.start_seconds.", {})
            except (InputError, WorkerError) as error:
                return CanaryResult(False, f"It does not start: {first_line(error)}", {})
            places, started = asyncio.Semaphore(release.concurrency), time.monotonic()

            async def search(question: str, candidate: bool) -> Outcome | None:
                async with places:
                    found = await channel.call("search", question=question, candidate=candidate)
                return Outcome(**found) if found else None

            verdict = await try_candidate(search, problems, settings.deploy, settings.active_task)
            seconds = time.monotonic() - started
            if verdict.passed:
                await channel.call("switch", note=note | {"reason": verdict.reason})
            return replace(verdict, figures=verdict.figures | {"seconds": seconds})

    unload()  # what earlier stages have loaded
    with deployment.changing():
        deployment.start()
        log.info("Starting the release. The gateway's log is in %s", deployment.folder)
        return run_sync(try_and_switch())


def describe(summary: dict[str, Any]) -> str:
    return f"Serving {summary['model']} with {summary['verifier']} at {summary['url']}\n{summary['reason']}"

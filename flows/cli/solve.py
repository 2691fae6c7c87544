"""`solve`: one question, with no flow and no tracking."""

import logging

from branchwise.engine.cascade import Stage, search_stages
from branchwise.engine.concurrency import run_sync
from branchwise.engine.errors import InputError
from branchwise.engine.search.decision import name_of
from branchwise.engine.tasks.code.suite import Suite
from branchwise.flows.cli.invocation import Invocation
from branchwise.flows.config.checks import advice
from branchwise.flows.config.settings import Settings
from branchwise.flows.process.console import plain
from branchwise.flows.resources.models import load_engine, make_room_for
from branchwise.flows.resources.stages import check_stages, earlier_stages
from branchwise.flows.resources.verifiers import locate_verifier, open_verifier

log = logging.getLogger(__name__)


def main(invocation: Invocation) -> None:
    for settings in invocation.jobs:
        _solve(settings, invocation.arguments.question)


def _solve(settings: Settings, question: str) -> None:
    settings.cascade.require_thresholds()
    check_stages(settings)
    make_room_for(settings)
    strategy = settings.strategy(open_verifier(settings, locate_verifier(settings)))
    tests = [line.strip() for line in question.splitlines() if line.strip().startswith("assert ")]
    if strategy.verifier and strategy.verifier.needs_public and not tests:
        raise InputError(
            "verifier=tests needs public tests. Put them in the question, as lines that start with assert."
        )
    for warning in advice(settings):
        log.warning("%s", warning)
    last = Stage(next(reversed(settings.cascade.stages), ""), engine := load_engine(settings), strategy)
    stages = [*earlier_stages(settings, engine.generator), last]
    public = Suite(tests).dumps() if tests else None
    stage, result = run_sync(search_stages(stages, lambda each, _: each.engine.search(question, each.strategy, public)))
    for step in result.steps:
        score = "" if step.score is None else f"{step.score:.2f}"
        print(f"{score:>4}  " + plain(step.text.strip()).replace("\n", "\n      "))
    if result.answer is not None:
        print(f"\nAnswer: {plain(result.answer)}")
    elif not result.finished:
        print(f"\nNo answer. The best path is unfinished: {result.stop}.")
    elif name_of(settings.task) == "auto":
        print("\nThe replies agree on no short answer, so this is the best-scored one.")
    else:
        print("\nNo answer could be read from any reply, so this is the best-scored one.")
    if stage.name:
        print(f"Stage: {stage.name}")
    if result.unscored_steps:
        print(f"{result.unscored_steps} steps lay beyond the verifier's context, and have no score.")
    usage = result.usage
    flops = "" if usage.flops is None else f"{usage.flops / 1e9:.0f} GFLOP, "
    print(
        f"Usage: {usage.prompt_tokens} prompt, {usage.generated_tokens} generated and {usage.scored_tokens} scored "
        f"tokens, {flops}{len(result.tree)} steps, {len(result.responses)} finished solutions"
    )

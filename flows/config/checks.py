"""Whether settings that are valid suit a command, and each other."""

from branchwise.engine.errors import InputError
from branchwise.flows.config.settings import Settings


def check_command(settings: Settings, command: str) -> None:
    """Refuses the settings that a command would ignore."""
    if command != "evaluate" and settings.url:
        raise InputError(f"url is for evaluate, and {command} would not use it. Leave it out.")
    if command not in ("solve", "evaluate", "serve", "deploy") and settings.cascade.stages:
        raise InputError(f"cascade is for solve, evaluate, serve and deploy, and {command} would not use it.")


def check_servable(settings: Settings) -> None:
    settings.serve.admit(settings.budget)
    settings.cascade.require_thresholds()
    for stage in settings.stages.values():
        check_servable(stage)
    if settings.verifier.runs_tests:
        raise InputError("The gateway runs no test that a request brings, so it cannot use verifier=tests.")


def advice(settings: Settings) -> list[str]:
    """Returns warnings about settings that go badly together."""
    room, prompt = min(settings.budget, settings.prompt.max_tokens), settings.prompt
    if not prompt.thinking or (prompt.thinking_budget is not None and prompt.thinking_budget < room):
        return []
    return [
        f"A thought may use all {room} tokens that budget and prompt.max_tokens allow, and leave no answer. "
        "Set prompt.thinking_budget below that."
    ]

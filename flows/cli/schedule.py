"""`schedule`, and `schedule list | pause | resume | remove`, which does not wait for torch."""

from branchwise.engine.errors import InputError
from branchwise.flows.cli.invocation import Invocation
from branchwise.flows.process.home import home

_ACTIONS = {"list": 0, "pause": 1, "resume": 1, "remove": 1}  # with the number of names that each takes
_USAGE = "Write `schedule [OVERRIDES]`, `schedule list`, or `schedule pause|resume|remove NAME`."


def serve(invocation: Invocation) -> None:
    if invocation.arguments.multirun:
        raise InputError(_USAGE)
    from branchwise.flows.schedule import runner

    runner.serve(lambda more: invocation.compose([*invocation.arguments.overrides, *more])[0])


def manage(invocation: Invocation) -> None:
    words = invocation.actions
    if invocation.arguments.multirun or invocation.arguments.cfg or _ACTIONS.get(words[0]) != len(words) - 1:
        raise InputError(_USAGE)
    home().mkdir(parents=True, exist_ok=True)  # before Prefect is imported
    from branchwise.flows.schedule import deployments

    deployments.manage(words[0], words[-1])

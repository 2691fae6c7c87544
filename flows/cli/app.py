"""The `branchwise` command. Each subcommand imports what it needs only when it runs, so that help is instant."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from branchwise.engine.errors import InputError
from branchwise.flows.process.home import home, prepare_environment
from branchwise.flows.process.signals import as_command


class _Command(NamedTuple):
    purpose: str
    example: str
    defaults: tuple[str, ...] = ()  # overrides that come before the user's


# Each but `schedule` is the `main` of the module of the same name.
_CONFIGURED = {
    "solve": _Command("answer one question", '"Ann has 3 bags of 4 pears. How many pears?" search=beam'),
    "pipeline": _Command(
        "train a verifier, then evaluate it beside greedy decoding and majority voting",
        "data.path=problems.jsonl data.limit=200",
        ("verifier=head",),
    ),
    "evaluate": _Command("measure the accuracy and cost of a search", "data=gsm8k data.limit=100 search=mcts"),
    "train-prm": _Command(
        "train a verifier, register it, and promote it if it passes the gate",
        "verifier=prm labels.path=labels.jsonl train.ranks=2",
        ("verifier=head",),
    ),
    "quantize": _Command(
        "make and register an FP8 version of a separate verifier",
        "verifier.uri=models:/my-prm@champion",
        ("verifier=prm",),
    ),
    "serve": _Command("answer OpenAI's API until stopped", "verifier=prm verifier.workers=2 serve.port=8000"),
    "deploy": _Command(
        "try a release on canaries, then serve it in the background; or: status, stop, rollback",
        "verifier=prm verifier.uri=models:/my-prm@champion-fp8",
    ),
    "rollback": _Command("give @champion back to the version before", "registry.name=my-prm", ("verifier=head",)),
    "schedule": _Command(
        "serve scheduled evaluation and retraining; or: list, pause NAME, resume NAME, remove NAME",
        "data.path=problems.csv schedule.jobs.nightly-evaluation.timezone=Europe/Paris",
        ("verifier=head",),
    ),
    "plan": _Command("calculate how many searches fit on a GPU", "model=smollm2-1.7b plan.memory_gb=24 plan.paths=8"),
    "bench": _Command(
        "measure speed and memory beside llama.cpp and transformers", "workload=long-prefix", ("model=smollm2-135m",)
    ),
}
# Each is the function of the same name in `inspection`.
_ON_FILES = {
    "inspect": _Command("print a problem or label file as it is understood", "problems.csv data.columns.answer=Key"),
    "grade": _Command("print rows that have `answer` and `response` again, with `correct`", "responses.jsonl"),
}
_COMPARE = _Command("compare evaluations with the first, paired by problem", "runs/majority runs/beam")
_HOST = _Command("start the workers of a gateway that names this socket in verifier.socket", "/sockets/verifiers")
_SCHEDULE_ACTIONS = {"list": 0, "pause": 1, "resume": 1, "remove": 1}  # with the number of names that each takes
_DEPLOY_ACTIONS = ("status", "stop", "rollback")


def main(argv: Sequence[str] | None = None) -> None:
    prepare_environment()
    arguments = _parse(sys.argv[1:] if argv is None else argv)
    with as_command():
        _run(arguments)


def _run(arguments: argparse.Namespace) -> None:
    name = arguments.command
    if name in _ON_FILES:
        getattr(import_module("branchwise.flows.cli.inspect"), name)(arguments.file, arguments.overrides)
        return
    if name == "host-verifiers":
        import_module("branchwise.flows.cli.host_verifiers").main(arguments.socket)
        return
    if name == "compare":
        import_module("branchwise.flows.cli.compare").main(arguments.runs, arguments.report)
        return
    if name == "schedule" and not arguments.cfg:
        _schedule(arguments)
        return
    if name == "deploy" and _words(arguments):
        _manage_deployment(arguments)
        return
    from branchwise.flows.config.compose import compose_all, to_yaml

    configs = compose_all(_overrides(arguments), arguments.multirun, arguments.config_dir, arguments.config_name)
    if arguments.cfg:
        print("---\n".join(map(to_yaml, configs)), end="")
        return
    from branchwise.flows.config.settings import Settings

    jobs = [Settings.parse(config) for config in configs]  # a mistake in any of them stops them all now
    if name in ("serve", "deploy") and len(jobs) > 1:
        raise InputError(f"{name} runs one config. Leave out --multirun.")
    if name != "evaluate" and any(settings.url for settings in jobs):
        raise InputError(f"url is for evaluate, and {name} would not use it. Leave it out.")
    if name not in ("solve", "serve", "plan"):
        home().mkdir(parents=True, exist_ok=True)  # Prefect makes its own folder there when it is imported
    if name == "evaluate" and len(jobs) > 1:
        import_module("branchwise.flows.sweep").main(jobs)
        return
    command = import_module(f"branchwise.flows.{name.replace('-', '_')}").main
    for settings in jobs:
        command(settings, arguments.question) if name == "solve" else command(settings)


def _overrides(arguments: argparse.Namespace) -> list[str]:
    """The user's, after the command's own. Those would outrank a recipe or a whole config, and so give way to them."""
    whole = arguments.config_name or any(word.startswith("recipe=") for word in arguments.overrides)
    return [*(() if whole else _CONFIGURED[arguments.command].defaults), *arguments.overrides]


def _words(arguments: argparse.Namespace) -> list[str]:
    """Those that come before the overrides."""
    return list(takewhile(lambda word: "=" not in word and not word.startswith("~"), arguments.overrides))


def _manage_deployment(arguments: argparse.Namespace) -> None:
    from branchwise.engine.serving.config import ServeConfig
    from branchwise.flows.config.compose import compose_all
    from branchwise.flows.config.validation import validate

    action, *overrides = arguments.overrides
    if arguments.multirun or arguments.cfg or action not in _DEPLOY_ACTIONS:
        raise InputError("Write `deploy [OVERRIDES]`, or `deploy status|stop|rollback [serve.port=N]`.")
    config = compose_all(overrides, False, arguments.config_dir, arguments.config_name)[0]
    import_module("branchwise.flows.resources.deployment").manage(
        action, validate(ServeConfig, config.get("serve", {}), "serve")
    )


def _schedule(arguments: argparse.Namespace) -> None:
    from branchwise.flows.config.compose import Config, compose_all

    words = _words(arguments)
    if arguments.multirun or (words and _SCHEDULE_ACTIONS.get(words[0]) != len(words) - 1):
        raise InputError("Write `schedule [OVERRIDES]`, `schedule list`, or `schedule pause|resume|remove NAME`.")

    def compose(more: Sequence[str]) -> Config:
        return compose_all([*_overrides(arguments), *more], False, arguments.config_dir, arguments.config_name)[0]

    home().mkdir(parents=True, exist_ok=True)
    if words:
        import_module("branchwise.flows.schedule.deployments").manage(words[0], words[-1])
    else:
        import_module("branchwise.flows.schedule.runner").serve(compose)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="branchwise", description="Verifier-guided tree search for language models.")
    parser.add_argument("--version", action="version", version=version("branchwise"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (purpose, example, _) in (
        _CONFIGURED | {"compare": _COMPARE, "host-verifiers": _HOST} | _ON_FILES
    ).items():
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.epilog = f"example: branchwise {name} {example}"
        command.set_defaults(command=name)
        if name == "host-verifiers":
            command.add_argument("socket", type=Path)
            continue
        if name == "compare":
            command.add_argument(
                "runs", nargs="+", metavar="RUN", help="an output folder, or an MLflow run's id or name"
            )
            command.add_argument("--report", type=Path, metavar="FILE.html", help="also write a report of the runs")
            continue
        if name in _ON_FILES:
            command.add_argument("file", type=Path)
            purpose = "the column that holds the question, answer or id; for grade, the answer or response"
            command.add_argument("overrides", nargs="*", metavar="data.columns.ROLE=NAME", help=purpose)
            continue
        if name == "solve":
            command.add_argument("question")
        command.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
        command.add_argument("-m", "--multirun", action="store_true", help="run each combination of KEY=A,B in turn")
        command.add_argument("-c", "--cfg", choices=["job"], help="print the config, and run nothing")
        command.add_argument("-cd", "--config-dir", type=Path, help="a folder of your own configs")
        command.add_argument("-cn", "--config-name", help="a whole config in that folder, such as a run's `config`")
    if argv and argv[0] in commands.choices:  # only a parser with no subcommands lets flags stand between overrides
        return commands.choices[argv[0]].parse_intermixed_args(argv[1:])
    return parser.parse_args(argv)

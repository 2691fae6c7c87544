"""The table of commands. Each one's module is imported only when it runs, so that help is instant."""

import argparse
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

from branchwise.engine.errors import InputError
from branchwise.flows.cli.invocation import Invocation
from branchwise.flows.process.home import home, prepare_environment
from branchwise.flows.process.imports import importing
from branchwise.flows.process.signals import as_command


def _overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
    parser.add_argument("-m", "--multirun", action="store_true", help="run each combination of KEY=A,B in turn")
    parser.add_argument("-c", "--cfg", choices=["job", "hydra", "all"], help="print the config, and run nothing")
    parser.add_argument("--resolve", action="store_true", help="with --cfg: resolve Hydra's own interpolations too")
    parser.add_argument("-p", "--package", help="with --cfg: print only this section")
    topics = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
    parser.add_argument("-i", "--info", nargs="?", const="all", choices=topics, help="print how Hydra composes it")
    parser.add_argument("-cd", "--config-dir", type=Path, help="a folder of your own configs")
    parser.add_argument("-cn", "--config-name", help="a whole config in that folder, such as a run's `config`")


def _question(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("question")
    _overrides(parser)


def _file(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path)
    purpose = "how to read it: data.columns.ROLE, data.template, data.header, data.encoding, task or grader"
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help=purpose)


def _labels(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path)
    parser.add_argument(
        "--threshold", type=float, help="the score under which a step is wrong. Default: the verifier's own"
    )
    parser.add_argument("--any-task", action="store_true", help="score solutions of another task than the verifier's")
    _overrides(parser)


def _runs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="an output folder, or an MLflow run's id or name")
    parser.add_argument("--report", type=Path, metavar="FILE.html", help="also write a report of the runs")
    parser.add_argument("--max-gflop", type=float, help="name the best run within this compute for a problem")
    parser.add_argument("--max-latency", type=float, help="name the best run within this p90 latency, in seconds")
    parser.add_argument("--max-tokens", type=float, help="name the best run within these sampled tokens for a problem")


def _export(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run", metavar="RUN", help="an output folder, an MLflow run's id or name, or a gateway's record"
    )
    purpose = "sft: the best right solutions; dpo: pairs of a right and a wrong one; kto: all, each with its label"
    parser.add_argument("--format", choices=["sft", "dpo", "kto"], default="sft", help=purpose)
    purpose = "a file of further test problems to leave out, with their variants"
    parser.add_argument("--test", type=Path, action="append", default=[], metavar="FILE", help=purpose)


def _socket(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("socket", type=Path)


def _server(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("server", nargs="?", default="mlflow", choices=["mlflow", "prefect"])
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, help="5000 for MLflow, and 4200 for Prefect")


class _Command(NamedTuple):
    entry: str  # MODULE:FUNCTION in this package, which takes an `Invocation`
    purpose: str
    example: str
    defaults: tuple[str, ...] = ()  # overrides that come before the user's
    arguments: Callable[[argparse.ArgumentParser], None] = _overrides
    actions: str | None = None  # the entry for action words, such as `status`
    uses_prefect: bool = False


_HEAD = ("verifier=head",)
_COMMANDS = {
    "solve": _Command(
        "solve:main",
        "answer one question",
        '"Ann has 3 bags of 4 pears. How many pears?" search=beam',
        arguments=_question,
    ),
    "tune": _Command(
        "tune:main",
        "find the most accurate model, prompt and search within a limit, and write it to best.yaml",
        "data.path=problems.csv tune.models=[smollm2-360m,olmo-2-1b] choose.max_gflop=1000",
        uses_prefect=True,
    ),
    "pipeline": _Command(
        "run_flows:run_pipeline",
        "train a verifier, then evaluate it beside greedy decoding and majority voting",
        "data.path=problems.jsonl data.limit=200",
        _HEAD,
        uses_prefect=True,
    ),
    "evaluate": _Command(
        "evaluate:main",
        "measure the accuracy and cost of a search",
        "data=gsm8k data.limit=100 search=mcts",
        uses_prefect=True,
    ),
    "train-prm": _Command(
        "run_flows:run_train_prm",
        "train a verifier, register it, and promote it if it passes the gate",
        "verifier=prm labels.path=labels.jsonl train.ranks=2",
        _HEAD,
        uses_prefect=True,
    ),
    "score": _Command(
        "score:main",
        "print a label file's solutions with a verifier's step scores, and measure it on them",
        "labels.jsonl verifier=prm",
        arguments=_labels,
    ),
    "quantize": _Command(
        "run_flows:run_quantize",
        "make and register an FP8 version of a separate verifier",
        "verifier.uri=models:/my-prm@champion",
        ("verifier=prm",),
        uses_prefect=True,
    ),
    "serve": _Command(
        "serve:main", "answer OpenAI's API until stopped", "verifier=prm verifier.workers=2 serve.port=8000"
    ),
    "deploy": _Command(
        "run_flows:run_deploy",
        "try a release on canaries, then serve it in the background; or: status, stop, resume, rollback",
        "verifier=prm verifier.uri=models:/my-prm@champion-fp8",
        actions="deployment:manage",
        uses_prefect=True,
    ),
    "rollback": _Command("rollback:main", "give @champion back to the version before", "registry.name=my-prm", _HEAD),
    "schedule": _Command(
        "schedule:serve",
        "serve scheduled evaluation and retraining; or: list, pause NAME, resume NAME, remove NAME",
        "data.path=problems.csv schedule.jobs.nightly-evaluation.timezone=Europe/Paris",
        _HEAD,
        actions="schedule:manage",
        uses_prefect=True,
    ),
    "ui": _Command(
        "ui:main",
        "serve MLflow's UI, or Prefect's, behind a login",
        "--port 5001",
        arguments=_server,
        uses_prefect=True,
    ),
    "plan": _Command(
        "plan:main", "calculate how many searches fit on a GPU", "model=smollm2-1.7b plan.memory_gb=24 plan.paths=8"
    ),
    "bench": _Command(
        "bench:main",
        "measure speed and memory beside llama.cpp and transformers",
        "workload=long-prefix",
        ("model=smollm2-135m",),
        uses_prefect=True,
    ),
    "compare": _Command(
        "compare:main",
        "compare evaluations with the first, paired by problem",
        "runs/majority runs/beam",
        arguments=_runs,
    ),
    "export": _Command(
        "export:main",
        "print the solutions to training problems, as data for the TRL library's trainers",
        "runs/train --format dpo > pairs.jsonl",
        arguments=_export,
    ),
    "host-verifiers": _Command(
        "host_verifiers:main",
        "start the workers of a gateway that names this socket in verifier.socket",
        "/sockets/verifiers",
        arguments=_socket,
    ),
    "inspect": _Command(
        "inspect:inspect",
        "print a problem or label file as it is understood",
        "problems.csv data.columns.answer=Key",
        arguments=_file,
    ),
    "grade": _Command(
        "inspect:grade",
        "print rows that have `answer` and `response` again, with `correct`",
        "responses.jsonl",
        arguments=_file,
    ),
}


def main(argv: Sequence[str] | None = None) -> None:
    """With no `argv`, the process is the command's own, and is set up for a quick start."""
    prepare_environment()
    arguments = _parse(sys.argv[1:] if argv is None else argv)
    with as_command():
        if arguments.command:
            invocation = Invocation(arguments, _COMMANDS[arguments.command].defaults)
            with importing() if argv is None else nullcontext():
                entry = _load(invocation, start_prefect=argv is None)
            entry(invocation)
        else:
            resolve_name(f"{__package__}.show_config:complete")(arguments.shell_completion, _COMMANDS)


def _load(invocation: Invocation, start_prefect: bool) -> Callable[[Invocation], None]:
    """Imports the command's code, after the checks that need neither Prefect nor MLflow."""
    arguments = invocation.arguments
    entry = (command := _COMMANDS[arguments.command]).entry
    if command.actions and invocation.actions:
        entry = command.actions
    elif "cfg" in arguments:
        if not arguments.cfg and (arguments.resolve or arguments.package):
            raise InputError("--resolve and --package go with --cfg.")
        if arguments.cfg or arguments.info:
            entry = "show_config:main"
        elif invocation.hydra.settings:
            entry = "hydra_run:main"
        else:
            invocation.check()
    if command.uses_prefect and entry in (command.entry, "hydra_run:main"):
        home().mkdir(parents=True, exist_ok=True)  # Prefect makes its own folder there when it is imported
        if start_prefect and arguments.command not in ("schedule", "ui"):  # which start a lasting server
            resolve_name("branchwise.flows.runs.prefect_internals:start_temporary_server")()
    found: Callable[[Invocation], None] = resolve_name(f"{__package__}.{entry}")
    return found


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="branchwise", description="Verifier-guided tree search for language models.")
    parser.add_argument("--version", action="version", version=version("branchwise"))
    parser.add_argument("-sc", "--shell-completion", metavar="ACTION", help='eval "$(branchwise -sc install=bash)"')
    parsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, command in _COMMANDS.items():
        own = parsers.add_parser(name, help=command.purpose, description=command.purpose)
        own.epilog = f"example: branchwise {name} {command.example}"
        own.set_defaults(command=name)
        command.arguments(own)
    if argv and argv[0] in parsers.choices:  # only a parser with no subcommands lets flags stand between overrides
        return parsers.choices[argv[0]].parse_intermixed_args(argv[1:])
    if not ((arguments := parser.parse_args(argv)).command or arguments.shell_completion):
        parser.error("the following arguments are required: COMMAND")
    return arguments

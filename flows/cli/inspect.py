"""`inspect` and `grade`: a user's file, printed as JSON rows."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from branchwise.engine.data.columns import Columns, columns_used, parse_problems, regrade
from branchwise.engine.data.dataset import DataConfig
from branchwise.engine.data.readers import Row, field_name
from branchwise.engine.errors import InputError
from branchwise.engine.tasks.task import Task
from branchwise.engine.verifiers.labels.reading import LABEL_NAMES, label_format, parse_labels
from branchwise.flows.cli.invocation import Invocation
from branchwise.flows.config.compose import compose_all
from branchwise.flows.config.task import make_task
from branchwise.flows.config.validation import validate
from branchwise.flows.process.console import print_json

log = logging.getLogger(__name__)

_SETTINGS = ("data.template", "data.header", "data.encoding", "data.seed", "task", "grader")


def inspect(invocation: Invocation) -> None:
    data, task, _ = _settings(invocation.arguments.overrides, ("question", "answer", "id"))
    first, rows = _open(data, invocation.arguments.file, LABEL_NAMES)
    if data.columns == Columns() and not data.template and (name := label_format(first, strict=True)):
        log.info("Read as: %s labels", name)
        for row in rows:
            for labelled in parse_labels(row):
                print_json(labelled.to_row())
        return
    schema = data.schema(task)
    log.info("Read as: %s", ", ".join(f"{role} from {name}" for role, name in columns_used(first, schema).items()))
    problems = parse_problems(rows, schema)
    for problem in problems:
        fields = asdict(problem) | {"public": problem.public}
        print_json({key: value for key, value in fields.items() if value is not None})
    log.info("Problems: %d", len(problems))


def grade(invocation: Invocation) -> None:
    data, task, response = _settings(invocation.arguments.overrides, ("answer", "response", "question"))
    verdicts = []
    for row, correct in regrade(_open(data, invocation.arguments.file, [response])[1], data.schema(task), response):
        kept = {name: value for name, value in row.original.items() if field_name(name) != "correct"}
        print_json({**kept, "correct": correct})
        verdicts.append(correct)
    log.info("Correct: %d of %d", sum(verdicts), len(verdicts))


def _settings(overrides: Sequence[str], roles: Sequence[str]) -> tuple[DataConfig, Task, str | None]:
    """Returns how to read and grade the file, and the response's column. One column's name is taken as it is typed."""
    keys, named, rest = {f"data.columns.{role}": role for role in roles}, {}, []
    for override in overrides:
        key, _, value = override.lstrip("+").partition("=")
        if not (key in keys or key in _SETTINGS or key.partition(".")[0] in _SETTINGS) or not value.strip("'\" "):
            raise InputError(
                f"{override!r} is not one of {', '.join(f'{key}=NAME' for key in keys)}, or {', '.join(_SETTINGS)}."
            )
        if key in keys and not (keys[key] == "question" and value.startswith("[")):
            named[keys[key]] = value.strip("'\"")
        else:
            rest.append(override)
    config, response = compose_all(rest)[0], named.pop("response", None)
    config["data"]["columns"] |= named
    return validate(DataConfig, config["data"], "data"), make_task(config["task"], config["grader"], "best"), response


def _open(data: DataConfig, path: Path, names: Iterable[str | None]) -> tuple[Row, Iterator[Row]]:
    """Returns the first row, and all of them. Says how the file is read, which also explains any fault further down."""
    rest = data.rows(path, names)
    first = next(rest)
    container, gzipped, encoding, delimiter = first.layout
    parts = [container, "gzipped" if gzipped else None, encoding, delimiter and f"delimiter {delimiter!r}"]
    log.info("Format: %s", ", ".join(filter(None, parts)))
    log.info("Columns: %.1000s", ", ".join(map(repr, first.original)))
    return first, itertools.chain([first], rest)

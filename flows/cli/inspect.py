"""`inspect` and `grade`: a user's file, printed as JSON rows."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from branchwise.engine.data.columns import Columns, columns_used, parse_problems, regrade
from branchwise.engine.data.columns.problems import limited
from branchwise.engine.data.dataset import DataConfig
from branchwise.engine.data.readers import Row, field_name
from branchwise.engine.errors import InputError
from branchwise.engine.search.decision import decide_task
from branchwise.engine.tasks.task import Task
from branchwise.engine.verifiers.labels.reading import LABEL_NAMES, label_format, parse_labels
from branchwise.flows.cli.invocation import Invocation
from branchwise.flows.config.compose import Config, compose_all
from branchwise.flows.config.task import Problems, make_task
from branchwise.flows.config.validation import validate
from branchwise.flows.process.console import print_json

log = logging.getLogger(__name__)

_OF_DATA = "template", "header", "encoding", "seed", "sheet", "answer_lists", "decimal_mark", "options_by"
_SETTINGS = (*(f"data.{name}" for name in _OF_DATA), "data.answers_path", "task", "grader")


def inspect(invocation: Invocation) -> None:
    data, config, _ = _settings(invocation.arguments.overrides, ("question", "answer", "id"))
    first, rest = _open(data, invocation.arguments.file, LABEL_NAMES)
    if data.columns == Columns() and not data.template and (name := label_format(first, strict=True)):
        log.info("Read as: %s labels", name)
        for row in rest:
            for labelled in parse_labels(row):
                print_json(labelled.to_row())
        return
    rows = list(limited(rest))
    schema = data.schema(_task(config, data, rows))
    used = columns_used(first, schema.fitted(rows))
    log.info("Read as: %s", ", ".join(f"{role} from {name}" for role, name in used.items()))
    problems = parse_problems(rows, schema)
    for problem in problems:
        fields = problem.to_row() | {"public": problem.public}
        print_json({key: value for key, value in fields.items() if value is not None})
    log.info("Problems: %d", len(problems))


def grade(invocation: Invocation) -> None:
    data, config, response = _settings(invocation.arguments.overrides, ("answer", "response", "question"))
    rows, verdicts = list(limited(_open(data, invocation.arguments.file, [response])[1])), []
    for row, correct in regrade(rows, data.schema(_task(config, data, rows, response or "")), response):
        kept = {name: value for name, value in row.original.items() if field_name(name) != "correct"}
        print_json({**kept, "correct": correct})
        verdicts.append(correct)
    log.info("Correct: %d of %d", sum(verdicts), len(verdicts))


def _task(config: Config, data: DataConfig, rows: Sequence[Row], response: str | None = None) -> Task:
    task, reason = decide_task(config["task"], (), Problems(data, bool(config["grader"]["_target_"]), rows, response))
    log.info("%s", reason)
    return make_task(task, config["grader"], "best")


def _settings(overrides: Sequence[str], roles: Sequence[str]) -> tuple[DataConfig, Config, str | None]:
    """Returns how to read the file, the config, and the response's column. A column's name is taken as it is typed."""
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
    return validate(DataConfig, config["data"], "data"), config, response


def _open(data: DataConfig, path: Path, names: Iterable[str | None]) -> tuple[Row, Iterator[Row]]:
    """Returns the first row, and all of them. Says how the file is read, which also explains any fault further down."""
    rest = data.rows(path, names)
    first = next(rest)
    container, gzipped, encoding, delimiter = first.layout
    parts = [container, "gzipped" if gzipped else None, encoding, delimiter and f"delimiter {delimiter!r}"]
    log.info("Format: %s", ", ".join(filter(None, parts)))
    log.info("Columns: %.1000s", ", ".join(map(repr, first.original)))
    return first, itertools.chain([first], rest)
